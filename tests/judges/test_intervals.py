import numpy as np
import pytest
from statsmodels.stats.inter_rater import cohens_kappa

from benchmarks.judge_coverage import (
    build_binary_table,
    measure_correction_coverage,
    measure_correlation_coverage,
    measure_kappa_coverage,
)
from errorbar import stats


def expand_confusion_table(table):
    cells = np.repeat(range(table.size), table.ravel())
    return [list(map(str, side)) for side in divmod(cells, len(table))]


def test_kappa_and_large_sample_interval_match_statsmodels():
    table = np.array([[900, 100, 50], [120, 700, 80], [30, 60, 400]])
    actual, expected = stats.cohen_kappa(*expand_confusion_table(table)), cohens_kappa(table)
    assert actual.estimate == pytest.approx(expected.kappa)
    assert (actual.low, actual.high) == pytest.approx((expected.kappa_low, expected.kappa_upp), abs=0.003)


def test_perfect_agreement_gives_nonzero_interval_width():
    kappa = stats.cohen_kappa(*expand_confusion_table(np.diag([28, 2])))
    assert (kappa.estimate, kappa.high) == (1, 1)
    assert kappa.low < 0.5
    assert stats.pearson(range(10), range(10)).low < 0.9


def test_constant_labels_produce_no_estimate():
    assert stats.cohen_kappa(["a"] * 9, ["a"] * 9).estimate is None
    assert stats.spearman([1, 2, 3, 4], [2, 2, 2, 2]).estimate is None


def test_interval_coverage_on_small_skewed_samples():
    assert measure_kappa_coverage(build_binary_table(0.9, 0.05, 0.3), 30, 150) >= 0.93
    assert measure_correlation_coverage(stats.spearman, 0.7, 30, 200) >= 0.92
    assert measure_correction_coverage(0.8, 20, 5, 50, 150) >= 0.93
