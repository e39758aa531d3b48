"""Each case's pass rate given its trials, under a prior that is fitted to the whole suite."""

from functools import lru_cache

import numpy as np
import scipy

from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.validation import Counts, Floats

# Dense near 0 and 1, where the rates of most real cases are.
RATE_GRID = np.sin(np.linspace(0, np.pi / 2, 41)) ** 2
_EM_ITERATIONS = 100


def fit_rate_posteriors(totals: TrialTotals) -> tuple[Floats, Counts]:
    """Return the distinct posteriors over `RATE_GRID`, and each case's row in them.

    The prior is the suite's own distribution of rates, fitted by expectation maximization. The outcomes must
    be 0 or 1, and a case may have none.
    """
    radix = int(totals.trials.max()) + 1
    keys, rows, frequencies = np.unique(
        totals.trials * radix + np.rint(totals.sums).astype(np.int64), return_inverse=True, return_counts=True
    )
    return _fit_posteriors(radix, tuple(keys.tolist()), tuple(frequencies.tolist())), rows


@lru_cache(maxsize=32)
def _fit_posteriors(radix: int, keys: tuple[int, ...], frequencies: tuple[int, ...]) -> Floats:
    trials, passes = np.divmod(np.array(keys)[:, None], radix)
    log_likelihood = scipy.special.xlogy(passes, RATE_GRID) + scipy.special.xlog1py(
        trials - passes, -RATE_GRID
    )
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
    prior, weighted = np.ones(len(RATE_GRID)), likelihood.T * (np.array(frequencies) / sum(frequencies))
    for _ in range(_EM_ITERATIONS):
        prior *= weighted.dot(np.reciprocal(likelihood.dot(prior)))
    posteriors: Floats = likelihood * prior / likelihood.dot(prior)[:, None]
    return posteriors


def estimate_case_moments(totals: TrialTotals) -> tuple[Floats, Floats]:
    """Return the expected outcome of each case's next trial, and the expected variance of its trials.

    New trials go to cases that failed by chance too, and such cases regress to the mean. A comparison with
    their raw means would show a rise where nothing changed, and would hide a drop.
    """
    posteriors, rows = fit_rate_posteriors(totals)
    means, variances = (posteriors @ RATE_GRID)[rows], (posteriors @ (RATE_GRID * (1 - RATE_GRID)))[rows]
    # The fit converges slowly at 0 and 1, so the total is restored to that of the raw means.
    weights = (variances + 1e-12) * (totals.trials > 0)
    residual = float((totals.means - means) @ (totals.trials > 0))
    return means + residual * weights / max(float(weights.sum()), 1e-300), variances
