"""The sections of a report that compare a variant with its baseline and give the provenance."""

from collections.abc import Iterator
from typing import Any

from errorbar.analysis.early_stopping import select_reproduced_drops
from errorbar.analysis.formatting import (
    format_count,
    format_name_list,
    format_percent,
    format_signed_points,
    format_threshold,
)
from errorbar.records.comparison import (
    CaseChange,
    Comparison,
    MetricChange,
    PopulationDifference,
    Provenance,
    SideProvenance,
)
from errorbar.records.estimates import Estimate
from errorbar.records.run import Verdict
from errorbar.reports.document import LabeledTable, LabeledValue, ScoreFormatter, SectionPart, format_p_value
from errorbar.reports.metric_sections import build_metric_parts
from errorbar.reports.setting_diff import generate_setting_rows

# A passing report lists a case outside its details only if it failed this many trials and passed none.
_MIN_NOTABLE_FAILURES = 3
_UNCONFIRMED_CAUTION = (
    "An unconfirmed case has too few trials to be significant. To test it, use a higher --repeat."
)


def build_comparison_parts(comparison: Comparison, units: ScoreFormatter) -> Iterator[SectionPart]:
    """Yield the parts that compare head with base."""
    paired, is_adaptive = comparison.design == "paired", comparison.sampling == "adaptive"
    # A gate's verdict covers only the suite's cases, so its estimates for new cases are details.
    is_gate = comparison.sampling != "fixed"
    hides_interval = is_adaptive and not any(
        metric.kind == "suite" and metric.is_improvement for metric in comparison.metrics
    )
    if comparison.delta.estimate is not None:
        means = f"{units.format_value(comparison.base_rate)} → {units.format_value(comparison.head_rate)}"
        yield LabeledValue(
            units.label,
            f"{means}, {_format_change(comparison, hides_interval, comparison.verdict)}"
            + _format_scope(comparison),
            kind="rate_change",
            # The variant's range of possible rates takes its place.
            is_detail=is_gate and comparison.verdict == "error",
        )
        if score := comparison.score:
            yield LabeledValue(
                "Score",
                f"{format_percent(score.base)} → {format_percent(score.head)}, "
                f"{_format_change(score, hides_interval, comparison.verdict)}",
            )
        if paired and not is_adaptive:
            reducer = comparison.receipt.reducer if comparison.receipt else "mean"
            prefix = "" if reducer == "mean" else f"{reducer} "
            yield LabeledValue(
                "Generalized",
                prefix + _format_generalized_change(comparison.on_new_cases, "similar new cases"),
                is_detail=is_gate,
            )
        if comparison.on_new_clusters and not is_adaptive:
            yield LabeledValue(
                "Clustered",
                _format_generalized_change(comparison.on_new_clusters, "new clusters"),
                is_detail=is_gate,
            )
    yield from build_metric_parts(comparison)
    if attempts := comparison.failed_attempts:
        base = f"{attempts.base_recovered:,}/{attempts.base_trials:,}"
        head = f"{attempts.head_recovered:,}/{attempts.head_trials:,}"
        rise = format_p_value(attempts.p_value) if attempts.significant else "no significant rise"
        yield LabeledValue("Retried", f"{base} → {head} trials had a failed attempt ({rise})")
    if paired:
        yield from _build_per_case_parts(comparison)
    if comparison.changed:
        yield LabeledTable(
            "Changed",
            ("setting", "from and to"),
            [row for setting in comparison.changed for row in generate_setting_rows(setting)],
            is_expanded=True,
        )


def _build_per_case_parts(comparison: Comparison) -> Iterator[SectionPart]:
    columns = ("case", "passed", "reason")
    if rows := [_build_drop_row(drop) for drop in comparison.drops if drop.broken]:
        yield LabeledTable("Broken", columns, rows, kind="broken", is_expanded=True)
        if comparison.verdict == "pass":
            yield LabeledValue("Allowed", "a broken case does not block, because block_broken is off")
    reproduced = {drop.id: _build_drop_row(drop) for drop in select_reproduced_drops(comparison)}
    if reproduced:
        yield LabeledTable("Reproduced", columns, list(reproduced.values()), kind="broken", is_expanded=True)
    drops = [drop for drop in comparison.drops if not drop.broken and drop.id not in reproduced]
    notable = [drop for drop in drops if _is_notable_drop(drop, comparison)]
    notable_ids = {drop.id for drop in notable}
    if rows := list(map(_build_drop_row, notable)):
        yield LabeledTable("Unconfirmed", columns, rows, kind="unconfirmed", is_expanded=True)
        if comparison.verdict == "pass":
            yield LabeledValue("Caution", _UNCONFIRMED_CAUTION)
    if rows := [_build_drop_row(drop) for drop in drops if drop.id not in notable_ids]:
        yield LabeledTable("Other drops", columns, rows, is_detail=True)
    if comparison.sampling != "adaptive":
        yield LabeledValue("Cases", _format_transitions(comparison), is_detail=comparison.sampling != "fixed")
    if (test := comparison.mcnemar) and comparison.sampling != "adaptive":
        flips = f"{test.regressions:,} went from pass to fail and {test.fixes:,} from fail to pass"
        yield LabeledValue(
            "Flips",
            f"of the paired trials, {flips} (McNemar statistic {test.statistic:.2f})",
            kind="flips",
            is_detail=True,
        )
    for label, names in (
        ("Edited", comparison.edited),
        ("Added", comparison.added),
        ("Removed", comparison.removed),
    ):
        if names:
            yield LabeledValue(label, f"{format_name_list(names, 8)} (not compared)")


def _is_notable_drop(drop: CaseChange, comparison: Comparison) -> bool:
    """Return whether `drop`, which is not significant, may explain the verdict or deserves a retest."""
    if comparison.verdict == "regression" and not comparison.broken:
        return True
    if comparison.verdict == "inconclusive":
        return comparison.sampling == "fixed" or not drop.head_passed
    return not drop.head_passed and drop.head_trials >= _MIN_NOTABLE_FAILURES


def _format_change(metric_change: Comparison | MetricChange, stops_early: bool, verdict: Verdict) -> str:
    delta, p_value = metric_change.delta, metric_change.p_value
    # A regression without a significant drop of the mean comes from a case, a tag or another metric.
    scope = " in the suite as a whole" if verdict == "regression" else ""
    if stops_early and delta.high >= 0:
        # Early stopping leaves a wide interval. The verdict states the minimum detectable drop instead.
        return "not significant so far" if verdict == "inconclusive" else f"no significant drop{scope}"
    interval = f"{format_threshold(round(metric_change.confidence, 4))} CI {_format_bounds(delta)}"
    if delta.low <= 0 <= delta.high:
        interval += f"; not significant{scope}"
    elif p_value is not None and (delta.high < 0 or metric_change.tolerance is None):
        # A gate's p-value is one-sided, and says nothing about a rise.
        interval += f"; {format_p_value(p_value)}"
    return f"{format_signed_points(delta.estimate or 0)} points ({interval})"


def _format_scope(comparison: Comparison) -> str:
    """Return how the comparison's rates differ from those of all graded trials, if they do."""
    scope = ""
    if comparison.design == "paired" and (comparison.added or comparison.edited or comparison.accepted):
        scope += f", on {format_count(comparison.cases, 'compared case')}"
    if comparison.sampling != "fixed" and comparison.receipt and comparison.receipt.head.errored:
        scope += ", with errors counted as passes"
    return scope


def _format_generalized_change(difference: PopulationDifference, scope: str) -> str:
    is_significant = difference.delta.low > 0 or difference.delta.high < 0
    test = format_p_value(difference.p_value) if is_significant else "not significant"
    interval = f"95% CI {_format_bounds(difference.delta)}; {test}"
    return f"{format_signed_points(difference.delta.estimate or 0)} points on {scope} ({interval})"


def _format_bounds(delta: Estimate) -> str:
    low, high = format_signed_points(delta.low), format_signed_points(delta.high)
    # A significant drop's upper bound can be negative by no more than a rounding error.
    return f"{low} to {'just under 0' if delta.high < 0 and high == '0.0' else high}"


def _build_drop_row(drop: CaseChange) -> tuple[str, ...]:
    pass_counts = f"{drop.base_passed}/{drop.base_trials} → {drop.head_passed}/{drop.head_trials}"
    return drop.id, pass_counts, drop.reason or ""


def _format_transitions(comparison: Comparison) -> str:
    kinds = {
        "newly failing": comparison.newly_failing,
        "newly passing": comparison.newly_passing,
        "still failing": comparison.still_failing,
        "passing with a changed output": comparison.output_changed,
        "renamed": comparison.renamed,
    }
    transitions = ", ".join(f"{len(cases):,} {kind}" for kind, cases in kinds.items() if cases)
    totals = f"{comparison.wins:,} better, {comparison.losses:,} worse, {comparison.ties:,} tied"
    return f"{comparison.cases:,} compared: {totals}" + (f"; {transitions}" if transitions else "")


def build_conclusion_parts(provenance: Provenance, is_gate: bool) -> Iterator[LabeledValue]:
    """Yield the cautions, design and next step. If `is_gate`, omit what the verdict already states."""
    for caution in provenance.cautions:
        yield LabeledValue("Caution", caution)
    if not is_gate:
        yield LabeledValue("Design", f"{provenance.design}; {provenance.method}", is_detail=True)
    if not is_gate or provenance.command:
        yield LabeledValue("Next", provenance.next_step)


def build_provenance_parts(provenance: Provenance) -> Iterator[LabeledValue]:
    base, head = provenance.base, provenance.head
    sample = [
        _format_base_and_head(
            *(
                f"{format_count(side.cases, 'case')} and {format_count(side.trials, 'trial')}"
                for side in (base, head)
            )
        ),
        f"split: {provenance.split or 'none'}"
        + (", spent" if provenance.holdout_spent else "")
        + (", filtered subset" if provenance.filtered else ""),
        f"seeds: {_format_base_and_head(_format_seeds(base), _format_seeds(head))}",
        f"reducer: {provenance.reducer}"
        + ("" if provenance.reducer == "mean" else f" (k counts {provenance.k_counts})"),
    ]
    yield LabeledValue("Sample", "; ".join(sample))
    yield LabeledValue(
        "Method", f"{provenance.design} design; {provenance.method}; interval {provenance.interval}"
    )
    settings = {
        name.replace("_s", " (s)") if name.endswith("_s") else name.replace("_", " "): (
            base.harness.get(name),
            head.harness.get(name),
        )
        for name in base.harness | head.harness
    }
    known_settings = [
        f"{name} {_format_base_and_head(*values)}"
        for name, values in settings.items()
        if values != (None, None)
    ]
    unknown = [name for name, values in settings.items() if values == (None, None)]
    if unknown:
        known_settings.append(f"unknown: {', '.join(unknown)}")
    yield LabeledValue("Harness", "; ".join(known_settings))
    ratios = (("tokens", provenance.tokens_ratio), ("cost", provenance.cost_ratio))
    yield LabeledValue(
        "Per trial",
        ", ".join(
            f"{name} {'unknown' if ratio is None else f'{ratio:.2f}× the base'}" for name, ratio in ratios
        ),
    )
    yield LabeledValue("Rerun", provenance.rerun)
    yield LabeledValue("Conclusion", provenance.next_step)


def _format_base_and_head(base: Any, head: Any) -> str:
    before, after = (
        "unknown" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
        for value in (base, head)
    )
    return before if before == after else f"{before} → {after}"


def _format_seeds(side: SideProvenance) -> str:
    return format_name_list(list(map(str, side.seeds)), 5) if side.seeds else "none recorded"
