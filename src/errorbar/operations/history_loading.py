"""Load the trial history of a run's base systems, and regrade the outputs whose checks have changed."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from errorbar.engine import CachePolicy, RunMonitor, TrialKey
from errorbar.engine.budget import CostBudget
from errorbar.engine.schedule import close_providers, create_loop_runner
from errorbar.engine.trials import TrialRunner
from errorbar.operations.history_sharing import download_history
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.metrics import build_columns
from errorbar.records.run import TrialDetail
from errorbar.records.settings import RunOptions
from errorbar.records.trial_history import (
    BaseDecline,
    CaseTotals,
    ReplaySource,
    TrialGrade,
    TrialScore,
    VariantHistory,
)
from errorbar.store import StateDirectory
from errorbar.store.trial_history import StoredTrial, SystemTrials, TrialHistory, get_pool_key
from errorbar.suite import Case, ConfiguredSystem, LoadedSuite
from errorbar.version import VERSION

MAX_HISTORY_TRIALS = 30
MAX_POOL_TRIALS = 8
# A manifest lists its first trial under this prefix and the merge base of the run that began the history.
COMMIT_KEY_PREFIX = "commit:"
# After a decline it also lists that trial under this prefix, the old history's commit and the Unix time.
DECLINE_KEY_PREFIX = "decline:"
_DECLINE_NOTICE_S = 14 * 24 * 3600
_MAX_METRIC_TRIALS = 10
# With no history the gate grades about 8 fresh trials per case, so regrading more would not save calls.
_MAX_SLOW_REGRADES_PER_CASE = 6
_MAX_COST_FRACTION = 0.25
_MAX_CONSECUTIVE_ERRORS = 10


class SystemPair(Struct, frozen=True, kw_only=True):
    """The variant names and system fingerprints of the two sides of one comparison."""

    base_variant: str
    head_variant: str
    base_system: str
    head_system: str


class LoadedHistory(Struct, frozen=True, kw_only=True):
    """The history of each pair, and what regrading it cost."""

    variants: dict[str, VariantHistory]
    """By the name of the head variant."""
    regraded_count: int
    judge_calls: int
    judge_cost_usd: float | None
    """`None` if a judge has no price."""


class _RegradeJob(Struct, frozen=True):
    case: Case
    trial: StoredTrial


def open_history(suite: LoadedSuite, monitor: RunMonitor) -> contextlib.closing[TrialHistory]:
    state_directory = StateDirectory(suite.path.parent)
    state_directory.create()
    return contextlib.closing(TrialHistory(state_directory.root, monitor.on_notice))


def compute_grading_key(case: Case) -> str:
    """Return a digest of everything that determines the grade of an answer to `case`."""
    return compute_digest(encode_canonical_json([case.fingerprint, case.allow_truncation, VERSION]))


def identify_comparison(pair: SystemPair, cases: Sequence[Case]) -> tuple[str, list[int]]:
    """Return the key of `pair` on `cases`, and the case indices in a canonical order.

    Neither depends on the order or the ids of `cases`.
    """
    grading_keys = list(map(compute_grading_key, cases))
    identity = [pair.base_system, pair.head_system, sorted(grading_keys)]
    case_order = sorted(range(len(cases)), key=grading_keys.__getitem__)
    return compute_digest(encode_canonical_json(identity)), case_order


def load_history(
    suite: LoadedSuite, pairs: Sequence[SystemPair], monitor: RunMonitor, *, allow_calls: bool = True
) -> LoadedHistory:
    """Return the history of each pair's base system under the checks of `suite`, in its case order.

    Unless `allow_calls` is true, no judge or check program is run, and trials that need one are omitted.
    """
    comparisons = {pair: identify_comparison(pair, suite.cases) for pair in pairs}
    with open_history(suite, monitor) as history:
        systems, comparison_keys = (
            {pair.base_system for pair in pairs},
            {key for key, _ in comparisons.values()},
        )
        download_history(history, systems, comparison_keys, len(suite.cases), monitor.on_notice)
        trials = {pair.base_system: history.read_trials(pair.base_system) for pair in pairs}
        regrader = _Regrader(suite, history, monitor)
        if jobs := _select_regrade_jobs(suite.cases, list(trials.values()), allow_calls):
            regrader.run_jobs(jobs)
        variants = {}
        for pair, (comparison_key, case_order) in comparisons.items():
            grades_by_case = [_list_grades(case, trials[pair.base_system]) for case in suite.cases]
            variants[pair.head_variant] = VariantHistory(
                base=tuple(map(CaseTotals.from_grades, grades_by_case)),
                metrics=tuple(
                    build_columns([grade.metrics for grade in grades[:_MAX_METRIC_TRIALS]])
                    for grades in grades_by_case
                ),
                replay_pools=_list_replay_pools(suite, pair.head_variant, trials[pair.base_system]),
                oldest_commit=get_oldest_commit(trials[pair.base_system]),
                decline=get_recent_decline(trials[pair.base_system]),
                earlier_runs=tuple(
                    replace(run, broken_cases=tuple(sorted(case_order[rank] for rank in run.broken_cases)))
                    for run in history.read_earlier_runs(comparison_key).values()
                ),
            )
    return LoadedHistory(
        variants=variants,
        regraded_count=regrader.regraded_count,
        judge_calls=regrader.judge_calls,
        judge_cost_usd=regrader.judge_cost_usd,
    )


def get_oldest_commit(trials: SystemTrials) -> str | None:
    """Return the commit at which the history `trials` began. A shared history may hold any text."""
    matches = (re.fullmatch(f"{COMMIT_KEY_PREFIX}([0-9a-f]{{40,64}})", key) for key in trials)
    return next((match[1] for match in matches if match), None)


def get_recent_decline(trials: SystemTrials) -> BaseDecline | None:
    """Return the latest decline of the history `trials`, unless its notice has expired."""
    matches = (
        re.fullmatch(f"{DECLINE_KEY_PREFIX}([0-9a-f]{{40,64}}):([0-9]{{1,11}})", key) for key in trials
    )
    declines = [BaseDecline(match[1], int(match[2])) for match in matches if match]
    recent = [decline for decline in declines if abs(time.time() - decline.detected_s) < _DECLINE_NOTICE_S]
    return max(recent, key=lambda decline: decline.detected_s, default=None)


def _list_grades(case: Case, trials: SystemTrials) -> list[TrialGrade]:
    grading_key = compute_grading_key(case)
    grades = [trial.grades.get(grading_key) for trial in trials.get(case.inputs_digest, ())]
    return [grade for grade in grades if grade][:MAX_HISTORY_TRIALS]


def _list_replay_pools(
    suite: LoadedSuite, head_name: str, trials: SystemTrials
) -> tuple[tuple[ReplaySource, ...], ...]:
    """Return the trials that the head may replay for each case, or `()` if there are none.

    `min_pass_rate` and `must_pass` are about the model as it is today. A trial that replays the history
    may be restarted, which would repeat a side effect.
    """
    has_side_effects = any(
        variant.name == head_name
        and isinstance(variant.source, ConfiguredSystem)
        and variant.source.provider.side_effects
        for variant in suite.variants
    )
    if not suite.replay or suite.gate.min_pass_rate is not None or has_side_effects:
        return ()
    pools = tuple(
        tuple(
            ReplaySource(trial.id, TrialScore(grade.passed, grade.score))
            for trial in (() if case.must_pass else trials.get(get_pool_key(case.inputs_digest), ()))
            if trial.has_answer and (grade := trial.grades.get(compute_grading_key(case)))
        )
        for case in suite.cases
    )
    return pools if any(pools) else ()


def _select_regrade_jobs(
    cases: Sequence[Case], histories: Sequence[SystemTrials], allow_calls: bool
) -> list[_RegradeJob]:
    """Return the oldest trials that lack a grade. The selection never depends on their outcomes.

    Jobs are ordered by depth, so that a cost limit leaves every case a similar trial count.
    """
    jobs: list[tuple[int, _RegradeJob]] = []
    for grading_key, case in {compute_grading_key(case): case for case in cases}.items():
        max_count = MAX_HISTORY_TRIALS + MAX_POOL_TRIALS
        if case.is_slow_to_grade:
            max_count = _MAX_SLOW_REGRADES_PER_CASE if allow_calls else 0
        for trials_by_inputs in histories:
            # The replay pool comes first, since one of its trials can save all calls of the case.
            keys = (get_pool_key(case.inputs_digest), case.inputs_digest)
            trials = {trial.id: trial for key in keys for trial in trials_by_inputs.get(key, ())}.values()
            ungraded = [trial for trial in trials if grading_key not in trial.grades]
            graded_count = len(trials) - len(ungraded)
            regradable = (trial for trial in ungraded if trial.has_answer)
            jobs += [
                (depth, _RegradeJob(case, trial))
                for depth, trial in zip(range(graded_count, max_count), regradable, strict=False)
            ]
    return [job for _, job in sorted(jobs, key=lambda entry: entry[0])]


class _Regrader:
    """Grades stored answers with the engine, and stores the new grades."""

    def __init__(self, suite: LoadedSuite, history: TrialHistory, monitor: RunMonitor) -> None:
        # A variant with saved answers and no cases has no system to call.
        self._variant = replace(suite.variants[0], source={})
        self._suite = replace(suite, variants=(self._variant,))
        self._history, self._monitor = history, monitor
        self._answers: dict[TrialKey, TrialDetail] = {}
        self._regraded_trials: list[StoredTrial] = []
        self._consecutive_judge_errors = 0
        self.regraded_count = self.judge_calls = 0
        self.judge_cost_usd: float | None = 0.0

    def run_jobs(self, jobs: Sequence[_RegradeJob]) -> None:
        uses_judges = any(job.case.judges for job in jobs)
        suite = replace(self._suite, cases=(), judges=self._suite.judges if uses_judges else {})
        try:
            with create_loop_runner() as loop:
                loop.run(self._run_workers(suite, iter(enumerate(jobs))))
        finally:
            with self._history.begin_write():
                for trial in self._regraded_trials:
                    self._history.write_grades(trial.id, trial.grades)
        if self.judge_calls:
            self._monitor.on_notice(
                f"Regraded {self.regraded_count:,} stored outputs with {self.judge_calls:,} judge calls, "
                "because their checks changed."
            )

    async def _run_workers(self, suite: LoadedSuite, jobs: Iterator[tuple[int, _RegradeJob]]) -> None:
        cache_policy = CachePolicy(suite, RunOptions(cache="off"), None)
        budget = None
        if suite.max_cost is not None:
            # Reaching this limit is not a notice, because it only shortens the history.
            budget = CostBudget(suite.max_cost * _MAX_COST_FRACTION, suite, cache_policy, RunMonitor())
        runner = TrialRunner(suite, cache_policy, self._monitor, lambda _: None, self._answers, budget)
        workers = asyncio.gather(*(self._run_worker(runner, budget, jobs) for _ in range(suite.concurrency)))
        loop = asyncio.get_running_loop()
        self._monitor.cancel = lambda: loop.call_soon_threadsafe(workers.cancel)
        try:
            await workers
        except asyncio.CancelledError:
            if not self._monitor.interrupted:
                raise
        finally:
            self._monitor.cancel = None
            await close_providers(suite)

    async def _run_worker(
        self, runner: TrialRunner, budget: CostBudget | None, jobs: Iterator[tuple[int, _RegradeJob]]
    ) -> None:
        for index, job in jobs:
            case = job.case
            if self._monitor.interrupted:
                return
            if case.judges and self._consecutive_judge_errors >= _MAX_CONSECUTIVE_ERRORS:
                continue
            if (answer := self._history.read_answer(job.trial.id)) is None:
                continue
            reservation = None
            if budget and case.judges and not (reservation := await budget.reserve(self._variant, case, 0)):
                continue
            trial_key = (self._variant.name, case.id, index)
            self._answers[trial_key] = answer
            trial, cost_usd = await runner.run(self._variant, case, index)
            del self._answers[trial_key]
            if budget and reservation:
                budget.release(reservation, trial, cost_usd)
            self._record_trial(job, trial)

    def _record_trial(self, job: _RegradeJob, trial: TrialDetail) -> None:
        self.judge_calls += trial.judge_calls
        if trial.judge_calls and self.judge_cost_usd is not None:
            cost_usd = trial.judge_cost_usd
            self.judge_cost_usd = None if cost_usd is None else self.judge_cost_usd + cost_usd
        if trial.judge_calls:
            has_failed = trial.outcome == "error"
            self._consecutive_judge_errors = self._consecutive_judge_errors + 1 if has_failed else 0
        if trial.outcome == "error":
            return
        self.regraded_count += 1
        job.trial.grades[compute_grading_key(job.case)] = TrialGrade.from_result(trial)
        self._regraded_trials.append(job.trial)
