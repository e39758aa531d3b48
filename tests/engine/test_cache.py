import itertools
import json

import pytest
from support.server import MockResponse, MockServer, make_chat_response


@pytest.fixture
def server():
    counter = itertools.count()
    with MockServer(lambda request: make_chat_response(f"yes {next(counter)}", delay_s=0.02)) as running:
        yield running


def get_outputs(project, case="q0"):
    return [trial["output"] for trial in project.read_trials(case)]


def test_second_run_replays_outputs_and_latency_at_zero_cost(project, server):
    project.write_model_suite(server, repeat=4)
    project.run()
    first = project.read_trials("q0")
    second_run = project.run().variant
    assert len({trial["output"] for trial in first}) == len(server.requests) == 4
    assert [(t["output"], t["latency_ms"]) for t in project.read_trials("q0")] == [
        (t["output"], t["latency_ms"]) for t in first
    ]
    assert second_run["provider"] == {
        "calls": 0,
        "replayed": 4,
        "input_tokens": 0,
        "output_tokens": 0,
        "cost_usd": 0,
    }
    assert "4 of 4 answers were replayed" in project.run_cli("report").out


def test_higher_repeat_calls_provider_only_for_new_trials(project, server):
    project.write_model_suite(server)
    project.run("--repeat", 2)
    assert project.run_json("validate", "--repeat", 5).json["provider_calls"] == 3
    assert project.run("--repeat", 5).variant["provider"]["calls"] == 3


@pytest.mark.parametrize(
    "change",
    [
        {"model": "b"},
        {"temperature": 0.9},
        {"params": {"top_k": 3}},
        {"headers": {"X-Route": "b"}},
        {"version": "2"},
    ],
)
def test_request_change_is_a_cache_miss(project, server, change):
    project.write_model_suite(server, provider={"temperature": 0})
    project.run()
    project.write_model_suite(server, provider={"temperature": 0} | change)
    assert project.run().variant["replayed"] == 0


def test_endpoint_change_is_a_cache_miss(project, server):
    project.write_model_suite(server)
    project.run()
    project.write_model_suite(server, provider={"base_url": f"{server.url}/other"})
    assert project.run().variant["replayed"] == 0


def test_api_key_id_or_timeout_change_is_a_cache_hit(project, server):
    project.write_model_suite(server, provider={"api_key": "first-key-value"})
    project.run()
    project.write_model_suite(
        server, provider={"api_key": "second-key-value", "id": "renamed", "timeout_s": 5}
    )
    assert project.run().variant["replayed"] == 1


def test_identical_requests_in_one_run_have_separate_cache_entries(project, server):
    project.write_model_suite(server, cases=2, prompts=["same", "same"])
    project.run("-j", 1)
    first = get_outputs(project) + get_outputs(project, "q1")
    project.run()
    assert len(set(first)) == len(server.requests) == 4
    assert get_outputs(project) + get_outputs(project, "q1") == first


def test_error_is_not_cached(project):
    mock_responses = [MockResponse(400), make_chat_response("yes")]
    with MockServer(lambda request: mock_responses.pop(0)) as flaky:
        project.write_model_suite(flaky)
        assert [project.run().code, project.run().code] == [3, 0]


def test_no_cache_neither_reads_nor_writes(project, server):
    project.write_model_suite(server)
    project.run()
    project.run("--no-cache")
    assert get_outputs(project) == ["yes 1"]
    project.run()
    assert get_outputs(project) == ["yes 0"]


def test_cache_only_makes_no_call_and_miss_is_an_error(project, server):
    project.write_model_suite(server)
    project.run()
    result = project.run("--cache-only", "--repeat", 2)
    assert (result.code, result.variant["passed"], result.variant["errored"], len(server.requests)) == (
        3,
        1,
        1,
        1,
    )


@pytest.mark.parametrize("gate", [["--against", "latest"], ["--min-pass-rate", "0.1"]])
def test_gate_bypasses_cache_unless_cache_flag_is_set(project, server, gate):
    project.write_model_suite(server, repeat=2)
    project.run()
    assert project.run(*gate).variant["replayed"] == 0
    cached_run = project.run(*gate, "--cache")
    assert (cached_run.code, cached_run.variant["replayed"]) == (0, 2)


def test_diff_with_fully_replayed_run_is_inconclusive(project, server):
    project.write_model_suite(server, cases=3)
    result = project.run_json("diff", project.run().id, project.run().id)
    assert (result.code, "no new evidence" in result.json["summary"]) == (4, True)


def test_function_provider_is_cached_only_with_version(project):
    project.write_scripted_suite({"a": "P", "b": "F"})
    assert [project.run().variant["replayed"] for _ in range(2)] == [0, 0]
    project.write_scripted_suite({"a": "P", "b": "F"}, provider={"version": {"files": ["*.json"]}})
    assert [project.run().variant["replayed"] for _ in range(2)] == [0, 2]
    # The prompt is the same for both cases, so their vars must be in the key.
    project.write_scripted_suite({"a": "P", "b": "F"}, provider={"version": "1"}, prompts=["fixed"])
    assert [project.run().variant["passed"] for _ in range(2)] == [1, 1]
    project.write_scripted_suite({"a": "F", "b": "F"}, provider={"version": {"files": ["*.json"]}})
    assert project.run().variant["passed"] == 0


def test_cache_stats_gc_and_clear_commands(project, server):
    project.write_model_suite(server, cases=3)
    project.run()

    def count_entries():
        return project.run_json("cache", "stats").json["entries"]

    assert (count_entries(), project.run_cli("cache", "gc").out, count_entries()) == (
        3,
        "Removed 0 entries.\n",
        3,
    )
    assert (project.run_cli("cache", "gc", "--days", 0).out, count_entries()) == ("Removed 3 entries.\n", 0)
    project.run()
    assert (project.run_cli("cache", "clear").code, count_entries(), len(project.run_json("runs").json)) == (
        0,
        0,
        2,
    )


def test_corrupt_cache_gives_no_verdict_and_can_be_cleared(project, server):
    project.write_model_suite(server)
    project.write(".errorbar/cache.sqlite", b"not a database" * 100)
    result = project.run_cli("run")
    assert (result.code, result.out, "errorbar cache clear" in result.err) == (3, "", True)
    project.run_cli("cache", "clear")
    assert project.run().code == 0


def test_concurrent_runs_share_one_cache(project, server):
    project.write_model_suite(server, cases=40)
    processes = [project.spawn("run", "--format", "json", "--seed", seed) for seed in range(3)]
    assert [json.loads(process.communicate()[0])["verdict"] for process in processes] == ["pass"] * 3
    assert project.run_json("cache", "stats").json["entries"] == 120


@pytest.mark.parametrize(("cached_output", "current_output"), [("yes", "no"), ("no", "yes")])
def test_comparison_of_stale_cached_responses_is_inconclusive(project, cached_output, current_output):
    with MockServer(lambda request: make_chat_response(cached_output)) as model:
        project.write_model_suite(model, cases=10)
        project.run()
        model.handler = lambda request: make_chat_response(current_output)
        base = project.run("--no-cache").id
        assert project.run_json("diff", base, project.run().id).code == 4


def test_uncached_trials_of_partly_replayed_run_detect_regression(project):
    with MockServer(lambda request: make_chat_response("yes")) as model:
        project.write_model_suite(model, cases=10)
        base = project.run().id
        model.handler = lambda request: make_chat_response("no")
        result = project.run_json("diff", base, project.run("--repeat", 2).id)
    assert (result.code, result.comparison["head_rate"]) == (1, 0)
