"""The sections of a report that describe one variant and its judge's stability."""

from collections import Counter
from collections.abc import Iterator, Mapping

from errorbar.analysis.formatting import (
    format_cost_per_thousand,
    format_count,
    format_dollars,
    format_percent,
    format_points,
)
from errorbar.records.estimates import Estimate
from errorbar.records.report import (
    CaseReport,
    GroupSummary,
    JudgeStability,
    PassKEstimate,
    UsageTotals,
    VariantReport,
)
from errorbar.reports.document import (
    MAX_ROWS,
    LabeledTable,
    LabeledValue,
    PartKind,
    ScoreFormatter,
    SectionPart,
)


def build_variant_parts(
    variant: VariantReport, units: ScoreFormatter, compared: bool, adaptive: bool
) -> Iterator[SectionPart]:
    """Yield the parts that describe `variant`.

    If `compared`, omit the failing cases, because the comparison lists the cases that changed. If `adaptive`,
    omit noise and precision, because the gate reports its own precision.
    """
    yield from _build_rate_parts(variant, units, "All cases" if compared else units.label)
    if variant.score.estimate is not None and not units.scored and _has_partial_scores(variant):
        yield LabeledValue("Score", _format_with_interval(variant.score, units), is_detail=True)
    if variant.macro_f1:
        yield LabeledValue("Macro-F1", _format_with_interval(variant.macro_f1, ScoreFormatter()))
    if 0 < len(variant.confusion) <= MAX_ROWS:
        yield _build_confusion_table(variant.confusion)
    if len(variant.pass_hat_k) > 1:
        ks = list(variant.pass_hat_k)
        displayed_ks = dict.fromkeys([ks[0], ks[1], *(["5"] if "5" in ks[:-2] else []), ks[-1]])
        rows = [
            _build_pass_k_row(f"pass@{k}", variant.pass_at_k[k], units)
            for k in displayed_ks
            if variant.pass_at_k
        ]
        rows += [
            _build_pass_k_row(f"pass^{k}", variant.pass_hat_k[k], units)
            for k in displayed_ks
            if k != "1" or not variant.pass_at_k
        ]
        yield LabeledTable(
            "Repeats", ("measure", "rate", "95% CI", "meaning"), rows, kind="repeats", is_detail=True
        )
    if variant.by_tag:
        yield _build_group_table("By tag", "tag", variant.by_tag, units, "by_tag")
    if len(variant.by_check) > 1 or any(group.errored for group in variant.by_check.values()):
        yield _build_group_table("By check", "check", variant.by_check, ScoreFormatter(), "by_check")
    yield from _build_case_tables(variant, units, compared)
    if variant.judge_stability:
        yield from build_stability_parts(variant.judge_stability)
    if not adaptive:
        if noise := _format_noise(variant, units):
            yield LabeledValue("Noise", noise, is_detail=True)
        if variant.precision.summary:
            yield LabeledValue("Precision", variant.precision.summary, is_detail=True)
    if cost := _format_cost(variant):
        yield LabeledValue("Cost", cost, kind="cost")


def _build_confusion_table(table: Mapping[str, Mapping[str, int]]) -> LabeledTable:
    unknown_classes = Counter(
        {
            predicted: trials
            for row in table.values()
            for predicted, trials in row.items()
            if predicted not in table
        }
    )
    classes = [*table, *(predicted for predicted, _ in unknown_classes.most_common(3))]
    rows = [
        (expected, *(f"{row.get(predicted, 0):,}" for predicted in classes))
        for expected, row in table.items()
    ]
    return LabeledTable("Confusion", ("expected ↓ predicted →", *classes), rows, show_header=True)


def _has_partial_scores(variant: VariantReport) -> bool:
    checks = (check for case in variant.per_case for check in case.checks.values())
    return any(check.min not in (None, 0, 1) or check.max not in (None, 0, 1) for check in checks)


def _format_with_interval(estimate: Estimate, units: ScoreFormatter) -> str:
    return f"{units.format_value(estimate.estimate)} (95% CI {units.format_bounds(estimate)})"


def is_mostly_graded(variant: VariantReport) -> bool:
    """Return whether at least half of the trials were graded.

    Otherwise the pass rate of the graded trials is subject to survivorship bias.
    """
    return variant.errored + variant.missing <= variant.passed + variant.failed


def _build_rate_parts(variant: VariantReport, units: ScoreFormatter, label: str) -> Iterator[LabeledValue]:
    graded, bounds = _format_with_interval(variant.pass_rate, units), variant.pass_rate_bounds
    if variant.cases == 1 and variant.trials > 1:
        graded += " on this case"
    if ungraded := variant.errored + variant.missing:
        bounds_text = f"{units.format_value(bounds.low)} to {units.format_value(bounds.high)}"
        yield LabeledValue(label, f"{bounds_text}, depending on {format_count(ungraded, 'ungraded trial')}")
    if is_mostly_graded(variant):
        yield LabeledValue("Graded" if ungraded else label, graded, is_detail=True)
    if clustered := variant.on_new_clusters:
        yield LabeledValue(
            "Clustered",
            f"95% CI {units.format_bounds(clustered.rate)} on new clusters, "
            f"from {format_count(clustered.clusters, 'cluster')}",
            is_detail=True,
        )
    counts_by_outcome = {"passed": variant.passed, "failed": variant.failed}
    if units.scored:
        counts_by_outcome = {"scored": variant.passed + variant.failed}
    counts_by_outcome |= {"errored": variant.errored, "not run": variant.missing}
    counts = ", ".join(f"{number:,} {outcome}" for outcome, number in counts_by_outcome.items() if number)
    text = f"{counts}, in {format_count(variant.cases, 'case')}"
    if variant.reruns:
        reruns = format_count(variant.reruns, "rerun")
        text += f", with {reruns} by the gate. Retests of failing cases are not in the pass rate"
    yield LabeledValue("Trials", text, is_detail=True)


def _format_noise(variant: VariantReport, units: ScoreFormatter) -> str:
    parts = []
    if (fraction := variant.noise.rerun_share) is not None:
        parts.append(f"{fraction:.0%} of the variance is run-to-run, and {1 - fraction:.0%} is between cases")
    if repeat_stats := variant.by_repeat:
        bounds_text = (
            f"{units.format_value(min(repeat_stats.means))} to {units.format_value(max(repeat_stats.means))}"
        )
        parts.append(
            f"the {len(repeat_stats.means)} repeats gave {bounds_text} "
            f"(standard deviation {format_points(repeat_stats.stddev)} points)"
        )
    return "; ".join(parts)


def _build_pass_k_row(name: str, rate: PassKEstimate, units: ScoreFormatter) -> tuple[str, ...]:
    return name, units.format_value(rate.estimate), f"({units.format_bounds(rate)})", rate.meaning


def _build_group_table(
    label: str, group_column: str, groups: Mapping[str, GroupSummary], units: ScoreFormatter, kind: PartKind
) -> LabeledTable:
    rows = []
    for name, group in sorted(groups.items(), key=lambda item: item[1].pass_rate.estimate or 0):
        size = format_count(group.cases, "case")
        if group.errored:
            size += f", {group.errored:,} errored"
        if group.skipped:
            size += f", {group.skipped:,} skipped"
        rows.append(
            (
                name,
                units.format_value(group.pass_rate.estimate),
                f"({units.format_bounds(group.pass_rate)})",
                size,
            )
        )
    return LabeledTable(label, (group_column, "rate", "95% CI", "cases"), rows, kind=kind, is_detail=True)


def _build_case_tables(
    variant: VariantReport, units: ScoreFormatter, compared: bool
) -> Iterator[LabeledTable]:
    causes: Counter[str] = Counter()
    example: dict[str, str] = {}
    failing, unstable = [], []
    for case in variant.per_case:
        if case.error is not None:
            causes[case.error] += case.errored
            example.setdefault(case.error, case.id)
        if case.unstable:
            unstable.append(case)
        elif case.failed and not compared and not units.scored:
            failing.append(case)
    if causes:
        rows = [
            (example[cause], format_count(number, "trial"), cause) for cause, number in causes.most_common()
        ]
        yield LabeledTable("Errors", ("first case", "count", "cause"), rows, max_rows=5, is_expanded=True)
    if failing:
        rows = [
            (
                case.id,
                f"0/{case.failed}" + (", as expected" if case.expect_failure else ""),
                case.reason or "",
            )
            for case in failing[:MAX_ROWS]
        ]
        yield LabeledTable(
            "Failing",
            ("case", "passed", "reason"),
            rows,
            total_rows=len(failing),
            kind="failing",
            is_expanded=True,
        )
    if unstable:
        columns = (
            ("case", "mean", "spread", "reason") if units.scored else ("case", "passed", "95% CI", "reason")
        )
        yield LabeledTable(
            "Unstable",
            columns,
            [_build_unstable_row(case, units) for case in unstable[:MAX_ROWS]],
            total_rows=len(unstable),
            kind="unstable",
            is_detail=True,
        )


def _build_unstable_row(case: CaseReport, units: ScoreFormatter) -> tuple[str, ...]:
    if units.scored:
        return (
            case.id,
            units.format_value(case.score_mean),
            f"± {format_points(case.score_stddev or 0)} points",
            case.reason or "",
        )
    interval = "(rerun)" if case.reruns else f"({units.format_bounds(case.pass_rate)})"
    return case.id, f"{case.passed}/{case.passed + case.failed}", interval, case.reason or ""


def _format_cost(variant: VariantReport) -> str:
    parts = [_format_usage(variant.provider, "call"), _format_usage(variant.judge, "judge call")]
    if variant.cost_usd_per_trial is not None and not variant.provider.calls:
        parts.append(f"{format_cost_per_thousand(variant.cost_usd_per_trial)} trials")
    if variant.latency:
        parts.append(f"median latency {variant.latency.median_ms:,.0f} ms")
    return "; ".join(filter(None, parts))


def _format_usage(usage: UsageTotals, call_noun: str) -> str | None:
    if not usage.calls and not usage.replayed:
        return None
    text = format_count(usage.calls, call_noun)
    if usage.input_tokens and usage.output_tokens is not None:
        text += f" ({usage.input_tokens:,} tokens in, {usage.output_tokens:,} out)"
    if usage.cost_usd:
        text += f", {format_dollars(usage.cost_usd)}"
    return f"{text}, {usage.replayed:,} replayed" if usage.replayed else text


def build_stability_parts(stability: JudgeStability) -> Iterator[SectionPart]:
    rate, units = stability.disagreement, ScoreFormatter()
    label = "Judge" if stability.judged else "Regraded"
    errors = f"; {format_count(stability.errored, 'grading')} gave no verdict" if stability.errored else ""
    if rate.estimate is None:
        yield LabeledValue(label, f"no answer has two verdicts to compare{errors}")
        return
    yield LabeledValue(
        label,
        f"two gradings of one answer differ {format_percent(rate.estimate)} of the time "
        f"(95% CI {units.format_bounds(rate)}), "
        f"from {format_count(stability.gradings, 'grading')} "
        f"of {format_count(stability.answers, 'answer')} in {format_count(stability.cases, 'case')}{errors}",
    )
    if stability.judged:
        yield LabeledValue("Judge noise", _format_judge_noise(stability))
    if len(stability.by_check) > 1:
        checks = sorted(stability.by_check.items(), key=lambda item: -(item[1].estimate or 0))
        rows = [
            (name, f"differs {format_percent(estimate.estimate)}", f"({units.format_bounds(estimate)})")
            for name, estimate in checks
        ]
        yield LabeledTable("Per check", ("check", "disagreement", "95% CI"), rows)
    if stability.unstable:
        cases = [(case.id, f"{case.passed}/{case.graded}", case.reason) for case in stability.unstable]
        yield LabeledTable("Disagrees", ("case", "passed", "reason"), cases)


def _format_judge_noise(stability: JudgeStability) -> str:
    if stability.noise_share is not None:
        fraction = stability.noise_share
        return f"about {fraction:.0%} of the run-to-run noise; the answers cause the other {1 - fraction:.0%}"
    if stability.within_case_variance is None:
        return "unknown: measuring it needs a run with several answers per case"
    return "unknown: no two answers to a case were graded differently"
