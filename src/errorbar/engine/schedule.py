"""Run the trials that a sampling plan requests, and stop a variant if all of its trials are errors."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

import uvloop

from errorbar.analysis import SamplingPlan
from errorbar.analysis.shards import is_in_shard
from errorbar.engine.budget import CostBudget
from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.replay import ReplayCoordinator, open_replay
from errorbar.engine.trials import TrialKey, TrialRunner
from errorbar.providers.capture.installation import stop_counting_calls
from errorbar.records.run import Run, TrialDetail, TrialResult
from errorbar.store import RunWriter
from errorbar.suite import Case, LoadedSuite, Variant
lazy from errorbar.engine.cluster.dispatch import ClusterSession, TrialDispatcher

type _Runner = TrialRunner | TrialDispatcher

# Cache hits and local checks never await, so a worker must yield for an interrupt to be handled.
_TRIALS_PER_YIELD = 64

_PendingTrial = tuple[Variant, Case, int]
_PendingTrials = Iterator[_PendingTrial]


def execute_plan(
    suite: LoadedSuite,
    run: Run,
    plan: SamplingPlan,
    cache_policy: CachePolicy,
    writer: RunWriter,
    monitor: RunMonitor,
    ungraded: Mapping[TrialKey, TrialDetail],
    cluster: ClusterSession | None = None,
) -> None:
    """Add trials to `run` and its file until `plan` requests no more, or `monitor` is interrupted."""

    def write_trial(trial: TrialDetail) -> None:
        writer.write([trial])

    if run.header.options.shard:
        plan = _plan_first_round
    has_cost_limit = suite.max_cost is not None and not cache_policy.offline
    budget = CostBudget(suite.max_cost or 0, suite, cache_policy, monitor) if has_cost_limit else None
    if cluster:
        dispatcher = TrialDispatcher(
            cluster.pool, suite, cache_policy, monitor, write_trial, ungraded, budget
        )
        scheduler = _TrialScheduler(suite, run, dispatcher, monitor, budget)
        cluster.loop.run(_run_until_interrupted(suite, scheduler, plan, monitor))
        cluster.loop.run(cluster.pool.stop())
    else:
        with open_replay(suite, run, monitor) as replay, create_loop_runner() as loop:
            runner = TrialRunner(suite, cache_policy, monitor, write_trial, ungraded, budget, replay=replay)
            scheduler = _TrialScheduler(suite, run, runner, monitor, budget, replay)
            loop.run(_run_until_interrupted(suite, scheduler, plan, monitor))


def create_loop_runner() -> asyncio.Runner:
    return asyncio.Runner(loop_factory=uvloop.new_event_loop)


async def close_providers(suite: LoadedSuite) -> None:
    stop_counting_calls()
    for system in suite.systems:
        with contextlib.suppress(OSError):
            await system.provider.close()


def _plan_first_round(run: Run) -> Mapping[str, Sequence[int]]:
    """Return a shard's trial counts. Later rounds of a gate depend on the results of every shard."""
    return run.planned_trials_of_both_sides


async def _run_until_interrupted(
    suite: LoadedSuite, scheduler: _TrialScheduler, plan: SamplingPlan, monitor: RunMonitor
) -> None:
    loop = asyncio.get_running_loop()
    rounds_task = loop.create_task(scheduler.run_rounds(plan))
    monitor.cancel = lambda: loop.call_soon_threadsafe(rounds_task.cancel)
    try:
        await rounds_task
    except asyncio.CancelledError:
        if not monitor.interrupted:
            raise
    except ExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
    finally:
        monitor.cancel = None
        await close_providers(suite)


class _TrialScheduler:
    """Runs each round of a plan's trials concurrently."""

    def __init__(
        self,
        suite: LoadedSuite,
        run: Run,
        runner: _Runner,
        monitor: RunMonitor,
        budget: CostBudget | None,
        replay: ReplayCoordinator | None = None,
    ) -> None:
        self._suite, self._run, self._runner = suite, run, runner
        self._monitor, self._budget, self._replay = monitor, budget, replay
        self._waiting_trials: dict[TrialKey, list[_PendingTrial]] = {}
        """For each running trial: itself, then the head trials that wait to replay it."""
        self._fail_fast = FailFastPolicy(monitor)
        self._previous_results: dict[TrialKey, TrialResult] = {}

    async def run_rounds(self, plan: SamplingPlan) -> None:
        self._requeue_errors()
        monitor, fail_fast = self._monitor, self._fail_fast
        while not self._is_stopped():
            if self._replay:
                self._previous_results |= self._replay.remove_stale_errors()
            targets = plan(self._run)
            pending_count = sum(1 for _ in self._iter_pending_trials(targets))
            if not pending_count:
                return
            monitor.planned_count = monitor.completed_count + pending_count
            if self._replay:
                self._replay.assign_sources(targets)
            if fail_fast.variants_to_probe:
                await self._probe_variant(min(fail_fast.variants_to_probe), targets)
            else:
                pending_trials = takewhile(
                    lambda _: not fail_fast.variants_to_probe, self._iter_pending_trials(targets)
                )
                await self._run_trials(pending_trials, pending_count)

    def _is_stopped(self) -> bool:
        return self._monitor.interrupted or (self._budget is not None and self._budget.is_closed)

    def _requeue_errors(self) -> None:
        """Requeue a resumed run's infrastructure errors. Its failures and system errors are final."""
        for name, cases in self._run.trials_of_both_sides.items():
            for case, trials in zip(self._run.cases, cases, strict=True):
                for index, trial in enumerate(trials):
                    if trial is None:
                        continue
                    self._fail_fast.record_resumed_trial(name, trial)
                    if trial.outcome == "error" and self._runner.should_retry((name, case.id, index), trial):
                        self._previous_results[name, case.id, index], trials[index] = trial, None
                    else:
                        self._monitor.record_trial(trial)

    def _iter_pending_trials(self, targets: Mapping[str, Sequence[int]]) -> _PendingTrials:
        pending_trials, stopped = (
            _interleave_trials(self._suite, self._run, targets),
            self._fail_fast.stopped_variants,
        )
        return (item for item in pending_trials if item[0].name not in stopped) if stopped else pending_trials

    async def _probe_variant(self, variant_name: str, targets: Mapping[str, Sequence[int]]) -> None:
        remaining = [item for item in self._iter_pending_trials(targets) if item[0].name == variant_name]
        probe = select_probe_trials(remaining)
        await self._run_trials(iter(probe), len(probe))
        if not self._is_stopped():
            self._fail_fast.finish_probe(variant_name, len(remaining) - len(probe))

    async def _run_trials(self, pending_trials: _PendingTrials, trial_count: int) -> None:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(trial_count, self._suite.concurrency)):
                workers.create_task(self._run_worker(pending_trials))

    async def _run_worker(self, pending_trials: _PendingTrials) -> None:
        for item in pending_trials:
            variant, case, index = item
            trial_key = (variant.name, case.id, index)
            base_key = self._replay.get_base_key(trial_key) if self._replay else None
            if base_key and base_key in self._waiting_trials:
                self._waiting_trials[base_key].append(item)
                continue
            self._waiting_trials[trial_key] = queue = [item]
            for queued_item in queue:
                if not await self._run_trial(*queued_item):
                    return
            del self._waiting_trials[trial_key]

    async def _run_trial(self, variant: Variant, case: Case, index: int) -> bool:
        """Run and record one trial, or return `False` if `max_cost` does not allow it."""
        budget, monitor, reservation = self._budget, self._monitor, None
        if budget and not (reservation := await budget.reserve(variant, case, index)):
            return False
        previous_result = self._previous_results.pop((variant.name, case.id, index), None)
        trial, cost_usd = await self._runner.run(variant, case, index, previous_result)
        if budget and reservation:
            budget.release(reservation, trial, cost_usd)
        self._run.set_result(variant.name, case.id, index, trial.to_result())
        self._fail_fast.record_trial(variant.name, trial)
        monitor.record_trial(trial)
        if monitor.completed_count % _TRIALS_PER_YIELD == 0:
            await asyncio.sleep(0)
        return True


def _interleave_trials(suite: LoadedSuite, run: Run, targets: Mapping[str, Sequence[int]]) -> _PendingTrials:
    """Yield pending trials, alternating variants on each case so that provider drift affects all equally.

    The base's variants come first, because the head's replay them.
    """
    trials_by_variant = run.trials_of_both_sides
    columns = [
        (variant, targets[variant.name], trials_by_variant[variant.name])
        for variant in sorted(suite.variants, key=lambda variant: variant.name in run.trials)
    ]
    max_trial_counts = [max(counts) for counts in zip(*targets.values(), strict=True)]
    shard = run.header.options.shard
    case_indexes: Sequence[int] = range(len(suite.cases))
    for index in range(max(max_trial_counts)):
        case_indexes = [case_index for case_index in case_indexes if max_trial_counts[case_index] > index]
        for case_index in case_indexes:
            if shard and not is_in_shard(shard, case_index, index):
                continue
            for variant, counts, trials in columns:
                results = trials[case_index]
                if index < counts[case_index] and (index >= len(results) or results[index] is None):
                    yield variant, suite.cases[case_index], index


_ERRORS_BEFORE_PROBE = 10
_PROBE_TRIALS = 20


class FailFastPolicy:
    """Stops a variant if all of its trials are errors.

    Cases are often sorted by topic, so errors in the first trials only trigger a probe of the rest.
    """

    def __init__(self, monitor: RunMonitor) -> None:
        self._monitor = monitor
        self._answered_variants: set[str] = set()
        self._error_counts: Counter[str] = Counter()
        self.stopped_variants: set[str] = set()
        self.variants_to_probe: set[str] = set()
        """Variants that must be probed before more of their trials run."""

    def record_trial(self, variant: str, trial: TrialResult) -> None:
        if variant in self._answered_variants:
            return
        if trial.outcome != "error" or trial.digest is not None:
            self._answered_variants.add(variant)
            self.variants_to_probe.discard(variant)
        elif trial.calls:
            self._error_counts[variant] += 1
            if self._error_counts[variant] >= _ERRORS_BEFORE_PROBE:
                self.variants_to_probe.add(variant)

    def record_resumed_trial(self, variant: str, trial: TrialResult) -> None:
        """Record a trial of a resumed run. Errors are not counted, as their cause may have been fixed."""
        if trial.outcome != "error" or trial.digest is not None:
            self._answered_variants.add(variant)

    def finish_probe(self, variant: str, remaining_count: int) -> None:
        if variant not in self.variants_to_probe:
            return
        self.variants_to_probe.remove(variant)
        self.stopped_variants.add(variant)
        if remaining_count:
            self._monitor.on_notice(
                f"Stopped calling {variant}: all {self._error_counts[variant]:,} trials so far ended in an "
                f"error, including a sample from the whole suite. {remaining_count:,} were not run."
            )


def select_probe_trials[T](remaining: Sequence[T]) -> Sequence[T]:
    """Return evenly spaced items of `remaining`, ending with the last."""
    count = min(len(remaining), _PROBE_TRIALS)
    return [remaining[(index + 1) * len(remaining) // count - 1] for index in range(count)]
