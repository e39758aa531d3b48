"""Limits on cost, calls, threads and side effects apply when calls fail."""

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response, make_chat_tool_calls

pytestmark = pytest.mark.usefixtures("short_retry_delays")

CHECKS = {"assert": [{"type": "contains", "value": "yes"}]}

SLOW_BOT = """
import threading, time

lock, running = threading.Lock(), []

def answer(request):
    with lock, open("calls.log", "a") as log:
        running.append(request)
        log.write(f"{len(running)}\\n")
    time.sleep(request.vars["seconds"])
    with lock:
        running.pop()
    return "yes"
"""


def write_slow_suite(project, durations):
    project.write("slow.py", SLOW_BOT)
    provider = {"type": "python", "function": "slow.py:answer", "timeout_s": 0.05}
    tests = [{"vars": {"seconds": seconds, "n": n}} for n, seconds in enumerate(durations)]
    project.write_suite(providers=[provider], defaults=CHECKS, tests=tests)


@pytest.mark.parametrize("scripts", [make_scripts(20, "E"), {"first": "P"} | make_scripts(20, "E")])
def test_max_cost_includes_failed_calls(project, scripts):
    project.write_scripted_suite(scripts, {"price": {"call": 0.5}})
    result = project.run("--max-cost", 2)
    assert (result.code, len(project.calls), result.variant["provider"]["cost_usd"]) == (3, 4, 2)


def test_max_cost_counts_each_app_retry(project):
    with MockServer(lambda request: MockResponse(500)) as server:
        provider = {"type": "http", "url": server.url, "price": {"call": 1}}
        project.write_suite(
            providers=[provider], defaults=CHECKS, tests=[{"vars": {"n": n}} for n in range(5)]
        )
        assert (project.run("--max-cost", 2).code, len(server.requests)) == (3, 2)


def test_max_cost_charges_model_timeouts_at_max_tokens(project):
    with MockServer(lambda request: make_chat_response("yes", delay_s=5)) as server:
        project.write_model_suite(
            server, 10, {"price": {"output": 1000}, "max_tokens": 500, "timeout_s": 0.3}
        )
        assert (project.run("--max-cost", 1.2).code, len(server.requests)) == (3, 2)


def test_failed_call_of_unknown_cost_stops_run_with_max_cost(project):
    project.write_scripted_suite(make_scripts(5, "E"))
    result = project.run("--max-cost", 2)
    assert (len(project.calls), "cost is unknown" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("provider", "prompt"),
    [
        ({"price": {"call": 5}}, "q"),
        ({"price": {"input": 1000}}, "word " * 4000),
        ({"price": {"output": 1000}, "max_tokens": 5000}, "q"),
    ],
    ids=["call", "input", "output"],
)
def test_first_call_of_known_price_cannot_exceed_max_cost(project, provider, prompt):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, provider=provider, prompts=[prompt])
        result = project.run("--max-cost", 2)
        assert (result.code, server.requests, "could cost $5" in result.err) == (3, [], True)
        project.run()
        assert project.run("--max-cost", 2).code == 0, "a cache hit costs nothing"


def write_call_limited_gate(project):
    project.write_scripted_suite(make_scripts(20, "P") | make_scripts(20, "PF" * 30, "v"))
    project.run_cli("baseline", "record")
    assert project.calls
    return ["--against", "baseline", "--max-calls", 40, "--tolerance", 0.1]


def test_resume_can_increase_max_calls(project):
    flags = write_call_limited_gate(project)
    project.write_scripted_suite(
        make_scripts(20, "P") | make_scripts(10, "PF" * 30, "v") | {f"v{n}": "FP" * 30 for n in range(10, 20)}
    )
    first = project.run(*flags)
    assert first.json["verdict"] == "inconclusive"
    assert "max_calls = 40, not 39" in project.run_expecting_input_error("run", "--resume", "--max-calls", 39)
    result = project.run("--resume", "--max-calls", 2000)
    calls = project.calls
    assert (result.id, result.code, len(calls) == len(set(calls)) > 40) == (first.id, 0, True)
    for repeated in (project.run_json("report"), project.run("--resume")):
        assert (repeated.code, repeated.json["gate"]["max_calls"]) == (0, 2000)


def test_higher_max_calls_does_not_change_final_verdict(project):
    flags = write_call_limited_gate(project)
    project.write_scripted_suite(make_scripts(20, "FP") | make_scripts(20, "FP", "v"))
    assert (project.run(*flags).code, len(project.calls)) == (1, 40)
    result = project.run("--resume", "--max-calls", 2000)
    assert (result.code, project.calls, "not raised" in result.err) == (1, [], True)


def test_merge_finish_can_increase_max_calls(project):
    flags = write_call_limited_gate(project)
    project.write_scripted_suite(
        make_scripts(20, "P") | make_scripts(10, "PF" * 30, "v") | {f"v{n}": "FP" * 30 for n in range(10, 20)}
    )
    shard = project.run_cli("run", *flags, "--shard", "1/1").out.splitlines()[1]
    assert project.run_json("merge", shard, "--finish").json["verdict"] == "inconclusive"
    assert project.run_json("merge", shard, "--finish", "--max-calls", 2000).code == 0


def test_run_aborts_when_all_calls_raise(project):
    project.write_scripted_suite(make_scripts(1000, "E"))
    result = project.run("--error-budget", 0.99, "--allow-inconclusive")
    assert (result.code, "Stopped calling bot" in result.err) == (3, True)
    assert 30 <= len(project.calls) <= 40


@pytest.mark.parametrize(
    "scripts",
    [
        make_scripts(150, "E") | make_scripts(5, "P", "p"),
        make_scripts(60, "E") | make_scripts(20, "P", "p") | make_scripts(75, "E", "e"),
    ],
    ids=["last", "middle"],
)
def test_run_completes_all_cases_when_some_calls_raise(project, scripts):
    project.write_scripted_suite(scripts)
    assert project.run().variant["missing"] == 0
    assert sorted(project.calls) == sorted(f"{name} 0" for name in scripts)


def test_cache_only_replays_tool_results_and_runs_no_tool(project):
    source = "def look(arguments):\n    open('calls.log', 'a').write('x\\n')\n    return {!r}\n"
    project.write("tools.py", source.format("found"))
    with MockServer(
        lambda request: (
            make_chat_response("yes") if request.tool_results else make_chat_tool_calls(("look", {}))
        )
    ) as server:
        project.write_model_suite(server, tools=[{"name": "look", "function": "tools.py:look"}])
        assert (project.run().code, project.calls) == (0, ["x"])
    assert (project.run("--cache-only").code, project.calls) == (0, [])
    project.write("tools.py", source.format("edited"))
    result = project.run("--cache-only")
    assert (result.code, project.calls, "runs no tool" in result.json["summary"]) == (3, [], True)


def test_hanging_tool_times_out(project):
    project.write("tools.py", "import time\ndef look(arguments):\n    time.sleep(20)\n")
    with MockServer(lambda request: make_chat_tool_calls(("look", {}))) as server:
        tools = [{"name": "look", "function": "tools.py:look"}]
        project.write_model_suite(server, provider={"timeout_s": 1}, tools=tools, max_tool_rounds=1)
        assert "did not return within 1 s" in project.run().json["summary"]


def test_timed_out_sync_functions_count_against_concurrency(project):
    write_slow_suite(project, [0.3] * 8)
    assert project.run("-j", 2).variant["errored"] == 8
    running_counts = list(map(int, project.calls))
    assert (len(running_counts), max(running_counts)) == (8, 2)


def test_hanging_sync_functions_do_not_block_run(project, monkeypatch):
    monkeypatch.setattr("errorbar.engine.limits._MIN_WAIT_S", 0.3)
    write_slow_suite(project, [600] * 8)
    result = project.run("-j", 2)
    assert (result.code, len(project.calls), "hold all threads" in result.err) == (3, 2, True)
