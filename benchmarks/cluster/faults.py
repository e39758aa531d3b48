"""Slow tests on a real cluster, each with its own: pytest benchmarks/cluster/faults.py"""

import itertools
import os
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from conftest import _clear_ambient_environment, project  # noqa: F401
from support.cluster import (
    SHORT_CONNECT_TIMEOUT_ENV,
    WORKER_API_KEY,
    DaskTestCluster,
    read_agent_log,
    wait_for_result,
    write_agent_suite,
)
from support.project import make_scripts, wait_until
from support.server import MockResponse, make_chat_response, make_chat_tool_calls

import errorbar

# ruff: noqa: F811


@pytest.fixture
def empty_cluster(tmp_path_factory):
    with DaskTestCluster(tmp_path_factory.mktemp("dask")) as lab:
        yield lab


@pytest.fixture
def cluster(empty_cluster):
    return empty_cluster.start_cluster("a", "b")


def list_worker_children(worker):
    tasks = Path(f"/proc/{worker.pid}/task").glob("*/children")
    child_pids = []
    for task in tasks:
        try:
            child_pids += task.read_text().split()
        except OSError:
            continue
    return [int(pid) for pid in child_pids]


def count_answers(project):
    return Counter(case for what, case, _ in read_agent_log(project) if what == "answer")


def test_cluster_gate_matches_local_calls_and_verdict(cluster, project):
    project.write_scripted_suite(make_scripts(20, "P") | make_scripts(5, "PPF", "noisy"))
    assert cluster.run(project, "baseline", "record").code == 0
    assert len(project.calls) == 250
    project.write("scripts.json", make_scripts(20, "P") | make_scripts(5, "PPF", "noisy") | {"c3": "F"})
    here, expected = project.run("--against", "baseline"), sorted(project.calls)
    there = cluster.run(project, "--against", "baseline")
    assert sorted(project.calls) == expected
    assert (there.code, there.json["summary"]) == (1, here.json["summary"])


def test_rate_limit_and_cost_limit_are_shared_by_workers(cluster, project):
    with cluster.create_mock_server(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, 30, {"price": {"call": 1}})
        stopped = cluster.run(project, "--rpm", 600, "--max-cost", 12)
        assert (stopped.code, len(server.requests)) == (3, 12)
        # The first is answered before the second is allowed, and ten gaps follow.
        assert server.requests[-1].arrived_s - server.requests[0].arrived_s > 0.99
        assert cluster.run(project, "--resume", "--max-cost", 100).variant["passed"] == 30
        assert len(server.requests) == 30
        assert cluster.run(project).variant["replayed"] == 30
        assert len(server.requests) == 30


def test_invalid_api_key_stops_calls_on_every_worker(cluster, project):
    with cluster.create_mock_server(
        lambda request: MockResponse(401, {"error": {"message": f"bad key {WORKER_API_KEY}"}})
    ) as server:
        project.write_model_suite(server, 40, {"api_key": "${APP_API_KEY}"})
        result = cluster.run(project, "-j", 2)
    assert (result.code, result.variant["errored"]) == (3, 40)
    assert len(server.requests) <= 2
    assert WORKER_API_KEY.encode() not in project.read_stored_bytes() + (result.out + result.err).encode()


def test_tools_and_judges_run_on_the_workers(cluster, project):
    project.write("tool.py", "import os\ndef where(arguments):\n    return os.environ['WORKER']\n")

    def model(request):
        if request.json["model"] == "judge":
            return make_chat_response('{"reason": "fine", "pass": true, "score": 1}')
        return (
            make_chat_response(f"on {request.tool_results[0]}")
            if request.tool_results
            else make_chat_tool_calls(("where", {}))
        )

    with cluster.create_mock_server(model) as server:
        project.write_model_suite(
            server,
            4,
            tools=[{"name": "where", "function": "tool.py:where"}],
            grader={"type": "openai", "model": "judge", "base_url": server.url},
            defaults={"assert": [{"type": "llm-rubric", "value": "It says where."}]},
        )
        result = cluster.run(project)
    assert (result.code, len(server.requests)) == (0, 12)
    assert {project.read_trials(f"q{n}")[0]["output"] for n in range(4)} == {"on a", "on b"}


def test_all_turns_of_a_trial_use_one_worker_and_workspace(cluster, project):
    provider = {
        "type": "exec",
        "workdir": "scratch",
        "env": {"TOOL_API_KEY": "${APP_API_KEY}"},
        "setup": ["sh", "-c", "echo $WORKER > trail"],
        "command": ["sh", "-c", "echo $WORKER >> trail; echo $(cat trail) $TOOL_API_KEY"],
        "teardown": ["sh", "-c", 'echo down >> "$ERRORBAR_SUITE/calls.log"'],
    }
    turns = [{"user": "one"}, {"user": "two"}]
    tests = [
        {"id": f"c{n}", "turns": turns, "assert": [{"type": "contains", "value": "sk-"}]} for n in range(4)
    ]
    project.write_suite(providers=[provider], tests=tests)
    assert cluster.run(project).code == 0
    assert {project.read_trials(f"c{n}")[0]["output"] for n in range(4)} == {
        "a a a [secret]",
        "b b b [secret]",
    }
    assert len(read_agent_log(project)) == 4


def test_worker_loads_current_code_from_its_own_directory(empty_cluster, project, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    empty_cluster.start_cluster().add_workers("a", env={"ERRORBAR_WORKER_DIR": str(copy)})
    project.write("agent.py", "import helper\ndef answer(request):\n    return helper.WORD\n")
    project.write("helper.py", "")
    project.write("notes.txt", "one")
    project.write_suite(
        providers=["python:agent.py:answer"], tests=[{"assert": [{"type": "equals", "value": "yes"}]}]
    )
    assert "ERRORBAR_WORKER_DIR" in empty_cluster.run(project).err
    for word, code in (("yes", 0), ("never", 1)):
        project.write("helper.py", f"WORD = {word!r}")
        project.commit()
        shutil.copytree(project.directory, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        assert empty_cluster.run(project).code == code
    project.write("notes.txt", "two")
    refused = empty_cluster.run(project)
    assert refused.code == 2
    assert "differs in notes.txt" in refused.err


def test_worker_with_different_errorbar_version_is_rejected(empty_cluster, project, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    shutil.copytree(Path(errorbar.__file__).parent, other / "errorbar")
    (other / "errorbar" / "patch.py").write_text("PATCHED = True")
    empty_cluster.start_cluster("a").add_workers("b", env={"PYTHONPATH": str(other)})
    write_agent_suite(project, [""])
    result = empty_cluster.run(project)
    assert (result.code, read_agent_log(project)) == (2, [])
    assert "Install the same one" in result.err


def test_worker_with_missing_key_or_different_model_is_rejected(empty_cluster, project):
    empty_cluster.start_cluster().add_workers("a", env={"MODEL": "small"})
    with empty_cluster.create_mock_server(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, 1, {"model": "${MODEL}", "api_key": "${OTHER_KEY}"})
        assert "differs in 'model' of m" in empty_cluster.run(project, env={"MODEL": "large"}).err
        assert (
            "OTHER_KEY is not set"
            in empty_cluster.run(project, env={"MODEL": "small", "OTHER_KEY": WORKER_API_KEY}).err
        )
        assert (
            "holds a secret" in empty_cluster.run(project, "--use", f"{server.url}/?key={WORKER_API_KEY}").err
        )
    assert server.requests == []


def test_late_workers_join_only_if_compatible(empty_cluster, project, tmp_path_factory):
    write_agent_suite(project, ["answer"] * 2 + [""] * 6)
    running = empty_cluster.start_cluster("a").start_run(project, "-j", 2)
    read_agent_log(project, 2)
    empty_cluster.add_workers("unfit", env={"ERRORBAR_WORKER_DIR": str(tmp_path_factory.mktemp("empty"))})
    for line in running.stderr:
        if "Not using the worker" in line:
            break
    empty_cluster.kill(empty_cluster.workers["a"])
    empty_cluster.add_workers("late")
    project.write("go", "")
    assert wait_for_result(running).variant["passed"] == 8
    assert Counter(worker for what, _, worker in read_agent_log(project) if what == "answer") == {
        "a": 2,
        "late": 8,
    }


def test_worker_restarted_at_same_address_repeats_no_side_effect(empty_cluster, project):
    write_agent_suite(project, ["answer", ""], [{"side_effects": True}])
    empty_cluster.start_cluster()
    settings = ("--worker-port", "9000")
    empty_cluster.wait_until_ready(first := empty_cluster.start_worker(*settings, env={"WORKER": "a"}))
    running = empty_cluster.start_run(project, "-j", 1)
    read_agent_log(project, 1)
    # While the client sleeps, Dask starts the lost task again on the new worker.
    running.send_signal(signal.SIGSTOP)
    empty_cluster.kill(first)
    empty_cluster.wait_until_ready(second := empty_cluster.start_worker(*settings, env={"WORKER": "b"}))
    wait_until(lambda: list_worker_children(second))
    project.write("go", "")
    running.send_signal(signal.SIGCONT)
    result = wait_for_result(running)
    assert (result.code, count_answers(project)) == (3, {"0": 1, "1": 1})
    assert empty_cluster.run(project, "--resume").code == 3
    assert count_answers(project) == {"0": 1, "1": 1}
    assert empty_cluster.run(project, "--resume", "--resend").code == 0


def test_suspended_worker_is_dropped_after_dask_ttl(empty_cluster, project):
    write_agent_suite(project, ["answer"] * 4)
    empty_cluster.scheduler_process, empty_cluster.workers = (
        empty_cluster.start_scheduler({"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "3s"}),
        {},
    )
    empty_cluster.add_workers("a", "b")
    running = empty_cluster.start_run(project)
    read_agent_log(project, 4)
    os.killpg(empty_cluster.workers["a"].pid, signal.SIGSTOP)
    project.write("go", "")
    assert wait_for_result(running).variant["passed"] == 4


@pytest.mark.parametrize("code", [0, 9])
def test_trial_that_exits_its_process_is_an_error_and_worker_survives(empty_cluster, project, code):
    project.write(
        "agent.py", f"import os\ndef answer(request):\n    return request.prompt or os._exit({code})\n"
    )
    tests = [{"vars": {"input": text}, "assert": [{"type": "contains", "value": "a"}]} for text in ("", "a")]
    project.write_suite(providers=["python:agent.py:answer"], tests=tests)
    result = empty_cluster.start_cluster("a").run(project, "-j", 1)
    assert (result.code, result.variant["passed"], result.variant["errored"]) == (3, 1, 1)
    assert f"ended with code {code}" in result.json["summary"]
    assert result.variant["provider"]["calls"] == 2


def test_repeated_worker_kills_record_each_trial_once(cluster, project):
    write_agent_suite(
        project,
        [""] * 600,
        [{"id": "plain"}, {"id": "risky", "function": "risky.py:answer", "side_effects": True}],
    )
    project.write(
        "risky.py",
        "import agent\ndef answer(request):\n    agent.log('risky', request.vars)\n    return 'yes'\n",
    )
    running = cluster.start_run(project, "--rpm", 6000)
    for number, name in enumerate("abc", start=1):
        read_agent_log(project, 450 * number)
        cluster.kill(cluster.workers[name])
        cluster.add_workers(chr(ord(name) + 2))
    plain, risky = wait_for_result(running).json["variants"]
    assert (plain["passed"], plain["trials"], risky["passed"] + risky["errored"]) == (600, 600, 600)
    sent = Counter(case for what, case, _ in read_agent_log(project) if what == "risky")
    assert set(sent.values()) == {1}
    assert risky["passed"] <= len(sent)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:8786", "127.0.0.1", "nonsense://127.0.0.1:1"])
def test_unreachable_scheduler_is_an_input_error(empty_cluster, project, address):
    write_agent_suite(project, [""])
    empty_cluster.address = address
    result = empty_cluster.run(project, env=SHORT_CONNECT_TIMEOUT_ENV)
    assert (result.code, result.out) == (2, "")
    assert "cannot reach a Dask scheduler" in result.err


def test_non_scheduler_port_is_an_input_error(empty_cluster, project):
    write_agent_suite(project, [""])
    with empty_cluster.create_mock_server(lambda request: make_chat_response("yes")) as server:
        empty_cluster.address = server.url.replace("http", "tcp")
        assert empty_cluster.run(project, env=SHORT_CONNECT_TIMEOUT_ENV).code == 2


def test_cluster_without_workers_is_an_input_error(empty_cluster, project):
    write_agent_suite(project, [""])
    empty_cluster.wait_until_ready(empty_cluster.start_scheduler())
    result = empty_cluster.run(project, env=SHORT_CONNECT_TIMEOUT_ENV)
    assert (result.code, result.out) == (2, "")
    assert "no worker for 2 s" in result.err
    assert not (project.directory / ".errorbar").exists()


@pytest.mark.parametrize("fault", ["the scheduler dies", "the scheduler freezes", "every worker dies"])
def test_cluster_failure_yields_no_verdict_and_run_is_resumable(empty_cluster, project, fault):
    write_agent_suite(project, ["", "", "answer"])
    running = empty_cluster.start_cluster("a").start_run(
        project, "-j", 1, env=dict.fromkeys(SHORT_CONNECT_TIMEOUT_ENV, "5s")
    )
    read_agent_log(project, 5)
    if fault == "the scheduler freezes":
        empty_cluster.scheduler_process.send_signal(signal.SIGSTOP)
    else:
        empty_cluster.kill(
            empty_cluster.scheduler_process if fault == "the scheduler dies" else empty_cluster.workers["a"]
        )
    result = wait_for_result(running)
    assert (result.code, result.out) == (3, "")
    assert "There is no verdict" in result.err
    project.write("go", "")
    local = wait_for_result(
        empty_cluster.start_errorbar("run", "--resume", cwd=project.directory, env={"WORKER": "here"})
    )
    assert (local.code, count_answers(project)) == (0, {"0": 1, "1": 1, "2": 2})


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_client_signal_terminates_trials_on_workers(cluster, project, signal_number):
    log = 'echo {} >> "$ERRORBAR_SUITE/calls.log"'
    provider = {
        "type": "exec",
        "command": ["sh", "-c", log.format("up") + "; test -e go || sleep 60; echo yes"],
        "teardown": ["sh", "-c", log.format("down")],
    }
    project.write_scripted_suite(make_scripts(4, "P"), providers=[provider])
    running = cluster.start_run(project)
    read_agent_log(project, 4)
    running.send_signal(signal_number)
    result = wait_for_result(running)
    if signal_number == signal.SIGINT:
        assert (result.code, len(read_agent_log(project))) == (130, 8)
        assert f"--scheduler {cluster.address} --resume" in result.err
    started = time.monotonic()
    wait_until(lambda: not any(map(list_worker_children, cluster.workers.values())))
    assert time.monotonic() - started < 10
    assert list(itertools.chain(*read_agent_log(project))) == ["up"] * 4 + ["down"] * 4
    project.write("go", "")
    assert cluster.run(project, "--resume").variant["passed"] == 4
    for process in (cluster.scheduler_process, *cluster.workers.values()):
        assert "Traceback" not in cluster.read_log(process) or signal_number == signal.SIGKILL


def test_concurrent_runs_share_single_threaded_workers(cluster, project):
    write_agent_suite(project, ["answer"] * 2)
    both = [cluster.start_run(project), cluster.start_run(project)]
    read_agent_log(project, 4)
    project.write("go", "")
    assert [wait_for_result(item).code for item in both] == [0, 0]


@pytest.mark.parametrize("stop", [os.kill, os.killpg])
def test_trials_of_terminated_worker_are_reassigned(cluster, project, stop):
    write_agent_suite(project, ["answer"] * 4)
    running = cluster.start_run(project)
    read_agent_log(project, 4)
    stop(cluster.workers["a"].pid, signal.SIGTERM)
    read_agent_log(project, 6)
    project.write("go", "")
    assert wait_for_result(running).variant["passed"] == 4
    cluster.workers["a"].wait(20)


def test_run_succeeds_on_workers_managed_by_dask_nanny(empty_cluster, project):
    write_agent_suite(project, [""] * 4)
    empty_cluster.start_cluster().wait_until_ready(empty_cluster.start_worker("--nanny", env={"WORKER": "a"}))
    assert empty_cluster.run(project).code == 0


def test_worker_without_errorbar_is_rejected_and_keeps_running(empty_cluster, project, tmp_path_factory):
    shadow = tmp_path_factory.mktemp("shadow")
    (shadow / "errorbar.py").write_text("raise ModuleNotFoundError('No module named errorbar')")
    without = {"PYTHONPATH": str(shadow)}
    empty_cluster.wait_until_ready(
        empty_cluster.start_scheduler(without), empty_cluster.start_worker(env={"WORKER": "a"})
    )
    write_agent_suite(project, [""])
    assert empty_cluster.run(project).code == 0
    empty_cluster.wait_until_ready(bare := empty_cluster.start_worker(env=without))
    result = empty_cluster.run(project)
    assert (result.code, bare.poll()) == (2, None)
    assert "needs this errorbar installed" in result.err


_QUEUE_RECORDER = """
def dask_setup(scheduler):
    put = scheduler.handlers["queue_put"]

    async def tapped(name=None, data=None, timeout=None):
        with open("passed", "ab") as file:
            file.write(data)
        await put(name=name, data=data, timeout=timeout)

    scheduler.handlers["queue_put"] = tapped
"""


def test_client_and_worker_secrets_are_not_sent_to_scheduler(empty_cluster, project):
    (empty_cluster.directory / "tap.py").write_text(_QUEUE_RECORDER)
    empty_cluster.start_scheduler({"DASK_DISTRIBUTED__SCHEDULER__PRELOAD": "['tap.py']"})
    empty_cluster.wait_until_ready(empty_cluster.start_worker(env={"APP_API_KEY": WORKER_API_KEY}))

    def echo(request):
        header = request.headers["authorization"]
        return (
            make_chat_response(f"yes {header}")
            if request.prompt == "q0"
            else MockResponse(400, {"error": {"message": header}})
        )

    with empty_cluster.create_mock_server(echo) as server:
        project.write_model_suite(server, 2, {"api_key": "${APP_API_KEY}"})
        result = empty_cluster.run(project, env={"APP_API_KEY": "sk-the-clients-own-key"})
    assert (result.variant["passed"], result.variant["errored"]) == (1, 1)
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {WORKER_API_KEY}"}
    passed = (empty_cluster.directory / "passed").read_bytes()
    assert b"yes Bearer [secret]" in passed
    assert b"sk-" not in passed
