"""Measure the coverage of the intervals of `errorbar judge`. Usage: judge_coverage.py [REPLICATES]"""

import itertools
import sys

import numpy as np

from errorbar import stats
from errorbar.analysis.judges.correction import estimate_corrected_rate


def build_binary_table(passing, false_fail, false_pass):
    rows = [[1 - false_fail, false_fail], [false_pass, 1 - false_pass]]
    return np.array(rows) * [[passing], [1 - passing]]


def build_class_table(fractions, error):
    size = len(fractions)
    return (np.eye(size) * (1 - error) + error / size) * np.array(fractions)[:, None]


def measure_kappa_coverage(table, cases, replicates, rows=1):
    """Return the coverage. If `rows` > 1, each row copies the first row of its case with probability 0.8."""
    random, size = np.random.default_rng(1), len(table)
    chance_agreement = table.sum(axis=0) @ table.sum(axis=1)
    truth, covered = (table.trace() - chance_agreement) / (1 - chance_agreement), 0
    for _ in range(replicates):
        cells = random.choice(size * size, (cases, rows), p=table.ravel())
        cells = np.where(random.random((cases, rows)) < 0.8, cells[:, :1], cells).ravel()
        human, judge = (list(map(str, rater)) for rater in divmod(cells, size))
        result = stats.cohen_kappa(human, judge, np.repeat(range(cases), rows).tolist())
        covered += result.low <= truth <= result.high
    return covered / replicates


def measure_correlation_coverage(measure, noise, cases, replicates, rows=1):
    """Return the coverage of `measure` for two raters who score one latent value from 1 to 5."""
    random = np.random.default_rng(1)

    def draw_ratings(count):
        shared = np.repeat(random.normal(size=(3, count)), rows, axis=1)
        quality, *errors = 0.8 * shared + 0.6 * random.normal(size=shared.shape)
        return [np.clip(np.round(3.5 + quality + noise * error), 1, 5) for error in errors]

    truth = measure(*draw_ratings(100_000)).estimate
    result = (
        measure(*draw_ratings(cases), np.repeat(range(cases), rows).tolist()) for _ in range(replicates)
    )
    return sum(item.low <= truth <= item.high for item in result) / replicates


def measure_correction_coverage(rate, cases, repeats, labels, replicates, unjudged=0.0):
    """Return the coverage for a judge with 20% false passes and 10% false fails, correlated by case."""
    random, covered = np.random.default_rng(1), 0
    for _ in range(replicates):
        truth = random.random((cases, repeats)) < random.beta(rate, 1 - rate, (cases, 1))
        judge = truth ^ (random.random((cases, 1)) < np.where(truth, 0.1, 0.2))
        is_judged = np.repeat(random.random((cases, 1)) >= unjudged, repeats, axis=1)
        verdicts = [list(zip(*case, strict=True)) for case in zip(is_judged, judge & is_judged, strict=True)]
        chosen = random.permutation(np.argwhere(is_judged))[:labels]
        result = estimate_corrected_rate(
            verdicts, [(case, judge[case, j], truth[case, j]) for case, j in chosen]
        )
        covered += result.low <= rate * (1 - unjudged) <= result.high
    return covered / replicates


def print_summary(name, result):
    worst = min(result, key=result.get)
    mean = np.mean(list(result.values()))
    print(
        f"{name}: {len(result)} settings, mean {mean:.1%}, worst {result[worst]:.1%} at {worst}", flush=True
    )


def main(replicates):
    errors = [(0.02, 0.02), (0.1, 0.1), (0.02, 0.4), (0.3, 0.3), (0.5, 0.5)]
    grid = itertools.product((30, 100), (0.5, 0.8, 0.95), errors)
    print_summary(
        "kappa", {s: measure_kappa_coverage(build_binary_table(s[1], *s[2]), s[0], replicates) for s in grid}
    )
    grid = itertools.product([(0.1, 0.42, 0.48), (0.02, 0.03, 0.1, 0.25, 0.6)], (0.05, 0.3, 0.8))
    print_summary(
        "kappa, more classes",
        {s: measure_kappa_coverage(build_class_table(*s), 30, replicates) for s in grid},
    )
    grid = itertools.product((10, 30), (0.5, 0.9))
    result = {
        s: measure_kappa_coverage(build_binary_table(s[1], 0.1, 0.2), s[0], replicates, rows=4) for s in grid
    }
    print_summary("kappa, 4 rows a case", result)
    for measure in (stats.pearson, stats.spearman):
        grid = itertools.product((0.2, 0.7, 2), (30, 100), (1, 4))
        result = {s: measure_correlation_coverage(measure, s[0], s[1], replicates, s[2]) for s in grid}
        print_summary(measure.__name__, result)
    grid = itertools.product((0.5, 0.9), [(200, 1, 50), (40, 5, 30), (20, 5, 100)], (0, 0.3))
    print_summary(
        "corrected rate", {s: measure_correction_coverage(s[0], *s[1], replicates, s[2]) for s in grid}
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
