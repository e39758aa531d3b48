"""Add a finished run's eligible trials and its evidence to the trial history."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.base_drift import find_drift_decision
from errorbar.engine import RunMonitor
from errorbar.operations.history_loading import (
    COMMIT_KEY_PREFIX,
    DECLINE_KEY_PREFIX,
    MAX_HISTORY_TRIALS,
    MAX_POOL_TRIALS,
    SystemPair,
    compute_grading_key,
    get_oldest_commit,
    identify_comparison,
    open_history,
)
from errorbar.operations.history_sharing import share_recorded_history
from errorbar.records.run import Run, TrialDetail
from errorbar.records.trial_history import BaseDecline, EarlierRun, TrialGrade
from errorbar.store import StateDirectory, read_details
from errorbar.store.recording_spool import RecordingSpool
from errorbar.store.trial_history import (
    StoredTrial,
    TrialHistory,
    compute_trial_id,
    get_pool_key,
)
from errorbar.suite import Case, LoadedSuite


class PairOutcome(Struct, frozen=True, kw_only=True):
    """What the gate concluded about one pair of systems. Counts and indices follow the run's case order."""

    pair: SystemPair
    eligible_base_counts: Sequence[int]
    eligible_head_counts: Sequence[int]
    """The number of each case's leading trials that were requested before any of their outcomes was known."""
    is_regression: bool = False
    has_drifted: bool = False
    head_inherits_history: bool = False
    stale_cases: Sequence[int] = ()
    """The cases whose history the head does not inherit."""
    evidence: Sequence[EarlierRun] = ()
    """At most one for each measure."""


class _NewTrial(Struct, frozen=True, kw_only=True):
    stored: StoredTrial
    is_eligible: bool
    """Whether the trial may count toward its system's rate."""
    is_coupled: bool
    """Whether the trial shares a response with a trial of the base, and so is not independent of it."""
    is_identical: bool
    has_recording: bool


type _NewTrials = dict[str, list[_NewTrial]]
"""A variant's trials by the digest of the case's inputs, in index order."""


def record_history(
    suite: LoadedSuite, run: Run, run_path: Path, outcomes: Sequence[PairOutcome], monitor: RunMonitor
) -> None:
    """Store the eligible trials and the evidence of `run` atomically. A second call adds no duplicate."""
    cases_by_id = {case.id: case for case in suite.cases}
    cases = [cases_by_id[case.id] for case in run.cases]
    comparisons = {outcome.pair: identify_comparison(outcome.pair, cases) for outcome in outcomes}
    systems = {system for pair in comparisons for system in (pair.base_system, pair.head_system)}
    comparison_keys = {key for key, _ in comparisons.values()}
    with (
        open_history(suite, monitor) as history,
        share_recorded_history(history, systems, comparison_keys, run.header.id, monitor.on_notice),
        history.begin_write(),
        contextlib.closing(RecordingSpool(StateDirectory(suite.path.parent).root, run.header.id)) as spool,
    ):
        new_trials = _write_eligible_trials(history, spool, run, run_path, cases, outcomes)
        for outcome in outcomes:
            pair = outcome.pair
            _update_manifests(
                history,
                cases,
                outcome,
                new_trials[pair.base_variant],
                new_trials[pair.head_variant],
                run.header.git.commit if run.header.git else None,
                _get_decline(run, pair.head_variant),
            )
            for evidence in outcome.evidence:
                comparison_key, case_order = comparisons[pair]
                broken_cases = set(evidence.broken_cases)
                ranks = tuple(rank for rank, index in enumerate(case_order) if index in broken_cases)
                history.write_earlier_run(
                    comparison_key,
                    f"{run.header.id}:{evidence.measure}",
                    replace(evidence, broken_cases=ranks),
                )
        history.evict_rows()


def _get_decline(run: Run, head_name: str) -> BaseDecline | None:
    """Return the decline of the base that `run` found, or else the one that it inherited."""
    if (history := run.history.variants.get(head_name)) is None:
        return None
    decision = find_drift_decision(run, head_name)
    if decision and (decision.base_drift or 0) < 0 and history.oldest_commit:
        return BaseDecline(history.oldest_commit, int(time.time()))
    return history.decline


def _write_eligible_trials(
    history: TrialHistory,
    spool: RecordingSpool,
    run: Run,
    run_path: Path,
    cases: Sequence[Case],
    outcomes: Sequence[PairOutcome],
) -> dict[str, _NewTrials]:
    """Copy the eligible trials from the run file, whose secrets are redacted. Return them by variant."""
    eligible: dict[str, tuple[PairOutcome, Sequence[int]]] = {}
    for outcome in outcomes:
        pair = outcome.pair
        eligible[pair.base_variant] = (outcome, outcome.eligible_base_counts)
        # A regression between equal fingerprints comes from a change that the fingerprint does not cover.
        if not (outcome.is_regression and pair.head_system == pair.base_system):
            eligible[pair.head_variant] = (outcome, outcome.eligible_head_counts)
    indexed_trials: list[tuple[int, str, str, _NewTrial]] = []
    for trial in read_details(run_path):
        if not isinstance(trial, TrialDetail) or trial.variant not in eligible:
            continue
        outcome, counts = eligible[trial.variant]
        case_index, replay = run.case_indices[trial.case], trial.replay
        if trial.outcome == "error" or trial.replayed or trial.regrade:
            continue
        is_eligible = trial.index < min(counts[case_index], MAX_HISTORY_TRIALS)
        # A case's first replayed trial keeps the head's pool warm, even if the gate does not count it.
        if not (is_eligible or (replay and not trial.index)):
            continue
        if replay and replay.is_stale and outcome.has_drifted:
            continue
        case = cases[case_index]
        new_trial = _write_trial(history, spool, run, outcome.pair, case, trial, is_eligible=is_eligible)
        indexed_trials.append((trial.index, trial.variant, case.inputs_digest, new_trial))
    new_trials: dict[str, _NewTrials] = defaultdict(dict)
    # The file is in completion order, which can depend on the outcome.
    for _, variant, inputs_digest, new_trial in sorted(indexed_trials, key=lambda entry: entry[0]):
        new_trials[variant].setdefault(inputs_digest, []).append(new_trial)
    return new_trials


def _write_trial(
    history: TrialHistory,
    spool: RecordingSpool,
    run: Run,
    pair: SystemPair,
    case: Case,
    trial: TrialDetail,
    *,
    is_eligible: bool,
) -> _NewTrial:
    def compute_sample_id(variant: str, index: int) -> int:
        # Trials with the same seed are not independent, so they share an id.
        seed = case.derive_seed(run.header.seed, index)
        system = pair.base_system if variant == pair.base_variant else pair.head_system
        sample = (run.header.id, variant, case.id, index) if seed is None else seed
        return compute_trial_id(system, case.inputs_digest, sample)

    replay, source_id = trial.replay, None
    if replay and replay.is_stale:
        pool = run.history.variants[trial.variant].replay_pools[run.case_indices[case.id]]
        source_id = pool[replay.source_index].trial_id
    # Whether a verdict is shared depends on the output, so every judged trial counts as coupled.
    elif replay and replay.source == "base" and (replay.calls or case.judges):
        source_id = compute_sample_id(pair.base_variant, replay.source_index)
    grades = {compute_grading_key(case): TrialGrade.from_result(trial)}
    is_identical = replay is not None and replay.is_identical
    if source_id is not None and replay and replay.is_stale and is_identical and not trial.judge_calls:
        stored, has_recording = StoredTrial(source_id, grades, has_answer=True), True
    else:
        trial_id = (
            compute_sample_id(trial.variant, trial.index)
            if source_id is None
            else _derive_id(pair, source_id)
        )
        answer = _strip_grading(trial)
        stored, has_recording = StoredTrial(trial_id, grades, answer is not None), False
        history.write_trial(trial_id, grades, answer)
        recording = spool.read_recording((trial.variant, trial.case, trial.index))
        if answer and recording and recording.calls:
            has_recording = history.write_recording(trial_id, answer, recording)
    return _NewTrial(
        stored=stored,
        is_eligible=is_eligible,
        is_coupled=source_id is not None,
        is_identical=is_identical,
        has_recording=has_recording,
    )


def _derive_id(pair: SystemPair, source_id: int) -> int:
    """Return the id of the head's replay of the trial `source_id`, which is the same in every run."""
    return compute_trial_id(pair.head_system, source_id)


def _update_manifests(
    history: TrialHistory,
    cases: Sequence[Case],
    outcome: PairOutcome,
    new_base_trials: _NewTrials,
    new_head_trials: _NewTrials,
    base_commit: str | None,
    decline: BaseDecline | None,
) -> None:
    """Extend the base's history, and derive the history that the head will have as a base."""
    pair = outcome.pair
    is_same_system = pair.head_system == pair.base_system
    base = {} if outcome.has_drifted else history.read_trials(pair.base_system)
    head = {} if outcome.has_drifted else history.read_trials(pair.head_system)
    stale_inputs = {cases[index].inputs_digest for index in outcome.stale_cases}
    grading_keys: dict[str, set[str]] = {}
    for case in cases:
        grading_keys.setdefault(case.inputs_digest, set()).add(compute_grading_key(case))
    for inputs_digest, keys in grading_keys.items():
        new_base, new_head = new_base_trials.get(inputs_digest, []), new_head_trials.get(inputs_digest, [])
        base_trials = base[inputs_digest] = _select_oldest_trials(
            [*base.get(inputs_digest, ()), *(trial.stored for trial in new_base)], keys
        )
        pool_key = get_pool_key(inputs_digest)
        base_ids = {trial.id for trial in base_trials}
        own_trials = [trial for trial in head.get(inputs_digest, ()) if trial.id not in base_ids]
        added_trials = [trial for trial in new_head if trial.is_eligible]
        if is_inherited := outcome.head_inherits_history and inputs_digest not in stale_inputs:
            # A replay must not count beside the trial that it replays.
            source_ids = base_ids.union(trial.id for trial in base.get(pool_key, ()))
            replay_ids = {_derive_id(pair, source_id) for source_id in source_ids}
            own_trials = [trial for trial in own_trials if trial.id not in replay_ids]
            added_trials = [trial for trial in added_trials if not trial.is_coupled]
        head[inputs_digest] = _select_oldest_trials(
            [*(base_trials if is_inherited else ()), *own_trials, *(trial.stored for trial in added_trials)],
            keys,
        )
        base[pool_key] = _extend_pool(new_base, base.get(pool_key, ()))
        if is_same_system or (new_head and all(trial.is_identical for trial in new_head)):
            # A replay stands for its source, because it may add the verdict of a new judge.
            new_ids = {trial.stored.id for trial in new_head if trial.has_recording}
            head[pool_key] = _extend_pool(
                new_head, (trial for trial in base[pool_key] if _derive_id(pair, trial.id) not in new_ids)
            )
        elif new_head:
            head[pool_key] = _extend_pool(new_head, ())
    if commit := get_oldest_commit(base) or base_commit:
        commit_key = COMMIT_KEY_PREFIX + commit
        base[commit_key] = next((base[digest][:1] for digest in grading_keys if base[digest]), [])
        if outcome.head_inherits_history:
            head = {key: trials for key, trials in head.items() if not key.startswith(COMMIT_KEY_PREFIX)}
            head[commit_key] = base[commit_key]
    if decline:
        # The drift discards the history, so without this key only one build would report the decline.
        decline_key = f"{DECLINE_KEY_PREFIX}{decline.oldest_commit}:{decline.detected_s}"
        for manifest in (base, head):
            manifest[decline_key] = next((manifest[key][:1] for key in grading_keys if manifest[key]), [])
    history.write_manifest(pair.base_system, base)
    if not (is_same_system and outcome.is_regression):
        history.write_manifest(pair.head_system, head)


def _extend_pool(new_trials: Iterable[_NewTrial], pool: Iterable[StoredTrial]) -> list[StoredTrial]:
    trials = [*(trial.stored for trial in new_trials if trial.has_recording), *pool]
    return list({trial.id: trial for trial in trials}.values())[:MAX_POOL_TRIALS]


def _select_oldest_trials(trials: Iterable[StoredTrial], grading_keys: Collection[str]) -> list[StoredTrial]:
    """Keep the oldest trials that have a grade under `grading_keys`, and as many that do not.

    A sliding window would follow a series of small drops, and never show their sum.
    """
    selected: dict[int, StoredTrial] = {}
    counts = {True: 0, False: 0}
    for trial in trials:
        is_graded = any(key in trial.grades for key in grading_keys)
        if trial.id not in selected and counts[is_graded] < MAX_HISTORY_TRIALS:
            selected[trial.id] = trial
            counts[is_graded] += 1
    return list(selected.values())


def _strip_grading(trial: TrialDetail) -> TrialDetail | None:
    """Return `trial` without its grading, or `None` if redaction changed its answer.

    Every other field is kept, so a field that is added to `TrialDetail` is stored too.
    """
    if trial.scrubbed:
        return None
    return replace(
        trial,
        reason="",
        checks=(),
        labels=None,
        bills=(),
        replay=None,
        judge_calls=0,
        judge_usage=None,
        judge_cost_usd=None,
    )
