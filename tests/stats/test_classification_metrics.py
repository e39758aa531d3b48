import pytest

from errorbar import stats


def test_macro_f1_matches_reference_value():
    result = stats.macro_f1([[20, 3], [5, 12]])
    assert result.estimate == pytest.approx((40 / 48 + 24 / 32) / 2)
    assert (result.low, result.high) == pytest.approx((0.628272, 0.902975), abs=1e-6)


def test_macro_f1_excludes_unused_label():
    assert stats.macro_f1([[20, 0, 3], [0, 0, 0], [5, 0, 12]]) == stats.macro_f1([[20, 3], [5, 12]])


@pytest.mark.parametrize("confusion", [[[6, 0], [0, 6]], [[12, 0], [0, 0]]])
def test_macro_f1_interval_has_nonzero_width_for_perfect_predictions(confusion):
    result = stats.macro_f1(confusion)
    assert result.low < 0.9 < result.estimate == result.high == 1


def test_macro_f1_rejects_non_square_matrix():
    with pytest.raises(ValueError, match="square"):
        stats.macro_f1([[1, 2, 3], [4, 5, 6]])


def test_judge_corrected_rate_matches_reference_value():
    result = stats.judge_corrected_rate(
        720, 1000, true_passes=30, false_passes=5, true_fails=13, false_fails=2
    )
    assert result.estimate == pytest.approx(0.72 * 30 / 35 + 0.28 * 2 / 15)
    assert (result.low, result.high) == pytest.approx((0.546749, 0.754583), abs=1e-6)


def test_judge_corrected_rate_has_no_estimate_if_a_verdict_has_no_labels():
    result = stats.judge_corrected_rate(
        500, 1000, true_passes=30, false_passes=0, true_fails=0, false_fails=0
    )
    assert result.estimate is None
    assert result.low < 0.5 < 0.99 < result.high
