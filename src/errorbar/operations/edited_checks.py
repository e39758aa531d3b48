"""Find the cases whose edited checks hide a drop: the head passes them, and fails the base's own checks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis import SamplingPlan
from errorbar.operations.base_system import BaseSystem
from errorbar.records.run import Run, TrialDetail
from errorbar.store import RunWriter, read_details
from errorbar.suite import LoadedSuite

_MAX_TRIALS_PER_CASE = 6
_MAX_RERUN_CASES_PER_ROUND = 10

_Drop = tuple[str, str, str]
"""The names of the head's variant and the base's, and the case id."""
_Grades = dict[tuple[str, str], list[bool | None]]
"""Whether each trial passes the base's checks, by variant and case id."""


class EditedChecksPlan:
    """A sampling plan that runs `gate_plan`, and reruns the cases in which an edited check may hide a drop.

    One trial cannot tell such a drop from a flaky case, or from one that the base fails as well.
    """

    def __init__(self, gate_plan: SamplingPlan, suite: LoadedSuite, base: BaseSystem, path: Path) -> None:
        """`path` is the file of the run."""
        self._gate_plan, self._suite, self._base, self._path = gate_plan, suite, base, path
        self._drops_by_trial_count: dict[int, list[_Drop]] = {}

    def __call__(self, run: Run) -> Mapping[str, Sequence[int]]:
        requested, trials = self._gate_plan(run), run.trials_of_both_sides
        assert run.header.git is not None
        if run.header.sampling != "adaptive" or not run.header.git.suite_changes.changed_checks:
            return requested
        counts = {name: np.array(list(map(len, cases))) for name, cases in trials.items()}
        if any((requested[name] > counts[name]).any() for name in requested):
            return requested
        drops = self._get_drops(run)
        indices = [(head, base, run.case_indices[case_id]) for head, base, case_id in drops]
        if any(min(counts[head][i], counts[base][i]) >= _MAX_TRIALS_PER_CASE for head, base, i in indices):
            return requested
        if unseen := [(base, index) for _, base, index in indices if not counts[base][index]]:
            for base, index in unseen:
                counts[base][index] = 1
        else:
            for head, base, index in indices[:_MAX_RERUN_CASES_PER_ROUND]:
                for name in (head, base):
                    counts[name][index] = max(int(counts[name][index]), _MAX_TRIALS_PER_CASE)
        max_calls = run.header.gate.max_calls
        if not drops or (max_calls is not None and sum(map(np.sum, counts.values())) > max_calls):
            return requested
        return {name: values.tolist() for name, values in counts.items()}

    def record_hidden_drops(self, run: Run, writer: RunWriter) -> None:
        """Store in the header of `run` the cases in which an edit to the checks hides a drop."""
        assert run.header.git is not None
        case_ids = tuple(sorted({case_id for _, _, case_id in self._get_drops(run)}))
        if case_ids != run.header.git.hidden_drops:
            run.header = replace(run.header, git=replace(run.header.git, hidden_drops=case_ids))
            writer.write([run.header])

    def _get_drops(self, run: Run) -> list[_Drop]:
        sides = run.trials_of_both_sides.values()
        trial_count = sum(trial is not None for cases in sides for trials in cases for trial in trials)
        if trial_count not in self._drops_by_trial_count:
            self._drops_by_trial_count[trial_count] = _regrade_run(run, self._suite, self._base, self._path)
        return self._drops_by_trial_count[trial_count]


def _regrade_run(run: Run, suite: LoadedSuite, base: BaseSystem, path: Path) -> list[_Drop]:
    """Return the hidden drops in the trials that `run` has so far."""
    git = run.header.git
    assert git is not None
    case_ids = set(git.suite_changes.changed_checks).intersection(run.case_indices) - git.accepted_ids
    # If the system is unchanged, an edit to the checks has no drop to hide.
    pairs = [pair for pair in git.base_names.items() if len({git.fingerprints[name] for name in pair}) > 1]
    if not (case_ids and pairs):
        return []
    trials = [
        line
        for line in read_details(path)
        if isinstance(line, TrialDetail)
        and line.case in case_ids
        and line.outcome != "error"
        and line.index < _MAX_TRIALS_PER_CASE
    ]
    inputs_digests = {case.id: case.inputs_digest for case in suite.cases}
    results = base.regrade_trials([(inputs_digests[trial.case], trial) for trial in trials])
    grades: _Grades = defaultdict(list)
    for trial, result in zip(trials, results, strict=True):
        grades[trial.variant, trial.case].append(None if trial.scrubbed else result)
    ordered_ids = [case.id for case in run.cases if case.id in case_ids]
    return [(*pair, case_id) for pair in pairs for case_id in _find_drops(run, *pair, ordered_ids, grades)]


def _find_drops(
    run: Run, head_name: str, base_name: str, case_ids: Sequence[str], grades: _Grades
) -> Iterator[str]:
    assert run.base is not None
    history = run.history.variants.get(head_name)
    gains, losses = [], []
    for case_id in case_ids:
        index = run.case_indices[case_id]
        head_outcomes = [trial.outcome for trial in run.trials[head_name][index] if trial]
        head_grades, base_grades = grades[head_name, case_id], grades[base_name, case_id]
        if None not in head_grades + base_grades:
            if "pass" in head_outcomes and _is_hidden_drop(head_grades, base_grades):
                yield case_id
            continue
        # With no grade under the base's checks, the sign of an inverted check is that only the head passes.
        base_outcomes = {trial.outcome for trial in run.base.trials[base_name][index] if trial}
        if history and (totals := history.base[index]).trial_count and not base_outcomes:
            base_outcomes = {"pass" if 2 * totals.pass_count > totals.trial_count else "fail"}
        if (base_outcomes, set(head_outcomes)) == ({"fail"}, {"pass"}):
            gains.append(case_id)
        elif (base_outcomes, set(head_outcomes)) == ({"pass"}, {"fail"}):
            losses.append(case_id)
    # Noise moves cases in both directions.
    is_significant = stats.mcnemar(len(losses), len(gains)).p_value < run.header.gate.alpha
    if not losses or (is_significant and len(gains) > len(losses)):
        yield from gains


def _is_hidden_drop(head_grades: Sequence[bool | None], base_grades: Sequence[bool | None]) -> bool:
    """Return whether the head's failure rate exceeds the base's by at least 2/3. With no trials, it is 0."""
    head_rate, base_rate = (
        Fraction(grades.count(False), max(1, len(grades))) for grades in (head_grades, base_grades)
    )
    return head_rate - base_rate >= Fraction(2, 3)
