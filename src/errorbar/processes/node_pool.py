"""A pool of persistent Node.js processes, each of which runs one call at a time."""

import atexit
import contextlib
import os
import secrets
import socket
import subprocess
import threading
from pathlib import Path

from msgspec import Struct

from errorbar.processes import cleanup, reaper
from errorbar.processes.process import ProcessResult
from errorbar.provider_errors import MAX_RESPONSE_BYTES

_RUNNER_PATH = str(Path(__file__).with_name("node_runner.cjs"))
_START_TIMEOUT_S = 60
_BUSY_WAIT_S = 0.05
"""How long a call waits for a busy process before it starts another, which takes about as long."""


class JavaScriptError(Exception):
    """The user's JavaScript threw, timed out or ended its process."""


class NodeSettings(Struct, frozen=True):
    """The values that a process is started with. Only calls with equal settings share a process."""

    executable: str
    working_directory: Path
    environment: tuple[tuple[str, str], ...]


class _NodeProcess:
    def __init__(self, settings: NodeSettings) -> None:
        self.settings = settings
        marker, existing_processes = secrets.token_hex(8), cleanup.get_existing_processes()
        self.connection, child_socket = socket.socketpair()
        with child_socket, contextlib.ExitStack() as stack:
            stack.enter_context(self.connection).settimeout(_START_TIMEOUT_S)
            self.responses = stack.enter_context(self.connection.makefile("rb"))
            self.process = subprocess.Popen(
                [settings.executable, _RUNNER_PATH, str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                cwd=settings.working_directory,
                env=dict(settings.environment) | {cleanup.MARKER_VARIABLE: marker},
                start_new_session=True,
            )
            child_socket.close()
            stack.enter_context(reaper.register_cleanup(marker, self.process.pid))
            stack.callback(self.process.wait)
            stack.callback(cleanup.ProcessTree(self.process.pid, marker, existing_processes).kill)
            if not self.responses.readline():
                raise JavaScriptError(
                    "node did not start. Check NODE_OPTIONS, and that it is version 26 or later"
                )
            self.stop = stack.pop_all().close


class NodeCall:
    """One request, which another thread may cancel."""

    def __init__(self, settings: NodeSettings, request: bytes, timeout_s: float | None) -> None:
        self._settings, self._request, self._timeout_s = settings, request, timeout_s
        self._lock = threading.Lock()
        self._node: _NodeProcess | None = None
        self._is_cancelled = False

    def run(self) -> bytes:
        """Block until the response arrives, and return it. Raise `JavaScriptError` if there is none."""
        while True:
            try:
                node, was_idle = _POOL.acquire_process(self._settings)
            except OSError as error:
                raise JavaScriptError(f"cannot start node: {error}") from None
            response = b""
            try:
                with self._lock:
                    self._node = node
                    if self._is_cancelled:
                        raise JavaScriptError("was cancelled")
                node.connection.settimeout(self._timeout_s)
                node.connection.sendall(self._request + b"\n")
                response = node.responses.readline(MAX_RESPONSE_BYTES)
            except TimeoutError:
                raise JavaScriptError(f"ran for over {self._timeout_s:g} s; see `timeout_s`") from None
            except ConnectionError:
                if was_idle:
                    continue  # The process ended before it read the request, so no code has run.
            finally:
                with self._lock:
                    self._node = None
                    is_reusable = response[:1] + response[-1:] == b"1\n" and not self._is_cancelled
                _POOL.release_process(node, is_reusable=is_reusable)
            if response.endswith(b"\n"):
                return response[1:]
            if len(response) == MAX_RESPONSE_BYTES:
                raise JavaScriptError(f"returned more than {MAX_RESPONSE_BYTES >> 20} MiB")
            raise JavaScriptError(ProcessResult(node.process.returncode, "", "no result").describe_exit())

    def cancel(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._is_cancelled = True
            if self._node:
                self._node.connection.shutdown(socket.SHUT_RDWR)


class _NodePool:
    def __init__(self) -> None:
        self._reset_state()
        os.register_at_fork(after_in_child=self._reset_state)

    def acquire_process(self, settings: NodeSettings) -> tuple[_NodeProcess, bool]:
        """Return a process for one call, and whether it was already running."""
        with self._acquisition_lock:
            with self._released:
                self._released.wait_for(lambda: self._idle or not self._busy_count, _BUSY_WAIT_S)
                node = next((node for node in reversed(self._idle) if node.settings == settings), None)
                was_idle = node is not None
                if node:
                    self._idle.remove(node)
                else:
                    self.stop_idle_processes()
            if not node:
                node = _NodeProcess(settings)
                # Registered last, so that it runs before the reaper is stopped.
                atexit.unregister(self.stop_idle_processes)
                atexit.register(self.stop_idle_processes)
            with self._released:
                self._busy_count += 1
            return node, was_idle

    def release_process(self, node: _NodeProcess, *, is_reusable: bool) -> None:
        if not is_reusable:
            node.stop()
        with self._released:
            self._busy_count -= 1
            if is_reusable:
                self._idle.append(node)
            self._released.notify()

    def stop_idle_processes(self) -> None:
        with self._released:
            while self._idle:
                self._idle.pop().stop()

    def _reset_state(self) -> None:
        self._acquisition_lock, self._released = threading.Lock(), threading.Condition()
        self._idle: list[_NodeProcess] = []
        self._busy_count = 0


_POOL = _NodePool()
