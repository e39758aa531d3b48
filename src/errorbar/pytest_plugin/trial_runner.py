"""Run the trials of marked tests, in the process that collected them."""

import copy
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import pytest

from errorbar.errors import InputError
from errorbar.pytest_plugin.collection import get_case_id
from errorbar.pytest_plugin.run_setup import BASE_VARIANT_NAME, VARIANT_NAME
from errorbar.pytest_plugin.settings import PluginSettings
from errorbar.pytest_plugin.trial_executor import TrialExecutor, format_reason
from errorbar.records.exchange import Outcome
lazy from errorbar.pytest_plugin.base_tests import BaseTests

TrialRound = list[tuple[str, list[int], list[int]]]
"""Each item has a case id, and the indexes of its trials to run in head and in the git base."""


class TrialSink(Protocol):
    """The destination of trial results: the recorder, or its proxy on an xdist worker."""

    def add_trial(self, trial: dict[str, Any]) -> None: ...

    def exclude_case(self, case: str) -> None: ...

    def add_error(self, message: str) -> None: ...

    def get_next_round(self) -> TrialRound: ...

    def get_base_tests(self) -> BaseTests: ...

    def invalidate_base(self, reason: str) -> None: ...


class _TrialReports(NamedTuple):
    """One trial's outcome and its pytest reports."""

    outcome: Outcome
    reports: list[pytest.TestReport]


class MarkedTestRunner(TrialExecutor):
    """The plugin that runs each marked test once per trial and sends the results to a `TrialSink`."""

    def __init__(
        self, config: pytest.Config, items: Sequence[pytest.Item], collected: dict[str, Any], sink: TrialSink
    ) -> None:
        self._settings = PluginSettings.read(config, ungated=collected["ungated"])
        super().__init__({item: get_case_id(item) for item in items})
        self._items = {case: item for item, case in self._case_ids.items()}
        self._planned_trials = {case["id"]: case["trials"] for case in collected["cases"]}
        self._sink = sink
        self._rerun_indexes: list[int] | None = None
        self._excluded_cases: set[str] = set()
        self._base_tests: BaseTests | None = None
        self._is_base_valid = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
            self._run_rounds(session)
        finally:
            if self._base_tests:
                self._base_tests.close()
        return result

    def _run_rounds(self, session: pytest.Session) -> None:
        if self._settings.sampling != "fixed":
            while not (session.shouldfail or session.shouldstop) and (
                trial_round := self._sink.get_next_round()
            ):
                next_items = iter([self._items[case] for case, indexes, _ in trial_round if indexes][1:])
                for case, self._rerun_indexes, base_indexes in trial_round:
                    if self._rerun_indexes:
                        # Call the hook, so that warning filters and timeouts apply as in the first round.
                        session.config.hook.pytest_runtest_protocol(
                            item=self._items[case], nextitem=next(next_items, None)
                        )
                    self._run_base_trials(case, base_indexes)
            try:
                session._setupstate.teardown_exact(None)
            except (Exception, pytest.fail.Exception) as error:
                self._sink.add_error(f"A session fixture failed in its teardown: {format_reason(error)}")

    # As the outermost wrapper, this keeps the base's trials out of head's timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_of_base(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        case = self._case_ids.get(item)
        if self._settings.git_ref and self._rerun_indexes is None and case is not None:
            base_tests = self._get_base_tests()
            if case not in self._excluded_cases:
                self._run_base_trials(case, range(base_tests.first_round[case]))
            elif case in base_tests.bindings:
                # A test that only head skips counts as removed.
                self._run_base_trials(case, [0])
        return result

    def _get_base_tests(self) -> BaseTests:
        self._base_tests = self._base_tests or self._sink.get_base_tests()
        return self._base_tests

    def _run_base_trials(self, case: str, indexes: Sequence[int]) -> None:
        try:
            for index in indexes if self._is_base_valid else ():
                result = self._get_base_tests().run_trial(case, self._settings.create_trial(case, index))
                if result["outcome"] != "error" or case not in self._excluded_cases:
                    self._sink.add_trial(result | {"variant": BASE_VARIANT_NAME, "case": case})
        except InputError as error:
            self._is_base_valid = False
            self._sink.invalidate_base(str(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if item not in self._case_ids:
            return None
        assert isinstance(item, pytest.Function)
        # Keep session fixtures alive, because the gate may request more trials.
        next_item = nextitem or (item.session if self._settings.sampling != "fixed" else None)
        if self._rerun_indexes is not None:
            self._run_trials(item, self._rerun_indexes, next_item)
            return True
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        trials = self._run_trials(item, range(self._planned_trials[self._case_ids[item]]), next_item)
        for report in self._select_reports(trials):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run_trials(
        self, item: pytest.Function, indexes: Sequence[int], next_item: Any
    ) -> list[_TrialReports]:
        case, trials = self._case_ids[item], []
        for index in indexes:
            trial = self._settings.create_trial(case, index)
            is_last = index == indexes[-1]
            # Stopping the teardown at the parent finalizes only function-scoped fixtures.
            reports = self._run_trial(item, trial, next_item if is_last else item.parent)
            if index == 0 and self._is_skipped_or_xfailed(reports):
                self._excluded_cases.add(case)
                self._sink.exclude_case(case)
                if not is_last:
                    reports[-1] = _finish_teardown(item, next_item, reports[-1])
                return [_TrialReports("pass", reports)]
            result = self._build_result(trial, reports)
            self._sink.add_trial(result | {"variant": VARIANT_NAME, "case": case})
            trials.append(_TrialReports(result["outcome"], reports))
        return trials

    def _is_skipped_or_xfailed(self, reports: list[pytest.TestReport]) -> bool:
        """Return whether the test was skipped or marked xfail. A strict XPASS fails with no exception."""
        return any(
            report.skipped or hasattr(report, "wasxfail") or (report.failed and _is_strict_xpass(report))
            for report in reports
        )

    def _select_reports(self, trials: list[_TrialReports]) -> list[pytest.TestReport]:
        """Return the reports of one representative trial: the first that fails the test, if any."""
        allowed = {"pass", "fail"} if self._settings.is_gated else {"pass"}
        if self._settings.options.error_budget:
            allowed.add("error")
        failing_trials = [trial for trial in trials if trial.outcome not in allowed]
        *reports, _ = (failing_trials or trials)[0].reports
        # The fixture may be shared with other tests, so the error budget never hides a teardown failure.
        teardown_reports = [trial.reports[-1] for trial in trials]
        teardown = next((report for report in teardown_reports if report.failed), teardown_reports[-1])
        pass_count = sum(trial.outcome == "pass" for trial in trials)
        if failing_trials:
            for report in (report for report in reports if report.skipped):
                report.outcome, report.longrepr = "failed", "It was skipped after its first trial had run."
                vars(report).pop("wasxfail", None)
            reports[-1].sections.append(("errorbar", f"{pass_count} of {len(trials)} trials passed."))
        elif pass_count < len(trials):
            if len(reports) == 1:
                reports.append(copy.copy(reports[0]))
                reports[-1].when = "call"
            for report in reports:
                report.outcome, report.longrepr = "passed", None
                vars(report).pop("wasxfail", None)
            vars(reports[-1])["errorbar_trials"] = f"{pass_count}/{len(trials)}"
        if reports[-1].when == "call":
            calls = (report for trial in trials for report in trial.reports if report.when == "call")
            reports[-1].duration = sum(report.duration for report in calls)
        return [*reports, teardown]


def _finish_teardown(item: pytest.Item, next_item: Any, report: pytest.TestReport) -> pytest.TestReport:
    """Tear down the wider-scoped fixtures that were kept for trials which will not run."""
    call = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(next_item), "teardown", reraise=KeyboardInterrupt
    )
    if call.excinfo is None:
        return report
    return cast(pytest.TestReport, item.ihook.pytest_runtest_makereport(item=item, call=call))


def _is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")
