"""Give a gated variant the rates that its gate estimated, so that every format shows one head rate.

The gate averages each case's trials up to a count that does not depend on that case's outcomes. Retests of
failing cases, which would lower the rate, are not among them. Stopping early on good results leaves a small
upward bias.
"""

from collections.abc import Callable
from math import fsum

from msgspec.structs import replace

from errorbar.records.comparison import Comparison
from errorbar.records.estimates import Bounds, Estimate
from errorbar.records.report import CaseReport, VariantReport
from errorbar.stats.rates import compute_wilson_bounds
from errorbar.stats.validation import ROUNDING_TOLERANCE, compute_critical_z


def apply_gate_estimates(variant: VariantReport, comparison: Comparison) -> VariantReport:
    """Return `variant` with the gate's estimate on the compared cases, and its own on any others.

    A variant with ungraded trials keeps the rate of its graded ones: the gate counts an error as a pass.
    """
    if comparison.sampling == "fixed" or variant.errored or variant.missing:
        return variant
    excluded_ids = {*comparison.edited, *comparison.added, *(case.id for case in comparison.accepted)}
    excluded = [case for case in variant.per_case if case.id in excluded_ids]

    def combine_means(
        estimate: Estimate, compared_mean: float | None, get_mean: Callable[[CaseReport], float | None]
    ) -> Estimate:
        if compared_mean is None:
            return estimate
        offset = fsum((get_mean(case) or 0) - compared_mean for case in excluded) / variant.cases
        return recenter_estimate(estimate, compared_mean + offset, variant.cases)

    rate = combine_means(variant.pass_rate, comparison.head_rate, lambda case: case.pass_rate.estimate)
    if comparison.score:
        score = combine_means(variant.score, comparison.score.head, lambda case: case.score_mean)
    else:
        score = recenter_estimate(variant.score, rate.estimate, variant.cases)
    bounds = variant.pass_rate_bounds if rate.estimate is None else Bounds(rate.estimate, rate.estimate)
    return replace(variant, pass_rate=rate, pass_rate_bounds=bounds, score=score)


def recenter_estimate(estimate: Estimate, mean: float | None, case_count: int) -> Estimate:
    """Return `estimate` if its value is `mean`, and otherwise the Wilson interval of `mean`.

    That interval assumes one trial per case, so it is conservative for cases with more.
    """
    if mean is None or estimate.estimate is None or abs(mean - estimate.estimate) < ROUNDING_TOLERANCE:
        return estimate
    mean = min(max(mean, 0.0), 1.0)
    return Estimate(
        mean, *compute_wilson_bounds(mean * case_count, case_count, compute_critical_z(0.95)), "Wilson"
    )
