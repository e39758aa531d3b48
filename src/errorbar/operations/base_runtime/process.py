"""Start the base process, and call it from any thread or event loop."""

import asyncio
import contextlib
import itertools
import secrets
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from errorbar.errors import InputError
from errorbar.operations.base_runtime.protocol import Call, Channel, LoadRequest, LoadResult, Operation
from errorbar.processes import cleanup, reaper
from errorbar.provider_errors import ProviderError
from errorbar.suite import SecretRegistry
from errorbar.truncation import KEY_CHARACTERS
from errorbar.user_code.execution import STARTED_THREADS

_LOG_TAIL_BYTES = 2000
_EXIT_TIMEOUT_S = 60


@contextlib.contextmanager
def spawn_process(
    argv: Sequence[str], directory: Path, env: Mapping[str, str], log_path: Path, pass_fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `argv`, and kill it with its descendants when the block exits or errorbar dies."""
    marker, existing_processes = secrets.token_hex(8), cleanup.get_existing_processes()
    with log_path.open("wb") as log:
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=directory,
                env={**env, cleanup.MARKER_VARIABLE: marker},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"cannot start {argv[0]}: {error.strerror}.") from None
    tree = cleanup.ProcessTree(process.pid, marker, existing_processes)
    with reaper.register_cleanup(marker, process.pid):
        try:
            yield process
        finally:
            tree.kill()
            process.wait()


def read_log_tail(path: Path) -> str:
    content = path.read_bytes()
    text = content[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
    return "..." + text.lstrip(KEY_CHARACTERS) if len(content) > _LOG_TAIL_BYTES else text or "(no output)"


class BaseProcess:
    """The connection to the process that runs the base's providers and tools."""

    def __init__(
        self, connection: socket.socket, log_path: Path, violations_path: Path, secrets: SecretRegistry
    ) -> None:
        self._connection, self._channel = connection, Channel(connection)
        self._log_path, self._violations_path, self._secrets = log_path, violations_path, secrets
        self._call_ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock, self._has_exited = threading.Lock(), False
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    def find_failure(self) -> str | None:
        """Return why no result of the base can be trusted, or `None`."""
        if self._violations_path.exists():
            path = self._violations_path.read_text(errors="replace").partition("\n")[0]
            return (
                f"the base tried to use {path}, which is in head's tree. "
                "Derive that path from the app's own location or the working directory."
            )
        if self._has_exited:
            return f"the base process exited: {self._secrets.redact_excerpt(read_log_tail(self._log_path))}"
        return None

    def load_suite(self, request: LoadRequest) -> LoadResult:
        result: LoadResult = self.call_blocking("load", request)
        return result

    def call_blocking(self, operation: Operation, *arguments: Any) -> Any:
        """Return the result of `operation`. Raise `InputError` if the base process cannot be trusted."""
        result = self._submit(Call(self.create_call_id(), operation, arguments)).result()
        if failure := self.find_failure():
            raise InputError(failure)
        if isinstance(result, Exception):
            raise result
        return result

    def create_call_id(self) -> int:
        return next(self._call_ids)

    async def call(self, operation: Operation, *arguments: Any, call_id: int | None = None) -> Any:
        """Return the result of `operation` in the base process, or raise its exception."""
        call_id = self.create_call_id() if call_id is None else call_id
        future = self._submit(Call(call_id, operation, arguments))
        # A cancelled call is answered once its threads end, so it holds its slot as one of head's does.
        if (started_threads := STARTED_THREADS.get()) is not None:
            started_threads.append(future)
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._channel.send_message(Call(call_id, "cancel"))
            raise
        if failure := self.find_failure():
            raise ProviderError("blocked", failure)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self, *, wait_for_teardown: bool = False) -> None:
        """Let the process cancel its calls and run their teardown commands."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        if self._pending or wait_for_teardown:
            self._reader.join(_EXIT_TIMEOUT_S)
        else:
            self._reader.join(1)

    def _submit(self, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._has_exited:
                future.set_result(None)
                return future
            self._pending[call.id] = future
        self._channel.send_message(call)
        return future

    def _read_replies(self) -> None:
        try:
            for reply in self._channel.iter_messages():
                self._secrets.add(reply.secrets)
                self._pending.pop(reply.id).set_result(reply.value)
        finally:
            with self._lock:
                self._has_exited = True
            while self._pending:
                self._pending.popitem()[1].set_result(None)
