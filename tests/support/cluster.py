"""Helpers that run the CLI against a real Dask cluster."""

import importlib.util

import pytest
from support.project import CliResult, wait_until
from support.server import MockServer

from benchmarks.cluster.environment import DaskEnvironment, get_unavailable_reason

WORKER_API_KEY = "sk-only-the-workers-have-this"
SHORT_CONNECT_TIMEOUT_ENV = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}

# Logs each call with its worker. The step named by a case's `wait` blocks until the file `go` exists.
AGENT_SOURCE = """
import os, pathlib, time

HERE = pathlib.Path(__file__).parent

def log(what, variables):
    with open(HERE / "calls.log", "a") as file:
        file.write(f"{what} {variables['n']} {os.environ['WORKER']}\\n")
    while what in variables.get("wait", "") and not (HERE / "go").exists():
        time.sleep(0.01)

def answer(request):
    log("answer", request.vars)
    return "yes"

def check(answer):
    log("check", answer.vars)
    return True
"""


class DaskTestCluster(DaskEnvironment):
    def __enter__(self):
        if reason := get_unavailable_reason() or (
            importlib.util.find_spec("distributed") is None and "Dask is missing"
        ):
            pytest.skip(reason)
        return super().__enter__()

    def start_cluster(self, *names):
        """Start the scheduler and one worker for each of `names`."""
        self.scheduler_process = self.start_scheduler()
        self.workers = {}
        self.add_workers(*names)
        return self

    def add_workers(self, *names, env=()):
        for name in names:
            self.workers[name] = self.start_worker(
                env={"WORKER": name, "APP_API_KEY": WORKER_API_KEY} | dict(env)
            )
        self.wait_until_ready(*(self.workers[name] for name in names))

    def start_run(self, project, *arguments, env=()):
        command = [*(arguments if "baseline" in arguments[:1] else ("run", *arguments))]
        return self.start_errorbar(
            *command, "--scheduler", self.address, "--format", "json", cwd=project.directory, env=env
        )

    def run(self, project, *arguments, env=()):
        return wait_for_result(self.start_run(project, *arguments, env=env))

    def create_mock_server(self, handler):
        server = MockServer(handler)
        server.socket.close()
        server.socket = self.create_listener()
        server.url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        return server


def wait_for_result(process):
    out, err = process.communicate(timeout=90)
    assert "Traceback" not in err, err
    return CliResult(process.returncode, out, err)


def write_agent_suite(project, waits, providers=({},), **keys):
    """Write a suite with one case for each of `waits`: the step that blocks ("answer" or "check"), or ""."""
    project.write("agent.py", AGENT_SOURCE)
    project.write_suite(
        providers=[{"type": "python", "function": "agent.py:answer"} | overrides for overrides in providers],
        defaults={"assert": [{"type": "python", "function": "agent.py:check"}]},
        tests=[{"id": f"c{n}", "vars": {"n": n, "wait": wait}} for n, wait in enumerate(waits)],
        **keys,
    )


def read_agent_log(project, min_lines=0):
    """Wait until the agent's log has `min_lines` lines, and return the fields of each line."""
    log = project.directory / "calls.log"

    def read_lines():
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []

    wait_until(lambda: len(read_lines()) >= min_lines, 60)
    return read_lines()
