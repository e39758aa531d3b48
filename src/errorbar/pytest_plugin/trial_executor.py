"""Run one trial of a marked test and classify its outcome, in head or in the base."""

import asyncio
import contextlib
import inspect
from collections.abc import Generator
from typing import Any, cast

import pytest
from _pytest.runner import runtestprotocol

from errorbar.pytest_plugin.captured_calls import capture_trial_fields
from errorbar.pytest_plugin.collection import format_value
from errorbar.pytest_plugin.hooks import TRIAL_KEY
from errorbar.pytest_plugin.isolation import forbid_return_value, isolate_parameters
from errorbar.records.exchange import Outcome
from errorbar.records.trial_context import Trial
from errorbar.user_code.execution import format_traceback

_MAX_REASON_LENGTH = 2000
_CALLER_PACKAGES = ("errorbar", "_pytest", "pluggy", "asyncio")


class TrialExecutor:
    """The base class of a plugin that runs the tests in `case_ids` as trials."""

    def __init__(self, case_ids: dict[pytest.Item, str]) -> None:
        self._case_ids = case_ids
        self._exceptions_by_phase: dict[str, BaseException] = {}
        self._captured_fields: dict[str, Any] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self._exceptions_by_phase[call.when] = call.excinfo.value
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if item not in self._case_ids:
            return (yield)
        with forbid_return_value(cast(pytest.Function, item)):
            return (yield)

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        # anyio's hook runs earlier, and pytest-asyncio has already substituted a synchronous wrapper.
        if pyfuncitem not in self._case_ids or not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        # With `loop_factory`, the runner does not replace the thread's current event loop.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(pyfuncitem.obj(**arguments))
        return True

    def _run_trial(self, item: pytest.Function, trial: Trial, next_item: Any) -> list[pytest.TestReport]:
        item.stash[TRIAL_KEY], self._exceptions_by_phase = trial, {}
        item._report_sections.clear()
        self._captured_fields, is_captured = {}, item.config.getini("errorbar_capture")
        try:
            with (
                capture_trial_fields(self._captured_fields) if is_captured else contextlib.nullcontext(),
                isolate_parameters(item),
            ):
                return runtestprotocol(item, log=False, nextitem=next_item)
        finally:
            if item.cls is not None:  # The next trial gets its own `self`.
                vars(item).pop("_instance", None)
                vars(item).pop("_obj", None)

    def _build_result(self, trial: Trial, reports: list[pytest.TestReport]) -> dict[str, Any]:
        """Return the trial that has just run as plain data."""
        outcome, reason = self._classify_outcome(reports)
        error = next(iter(self._exceptions_by_phase.values()), None)
        captured_fields, self._captured_fields = self._captured_fields, {}
        return captured_fields | {
            "traceback": format_traceback(error, _CALLER_PACKAGES) if error else None,
            "index": trial.index,
            "outcome": outcome,
            "reason": reason,
            "seed": trial.seed,
            "latency_ms": sum(report.duration for report in reports if report.when == "call") * 1000,
            "output": None if trial.output is None else format_value(trial.output),
        }

    def _classify_outcome(self, reports: list[pytest.TestReport]) -> tuple[Outcome, str]:
        for when in ("setup", "teardown"):
            if when in self._exceptions_by_phase:
                return "error", f"in {when}: {format_reason(self._exceptions_by_phase[when])}"
        if (error := self._exceptions_by_phase.get("call")) is not None:
            return "fail" if _is_failure(error) else "error", format_reason(error)
        # A soft-assertion plugin fails the report without raising an exception.
        for report in reports:
            if not report.passed:
                return "fail" if report.failed and report.when == "call" else "error", format_value(
                    report.longreprtext
                )
        return "pass", ""


def _is_failure(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_failure, error.exceptions))
    if isinstance(error, pytest.fail.Exception) and not isinstance(error, pytest.xfail.Exception):
        # pytest-timeout ends a test with `pytest.fail`, but a timeout is an error and not a failure.
        return not str(error).startswith(("Timeout (>", "Timeout >"))
    return isinstance(error, AssertionError)


def format_reason(error: BaseException) -> str:
    message = format_value(str(error))[:_MAX_REASON_LENGTH]
    return message if message and isinstance(error, AssertionError) else f"{type(error).__name__}: {message}"
