from math import comb

import pytest

from errorbar import stats


@pytest.mark.parametrize(
    ("trials", "passes", "k", "expected"),
    [(4, 1, 1, 0.25), (4, 1, 4, 1), (5, 1, 2, 0.4), (5, 1, 3, 0.6)]
    + [(10, 3, k, probability) for k, probability in enumerate([0.3, 0.5333, 0.7083, 0.8333, 0.9167], 1)],
)
def test_pass_at_k_matches_reference_values(trials, passes, k, expected):
    assert stats.pass_at_k(trials, passes, k) == pytest.approx(expected, abs=5e-5)


def test_array_input_returns_one_value_per_case():
    trials, passes = [4, 4, 9, 9, 9], [0, 4, 2, 3, 8]
    pairs = list(zip(trials, passes, strict=True))
    assert stats.pass_hat_k(trials, passes, 3) == pytest.approx([comb(c, 3) / comb(t, 3) for t, c in pairs])
    assert stats.pass_at_k(trials, passes, 3) == pytest.approx(
        [1 - comb(t - c, 3) / comb(t, 3) for t, c in pairs]
    )


def test_large_counts_do_not_overflow():
    assert stats.pass_hat_k(5000, 4990, 2000) == pytest.approx(comb(4990, 2000) / comb(5000, 2000))


def test_independent_pass_k_matches_reference_values():
    assert stats.independent_pass_at_k(0.6, 5) == pytest.approx(0.98976)
    assert stats.independent_pass_hat_k(0.6, 5) == pytest.approx(0.07776)


@pytest.mark.parametrize("method", [stats.pass_at_k, stats.pass_hat_k])
@pytest.mark.parametrize("k", [0, 4])
def test_k_outside_one_to_min_trial_count_is_rejected(method, k):
    with pytest.raises(ValueError, match=r"^k "):
        method([5, 3], [1, 1], k)
