"""Per-case p-values are corrected for the total case count, including cases without retests."""

import numpy as np
import pytest
from scipy.stats import fisher_exact

from errorbar.stats.gate import BaselineTotals, SequentialGate
from errorbar.stats.gate.settings import CASE_ALPHA_FRACTION


@pytest.mark.parametrize("case_count", [5, 50])
def test_case_p_value_is_corrected_for_every_case(case_count):
    outcomes = np.ones((case_count, 64))
    outcomes[0] = 0
    (broken,) = SequentialGate(BaselineTotals(10, np.full(case_count, 10))).step(outcomes).broken
    uncorrected = fisher_exact([[10, 0], [0, broken.trials]], alternative="greater").pvalue
    look_count = 2
    assert broken.p_value == pytest.approx(uncorrected * case_count * look_count / CASE_ALPHA_FRACTION)
