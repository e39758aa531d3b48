"""No resume or merge runs a trial again after the system under test failed it."""

import itertools
import json
import signal

import pytest
from support.project import make_scripts, wait_until
from support.run_files import drop_error_attribution
from support.server import MockResponse, MockServer, make_chat_tool_calls

pytestmark = pytest.mark.usefixtures("short_retry_delays")

RESUME_HINT = "errorbar run --resume"
CHECKS = {"assert": [{"type": "contains", "value": "yes"}]}


def write_app_suite(project, server, names, retries=0):
    provider = {"type": "http", "url": server.url, "retries": retries, "body": {"q": "{{ q }}"}}
    project.write_suite(
        providers=[provider], defaults=CHECKS, tests=[{"id": q, "vars": {"q": q}} for q in names]
    )


def test_resume_keeps_exception_and_reports_run_as_finished(project):
    project.write_scripted_suite({"a": "P", "b": "E"})
    first = project.run()
    project.write_scripted_suite({"a": "P", "b": "P"})
    assert len(project.calls) == 2
    resumed = project.run("--resume")
    assert (resumed.code, resumed.id, resumed.variant["errored"], project.calls) == (3, first.id, 1, [])
    for result in (first, resumed):
        assert all(word in result.err for word in ("errors are final", "count_as_failure", "error_budget"))
        assert RESUME_HINT not in result.err
    with MockServer(lambda request: MockResponse(429)) as server:
        write_app_suite(project, server, ["a"])
        assert RESUME_HINT in project.run().err


@pytest.mark.parametrize("has_attribution", [True, False])
def test_resume_retries_only_infrastructure_errors(project, has_attribution):
    mock_responses = {
        "crash": MockResponse(500),
        "rejected": MockResponse(422),
        "dropped": None,
        "limited": MockResponse(429),
    }
    with MockServer(lambda request: mock_responses[request.json["q"]]) as server:
        write_app_suite(project, server, mock_responses)
        assert RESUME_HINT in project.run().err
        if not has_attribution:
            drop_error_attribution(project)
        server.requests.clear()
        server.handler = lambda request: MockResponse(body="yes")
        result = project.run("--resume")
    assert [request.json["q"] for request in server.requests] == ["limited"]
    assert (result.code, result.variant["errored"], "errors are final" in result.err) == (3, 3, True)


@pytest.mark.parametrize("has_attribution", [True, False])
def test_resume_does_not_retry_tool_exception(project, has_attribution):
    project.write("tools.py", "def look(arguments):\n    open('calls.log', 'a').write('x\\n')\n    1 / 0\n")
    with MockServer(lambda request: make_chat_tool_calls(("look", {}))) as server:
        project.write_model_suite(server, tools=[{"name": "look", "function": "tools.py:look"}])
        project.run()
        if not has_attribution:
            drop_error_attribution(project)
        assert (project.run("--resume").code, project.calls) == (3, ["x"])


def test_resumed_recording_or_shard_keeps_system_errors(project):
    for command in (["baseline", "record", "--repeat", 2], ["run", "--shard", "1/1"]):
        project.write_scripted_suite({"a": "P", "b": "E"})
        assert project.run_cli(*command).code == 3
        project.write_scripted_suite({"a": "P", "b": "P"})
        assert project.calls
        assert (project.run_cli(*command, "--resume").code, project.calls) == (3, [])


def test_merge_finish_keeps_system_errors_of_shards(project):
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(20, "P") | {"c0": "EP", "c1": "FP"})
    shard = project.run_cli("run", "--against", "baseline", "--shard", "1/1").out.splitlines()[1]
    project.write_scripted_suite(make_scripts(20, "P"))
    assert len(project.calls) > 20
    result = project.run_json("merge", shard, "--finish")
    calls = project.calls
    assert "c1 1" in calls
    assert ("c0 0" in calls, result.code, result.variant["errored"]) == (False, 3, 1)


def test_kill_before_retry_preserves_failed_attempt(project):
    counter = itertools.count()
    with MockServer(
        lambda request: MockResponse(body="yes", delay_s=600) if next(counter) else MockResponse(500)
    ) as server:
        write_app_suite(project, server, ["a"], retries=1)
        process = project.spawn("run")
        wait_until(lambda: len(server.requests) == 2)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        server.handler = lambda request: MockResponse(body="yes")
        path = project.directory / project.run("--resume").json["run"]["path"]
    trial = json.loads(path.read_text().splitlines()[-2])
    assert (trial["outcome"], trial["failed_attempts"], trial.get("retried_errors")) == ("pass", 1, None)
