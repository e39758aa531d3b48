"""Describe what each head trial replayed, in the form that the paired gate reads."""

from collections.abc import Sequence

import numpy as np

from errorbar.records.run import TrialResult
from errorbar.records.trial_history import TrialGrade
from errorbar.stats.gate import ReplayFlag
from errorbar.stats.validation import Counts

type _Trials = Sequence[TrialResult | None]


def collect_replay_flags(base_trials: Sequence[_Trials], head_trials: Sequence[_Trials]) -> Counts | None:
    """Return the `ReplayFlag` bits of the head's trials as cases × trials, or `None` if none had a source."""
    entries = [
        (row, column, _compute_flags(trial, base_trials[row]))
        for row, trials in enumerate(head_trials)
        for column, trial in enumerate(trials)
        if trial and trial.replay
    ]
    if not entries:
        return None
    flags = np.zeros((len(head_trials), max(map(len, head_trials))), np.int64)
    rows, columns, values = zip(*entries, strict=True)
    flags[rows, columns] = values
    return flags


def _compute_flags(trial: TrialResult, base_trials: _Trials) -> int:
    replay = trial.replay
    assert replay is not None
    flags = int(ReplayFlag.HAS_SOURCE)
    if replay.source == "history":
        flags |= ReplayFlag.STALE
    if replay.calls:
        flags |= ReplayFlag.HAS_REPLAYED
    if replay.is_identical:
        return flags | ReplayFlag.UNTOUCHED
    source_grade = replay.source_grade
    if replay.source == "base" and replay.source_index < len(base_trials):
        source = base_trials[replay.source_index]
        source_grade = TrialGrade.from_result(source) if source and source.outcome != "error" else None
    # Other code may format the same responses differently, which does not matter if the grade is equal.
    if replay.calls and not replay.live_calls and source_grade and trial.outcome != "error":
        grade = TrialGrade.from_result(trial)
        if (grade.passed, grade.score) == (source_grade.passed, source_grade.score):
            flags |= ReplayFlag.UNTOUCHED
    return flags
