"""Limits on provider calls: concurrency, including timed-out threads, and adaptive and fixed rates."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future

from msgspec import Struct

from errorbar.providers import Provider, ProviderError
from errorbar.user_code.execution import STARTED_THREADS

_CONCURRENCY_DECREASE_FACTOR = 0.75


class ConcurrencyLimiter:
    """A first-in, first-out limit on concurrent calls, with an adaptive rate limit.

    The order prevents one call from exhausting its retries during a long burst of 429s. The limit decreases
    multiplicatively on a rate-limit response, and increases by one after `limit` successful calls.
    """

    def __init__(self, max_concurrency: int) -> None:
        self._max_concurrency = max_concurrency
        self._limit = float(max_concurrency)
        self._active_count = 0
        self._decreased_at = 0.0
        self._rate_limiter = AdaptiveRateLimiter()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self) -> None:
        if not self._waiters and self._try_acquire():
            return
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._active_count -= 1
        self._wake_waiters()

    def increase_limit(self) -> None:
        if self._limit < self._max_concurrency:
            self._limit = min(self._max_concurrency, self._limit + 1 / self._limit)

    def record_rate_limit(self, pause_s: float) -> None:
        if self._rate_limiter.record_rejection(time.monotonic(), pause_s):
            self._decrease_limit()

    def record_app_rate_limit(self, started_at: float) -> None:
        """Record a 429 that the app received during an attempt that began at `started_at`.

        The app's SDK has already paused. An attempt from before the last decrease reports the same overload.
        """
        if started_at > self._decreased_at:
            self._decrease_limit()

    def _decrease_limit(self) -> None:
        self._limit = max(1.0, self._limit * _CONCURRENCY_DECREASE_FACTOR)
        self._decreased_at = time.monotonic()

    def reset_rate_limit(self) -> None:
        """Remove the rate limit so that waiting calls can fail at once, as no more will be sent."""
        self._rate_limiter = AdaptiveRateLimiter()

    def _wake_waiters(self) -> None:
        while self._waiters and (self._waiters[0].done() or self._try_acquire()):
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)

    def _try_acquire(self) -> bool:
        if self._active_count >= int(self._limit):
            return False
        now = time.monotonic()
        if (wait_s := self._rate_limiter.next_call_at - now) > 0:
            self._timer = self._timer or asyncio.get_running_loop().call_later(wait_s, self._handle_timer)
            return False
        self._rate_limiter.record_call(now)
        self._active_count += 1
        return True

    def _handle_timer(self) -> None:
        self._timer = None
        self._wake_waiters()


_RATE_DECREASE_FACTOR = 0.8
# A rejected rate is reached again after this many pause lengths, so that probing costs about 10% of the time.
_RECOVERY_PAUSES = 10
# Or after this many lengths of the window in which it was measured, if that is sooner.
_RECOVERY_WINDOWS = 4
# Timers fire a few milliseconds late, and the calls that were scheduled in that time start together.
_TIMER_SLACK_S = 0.005


class _RateWindow(Struct):
    """The call statistics between two consecutive rate-limit pauses."""

    started_at: float
    accepted_count: int = 0
    was_throttled: bool = False
    """Whether the limiter delayed the last call, so that the actual rate equaled the limit."""
    rejected_at: float = math.inf

    @property
    def duration_s(self) -> float:
        return max(self.rejected_at - self.started_at, _TIMER_SLACK_S)


class AdaptiveRateLimiter:
    """Estimates a provider's rate limit from its rejections. There is no limit until the first one.

    All times are from a monotonic clock.
    """

    def __init__(self) -> None:
        self.next_call_at = 0.0
        """The earliest time at which the next call may start."""
        self._window: _RateWindow | None = None
        self._previous_window: _RateWindow | None = None
        self._window_count = 0
        self._rate = self._rejected_rate = math.inf
        self._sustained_rate = 0.0
        self._recovery_s = 1.0

    def record_call(self, now: float) -> None:
        if self._window and self._window.rejected_at <= now:
            self._update_rate(self._window, now)
            self._window = None
        window = self._window = self._window or _RateWindow(now)
        interval_s = 1 / self._compute_rate(now - window.started_at)
        window.accepted_count += 1
        window.was_throttled = now - self.next_call_at < interval_s
        self.next_call_at = max(self.next_call_at, now - _TIMER_SLACK_S) + interval_s

    def record_rejection(self, now: float, pause_s: float) -> bool:
        """Record a rate-limit response, and return whether it is the first in the current window.

        Later ones come from calls that were already in flight, and report the same limit.
        """
        assert self._window
        is_first = self._window.rejected_at > now
        self._window.accepted_count -= 1
        self._window.rejected_at = min(self._window.rejected_at, now)
        self.next_call_at = max(self.next_call_at, now + pause_s)
        return is_first

    def _compute_rate(self, elapsed_s: float) -> float:
        """Return the rate after `elapsed_s`. It grows cubically, to recover once a limit is removed."""
        return self._rate * (1 + (1 / _RATE_DECREASE_FACTOR - 1) * (elapsed_s / self._recovery_s) ** 3)

    def _update_rate(self, window: _RateWindow, now: float) -> None:
        # A window with no accepted call shows only that the pause was too short.
        if window.accepted_count > 0:
            if self._previous_window and self._window_count > 1:
                sustained_rate = self._previous_window.accepted_count / (
                    window.started_at - self._previous_window.started_at
                )
                self._sustained_rate = max(self._sustained_rate, sustained_rate)
            self._rejected_rate = self._compute_rate(window.duration_s)
            if not window.was_throttled:
                self._rejected_rate = min(self._rejected_rate, window.accepted_count / window.duration_s)
            self._previous_window, self._window_count = window, self._window_count + 1
        if self._previous_window is None:
            return
        pause_s = max(now - window.rejected_at, _TIMER_SLACK_S)
        if self._window_count == 1:
            # The first window used the provider's burst allowance, so this estimate must increase quickly.
            self._rate, self._recovery_s = (
                self._previous_window.accepted_count
                / max(now - self._previous_window.started_at, _TIMER_SLACK_S),
                pause_s / 2,
            )
        else:
            # Without the lower bound, random rejections would decrease the rate indefinitely.
            self._rate = max(self._sustained_rate, _RATE_DECREASE_FACTOR * self._rejected_rate)
            self._recovery_s = min(
                _RECOVERY_PAUSES * pause_s, _RECOVERY_WINDOWS * self._previous_window.duration_s
            )


class FixedRateLimiter:
    """Spaces requests evenly, so that no minute has more than `requests_per_minute`."""

    def __init__(self, requests_per_minute: float) -> None:
        self._interval_s = 60 / requests_per_minute
        self._next_call_at = 0.0
        self._overdraft_s = 0.0

    async def acquire(self, request_count: int = 1) -> None:
        now = time.monotonic()
        start_at = max(now, self._next_call_at)
        self._next_call_at = start_at + request_count * self._interval_s
        overdraft_s = self._overdraft_s
        await asyncio.sleep(start_at - now)
        while (delay_s := self._overdraft_s - overdraft_s) > 0:
            overdraft_s = self._overdraft_s
            await asyncio.sleep(delay_s)

    def add_requests(self, request_count: int) -> None:
        """Count requests that were sent beyond those acquired. A negative count returns unused ones."""
        self._next_call_at += request_count * self._interval_s
        self._overdraft_s += max(0, request_count) * self._interval_s


_MIN_WAIT_S = 10.0


class ThreadLimiter:
    """Limits the threads that run user code, including those whose calls have timed out."""

    def __init__(self, timeout_s: float, limit: int) -> None:
        self._limit = limit
        self._max_wait_s = max(_MIN_WAIT_S, timeout_s)
        self._semaphore = asyncio.Semaphore(self._limit)
        self._abandoned: set[asyncio.Future[list[None]]] = set()
        self._last_abandoned_at = 0.0

    @contextlib.asynccontextmanager
    async def hold_slot(self) -> AsyncIterator[None]:
        """Hold a slot until every thread started in the block has ended, even after the block exits."""
        await self._acquire_slot()
        started_threads: list[Future[None]] = []
        token = STARTED_THREADS.set(started_threads)
        try:
            yield
        finally:
            STARTED_THREADS.reset(token)
            if running_threads := [
                asyncio.wrap_future(thread) for thread in started_threads if not thread.done()
            ]:
                self._abandoned.add(threads_done := asyncio.gather(*running_threads))
                self._last_abandoned_at = time.monotonic()
                threads_done.add_done_callback(self._release_abandoned)
            else:
                self._semaphore.release()

    async def wait_for_abandoned(self) -> None:
        """Wait for the abandoned threads, for no longer than a call waits for a slot."""
        if self._abandoned and (wait_s := self._get_remaining_wait()) > 0:
            await asyncio.wait(self._abandoned, timeout=wait_s)

    def _release_abandoned(self, threads_done: asyncio.Future[list[None]]) -> None:
        self._abandoned.remove(threads_done)
        self._semaphore.release()

    def _get_remaining_wait(self) -> float:
        return self._last_abandoned_at + self._max_wait_s - time.monotonic()

    async def _acquire_slot(self) -> None:
        while self._semaphore.locked():
            wait_s = self._get_remaining_wait() if len(self._abandoned) == self._limit else self._max_wait_s
            if wait_s <= 0:
                raise ProviderError(
                    "blocked",
                    f"timed-out calls hold all threads (concurrency={self._limit}), and none has returned "
                    f"within {self._max_wait_s:g} s. A sync function cannot be cancelled: give it its own "
                    "timeout, or make it async",
                )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._semaphore.acquire()
                    return
        await self._semaphore.acquire()


def is_in_process(provider: Provider) -> bool:
    return provider.isolation == "none"


def create_thread_limiter(provider: Provider, concurrency: int) -> ThreadLimiter | None:
    """Return a limiter for an in-process `provider`, or `None` if its calls can be cancelled."""
    limit = min(concurrency, provider.concurrency or concurrency)
    return ThreadLimiter(provider.timeout_s, limit) if is_in_process(provider) else None


def limit_threads(limiter: ThreadLimiter | None) -> contextlib.AbstractAsyncContextManager[None]:
    return limiter.hold_slot() if limiter else contextlib.nullcontext()
