"""Compute a judge's agreement with human labels, and test it against an optional threshold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from errorbar import stats
from errorbar.analysis.estimates import to_estimate
from errorbar.analysis.formatting import format_count, format_percent, format_threshold
from errorbar.errors import InputError
from errorbar.records.calibration import (
    FAIL,
    FIRST,
    PASS,
    SECOND,
    TIE,
    UNGRADED,
    CalibrationReport,
    ErrorRate,
    JudgeDisagreement,
    Label,
    LabeledAnswer,
    LabelSet,
    LengthBias,
    PositionBias,
    RaterPair,
)
from errorbar.records.estimates import Estimate
from errorbar.records.run import Verdict

_UNKNOWN_RATE = Estimate(None, 0.0, 1.0, "none")
_UNKNOWN_KAPPA = Estimate(None, -1.0, 1.0, "none")
_MAX_DISTINCT_GRADES = 21


def build_calibration(labels: LabelSet, threshold: float | None = None) -> CalibrationReport:
    rows, scale = labels.rows, labels.scale
    graded = [row for row in rows if row.judge is not None]
    ungraded = [row for row in rows if row.judge is None or (labels.both_orders and row.swapped is None)]
    exact = _supports_exact_match(labels)
    if threshold is not None and not exact:
        raise InputError(
            "--min-agreement: these scores are means or on different scales, so they cannot be equal. "
            "Turn them into pass and fail with --pass-at X."
        )
    agreement = estimate_agreement(rows) if exact else _UNKNOWN_RATE
    pearson, spearman = estimate_correlations(graded) if scale == "graded" else (None, None)
    kappa = estimate_kappa(rows) if exact else _UNKNOWN_KAPPA
    case_index = estimate_position_bias(rows) if labels.both_orders else None
    # A judge that always picks the first answer must not pass because the better one is listed first.
    orders = (
        [agreement, case_index.agreement_swapped] if case_index and threshold is not None else [agreement]
    )
    verdict, summary = _decide_verdict(
        labels, min(orders, key=lambda rate: rate.low), spearman, ungraded, threshold
    )
    self_judging = is_self_judging(labels.judge, labels.answered_by)
    return CalibrationReport(
        verdict=verdict,
        summary=summary,
        source=labels.source,
        judge=labels.judge,
        scale=scale,
        min_agreement=threshold,
        rows=len(rows),
        cases=len({row.case for row in rows}),
        unlabelled=labels.unlabelled,
        ungraded=len(ungraded),
        agreed=sum(row.judge == row.human for row in rows) if exact else None,
        agreement=agreement,
        agreement_when_graded=estimate_agreement(graded) if exact else _UNKNOWN_RATE,
        kappa=kappa,
        confusion=_build_confusion_matrix(rows) if exact else {},
        false_pass_rate=estimate_error_rate(graded, FAIL) if scale == "pass-fail" else None,
        false_fail_rate=estimate_error_rate(graded, PASS) if scale == "pass-fail" else None,
        pearson=pearson,
        spearman=spearman,
        length_bias=None if scale == "classes" else estimate_length_bias(graded),
        position_bias=case_index,
        humans=list(compare_human_raters(labels)),
        judges_itself=self_judging,
        disagreements=[
            JudgeDisagreement(row.id, format_label(row.human), format_label(row.judge), row.reason)
            for row in rows
            if row.judge is None or (exact and row.judge != row.human)
        ],
        notes=[*_generate_notes(labels, exact, kappa, self_judging), *labels.notes],
    )


def is_self_judging(judge: str | None, models: tuple[str, ...]) -> bool:
    """Return whether `judge` names one of `models`, ignoring vendor prefixes and prompt names."""
    return judge is not None and any(
        model.rpartition("/")[2].casefold() in judge.casefold().split("/") for model in models if model
    )


def format_self_judging_note(judge: str | None) -> str:
    return f"{judge} judges its own answers, and models tend to favour those. Try another as the judge."


def _supports_exact_match(labels: LabelSet) -> bool:
    """Return whether human and judge labels share a discrete scale, so that equality is meaningful."""
    if labels.scale != "graded":
        return True
    human = {float(row.human) for row in labels.rows}
    judge = {float(row.judge) for row in labels.rows if row.judge is not None}
    grades = human | judge
    if human <= {0, 1} and not judge <= {0, 1}:
        return False
    return len(grades) <= _MAX_DISTINCT_GRADES and all((2 * grade).is_integer() for grade in grades)


def _build_confusion_matrix(rows: list[LabeledAnswer]) -> dict[str, dict[str, int]]:
    pairs = Counter((row.human, row.judge) for row in rows)
    human, judge = {row.human for row in rows}, {row.judge for row in rows}
    labels = sorted(human | {label for label in judge if label is not None})
    columns = [*labels, None] if None in judge else [*labels]
    return {
        format_label(human_label): {
            format_label(judge_label): pairs[human_label, judge_label] for judge_label in columns
        }
        for human_label in sorted(human)
    }


def _decide_verdict(
    labels: LabelSet,
    agreement: Estimate,
    spearman: Estimate | None,
    ungraded: list[LabeledAnswer],
    threshold: float | None,
) -> tuple[Verdict | None, str]:
    if ungraded and (threshold is not None or labels.asked):
        first = f"{ungraded[0].id}: {ungraded[0].reason:.200}" if ungraded[0].reason else ungraded[0].id
        ungraded_text = f"{len(ungraded):,} of {format_count(len(labels.rows), 'row')}"
        return "error", (
            f"The judge gave no verdict on {ungraded_text}, such as {first.removesuffix('.')}. "
            "Fix the cause, and run 'errorbar judge calibrate' again."
        )
    if agreement.estimate is None:
        if spearman is None or spearman.estimate is None:
            return None, "The scores do not vary, so they cannot be compared."
        return None, (
            f"The judge's order of the answers correlates with the human order at {spearman.estimate:.2f}, "
            "where 0 is chance and 1 is the same order."
        )
    if threshold is None:
        rate = format_percent(agreement.estimate)
        return None, f"The judge agrees with the human label {rate} of the time."
    subject = "Agreement in the worse order" if labels.both_orders else "Agreement"
    if agreement.low >= threshold:
        return (
            "pass",
            f"{subject} is at least {format_percent(agreement.low)}, "
            f"which meets the minimum of {format_threshold(threshold)}.",
        )
    if agreement.high < threshold:
        return (
            "fail",
            f"{subject} is at most {format_percent(agreement.high)}, "
            f"which is below the minimum of {format_threshold(threshold)}.",
        )
    return "inconclusive", (
        f"{subject} is between {format_percent(agreement.low)} and {format_percent(agreement.high)} "
        f"(95% CI), so it may be above or below the minimum of {format_threshold(threshold)}. "
        "Label more cases ('errorbar judge export' samples them), and run 'errorbar judge calibrate' again."
    )


def _generate_notes(labels: LabelSet, exact: bool, kappa: Estimate, self_judging: bool) -> Iterator[str]:
    if self_judging:
        yield format_self_judging_note(labels.judge)
    if not exact:
        yield "These scores share no discrete scale, so agreement is unknown. --pass-at X defines it."
    elif kappa.low <= 0:
        ((label, rows),) = Counter(row.human for row in labels.rows).most_common(1)
        yield (
            "The judge is not significantly better than chance. "
            f"Always saying {format_label(label)!r} would agree "
            f"{format_percent(rows / len(labels.rows))} of the time."
        )


LabeledRows = Sequence[LabeledAnswer]

_LABEL_VALUES: dict[Label | None, float] = {FAIL: 0, PASS: 1, FIRST: 0, TIE: 0.5, SECOND: 1}


def format_label(label: Label | None) -> str:
    return UNGRADED if label is None else label if isinstance(label, str) else f"{label:.15g}"


def list_case_ids(rows: LabeledRows) -> list[str]:
    return [row.case for row in rows]


def estimate_proportion(successes: Sequence[bool], rows: LabeledRows) -> Estimate:
    if len(set(cases := list_case_ids(rows))) == len(rows):
        return to_estimate(stats.wilson(sum(successes), len(successes)))
    return to_estimate(stats.clustered_interval(successes, cases))


def estimate_agreement(rows: LabeledRows) -> Estimate:
    return estimate_proportion([row.judge == row.human for row in rows], rows)


def estimate_kappa(rows: LabeledRows) -> Estimate:
    human, judge = [format_label(row.human) for row in rows], [format_label(row.judge) for row in rows]
    return to_estimate(stats.cohen_kappa(human, judge, list_case_ids(rows)))


def estimate_correlations(rows: LabeledRows) -> tuple[Estimate, Estimate]:
    """Estimate the Pearson and Spearman correlations. Each of `rows` must have both labels."""
    sides = (
        [_label_to_number(row.human) for row in rows],
        [_label_to_number(row.judge) for row in rows],
        list_case_ids(rows),
    )
    return to_estimate(stats.pearson(*sides)), to_estimate(stats.spearman(*sides))


def estimate_error_rate(rows: LabeledRows, human: str) -> ErrorRate:
    matching_rows = [row for row in rows if row.human == human]
    mismatches = [row.judge != human for row in matching_rows]
    rate = estimate_proportion(mismatches, matching_rows)
    return ErrorRate(rate.estimate, rate.low, rate.high, rate.method, sum(mismatches), len(matching_rows))


def estimate_length_bias(rows: LabeledRows) -> LengthBias | None:
    """Estimate the partial correlation of answer length with the judge's label, given the human label.

    Longer answers may be better, so only the association that the human label does not explain is bias.
    """
    rows = [row for row in rows if row.length is not None]
    correlation = stats.partial_spearman(
        [row.length or 0 for row in rows],
        # With both orders, a verdict that follows the position cancels out.
        [
            _label_to_number(row.judge) + _label_to_number(row.judge if row.swapped is None else row.swapped)
            for row in rows
        ],
        [_label_to_number(row.human) for row in rows],
        list_case_ids(rows),
    )
    if correlation.estimate is None:
        return None
    return LengthBias(
        correlation.estimate,
        correlation.low,
        correlation.high,
        correlation.method,
        "longer" if correlation.low > 0 else "shorter" if correlation.high < 0 else None,
    )


def estimate_position_bias(rows: LabeledRows) -> PositionBias:
    graded_in_both = [row for row in rows if row.judge is not None and row.swapped is not None]
    changed = [row for row in graded_in_both if row.judge != row.swapped]
    first = estimate_proportion(
        [_label_to_number(row.judge) < _label_to_number(row.swapped) for row in changed], changed
    )
    agreed = [row.swapped == row.human for row in rows]
    return PositionBias(
        agreed_swapped=sum(agreed),
        agreement_swapped=estimate_proportion(agreed, rows),
        pairs=len(graded_in_both),
        ungraded_in_both=sum(row.judge is None and row.swapped is None for row in rows),
        consistent=len(graded_in_both) - len(changed),
        consistency=estimate_proportion([row.judge == row.swapped for row in graded_in_both], graded_in_both),
        toward_first=first,
        favours="first" if first.low > 0.5 else "second" if first.high < 0.5 else None,
    )


def compare_human_raters(labels: LabelSet) -> Iterator[RaterPair]:
    for first, second in combinations(sorted({name for _, ratings in labels.ratings for name in ratings}), 2):
        rows = [
            LabeledAnswer(id="", case=case, human=ratings[first], judge=ratings[second])
            for case, ratings in labels.ratings
            if first in ratings and second in ratings
        ]
        if rows:
            yield RaterPair(
                first=first,
                second=second,
                rows=len(rows),
                agreement=estimate_agreement(rows),
                kappa=estimate_kappa(rows),
                spearman=estimate_correlations(rows)[1] if labels.scale == "graded" else None,
            )


def _label_to_number(label: Label | None) -> float:
    return label if isinstance(label, float) else _LABEL_VALUES[label]
