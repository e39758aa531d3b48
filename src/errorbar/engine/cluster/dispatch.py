"""Dispatch trials to workers, enforce the run's limits on their calls, and handle lost workers."""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from errorbar.engine.attribution import CAUSE_INTERRUPTED, is_retryable
from errorbar.engine.budget import CostBudget, create_attempt_cost, get_attempt_costs
from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.cluster.protocol import (
    AcquireSlot,
    CacheGet,
    CachePut,
    CacheResult,
    CallCompleted,
    CallFailed,
    Envelope,
    PermitGranted,
    ProtocolMessage,
    RequestCall,
    StartTrial,
    TrialFinished,
    WriteTrial,
)
from errorbar.engine.limits import FixedRateLimiter, is_in_process
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.retry import RetryingCaller, UsageCounter
from errorbar.engine.trials import TrialKey, TrialRunner
from errorbar.providers import Provider, ProviderError
from errorbar.records.exchange import Request, Response
from errorbar.records.run import TrialDetail, TrialResult
from errorbar.suite import Case, ConfiguredSystem, LoadedSuite, Variant
lazy from errorbar.engine.cluster.worker_pool import WorkerConnection, WorkerPool

# A trial that crashes its machine would otherwise be rescheduled indefinitely.
_MAX_WORKER_LOSSES = 3

_SIDE_EFFECT_REASON = (
    "its worker was lost after this call was sent, and it has side effects. --resume --resend sends it again"
)


class ClusterSession(Struct, frozen=True):
    """A pool of workers that have loaded the suite, and the event loop that communicates with them."""

    pool: WorkerPool
    loop: asyncio.Runner


class _TrialAttempt:
    """The state of one attempt at a trial on one worker."""

    def __init__(self, counter: UsageCounter) -> None:
        self.counter, self.judge_counter = counter, UsageCounter()
        self.written_trial: TrialDetail | None = None
        self.finished: TrialFinished | None = None


class TrialDispatcher:
    """Runs trials on cluster workers, with the interface of `TrialRunner`."""

    def __init__(
        self,
        pool: WorkerPool,
        suite: LoadedSuite,
        cache_policy: CachePolicy,
        monitor: RunMonitor,
        write_trial: Callable[[TrialDetail], None],
        ungraded: Mapping[TrialKey, TrialDetail],
        budget: CostBudget | None,
    ) -> None:
        self._pool, self._write_trial, self._ungraded = pool, write_trial, ungraded
        self._local_runner = TrialRunner(suite, cache_policy, monitor, write_trial, ungraded)
        self._systems, self._call_limiter = suite.systems, RemoteCallLimiter(suite, monitor, budget)
        # These share one cache, and a worker requests only what its own policy allows.
        self._caches = [*cache_policy.by_variant.values(), *cache_policy.by_role.values()]
        sources = [(variant.source, cache_policy.by_variant.get(variant.name)) for variant in suite.variants]
        sources += [(judge, cache_policy.by_role[role]) for role, judge in suite.judges.items()]
        self._writable_cache = next(
            (cache for source, cache in sources if isinstance(source, ConfiguredSystem) and source.cacheable),
            None,
        )

    def should_retry(self, trial_key: TrialKey, error: TrialResult) -> bool:
        return self._local_runner.should_retry(trial_key, error)

    async def run(
        self, variant: Variant, case: Case, index: int, previous_result: TrialResult | None
    ) -> tuple[TrialDetail, float | None]:
        """Run a trial as `TrialRunner.run` does. If its worker is lost, retry it as `--resume` would."""
        trial_key, total_counter = (variant.name, case.id, index), UsageCounter()
        start_message = StartTrial(*trial_key, previous_result, self._ungraded.get(trial_key))
        has_side_effects = (
            isinstance(variant.source, ConfiguredSystem) and variant.source.provider.side_effects
        )
        reason, system_error = f"its worker was lost {_MAX_WORKER_LOSSES} times", False
        for _ in range(_MAX_WORKER_LOSSES):
            worker = await self._pool.select_worker()
            attempt = await self._run_attempt(worker, variant, start_message)
            if attempt.finished and attempt.written_trial:
                total_counter.add_usage(None, attempt.finished.cost_usd)
                return attempt.written_trial, total_counter.cost_usd
            for counter in (attempt.counter, attempt.judge_counter):
                total_counter.add_usage(None, counter.cost_usd)
            written_trial = attempt.written_trial
            if written_trial and not is_retryable(
                written_trial, is_app=attempt.counter.is_app, has_answer=not written_trial.scrubbed
            ):
                return written_trial, total_counter.cost_usd
            start_message = _build_retry_message(start_message, attempt)
            if has_side_effects and attempt.counter.calls and not start_message.ungraded:
                reason = _SIDE_EFFECT_REASON
                break
            if worker.crashed:
                # Retrying would keep only the answers for which the system did not crash.
                reason = f"it was running on {worker.address} when {worker.loss_reason}"
                # Only a system that runs inside the worker process can crash it.
                in_process = isinstance(variant.source, ConfiguredSystem) and is_in_process(
                    variant.source.provider
                )
                system_error = (
                    in_process
                    and attempt.counter.is_app
                    and attempt.counter.calls > 0
                    and not start_message.ungraded
                )
                break
        previous_result = start_message.previous_result or TrialResult(outcome="error")
        trial = replace(
            start_message.ungraded
            or TrialDetail(variant=variant.name, case=case.id, index=index, outcome="error"),
            reason=reason,
            calls=sum(attempt_cost.calls for attempt_cost in previous_result.bills),
            failed_attempts=previous_result.failed_attempts + system_error,
            retried_errors=previous_result.retried_errors,
            system_error=system_error,
            bills=previous_result.bills,
        )
        self._write_trial(trial)
        return trial, total_counter.cost_usd

    async def _run_attempt(
        self, worker: WorkerConnection, variant: Variant, start_message: StartTrial
    ) -> _TrialAttempt:
        """Start a trial on `worker`, and serve its requests until it finishes or the worker is lost."""
        attempt = _TrialAttempt(self._local_runner.create_counter(variant, start_message.previous_result))
        permit_requests: dict[int, PermitRequest] = {}
        tasks: list[asyncio.Task[None]] = []
        with worker.register_trial() as trial_id:

            def send_message(request_id: int, message: ProtocolMessage) -> None:
                worker.send(Envelope(message, trial_id, request_id))

            send_message(0, start_message)
            async with asyncio.TaskGroup() as group:
                while envelope := await worker.inboxes[trial_id].get():
                    respond = partial(send_message, envelope.request_id)
                    match envelope.message:
                        case WriteTrial(trial):
                            # Messages are ordered, so a side effect is recorded before its permit.
                            self._write_trial(trial)
                            attempt.written_trial = trial
                        case RequestCall(system_index):
                            counter = (
                                attempt.counter
                                if self._systems[system_index] is variant.source
                                else attempt.judge_counter
                            )
                            permit_requests[envelope.request_id] = permit_request = PermitRequest(
                                respond, counter
                            )
                            tasks.append(
                                group.create_task(self._call_limiter.serve_call(system_index, permit_request))
                            )
                        case AcquireSlot(system_index):
                            permit_requests[envelope.request_id] = permit_request = PermitRequest(respond)
                            tasks.append(
                                group.create_task(self._call_limiter.serve_slot(system_index, permit_request))
                            )
                        case CallCompleted() | CallFailed() as outcome:
                            permit_requests[envelope.request_id].receive_outcome(outcome)
                        case CacheGet(key):
                            tasks.append(group.create_task(self._serve_cache_get(key, respond)))
                        case CachePut(key, entry) if self._writable_cache:
                            self._writable_cache.put(key, entry)
                        case TrialFinished() as finished:
                            attempt.finished = finished
                            return attempt
                for task in tasks:
                    task.cancel()
        return attempt

    async def _serve_cache_get(self, key: bytes, respond: Callable[[ProtocolMessage], None]) -> None:
        cache = next(cache for cache in self._caches if cache.can_read)
        respond(CacheResult(await cache.get(key)))


def _build_retry_message(start_message: StartTrial, attempt: _TrialAttempt) -> StartTrial:
    """Return the message that restarts a trial whose worker was lost during `attempt`.

    An answer that was received is regraded, not sampled again. Every permitted call is charged.
    """
    previous_result, ungraded, counter, written_trial = (
        start_message.previous_result,
        start_message.ungraded,
        attempt.counter,
        attempt.written_trial,
    )
    if written_trial and written_trial.output is not None and not written_trial.scrubbed and not ungraded:
        ungraded = written_trial
    attempt_costs = get_attempt_costs(previous_result)
    if counter.calls or attempt.judge_counter.calls:
        attempt_costs += (
            create_attempt_cost(
                written_trial.digest if written_trial else None,
                counter,
                attempt.judge_counter,
                CAUSE_INTERRUPTED,
            ),
        )
    lost_result = TrialResult(
        outcome="error",
        failed_attempts=counter.failed_attempts,
        retried_errors=counter.retried_errors,
        bills=attempt_costs,
    )
    return replace(start_message, previous_result=lost_result if attempt_costs else None, ungraded=ungraded)


_NO_REQUEST = Request(prompt="", messages=(), vars={})
# The worker enforces the timeout and measures the latency, so that neither includes the network.
_UNLIMITED_TIMEOUT_S = 1e9


class PermitRequest:
    """A worker's request to call a system, or to hold one of its concurrency slots."""

    def __init__(self, send: Callable[[ProtocolMessage], None], counter: UsageCounter | None = None) -> None:
        self.send, self._counter = send, counter
        self.limiter_counter = UsageCounter()
        """The counter from which the rate limiter reads each attempt's model calls."""
        self._outcomes: asyncio.Queue[CallCompleted | CallFailed] = asyncio.Queue()
        self._previous_error: ProviderError | None = None

    def receive_outcome(self, outcome: CallCompleted | CallFailed) -> None:
        for counter in filter(None, (self._counter, self.limiter_counter)):
            counter.add_model_calls(outcome.model_calls, outcome.rate_limited_calls)
        if self._counter and isinstance(outcome, CallCompleted):
            self._counter.add_usage(outcome.usage, outcome.cost_usd)
        elif self._counter and isinstance(outcome, CallFailed):
            self._previous_error = outcome.to_error()
            self._counter.record_error(self._previous_error)
        self._outcomes.put_nowait(outcome)

    async def grant(self) -> None:
        """Send the permit and wait for the worker's outcome. Raise its `ProviderError` if it failed."""
        if self._counter:
            self._counter.record_attempt(self._previous_error)
        self.send(PermitGranted())
        if isinstance(outcome := await self._outcomes.get(), CallFailed):
            raise outcome.to_error()


_PERMIT_REQUEST: ContextVar[PermitRequest] = ContextVar("permit_request")


class _RemoteProvider(Provider, kw_only=True):
    """A proxy for a provider whose attempts run on a worker."""

    async def send(self, request: Request, prepared: bytes) -> Response:
        await _PERMIT_REQUEST.get().grant()
        return Response("")


class RemoteCallLimiter:
    """Applies a local run's rate limits, backoff, retries and circuit breaker to the calls of workers."""

    def __init__(self, suite: LoadedSuite, monitor: RunMonitor, budget: CostBudget | None) -> None:
        rate_limiter = FixedRateLimiter(suite.requests_per_minute) if suite.requests_per_minute else None
        self._callers = [
            RetryingCaller(
                _create_remote_system(system),
                suite.concurrency,
                rate_limiter,
                suite.secrets,
                monitor,
                partial(budget.charge_failed_call, system) if budget else None,
            )
            for system in suite.systems
        ]

    async def serve_call(self, system_index: int, permit_request: PermitRequest) -> None:
        _PERMIT_REQUEST.set(permit_request)
        try:
            await self._callers[system_index].call(_NO_REQUEST, b"", permit_request.limiter_counter)
        except ProviderError as error:
            permit_request.send(CallFailed.from_error(error, str(error)))

    async def serve_slot(self, system_index: int, permit_request: PermitRequest) -> None:
        try:
            async with self._callers[system_index].open_workspace(_NO_REQUEST, b""):
                await permit_request.grant()
        except ProviderError as error:
            permit_request.send(CallFailed.from_error(error, str(error)))


def _create_remote_system(system: ConfiguredSystem) -> ConfiguredSystem:
    settings = {name: getattr(system.provider, name) for name in Provider.__struct_fields__}
    return replace(system, provider=replace(_RemoteProvider(**settings), timeout_s=_UNLIMITED_TIMEOUT_S))
