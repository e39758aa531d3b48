"""Runs on one real Dask cluster. Slower fault tests are in benchmarks/cluster/faults.py."""

import itertools
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support.cluster import (
    WORKER_API_KEY,
    DaskTestCluster,
    read_agent_log,
    wait_for_result,
    write_agent_suite,
)
from support.project import wait_until
from support.server import MockResponse, make_chat_response


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskTestCluster(tmp_path_factory.mktemp("dask")) as dask_cluster:
        yield dask_cluster.start_cluster("a", "b")


def test_limits_and_cache_are_shared_across_workers_and_secrets_are_redacted(cluster, project):
    arrivals = itertools.count()

    def handle_request(request):
        if next(arrivals) == 2:
            return MockResponse(
                429, {"error": {"message": f"slow down, {WORKER_API_KEY}"}}, {"retry-after-ms": "200"}
            )
        return make_chat_response(
            f"yes {request.headers['authorization']}" if request.prompt == "q0" else "yes", delay_s=0.02
        )

    with cluster.create_mock_server(handle_request) as server:
        checks = [{"type": "not-contains", "value": "sk-only"}]
        provider = {"api_key": "${APP_API_KEY}", "concurrency": 1}
        project.write_model_suite(server, 8, provider, defaults={"assert": checks})
        result = cluster.run(project)
    times = [request.arrived_s for request in server.requests]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(times) == 9
    assert min(gaps) >= 0.02, "one call at a time, over both workers"
    assert gaps[2] >= 0.2, "one worker's 429 delays the other"
    # The output is graded unredacted, and stored without the key.
    assert (result.code, result.variant["passed"], result.variant["failed"]) == (1, 7, 1)
    assert project.read_trials("q0")[0]["output"] == "yes Bearer [secret]"
    assert WORKER_API_KEY.encode() not in project.read_stored_bytes() + (result.out + result.err).encode()
    assert project.run("--cache-only").variant["replayed"] == 7


def test_worker_with_different_code_is_rejected_before_any_call(cluster, project):
    write_agent_suite(project, [""])
    project.write("helper.py", "LIMIT = 1")
    # The client reads the file, and then the suite's own import changes it for the workers.
    project.write("agent.py", (project.directory / "agent.py").read_text() + EDIT_HELPER_SOURCE)
    result = cluster.run(project)
    assert result.code == 2
    assert "differs in helper.py" in result.err
    assert not read_agent_log(project)
    assert not (project.directory / ".errorbar").exists()


EDIT_HELPER_SOURCE = """
if "WORKER" in os.environ:
    (HERE / "helper.py").write_text("LIMIT = 2")
"""


def test_worker_loss_drops_no_trial_and_repeats_no_answer_or_side_effect(cluster, project):
    providers = [{"id": "plain"}, {"id": "risky", "side_effects": True}, {"id": "other"}]
    write_agent_suite(project, ["answer", "answer", "check", "check"], providers)
    # Twelve trials alternate between two workers, so each has every provider and blocking point.
    running = cluster.start_run(project, "-j", 12)
    read_agent_log(project, 18)
    wait_until(lambda: project.read_stored_bytes().count(b"before this answer was graded") == 6)
    cluster.kill(cluster.workers["a"])
    project.write("go", "")
    result = wait_for_result(running)

    assert "Lost the worker" in result.err
    counts = {
        variant["name"]: (variant["passed"], variant["errored"], variant["missing"])
        for variant in result.json["variants"]
    }
    assert (result.code, counts) == (3, {"plain": (4, 0, 0), "risky": (3, 1, 0), "other": (4, 0, 0)})
    assert "--resend" in result.json["summary"]
    answers = Counter(case for event, case, _ in read_agent_log(project) if event == "answer")
    assert answers["0"] + answers["1"] == 6 + 2, (
        "interrupted calls are sent again, except the one with side effects"
    )
    assert answers["2"] + answers["3"] == 6, "answers that had arrived are only graded again"
    assert [variant["provider"]["calls"] for variant in result.json["variants"]] == [5, 4, 5]


def test_stored_run_is_regraded_on_workers(cluster, project):
    project.write_scripted_suite({"a": "P", "b": "F"})
    project.run()
    result = cluster.run(project, "--outputs", "latest")
    assert (result.code, result.variant["passed"], result.variant["failed"]) == (1, 1, 1)


def test_interrupt_cancels_python_api_wait_for_workers(cluster, project):
    project.write_scripted_suite({"a": "P"})
    project.write("bot.py", BLOCK_ON_WORKER_SOURCE)
    script = f"import errorbar\ntry: errorbar.run(scheduler={cluster.address!r})\n"
    running = cluster.start_python(
        "-c", script + "except KeyboardInterrupt: exit(130)", cwd=project.directory
    )
    wait_until((project.directory / "loading").exists)
    running.send_signal(signal.SIGINT)
    try:
        assert running.wait(20) == 130
    finally:
        project.write("go", "")
    assert not (project.directory / ".errorbar").exists()


BLOCK_ON_WORKER_SOURCE = """
import os, pathlib, time

while "WORKER" in os.environ and not pathlib.Path("go").exists():
    pathlib.Path("loading").touch()
    time.sleep(0.01)

def answer(request):
    return "yes"
"""


def test_in_memory_callable_is_rejected_with_scheduler(cluster, project):
    project.write_scripted_suite({"a": "P"})
    script = f"import errorbar; errorbar.run(use=lambda request: 'yes', scheduler={cluster.address!r})"
    running = cluster.start_python("-c", script, cwd=project.directory, stderr=subprocess.PIPE, text=True)
    assert "is not sent to a worker" in running.communicate(timeout=60)[1]


def test_missing_dask_error_has_install_hint(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    project.write_scripted_suite({"a": "P"})
    assert 'pip install ".[cluster]"' in project.run_expecting_input_error(
        "run", "--scheduler", "tcp://127.0.0.1:8786"
    )
