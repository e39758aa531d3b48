"""Result objects with text rendering, verdict assertions and data frame rows."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

from click import unstyle
from msgspec.structs import asdict

from errorbar import reports
from errorbar.errors import InputError
from errorbar.records import forecast, report
from errorbar.records.exchange import Usage
from errorbar.records.report import Report as ReportRecord
from errorbar.records.run import CaseDetail, TrialDetail
from errorbar.store import is_run_file, read_details, read_run
from errorbar.suite import get_last_user_text


class _PrettyPrintMixin:
    __slots__ = ()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Report(report.Report, _PrettyPrintMixin, frozen=True, kw_only=True, dict=True):
    """A report whose attributes are the fields of the JSON report."""

    @classmethod
    def from_record(cls, record: report.Report, *, ranked: bool = False) -> Self:
        result = cls(**asdict(record))
        # Absolute, so that the file is still found after the working directory changes.
        path = record.run.path
        file = Path(path).absolute() if path and (not record.imported or is_run_file(Path(path))) else None
        vars(result).update(_file=file if file and is_run_file(file) else None, _ranked=ranked)
        return result

    @property
    def passed(self) -> bool:
        """Whether the command line would exit 0."""
        return self.exit_code == 0

    def require_pass(self) -> Self:
        """Return the report if it passed. Otherwise raise `VerdictError`, with the report as its message."""
        __tracebackhide__ = True
        if not self.passed:
            raise VerdictError(self)
        return self

    def __bool__(self) -> NoReturn:
        # Otherwise `assert errorbar.run(...)` would succeed for every verdict.
        raise TypeError("a report is neither true nor false. Use .passed, .verdict or .require_pass().")

    def render(self, form: str = "table", *, details: bool = False) -> str:
        """Render the report as text. `form` takes the values of `--format`."""
        return reports.render_report(self, form, details=details, ranked=vars(self).get("_ranked", False))

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {reports.format_single_line(self.summary)}>"

    def _repr_markdown_(self) -> str:
        return self.render("md")

    @property
    def source(self) -> str:
        """The run reference that commands accept: the run file, with `#VARIANT` if there is one variant."""
        variant_suffix = f"#{self.variants[0].name}" if len(self.variants) == 1 else ""
        return f"{self.get_run_file()}{variant_suffix}"

    def trial_rows(self, *, reruns: bool = False) -> list[dict[str, Any]]:
        """Return one row per trial. `reruns` adds the trials that a gate selected, which bias a rate."""
        return list(iter_trial_rows(self.get_run_file(), [variant.name for variant in self.variants], reruns))

    def case_rows(self) -> list[dict[str, Any]]:
        """Return one row per case and variant."""
        return list(iter_case_rows(self, vars(self).get("_file")))

    def get_run_file(self) -> Path:
        file: Path | None = vars(self).get("_file")
        if file is None:
            raise InputError("this report is not of one stored run. Use the results that it was made from.")
        return file


class VerdictError(AssertionError):
    """The error for a report that did not pass. `report` is that report."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class BaselineResult(report.BaselineSummary, _PrettyPrintMixin, frozen=True, kw_only=True):
    def __str__(self) -> str:
        return unstyle(reports.render_baseline(self))


class ForecastResult(forecast.Forecast, _PrettyPrintMixin, frozen=True, kw_only=True):
    def __str__(self) -> str:
        return unstyle(reports.render_forecast(self, None))


DataFrameRow = dict[str, Any]


def iter_trial_rows(file: Path, variants: Collection[str], reruns: bool) -> Iterator[DataFrameRow]:
    run = read_run(file)
    cases: list[CaseDetail] = []
    details: dict[tuple[str, str, int], TrialDetail] = {}
    for line in read_details(file):
        if isinstance(line, CaseDetail):
            cases.append(line)
        else:
            details[line.variant, line.case, line.index] = line
    for variant in variants:
        for case, trials, planned_count in zip(
            cases, run.trials[variant], run.planned_trials[variant], strict=True
        ):
            for index in range(max(planned_count, len(trials)) if reruns else planned_count):
                # Omitting a trial that never ran would make a partial run look complete.
                trial = details.get((variant, case.id, index)) or TrialDetail(
                    variant=variant, case=case.id, index=index, outcome="error", reason="it never ran"
                )
                yield _build_trial_row(trial, case) | ({"rerun": index >= planned_count} if reruns else {})


def _build_trial_row(trial: TrialDetail, case: CaseDetail) -> DataFrameRow:
    graded, usage = trial.outcome != "error", trial.usage or Usage()
    return {
        "variant": trial.variant,
        "case": case.id,
        "trial": trial.index,
        "passed": trial.outcome == "pass" if graded else None,
        "score": trial.score,
        "reason": trial.reason if graded else None,
        "error": None if graded else trial.reason or "not graded",
        "prompt": get_last_user_text(trial.messages),
        "output": trial.output,
        "vars": case.vars,
        "tags": ",".join(case.tags),
        "cluster": case.cluster,
        "split": case.split,
        "seed": trial.seed,
        "latency_ms": trial.latency_ms,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": trial.cost_usd,
        "checks": [asdict(check) for check in trial.checks],
        "tool_calls": _list_tool_calls(trial),
    }


def _list_tool_calls(trial: TrialDetail) -> list[dict[str, Any]] | None:
    """Return the tool calls of every turn in order, or `None` if the system does not report them."""
    calls = [*(call for message in trial.messages for call in message.tool_calls), *(trial.tool_calls or ())]
    return [asdict(call) for call in calls] if calls or trial.tool_calls is not None else None


def iter_case_rows(report: ReportRecord, file: Path | None) -> Iterator[DataFrameRow]:
    run = read_run(file) if file else None
    for variant in report.variants:
        for case in variant.per_case:
            passed, failed, errored, cluster = case.passed, case.failed, case.errored, None
            if run:
                # The gate selects reruns by their outcomes, so they would bias a rate.
                case_index = run.case_indices[case.id]
                planned_trials = run.trials[variant.name][case_index][
                    : run.planned_trials[variant.name][case_index]
                ]
                counts = Counter(trial.outcome for trial in planned_trials if trial)
                passed, failed, errored = counts["pass"], counts["fail"], counts["error"]
                cluster = run.cases[case_index].cluster
            yield {
                "variant": variant.name,
                "case": case.id,
                "trials": passed + failed + errored + case.missing,
                "passes": passed,
                "errors": errored + case.missing,
                "pass_rate": case.pass_rate.estimate,
                "low": case.pass_rate.low,
                "high": case.pass_rate.high,
                "score_mean": case.score_mean,
                "unstable": case.unstable,
                "reason": case.reason or case.error,
                "tags": ",".join(case.tags),
                "cluster": cluster,
            }
