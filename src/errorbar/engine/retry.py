"""Call one provider with a timeout, retries and a circuit breaker."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from errorbar.engine.limits import ConcurrencyLimiter, FixedRateLimiter, ThreadLimiter, limit_threads
from errorbar.engine.monitor import RunMonitor
from errorbar.providers import Provider, ProviderError
from errorbar.providers.capture.recorder import NO_RECORDING, CallRecorder, Recording
from errorbar.providers.replay_session import current_replay
from errorbar.records.exchange import Request, Usage
from errorbar.records.trace import CallTotals, ModelCall
from errorbar.store import CachedResponse
from errorbar.suite import ConfiguredSystem, SecretRegistry

_INITIAL_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 8.0

# A provider is down once this many consecutive calls have exhausted their retries, over at least this time.
_OUTAGE_CALLS = 5
_OUTAGE_S = 20.0
# Rate-limited calls are queued, so many of them would take a long time to exhaust their retries.
_RATE_LIMIT_TIMEOUT_S = 300.0
# A 429 that names no wait may be a per-minute limit, so it uses up a retry only if the provider has accepted
# no call for this long, or if other calls have been accepted in its place for too long.
_RATE_WINDOW_S = 65.0
_MAX_STARVATION_S = 900.0
_DEFAULT_RETRIES = 4


class UsageCounter:
    """Counts one trial's attempts, and the usage and cost of their responses. `None` is unknown."""

    calls = 0
    cache_hits = 0
    model_calls: int | None = None
    """The captured model calls that were sent, or `None` if none was captured."""
    rate_limited_calls = 0
    """The captured model calls that got HTTP 429."""
    recordings: tuple[Recording, ...] = ()
    """One for each attempt at the current request, if any attempt so far has captured a call."""
    trace: tuple[ModelCall, ...] = ()
    unattributed: CallTotals | None = None
    usage: Usage | None = None
    cost_usd: float | None = 0.0
    budget_cost_usd: float | None = 0.0
    """What `max_cost` is charged: `cost_usd`, with an estimate for each unknown part that has one."""
    unattributed_cost_usd: float | None = 0.0
    """What `max_cost` is charged for `unattributed`."""
    failed_calls = 0
    """Calls that the target received and did not answer. They may be billed."""
    failed_cost_usd = 0.0
    """The price per call of `failed_calls`. Their tokens are unknown."""
    failed_attempts = 0
    retried_errors = 0
    is_app = False
    """The calls go to the system under test, and not to a model API or a judge."""
    save_progress: Callable[[UsageCounter, str], None] | None = None
    """Called with a reason before a failed attempt is retried, so that a kill does not erase it."""

    def __init__(self, *, is_app: bool = False) -> None:
        self.is_app = is_app

    @property
    def total_cost_usd(self) -> float | None:
        return None if self.cost_usd is None else self.cost_usd + self.failed_cost_usd

    def is_system_error(self, error: ProviderError) -> bool:
        return self.is_app and error.target_failed

    def record_attempt(self, previous_error: ProviderError | None) -> None:
        """Count an attempt. `previous_error` is the error that it retries, if any."""
        self.calls += 1
        if previous_error and not self.is_system_error(previous_error):
            self.retried_errors += 1

    def record_error(self, error: ProviderError) -> None:
        self.failed_calls += error.target_failed
        if self.is_system_error(error):
            self.failed_attempts += 1
            if error.retry and self.save_progress:
                self.save_progress(self, "the run stopped before a failed attempt was retried")

    def add_model_calls(self, count: int | None, rate_limited_count: int) -> None:
        self.rate_limited_calls += rate_limited_count
        if count is not None:
            self.model_calls = (self.model_calls or 0) + count

    def add_usage(
        self, usage: Usage | None, cost_usd: float | None, estimate_usd: float | None = None
    ) -> None:
        """Add a response. If `estimate_usd` is given, the budget is charged that instead of `cost_usd`."""
        self.usage = usage if self.usage is None else self.usage + usage
        self.cost_usd = add_costs(self.cost_usd, cost_usd)
        self.budget_cost_usd = add_costs(
            self.budget_cost_usd, cost_usd if estimate_usd is None else estimate_usd
        )


def add_costs(first_usd: float | None, second_usd: float | None) -> float | None:
    return None if first_usd is None or second_usd is None else first_usd + second_usd


class ProviderCaller(Protocol):
    """The interface through which a trial calls a provider, locally or on a cluster worker."""

    def open_workspace(self, request: Request, prepared: bytes) -> AbstractAsyncContextManager[None]: ...

    async def call(self, request: Request, prepared: bytes, counter: UsageCounter) -> CachedResponse: ...


async def send_attempt(
    provider: Provider, request: Request, prepared: bytes, counter: UsageCounter
) -> CachedResponse:
    """Make one attempt, and add the model calls that it captures to `counter`, even if it fails."""
    if provider.is_model:
        return await _send_with_timeout(provider, request, prepared)
    recorder = CallRecorder(is_enabled=provider.capture)
    try:
        with recorder:
            return await _send_with_timeout(provider, request, prepared)
    finally:
        if recorder.recording is not NO_RECORDING or counter.recordings:
            counter.recordings += (recorder.recording,)
        if trace := recorder.recording.trace:
            live_calls = [call for call in trace if call.sent and not call.replayed]
            counter.add_model_calls(len(live_calls), sum(call.error_status == 429 for call in live_calls))


def count_new_model_calls(counter: UsageCounter, previous_count: int | None) -> int | None:
    """Return the increase of `model_calls` from `previous_count`, or `None` if no call was captured."""
    return None if counter.model_calls is None else counter.model_calls - (previous_count or 0)


async def _send_with_timeout(provider: Provider, request: Request, prepared: bytes) -> CachedResponse:
    started_at = time.perf_counter()
    try:
        async with asyncio.timeout(provider.timeout_s):
            response = await provider.send(request, prepared)
        # Code that blocks the event loop cannot be cancelled, but has still timed out.
        if time.perf_counter() - started_at > provider.timeout_s:
            raise TimeoutError
    except TimeoutError:
        # Retrying the user's own slow system would keep only its fast answers.
        message = f"no answer within {provider.timeout_s:g} s (timeout_s)"
        raise ProviderError("timeout", message, retry=provider.is_model) from None
    return CachedResponse(response, round((time.perf_counter() - started_at) * 1000, 2))


class RetryingCaller:
    """Calls one provider within its concurrency and rate limits, with retries and a circuit breaker."""

    def __init__(
        self,
        system: ConfiguredSystem,
        concurrency: int,
        rate_limiter: FixedRateLimiter | None,
        secrets: SecretRegistry,
        monitor: RunMonitor,
        charge_failed_call: Callable[[], bool] | None = None,
        thread_limiter: ThreadLimiter | None = None,
    ) -> None:
        """Create a caller. `charge_failed_call` returns whether `max_cost` allows a retry."""
        self._charge_failed_call = charge_failed_call
        self._thread_limiter = thread_limiter
        self._system_id = system.id
        self._provider = system.provider
        self._rate_limiter = rate_limiter
        self._secrets = secrets
        self._monitor = monitor
        max_concurrency = min(concurrency, system.provider.concurrency or concurrency)
        self._concurrency_limiter, self._workspace_semaphore = (
            ConcurrencyLimiter(max_concurrency),
            asyncio.Semaphore(max_concurrency),
        )
        self._block_reason: str | None = None
        self._failing_since: float | None = None
        self._exhausted_count = 0
        self._requests_per_attempt = 1
        """The model calls of the last attempt, which predict those of the next."""

    @asynccontextmanager
    async def open_workspace(self, request: Request, prepared: bytes) -> AsyncIterator[None]:
        """Hold a concurrency slot from the provider's setup to its teardown, as they may share state."""
        async with self._workspace_semaphore:
            if self._block_reason:
                raise ProviderError("blocked", self._block_reason)
            try:
                async with self._provider.open_workspace(request, prepared):
                    yield
            except ProviderError as error:
                if error.fault == "blocked":
                    self._block_calls(str(error))
                raise

    async def call(self, request: Request, prepared: bytes, counter: UsageCounter) -> CachedResponse:
        """Return the response to `request`, or raise the `ProviderError` of the last attempt."""
        attempt, uncounted_attempts, previous_error, started_at = 0, 0, None, time.monotonic()
        session = current_replay.get() if self._provider.is_model else None
        replayed_count = session.replayed_count if session else 0
        while True:
            await self._concurrency_limiter.acquire()
            previous_model_calls, request_count = counter.model_calls, self._requests_per_attempt
            started_at, rate_limited_calls = time.monotonic(), counter.rate_limited_calls
            try:
                async with limit_threads(None if self._block_reason else self._thread_limiter):
                    if self._rate_limiter and not self._block_reason:
                        await self._rate_limiter.acquire(request_count)
                    if self._block_reason:
                        raise ProviderError("blocked", self._block_reason)
                    counter.record_attempt(previous_error)
                    timed_response = await send_attempt(self._provider, request, prepared, counter)
                self._failing_since, self._exhausted_count = None, 0
                self._concurrency_limiter.increase_limit()
                if self._rate_limiter and session and session.replayed_count > replayed_count:
                    self._rate_limiter.add_requests(-1)
                return timed_response
            except ProviderError as error:
                counter.record_error(error)
                # The call that was in flight at a timeout may be billed, and its tokens are unknown.
                is_metered = counter.model_calls is not None and error.fault != "timeout"
                uncounted_attempts += self._may_be_per_minute_limit(error, started_at)
                is_last = attempt - uncounted_attempts >= self._provider.retries
                previous_error, wait_s = error, self._compute_retry_delay(error, attempt, is_last, is_metered)
                if wait_s is None:
                    raise
            finally:
                if counter.rate_limited_calls > rate_limited_calls:
                    self._concurrency_limiter.record_app_rate_limit(started_at)
                self._concurrency_limiter.release()
                sent_count = count_new_model_calls(counter, previous_model_calls)
                if self._rate_limiter and sent_count is not None:
                    self._rate_limiter.add_requests(sent_count - request_count)
                    self._requests_per_attempt = max(1, sent_count)
            await asyncio.sleep(wait_s)
            attempt += 1

    def _may_be_per_minute_limit(self, error: ProviderError, call_started_at: float) -> bool:
        """A provider whose `retries` is below the default is meant to fail quickly, and is exempt."""
        now = time.monotonic()
        return (
            error.fault == "rate_limit"
            and not error.wait_s
            and self._provider.retries >= _DEFAULT_RETRIES
            and now - (self._failing_since or now) < _RATE_WINDOW_S
            and now - call_started_at < _MAX_STARVATION_S
        )

    def _compute_retry_delay(
        self, error: ProviderError, attempt: int, is_last: bool, is_metered: bool
    ) -> float | None:
        """Record `error`, and return the seconds until the next attempt, or `None` to stop retrying.

        The attempt's cost is estimated, unless it `is_metered` by its captured calls.
        """
        is_within_budget = (
            is_metered or not (error.target_failed and self._charge_failed_call) or self._charge_failed_call()
        )
        if error.fault == "blocked":
            self._block_calls(str(error))
        if self._block_reason or not error.retry or error.fault in self._provider.count_as_failure:
            return None
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if error.fault == "rate_limit" and now - self._failing_since >= _RATE_LIMIT_TIMEOUT_S:
            self._block_calls(str(error))
            return None
        if is_last:
            self._exhausted_count += 1
            if self._exhausted_count >= _OUTAGE_CALLS and now - self._failing_since >= _OUTAGE_S:
                self._block_calls(str(error))
            return None
        if not is_within_budget:
            raise ProviderError("blocked", f"a retry could exceed max_cost: {error}")
        wait_s = error.wait_s or min(
            _MAX_BACKOFF_S, _INITIAL_BACKOFF_S * 2 ** min(attempt, 100)
        ) * random.uniform(0.75, 1)
        if error.fault == "rate_limit" or error.wait_s:
            # One call that is always rejected must not pause a provider that accepts the others.
            is_repeated = not error.wait_s and attempt >= _DEFAULT_RETRIES
            max_pause_s = max(_INITIAL_BACKOFF_S, now - self._failing_since) if is_repeated else wait_s
            self._concurrency_limiter.record_rate_limit(min(wait_s, max_pause_s))
        self._monitor.on_retry_wait(self._system_id, wait_s, self._secrets.redact_excerpt(str(error)))
        return wait_s

    def _block_calls(self, cause: str) -> None:
        if not self._block_reason:
            self._block_reason = cause
            self._concurrency_limiter.reset_rate_limit()
            self._monitor.on_notice(
                f"Stopped calling {self._system_id}: {self._secrets.redact_excerpt(cause)}"
            )
