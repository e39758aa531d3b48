from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest

from errorbar.stats.gate.paired_sign_flips import SequentialSignFlipTest


@pytest.mark.parametrize(("drops", "gains"), [(5, 0), (12, 3), (30, 25), (560, 480)])
def test_one_look_of_equal_weights_is_the_exact_sign_test(drops, gains):
    test = SequentialSignFlipTest()
    test.add_look(np.array([1.0] * drops + [-1.0] * gains + [0.0] * 7), 0.05)
    expected = binomtest(drops, drops + gains, alternative="greater").pvalue
    assert 0.05 * test.compute_level_ratio() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "looks",
    [
        [[1, 1, 1, 1, 1], [0.5, 0.5, 1], [2, 0.3, 0.3]],
        # The grid is coarsened between these looks.
        [[0.001, 0.002, 0.001, 0.003, 0.002], [], [1, 0.7, 0.9, 0.2, 0.4, 0.6]],
    ],
)
def test_the_looks_together_reject_at_most_their_level_of_all_sign_patterns(looks):
    rejections = []
    for signs in product((1, -1), repeat=sum(map(len, looks))):
        test, remaining_signs, is_rejected = SequentialSignFlipTest(), iter(signs), False
        for magnitudes, level in zip(looks, (0.04, 0.07, 0.1), strict=True):
            test.add_look(np.array([size * next(remaining_signs) for size in magnitudes], float), level)
            is_rejected |= test.compute_level_ratio() <= 1
        rejections.append(is_rejected)
    assert 0.07 < np.mean(rejections) <= 0.1
