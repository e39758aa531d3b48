"""Capture through the real command line, with apps that use the HTTP libraries directly."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from capture.harness import commit_directory, find_mismatches, get_trial_usage, run_with_mock, write_suite

from errorbar.engine.captured_calls import merge_captured_calls
from errorbar.providers.capture.recorder import Recording
from errorbar.providers.capture.urllib3_interceptor import patch_urllib3
from errorbar.records.exchange import Response, Usage
from errorbar.records.trace import ModelCall, expand_trace

APP_PATH = Path(__file__).with_name("transport_apps.py")
APP = f"{APP_PATH}:run_agent"
TRANSPORTS = [f"with_{name}{mode}" for name in ("httpx", "urllib3", "aiohttp") for mode in ("", "_stream")]
ABANDONING = ["abandon_httpx", "abandon_urllib3", "abandon_aiohttp"]
PRICE = {"price": {"input": 1000, "output": 1000}}
TEXT_CHECKS = [{"type": "contains", "value": "Ship"}]


def repeat_agents(names, count):
    return {f"{name}:{index}": name for name in names for index in range(count)}


def test_concurrent_calls_from_every_transport_thread_and_task_are_attributed(tmp_path):
    names = [*TRANSPORTS, "in_shared_executor", "in_shared_thread_pool", "in_own_thread", "in_own_task"]
    cases = repeat_agents([*names, "with_reported_usage", "under_shared_semaphore"], 6) | {
        f"{name}:gzip": name for name in TRANSPORTS
    }
    write_suite(tmp_path, APP, cases, provider=PRICE)

    run = run_with_mock(tmp_path, "run", "--concurrency", "64", variables={"MOCK_DELAY_S": "0.05"})

    assert len(run.trials) == 78, run.output
    assert find_mismatches(run) == {}
    calls, input_tokens, output_tokens = run.count_mock_usage()
    assert f"{calls} calls ({input_tokens:,} tokens in, {output_tokens:,} out)" in run.output
    assert sum(trial["cost_usd"] for trial in run.trials) == pytest.approx(
        (input_tokens + output_tokens) / 1000
    )
    assert "attributed" not in run.output

    estimate = run_with_mock(tmp_path, "validate").output
    assert "156 provider calls" in estimate
    cost_usd = float(re.search(r"Estimated cost: \$([\d.]+\d)", estimate)[1])
    assert cost_usd == pytest.approx((input_tokens + output_tokens) / 1000, rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        "in_worker_thread",
        "in_worker_task",
        "in_task_of_worker_task",
        "in_thread_of_worker_task",
        "in_short_lived_batcher",
        "in_short_lived_thread",
    ],
)
def test_calls_of_a_shared_worker_are_counted_and_not_attributed(tmp_path, name):
    write_suite(tmp_path, APP, repeat_agents([name], 6), TEXT_CHECKS)

    run = run_with_mock(tmp_path, "run", "--concurrency", "6", variables={"MOCK_DELAY_S": "0.02"})

    assert [trial.get("trace") for trial in run.trials] == [None] * 6
    note = "{} more model calls ({:,} tokens in, {:,} out) could not be attributed"
    assert note.format(*run.count_mock_usage()) in run.output


def test_tool_check_does_not_pass_on_a_trace_that_may_miss_calls(tmp_path):
    checks = [{"type": "not-tool-call", "value": "lookup"}]
    write_suite(tmp_path, APP, repeat_agents(["partly_in_worker_thread"], 4), checks)

    run = run_with_mock(tmp_path, "run")

    assert [(trial["outcome"], trial["model_calls"]) for trial in run.trials] == [("error", 1)] * 4


def test_failed_and_abandoned_calls_are_recorded_without_credentials(tmp_path):
    cases = {"crash": "crash", "unauthorized": "leak_credentials", "long": "converse_at_length"}
    write_suite(tmp_path, APP, cases | {f"{name}:stall": name for name in ABANDONING}, TEXT_CHECKS)

    run = run_with_mock(tmp_path, "run")

    trials = {trial["case"]: trial for trial in run.trials}
    crashed = trials["crash"]
    assert (crashed["outcome"], len(crashed["trace"])) == ("error", 2)
    assert get_trial_usage(crashed["bills"][0]) == run.count_mock_usage("crash")
    assert crashed["traceback"].splitlines()[1].endswith("in run_agent")
    assert crashed["traceback"].endswith("KeyError: 'the order is missing'\n")

    assert trials["unauthorized"]["trace"][0]["error"] == "HTTP 401: Bearer [secret]"
    stored = "".join(path.read_text(errors="replace") for path in tmp_path.glob(".errorbar/**/*.*"))
    assert "Bearer [secret]" in stored
    assert [text for text in ("literal-key", "-secret") if text in stored + run.output] == []

    for name in ABANDONING:
        trial = trials[f"{name}:stall"]
        [call] = trial["trace"]
        assert (trial["outcome"], call["output"][:5], call.get("usage")) == ("pass", "Shipp", None)
        assert call["error"] == "incomplete response: the app stopped reading it"

    stored_trace = json.dumps(trials["long"]["trace"])
    assert len(stored_trace) < 1.1 * 40 * 5000
    trace = expand_trace(msgspec.json.decode(stored_trace, type=list[ModelCall]))
    assert [len(call.messages) for call in trace] == list(range(2, 42))


def test_max_cost_counts_captured_calls_and_allows_trials_without_any(tmp_path):
    cases = {"first": "with_httpx", "free": "without_model"} | repeat_agents(["with_httpx"], 30)
    write_suite(tmp_path, APP, cases, TEXT_CHECKS, provider=PRICE)

    run = run_with_mock(tmp_path, "run", "--max-cost", "15", "--concurrency", "1")

    assert "another trial could cost" in run.output
    assert 10 < sum(run.count_mock_usage()[1:]) / 1000 <= 15


def test_max_cost_estimates_the_streams_that_have_no_usage(tmp_path):
    cases = {"a:stall": "abandon_httpx"} | {f"{index}:unmetered": "with_httpx_stream" for index in range(30)}
    write_suite(tmp_path, APP, cases, TEXT_CHECKS, provider=PRICE)

    run = run_with_mock(tmp_path, "run", "--max-cost", "1.5", "--concurrency", "1")

    assert "another trial could cost" in run.output
    assert 3 < len(run.trials) < 15
    assert {(trial.get("usage"), trial.get("cost_usd")) for trial in run.trials} == {(None, None)}


def test_max_cost_uses_the_reported_cost_if_captured_calls_have_no_price(tmp_path):
    checks = [{"type": "python", "function": f"{APP_PATH}:check_with_model"}]
    write_suite(tmp_path, APP, dict.fromkeys(("first", "crash", "last"), "with_reported_cost"), checks)

    run = run_with_mock(tmp_path, "run", "--max-cost", "1", "--concurrency", "1")

    assert [trial["outcome"] for trial in run.trials] == ["pass", "error", "pass"], run.output
    assert "Stopped" not in run.output


def test_attempt_that_cannot_connect_is_in_the_trace_and_is_not_a_call(tmp_path):
    write_suite(tmp_path, APP, {"a": "after_refused_connections"})

    run = run_with_mock(tmp_path, "run")

    [trial] = run.trials
    assert [call.get("sent", True) for call in trial["trace"]] == [False] * 3 + [True] * 2
    assert get_trial_usage(trial) == run.count_mock_usage()


def test_captured_429_lowers_the_concurrency(tmp_path):
    write_suite(
        tmp_path, APP, {f"throttle:{index}": "count_running_trials" for index in range(40)}, TEXT_CHECKS
    )

    run = run_with_mock(tmp_path, "run", "--concurrency", "8")

    running_counts = [int(trial["output"].split()[1]) for trial in run.trials]
    assert max(running_counts[:8]) == 8
    assert max(running_counts[-5:]) <= 4


def test_captured_tool_calls_are_not_sent_to_the_next_turn(tmp_path):
    turns = [{"user": "Hello", "assert": [{"type": "tool-call", "value": "lookup"}]}, {"user": "And?"}]
    tests = [{"turns": turns, "assert": [{"type": "equals", "value": "earlier calls: 0"}]}]
    write_suite(tmp_path, f"{APP_PATH}:echo_earlier_tool_calls", {}, provider={"version": "1"}, tests=tests)

    runs = [run_with_mock(tmp_path, "run") for _ in range(2)]

    assert [(run.trials[0]["outcome"], len(run.log)) for run in runs] == [("pass", 4), ("pass", 0)]


def test_blank_output_with_captured_tool_calls_passes_only_a_tool_check(tmp_path):
    checks = [{"type": "latency", "max_ms": 100_000}, {"type": "tool-call", "value": "lookup"}]
    tests = [
        {"id": check["type"], "vars": {"name": "a", "agent": "drop_answer"}, "assert": [check]}
        for check in checks
    ]
    write_suite(tmp_path, APP, {}, tests=tests)

    run = run_with_mock(tmp_path, "run")

    assert {trial["case"]: trial["outcome"] for trial in run.trials} == {
        "latency": "fail",
        "tool-call": "pass",
    }


def test_requests_per_minute_counts_captured_calls(tmp_path):
    write_suite(tmp_path, APP, repeat_agents(["with_httpx"], 6), requests_per_minute=600)

    run = run_with_mock(tmp_path, "run", "--concurrency", "1")

    # Trials alone would be 0.1 s apart.
    assert run.log[-1]["time"] - run.log[2]["time"] > 0.65


def test_capture_can_be_turned_off(tmp_path):
    write_suite(tmp_path, APP, repeat_agents(["with_httpx"], 2), TEXT_CHECKS, provider={"capture": False})

    run = run_with_mock(tmp_path, "run")

    assert [(trial["outcome"], trial.get("trace")) for trial in run.trials] == [("pass", None)] * 2
    assert "2 calls" in run.output
    assert "attributed" not in run.output


def test_cached_answer_keeps_its_trace_and_costs_no_call(tmp_path):
    write_suite(tmp_path, APP, {"a": "with_httpx"}, provider={"version": "1"})
    [first] = run_with_mock(tmp_path, "run").trials

    run = run_with_mock(tmp_path, "run")

    assert run.log == []
    assert run.trials[0]["trace"] == [call | {"replayed": True} for call in first["trace"]]
    assert (run.trials[0]["outcome"], run.trials[0].get("model_calls")) == ("pass", None)


def test_urllib3_1_is_not_patched():
    pool_type = type("Pool", (), {"_make_request": print})

    patch_urllib3(SimpleNamespace(__version__="1.26.20", HTTPConnectionPool=pool_type))

    assert pool_type._make_request is print


def test_returned_usage_is_kept_if_a_captured_count_is_unknown():
    returned = Usage(input_tokens=10, output_tokens=5)
    recording = Recording(trace=(ModelCall(usage=Usage(input_tokens=100)),))

    assert merge_captured_calls(Response("yes", usage=returned), recording).usage == returned


def test_library_callable_is_captured_on_the_callers_loop(tmp_path):
    shutil.copy(APP_PATH, tmp_path / "app.py")
    (tmp_path / "evaluate.py").write_text(
        "import asyncio, app, errorbar\n"
        "names = ['in_own_task', 'in_shared_executor', 'under_shared_semaphore']\n"
        "tests = [{'id': name, 'vars': {'name': name, 'agent': name}} for name in names]\n"
        "defaults = {'assert': [{'type': 'tool-call', 'value': 'lookup'}]}\n"
        "suite = errorbar.Suite(suite='s', providers=[app.run_agent], defaults=defaults, tests=tests)\n"
        "asyncio.run(errorbar.run_async(suite))\n"
    )

    run = run_with_mock(tmp_path, module="evaluate")

    assert (len(run.trials), find_mismatches(run)) == (3, {}), run.output


def test_no_http_library_is_imported_for_an_app_that_uses_none(tmp_path):
    (tmp_path / "app.py").write_text(
        "import sys\n"
        "def answer(request):\n"
        "    return str({'httpx', 'httpx2', 'aiohttp', 'urllib3', 'openai'} & set(sys.modules))\n"
    )
    write_suite(tmp_path, "app.py:answer", {"a": ""}, TEXT_CHECKS)

    assert run_with_mock(tmp_path, "run").trials[0]["output"] == "set()"


def test_base_calls_are_captured_and_replayed_through_every_transport(tmp_path):
    shutil.copy(APP_PATH, tmp_path / "app.py")
    cases = repeat_agents(TRANSPORTS, 1) | {f"{name}:gzip": name for name in TRANSPORTS}
    write_suite(
        tmp_path, "app.py:run_agent", cases | {f"{name}:stall": name for name in ABANDONING}, TEXT_CHECKS
    )
    commit_directory(tmp_path)
    with (tmp_path / "app.py").open("a") as file:
        file.write("\nUNUSED = 1\n")

    run = run_with_mock(tmp_path, "run", "--against", "git:main", "--repeat", "1")

    base_trials = [trial for trial in run.trials if trial["variant"].endswith("@base")]
    head_trials = [trial for trial in run.trials if trial not in base_trials]
    assert len(base_trials) == len(head_trials) == 15, run.output
    assert sum(trial["model_calls"] for trial in base_trials) == len(run.log) == 27
    assert {(trial["outcome"], trial["model_calls"]) for trial in head_trials} == {("pass", 0)}
    assert all(call["replayed"] for trial in head_trials for call in trial["trace"])

    def list_answers(trials):
        return {trial["case"]: (trial["output"], trial.get("usage"), trial["tool_calls"]) for trial in trials}

    assert list_answers(head_trials) == list_answers(base_trials)


def test_pytest_plugin_captures_the_calls_of_marked_tests(tmp_path):
    shutil.copy(APP_PATH, tmp_path / "app.py")
    (tmp_path / "test_app.py").write_text(
        "import app, pytest\n"
        "@pytest.mark.errorbar(repeat=2)\n"
        "def test_sync(): assert app.in_shared_executor('sync') == app.KEY\n"
        "@pytest.mark.errorbar(repeat=2)\n"
        "async def test_async(): assert await app.with_aiohttp('async')\n"
        "def test_unmarked(): app.with_httpx('unmarked')\n"
    )

    run = run_with_mock(tmp_path, "-p", "no:asyncio", "-p", "no:anyio", module="pytest")

    assert [trial["model_calls"] for trial in run.trials] == [2] * 4, run.output
    usages = [get_trial_usage(trial) for trial in run.trials[2:]]
    assert tuple(map(sum, zip(*usages, strict=True))) == run.count_mock_usage("async")
    assert run.trials[2]["tool_calls"][0]["result"] == "status=shipped"
    assert run.trials[0]["traceback"].splitlines()[1].endswith("in test_sync")
    assert "literal-key" not in str(run.trials)
    assert "attributed" not in run.output

    run = run_with_mock(tmp_path, "-o", "errorbar_capture=false", "-k", "test_sync", module="pytest")
    assert [trial.get("trace") for trial in run.trials] == [None] * 2
