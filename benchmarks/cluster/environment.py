"""A real Dask scheduler and workers, in a network namespace that has only loopback.

Dask detects its local IP address by connecting a socket to a public address, so every Dask process runs
inside the namespace.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_NO_DASHBOARD = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_SEND_SOCKET_SCRIPT = """
import socket, sys
listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno()])
"""


def get_unavailable_reason():
    """Return why no network namespace can be created, or `None` if one can."""
    try:
        tried = subprocess.run(
            [*_UNSHARE, "sh", "-c", "ip link set lo up && nsenter --version"], capture_output=True, text=True
        )
    except OSError as error:
        return f"no network namespace can be made here: {error}"
    return f"no network namespace can be made here: {tried.stderr.strip()}" if tried.returncode else None


class DaskEnvironment:
    address = "tcp://127.0.0.1:8786"

    def __init__(self, directory):
        self.directory = Path(directory)
        self._started = []
        self._logs = {}

    def __enter__(self):
        self._namespace_process = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "ip link set lo up && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace_process.stdout.readline() == b"up\n"
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            self.kill(process)
        self._namespace_process.communicate()

    def start_python(self, *arguments, env=(), **settings):
        """Start Python in the namespace, in a new process group."""
        enter = [
            "nsenter",
            f"--target={self._namespace_process.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        process = subprocess.Popen(
            [*enter, sys.executable, *map(str, arguments)],
            env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.directory)} | dict(env),
            start_new_session=True,
            **{"cwd": self.directory} | settings,
        )
        self._started.append(process)
        return process

    def kill(self, process):
        """Kill the process group of `process`, to simulate a machine failure."""
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    def start_scheduler(self, env=()):
        return self._start_dask_process("dask_scheduler", "--port", "8786", env=env)

    def start_worker(self, *arguments, env=()):
        return self._start_dask_process(
            "dask_worker", self.address, "--nthreads", "1", "--no-nanny", *arguments, env=env
        )

    def _start_dask_process(self, command, *arguments, env):
        log = self.directory / f"{command}-{len(self._started)}.log"
        with log.open("w") as file:
            process = self.start_python(
                "-m",
                f"distributed.cli.{command}",
                *arguments,
                *_NO_DASHBOARD,
                env=env,
                stdout=file,
                stderr=file,
            )
        self._logs[process] = log
        return process

    def read_log(self, process):
        return self._logs[process].read_text()

    def wait_until_ready(self, *processes):
        deadline = time.monotonic() + 60
        for process in processes:
            while "Registered to" not in (log := self.read_log(process)) and "Scheduler at" not in log:
                assert process.poll() is None, log
                assert time.monotonic() < deadline, log
                time.sleep(0.02)

    def start_errorbar(self, *arguments, cwd, env=()):
        pipe = subprocess.PIPE
        return self.start_python(
            "-m", "errorbar", *arguments, cwd=cwd, env=env, stdout=pipe, stderr=pipe, text=True
        )

    def create_listener(self):
        """Return a socket that listens in the namespace, for a server that runs outside it."""
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            self.start_python(
                "-Sc", _SEND_SOCKET_SCRIPT, child_socket.fileno(), pass_fds=[child_socket.fileno()]
            ).wait()
            return socket.socket(fileno=socket.recv_fds(parent_socket, 1, 1)[1][0])
