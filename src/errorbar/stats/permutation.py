"""The permutation test for scores, which shuffles each case's trials between base and head."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, compress

import numpy as np

from errorbar.stats.exact import stratified_test
from errorbar.stats.results import TailProbabilities
from errorbar.stats.validation import (
    ROUNDING_TOLERANCE,
    Counts,
    Floats,
    compute_mean_difference,
    to_bounded_array,
    validate_positive,
)

Scores = Sequence[Sequence[float]]

PERMUTATION_METHOD = "permutation test within cases"
RESAMPLES = 9_999
# Only the highest-variance cases are shuffled. Each other case then has under 0.5% of the variance,
# so their sum is drawn from a continuous distribution with the same first three moments.
MAX_SHUFFLED_CASES = 200
# Up to this trial count, sampling from the enumerated subsets is faster than shuffling.
MAX_ENUMERATED_TRIALS = 14


class RaggedScores:
    """The per-case score lists of base or head, concatenated in one flat array."""

    def __init__(self, scores: Scores) -> None:
        self.values = to_bounded_array(list(chain.from_iterable(scores)), "scores", allow_empty=True)
        self.trials: Counts = np.array([len(case) for case in scores], np.int64)
        self._starts = np.cumsum(self.trials) - self.trials
        self.sums: Floats = np.add.reduceat(self.values, self._starts)
        self.means: Floats = self.sums / self.trials

    def get_case_scores(self, index: int) -> Floats:
        return self.values[self._starts[index] :][: self.trials[index]]

    def sum_deviations(self, centers: Floats, power: int) -> Floats:
        """Return the sum of (score − center) ** `power` for each case."""
        sums: Floats = np.add.reduceat((self.values - np.repeat(centers, self.trials)) ** power, self._starts)
        return sums


def pair_scores(base_scores: Scores, head_scores: Scores) -> tuple[RaggedScores, RaggedScores]:
    """Return the base and head scores of the cases that have scores on both sides."""
    if len(base_scores) != len(head_scores):
        raise ValueError(f"base has {len(base_scores)} cases and head has {len(head_scores)}")
    shared = [len(base) > 0 and len(head) > 0 for base, head in zip(base_scores, head_scores, strict=True)]
    return RaggedScores(list(compress(base_scores, shared))), RaggedScores(
        list(compress(head_scores, shared))
    )


def permutation_test(
    base_scores: Scores, head_scores: Scores, seed: int = 0, *, resamples: int = RESAMPLES
) -> TailProbabilities:
    """Test that no case's score distribution changed. Each side has a list of scores in [0, 1] per case.

    The statistic is the mean over cases of the difference in means. Binary scores use `stratified_test`.
    """
    return run_permutation_test(*pair_scores(base_scores, head_scores), seed, resamples)


def run_permutation_test(
    base: RaggedScores, head: RaggedScores, seed: int, resamples: int
) -> TailProbabilities:
    validate_positive(resamples, "resamples")
    if not (base.values % 1).any() and not (head.values % 1).any():
        return stratified_test(base.sums, base.trials, head.sums, head.trials)

    # A case's difference is `weights` times the sum of its head scores, centered on its pooled mean.
    trials = base.trials + head.trials
    weights, pooled = 1 / base.trials + 1 / head.trials, (base.sums + head.sums) / trials
    squares, cubes = (
        base.sum_deviations(pooled, power) + head.sum_deviations(pooled, power) for power in (2, 3)
    )
    variances = weights * squares / (trials - 1)
    third_moments = (
        weights**2 * cubes * (base.trials - head.trials) / np.maximum((trials - 1) * (trials - 2), 1)
    )

    rng = np.random.default_rng(seed)
    varied = np.argsort(-variances, kind="stable")[: np.count_nonzero(variances > ROUNDING_TOLERANCE**2)]
    shuffled, approximated = varied[:MAX_SHUFFLED_CASES], varied[MAX_SHUFFLED_CASES:]
    null = _draw_approximate_sums(
        variances[approximated].sum(), third_moments[approximated].sum(), resamples, rng
    )
    for case in shuffled:
        centered = np.concatenate([base.get_case_scores(case), head.get_case_scores(case)]) - pooled[case]
        null += _draw_subset_sums(weights[case] * centered, head.trials[case], resamples, rng)

    differences = head.means - base.means
    excess = (null - differences.sum()) / len(differences)
    # Counting the observed arrangement among the draws keeps a sampled p-value valid.
    p_worse = (1 + np.count_nonzero(excess <= ROUNDING_TOLERANCE)) / (1 + resamples)
    p_better = (1 + np.count_nonzero(excess >= -ROUNDING_TOLERANCE)) / (1 + resamples)
    return TailProbabilities.from_one_sided(
        p_worse, p_better, compute_mean_difference(differences), PERMUTATION_METHOD
    )


def _draw_subset_sums(values: Floats, size: int, draws: int, rng: np.random.Generator) -> Floats:
    """Return the sums of `draws` random subsets of `values`, each with `size` elements."""
    if len(values) <= MAX_ENUMERATED_TRIALS:
        all_sums: Floats = _enumerate_subsets(len(values), int(size)) @ values
        return all_sums[rng.integers(len(all_sums), size=draws)]
    # Selection sampling: take each value with probability (values still needed) / (values remaining).
    sums, remaining = np.zeros(draws), np.full(draws, float(size))
    for index, value in enumerate(values):
        taken = rng.random(draws) * (len(values) - index) < remaining
        sums += taken * value
        remaining -= taken
    return sums


@cache
def _enumerate_subsets(count: int, size: int) -> Floats:
    """Return an indicator matrix with one row for each `size`-element subset of `count` elements."""
    rows = np.arange(2**count)[:, None] >> np.arange(count) & 1
    return np.asarray(rows[rows.sum(axis=1) == size], np.float64)


def _draw_approximate_sums(
    variance: float, third_moment: float, draws: int, rng: np.random.Generator
) -> Floats:
    """Draw values with mean 0 and the given central moments: shifted gamma, or normal if unskewed."""
    if abs(third_moment) <= 1e-4 * variance**1.5:
        return rng.normal(0, variance**0.5, draws)
    scale = third_moment / (2 * variance)
    shape = variance / scale**2
    return scale * (rng.gamma(shape, size=draws) - shape)
