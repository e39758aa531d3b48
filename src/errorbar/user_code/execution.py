"""Run user code in a reusable daemon thread or on the caller's event loop, and report its exceptions."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from errorbar.truncation import KEY_CHARACTERS

_MAX_TRACEBACK_CHARACTERS = 20_000
_PACKAGE_DIRECTORY = f"{Path(__file__).parent}{os.sep}"
CALLER_LOOP: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "caller_loop", default=None
)
"""The loop that awaits the run. The user's coroutines run on it, as their clients may be bound to it."""
STARTED_THREADS: contextvars.ContextVar[list[concurrent.futures.Future[None]] | None] = (
    contextvars.ContextVar("started_threads", default=None)
)
"""If set, `run_in_thread` appends a future that is done when its call returns, even if it was abandoned."""


class UserFunctionError(Exception):
    """A user's function raised an exception or tried to exit the process."""

    traceback: str | None = None

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        function_error = cls(describe_exception(error))
        function_error.traceback = format_traceback(error)
        return function_error


async def await_on_caller_loop(awaitable: Awaitable[Any]) -> Any:
    if (loop := CALLER_LOOP.get()) is None:
        return await awaitable

    async def await_result() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the caller's loop.
            raise UserFunctionError.from_exception(error) from error

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(await_result(), loop))


def run_in_thread(function: Callable[[Any], Any], argument: object) -> asyncio.Future[Any]:
    """Return a future for `function(argument)`, which fails with `UserFunctionError` if the call raises.

    Cancelling the future abandons the call, and does not stop its thread.
    """
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    thread_done: concurrent.futures.Future[None] | None = None
    if (started_threads := STARTED_THREADS.get()) is not None:
        started_threads.append(thread_done := concurrent.futures.Future())
        thread_done.set_running_or_notify_cancel()

    def call_function() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                try:
                    result = function(argument)
                finally:
                    if thread_done:
                        thread_done.set_result(None)
            except BaseException as error:
                future.set_exception(UserFunctionError.from_exception(error))
            else:
                future.set_result(result)

    start_in_thread(functools.partial(contextvars.copy_context().run, call_function))
    return asyncio.wrap_future(future)


def describe_exception(error: BaseException) -> str:
    """Format `error` with the file and line that raised it, ignoring the frames of this package."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_PACKAGE_DIRECTORY)
    ]
    location = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}".encode(errors="replace").decode()


def format_traceback(error: BaseException, caller_packages: Collection[str] = ("errorbar",)) -> str:
    """Return the traceback of `error` and its causes, without the leading frames of `caller_packages`."""
    frame = error.__traceback__
    while frame and str(frame.tb_frame.f_globals.get("__package__")).partition(".")[0] in caller_packages:
        frame = frame.tb_next
    text = "".join(traceback.format_exception(type(error), error, frame)).encode(errors="replace").decode()
    if len(text) <= _MAX_TRACEBACK_CHARACTERS:
        return text
    # A part of a secret would not be recognized by redaction.
    half = _MAX_TRACEBACK_CHARACTERS // 2
    return f"{text[:half].rstrip(KEY_CHARACTERS)}\n[truncated]\n{text[-half:].lstrip(KEY_CHARACTERS)}"


_Job = Callable[[], object]

_idle_queues: deque[SimpleQueue[_Job]] = deque()
os.register_at_fork(after_in_child=_idle_queues.clear)


def start_in_thread(job: _Job) -> None:
    """Run `job`, which must not raise, in an idle daemon thread or else a new one."""
    try:
        job_queue = _idle_queues.pop()
    except IndexError:
        job_queue = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(job_queue,), daemon=True).start()
    job_queue.put(job)


def _run_jobs(job_queue: SimpleQueue[_Job]) -> None:
    while True:
        job_queue.get()()
        _idle_queues.append(job_queue)
