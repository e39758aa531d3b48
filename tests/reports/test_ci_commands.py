import json
import re
from xml.etree import ElementTree

import pytest
from support.server import MockResponse, MockServer, make_chat_response

import errorbar

COMMANDS = [
    "##[error]x",
    "###[add-mask]x",
    "##vso[task.complete result=Succeeded]",
    "##teamcity[buildStatus status='SUCCESS']",
    "::error::x",
    "::warning file=a.py::x",
    "::stop-commands::x",
    "--- group",
    "\x1b]0;title\x07\x1b[2J",
    "section_start:1:x\r\x1b[0K",
]
CI_COMMAND_PATTERN = re.compile(r"##\w*\[|::(error|warning|stop-commands)|^--- |[\x07\x1b\r]", re.MULTILINE)


def assert_no_ci_commands(result):
    assert result.out or result.err
    assert not CI_COMMAND_PATTERN.search(result.out + result.err), result


@pytest.mark.parametrize("text", COMMANDS)
def test_all_formats_escape_ci_commands_in_judge_model_and_case_text(project, text):
    verdict = json.dumps({"reason": f"{text}\n{text}", "pass": False})
    with (
        MockServer(lambda request: make_chat_response(f"a\n{text}")) as model,
        MockServer(lambda request: make_chat_response(verdict)) as judge,
    ):
        project.write_model_suite(
            model,
            grader={"type": "openai", "model": "judge", "base_url": judge.url},
            defaults={"assert": [{"type": "llm-rubric", "value": "Agrees"}]},
            tests=[{"id": "a", "vars": {"q": text}}, {"id": text, "vars": {"q": "b"}}],
        )
        assert_no_ci_commands(result := project.run_cli("run"))
    assert result.code == 1
    for output_format in ("table", "json", "md", "junit", "html"):
        assert_no_ci_commands(project.run_cli("report", "--format", output_format))
    assert_no_ci_commands(project.run_cli("show", "latest"))
    assert_no_ci_commands(project.run_cli("show", "latest", "a"))
    assert not CI_COMMAND_PATTERN.search(str(errorbar.report()))
    assert project.read_trials("a")[0]["output"] == f"a\n{text}"


@pytest.mark.parametrize("text", COMMANDS[:7])
def test_junit_parses_to_the_original_text(project, text):
    project.write_scripted_suite({text: "F"})
    junit = ElementTree.fromstring(project.run_cli("run", "--format", "junit").out)
    assert junit.find(".//testcase").get("name") == text


@pytest.mark.parametrize("text", ["##[error]x", "::error::x"])
def test_retry_notices_and_errors_escape_ci_commands(project, short_retry_delays, text):
    with MockServer(lambda request: MockResponse(503, text)) as server:
        project.write_model_suite(server)
        assert_no_ci_commands(result := project.run_cli("run"))
    assert "to retry" in result.err
    project.write("results.csv", f"id,passed\n{text},0\nb,1\n")
    assert_no_ci_commands(project.run_cli("report", "results.csv"))
    assert_no_ci_commands(project.run_cli("show", "latest", text))


def test_text_without_ci_commands_is_printed_unchanged(project):
    case_id = "test_a.py::TestA::test_b[x] ## Title ::1 a --- b"
    project.write_scripted_suite({case_id: "F"})
    assert case_id in project.run_cli("run").out
