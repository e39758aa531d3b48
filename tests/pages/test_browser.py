import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.project import make_scripts

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the path")


@pytest.fixture
def regression_report(project):
    project.write_scripted_suite(make_scripts(4, "P") | {"refund": "P", "flaky": "PFP"})
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(4, "P") | {"refund": "F", "flaky": "PFP"})
    project.run("--repeat", 8)
    project.run_cli("diff", "baseline", "latest", "--out", "report.html")
    return project.directory / "report.html"


@pytest.fixture
def browser_page(regression_report):
    """Open a page with a mobile viewport. A script error or a CSP violation fails the test."""
    browser_errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 375, "height": 667}, color_scheme="dark")
        page.on("console", lambda message: browser_errors.append(message.text))
        page.on("pageerror", browser_errors.append)
        yield page
        browser.close()
    assert not browser_errors


def fits_viewport(browser_page):
    return browser_page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_single_file_report_supports_keyboard_filtering_and_navigation(regression_report, browser_page):
    browser_page.goto(regression_report.as_uri())
    expect(browser_page.get_by_role("heading", name="No, it got worse")).to_be_in_viewport()
    assert fits_viewport(browser_page)
    rows = browser_page.locator(".grid tbody tr:visible")
    browser_page.get_by_role("link", name="failing 2").click()
    expect(rows).to_have_count(2)
    browser_page.keyboard.press("/")
    browser_page.keyboard.type("refund")
    expect(browser_page).to_have_url(f"{regression_report.as_uri()}#run?show=failing&q=refund")
    browser_page.reload()
    expect(rows).to_have_count(1)
    browser_page.keyboard.press("j")
    browser_page.keyboard.press("Enter")
    expect(browser_page.get_by_role("heading", level=1)).to_have_text("refund")
    browser_page.go_back()
    expect(rows).to_have_count(1)


def test_viewer_navigates_from_run_list_to_comparison_and_case(start_viewer, browser_page):
    browser_page.goto(start_viewer().address)
    browser_page.locator(".grid a").first.click()
    browser_page.get_by_role("searchbox").fill("flaky")
    browser_page.keyboard.press("Enter")
    expect(browser_page.locator(".grid tbody tr")).to_have_count(1)
    assert "q=flaky" in browser_page.url
    browser_page.get_by_role("link", name="Compare", exact=True).click()
    expect(browser_page.locator("ins")).to_have_text("no")
    assert fits_viewport(browser_page)
    browser_page.get_by_role("link", name="refund").first.click()
    expect(browser_page.locator(".trial.fail")).to_have_count(8)
    assert fits_viewport(browser_page)
