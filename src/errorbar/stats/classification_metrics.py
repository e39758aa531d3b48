"""Metrics on two sets of labels, with intervals: macro F1, Cohen's kappa and the judge-corrected rate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from errorbar.stats.rates import PSEUDO_CASE_BIAS, compute_beta_quantile, wilson
from errorbar.stats.results import Interval
from errorbar.stats.validation import (
    Floats,
    compute_alpha,
    to_count_array,
    validate_pass_count,
    validate_positive,
)


def macro_f1(confusion: ArrayLike, confidence: float = 0.95) -> Interval:
    """Return the mean F1 over labels, from a square `confusion` matrix.

    Each case must have a total weight of 1. Labels that are neither expected nor predicted for any case are
    excluded.
    """
    table = np.asarray(confusion, np.float64)
    if not (np.isfinite(table) & (table >= 0)).all():
        raise ValueError("confusion counts must be 0 or more")
    if table.size and (table.ndim != 2 or table.shape[0] != table.shape[1]):
        raise ValueError(f"confusion must be a square matrix, but its shape is {table.shape}")
    used_labels = np.flatnonzero(table.sum(axis=0) + table.sum(axis=-1))
    label_count = len(used_labels)
    if label_count < 2:
        return wilson(int(table.sum()), int(table.sum()), confidence)
    table, diagonal = table[np.ix_(used_labels, used_labels)], np.eye(label_count)

    def compute_moments(pseudo: float) -> tuple[float, float]:
        padded = table + np.where(diagonal, pseudo, (1 - pseudo) / (label_count - 1)) / label_count**0.5
        margins, total = padded.sum(axis=0) + padded.sum(axis=1), padded.sum()
        f1 = 2 * padded.diagonal() / margins
        gradient = (2 * diagonal / margins - np.add.outer(f1 / margins, f1 / margins)) / label_count
        return float(f1.mean()), float((padded * gradient**2).sum() * total / (total + 1))

    estimate = float((2 * table.diagonal() / (table.sum(axis=0) + table.sum(axis=1))).mean())
    return _build_beta_interval(estimate, compute_moments, confidence, "Beta for macro-F1")


def judge_corrected_rate(
    judge_passes: int,
    outputs: int,
    *,
    true_passes: int,
    false_passes: int,
    true_fails: int,
    false_fails: int,
    confidence: float = 0.95,
) -> Interval:
    """Estimate the true pass rate of `outputs`, given that a judge passed `judge_passes` of them.

    The four keyword counts are the confusion matrix of a labeled random sample: a false fail is an output
    that the judge failed and the label passes. The estimate is `None` if a verdict that the judge gave has no
    labeled example.
    """
    validate_pass_count(judge_passes, outputs)
    validate_positive(outputs, "outputs")
    sample = to_count_array([[true_passes, false_passes], [false_fails, true_fails]], "labelled counts")
    human_passes, label_counts = sample[:, 0], sample.sum(axis=1)
    fractions = np.array([judge_passes, outputs - judge_passes]) / outputs
    fraction_variance = fractions.prod() / outputs

    def compute_moments(pseudo: float) -> tuple[float, float]:
        rates = (human_passes + pseudo / 2) / (label_counts + 0.5)
        within = (fractions**2 + fraction_variance) @ (rates * (1 - rates) / (label_counts + 1.5))
        return float(fractions @ rates), float(within + (rates[0] - rates[1]) ** 2 * fraction_variance)

    has_labels = label_counts[fractions > 0].all()
    estimate = (
        min(1.0, float(fractions @ (human_passes / np.maximum(label_counts, 1)))) if has_labels else None
    )
    return _build_beta_interval(estimate, compute_moments, confidence, "Beta, corrected for the judge")


def _build_beta_interval(
    estimate: float | None,
    compute_moments: Callable[[float], tuple[float, float]],
    confidence: float,
    method: str,
) -> Interval:
    tail = compute_alpha(confidence) / 2
    low, high = (
        compute_beta_quantile(*compute_moments(1 - PSEUDO_CASE_BIAS), tail),
        compute_beta_quantile(*compute_moments(PSEUDO_CASE_BIAS), 1 - tail),
    )
    if estimate is None:
        return Interval(None, low, high, method)
    return Interval(estimate, min(low, estimate), max(high, estimate), method)


KAPPA_METHOD = "Bayesian bootstrap"

_DRAWS = 4000
_PATTERN_BATCH_SIZE = 500
# For two labels: the pseudo-count of each cell that moves a bound outward, and of each other cell.
_ADVERSE_PSEUDO_COUNT, _FAVORABLE_PSEUDO_COUNT = 0.7, 0.1


def cohen_kappa(
    first: Sequence[str],
    second: Sequence[str],
    clusters: Sequence[Hashable] | None = None,
    confidence: float = 0.95,
) -> Interval:
    """Return Cohen's kappa, in [−1, 1]. Rows of the same cluster are resampled together.

    The estimate is `None` if both raters give the same single label to every row.
    """
    tail, labels = compute_alpha(confidence) / 2, sorted({*first, *second})
    if len(labels) < 2:
        return Interval(None, -1.0, 1.0, KAPPA_METHOD)
    patterns, frequencies = _count_cluster_patterns(
        first, second, range(len(first)) if clusters is None else clusters, labels
    )
    estimate = float(_compute_kappa(frequencies @ patterns))
    if frequencies.sum() < 2:
        return Interval(estimate, -1.0, 1.0, KAPPA_METHOD)

    random = np.random.default_rng(0)
    sums = np.zeros((_DRAWS, patterns.shape[1]))
    for start in range(0, len(patterns), _PATTERN_BATCH_SIZE):
        batch = slice(start, start + _PATTERN_BATCH_SIZE)
        sums += random.standard_gamma(frequencies[batch], (_DRAWS, len(frequencies[batch]))) @ patterns[batch]

    # Pseudo-clusters represent unobserved outcomes, so perfect agreement has a nonzero interval width.
    size, identity = len(labels), np.eye(len(labels))
    agreeing = np.hstack([np.ones((size, 1)), identity, identity])
    differing = np.hstack([np.zeros((size, 1)), identity, (1 - identity) / (size - 1)])
    pseudo = np.vstack([agreeing, differing]) * len(first) / frequencies.sum()

    def compute_bound(agree: float, differ: float, level: float) -> float:
        weights = random.standard_gamma(np.repeat([agree, differ], size) * 2 / size, (_DRAWS, 2 * size))
        return float(np.quantile(_compute_kappa(sums + weights @ pseudo), level))

    low, high = (
        compute_bound(_FAVORABLE_PSEUDO_COUNT, _ADVERSE_PSEUDO_COUNT, tail),
        compute_bound(_ADVERSE_PSEUDO_COUNT, _FAVORABLE_PSEUDO_COUNT, 1 - tail),
    )
    return Interval(estimate, min(low, estimate), min(max(high, estimate), 1.0), KAPPA_METHOD)


def _count_cluster_patterns(
    first: Sequence[str], second: Sequence[str], clusters: Sequence[Hashable], labels: list[str]
) -> tuple[Floats, Floats]:
    """Return the distinct cluster patterns and their frequencies.

    A pattern is the agreement count, followed by each rater's label counts.
    """
    label_indices = {label: index for index, label in enumerate(labels)}
    members = defaultdict(list)
    for first_label, second_label, cluster in zip(first, second, clusters, strict=True):
        members[cluster].append((label_indices[first_label], label_indices[second_label]))
    # Sort, so that the interval does not depend on the row order.
    pattern_counts = sorted(Counter(tuple(sorted(rows)) for rows in members.values()).items())
    patterns = np.zeros((len(pattern_counts), 1 + 2 * len(labels)))
    for pattern, (rows, _) in zip(patterns, pattern_counts, strict=True):
        for row, column in rows:
            pattern[0] += row == column
            pattern[1 + row] += 1
            pattern[1 + len(labels) + column] += 1
    return patterns, np.array([frequency for _, frequency in pattern_counts], np.float64)


def _compute_kappa(sums: Floats) -> Floats:
    rows, columns = np.split(sums[..., 1:], 2, axis=-1)
    total = rows.sum(axis=-1)
    chance = (rows * columns).sum(axis=-1) / total
    return np.asarray((sums[..., 0] - chance) / (total - chance))
