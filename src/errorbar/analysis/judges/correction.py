"""Correct a run's pass rate for its judge's errors, from a labeled random sample of its answers."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import ceil, floor, hypot

import numpy as np

from errorbar import stats
from errorbar.analysis.estimates import to_estimate
from errorbar.analysis.judges.stability import was_judged
from errorbar.records.calibration import PASS, CorrectedPassRate, LabeledAnswer
from errorbar.records.estimates import Estimate
from errorbar.records.run import Run

CaseVerdicts = Sequence[Sequence[tuple[bool, bool]]]
"""By case, for each graded answer: whether the judge graded it, and whether it passed."""

LabeledSample = Sequence[tuple[Hashable, bool, bool]]
"""For each labeled answer: its case, whether the judge passed it, and whether the human did."""

_PSEUDO_POPULATION_SIZE = 10**12


def correct_variant_pass_rate(run: Run, variant: str, rows: Sequence[LabeledAnswer]) -> CorrectedPassRate:
    verdicts = [
        [
            (was_judged(trial), trial.outcome == "pass")
            for trial in trials[:planned_count]
            if trial and trial.outcome != "error" and not trial.regrade
        ]
        for trials, planned_count in zip(run.trials[variant], run.planned_trials[variant], strict=True)
    ]
    sample = [(row.case, row.judge == PASS, row.human == PASS) for row in rows if row.judge is not None]
    passes = [sum(passed for _, passed in case) for case in verdicts]
    return CorrectedPassRate(
        variant=variant,
        labels=len(sample),
        as_judged=to_estimate(stats.pass_rate(passes, list(map(len, verdicts)))),
        pass_rate=estimate_corrected_rate(verdicts, sample),
    )


def estimate_corrected_rate(verdicts: CaseVerdicts, sample: LabeledSample) -> Estimate:
    """Estimate the corrected pass rate. Answers that the judge never graded keep their outcome."""
    fractions = [
        np.mean(
            [(is_judged, is_judged and passed, passed and not is_judged) for is_judged, passed in case],
            axis=0,
        )
        for case in verdicts
        if case
    ]
    judged, passed, passed_without_judge = np.reshape(fractions, (-1, 3)).T
    if not judged.any():
        return to_estimate(stats.beta_interval(passed_without_judge))
    judged_rate = _correct_judged_rate(
        float(passed.sum() / judged.sum()), floor(_compute_effective_sample_size(judged)), sample
    )
    if judged.min() == 1:
        return judged_rate
    # The set of judged answers is random too, so the two margins are added in quadrature.
    center, judged_fraction = (
        (judged_rate.low + judged_rate.high) / 2 if judged_rate.estimate is None else judged_rate.estimate,
        judged.mean(),
    )
    mixture = stats.beta_interval(passed_without_judge + judged * center)
    mean = mixture.estimate or 0
    low = mean - hypot(mean - mixture.low, judged_fraction * (center - judged_rate.low))
    high = mean + hypot(mixture.high - mean, judged_fraction * (judged_rate.high - center))
    return Estimate(
        None if judged_rate.estimate is None else mean, max(low, 0), min(high, 1), judged_rate.method
    )


def _compute_effective_sample_size(weights: Sequence[float] | np.ndarray) -> float:
    """Return Kish's effective sample size for `weights`."""
    return round(float(np.sum(weights) ** 2 / np.square(weights).sum()), 9)


def _correct_judged_rate(rate: float, case_count: int, sample: LabeledSample) -> Estimate:
    counts = Counter((judge, human) for _, judge, human in sample)
    # In the worst case the labels of one case are perfectly correlated, so they count as one.
    label_weights = {}
    for verdict in (True, False):
        sizes = list(Counter(case for case, judge, _ in sample if judge == verdict).values())
        label_weights[verdict] = _compute_effective_sample_size(sizes) / sum(sizes) if sizes else 1

    def compute_interval(passes: int, outputs: int, table: dict[tuple[bool, bool], int]) -> stats.Interval:
        return stats.judge_corrected_rate(
            passes,
            outputs,
            true_passes=table.get((True, True), 0),
            false_passes=table.get((True, False), 0),
            true_fails=table.get((False, False), 0),
            false_fails=table.get((False, True), 0),
        )

    def compute_rounded_interval(upward: bool) -> stats.Interval:
        """Compute the interval from integer counts, rounded toward the upper or the lower bound."""
        table = {
            (judge, human): (ceil if human == upward else floor)(round(number * label_weights[judge], 9))
            for (judge, human), number in counts.items()
        }
        return compute_interval((ceil if upward else floor)(round(rate * case_count, 9)), case_count, table)

    exact = compute_interval(round(rate * _PSEUDO_POPULATION_SIZE), _PSEUDO_POPULATION_SIZE, counts)
    bounds = [
        compute_rounded_interval(False).low,
        compute_rounded_interval(True).high,
        *([] if exact.estimate is None else [exact.estimate]),
    ]
    return Estimate(exact.estimate, min(bounds), max(bounds), exact.method)
