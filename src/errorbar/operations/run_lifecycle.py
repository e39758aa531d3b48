"""Create a run, and the records that start and end its file."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import asdict, replace

from errorbar.analysis import check_threshold_is_reachable
from errorbar.operations.baseline_selection import annotate_baseline, resolve_baseline, restrict_to_splits
from errorbar.operations.preparation import RunContext
from errorbar.operations.system_fingerprint import read_suite_git_metadata
from errorbar.records.report import Report
from errorbar.records.run import (
    RUN_FORMAT,
    BaselineLine,
    CaseDetail,
    CaseInfo,
    PlannedTrialsLine,
    Run,
    RunFooter,
    RunHeader,
    RunLine,
    Sampling,
    VariantInfo,
)
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.records.snapshot import Origin, Snapshot
from errorbar.store import StateDirectory, generate_run_id
from errorbar.suite import Case, ConfiguredSystem, LoadedSuite
from errorbar.version import VERSION
lazy from errorbar.operations.base_system import BaseSystem
lazy from errorbar.operations.git_gate import attach_git_base


def create_header(
    *,
    suite_name: str,
    variants: tuple[VariantInfo, ...],
    case_count: int,
    repeat: int,
    sampling: Sampling,
    seed: int | None,
    filtered: bool,
    gate: GateSettings,
    options: RunOptions,
    origin: Origin,
) -> RunHeader:
    """Return the header of a run that starts now, with a new id and the current format and version."""
    now = datetime.now(UTC)
    return RunHeader(
        format=RUN_FORMAT,
        id=generate_run_id(now),
        suite=suite_name,
        started=now.isoformat(timespec="seconds"),
        variants=variants,
        cases=case_count,
        repeat=repeat,
        sampling=sampling,
        seed=seed,
        filtered=filtered,
        gate=gate,
        options=options,
        origin=origin,
        errorbar=VERSION,
    )


def create_run(run_context: RunContext) -> Run:
    """Create the run of a suite, with its header, cases and planned trials but no results."""
    suite, options = run_context.suite, run_context.options
    redact = suite.secrets.redact_text
    header = create_header(
        suite_name=suite.name,
        variants=tuple(variant.info for variant in suite.variants),
        case_count=len(suite.cases),
        repeat=suite.repeat or 1,
        sampling=select_sampling(options, suite.gate, suite.repeat),
        seed=suite.seed,
        filtered=suite.filtered,
        gate=suite.gate,
        options=replace(
            options,
            use=tuple(map(redact, options.use)),
            grader=options.grader and redact(options.grader),
            embedder=options.embedder and redact(options.embedder),
            resend=False,
            # A run file must not control the scheduler address that a resumed run connects to.
            scheduler=None,
            # Consent is for one run, and must not be inherited with these options.
            accept_spent_holdout=False,
        ),
        origin=read_suite_git_metadata(suite),
    )
    header = replace(
        header,
        file=suite.path.name,
        shared_config=suite.shared_config,
        concurrency=suite.concurrency,
        splits=suite.splits,
        target_delta=suite.target_delta,
    )
    run = Run(header, _iter_case_infos(suite.cases))
    min_trials = [max(header.repeat, case.must_pass[1] if case.must_pass else 0) for case in suite.cases]
    for variant in suite.variants:
        saved_counts = (
            [0] * len(min_trials)
            if isinstance(variant.source, ConfiguredSystem)
            else [len(variant.source[case.id]) for case in suite.cases]
        )
        run.apply_line(
            PlannedTrialsLine(
                variant=variant.name, trials=tuple(map(max, min_trials, saved_counts, strict=True))
            )
        )
    return run


def _iter_case_infos(cases: Sequence[Case]) -> Iterator[CaseInfo]:
    for case in cases:
        yield CaseInfo(
            id=case.id,
            fingerprint=case.fingerprint,
            tags=case.tags,
            cluster=case.cluster,
            split=case.split,
            expect_failure=case.expect_failure,
            must_pass=case.must_pass,
            template_fingerprint=case.template_fingerprint,
            var_digests=case.var_digests,
        )


def select_sampling(options: RunOptions, gate: GateSettings, repeat: int | None) -> Sampling:
    """Return the sampling mode of a run. `repeat` is the user's trial count, or `None` if unset."""
    # Saved and cached answers cannot be resampled, and --strict needs no rerun.
    if options.against is None or options.outputs is not None or options.cache == "only" or gate.strict:
        return "fixed"
    return "adaptive" if repeat is None else "confirmed"


def validate_min_pass_rate(run: Run) -> None:
    """Raise `InputError` if a variant has too few planned trials to reach the gate's `min_pass_rate`."""
    if (min_pass_rate := run.header.gate.min_pass_rate) is not None:
        for planned_trials in run.planned_trials.values():
            check_threshold_is_reachable(min_pass_rate, planned_trials)


def attach_baseline(run: Run, baseline: Snapshot, suite_directory: Path) -> BaselineLine:
    """Set `run.baseline` to `baseline`, annotated from the run history. Return the line that records it."""
    run.baseline = annotate_baseline(baseline, run, StateDirectory(suite_directory))
    return BaselineLine(baseline=run.baseline)


def create_gated_run(run_context: RunContext, base: BaseSystem | None = None) -> Run:
    """Create a run and attach its baseline. Raise `InputError` if the run could never pass its gate."""
    run, suite = create_run(run_context), run_context.suite
    validate_min_pass_rate(run)
    if base:
        return attach_git_base(run, run_context, base)
    if run_context.options.against is not None:
        baseline = resolve_baseline(run_context.options.against, suite, run_context.options)
        baseline = restrict_to_splits(
            baseline, suite.splits, suite.cases, suite.other_split_cases, suite.path
        )
        attach_baseline(run, baseline, suite.path.parent)
    return run


def iter_suite_opening_lines(run: Run, suite: LoadedSuite) -> Iterator[RunLine]:
    case_lines = (
        CaseDetail(**asdict(info), vars=suite.secrets.redact_data(case.vars))
        for info, case in zip(run.cases, suite.cases, strict=True)
    )
    return iter_opening_lines(run, case_lines)


def iter_opening_lines(run: Run, case_lines: Iterable[CaseInfo]) -> Iterator[RunLine]:
    """Yield the lines that start a run file: the header, `case_lines`, planned trials and the baseline."""
    yield run.header
    yield from case_lines
    for variant, planned_trials in run.planned_trials_of_both_sides.items():
        if set(planned_trials) != {run.header.repeat}:
            yield PlannedTrialsLine(variant=variant, trials=planned_trials)
    if run.history.variants:
        yield run.history
    if run.baseline:
        yield BaselineLine(baseline=run.baseline)


def build_end_line(report: Report) -> RunFooter:
    """Return the line that ends a run file, with the verdict and trial counts of `report`."""
    # The base's errors make a run resumable only if they may have prevented a verdict.
    bases = report.git.bases if report.git and report.verdict == "error" else []
    base_error_count = sum(base.errored for base in bases)
    # With ungraded trials, the report states a range.
    has_one_rate = len(report.variants) == 1 and not (
        report.variants[0].errored or report.variants[0].missing
    )
    return RunFooter(
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        complete=report.run.complete,
        verdict=report.verdict,
        passed=sum(variant.passed for variant in report.variants),
        failed=sum(variant.failed for variant in report.variants),
        errored=sum(variant.errored for variant in report.variants) + base_error_count,
        pass_rate=report.variants[0].pass_rate.estimate if has_one_rate else None,
    )
