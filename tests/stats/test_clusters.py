import numpy as np
import pytest

from errorbar import stats


def test_clustered_interval_matches_reference_value():
    passed = np.concatenate([np.arange(n) < x for x, n in [(40, 50), (10, 20), (12, 20), (9, 10)]])
    result = stats.clustered_interval(passed, np.repeat(["a", "b", "c", "d"], [50, 20, 20, 10]))
    assert (result.estimate, result.low, result.high) == pytest.approx((0.71, 0.332154, 0.901299), abs=1e-6)


def test_singleton_clusters_match_unclustered_intervals():
    values = np.random.default_rng(0).random(25)
    for clustered, plain in [
        (stats.clustered_interval(values, range(25)), stats.beta_interval(values)),
        (stats.clustered_difference(values - 0.6, range(25)), stats.difference_on_new_cases(values - 0.6)),
    ]:
        assert (clustered.low, clustered.high) == pytest.approx((plain.low, plain.high))
    assert clustered.p_value == pytest.approx(plain.p_value)


def test_single_cluster_gives_full_range_interval():
    result = stats.clustered_difference([-1] * 100, ["only"] * 100)
    assert (result.low, result.high, result.p_value) == (-1, 1, 1)


def test_cluster_label_count_must_equal_case_count():
    with pytest.raises(ValueError, match="3 cases and 2 cluster labels"):
        stats.clustered_interval([1, 0, 1], ["a", "b"])
