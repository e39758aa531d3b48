"use strict";
const queryAll = (root, selector) => [...root.querySelectorAll(selector)];
const queryVisible = (selector) => queryAll(document, selector).filter((element) => element.offsetParent);

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  if (event.key === "/") {
    const [search] = queryVisible("input[type=search]");
    if (search) event.preventDefault();
    search?.focus();
  } else if (event.key === "j" || event.key === "k") {
    const links = queryVisible(".grid tbody a, article h3 a");
    links[Math.max(0, links.indexOf(document.activeElement) + (event.key === "j" ? 1 : -1))]?.focus();
  }
});

// A single file has no server, so its page and filters are in the fragment: #run?show=failing&q=refund
if (document.querySelector("main[data-file]")) {
  const pages = queryAll(document, ".page");
  let currentPage;

  const parseFragment = () => {
    const [name, query] = location.hash.slice(1).split("?");
    return [pages.find((page) => page.id === name) ?? pages[0], new URLSearchParams(query)];
  };
  const buildFragment = (name, value) => {
    const [page, query] = parseFragment();
    value ? query.set(name, value) : query.delete(name);
    return `#${page.id}?${query}`.replace(/\?$/, "");
  };
  const setCurrent = (link, current) =>
    current ? link.setAttribute("aria-current", "true") : link.removeAttribute("aria-current");

  const renderPage = () => {
    const [page, query] = parseFragment();
    const [show, tag, searchText] = ["show", "tag", "q"].map((name) => query.get(name) ?? "");
    for (const other of pages) other.hidden = other !== page;
    for (const tab of queryAll(document, ".top nav a")) setCurrent(tab, tab.hash === `#${page.id}`);
    for (const chip of queryAll(page, "[data-show]")) {
      chip.href = buildFragment("show", chip.dataset.show);
      setCurrent(chip, chip.dataset.show === show);
    }
    for (const field of queryAll(page, "form [name]")) field.value = query.get(field.name) ?? "";
    const rows = queryAll(page, "[data-kinds]");
    for (const row of rows) {
      row.hidden = !(
        (!show || row.dataset.kinds.split("|").includes(show)) &&
        (!tag || queryAll(row, ".tag").some((element) => element.textContent === tag)) &&
        row.textContent.toLowerCase().includes(searchText.trim().toLowerCase())
      );
    }
    for (const empty of queryAll(page, ".empty")) empty.hidden = rows.some((row) => !row.hidden);
    if (currentPage && currentPage !== page) {
      page.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    currentPage = page;
  };

  addEventListener("hashchange", renderPage);
  addEventListener("load", () => scrollTo(0, 0));
  addEventListener("submit", (event) => event.preventDefault());
  addEventListener("input", ({ target }) => {
    history.replaceState(null, "", buildFragment(target.name, target.value));
    renderPage();
  });
  renderPage();
}
