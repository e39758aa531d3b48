"""Track each variant's pass rate and flaky cases across comparable runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from errorbar.analysis.estimates import RateEstimator, aggregate_cases
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.report import build_report
from errorbar.records.listings import (
    CaseKeys,
    CaseState,
    ExcludedRun,
    FlakyCase,
    HistoryPoint,
    HistoryScope,
    SuiteHistory,
    VariantMeasurement,
    VariantSeries,
)
from errorbar.records.run import Run, RunFooter, RunHeader, TrialResult


def get_exclusion_reason(header: RunHeader, end: RunFooter | None) -> str | None:
    """Return why a run's pass rate is not comparable with those of complete runs, or `None`.

    Only `header` and `end` are needed, so the run's trials do not have to be read.
    """
    reasons = {
        "unfinished": end is None or not end.complete or (header.imported and header.imported.incomplete),
        "graded saved outputs (--outputs)": header.options.outputs,
        "repeated a comparison (confirm)": header.options.confirms,
        "filtered": header.filtered,
        f"only the split {' and '.join(header.splits)}": header.splits,
        "has scores, and no pass rate": header.scored,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def measure_variants(run: Run) -> list[VariantMeasurement]:
    """Measure each variant, with the pass rate that its report states."""
    header, measurements = run.header, []
    gated_variants = build_report(run, header.gate).variants if run.rulings else []
    gated_rates = {variant.name: variant.pass_rate for variant in gated_variants}
    for info in header.variants:
        if not (rows := aggregate_cases(run, info.name)):
            continue
        results = [result for row in rows for result in row.totals.results]
        models = sorted({result.model for result in results if result.model})
        measurements.append(
            VariantMeasurement(
                run=header.id,
                started=header.started,
                origin=header.origin,
                variant=info.name,
                rate=gated_rates.get(info.name) or RateEstimator(rows, "pass rate").estimate_mean(),
                trials=len(results),
                replayed=sum(result.replayed for result in results),
                errored=sum(result.outcome == "error" for result in results),
                settings=info.config | header.shared_config | {"served model": models},
                cases=tuple((row.info.id, row.info.fingerprint) for row in rows),
                states=tuple(get_case_state(row.totals.results) for row in rows),
            )
        )
    return measurements


def build_history(
    scope: HistoryScope,
    measurements: Sequence[VariantMeasurement],
    excluded: Sequence[ExcludedRun],
    older_count: int,
) -> SuiteHistory:
    """Build the history of each variant from `measurements`, which are oldest first."""
    by_variant, unusable = defaultdict[str, list[VariantMeasurement]](list), []
    has_multiple_variants = len({measurement.variant for measurement in measurements}) > 1
    for measurement in measurements:
        if reason := _get_unusable_reason(measurement):
            unusable.append(
                ExcludedRun(
                    measurement.run, f"{measurement.variant}: {reason}" if has_multiple_variants else reason
                )
            )
        else:
            by_variant[measurement.variant].append(measurement)
    series = [_build_series(name, variant_measurements) for name, variant_measurements in by_variant.items()]
    return SuiteHistory(
        scope=scope,
        runs=sorted({step.run for measurement in series for step in measurement.steps}),
        series=sorted(series, key=lambda measurement: measurement.steps[-1].run, reverse=True),
        left_out=sorted([*excluded, *unusable], key=lambda measurement: measurement.run, reverse=True),
        older=older_count,
    )


def _get_unusable_reason(measurement: VariantMeasurement) -> str | None:
    if measurement.rate.estimate is None:
        return "no trial was graded"
    if measurement.errored > measurement.trials / 2:
        # The graded trials have survivorship bias, and the Run page omits their rate too.
        return f"{measurement.errored:,} of {format_count(measurement.trials, 'trial')} errored"
    return "every answer was replayed from the cache" if measurement.replayed == measurement.trials else None


def _build_series(variant: str, measurements: Sequence[VariantMeasurement]) -> VariantSeries:
    steps = [
        HistoryPoint(
            run=current.run,
            started=current.started,
            origin=current.origin,
            rate=current.rate,
            caveats=_list_caveats(current),
            case_changes=_describe_case_changes(previous.cases, current.cases),
            setting_changes=_describe_setting_changes(previous, current),
        )
        for previous, current in zip([measurements[0], *measurements], measurements, strict=False)
    ]
    compared, flipped, flaky_cases = find_flaky_cases(measurements)
    return VariantSeries(
        variant=variant, steps=steps, compared=compared, flipped=flipped, flipping=flaky_cases
    )


def _list_caveats(measurement: VariantMeasurement) -> list[str]:
    kinds = (
        (measurement.replayed, "replayed from the cache"),
        (measurement.errored, "errored, and not in the rate"),
    )
    return [
        f"{number:,} of {format_count(measurement.trials, 'trial')} {label}"
        for number, label in kinds
        if number
    ]


def _describe_case_changes(previous: CaseKeys, current: CaseKeys) -> str:
    if previous == current:
        return ""
    old, new = dict(previous), dict(current)
    changes = {
        "added": len(new.keys() - old.keys()),
        "removed": len(old.keys() - new.keys()),
        "edited": sum(old[case] != new[case] for case in old.keys() & new.keys()),
    }
    return ", ".join(f"{number:,} {label}" for label, number in changes.items() if number)


def _describe_setting_changes(previous: VariantMeasurement, current: VariantMeasurement) -> str:
    old, new = previous.settings, current.settings
    return format_name_list(
        sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    )


_MAX_LISTED_CASES = 50
_MAX_LISTED_RUNS = 20


def get_case_state(results: Sequence[TrialResult]) -> CaseState:
    """Return a case's state in one run, ignoring errors, replayed answers and regrades."""
    outcomes = {result.outcome for result in results if not (result.is_repeated or result.regrade)}
    if "pass" in outcomes:
        return "mixed" if "fail" in outcomes else "pass"
    return "fail" if "fail" in outcomes else "missing"


def find_flaky_cases(measurements: Sequence[VariantMeasurement]) -> tuple[int, int, list[FlakyCase]]:
    """Return the count of comparable cases, the count that changed state, and the flakiest cases.

    `measurements` are oldest first.
    """
    last: dict[str, tuple[str, int, CaseState, VariantMeasurement]] = {}
    comparison_counts, flips, on_same_code = Counter[str](), Counter[str](), Counter[str]()
    last_flip: dict[str, str] = {}
    systems = [measurement.settings for measurement in measurements]
    for measurement in measurements:
        system = systems.index(measurement.settings)
        for (case, fingerprint), state in zip(measurement.cases, measurement.states, strict=True):
            # Without a fingerprint, a change of state is indistinguishable from an edit.
            if state == "missing" or fingerprint is None:
                continue
            previous, last[case] = last.get(case), (fingerprint, system, state, measurement)
            if previous is None or previous[:2] != (fingerprint, system):
                continue
            comparison_counts[case] += 1
            # A case that passes and fails within every run is the least stable of all.
            if previous[2] != state or state == "mixed":
                flips[case] += 1
                on_same_code[case] += (
                    measurement.origin.code is not None and measurement.origin.code == previous[3].origin.code
                )
                last_flip[case] = measurement.run
    flakiest = sorted(flips, key=lambda case: (-flips[case], -on_same_code[case], case))[:_MAX_LISTED_CASES]
    recent = [
        (measurement.run, _get_case_states(measurement, set(flakiest)))
        for measurement in measurements[-_MAX_LISTED_RUNS:]
    ]
    listed = [
        FlakyCase(
            id=case,
            flips=flips[case],
            chances=comparison_counts[case],
            on_same_code=on_same_code[case],
            last_flip=last_flip[case],
            states=[(run, states[case]) for run, states in recent if case in states],
        )
        for case in flakiest
    ]
    return len(comparison_counts), len(flips), listed


def _get_case_states(measurement: VariantMeasurement, case_ids: set[str]) -> dict[str, CaseState]:
    return {
        case: state
        for (case, _), state in zip(measurement.cases, measurement.states, strict=True)
        if case in case_ids
    }
