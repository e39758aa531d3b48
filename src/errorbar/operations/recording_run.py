"""Execute one run of a recording, and hold it if its baseline needs an explicit accept."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from errorbar.analysis import (
    build_snapshot,
)
from errorbar.analysis.formatting import format_count
from errorbar.engine import RunMonitor
from errorbar.operations.preparation import RunContext
from errorbar.operations.run_lifecycle import build_end_line, create_run
from errorbar.operations.running import estimate_workload, execute_run
from errorbar.records.report import Report
from errorbar.records.snapshot import Snapshot
from errorbar.store import (
    RunWriter,
    StateDirectory,
)
from errorbar.suite import (
    Case,
)
lazy from errorbar.analysis.replacement import (
    UnacceptedChangeError,
)

DEFAULT_BASELINE_REPEAT = 10


class RecordingStoppedError(Exception):
    """A run of a recording has errors, was interrupted or awaits an accept, as `report` describes."""

    def __init__(self, report: Report) -> None:
        super().__init__(report.summary)
        self.report = report


def execute_recording(run_context: RunContext, monitor: RunMonitor) -> tuple[Snapshot, Report]:
    """Return the outcomes and the report of a run. Raise `RecordingStoppedError` if it is incomplete."""
    run, report = execute_run(run_context, monitor)
    if report.verdict == "error" or monitor.interrupted:
        raise RecordingStoppedError(report)
    recorded, digests = build_snapshot(run), {case.id: case.inputs_digest for case in run_context.suite.cases}
    variants = (
        replace(side, cases=tuple(replace(case, inputs_digest=digests[case.id]) for case in side.cases))
        for side in recorded.variants
    )
    return replace(recorded, variants=tuple(variants)), report


@contextlib.contextmanager
def hold_unaccepted_recording(report: Report, state_directory: StateDirectory) -> Iterator[None]:
    """Convert an `UnacceptedChangeError` to a `RecordingStoppedError` for the run of `report`."""
    try:
        yield
    except UnacceptedChangeError as error:
        # The stored verdict keeps this run from becoming a reference through `latest` or the team server.
        with RunWriter(state_directory.get_run_path(report.run.id)) as writer:
            writer.write([replace(build_end_line(report), verdict="regression")])
        advice = "If this is intended, accept it with no new call: errorbar baseline record --resume --accept"
        raise RecordingStoppedError(
            replace(
                report,
                verdict="inconclusive",
                summary=str(error),
                advice=advice,
                baseline_change=error.change,
            )
        ) from None


def build_empty_snapshot(run_context: RunContext, cases: Sequence[Case]) -> Snapshot:
    return build_snapshot(
        create_run(replace(run_context, suite=replace(run_context.suite, cases=tuple(cases))))
    )


def restore_cases(retained: Snapshot, old: Snapshot, case_ids: set[str]) -> Snapshot:
    """Copy the outcomes of `case_ids`, the edited cases of splits not being recorded, from `old`.

    Without them, the next recording of those splits would have no baseline outcomes for the comparison.
    """
    old_cases = {variant.name: variant.cases for variant in old.variants}
    variants = []
    for variant in retained.variants:
        restored = (case for case in old_cases[variant.name] if case.id in case_ids)
        variants.append(replace(variant, cases=(*variant.cases, *restored)))
    return replace(retained, variants=tuple(variants))


def format_recording_notice(run_context: RunContext) -> str:
    workload = estimate_workload(run_context)
    judge_calls_text = (
        f", and up to {format_count(workload.judge_calls_at_most, 'judge call')}"
        if workload.judge_calls_at_most
        else ""
    )
    size = f"{format_count(workload.cases, 'case')} × {format_count(run_context.suite.repeat or 1, 'trial')}"
    variants = f" × {len(workload.variants)} variants" if len(workload.variants) > 1 else ""
    return f"Recording {size}{variants}: {format_count(workload.provider_calls, 'call')}{judge_calls_text}."


def restrict_to_cases(run_context: RunContext, case_ids: Collection[str]) -> RunContext:
    suite, selected_ids = run_context.suite, set(case_ids)
    cases = tuple(case for case in suite.cases if case.id in selected_ids)
    # A minimum pass rate applies to the whole suite, and a few cases may have too few trials to reach it.
    gate = replace(suite.gate, min_pass_rate=None)
    return replace(run_context, suite=replace(suite, cases=cases, filtered=True, gate=gate))
