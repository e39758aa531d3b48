
// A held key, or a second press while the next answer loads, must not label an unread answer.
if (document.querySelector(".marking")) {
  let isSubmitted = false;
  addEventListener("pageshow", () => (isSubmitted = false));
  addEventListener("submit", (event) => (isSubmitted ? event.preventDefault() : (isSubmitted = true)));
  addEventListener("keydown", (event) => {
    if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    queryAll(document, ".marking button").find((button) => button.getAttribute("aria-keyshortcuts") === key)?.click();
  });
}
