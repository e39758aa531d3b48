"""Markup and escape sequences are escaped in every suite name and response field."""

import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.server import MockResponse, MockServer, make_chat_response
from support.viewer import ParsedPage

UNSAFE_TEXT = "<marquee>[a](http://x.example) ![b](c) ]]> \x1b]0;t\x07\x9b2J\u202e\r`|"
CONTROL_CHARACTERS = set("\x1b\x07\x9b\u202e\r")


@pytest.fixture
def report_commands(project):
    """Return report commands for two runs of two variants, with a broken, a flaky and an errored case."""
    broken = False

    def handle_request(request):
        if request.json["model"] == "judge":
            return make_chat_response(
                json.dumps({"reason": UNSAFE_TEXT, "verdict": "fail" if broken else "pass"})
            )
        if broken and "q0" in request.prompt:
            return MockResponse(
                500, {"error": {"message": UNSAFE_TEXT, "code": UNSAFE_TEXT}}, {"Retry-After": "0.001"}
            )
        return make_chat_response(
            UNSAFE_TEXT,
            model=f"{UNSAFE_TEXT}{broken}",
            reasoning=UNSAFE_TEXT,
            finish_reason=UNSAFE_TEXT if broken else "stop",
        )

    with MockServer(handle_request) as server:
        checks = [{"type": "llm-rubric", "value": UNSAFE_TEXT, "name": UNSAFE_TEXT}]
        tests = [
            {
                "id": f"{n}{UNSAFE_TEXT}",
                "vars": {"q": f"q{n}{UNSAFE_TEXT}"},
                "tags": [UNSAFE_TEXT],
                "cluster": f"{n % 2}{UNSAFE_TEXT}",
            }
            for n in range(4)
        ]
        project.write_model_suite(
            server,
            suite=UNSAFE_TEXT,
            provider={"id": UNSAFE_TEXT, "retries": 1},
            prompts=[{"id": f"{n}{UNSAFE_TEXT}", "text": f"{n} {{{{ q }}}}"} for n in range(2)],
            grader={"type": "openai", "model": "judge", "base_url": server.url},
            defaults={"assert": checks},
            tests=tests,
        )
        logs = [project.run_cli("baseline", "record", "--repeat", 3)]
        base, broken = project.run_json("report").id, True
        logs.append(project.run_cli("run", "--against", "baseline", "--repeat", 3, "--no-cache"))
    assert [log.code for log in logs] == [0, 1], logs
    assert not CONTROL_CHARACTERS & set("".join(log.out + log.err for log in logs))
    return [["report"], ["report", base], ["diff", base, "latest"], ["rank", "latest"]]


def test_names_and_fields_are_escaped_in_every_format(project, report_commands):
    def capture_output(*command):
        result = project.run_cli(*command)
        assert result.code != 2, result.err
        assert not CONTROL_CHARACTERS & set(result.out + result.err), command
        return result.out

    for command in (
        ["runs"],
        ["baseline", "show"],
        ["validate"],
        ["show", "latest", f"1{UNSAFE_TEXT}"],
        *report_commands,
    ):
        assert "<marquee>" in capture_output(*command), command
    for command in report_commands:
        markdown = MarkdownIt().enable("table").render(capture_output(*command, "--format", "md"))
        assert "&lt;marquee&gt;" in markdown
        assert not {"marquee", "a", "img"} & {tag for tag, _ in ParsedPage(markdown).elements}, command
        junit = ElementTree.fromstring(capture_output(*command, "--format", "junit"))
        assert {element.tag for element in junit.iter()} <= {
            *("testsuites", "testsuite", "testcase", "failure", "error", "skipped")
        }
        page = capture_output(*command, "--format", "html")
        assert "&lt;marquee&gt;" in page
        assert "marquee" not in {tag for tag, _ in ParsedPage(page).elements}, command
        assert json.loads(capture_output(*command, "--format", "json"))["suite"] == UNSAFE_TEXT
