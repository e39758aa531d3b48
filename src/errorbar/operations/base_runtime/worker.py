"""The entry point of the base process. Its argument is the file descriptor of the socket to errorbar."""

import asyncio
import contextlib
import contextvars
import copy
import os
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import uvloop

from errorbar.errors import InputError
from errorbar.operations.base_runtime.loading import load_base
from errorbar.operations.base_runtime.protocol import (
    Call,
    Channel,
    LoadRequest,
    LoadResult,
    Reply,
    SendResult,
)
from errorbar.provider_errors import ProviderError
from errorbar.providers.capture.recorder import UNATTRIBUTED, CallRecorder, Recording
from errorbar.providers.replay_session import ReplaySession, current_replay
from errorbar.records.exchange import Request, Response
from errorbar.records.trace import ModelCall
from errorbar.records.var_reads import VarReads, current_var_reads
from errorbar.suite import SecretRegistry
from errorbar.templates import format_as_text
from errorbar.user_code import UserFunctionError
from errorbar.user_code.execution import STARTED_THREADS, describe_exception


class _ReportingSecretRegistry(SecretRegistry):
    """Collects the secrets that errorbar must also redact, such as those in a file that the base loads."""

    def __init__(self, request: LoadRequest) -> None:
        self._request = request
        self._unreported: list[str] = []
        super().__init__(os.environ)

    def mask_variables(self, value: Any) -> Any:
        # The digest of a variable must not depend on the temporary directory.
        registry = copy.copy(self)
        registry._environ = {name: self._request.restore_paths(text) for name, text in os.environ.items()}
        return SecretRegistry.mask_variables(registry, value)

    def add(self, values: Iterable[str]) -> None:
        values = list(values)
        self._unreported += values
        super().add(values)

    def take_unreported(self) -> list[str]:
        self._scan_environment()
        values, self._unreported = self._unreported, []
        return values


class _Worker:
    """Loads the base, and serves calls to its providers and tools."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._orphaned_calls: tuple[ModelCall, ...] = ()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._workspaces: dict[int, tuple[contextlib.AsyncExitStack, contextvars.Context]] = {}

    def load(self, call: Call) -> bool:
        request: LoadRequest = call.arguments[0]
        self._secrets = _ReportingSecretRegistry(request)
        sys.path[:0] = request.import_paths
        result: LoadResult | InputError
        try:
            if not any(type(finder).__name__ == "ImportGuard" for finder in sys.meta_path):
                raise InputError(f"{sys.executable} did not load the guard that keeps head's code out.")
            result, self._systems, tool_registry = load_base(request, self._secrets)
            self._tool_functions = tool_registry.get_functions()
        except InputError as error:
            result = InputError(str(error))
        self._reply(call, result)
        return isinstance(result, LoadResult)

    async def serve(self, calls: Iterator[Call]) -> None:
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def read_calls() -> None:
            for call in calls:
                loop.call_soon_threadsafe(self._dispatch, call)
            loop.call_soon_threadsafe(finished.set)

        threading.Thread(target=read_calls, daemon=True).start()
        await finished.wait()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await asyncio.gather(*map(self._close_workspace, list(self._workspaces)), return_exceptions=True)
        await asyncio.gather(
            *(item.provider.close() for item in self._systems.values()), return_exceptions=True
        )

    def _dispatch(self, call: Call) -> None:
        if call.operation != "cancel":
            workspace = self._workspaces.get(call.arguments[-1]) if call.operation == "send" else None
            context = workspace[1].copy() if workspace else None
            self._tasks[call.id] = asyncio.create_task(self._handle_call(call), context=context)
        elif task := self._tasks.get(call.id):
            # A task that is cancelled before its first step would never reply.
            asyncio.get_running_loop().call_soon(task.cancel)

    async def _handle_call(self, call: Call) -> None:
        handlers: dict[str, Any] = {
            "send": self._send_request,
            "open": self._open_workspace,
            "close": self._close_workspace,
            "tool": self._call_tool,
        }
        started_threads: list[Future[None]] = []
        STARTED_THREADS.set(started_threads)
        arguments = (call.id, *call.arguments) if call.operation == "open" else call.arguments
        try:
            result = await handlers[call.operation](*arguments)
        except (ProviderError, UserFunctionError) as error:
            result = error
        except asyncio.CancelledError:
            result = None
        except Exception as error:
            result = ProviderError("blocked", f"the base failed: {describe_exception(error)}")
        del self._tasks[call.id]
        if result is None:
            await asyncio.gather(*map(asyncio.wrap_future, started_threads))
        self._reply(call, result)

    def _reply(self, call: Call, value: object) -> None:
        self._channel.send_message(Reply(call.id, value, self._secrets.take_unreported()))

    async def _send_request(
        self, provider_id: str, request: Request, records_calls: bool, workspace_id: int | None
    ) -> SendResult:
        provider = self._systems[provider_id].provider
        current_var_reads.set(reads := VarReads())
        current_replay.set(session := ReplaySession() if records_calls else None)
        response: Response | ProviderError
        recorder = CallRecorder(is_enabled=provider.capture)
        try:
            with recorder:
                response = await provider.send(request, provider.prepare(request))
        except ProviderError as error:
            response = error
        except asyncio.CancelledError:
            # No trial waits for this reply, so the next one reports the calls.
            self._orphaned_calls += recorder.recording.trace
            raise
        unattributed, self._orphaned_calls = self._orphaned_calls + UNATTRIBUTED.take_calls(), ()
        recording = recorder.recording + Recording(unattributed=unattributed)
        return SendResult(
            response, reads.get_names(), session.get_recorded_calls() if session else (), recording
        )

    async def _open_workspace(self, workspace_id: int, provider_id: str, request: Request) -> None:
        provider, exit_stack = self._systems[provider_id].provider, contextlib.AsyncExitStack()
        await exit_stack.enter_async_context(provider.open_workspace(request, provider.prepare(request)))
        self._workspaces[workspace_id] = exit_stack, contextvars.copy_context()

    async def _close_workspace(self, workspace_id: int) -> None:
        if opening := self._tasks.get(workspace_id):
            await asyncio.wait([opening])
        if workspace := self._workspaces.pop(workspace_id, None):
            await workspace[0].aclose()

    async def _call_tool(self, name: str, arguments: object) -> str:
        result = await self._tool_functions[name](arguments)
        try:
            return format_as_text(result)
        except TypeError as error:
            raise UserFunctionError(str(error)) from None


def main(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    channel = Channel(connection)
    worker, calls = _Worker(channel), channel.iter_messages()
    # Load outside the event loop, as head does: user code may start its own loop on import.
    if (first_call := next(calls, None)) and worker.load(first_call):
        uvloop.run(worker.serve(calls))
    else:
        # Wait for errorbar to close the socket, because an early exit is reported as a crash.
        next(calls, None)
    connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    main(int(sys.argv[1]))
