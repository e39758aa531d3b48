"""Choose the base trial that each head trial replays, and keep the run's recordings."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from errorbar.engine.monitor import RunMonitor
from errorbar.engine.trial_replay import TrialReplayer, redact_recording
from errorbar.records.replay import TrialRecording, TrialReplay
from errorbar.records.run import Run, TrialDetail, TrialResult
from errorbar.records.trial_history import ReplaySource, TrialGrade
from errorbar.store import StateDirectory
from errorbar.store.recording_spool import RecordingSpool
from errorbar.store.trial_history import TrialHistory
from errorbar.suite import Case, LoadedSuite

type _TrialKey = tuple[str, str, int]

_MANY_ERRORS = 10


class ReplayCoordinator:
    """Couples the head's trials to the base's, by the plan's requests and never by their outcomes.

    A case's k-th head trial without a source in the history replays base trial k, if the plan has requested
    that. Otherwise it replays the next trial of the history's pool. No trial is replayed twice.
    """

    def __init__(
        self, suite: LoadedSuite, run: Run, spool: RecordingSpool, history: TrialHistory | None
    ) -> None:
        assert run.header.git is not None
        self._run, self._spool, self._history, self._secrets = run, spool, history, suite.secrets
        self._base_names = run.header.git.base_names
        self._names_without_pool: set[str] = set()
        self._sources: dict[_TrialKey, TrialReplay] = {}
        self._secret_recordings: dict[_TrialKey, TrialRecording] = {}

    def remove_stale_errors(self) -> dict[_TrialKey, TrialResult]:
        """Remove and return the head's errors on responses from the history, if there are many.

        The head may follow a change in the model's output, so those trials run again live. A frequent crash
        will recur there. A rare one might not, so it is kept.
        """
        removed = {}
        for name, cases in self._run.trials.items() if self._history else ():
            stale_trials = [
                (case_index, index, trial)
                for case_index, trials in enumerate(cases)
                for index, trial in enumerate(trials)
                if trial and trial.replay and trial.replay.is_stale
            ]
            errors = [entry for entry in stale_trials if entry[2].outcome == "error"]
            if len(errors) >= _MANY_ERRORS or 2 * len(errors) > len(stale_trials):
                self._names_without_pool.add(name)
                for case_index, index, trial in errors:
                    cases[case_index][index] = None
                    removed[name, self._run.cases[case_index].id, index] = replace(trial, failed_attempts=0)
        return removed

    def assign_sources(self, targets: Mapping[str, Sequence[int]]) -> None:
        """Choose the source of each head trial that `targets` requests and that has not run."""
        assert self._run.base is not None
        self._sources.clear()
        for name in self._run.trials.keys() & self._base_names.keys():
            base_name = self._base_names[name]
            rows = zip(self._run.trials[name], self._run.base.trials[base_name], strict=True)
            for case_index, (trials, base_trials) in enumerate(rows):
                missing_count = targets[name][case_index] - len(trials)
                if missing_count <= 0 and None not in trials:
                    continue
                sources = _choose_sources(
                    [*trials, *[None] * missing_count],
                    max(targets[base_name][case_index], len(base_trials)),
                    self._get_pool(name, case_index),
                )
                case_id = self._run.cases[case_index].id
                self._sources.update(((name, case_id, index), source) for index, source in sources)

    def _get_pool(self, name: str, case_index: int) -> Sequence[ReplaySource]:
        history = self._run.history.variants.get(name)
        if history is None or not history.replay_pools or name in self._names_without_pool:
            return ()
        return history.replay_pools[case_index]

    def get_base_key(self, trial_key: _TrialKey) -> _TrialKey | None:
        """Return the trial of this run that must finish before the head trial `trial_key` starts."""
        source = self._sources.get(trial_key)
        if source is None or source.source != "base":
            return None
        return self._base_names[trial_key[0]], trial_key[1], source.source_index

    def begin_trial(self, name: str, case: Case, index: int) -> TrialReplayer:
        """Return the replayer of a trial. If the trial is restarted, it has no source."""
        assert self._run.base is not None
        base_key, case_index = self.get_base_key((name, case.id, index)), self._run.case_indices[case.id]
        source = self._sources.pop((name, case.id, index), None)
        if source is None:
            return TrialReplayer(case)
        if base_key is None:
            assert self._history is not None
            pooled = self._get_pool(name, case_index)[source.source_index]
            return TrialReplayer(case, source, self._history.read_recording(pooled.trial_id), pooled.grade)
        recording = self._secret_recordings.pop(base_key, None) or self._spool.read_recording(base_key)
        base_trials = self._run.base.trials[base_key[0]][case_index]
        result = base_trials[source.source_index] if source.source_index < len(base_trials) else None
        grade = TrialGrade.from_result(result) if result and result.outcome != "error" else None
        return TrialReplayer(case, source, recording, grade)

    def store_recording(self, trial: TrialDetail, replayer: TrialReplayer) -> None:
        if (recording := replayer.build_recording(trial)) is None:
            return
        trial_key = (trial.variant, trial.case, trial.index)
        if redacted := redact_recording(recording, self._secrets):
            self._spool.write_recording(trial_key, redacted)
        elif trial.variant not in self._run.trials:
            # Resampling only the responses that leak a secret would make the head look better.
            self._secret_recordings[trial_key] = recording


def _choose_sources(
    trials: Sequence[TrialResult | None], base_count: int, pool: Sequence[ReplaySource]
) -> Iterator[tuple[int, TrialReplay]]:
    """Yield the index and the source of each unfinished trial of one case that can have a source."""
    pool_replays = [
        trial.replay for trial in trials if trial and trial.replay and trial.replay.source == "history"
    ]
    if not all(replay.calls for replay in pool_replays):
        # A trial with a source in the pool is in no pair, so further misses would waste live calls.
        pool = ()
    used_indices = {replay.source_index for replay in pool_replays}
    pool_indices = (index for index in range(len(pool)) if index not in used_indices)
    base_index = 0
    for index, trial in enumerate(trials):
        if trial is not None:
            base_index += not (trial.replay and trial.replay.source == "history")
        elif base_index < base_count:
            yield index, TrialReplay(source="base", source_index=base_index)
            base_index += 1
        elif (pool_index := next(pool_indices, None)) is not None:
            grade = pool[pool_index].grade
            yield index, TrialReplay(source="history", source_index=pool_index, source_grade=grade)


@contextlib.contextmanager
def open_replay(suite: LoadedSuite, run: Run, monitor: RunMonitor) -> Iterator[ReplayCoordinator | None]:
    """Yield the coordinator of a run against git, or `None` if the run does not replay."""
    if run.header.git is None or not suite.replay:
        yield None
        return
    state_root = StateDirectory(suite.path.parent).root
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(contextlib.closing(RecordingSpool(state_root, run.header.id)))
        history = None
        if any(variant.replay_pools for variant in run.history.variants.values()):
            history = stack.enter_context(contextlib.closing(TrialHistory(state_root, monitor.on_notice)))
        yield ReplayCoordinator(suite, run, spool, history)
