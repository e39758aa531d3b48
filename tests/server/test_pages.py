"""The team server's HTML pages."""

import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright
from support.project import make_scripts
from support.team import PASSWORD, ApiClient, BrowserSession

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '"><marquee onstart=alert(1)>'


def crawl_pages(visitor, start):
    """Fetch every page that is reachable from `start`, and return them by URL."""
    pages, pending_urls = {}, [start]
    while pending_urls:
        if (url := pending_urls.pop().partition("#")[0]).startswith("/") and url not in pages:
            pages[url] = visitor.get(url)
            pending_urls += pages[url].links
    return pages


def test_all_links_return_200_and_markup_is_escaped(project, server, api, monkeypatch):
    project.write("bot.py", f"def answer(request):\n    return request.vars['say'] or int({MARKUP!r})\n")
    tests = [{"id": MARKUP, "vars": {"say": MARKUP}, "tags": [MARKUP]}, {"id": "b", "vars": {"say": ""}}]
    keys = {"defaults": {"assert": [{"type": "contains", "value": "yes"}]}, "tests": tests}
    project.write_suite(
        suite=MARKUP, providers=[{"id": MARKUP, "type": "python", "function": "bot.py:answer"}], **keys
    )
    monkeypatch.setenv("CI_JOB_URL", "javascript:alert(1)")
    monkeypatch.setenv("CI_COMMIT_BRANCH", MARKUP)
    project.run("--share"), project.run("--share")
    project.run_cli("baseline", "pin", "--branch", MARKUP)
    visitor = BrowserSession(server, server.ensure_user("member").name)
    visitor.post("/keys", name=MARKUP, project=api.project, scope="read")

    def fetch_project_page(address):
        return visitor.get(address) if address.startswith((api.pages, "/keys")) else visitor.get("/account")

    pages = crawl_pages(
        type("ProjectVisitor", (), {"get": staticmethod(fetch_project_page)}), f"{api.pages}/"
    )
    assert {"case", "compare", "history", "keys"} <= {
        url.partition("?")[0].rpartition("/")[2] for url in pages
    }
    pages["search"] = visitor.get(f"{api.pages}/?q={quote(MARKUP)}")
    for url, page in pages.items():
        assert page.status == 200, url
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        if not url.endswith("/file"):
            assert "marquee" not in [tag for tag, _ in page.elements], url
            assert not [link for link in page.links if link.startswith("javascript")]
            assert str(server.directory) not in page.text
    empty_message = "No run matches"
    assert empty_message not in pages["search"].text
    assert empty_message in visitor.get(f"{api.pages}/?q=%25").text


def test_compare_defaults_to_the_pinned_baseline_and_shows_its_outputs(project, server, api):
    project.write_scripted_suite(make_scripts(12, "F"))
    base = project.run("--repeat", 4).id
    project.run_cli("baseline", "pin", "latest")
    project.write_scripted_suite(make_scripts(12, "Q"))
    head, visitor = (
        project.run("--repeat", 4, "--share").id,
        BrowserSession(server, server.ensure_user("viewer").name),
    )
    page = visitor.get(f"{api.pages}/runs/{head}/compare")
    assert {"del", "ins"} <= {tag for tag, _ in page.elements}
    assert server.directory.name + "/" not in page.text
    assert "2 runs drawn" in visitor.get(f"{api.pages}/history").text

    # The pinned run must not be compared with itself, while a rerun with the same outputs is compared.
    project.write_scripted_suite(make_scripts(12, "F"))
    rerun = project.run("--repeat", 4, "--share").id
    is_unchanged = {
        run_id: "Nothing changed" in visitor.get(f"{api.pages}/runs/{run_id}/compare").text
        for run_id in (base, rerun)
    }
    assert is_unchanged == {base: False, rerun: True}


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the path")
def test_login_pin_and_key_creation_work_in_mobile_viewport(project, server, api):
    project.write_scripted_suite(make_scripts(3, "P"))
    link, console_messages = project.run("--repeat", 3, "--share").json["link"], []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        tab = browser.new_page(viewport={"width": 375, "height": 667})
        tab.on("console", lambda message: console_messages.append(message.text))

        def fits_viewport():
            return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

        tab.goto(link)
        tab.get_by_label("Name").fill(server.ensure_user("admin").name)
        tab.get_by_label("Password").fill(PASSWORD)
        tab.keyboard.press("Enter")
        expect(tab.get_by_text("Should I merge?")).to_be_in_viewport()
        assert (tab.url, fits_viewport()) == (link, True)
        tab.get_by_text("Pin as baseline").click()
        tab.get_by_role("button", name="Yes, gate on this run").click()
        expect(tab.get_by_text("Pinned by admin")).to_be_visible()
        assert fits_viewport()
        tab.get_by_role("link", name="Keys").click()
        tab.get_by_label("What it is for").fill("laptop")
        tab.locator("select[name=project]").select_option(api.project)
        tab.get_by_role("button", name="Make it").click()
        key = tab.get_by_role("status").locator("pre").inner_text().rpartition("=")[2]
        assert fits_viewport()
        tab.get_by_role("button", name="Sign out").click()
        expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
    assert not console_messages
    assert link.endswith(ApiClient(server, key)("GET", "/baseline?suite=s").json["run"])
