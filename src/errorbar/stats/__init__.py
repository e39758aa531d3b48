"""Confidence intervals and hypothesis tests, as pure functions. `docs/methods.md` gives their formulas.

Modules here call `scipy.special.f` through `scipy`, which defers a slow import that a plain run never needs.
"""

lazy from errorbar.stats.classification_metrics import cohen_kappa, judge_corrected_rate, macro_f1
lazy from errorbar.stats.clusters import (
    clustered_difference,
    clustered_interval,
    clustered_standard_error,
    clustered_unpaired_difference,
)
lazy from errorbar.stats.correlation import partial_spearman, pearson, spearman
lazy from errorbar.stats.differences import (
    difference_on_new_cases,
    difference_on_these_cases,
    newcombe,
    score_difference_on_these_cases,
    unpaired_difference,
    welch,
)
lazy from errorbar.stats.exact import fisher_worse, holm, mcnemar, stratified_test
lazy from errorbar.stats.permutation import permutation_test
lazy from errorbar.stats.power import repeats_needed, resolution, variance_components, within_case_variance
lazy from errorbar.stats.rates import (
    beta_interval,
    cases_needed,
    clopper_pearson,
    independent_pass_at_k,
    independent_pass_hat_k,
    normal_half_width,
    pass_at_k,
    pass_hat_k,
    pass_rate,
    wilson,
)
lazy from errorbar.stats.resampling import bootstrap_interval, paired_bootstrap, sign_flip_test
lazy from errorbar.stats.results import Difference, Interval, McNemar, TailProbabilities, VarianceComponents

__all__ = [
    "Difference",
    "Interval",
    "McNemar",
    "TailProbabilities",
    "VarianceComponents",
    "beta_interval",
    "bootstrap_interval",
    "cases_needed",
    "clopper_pearson",
    "clustered_difference",
    "clustered_interval",
    "clustered_standard_error",
    "clustered_unpaired_difference",
    "cohen_kappa",
    "difference_on_new_cases",
    "difference_on_these_cases",
    "fisher_worse",
    "holm",
    "independent_pass_at_k",
    "independent_pass_hat_k",
    "judge_corrected_rate",
    "macro_f1",
    "mcnemar",
    "newcombe",
    "normal_half_width",
    "paired_bootstrap",
    "partial_spearman",
    "pass_at_k",
    "pass_hat_k",
    "pass_rate",
    "pearson",
    "permutation_test",
    "repeats_needed",
    "resolution",
    "score_difference_on_these_cases",
    "sign_flip_test",
    "spearman",
    "stratified_test",
    "unpaired_difference",
    "variance_components",
    "welch",
    "wilson",
    "within_case_variance",
]
