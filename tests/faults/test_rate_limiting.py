"""Retries and adaptive rate limiting against simulated servers, on a virtual clock."""

import asyncio
import random
import selectors
from types import SimpleNamespace

import pytest

from benchmarks.faults.traffic import ServerRateLimiter
from errorbar.engine import RunMonitor
from errorbar.engine.retry import RetryingCaller, UsageCounter
from errorbar.provider_errors import ProviderError
from errorbar.records.exchange import Response
from errorbar.suite import SecretRegistry


class VirtualClockSelector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += timeout + 1e-5
        return []


@pytest.fixture
def simulate_calls(monkeypatch):
    """Return a function that simulates calls at concurrency 8, and returns rejections, errors and seconds."""
    clock = VirtualClockSelector()
    time = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in ("retry", "limits"):
        monkeypatch.setattr(f"errorbar.engine.{module}.time", time)
    monkeypatch.setattr("errorbar.engine.retry.random", random.Random(0))

    def run_simulation(is_accepted, retry_after, latency_s, call_count=200):
        started_at, work, counts = clock.now, iter(range(call_count)), SimpleNamespace(rejections=0, errors=0)

        async def send_request(*_):
            accepted = is_accepted(clock.now - started_at)
            await asyncio.sleep(latency_s if accepted else 0.002)
            if not accepted:
                counts.rejections += 1
                raise ProviderError("rate_limit", "HTTP 429", retry=True, wait_s=retry_after)
            return Response("yes")

        provider = SimpleNamespace(
            send=send_request, timeout_s=600, retries=4, concurrency=None, count_as_failure=[], is_model=True
        )
        caller = RetryingCaller(
            SimpleNamespace(id="m", provider=provider), 8, None, SecretRegistry({}), RunMonitor()
        )

        async def run_worker():
            for _ in work:
                try:
                    await caller.call(None, b"", UsageCounter())
                except ProviderError:
                    counts.errors += 1

        async def run_workers():
            await asyncio.gather(*(run_worker() for _ in range(8)))

        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
            runner.get_loop().time = time.monotonic
            runner.run(run_workers())
        return counts.rejections, counts.errors, clock.now - started_at

    return run_simulation


@pytest.mark.parametrize("latency_s", [0.002, 0.2])
@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize("burst", [None, 20, 2])
def test_rate_limit_is_estimated_from_few_rejections(simulate_calls, burst, retry_after, latency_s):
    rejections, errors, seconds = simulate_calls(
        ServerRateLimiter(burst).try_acquire, retry_after, latency_s, call_count=1000
    )
    assert (rejections < 50, errors, seconds < 1.4 * 1000 / 20) == (True, 0, True), (rejections, seconds)


def test_rate_limiter_recovers_from_429_burst_without_exhausting_retries(simulate_calls):
    rejections, errors, seconds = simulate_calls(
        lambda elapsed_s: not 1 < elapsed_s < 11, 1, 0.02, call_count=2000
    )
    assert (rejections < 30, errors, seconds < 20) == (True, 0, True), (rejections, seconds)


def test_random_rejections_do_not_decrease_rate_indefinitely(simulate_calls):
    rng = random.Random(0)
    rejections, _, seconds = simulate_calls(lambda _: rng.random() > 0.1, 1, 0.002, call_count=2000)
    assert seconds < 2 * rejections


def test_provider_is_blocked_when_all_calls_are_rejected(simulate_calls):
    _, errors, seconds = simulate_calls(lambda _: False, 60, 0)
    assert (errors, seconds < 500) == (200, True)


@pytest.mark.parametrize("limit", [1, 5, 16])
@pytest.mark.parametrize("is_sliding", [False, True])
def test_per_minute_limit_without_retry_after_causes_no_error(simulate_calls, limit, is_sliding):
    accepted_times = []

    def is_accepted(elapsed_s):
        window_start = elapsed_s - 60 if is_sliding else elapsed_s // 60 * 60
        if sum(accepted_at >= window_start for accepted_at in accepted_times) >= limit:
            return False
        accepted_times.append(elapsed_s)
        return True

    rejections, errors, seconds = simulate_calls(is_accepted, None, 0.2, call_count=40)
    assert (errors, seconds < 1.5 * 60 * 40 / limit) == (0, True), (rejections, seconds)


def test_provider_is_blocked_when_all_calls_are_rejected_without_retry_after(simulate_calls):
    _, errors, seconds = simulate_calls(lambda _: False, None, 0)
    assert (errors, seconds < 320) == (200, True)
