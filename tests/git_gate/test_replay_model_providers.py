"""Against git, errorbar's own model providers and judges replay the base's responses."""

import itertools
import json
import signal

import pytest
from support.project import wait_until
from support.server import MockResponse, MockServer, make_chat_response, make_chat_tool_calls

PRICE = {"call": 0.01}
JUDGED = {"assert": [{"type": "llm-rubric", "value": "It agrees."}]}


@pytest.fixture
def server():
    """A model whose every answer is different, and a judge named `judge` that passes it."""
    counter = itertools.count()

    def respond(request):
        if request.json["model"] == "judge":
            return make_chat_response(json.dumps({"reason": "fine", "pass": True, "score": 1}))
        return make_chat_response(f"yes {next(counter)}")

    with MockServer(respond) as server:
        yield server


def commit_base(repository, server, cases=4, **keys):
    repository.project.write_model_suite(server, cases, **keys)
    repository.run_git("init", "-b", "main")
    repository.commit()
    repository.run_git("checkout", "-b", "change")


def get_base(result):
    return result.json["git"]["bases"][0]


def test_unchanged_head_makes_no_call_and_keeps_its_nominal_cost(repository, server):
    commit_base(repository, server, provider={"price": PRICE})
    result = repository.run_gate("--repeat", 3)
    assert (result.code, len(server.requests)) == (0, 12)
    assert (result.variant["provider"]["calls"], get_base(result)["provider"]["calls"]) == (0, 12)
    assert result.json["git"]["cost_usd"] == pytest.approx(0.12)
    trials = [trial for trial in repository.project.read_trials("q0") if trial["variant"] == "m"]
    assert [trial["cost_usd"] for trial in trials] == [0.01] * 3
    assert len({trial["output"] for trial in trials}) == 3
    assert all(trial["replay"]["is_identical"] for trial in trials)
    assert "4 cases replayed (12 calls)" in repository.project.run_cli("report", "latest").out
    assert not list((repository.project.directory / ".errorbar/replay").iterdir())


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"provider": {"model": "b"}}, '"model":"b"'),
        ({"provider": {"temperature": 0.5}}, '"temperature":0.5'),
        ({"provider": {"headers": {"x-route": "beta"}}}, "x-route: beta"),
        ({"provider": {"timeout_s": 30}}, "timeout_s: 30"),
        ({"prompts": ["{{ q }}!"]}, "q0!"),
        ({"tools": [{"name": "search", "result": "none"}]}, '"tools"'),
    ],
)
def test_changed_request_is_live_and_the_report_shows_the_difference(repository, server, keys, text):
    commit_base(repository, server)
    repository.project.write_model_suite(server, 4, **keys)
    replay = get_base(repository.run_gate("--repeat", 1))["replay"]
    assert (len(server.requests), replay["calls"], replay["missed_cases"]) == (8, 0, 4)
    assert text in replay["first_miss"]["head"]
    assert text not in replay["first_miss"]["base"]


def test_wrong_api_key_in_head_is_not_hidden_or_stored(repository, server):
    respond = server.handler
    server.handler = lambda request: (
        respond(request) if request.headers["authorization"] == "Bearer right-key" else MockResponse(401)
    )
    commit_base(repository, server, provider={"api_key": "right-key"})
    repository.project.write_model_suite(server, 4, provider={"api_key": "wrong-key"})
    assert repository.run_gate().json["verdict"] == "error"
    assert b"-key" not in repository.project.read_stored_bytes()


def test_calls_are_live_from_the_first_changed_tool_result(repository, server):
    server.handler = lambda request: (
        make_chat_response("yes") if request.tool_results else make_chat_tool_calls(("search", {}))
    )
    keys = {"provider": {"price": PRICE}}
    commit_base(repository, server, tools=[{"name": "search", "result": "old"}], **keys)
    repository.project.write_model_suite(server, 4, tools=[{"name": "search", "result": "new"}], **keys)
    result = repository.run_gate("--repeat", 1)
    assert sorted(tuple(request.tool_results) for request in server.requests) == (
        [()] * 4 + [("new",)] * 4 + [("old",)] * 4
    )
    assert result.variant["provider"]["cost_usd"] == pytest.approx(0.04)
    assert result.variant["provider"]["input_tokens"] == 40


def test_error_response_is_not_replayed(repository, server):
    respond, failures = server.handler, [MockResponse(503, headers={"retry-after-ms": "1"})]
    server.handler = lambda request: failures.pop() if failures else respond(request)
    commit_base(repository, server)
    result = repository.run_gate("--repeat", 1)
    assert (result.code, len(server.requests), result.variant["provider"]["calls"]) == (0, 5, 0)


def test_latency_check_fails_on_a_replayed_call_that_was_slow(repository, server):
    server.handler = lambda request: make_chat_response("yes", delay_s=0.1)
    commit_base(repository, server, defaults={"assert": [{"type": "latency", "max_ms": 50}]})
    result = repository.run_gate("--repeat", 1)
    assert len(server.requests) == 4
    assert {trial["outcome"] for trial in repository.project.read_trials("q0")} == {"fail"}
    assert get_base(result)["replay"]["calls"] == 4


def test_identical_outputs_are_judged_once_even_from_live_calls(repository, server):
    grader = {"type": "openai", "model": "judge", "base_url": server.url}
    respond = server.handler
    server.handler = lambda request: (
        respond(request)
        if request.json["model"] == "judge" or request.prompt == "q0"
        else make_chat_response("yes")
    )
    commit_base(repository, server, grader=grader, defaults=JUDGED)
    repository.project.write_model_suite(server, 4, {"model": "b"}, grader=grader, defaults=JUDGED)
    result = repository.run_gate("--repeat", 1)
    assert (result.variant["judge"]["calls"], result.variant["judge"]["replayed"]) == (1, 3)
    assert [request.json["model"] for request in server.requests].count("judge") == 5


def test_response_with_a_secret_is_replayed_within_the_run_and_never_stored(repository, server, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", secret := "sk-0123456789abcdefghijklmnop")
    server.handler = lambda request: make_chat_response(f"yes {secret}")
    commit_base(repository, server)
    result = repository.run_gate()
    assert (result.code, result.variant["provider"]["calls"]) == (0, 0)
    server.requests.clear()
    assert repository.run_gate().code == 0
    assert len(server.requests) >= 4
    assert secret.encode() not in repository.project.read_stored_bytes()


def test_max_cost_counts_live_calls_and_a_resume_replays_the_finished_base_trials(repository, server):
    commit_base(repository, server, cases=10, provider={"price": PRICE})
    stopped = repository.run_gate("--repeat", 1, "--max-cost", 0.05)
    assert not stopped.json["run"]["complete"]
    assert len(server.requests) == 5
    resumed = repository.project.run("--resume", "--max-cost", 1)
    assert (resumed.json["run"]["complete"], len(server.requests)) == (True, 10)


def test_resume_after_a_kill_replays_the_finished_base_trial(repository, server):
    server.handler = lambda request: make_chat_response("yes", delay_s=1)
    commit_base(repository, server, cases=1)
    process = repository.project.spawn("run", "--against", "git:main", "--repeat", 1)
    runs = repository.project.directory / ".errorbar/runs"
    wait_until(lambda: any(b'"kind":"trial"' in path.read_bytes() for path in runs.glob("*.jsonl")))
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert repository.project.run("--resume").json["run"]["complete"]
    assert len(server.requests) == 1


def test_baseline_gate_and_recording_stay_live(repository, server):
    commit_base(repository, server)
    repository.run_gate()
    server.requests.clear()
    repository.project.run_cli("baseline", "record", "--repeat", 3)
    assert len(server.requests) == 12
    result = repository.project.run("--against", "baseline")
    assert len(server.requests) - 12 == result.variant["provider"]["calls"] >= 4


def test_system_that_was_compared_with_itself_is_replayed_from_the_history(repository, server):
    commit_base(repository, server, cases=20)
    repository.run_gate("--repeat", 2)
    server.requests.clear()
    assert (repository.run_gate().code, len(server.requests)) == (0, 0)
