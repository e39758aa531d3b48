"""Run the tests of the metrics on a sequential gate's trials, and extend its plan while one is suspect."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.early_stopping import compute_case_order
from errorbar.analysis.gate_decisions import get_finished_prefix
from errorbar.analysis.metric_selection import SEQUENTIAL_ALPHA_FRACTION, Metric, SideSamples, list_metrics
from errorbar.analysis.metric_tests import SEQUENTIAL_LOOKS, MetricDesign, run_metric_tests
from errorbar.analysis.pairing import pair_snapshots
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.gate_decision import Measure
from errorbar.records.metric_comparison import MetricResults
from errorbar.records.metrics import LATENCY, build_columns, extract_metrics
from errorbar.records.run import GateDecisionLine, Run, TrialResult
from errorbar.records.snapshot import FAILED, PASSED, UNGRADED, CaseOutcomes
from errorbar.records.trial_history import VariantHistory
from errorbar.stats.gate import DecisionReason, GateVerdict
from errorbar.stats.validation import Counts

# Against git, latency is compared on this many cases, since it needs live calls of both sides.
_MAX_LATENCY_CASES = 32


class SequentialPlan(Protocol):
    def __call__(self, run: Run, /) -> Mapping[str, Sequence[int]]: ...

    def conclude(self, run: Run, /) -> GateDecisionLine: ...


class _VariantResults(Struct, frozen=True, eq=False):
    results: MetricResults
    required_trials: dict[str, Counts]
    """The trial total of each of the run's cases, for each side that runs."""


class MetricPlan:
    """A sampling plan that runs `suite_plan` to its decision, and then the trials that the metrics need."""

    def __init__(self, suite_plan: SequentialPlan) -> None:
        self._suite_plan = suite_plan

    def __call__(self, run: Run) -> Mapping[str, Sequence[int]]:
        suite_request = self._suite_plan(run)
        requested = {name: np.array(counts) for name, counts in suite_request.items()}
        if run.header.sampling != "adaptive" or _has_pending_trials(run, requested):
            return suite_request
        extensions = {
            name: variant.required_trials
            for name, variant in _test_variants(run)
            if _has_pending_trials(run, variant.required_trials)
        }
        for decision in self._suite_plan.conclude(run).rulings if extensions else ():
            is_regression = DecisionReason(decision.cause).verdict is GateVerdict.REGRESSION
            if is_regression and decision.errors == "as passes":
                extensions.pop(decision.variant, None)
        max_calls = run.header.gate.max_calls
        for totals in extensions.values():
            raised = requested | {side: np.maximum(requested[side], totals[side]) for side in totals}
            if max_calls is None or sum(counts.sum() for counts in raised.values()) <= max_calls:
                requested = raised
        return {name: counts.tolist() for name, counts in requested.items()}

    def conclude(self, run: Run) -> GateDecisionLine:
        """Return the suite plan's decisions. The first one of each variant has its metrics."""
        results = {name: variant.results for name, variant in _test_variants(run)}
        return GateDecisionLine(
            rulings=tuple(
                replace(decision, metrics=results.pop(decision.variant, None))
                for decision in self._suite_plan.conclude(run).rulings
            )
        )


def get_stored_results(run: Run, variant: str) -> MetricResults:
    stored = (decision.metrics for decision in run.rulings or () if decision.variant == variant)
    return next(filter(None, stored), MetricResults())


def invalidates_history(run: Run, variant: str) -> bool:
    """Return whether a metric of `variant` changed, so that it must not inherit the history."""
    return any(metric.invalidates_history for metric in get_stored_results(run, variant).metrics)


def _has_pending_trials(run: Run, totals: Mapping[str, Counts]) -> bool:
    trials = run.trials_of_both_sides
    return any((counts > [len(row) for row in trials[name]]).any() for name, counts in totals.items())


def _test_variants(run: Run) -> Iterator[tuple[str, _VariantResults]]:
    if git := run.header.git if run.base else None:
        accepted_ids = git.accepted_ids
        indices = [index for index, case in enumerate(run.cases) if case.id not in accepted_ids]
        names = [name for name in run.trials if name in git.base_names]
        for name in names if indices else ():
            yield name, _test_variant(run, name, indices, None, len(names))
        return
    assert run.baseline is not None
    pairings = pair_snapshots(run.baseline, build_snapshot(run, "this suite"))
    for pairing in pairings:
        indices = [run.case_indices[head.id] for _, head in pairing.shared]
        baseline_cases = [base for base, _ in pairing.shared]
        yield pairing.head.name, _test_variant(run, pairing.head.name, indices, baseline_cases, len(pairings))


def _test_variant(
    run: Run, name: str, indices: list[int], baseline_cases: list[CaseOutcomes] | None, variant_count: int
) -> _VariantResults:
    """Test the cases `indices` of the head variant `name`, against `baseline_cases` or else the git base."""
    header, sides = run.header, [name]
    head = screened_head = _collect_side(run, name, indices)
    history = None
    if baseline_cases is None:
        assert header.git is not None
        sides.append(header.git.base_names[name])
        base = _collect_side(run, sides[1], indices)
        if variant_history := run.history.variants.get(name):
            history = _collect_history(variant_history, indices, base)
        if any(map(_is_stale, run.count_results(name))):
            head = _collect_side(run, name, indices, omit_stale=True)
    else:
        base = SideSamples(baseline_cases)
    is_scored = any(case.scores for case in (*base.cases, *head.cases))
    measures: list[Measure] = ["pass rate", "score"] if is_scored else ["pass rate"]
    metrics = list_metrics(
        base, screened_head, measures, header.gate, header.git.accepted_metrics if header.git else ()
    )
    if baseline_cases is None:
        metrics = [_limit_latency_cases(metric, head) for metric in metrics]
    design = MetricDesign(
        base=base,
        head=head,
        alpha=header.gate.alpha / variant_count,
        alpha_fraction=SEQUENTIAL_ALPHA_FRACTION,
        looks=SEQUENTIAL_LOOKS if header.sampling == "adaptive" else (header.repeat,),
        is_same_run=baseline_cases is None,
        history=history,
        screened_head=None if screened_head is head else screened_head,
        block_broken=header.gate.block_broken,
    )
    results, required_trials = run_metric_tests(metrics, design)
    totals = np.zeros(len(run.cases), np.int64)
    totals[indices] = required_trials
    return _VariantResults(results, dict.fromkeys(sides, totals))


def _is_stale(trial: TrialResult) -> bool:
    """Return whether the source is in the history. Keeping only the misses would select trials by request."""
    return trial.replay is not None and trial.replay.source == "history"


_OMITTED_TRIAL = TrialResult(outcome="error")


def _collect_side(run: Run, name: str, indices: Sequence[int], *, omit_stale: bool = False) -> SideSamples:
    """Return every finished trial of the variant `name`. The tests select those that they may use."""
    trials_by_case = run.trials_of_both_sides[name]
    rows = [get_finished_prefix(trials_by_case[index]) for index in indices]
    if omit_stale:
        rows = [[_OMITTED_TRIAL if _is_stale(trial) else trial for trial in row] for row in rows]
    codes = {"pass": PASSED, "fail": FAILED, "error": UNGRADED}
    is_scored = any(trial.has_partial_score for row in rows for trial in row)
    return SideSamples(
        [
            CaseOutcomes(
                id=run.cases[index].id,
                tags=run.cases[index].tags,
                marks="".join([codes[trial.outcome] for trial in row]),
                scores=tuple(
                    [None if trial.outcome == "error" else trial.get_value("score") for trial in row]
                )
                if is_scored
                else None,
                metrics=build_columns([extract_metrics(trial) for trial in row]),
            )
            for index, row in zip(indices, rows, strict=True)
        ]
    )


def _collect_history(history: VariantHistory, indices: Sequence[int], base: SideSamples) -> SideSamples:
    """Return each case's history, or its trials in `base` if it has none."""
    cases = []
    for index, fresh_case in zip(indices, base.cases, strict=True):
        totals = history.base[index]
        count = totals.trial_count
        cases.append(
            CaseOutcomes(
                id=fresh_case.id,
                marks=PASSED * totals.pass_count + FAILED * (count - totals.pass_count),
                scores=(totals.score_sum / count,) * count,
                metrics=history.metrics[index] if history.metrics else None,
            )
            if count
            else fresh_case
        )
    return SideSamples(cases)


def _limit_latency_cases(metric: Metric, head: SideSamples) -> Metric:
    """Keep the cases that the head has run live, since a replayed trial has no latency to compare."""
    if metric.kind != LATENCY:
        return metric
    rows = np.array(head.rows_by_key.get(LATENCY) or metric.rows)
    order = compute_case_order([head.cases[row].id for row in rows])
    return replace(metric, rows=np.sort(rows[order[:_MAX_LATENCY_CASES]]))
