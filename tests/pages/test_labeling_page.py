"""Every label here is simulated."""

import json
import shlex
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
ANSWERS = ["good <img src=x>", "good too <img src=x>", "poor <img src=x>", "bad <img src=x>"]
JUDGE = """
def judge(request):
    return {"reason": "judge-said", "verdict": "fail" if "bad <img" in request.prompt else "pass"}
"""


@pytest.fixture
def label_url(project):
    """Return the labeling URL of a run whose judge incorrectly passes one of four answers."""
    project.write("judge.py", JUDGE)
    project.write_echo_suite(
        providers=[{"id": "secret-variant", "type": "python", "function": "echo.py:answer"}],
        prompts=["{{ say }}"],
        grader="python:judge.py:judge",
        defaults={"assert": [{"type": "llm-rubric", "value": "Is <b>polite</b>"}]},
        tests=[{"vars": {"say": answer}} for answer in ANSWERS],
    )
    return f"/runs/{project.run().id}/label"


def get_form_fields(page):
    """Return the hidden fields of the page's first form."""
    return {
        attributes["name"]: attributes["value"]
        for tag, attributes in reversed(page.elements)
        if tag == "input"
    }


def post_form(viewer, url, form, **headers):
    return viewer.get(url, "POST", urlencode(form), **headers)


def find_labels_file(project):
    (file,) = (project.directory / ".errorbar/labels").iterdir()
    return file


def read_labels(project):
    return [json.loads(line)["human_label"] for line in find_labels_file(project).read_text().splitlines()]


def test_blind_labels_persist_across_restart_and_are_accepted_by_calibrate(project, label_url, start_viewer):
    suite = project.directory / "errorbar.yaml"
    suite.write_text(suite.read_text().replace("polite", "kind"))
    viewer = start_viewer("latest")
    assert label_url in viewer.get("/runs/source-1").links
    for labeled_count in range(4):
        if labeled_count == 2:
            viewer.process.terminate()
            viewer = start_viewer()
        page = viewer.get(label_url)
        assert f"{labeled_count} of 4 labelled" in page.text
        assert "<img src=x>" in page.text
        assert "changed since the run" in page.text
        assert not {"img", "b"} & {tag for tag, _ in page.elements}
        assert not any(word in page.source for word in ("secret-variant", "judge-said"))
        mark = "pass" if "good" in page.text else "fail"
        assert post_form(viewer, label_url, get_form_fields(page) | {"mark": mark}).status == 303
    command = f"errorbar judge calibrate {find_labels_file(project).relative_to(project.directory)}"
    assert command in viewer.get(label_url).text
    assert project.run_json(*shlex.split(command)[1:]).json["agreement"]["estimate"] == 0.75


def test_existing_label_is_never_overwritten(project, label_url, start_viewer):
    viewer = start_viewer()
    form = get_form_fields(viewer.get(label_url))
    marks = ["pass", "pass", "fail", "maybe"]
    assert [post_form(viewer, label_url, form | {"mark": mark}).status for mark in marks] == [
        303,
        303,
        409,
        400,
    ]
    assert post_form(viewer, label_url, form | {"undo": "fail"}).status == 409
    second, file = get_form_fields(viewer.get(label_url)), find_labels_file(project)
    file.write_text(file.read_text().replace('"human_label":""', '"human_label": false, "why": "curt"', 1))
    assert "already labelled" in post_form(viewer, label_url, second | {"mark": "pass"}).text
    assert (
        post_form(viewer, label_url, get_form_fields(viewer.get(label_url)) | {"mark": "fail"}).status == 303
    )
    assert (read_labels(project), '"why": "curt"' in file.read_text()) == (["pass", False, "fail", ""], True)
    file.write_text(corrupt_contents := file.read_text() + "{oops\n")
    assert ".jsonl:5:" in post_form(viewer, label_url, form | {"undo": "pass"}).text
    assert file.read_text() == corrupt_contents


def test_cross_site_post_is_rejected(label_url, start_viewer, read_stored_files):
    viewer, stored = start_viewer(), read_stored_files()
    form = get_form_fields(viewer.get(label_url)) | {"mark": "pass"}
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{viewer.port + 1}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.com", "Origin": "http://example.com"},
    ):
        assert post_form(viewer, label_url, form, **headers).status == 403
    assert [post_form(viewer, label_url, form | {"token": token}).status for token in ("", "é")] == [403, 403]
    assert post_form(viewer, label_url, form | {"more": "x" * 2000}).status == 413
    assert post_form(viewer, "/runs/../label", form).status == 404
    assert read_stored_files() == stored


def test_labeling_is_unavailable_for_unjudged_or_unfinished_run(project, label_url, start_viewer):
    (file,) = (project.directory / ".errorbar/runs").iterdir()
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    project.write_scripted_suite({"a": "P"})
    plain, viewer = f"/runs/{project.run().id}", start_viewer()
    assert "This run is unfinished" in viewer.get(label_url).text
    assert f"{plain}/label" not in viewer.get(plain).links
    assert "was graded by a judge" in viewer.get(f"{plain}/label").text


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the path")
def test_keyboard_shortcuts_set_and_undo_labels(project, label_url, start_viewer):
    browser_errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        browser_page = browser.new_page(viewport={"width": 375, "height": 667})
        browser_page.on("console", lambda message: browser_errors.append(message.text))
        browser_page.on("pageerror", browser_errors.append)
        browser_page.goto(start_viewer().address.rstrip("/") + label_url)
        for key, labeled_count in zip("ppufpf", [1, 2, 1, 2, 3, 4], strict=True):
            with browser_page.expect_event("load"):
                browser_page.keyboard.press(key)
            expect(browser_page.get_by_role("status")).to_have_text(f"{labeled_count} of 4 labelled")
            assert browser_page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        expect(browser_page.locator("pre")).to_contain_text("errorbar judge calibrate")
        browser.close()
    assert (read_labels(project), browser_errors) == (["pass", "fail", "pass", "fail"], [])
    assert project.run_cli("judge", "calibrate", find_labels_file(project)).code == 0
