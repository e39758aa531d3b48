import numpy as np
import pytest

from errorbar import stats


def test_within_case_variance_is_the_mean_sample_variance_of_repeated_cases():
    expected = np.mean([np.var([1, 0, 0, 0], ddof=1), np.var([1, 0], ddof=1), 0])
    assert stats.within_case_variance([1, 1, 3, 1], [4, 2, 3, 1]) == pytest.approx(expected)


def test_variance_is_none_without_repeats_and_zero_for_identical_repeats():
    assert stats.within_case_variance([1, 0], 1) is None
    assert stats.within_case_variance([3, 0], 3) == 0


@pytest.mark.parametrize(
    ("variance", "n", "floor", "expected"),
    [
        (0.25, 30, True, 0.25303),
        (2 / 9, 120, True, 0.11928),
        (2 / 9, 3, False, 0.75439),
        (2 / 9, 3, True, 1),
        (0, 30, True, 0.1),
        (0.25, 1, False, 1),
    ],
)
def test_resolution_matches_reference_values(variance, n, floor, expected):
    assert stats.resolution(variance, n, floor=floor) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("variance", "repeats_at_50", "repeats_at_80"), [(0.25, 769, 1570), (2 / 9, 683, 1396), (0, 60, 60)]
)
def test_repeats_needed_matches_reference_values(variance, repeats_at_50, repeats_at_80):
    assert stats.repeats_needed(variance, 0.05) == repeats_at_50
    assert stats.repeats_needed(variance, 0.05, power=0.8) == repeats_at_80
    assert (
        stats.resolution(variance, repeats_at_80, power=0.8)
        <= 0.05
        < stats.resolution(variance, repeats_at_80 - 1, power=0.8)
    )


def test_variance_components_match_simulated_variances():
    rng = np.random.default_rng(0)
    scores = rng.normal(0.5, 0.1, (5000, 1)) + rng.normal(0, 0.2, (5000, 4))
    components = stats.variance_components(scores.sum(axis=1), 4, (scores**2).sum(axis=1))
    assert (components.from_cases, components.from_reruns) == pytest.approx(
        (0.01 / 5000, 0.01 / 5000), rel=0.08
    )
    assert components.rerun_share == pytest.approx(0.5, abs=0.03)


def test_deterministic_suite_has_zero_rerun_variance():
    components = stats.variance_components([3, 0, 3, 0], 3)
    assert (components.from_reruns, components.rerun_share, components.from_cases) == (
        0,
        0,
        pytest.approx(1 / 12),
    )


def test_variance_components_are_none_without_repeats_or_second_case():
    assert stats.variance_components([1, 0, 1], 1).from_reruns is None
    assert stats.variance_components([2], 4).from_cases is None
    assert stats.variance_components([], []).total is None
