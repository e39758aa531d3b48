import numpy as np
import pytest

import errorbar


def summarize_counts(project, pass_counts, trial_count):
    rows = [
        f"c{case},{trial},{int(trial < count)}"
        for case, count in enumerate(pass_counts)
        for trial in range(trial_count)
    ]
    project.write("results.csv", "\n".join(["case,trial,passed", *rows]))
    return errorbar.report("results.csv").variants[0]


def test_bounds_of_five_passes_in_five_trials_never_fall_with_k(project):
    lows = [row.low for row in summarize_counts(project, [5], 5).pass_at_k.values()]
    assert lows == pytest.approx([0.566] * 5, abs=1e-3)


def test_bounds_are_monotone_and_contain_the_estimate(project):
    generator = np.random.default_rng(0)
    for case_count in (1, 1, 2, 3, 10, 40):
        variant = summarize_counts(project, generator.binomial(5, generator.beta(1, 1, case_count)), 5)
        for table, is_descending in ((variant.pass_at_k, False), (variant.pass_hat_k, True)):
            assert len(table) == 5
            assert all(row.low <= row.estimate <= row.high for row in table.values())
            for bounds in ([row.low for row in table.values()], [row.high for row in table.values()]):
                assert bounds == sorted(bounds, reverse=is_descending)
