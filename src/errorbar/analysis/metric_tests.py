"""Test each metric for a change, and request more trials while a drop is suspected.

A look tests the first trials of every case of a metric. Which trials those are depends on no outcome, so the
levels of the looks add up to a bound on false positives, whatever caused the trials to run.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import scipy
from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.metric_estimates import MetricEstimate
from errorbar.analysis.metric_selection import PREDICTIONS, Metric, SideSamples
from errorbar.analysis.score_subsets import SUBSET_ALPHA_FRACTION, select_score_subsets
from errorbar.records.metric_comparison import ClassComparison, MetricComparison, MetricResults, MissingReason
from errorbar.records.metrics import COST
from errorbar.stats.validation import Counts

SEQUENTIAL_LOOKS = (1, 2, 4, 8, 16)
"""The trials per case at each look."""
# A drop with a p-value under this, divided by the look's number, is suspect. It affects only cost and power.
_SUSPECT_P_VALUE = 0.05
# With one look, a large drop is inconclusive up to this multiple of α, since no further trials can settle it.
_SINGLE_LOOK_ALPHA_FACTOR = 2
# With one look, a large drop that passes is still named if its z-score exceeds this, a p-value of 0.1.
_SINGLE_LOOK_SUSPECT_Z = 1.28
# The level, as a fraction of α, at which a change that cannot block is reported.
_REPORTING_ALPHA_FRACTION = 0.1
# A history whose cost or tokens differ from the head's by more than this factor is not inherited.
_MAX_HISTORY_RATIO = 1.2


class MetricDesign(Struct, frozen=True, kw_only=True, eq=False):
    """The samples and the levels that the tests of one variant's metrics share."""

    base: SideSamples
    head: SideSamples
    alpha: float
    """The level of the variant's whole comparison."""
    alpha_fraction: float
    """The metrics' share of `alpha`."""
    looks: Sequence[int | None] = (None,)
    """The trials per case at each look. `None` is every trial of a fixed sample."""
    is_same_run: bool = False
    """Whether the base runs beside the head."""
    history: SideSamples | None = None
    """The base's earlier trials. They can end a test as a pass, and never as a regression."""
    screened_head: SideSamples | None = None
    """`head` with the trials that replay the history, if there are any."""
    block_broken: bool = True
    """Whether a drop in one case's named score can block."""

    def estimate_first_look(self, metric: Metric) -> MetricEstimate:
        """Compare the head's first trials with all that is known of the base."""
        return MetricEstimate(
            metric, self.history or self.base, self.screened_head or self.head, self.looks[0]
        )


class MetricStep(Struct, frozen=True, eq=False):
    """A metric's result if no more trials run, and the trials per case that it needs, or 0."""

    comparison: MetricComparison
    classes: list[ClassComparison]
    required_trials: int = 0


def run_metric_tests(metrics: Sequence[Metric], design: MetricDesign) -> tuple[MetricResults, Counts]:
    """Return the results so far, and the trial total that the metrics need of each case."""
    required_trials = np.zeros_like(design.head.trial_counts)
    # Metrics on the same cases divide the suspect level, so that more of them do not cost more calls.
    overlaps: dict[str, float] = defaultdict(float)
    for metric in metrics:
        overlaps[metric.group] += len(metric.rows) / max(1, len(required_trials))

    def run_test(metric: Metric) -> MetricStep:
        step = _MetricTest(metric, design, max(1.0, overlaps[metric.group])).evaluate_looks()
        required_trials[metric.rows] = np.maximum(required_trials[metric.rows], step.required_trials)
        return step

    steps = list(map(run_test, metrics))
    comparisons = [step.comparison for step in steps]
    subsets = (run_test(subset).comparison for subset in _generate_subsets(metrics, steps, design))
    comparisons += [comparison for comparison in subsets if comparison.verdict != "pass"]
    if any(comparison.verdict == "regression" for comparison in comparisons):
        required_trials[:] = 0
    classes = [row for step in steps for row in step.classes]
    return MetricResults(metrics=comparisons, classes=classes), required_trials


def _generate_subsets(
    metrics: Sequence[Metric], steps: Sequence[MetricStep], design: MetricDesign
) -> Iterator[Metric]:
    """Yield the suspect tags and cases of each named score whose mean is not a regression."""
    rows_by_tag = {metric.name: metric.rows for metric in metrics if metric.kind == "tag"}
    case_ids = [case.id for case in design.head.cases]
    for metric, step in zip(metrics, steps, strict=True):
        if metric.kind == "score" and metric.can_block and step.comparison.verdict != "regression":
            yield from select_score_subsets(
                design.estimate_first_look(metric), rows_by_tag, case_ids, block_broken=design.block_broken
            )


class _MetricTest:
    def __init__(self, metric: Metric, design: MetricDesign, overlap: float) -> None:
        self._metric, self._design = metric, design
        self._suspect_p_value = _SUSPECT_P_VALUE / overlap
        self._worse_is_increase = metric.better == "lower"
        self._level = design.alpha * design.alpha_fraction * metric.alpha_fraction / len(design.looks)
        if metric.kind == "score" and not metric.subset:
            self._level *= 1 - 2 * SUBSET_ALPHA_FRACTION

    def evaluate_looks(self) -> MetricStep:
        metric, design = self._metric, self._design
        latest = None
        for number, trial_limit in enumerate(design.looks, 1):
            if not self._is_complete(trial_limit, is_first=number == 1):
                return self._build_unfinished_step(latest, number, trial_limit or 0)
            if self._omits_replayed_case(trial_limit):
                continue
            estimate = MetricEstimate(
                metric, design.base, design.head, trial_limit, is_same_run=design.is_same_run
            )
            if not len(estimate.rows):
                return MetricStep(self._build_missing_comparison(estimate), [])
            latest = estimate
            may_be_warm_up = metric.kind == "latency" and number == 1 < len(design.looks)
            if may_be_warm_up or not metric.can_block:
                continue
            if (p_value := self._compute_p_value(estimate, self._level)) <= self._level:
                comparison = replace(
                    self._build_comparison(estimate),
                    verdict="regression",
                    change="increase" if self._worse_is_increase else "decrease",
                    p_value=p_value * design.alpha / self._level,
                    rests_on_constant_repeats=not estimate.has_varying_repeats()
                    and not self._is_probable(estimate, design.alpha, by_case=True),
                )
                return MetricStep(comparison, estimate.classes)
        if latest is None:
            return replace(self._screen_with_history(0), required_trials=0)
        return self._build_final_step(latest)

    def _is_complete(self, trial_limit: int | None, *, is_first: bool) -> bool:
        design, rows = self._design, self._metric.rows
        if trial_limit is None:
            return True
        counts = design.head.trial_counts[rows]
        if is_first:
            # A run that stops early omits cases regardless of their outcomes.
            rows, counts = rows[counts > 0], counts[counts > 0]
        if design.is_same_run:
            counts = np.minimum(counts, design.base.trial_counts[rows])
        return bool((counts >= (1 if is_first else trial_limit)).all())

    def _omits_replayed_case(self, trial_limit: int | None) -> bool:
        """Return whether a case's only values in the look come from trials that replay the history."""
        design = self._design
        if design.screened_head is None or trial_limit is None:
            return False
        fresh, screened = (
            side.get_samples(self._metric.key).select_cases(self._metric.rows)
            for side in (design.head, design.screened_head)
        )
        return bool(
            np.setdiff1d(
                screened.rows[screened.trials < trial_limit], fresh.rows[fresh.trials < trial_limit]
            ).size
        )

    def _build_unfinished_step(self, latest: MetricEstimate | None, number: int, trials: int) -> MetricStep:
        if latest is None:
            return self._screen_with_history(trials)
        if not (self._metric.can_block and self._is_suspect(latest, number - 1, self._metric.limit)):
            return MetricStep(self._build_comparison(latest), latest.classes)
        return replace(self._build_final_step(latest, is_truncated=True), required_trials=trials)

    def _screen_with_history(self, trials: int) -> MetricStep:
        """Compare the head's first trials with the history, and request `trials` of the base if needed."""
        metric = self._metric
        estimate = self._design.estimate_first_look(metric)
        if not len(estimate.rows):
            is_needed = estimate.has_head and metric.can_block
            return MetricStep(self._build_missing_comparison(estimate), [], trials if is_needed else 0)
        comparison = replace(self._build_comparison(estimate), from_history=True)
        ratio = metric.limit and metric.limit / _MAX_HISTORY_RATIO
        is_suspect = metric.can_block and (metric.kind == "latency" or self._is_suspect(estimate, 1, ratio))
        if is_suspect and self._is_unresolved(estimate, is_truncated=True):
            comparison = replace(comparison, verdict="inconclusive")
        # An inherited history can differ because of an earlier change, so only the base can confirm one.
        has_changed = comparison.invalidates_history or (
            metric.is_resource and estimate.is_large_change(increase=estimate.head > estimate.base)
        )
        comparison = replace(
            comparison,
            change=comparison.change if has_changed else None,
            invalidates_history=has_changed and metric.kind != "latency",
        )
        return MetricStep(comparison, estimate.classes, trials if is_suspect or has_changed else 0)

    def _build_final_step(self, estimate: MetricEstimate, *, is_truncated: bool = False) -> MetricStep:
        comparison = self._build_comparison(estimate)
        if self._metric.can_block and self._is_unresolved(estimate, is_truncated=is_truncated):
            p_value = min(1.0, self._compute_p_value(estimate) * self._design.alpha / self._level)
            comparison = replace(comparison, verdict="inconclusive", p_value=p_value)
        elif self._metric.can_block and len(self._design.looks) == 1:
            comparison = replace(comparison, is_suspect=self._needs_more_trials(estimate))
        return MetricStep(comparison, estimate.classes)

    def _is_probable(self, estimate: MetricEstimate, level: float, *, by_case: bool = False) -> bool:
        """Return whether the drop is significant at `level` when corrected only for its group."""
        level /= self._metric.group_size
        return self._compute_p_value(estimate, level, by_case=by_case) <= level

    def _compute_p_value(self, estimate: MetricEstimate, level: float = 1, *, by_case: bool = False) -> float:
        """Return the p-value of the drop. If it is above `level`, the result may be 1."""
        test = estimate.build_test(
            increase=self._worse_is_increase, level=self._level, ratio=self._metric.limit, by_case=by_case
        )
        return test.p_value if test and test.can_reach(level) else 1.0

    def _is_suspect(self, estimate: MetricEstimate, look_number: int, ratio: float | None) -> bool:
        if self._metric.subset and not estimate.is_drop_reproduced():
            return False
        level, increase = self._suspect_p_value / look_number, self._worse_is_increase
        test = estimate.build_test(increase=increase, level=level, ratio=ratio)
        return test is not None and (
            float(scipy.special.ndtr(-test.z_score)) < level
            or estimate.is_large_change(increase=increase, ratio=ratio)
        )

    def _needs_more_trials(self, estimate: MetricEstimate) -> bool:
        """Return whether a drop that passes on a fixed sample is probable or large enough to be named."""
        increase, ratio = self._worse_is_increase, self._metric.limit
        if not estimate.is_large_change(increase=increase, ratio=ratio):
            return self._is_probable(estimate, self._design.alpha)
        test = estimate.build_test(increase=increase, level=self._level, ratio=ratio)
        return test is not None and test.z_score > _SINGLE_LOOK_SUSPECT_Z

    def _is_unresolved(self, estimate: MetricEstimate, *, is_truncated: bool) -> bool:
        """Return whether a drop that is not significant is too large and too probable for a pass."""
        metric = self._metric
        is_large = estimate.is_large_change(increase=self._worse_is_increase, ratio=metric.limit)
        level = self._design.alpha * (_SINGLE_LOOK_ALPHA_FACTOR if len(self._design.looks) == 1 else 1)
        is_probable = self._is_probable(estimate, level)
        if metric.subset:
            # A subset is selected for its drop, so the size alone is no evidence.
            return is_probable and (is_large or is_truncated)
        if is_truncated:
            return is_large or is_probable
        # Among many small subsets, some large drop is expected by chance.
        return is_large and (is_probable or metric.group not in ("tag", "class"))

    def _find_change(self, estimate: MetricEstimate) -> Literal["increase", "decrease"] | None:
        """Return the direction of a significant change. A change that can block has its own test."""
        metric, increase = self._metric, estimate.head > estimate.base
        if metric.can_block and not metric.is_resource and increase == self._worse_is_increase:
            return None
        level = self._design.alpha * _REPORTING_ALPHA_FRACTION / metric.group_size
        test = estimate.build_test(increase=increase, level=level)
        if test is None or not test.can_reach(level) or test.p_value > level:
            return None
        return "increase" if increase else "decrease"

    def _build_comparison(self, estimate: MetricEstimate) -> MetricComparison:
        metric, change = self._metric, self._find_change(estimate)
        base, head = estimate.base, estimate.head
        is_material = not metric.is_resource or max(base, head) > _MAX_HISTORY_RATIO * min(base, head)
        if metric.kind == "latency":
            is_material = estimate.is_large_change(increase=head > base)
        return replace(
            self._describe_metric(),
            cases=len(estimate.rows),
            base=base,
            head=head,
            ratio=head / base if metric.is_resource and base > 0 else None,
            change=change,
            invalidates_history=change is not None and is_material,
        )

    def _build_missing_comparison(self, estimate: MetricEstimate) -> MetricComparison:
        missing: MissingReason = "base" if estimate.has_head else "head" if estimate.has_base else "both"
        if not self._design.head.cases:
            missing = "unpaired"
        is_limited = self._metric.can_block and self._metric.is_resource and not self._metric.uses_cost_limit
        if self._metric.kind == COST and missing in ("head", "both"):
            # The limit falls to the tokens, which cannot stand for a price that only the base has.
            sides = (self._design.base, self._design.history or self._design.base)
            is_limited &= any(side.get_samples(COST).values.any() for side in sides)
        return replace(
            self._describe_metric(), missing=missing, verdict="inconclusive" if is_limited else "pass"
        )

    def _describe_metric(self) -> MetricComparison:
        metric = self._metric
        measure = metric.key if metric.kind in ("suite", "tag", "class") else metric.kind
        return MetricComparison(
            kind=metric.kind,
            name=metric.name,
            measure="recall" if measure == PREDICTIONS else measure,
            better=metric.better,
            subset=metric.subset,
            limit=metric.limit,
            uses_cost_limit=metric.uses_cost_limit,
            accepted=metric.accepted,
        )
