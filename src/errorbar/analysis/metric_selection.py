"""Select the metrics that a comparison tests beside the suite's pass rate, and divide α among them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from errorbar.records.exchange import ScoreDirection
from errorbar.records.gate_decision import Measure
from errorbar.records.metric_comparison import LIMIT_SETTINGS, MetricKind, get_metric_id
from errorbar.records.metrics import CLASS_PREFIX, COST, TOKENS
from errorbar.records.run import Run
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes
from errorbar.stats.case_samples import CaseSamples
from errorbar.stats.validation import Counts

SEQUENTIAL_ALPHA_FRACTION = 0.1
"""The metrics' share of α in a sequential gate. It is taken from the suite's tests."""
FIXED_ALPHA_FRACTION = 0.25
"""The metrics' share of α with a fixed sample. It is taken from the tests of single cases."""

PREDICTIONS = "predictions"
"""The key of the union of the class columns."""


class SideSamples:
    """One side's values on the compared cases. Its rows are those of `cases`."""

    def __init__(self, cases: Sequence[CaseOutcomes]) -> None:
        self.cases = cases
        self.trial_counts: Counts = np.array([len(case.marks) for case in cases], np.int64)
        self._samples: dict[str, CaseSamples] = {}

    @cached_property
    def rows_by_key(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, case in enumerate(self.cases):
            for key in case.metrics or ():
                rows[key].append(row)
        return dict(rows)

    @cached_property
    def class_keys(self) -> list[str | None]:
        """The key of each case's expected class."""
        return [
            next((key for key in case.metrics or () if key.startswith(CLASS_PREFIX)), None)
            for case in self.cases
        ]

    @cached_property
    def is_pooled(self) -> bool:
        return any(len(case.runs or ()) > 1 for case in self.cases)

    def get_samples(self, key: str) -> CaseSamples:
        """Return the values of `key`, which is a `Measure`, `PREDICTIONS` or the key of a column."""
        if key not in self._samples:
            if key in ("pass rate", "score"):
                columns = [case.get_trial_values(cast("Measure", key)) for case in self.cases]
            else:
                keys = self.class_keys if key == PREDICTIONS else [key] * len(self.cases)
                columns = [
                    case.metrics.get(case_key, ()) if case.metrics and case_key else ()
                    for case, case_key in zip(self.cases, keys, strict=True)
                ]
            self._samples[key] = CaseSamples.from_columns(columns)
        return self._samples[key]


class Metric(Struct, frozen=True, kw_only=True, eq=False):
    """One quantity to compare, on the cases `rows`."""

    kind: MetricKind
    name: str
    key: str
    """The argument of `SideSamples.get_samples`."""
    rows: Counts
    better: ScoreDirection = "higher"
    limit: float | None = None
    uses_cost_limit: bool = False
    subset: str | None = None
    """For a named score on only some cases: `tag NAME` or `case ID`."""
    accepted: bool = False
    group_size: int = 1
    """The number of metrics of the same group, which are corrected for each other."""
    alpha_fraction: float = 0.0
    """This metric's part of the metrics' share of α. It is 0 if the metric cannot block."""

    @property
    def is_resource(self) -> bool:
        return self.kind in LIMIT_SETTINGS

    @property
    def group(self) -> str:
        return "resource" if self.is_resource else "class" if self.kind == "macro-F1" else self.kind

    @property
    def can_block(self) -> bool:
        if self.accepted or self.kind == "suite" or self.better == "neither":
            return False
        return self.limit is not None or not self.is_resource


def list_metrics(
    base: SideSamples,
    head: SideSamples,
    measures: Sequence[Measure],
    gate: GateSettings,
    accepted_ids: Collection[str] = (),
) -> list[Metric]:
    """Return the metrics of `head`. Each group that can block has an equal part of α."""
    metrics = [
        replace(
            metric,
            accepted=get_metric_id(metric.kind, metric.name) in accepted_ids
            or (metric.uses_cost_limit and COST in accepted_ids),
        )
        for metric in _generate_metrics(base, head, measures, gate)
    ]
    sizes = Counter(metric.group for metric in metrics)
    blocking = Counter(metric.group for metric in metrics if metric.can_block)
    return [
        replace(
            metric,
            group_size=sizes[metric.group],
            alpha_fraction=1 / len(blocking) / blocking[metric.group] if metric.can_block else 0.0,
        )
        for metric in metrics
    ]


def _generate_metrics(
    base: SideSamples, head: SideSamples, measures: Sequence[Measure], gate: GateSettings
) -> Iterator[Metric]:
    all_rows = np.arange(len(head.cases))
    for measure in measures:
        yield Metric(kind="suite", name=measure, key=measure, rows=all_rows)
    rows_by_tag = defaultdict(list)
    for row, (base_case, head_case) in enumerate(zip(base.cases, head.cases, strict=True)):
        for tag in {*base_case.tags, *head_case.tags}:
            rows_by_tag[tag].append(row)
    for tag, rows in sorted(rows_by_tag.items()):
        # A single case and the whole suite have their own tests.
        if 1 < len(rows) < len(all_rows):
            for measure in measures:
                yield Metric(kind="tag", name=tag, key=measure, rows=np.array(rows))

    rows_by_class = defaultdict(list)
    for row, class_key in enumerate(head.class_keys):
        if class_key:
            rows_by_class[class_key.removeprefix(CLASS_PREFIX)].append(row)
    if len(rows_by_class) > 1:
        # Without the base's predictions, the pass rate on a class's cases stands for its recall.
        has_base = any(base.class_keys) or not base.trial_counts.any()
        for name, rows in sorted(rows_by_class.items()):
            key = PREDICTIONS if has_base else measures[0]
            yield Metric(kind="class", name=name, key=key, rows=np.array(rows))
        labeled_rows = np.flatnonzero([key is not None for key in head.class_keys])
        yield Metric(kind="macro-F1", name="macro-F1", key=PREDICTIONS, rows=labeled_rows)

    for key, rows in sorted((base.rows_by_key | head.rows_by_key).items()):
        better, _, name = key.partition(":")
        if name and not key.startswith(CLASS_PREFIX):
            direction = cast("ScoreDirection", better)
            yield Metric(kind="score", name=name, key=key, rows=np.array(rows), better=direction)
    for key, setting in LIMIT_SETTINGS.items():
        limit = getattr(gate, setting)
        if limit is not None or key in head.rows_by_key:
            kind = cast("MetricKind", key)
            metric = Metric(kind=kind, name=key, key=key, rows=all_rows, better="lower", limit=limit)
            if key == TOKENS and limit is None and gate.max_cost_ratio and COST not in head.rows_by_key:
                metric = replace(metric, limit=gate.max_cost_ratio, uses_cost_limit=True)
            yield metric


def get_suite_alpha_fraction(run: Run, variant: str) -> float:
    """Return the fraction of α that the metrics leave to a sequential gate's other tests."""
    has_values = any(
        result.labels or any(check.named_score for check in result.checks)
        for result in run.count_results(variant)
    )
    return compute_alpha_fraction(run.header.gate, [case.tags for case in run.cases], has_values)


def compute_alpha_fraction(gate: GateSettings, tags: Sequence[Sequence[str]], has_values: bool) -> float:
    """Return that fraction from each case's `tags`. `has_values` is whether there are classes or scores."""
    has_metrics = (
        has_values
        or any(getattr(gate, setting) is not None for setting in LIMIT_SETTINGS.values())
        or any(count > 1 for count in Counter(tag for case_tags in tags for tag in case_tags).values())
    )
    return 1 - SEQUENTIAL_ALPHA_FRACTION if has_metrics else 1.0
