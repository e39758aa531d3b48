"""Measure a judge's consistency by grading the same answers repeatedly."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from errorbar.analysis.formatting import format_count, format_percent
from errorbar.analysis.judges.calibration import format_self_judging_note, is_self_judging
from errorbar.analysis.judges.stability import measure_judge_stability
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.judges.judge_runs import (
    execute_judge_run,
    get_judge_name,
    inherit_run_options,
    list_answering_models,
)
from errorbar.operations.preparation import RunContext, prepare_run
from errorbar.operations.sources import StrPath
from errorbar.parsing.location import format_path
from errorbar.records.ledger import HOLDOUT
from errorbar.records.report import StabilityReport, VariantStability
from errorbar.records.run import Run
from errorbar.records.settings import MAX_REPEAT, RunOptions
from errorbar.store import LATEST, StateDirectory, is_run_file, read_run
from errorbar.suite import ConfiguredSystem, find_suite, read_suite_name

DEFAULT_STABILITY_REPEAT = 5

_RERUN_ADVICE = "Fix the cause, and run 'errorbar judge stability' again."


def run_stability_measurement(
    suite: StrPath | None = None, options: RunOptions | None = None, *, monitor: RunMonitor | None = None
) -> StabilityReport:
    """Grade each answer in `options.outputs`, or in the latest run, `options.repeat` times."""
    path, options = find_suite(suite), options or RunOptions()
    repeat, reference = options.repeat or DEFAULT_STABILITY_REPEAT, options.outputs or LATEST
    if repeat < 2:
        raise InputError(f"--repeat must be at least 2 to compare gradings of an answer, not {repeat}.")
    file = (
        Path(reference)
        if Path(reference).suffix
        else StateDirectory(path.parent).find_run(reference, read_suite_name(path))
    )
    source = read_run(file) if is_run_file(file) else None
    options = inherit_run_options(source.header, options) if source else options
    # Disable the cache, so that these verdicts do not overwrite the ones that later runs replay.
    run_context = prepare_run(path, replace(options, outputs=str(file), cache="off"))
    _validate_stability_run(run_context, file)
    saved = (
        variant.source
        for variant in run_context.suite.variants
        if not isinstance(variant.source, ConfiguredSystem)
    )
    trials_per_case = repeat * max(
        len(answers[case.id]) for answers in saved for case in run_context.suite.cases
    )
    if trials_per_case > MAX_REPEAT:
        raise InputError(
            f"--repeat {repeat} makes {trials_per_case:,} trials per case; the maximum is {MAX_REPEAT:,}."
        )
    run = execute_judge_run(
        replace(run_context, suite=replace(run_context.suite, repeat=trials_per_case)), monitor
    )

    variants = [
        VariantStability(name=name, **asdict(stability))
        for name in run.trials
        if (stability := measure_judge_stability(run, name)) is not None
    ]
    error_message = _get_measurement_error(run, variants)
    return StabilityReport(
        verdict="error" if error_message else None,
        summary=error_message or _format_stability_summary(variants),
        suite=run.header.suite,
        answers_from=f"the run {source.header.id}" if source else format_path(file),
        run=run.path,
        repeat=repeat,
        variants=variants,
        notes=list(_iter_stability_notes(run, source)),
    )


def _validate_stability_run(run_context: RunContext, file: Path) -> None:
    suite = run_context.suite
    if not any(case.judges for case in suite.cases):
        raise InputError("no case has a judged check, such as llm-rubric, so there is no judge to measure.")
    holdout_paths = (
        path.resolve()
        for path, header, _ in run_context.state_directory.iter_runs(suite.name)
        if HOLDOUT in header.splits
    )
    if any(case.split == HOLDOUT for case in suite.cases) and file.resolve() not in holdout_paths:
        raise InputError(
            f"grading {format_path(file)} on the holdout would count as a candidate. "
            "Measure the judge on another split, or on a run of the holdout that is stored here."
        )


def _get_measurement_error(run: Run, variants: Sequence[VariantStability]) -> str | None:
    results = [run.count_results(name) for name in run.trials]
    if missing := sum(map(sum, run.planned_trials.values())) - sum(
        variant_results.total() for variant_results in results
    ):
        return f"The measurement is partial: {format_count(missing, 'grading')} never ran. {_RERUN_ADVICE}"
    if errored := sum(variant.errored for variant in variants):
        cause = next(
            result.reason
            for variant_results in results
            for result in variant_results
            if result.outcome == "error" and result.digest
        )
        return f"{format_count(errored, 'grading')} gave no verdict ({cause:.200}). {_RERUN_ADVICE}"
    if not any(variant.judged for variant in variants):
        cause = "each is missing, empty or failed by another check"
        return f"No answer reached the judge: {cause}. {_RERUN_ADVICE}"
    return None


def _format_stability_summary(variants: Sequence[VariantStability]) -> str:
    least_stable = max(
        (variant for variant in variants if variant.judged),
        key=lambda variant: variant.disagreement.estimate or 0,
    )
    variant_clause = f" on the answers of {least_stable.name}" if len(variants) > 1 else ""
    if not least_stable.unstable:
        upper_bound = format_percent(least_stable.disagreement.high)
        return f"The judge never disagreed with itself. A rate of up to {upper_bound} is not ruled out."
    return (
        f"The judge disagrees with itself {format_percent(least_stable.disagreement.estimate)} "
        f"of the time{variant_clause}, "
        f"in {len(least_stable.unstable):,} of {format_count(least_stable.cases, 'case')}."
    )


def _iter_stability_notes(run: Run, source: Run | None) -> Iterator[str]:
    if source and is_self_judging(judge := get_judge_name(run.header), list_answering_models(source)):
        yield format_self_judging_note(judge)
    results = (pair for name in run.trials for pair in run.count_results(name).items())
    if missing_count := sum(
        occurrences for result, occurrences in results if result.digest is None and not result.regrade
    ):
        yield f"{format_count(missing_count, 'saved trial')} had no answer to grade."
    yield "A consistent judge can still be wrong: 'errorbar judge calibrate' checks it against human labels."
