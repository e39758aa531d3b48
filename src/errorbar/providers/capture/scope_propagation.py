"""Propagate `SCOPE`, and no other context variable, to the app's threads, thread pools and tasks."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any

from errorbar.providers.capture.recorder import (
    CAPTURE_DISABLED,
    SCOPE,
    Scope,
    get_current_recorder,
    record_handoff,
)


def _run_in_scope(
    scope: Scope | None, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    token = SCOPE.set(scope)
    try:
        return function(*arguments, **keywords)
    finally:
        SCOPE.reset(token)


def patch_threading(module: Any) -> None:
    start_thread = module.Thread.start

    @functools.wraps(start_thread)
    def start(thread: threading.Thread) -> None:
        scope = SCOPE.get()
        if scope and scope.recorder:
            scope = scope.add_owner(thread)
        if scope and (scope.recorder or scope is CAPTURE_DISABLED):
            vars(thread)["run"] = functools.partial(_run_in_scope, scope, thread.run)
        start_thread(thread)

    module.Thread.start = start


def patch_thread_pool_executor(module: Any) -> None:
    submit_job = module.ThreadPoolExecutor.submit

    @functools.wraps(submit_job)
    def submit(executor: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        # The subclass for subinterpreters pickles its jobs.
        if executor.BROKEN is module.BrokenThreadPool:
            function = functools.partial(_run_in_scope, SCOPE.get(), function)
        return submit_job(executor, function, *arguments, **keywords)

    module.ThreadPoolExecutor.submit = submit


def patch_future(module: Any) -> None:
    initialize_future, resolve_future = module.Future.__init__, module.Future.set_result

    @functools.wraps(initialize_future)
    def initialize(future: Any) -> None:
        initialize_future(future)
        future._errorbar_recorder = get_current_recorder()

    @functools.wraps(resolve_future)
    def set_result(future: Any, result: object) -> None:
        if result is not None:
            record_handoff(getattr(future, "_errorbar_recorder", None))
        resolve_future(future, result)

    module.Future.__init__, module.Future.set_result = initialize, set_result


def patch_multiprocessing_pool(module: Any) -> None:
    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def submit(pool: Any, func: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            return method(pool, functools.partial(_run_in_scope, SCOPE.get(), func), *arguments, **keywords)

        return submit

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        setattr(module.ThreadPool, name, wrap_method(getattr(module.ThreadPool, name)))


def patch_asyncio(module: Any) -> None:
    _patch_event_loop(module.BaseEventLoop)


def patch_uvloop(module: Any) -> None:
    _patch_event_loop(module.Loop)


def _patch_event_loop(loop_type: Any) -> None:
    start_task, schedule_callback = loop_type.create_task, loop_type.call_soon

    @functools.wraps(start_task)
    def create_task(loop: Any, *arguments: Any, **keywords: Any) -> Any:
        task = start_task(loop, *arguments, **keywords)
        if (scope := task.get_context().get(SCOPE)) and scope.recorder:
            # The app may pass the context in which it is running, which cannot be entered again.
            with contextlib.suppress(RuntimeError):
                task.get_context().run(SCOPE.set, scope.add_owner(task))
        return task

    @functools.wraps(schedule_callback)
    def call_soon(loop: Any, callback: Any, *arguments: Any, context: Context | None = None) -> Any:
        # A future schedules its callbacks from the code that resolves it, with the context of its waiter.
        scope = context.get(SCOPE) if context and arguments else None
        # A protocol's callback has no task, and has the context of whichever trial opened its connection.
        if scope and scope.recorder and _has_data_result(arguments[0]) and asyncio.current_task(loop):
            record_handoff(scope.recorder)
        return schedule_callback(loop, callback, *arguments, context=context)

    loop_type.create_task, loop_type.call_soon = create_task, call_soon


def _has_data_result(future: object) -> bool:
    """Return whether `future` has a result other than the signal of a lock, a semaphore or a queue."""
    # The `result` method would mark an exception as retrieved.
    result = getattr(future, "_result", None) if isinstance(future, asyncio.Future) else None
    return result is not None and result is not True
