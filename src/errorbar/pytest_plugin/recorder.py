"""Record the session's run, request trials from its sampling plan, and set the session's exit status."""

import contextlib
import os
from typing import Any

import msgspec
import pytest
from click import unstyle
from msgspec.structs import replace

from errorbar import reports
from errorbar.analysis import (
    SamplingPlan,
    build_report,
    create_sampling_plan,
    record_gate_decisions,
)
from errorbar.analysis.git_comparison import build_base_snapshot
from errorbar.analysis.replacement import UnacceptedChangeError
from errorbar.engine import RunMonitor
from errorbar.engine.redaction import redact_trial
from errorbar.errors import InputError, StoreError
from errorbar.escaping import escape_plain, escape_styled
from errorbar.operations.pytest_baselines import write_pytest_recording
from errorbar.operations.run_lifecycle import attach_baseline, build_end_line, iter_opening_lines
from errorbar.parsing.location import format_path
from errorbar.pytest_plugin.run_setup import (
    BASE_VARIANT_NAME,
    VARIANT_NAME,
    create_session_run,
    get_session_baseline_path,
    validate_no_baseline_test_skipped,
)
from errorbar.pytest_plugin.settings import PluginSettings, translate_cli_syntax
from errorbar.pytest_plugin.trial_runner import TrialRound
from errorbar.records.digest import compute_digest
from errorbar.records.report import Report
from errorbar.records.run import PlannedTrialsLine, Run, RunFooter, TrialDetail
from errorbar.reports import terminal
from errorbar.reports.page import build_report_document
from errorbar.store import RunWriter, StateDirectory
from errorbar.suite import SecretRegistry
lazy from errorbar.operations.base_system import make_base_error
lazy from errorbar.operations.git_gate import store_history
lazy from errorbar.pytest_plugin.base_tests import BaseTests
lazy from errorbar.pytest_plugin.git_run import GitSession, open_git_session

_GATE_NODE_ID = "errorbar::gate"
_NEW_TEST_TRIALS = 8


def _render_report(report: Report) -> str:
    """Render `report` with pytest's flags, except in the suggested `errorbar` command at the end."""
    page = build_report_document(report)
    body = terminal.render_document(replace(page, confirm_command=None, show_command=None), None)
    return translate_cli_syntax(body) + terminal.render_document(page, None).removeprefix(body)


class _NoticeCollector(RunMonitor):
    def __init__(self) -> None:
        super().__init__()
        self.text = ""

    def on_notice(self, message: str) -> None:
        self.text += f"{message}\n"


class SessionRecorder:
    """The plugin that writes the session's run file and reports the gate's verdict."""

    _settings: PluginSettings
    _run: Run
    _writer: RunWriter

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._secrets = SecretRegistry(os.environ)
        self._captured_credentials: set[str] = set()
        self._exit_stack = contextlib.ExitStack()
        self._is_open = False
        self._plan: SamplingPlan | None = None
        self._excluded_cases: set[str] = set()
        self._errors: list[str] = []
        self._summary = ""
        self._gate_passed = True
        self._is_gate_counted = False
        self._git: GitSession | None = None
        self._base_failure: str | None = None
        self._monitor = _NoticeCollector()

    def open(self, collected: dict[str, Any]) -> None:
        """Start the run for the `collected` tests. Raise `pytest.UsageError` for invalid input."""
        try:
            if "error" in collected:
                raise InputError(collected["error"])
            self._settings = PluginSettings.read(self._config, ungated=collected["ungated"])
            if self._config.getoption("dist", "no") == "each":
                raise InputError("--dist each would run every trial on every worker.")
            if collected["ungated"]:
                self._monitor.on_notice("No selected test is in the baseline, so the gate was not applied.")
            if collected["cases"]:
                run = create_session_run(self._settings, collected, self._secrets)
                self._begin_run(run if self._settings.git_ref is None else self._add_git_base(run, collected))
            elif self._is_gate_required(collected):
                raise InputError("a gate is set, and no test with the errorbar marker was selected.")
            else:
                self._summary = "No marked test was selected, so the gate was not applied.\n"
        except (InputError, StoreError) as error:
            raise pytest.UsageError(escape_plain(f"errorbar: {translate_cli_syntax(str(error))}")) from None

    def _add_git_base(self, run: Run, collected: dict[str, Any]) -> Run:
        self._config.add_cleanup(self._exit_stack.close)
        self._git = git = open_git_session(
            self._config, self._settings, run, collected, self._monitor, self._secrets, self._exit_stack
        )
        assert git.run.header.git is not None
        new_tests = git.run.header.git.new_tests
        if new_tests and not git.base_tests.bindings and self._is_gate_required(collected):
            raise InputError(
                f"no selected test can run on the base, so there is nothing to compare. {new_tests[0]} uses "
                "something that the base lacks. Merge the tests first, or gate on --min-pass-rate."
            )
        if self._config.pluginmanager.has_plugin("dsession"):
            git.base_tests.close()
        return git.run

    def get_base_tests(self) -> BaseTests:
        assert self._git is not None
        return self._git.base_tests

    def invalidate_base(self, reason: str) -> None:
        self._base_failure = self._base_failure or translate_cli_syntax(
            str(make_base_error(reason, self._secrets))
        )

    def _is_gate_required(self, collected: dict[str, Any]) -> bool:
        """Return whether selecting no marked test is an error.

        A gate from the ini file must allow a subset of unmarked tests to run.
        """
        by_flag = self._settings.recording or self._settings.flags & {"against", "min_pass_rate"}
        return bool(by_flag) or not (collected["has_deselection"] or collected["is_filtered_by_path"])

    def _begin_run(self, run: Run) -> None:
        state_directory = StateDirectory(self._settings.root)
        state_directory.create()
        self._writer = self._exit_stack.enter_context(
            state_directory.begin_run(run.header.id, iter_opening_lines(run, run.cases))
        )
        self._run, run.path = run, format_path(self._writer.path)
        self._is_open = True

    def add_trial(self, trial: dict[str, Any]) -> None:
        self._secrets.add(set(trial.get("credentials", ())) - self._captured_credentials)
        self._captured_credentials.update(trial.get("credentials", ()))
        output = trial["output"]
        derived_fields = {
            "calls": 1,
            "output": self._secrets.redact_data(output),
            "digest": None if output is None else compute_digest(output.encode()),
            "score": {"pass": 1.0, "fail": 0.0}.get(trial["outcome"]),
            "system_error": trial["outcome"] == "error",
        }
        detail = redact_trial(msgspec.convert(trial | derived_fields, TrialDetail), self._secrets)
        self._writer.write([detail])
        self._run.set_result(detail.variant, detail.case, detail.index, detail.to_result())

    def exclude_case(self, case: str) -> None:
        self._excluded_cases.add(case)

    def add_error(self, message: str) -> None:
        self._errors.append(self._secrets.redact_excerpt(message))

    def _update_planned_trials(self) -> None:
        """Set the planned trials of excluded cases to 0, and write the change to the run file."""
        run = self._run
        for name, counts in list(run.planned_trials_of_both_sides.items()):
            rows = zip(run.cases, counts, strict=True)
            planned = tuple(0 if case.id in self._excluded_cases else count for case, count in rows)
            if planned != counts:
                run.apply_line(planned_line := PlannedTrialsLine(variant=name, trials=planned))
                self._writer.write([planned_line])

    def get_next_round(self) -> TrialRound:
        """Return the trials that the sampling plan requests next, or an empty list if there are none."""
        if self._errors or self._base_failure or not self._is_open:
            return []
        run = self._run
        self._update_planned_trials()
        trials, planned = run.trials[VARIANT_NAME], run.planned_trials[VARIANT_NAME]
        # Missing trials mean that the first round was interrupted, and reruns cannot replace them.
        if any(len(finished) < count for finished, count in zip(trials, planned, strict=True)):
            return []
        try:
            self._plan = self._plan or create_sampling_plan(run)
        except InputError:  # Skipped tests left no case to compare. `close` reports that.
            return []
        requested = {name: list(counts) for name, counts in self._plan(run).items()}
        for index in self._list_failing_new_tests():
            requested[VARIANT_NAME][index] = min(len(trials[index]) + 1, _NEW_TEST_TRIALS)

        def list_pending(name: str, index: int) -> list[int]:
            sides = run.trials_of_both_sides
            return list(range(len(sides[name][index]), requested[name][index])) if name in sides else []

        entries = (
            (case.id, list_pending(VARIANT_NAME, index), list_pending(BASE_VARIANT_NAME, index))
            for index, case in enumerate(run.cases)
            if planned[index]
        )
        return [entry for entry in entries if entry[1] or entry[2]]

    def _list_failing_new_tests(self) -> list[int]:
        """Return the index of each case that the git base cannot run, and that has failed every trial."""
        run = self._run
        indexes = (run.case_indices[case] for case in (run.header.git.new_tests if run.header.git else ()))
        return [
            index
            for index in indexes
            if {trial and trial.outcome for trial in run.trials[VARIANT_NAME][index]} == {"fail"}
        ]

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_testnodedown(self, error: object) -> None:
        # xdist fails no test for a crash in the gate's rounds, since it did not schedule them.
        if error and self._is_open and self._settings.sampling != "fixed":
            self.add_error("A worker crashed or was stopped, so the gate did not finish.")

    def close(self, session: pytest.Session) -> None:
        if not self._is_open:
            return
        with self._exit_stack:
            if self._settings.sampling != "fixed" and self.get_next_round():
                self.add_error("The session stopped before the gate had finished.")
            for index in [] if self._errors or self._base_failure else self._list_failing_new_tests():
                case = self._run.cases[index].id
                self.add_error(f"{case} is new and failed every trial. Fix it, or mark it xfail.")
            self._is_open = False
            self._update_planned_trials()
            try:
                verdict = self._conclude_run()
            except (InputError, StoreError) as error:
                self._gate_passed, verdict = False, translate_cli_syntax(str(error))
                self._summary += f"{verdict}\n"
        self._summary += self._monitor.text
        if self._errors:
            self._gate_passed, verdict = False, " ".join(dict.fromkeys(self._errors))
            self._summary += f"\n{verdict}\n"
        if self._settings.is_gated or not (self._gate_passed or session.testsfailed):
            self._report_gate_as_test(session, escape_plain(verdict))

    def _conclude_run(self) -> str:
        """Write the run's final lines and any baseline, and return the verdict message."""
        run, settings = self._run, self._settings
        if not any(run.planned_trials[VARIANT_NAME]):
            self._writer.path.unlink()
            if settings.recording == "update" and not self._errors:
                return self._update_without_trials()
            self._gate_passed = not settings.is_gated or bool(
                settings.options.allow_inconclusive and not settings.recording
            )
            self._summary = "Every marked test was skipped or expected to fail, so nothing was measured.\n"
            return self._summary
        if self._git:
            if reason := self._git.find_rebuilt_artifact():
                self.invalidate_base(reason)
            run.baseline = replace(build_base_snapshot(run), incomplete=self._base_failure)
        elif run.baseline and self._excluded_cases:
            # Skipped tests are excluded like removed ones, but are known only after the first round.
            self._writer.write([attach_baseline(run, run.baseline, settings.root)])
        decision_lines = record_gate_decisions(run)
        report = build_report(run, run.header.gate)
        self._writer.write([*decision_lines, self._build_end_line(report)])
        if self._git and not self._errors:
            store_history(run, report, self._git.history_suite, self._writer, self._monitor)
        if settings.recording and report.verdict != "error" and not self._errors:
            if settings.recording in ("replace", "accept"):
                validate_no_baseline_test_skipped(settings, self._excluded_cases)
            self._summary = self._replace_baseline(report)
        else:
            self._gate_passed = report.exit_code == 0 and report.run.complete
            self._summary = _render_report(report)
            self._summary += "No baseline was written.\n" if settings.recording else ""
        if self._excluded_cases:
            self._summary += f"Skipped or expected to fail, and not counted: {len(self._excluded_cases):,}.\n"
        return f"{report.verdict.upper()}: {translate_cli_syntax(report.summary)}"

    def _update_without_trials(self) -> str:
        """Apply removed and renamed tests to the baseline, and return the verdict message."""
        file = get_session_baseline_path(self._settings)
        try:
            summary = write_pytest_recording(self._run, file, StateDirectory(file.parent), accept=False)
        except UnacceptedChangeError as error:
            raise InputError(
                f"No baseline was written. {error} Restore them, or replace the baseline: "
                "errorbar baseline record"
            ) from None
        self._summary = reports.render_baseline(summary)
        return "No test is new or edited."

    def _replace_baseline(self, report: Report) -> str:
        run, file = self._run, get_session_baseline_path(self._settings)
        try:
            summary = write_pytest_recording(run, file, StateDirectory(file.parent), accept=False)
        except UnacceptedChangeError as error:
            # The stored verdict keeps this run from becoming a reference through `latest` or the team server.
            self._writer.write([replace(self._build_end_line(report), verdict="regression")])
            raise InputError(
                f"No baseline was written. {error} If the drop is intended, accept it without rerunning, "
                f"in pytest's rootdir: errorbar baseline set {run.header.id} --accept"
            ) from None
        return reports.render_baseline(summary)

    def _build_end_line(self, report: Report) -> RunFooter:
        end = build_end_line(report)
        return replace(end, complete=False, verdict="error") if self._errors else end

    def _report_gate_as_test(self, session: pytest.Session, verdict: str) -> None:
        """Report the gate as one more test, so that JUnit files and pytest's summary line include it."""
        session.testscollected += not self._is_gate_counted
        hook, location = self._config.hook, ("errorbar", None, "gate")
        hook.pytest_runtest_logstart(nodeid=_GATE_NODE_ID, location=location)
        for when in ("setup", "call", "teardown"):
            is_failure = when == "call" and not self._gate_passed
            report = pytest.TestReport(
                _GATE_NODE_ID,
                location,
                {},
                "failed" if is_failure else "passed",
                verdict if is_failure else None,
                when,
            )
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=_GATE_NODE_ID, location=location)

    def pytest_runtest_logstart(self) -> None:
        # Count the gate as a test, so that progress ends at 100%. xdist sets the total just before this.
        session = self._config.pluginmanager.get_plugin("session")
        if session and self._is_open and self._settings.is_gated and not self._is_gate_counted:
            session.testscollected += 1
            self._is_gate_counted = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        if trials := getattr(report, "errorbar_trials", None):
            return "with failed trials", "~", (f"PASSED {trials}", {"yellow": True})
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # `pytest.exit` can set exit status 0 despite a failed gate.
        if not self._gate_passed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.write_sep("=", "errorbar")
            summary = self._summary if terminalreporter.hasmarkup else unstyle(self._summary)
            terminalreporter.write(escape_styled(summary))
