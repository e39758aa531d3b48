"""Fixed and adaptive sampling plans, which tell the engine which trials to run next.

A plan is a function of the trials so far, so a resumed run continues exactly where it stopped.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from errorbar.analysis.early_stopping import can_stop_early, compute_case_order, get_reproduction_trials
from errorbar.analysis.failed_attempts import (
    get_outcome_alpha,
    get_required_trials,
    reduce_alpha_for_attempts,
)
from errorbar.analysis.gate_decisions import build_decision, collect_outcomes, list_error_treatments
from errorbar.analysis.gate_findings import (
    find_failing_edited_cases,
    find_failing_new_cases,
    get_next_retest_trials,
)
from errorbar.analysis.git_comparison import build_base_snapshot
from errorbar.analysis.metric_sampling import MetricPlan
from errorbar.analysis.metric_selection import compute_alpha_fraction, get_suite_alpha_fraction
from errorbar.analysis.paired_sampling import PairedPlan
from errorbar.analysis.pairing import VariantPairing, pair_snapshots
from errorbar.analysis.snapshots import build_snapshot
from errorbar.errors import InputError
from errorbar.records.gate_decision import ErrorTreatment, Measure
from errorbar.records.metrics import CACHE_HIT, COST, LATENCY, TOKENS
from errorbar.records.run import BaselineLine, GateDecisionLine, Run, RunUpdateLine
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes, VariantOutcomes
from errorbar.stats import gate as sequential
from errorbar.stats.gate.prefix_test import run_prefix_test
from errorbar.stats.validation import Counts, Floats

SamplingPlan = Callable[[Run], Mapping[str, Sequence[int]]]
"""Maps the run so far to each variant's trial count per case. The run ends when it has those trials."""


def create_sampling_plan(run: Run) -> SamplingPlan:
    """Return the sampling plan for `run`.

    Raise `InputError` if its baseline is not comparable, or `max_calls` is below the first round's calls.
    """
    max_calls, first_round = (
        run.header.gate.max_calls,
        sum(map(sum, run.planned_trials_of_both_sides.values())),
    )
    if (
        max_calls is not None
        and max_calls < first_round
        and not run.header.options.recording
        and not run.header.options.outputs
    ):
        raise InputError(f"--max-calls is {max_calls:,}, but the first round alone takes {first_round:,}.")
    if run.header.sampling != "fixed":
        return _create_sequential_plan(run)
    if run.baseline:
        pair_snapshots(run.baseline, build_snapshot(run, "this suite"))
    return lambda run: run.planned_trials_of_both_sides


def _create_sequential_plan(run: Run) -> MetricPlan:
    return MetricPlan(PairedPlan(run) if run.base else AdaptivePlan(run))


def record_gate_decisions(run: Run) -> list[RunUpdateLine]:
    """Add the gate's decisions and the outcomes of a git base to `run`, and return them as run file lines."""
    lines: list[RunUpdateLine] = [BaselineLine(baseline=build_base_snapshot(run))] if run.base else []
    if run.header.sampling != "fixed":
        lines.append(_create_sequential_plan(run).conclude(run))
    for line in lines:
        run.apply_line(line)
    return lines


def compute_baseline_totals(cases: Sequence[CaseOutcomes], measure: Measure) -> sequential.BaselineTotals:
    """Return the totals of the graded trials of `cases`, by source run."""
    runs = max(len(case.trial_counts_by_run) for case in cases)
    trials, sums, squares = np.zeros((3, runs, len(cases)))
    for column, case in enumerate(cases):
        for row, values in enumerate(case.get_values_by_run(measure)):
            trials[row, column], sums[row, column] = len(values), sum(values)
            squares[row, column] = sum(value * value for value in values)
    used = trials.any(axis=1)
    return sequential.BaselineTotals(trials[used], sums[used], squares[used])


def compute_baseline_tolerance(variant: VariantOutcomes, gate: GateSettings, variant_count: int) -> float:
    """Return the tolerance of an adaptive gate against `variant`, if the suite still has the same cases."""
    cases = [case for case in variant.cases if case.graded]
    keys = {key for case in cases for key in case.metrics or ()}
    has_values = bool(keys - {COST, TOKENS, LATENCY, CACHE_HIT})
    alpha = gate.alpha * compute_alpha_fraction(gate, [case.tags for case in cases], has_values)
    if any(case.recovered for case in cases):
        alpha = reduce_alpha_for_attempts(alpha)
    settings = sequential.SequentialGateSettings(
        alpha=alpha / variant_count / (2 if variant.scored else 1), tolerance=gate.tolerance
    )
    return sequential.SequentialGate(compute_baseline_totals(cases, "pass rate"), settings).tolerance


class _VariantComparison:
    """The adaptive comparison of one variant with its baseline."""

    def __init__(self, pairing: VariantPairing, run: Run) -> None:
        self.pairing = pairing
        self.variant = pairing.head.name
        graded = [(base, head) for base, head in pairing.shared if base.passed or base.failed]
        if not graded:
            raise InputError(f"the baseline has no graded trial of any case of {self.variant}.")
        self.base_cases = [base for base, _ in graded]
        self.alpha_fraction = get_outcome_alpha(pairing, 1.0)
        self.case_ids = [head.id for _, head in graded]
        self.case_indices = np.array([run.case_indices[name] for name in self.case_ids])
        self.case_order = compute_case_order(self.case_ids)
        self._gates: dict[tuple[Measure, sequential.SequentialGateSettings], sequential.SequentialGate] = {}

    def list_measures(self, run: Run) -> list[Measure]:
        scored = self.pairing.base.scored or any(
            result.has_partial_score for result in run.count_results(self.variant)
        )
        return ["pass rate", "score"] if scored else ["pass rate"]

    def get_gate(
        self, measure: Measure, settings: sequential.SequentialGateSettings
    ) -> sequential.SequentialGate:
        if (measure, settings) not in self._gates:
            self._gates[measure, settings] = sequential.SequentialGate(
                compute_baseline_totals(self.base_cases, measure), settings
            )
        return self._gates[measure, settings]

    def collect_outcomes(
        self, run: Run, measure: Measure, error_treatment: ErrorTreatment
    ) -> tuple[Floats, Counts]:
        trials = run.trials[self.variant]
        return collect_outcomes([trials[index] for index in self.case_indices], measure, error_treatment)


class AdaptivePlan:
    """A sampling plan that requests the trials that each variant's sequential gates need."""

    def __init__(self, run: Run) -> None:
        """Pair `run` with its baseline. Raise `InputError` if they are not comparable."""
        assert run.baseline is not None
        header = run.header
        self._settings = header.gate
        self._repeat = header.repeat if header.sampling == "confirmed" else None
        self._comparisons = [
            _VariantComparison(pairing, run)
            for pairing in pair_snapshots(run.baseline, build_snapshot(run, "this suite"))
        ]
        self._first_round_trials = {name: np.array(run.planned_trials[name]) for name in run.trials}
        first_round = _sum_trials(self._first_round_trials)
        max_calls = header.gate.max_calls
        self._spare_calls = None if max_calls is None else (max_calls - first_round) // len(self._comparisons)

    def __call__(self, run: Run) -> Mapping[str, Sequence[int]]:
        prefix_steps = self._run_prefix_tests(run)
        requested_trials = {
            name: np.maximum(
                0 if name in prefix_steps else first, [len(trials) for trials in run.trials[name]]
            )
            for name, first in self._first_round_trials.items()
        }
        all_decided, regressed = True, set()
        for comparison, measure, error_treatment, gate in self._iterate_tests(run):
            step = prefix_steps.get(comparison.variant) or gate.step(
                *comparison.collect_outcomes(run, measure, error_treatment)
            )
            if isinstance(step, sequential.TrialRequest):
                all_decided = False
                self._request_trials(
                    requested_trials, comparison.variant, comparison.case_indices, step.trials
                )
            elif step.verdict is sequential.GateVerdict.REGRESSION and error_treatment == "as passes":
                regressed.add(comparison)
        for comparison in self._comparisons:
            if all_decided and comparison in regressed and self._repeat is None:
                totals = get_reproduction_trials(comparison.pairing, run)
                self._request_trials(requested_trials, comparison.variant, np.arange(len(totals)), totals)
        if all_decided and self._repeat is None and _has_recovered_trials(run):
            assert run.baseline is not None
            for comparison, pairing in zip(
                self._comparisons, pair_snapshots(run.baseline, build_snapshot(run)), strict=True
            ):
                if comparison.variant in prefix_steps:
                    continue
                trial_count = get_required_trials(pairing, self._settings.alpha / len(self._comparisons))
                case_indices = np.array([run.case_indices[head.id] for _, head in pairing.shared])
                self._request_trials(
                    requested_trials, comparison.variant, case_indices, np.array(trial_count)
                )
        # Edited and new cases are in no test, so they get only the calls that remain under the limit.
        if all_decided and self._settings.block_broken:
            for comparison in self._comparisons:
                failing_cases = find_failing_edited_cases(comparison.pairing, run) | find_failing_new_cases(
                    comparison.pairing, run
                )
                for case_index, trials in failing_cases.values():
                    self._request_trials(
                        requested_trials,
                        comparison.variant,
                        np.array([case_index]),
                        np.array([get_next_retest_trials(trials)]),
                    )
        return {name: counts.tolist() for name, counts in requested_trials.items()}

    def _run_prefix_tests(
        self, run: Run
    ) -> dict[str, sequential.TrialRequest | sequential.SequentialTestResult]:
        """Return the step of each variant that is within its looks at a prefix, or was stopped by one."""
        return {
            comparison.variant: step
            for comparison, measure, error_treatment, gate in self._iterate_tests(run)
            if (measure, error_treatment) == ("pass rate", "as passes")
            and can_stop_early(run, comparison.variant)
            and (
                step := run_prefix_test(
                    gate, comparison.case_order, *comparison.collect_outcomes(run, measure, error_treatment)
                )
            )
        }

    def _request_trials(
        self, requested_trials: dict[str, Counts], variant: str, case_indices: Counts, trials: Counts
    ) -> None:
        counts = requested_trials[variant].copy()
        counts[case_indices] = np.maximum(counts[case_indices], trials)
        max_calls = self._settings.max_calls
        if max_calls is None or _sum_trials(requested_trials | {variant: counts}) <= max_calls:
            requested_trials[variant] = counts

    def conclude(self, run: Run) -> GateDecisionLine:
        """Return the gate's decisions on the trials that `run` has."""
        early_results = {
            name: step
            for name, step in self._run_prefix_tests(run).items()
            if isinstance(step, sequential.SequentialTestResult)
        }
        decisions = (
            build_decision(
                comparison.variant,
                comparison.case_ids,
                measure,
                error_treatment,
                gate.settings.alpha,
                early_results.get(comparison.variant)
                or gate.conclude(*comparison.collect_outcomes(run, measure, error_treatment)),
            )
            for comparison, measure, error_treatment, gate in self._iterate_tests(run)
            if comparison.variant not in early_results
            or (measure, error_treatment) == ("pass rate", "as passes")
        )
        return GateDecisionLine(rulings=tuple(decisions))

    def _iterate_tests(
        self, run: Run
    ) -> Iterator[tuple[_VariantComparison, Measure, ErrorTreatment, sequential.SequentialGate]]:
        gate_settings = self._settings
        for comparison in self._comparisons:
            treatments = list_error_treatments(run.trials[comparison.variant], gate_settings.error_budget)
            measures = comparison.list_measures(run)
            settings = sequential.SequentialGateSettings(
                alpha=comparison.alpha_fraction
                * get_suite_alpha_fraction(run, comparison.variant)
                * gate_settings.alpha
                / len(self._comparisons)
                / len(measures),
                tolerance=gate_settings.tolerance,
                max_calls=None
                if self._spare_calls is None
                else self._spare_calls + len(comparison.case_ids) * (self._repeat or 1),
                block_broken=gate_settings.block_broken,
                repeat=self._repeat,
            )
            for error_treatment in treatments:
                for measure in measures:
                    yield comparison, measure, error_treatment, comparison.get_gate(measure, settings)


def _has_recovered_trials(run: Run) -> bool:
    return any(result.recovered for variant in run.trials for result in run.count_results(variant))


def _sum_trials(counts: Mapping[str, Counts]) -> int:
    return sum(int(trials.sum()) for trials in counts.values())
