"""Estimate one metric on both sides, and build the tests of its change."""

from functools import cached_property

import numpy as np

from errorbar.analysis.metric_selection import PREDICTIONS, Metric, SideSamples
from errorbar.records.metric_comparison import ClassComparison, ClassMetrics
from errorbar.records.metrics import CACHE_HIT, CLASS_PREFIX, encode_label
from errorbar.stats.case_samples import CaseSamples, DropTest, estimate_run_noise, rank_within_cases
from errorbar.stats.gate.settings import MAX_DEFAULT_TOLERANCE
from errorbar.stats.validation import Counts, Floats

# Latency varies between machines and hours by more than any run's trials show. A ratio is significant only
# beyond one of these factors, and beyond the jitter of a local call.
SEPARATE_RUN_LATENCY_FACTOR = 1.75
SAME_RUN_LATENCY_FACTOR = 1.25
LATENCY_JITTER_MS = 10
# Without a limit, a smaller change of latency is not reported.
_MIN_REPORTED_LATENCY_MS = 50
# The largest discount that vendors give on cached input tokens.
_CACHE_DISCOUNT = 0.9
# The sizes above which a change that is not significant is still not passed over.
_LARGE_SUBSET_DROP = 0.2
_LARGE_RATIO = 1.5
_MIN_RELATIVE_CHANGE = 1e-4


def _omit_warm_up(samples: CaseSamples) -> CaseSamples:
    """Omit the first trials, which can all wait for one import or connection, if every case has others."""
    later = samples.filter_values(samples.trials > 0)
    return later if later.count_by_case().all() else samples


class MetricEstimate:
    """A metric's values on the cases that have one on both sides."""

    def __init__(
        self,
        metric: Metric,
        base_side: SideSamples,
        head_side: SideSamples,
        trial_limit: int | None = None,
        *,
        is_same_run: bool = False,
    ) -> None:
        """Use each case's first `trial_limit` trials of the head, and of the base if `is_same_run`."""
        self.metric, self._base_side, self._head_side = metric, base_side, head_side
        self._trial_limits = (trial_limit if is_same_run else None, trial_limit)
        self._latency_factor = SAME_RUN_LATENCY_FACTOR if is_same_run else SEPARATE_RUN_LATENCY_FACTOR
        base, head = self._select_samples(metric.key, metric.rows)
        self.has_base, self.has_head = len(base.values) > 0, len(head.values) > 0
        self.rows = metric.rows[(base.count_by_case() > 0) & (head.count_by_case() > 0)]
        self.base = self.head = 0.0
        self.classes: list[ClassComparison] = []
        if not len(self.rows):
            return
        if len(self.rows) < len(metric.rows):
            base, head = self._select_samples(metric.key, self.rows)
        if metric.kind == "latency":
            base, head = _omit_warm_up(base), _omit_warm_up(head)
        if metric.kind == "macro-F1":
            base, head = self._linearize_macro_f1(base, head)
        else:
            if metric.key == PREDICTIONS:
                base, head = (side.replace_values(1.0 * (side.values == 0)) for side in (base, head))
            self.base, self.head = (
                float(np.median(side.values))
                if metric.kind == "latency"
                else float(side.average_by_case().values.mean())
                for side in (base, head)
            )
        self._base, self._head = base, head

    def _select_samples(self, key: str, rows: Counts) -> list[CaseSamples]:
        sides = (side.get_samples(key).select_cases(rows) for side in (self._base_side, self._head_side))
        return [
            side if limit is None else side.filter_values(side.trials < limit)
            for side, limit in zip(sides, self._trial_limits, strict=True)
        ]

    def _linearize_macro_f1(self, base: CaseSamples, head: CaseSamples) -> tuple[CaseSamples, CaseSamples]:
        """Set the estimates, and return each trial's first-order contribution to macro-F1.

        The gradient is taken at the pooled predictions, so it is the same for every permutation.
        """
        keys = [(self._head_side.class_keys[row] or "").removeprefix(CLASS_PREFIX) for row in self.rows]
        names = sorted(set(keys))
        class_indices = {name: index for index, name in enumerate(names)}
        expected = np.array([class_indices[key] for key in keys])
        codes = {float(encode_label(name)): index for name, index in class_indices.items()}
        base_predicted, head_predicted = (
            np.where(
                side.values == 0,
                expected[side.rows],
                [codes.setdefault(code, len(codes)) if code else 0 for code in side.values.tolist()],
            )
            for side in (base, head)
        )
        case_counts = np.bincount(expected, minlength=len(codes))

        def sum_predictions(side: CaseSamples, predicted: Counts, trial_counts: Counts) -> Floats:
            weights = 1 / trial_counts[side.rows]
            correct = weights * (side.values == 0)
            return np.array([np.bincount(predicted, part, len(codes)) for part in (correct, weights)])

        sides = ((base, base_predicted), (head, head_predicted))
        class_metrics, means = [], []
        for side, predicted in sides:
            correct, total = sum_predictions(side, predicted, side.count_by_case()).tolist()
            class_metrics.append(
                [
                    ClassMetrics(hits / count if count else None, hits / cases, 2 * hits / (count + cases))
                    for hits, count, cases in zip(
                        correct, total, case_counts[: len(names)].tolist(), strict=False
                    )
                ]
            )
            # As in the report of one run, a predicted label that no case expects counts with an F1 of 0.
            means.append(sum(row.f1 for row in class_metrics[-1]) / np.count_nonzero(case_counts + total))
        self.base, self.head = map(float, means)
        self.classes = [
            ClassComparison(name=name, cases=int(case_counts[index]), base=before, head=after)
            for index, (name, before, after) in enumerate(zip(names, *class_metrics, strict=True))
        ]
        pooled_counts = base.count_by_case() + head.count_by_case()
        pooled = sum_predictions(*sides[0], pooled_counts) + sum_predictions(*sides[1], pooled_counts)
        margins = case_counts + pooled[1]
        f1 = 2 * pooled[0] / margins
        base, head = (
            side.replace_values((2 * (side.values == 0) - f1[predicted]) / margins[predicted])
            for side, predicted in sides
        )
        return base, head

    @cached_property
    def _cache_factor(self) -> float:
        """The most that a lower hit rate of the vendor's prompt cache could have raised the head's cost."""
        base, head = (
            1 - _CACHE_DISCOUNT * float((hits.sum_by_case() / side.count_by_case()).mean())
            for hits, side in zip(
                self._select_samples(CACHE_HIT, self.rows), (self._base, self._head), strict=True
            )
        )
        return max(1.0, head / max(base, 1 - _CACHE_DISCOUNT))

    def _adjust_higher_side(self, values: Floats, ratio: float | None) -> Floats:
        """Remove from `values` the excess over the other side that the null hypothesis allows."""
        if self.metric.kind == "latency":
            if ratio is None:
                return (values - _MIN_REPORTED_LATENCY_MS) / self._latency_factor
            return (values - LATENCY_JITTER_MS) / (self._latency_factor * ratio)
        if ratio is None:
            return values
        return values / (ratio * self._cache_factor if self.metric.kind == "cost" else ratio)

    def _get_excess(self, increase: bool, ratio: float | None) -> tuple[float, float]:
        """Return the estimate of the side that is tested as higher, adjusted, and that of the other."""
        higher, lower = (self.head, self.base) if increase else (self.base, self.head)
        return float(self._adjust_higher_side(np.array(higher), ratio)), lower

    def build_test(
        self, *, increase: bool, level: float, ratio: float | None = None, by_case: bool = False
    ) -> DropTest | None:
        """Return the test of a change in one direction, or `None` if the estimates show none.

        `ratio` is the factor that a resource must exceed. `by_case` counts each case's trials as one.
        """
        higher, lower = self._get_excess(increase, ratio)
        if higher - lower <= _MIN_RELATIVE_CHANGE * max(abs(higher), abs(lower)):
            return None
        high, low = (self._head, self._base) if increase else (self._base, self._head)
        high = high.replace_values(self._adjust_higher_side(high.values, ratio))
        if by_case:
            high, low = high.average_by_case(), low.average_by_case()
        if self.metric.kind == "latency":
            return DropTest(*rank_within_cases(high, low))
        return DropTest(high, low, self._compute_run_variance(level))

    def _compute_run_variance(self, level: float) -> float:
        if not self._base_side.is_pooled:
            return 0.0
        trial_runs = [
            np.repeat(np.arange(len(counts)), counts)
            for counts in (self._base_side.cases[row].trial_counts_by_run for row in self.rows)
        ]
        starts = np.cumsum([0, *map(len, trial_runs)])
        run_indices = np.concatenate(trial_runs)[starts[self._base.rows] + self._base.trials]
        noise = estimate_run_noise(self._base, run_indices)
        return noise.compute_drop_variance(level) if noise else 0.0

    def has_varying_repeats(self) -> bool:
        return self._head.varies_within_case() or self._base.varies_within_case()

    def is_large_change(self, *, increase: bool, ratio: float | None = None) -> bool:
        higher, lower = self._get_excess(increase, ratio)
        if self.metric.is_resource:
            return higher > _LARGE_RATIO * lower
        if self.metric.kind != "score":
            return higher - lower > _LARGE_SUBSET_DROP + 1e-9
        return higher - lower > self.large_score_drop

    @cached_property
    def large_score_drop(self) -> float:
        scale = max(1.0, *(float(np.abs(side.values).max()) for side in (self._base, self._head)))
        return MAX_DEFAULT_TOLERANCE * scale + 1e-9

    def compute_case_drops(self) -> Floats:
        """Return the amount by which each case's mean got worse."""
        drops = self._base.average_by_case().values - self._head.average_by_case().values
        return -drops if self.metric.better == "lower" else drops

    def is_drop_reproduced(self) -> bool:
        """Return whether the later half of the trials has at least half of the drop of all of them."""
        base, head = self._base, self._head
        first_later_trial = (int(head.trials.max()) + 1) // 2
        head = head.filter_values(head.trials >= first_later_trial)
        if self._trial_limits[0] is not None:
            base = base.filter_values(base.trials >= first_later_trial)
        if not (base.count_by_case().all() and head.count_by_case().all()):
            return True
        later_change = float((head.average_by_case().values - base.average_by_case().values).mean())
        change = self.head - self.base
        return later_change * change >= change**2 / 2
