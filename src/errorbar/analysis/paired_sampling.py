"""The sampling plan of a run against git, which requests trials of both the base and the head."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.failed_attempts import get_required_trials, reduce_alpha_for_attempts
from errorbar.analysis.gate_decisions import build_decision, collect_outcomes, list_error_treatments
from errorbar.analysis.git_comparison import (
    build_base_snapshot,
    exclude_accepted_cases,
    get_earlier_runs,
    is_scored,
)
from errorbar.analysis.metric_selection import get_suite_alpha_fraction
from errorbar.analysis.pairing import pair_snapshots
from errorbar.analysis.replay_flags import collect_replay_flags
from errorbar.analysis.snapshots import build_snapshot
from errorbar.errors import InputError
from errorbar.records.gate_decision import OPPOSITE_TREATMENT, ErrorTreatment, GateDecision, Measure
from errorbar.records.run import GateDecisionLine, Run, TrialResult
from errorbar.records.trial_history import CaseTotals
from errorbar.stats import gate as sequential
from errorbar.stats.validation import Counts, Floats

# A single retried trial of the head cannot lead to a significant rise, so it does not justify base trials.
_MIN_RECOVERED_TRIALS = 2


class PairedTest(Struct, frozen=True, kw_only=True, eq=False):
    """One paired gate, with the outcomes so far. Its rows are the tested cases."""

    measure: Measure
    error_treatment: ErrorTreatment
    """How the head's errors count. The base's errors count in the opposite way."""
    gate: sequential.PairedGate
    outcomes: tuple[Floats, Counts, Floats, Counts, Counts | None]
    """The base's values and counts, then the head's, and the head's replay flags."""


class PairedPlan:
    """A sampling plan that requests the trials that each variant's paired gates need."""

    def __init__(self, run: Run) -> None:
        """Raise `InputError` if `max_calls` does not allow one look at both sides."""
        header, git = run.header, run.header.git
        assert git is not None
        self._git, self._settings = git, header.gate
        self._repeat = header.repeat if header.sampling == "confirmed" else None
        self._base_names = {name: git.base_names[name] for name in run.trials if name in git.base_names}
        accepted_ids = git.accepted_ids
        # A test that pytest skipped has no planned trial.
        is_planned = np.any(list(run.planned_trials.values()), axis=0)
        self.case_indices = np.flatnonzero(is_planned & [case.id not in accepted_ids for case in run.cases])
        """The index in the run of each tested case."""
        self._planned_trials = {
            name: np.array(counts) for name, counts in run.planned_trials_of_both_sides.items()
        }
        self._max_calls_per_variant = None
        if (max_calls := header.gate.max_calls) is not None:
            side_calls = len(self.case_indices) * header.repeat
            pair_count = len(self._base_names)
            first_look = _sum_trials(self._planned_trials) + sum(
                side_calls - int(self._planned_trials[name][self.case_indices].sum())
                for name in self._base_names.values()
            )
            if max_calls < first_look:
                raise InputError(
                    f"--max-calls is {max_calls:,}, but one look at both sides takes {first_look:,}."
                )
            self._max_calls_per_variant = max(1, 2 * side_calls + (max_calls - first_look) // pair_count)

    def __call__(self, run: Run) -> Mapping[str, Sequence[int]]:
        requested = {
            name: np.array([len(trials) for trials in cases])
            for name, cases in run.trials_of_both_sides.items()
        }
        for name in run.trials.keys() - self._base_names.keys():
            requested[name] = np.maximum(requested[name], self._planned_trials[name])
        for name, base_name in self._base_names.items():
            steps = [(test, test.gate.step(*test.outcomes)) for test in self._iterate_tests(run, name)]
            if any(_is_proven_regression(test, step) for test, step in steps):
                continue
            requests = [step for _, step in steps if isinstance(step, sequential.PairedTrialRequest)]
            for request in requests:
                self._request_trials(requested, {base_name: request.base_trials, name: request.head_trials})
            # A regression on a subset of the cases makes the other planned trials needless.
            if not requests or all(request.head_trials.all() for request in requests):
                for side in (name, base_name):
                    requested[side] = np.maximum(requested[side], self._planned_trials[side])
            if steps and not requests:
                self._request_trials(requested, self._get_failed_attempt_trials(run, name))
        return {name: counts.tolist() for name, counts in requested.items()}

    def _request_trials(self, requested: dict[str, Counts], totals: Mapping[str, Counts]) -> None:
        """Raise the `requested` counts of the tested cases to `totals`, unless that exceeds `max_calls`."""
        raised = {name: requested[name].copy() for name in totals}
        for name, counts in raised.items():
            counts[self.case_indices] = np.maximum(counts[self.case_indices], totals[name])
        max_calls = self._settings.max_calls
        if max_calls is None or _sum_trials(requested | raised) <= max_calls:
            requested.update(raised)

    def _get_failed_attempt_trials(self, run: Run, name: str) -> dict[str, Counts]:
        """Return the trials that the test of failed attempts needs. The history has no such counts."""
        assert run.base is not None
        base_name = self._base_names[name]
        recovered_count = sum(count for result, count in run.count_results(name).items() if result.recovered)
        if recovered_count < _MIN_RECOVERED_TRIALS:
            return {}
        if not all(run.base.trials[base_name][index] for index in self.case_indices):
            return {base_name: np.array(1)}
        pairings = pair_snapshots(build_base_snapshot(run), build_snapshot(run))
        pairing = next(pairing for pairing in pairings if pairing.head.name == name)
        alpha = self._settings.alpha / len(self._base_names)
        trial_count = (
            0 if self._repeat else get_required_trials(exclude_accepted_cases(pairing, self._git), alpha)
        )
        return dict.fromkeys((name, base_name), np.array(trial_count))

    def conclude_tests(self, run: Run, name: str) -> list[tuple[PairedTest, sequential.PairedTestResult]]:
        """Return the result of each test of the head variant `name`, on the trials that `run` has."""
        results = [(test, test.gate.conclude(*test.outcomes)) for test in self._iterate_tests(run, name)]
        if any(_is_proven_regression(test, result) for test, result in results):
            return [pair for pair in results if pair[1].reason is not sequential.DecisionReason.UNFINISHED]
        return results

    def conclude(self, run: Run) -> GateDecisionLine:
        """Return the gate's decisions on the trials that `run` has."""
        case_ids = [run.cases[index].id for index in self.case_indices]
        return GateDecisionLine(
            rulings=tuple(
                _build_paired_decision(name, case_ids, test, result)
                for name in self._base_names
                for test, result in self.conclude_tests(run, name)
            )
        )

    def _iterate_tests(self, run: Run, name: str) -> Iterator[PairedTest]:
        assert run.base is not None
        if not len(self.case_indices):
            return
        base_name, history = self._base_names[name], run.history.variants.get(name)
        totals = [history.base[index] if history else CaseTotals() for index in self.case_indices]
        base_results = run.base.count_results(base_name)
        measures: list[Measure] = ["pass rate", "score"] if is_scored(run, name) else ["pass rate"]
        alpha = (
            self._settings.alpha * get_suite_alpha_fraction(run, name) / len(self._base_names) / len(measures)
        )
        settings = sequential.SequentialGateSettings(
            alpha=reduce_alpha_for_attempts(alpha)
            if any(result.recovered for result in base_results)
            else alpha,
            tolerance=self._settings.tolerance,
            max_calls=self._max_calls_per_variant,
            block_broken=self._settings.block_broken,
            repeat=self._repeat,
        )
        base_trials, head_trials = (
            [cases[index] for index in self.case_indices]
            for cases in (run.base.trials[base_name], run.trials[name])
        )
        treatments = list_error_treatments(
            run.trials[name], self._settings.error_budget, base_has_errors=_has_errors(base_trials)
        )
        replay_flags = collect_replay_flags(base_trials, head_trials)
        replay_counts = history.replay_counts if history else ()
        has_recordings = np.array(replay_counts)[self.case_indices] > 0 if replay_counts else False
        for measure in measures:
            gate = sequential.PairedGate(
                len(totals),
                settings,
                history=_convert_totals(totals, measure),
                earlier_runs=self._list_evidence(run, name, measure),
                has_recordings=has_recordings,
            )
            for treatment in treatments:
                outcomes = (
                    *collect_outcomes(base_trials, measure, OPPOSITE_TREATMENT[treatment]),
                    *collect_outcomes(head_trials, measure, treatment),
                    replay_flags,
                )
                yield PairedTest(measure=measure, error_treatment=treatment, gate=gate, outcomes=outcomes)

    def _list_evidence(self, run: Run, name: str, measure: Measure) -> list[sequential.EarlierRun]:
        return [
            sequential.EarlierRun(
                earlier.is_regression,
                earlier.drop,
                earlier.variance,
                tuple(np.flatnonzero(np.isin(self.case_indices, earlier.broken_cases)).tolist()),
            )
            for earlier in get_earlier_runs(run, name, measure)
        ]


def _has_errors(trials_by_case: Sequence[Sequence[TrialResult | None]]) -> bool:
    return any(trial and trial.outcome == "error" for trials in trials_by_case for trial in trials)


def _sum_trials(counts: Mapping[str, Counts]) -> int:
    return sum(int(trials.sum()) for trials in counts.values())


def _is_proven_regression(
    test: PairedTest, step: sequential.PairedTrialRequest | sequential.PairedTestResult
) -> bool:
    """Return whether `step` is a regression for any outcome of the trials that were not graded."""
    return (
        test.error_treatment == "as passes"
        and isinstance(step, sequential.PairedTestResult)
        and step.verdict is sequential.GateVerdict.REGRESSION
    )


def _convert_totals(totals: Sequence[CaseTotals], measure: Measure) -> sequential.TrialTotals:
    rows = [
        (case.score_sum, case.score_square_sum) if measure == "score" else (case.pass_count, case.pass_count)
        for case in totals
    ]
    sums, squares = np.array(rows, np.float64).T
    return sequential.TrialTotals(np.array([case.trial_count for case in totals]), sums, squares)


def _build_paired_decision(
    name: str, case_ids: Sequence[str], test: PairedTest, result: sequential.PairedTestResult
) -> GateDecision:
    base = sequential.TrialTotals.from_matrix(test.outcomes[0], result.base_unconditional_trials)
    if result.screened or result.touched_count < len(case_ids):
        base += test.gate.history
    means = base.means[(base.trials > 0) & (result.unconditional_trials > 0)]
    decision = build_decision(
        name, case_ids, test.measure, test.error_treatment, test.gate.settings.alpha, result
    )
    if result.verdict is sequential.GateVerdict.REGRESSION and not test.outcomes[3].all():
        decision = replace(decision, cause=sequential.DecisionReason.PREFIX_DROP.value)
    return replace(
        decision,
        base_mean=float(means.mean()) if len(means) else 0.0,
        base_drift=-result.base_drift.estimate if result.base_drift else None,
    )
