"""Send a trial's or a judge's request through the cache to a provider, and compute its cost."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from msgspec.structs import replace

from errorbar.checks import CheckError
from errorbar.engine.cache_policy import ResponseCache
from errorbar.engine.captured_calls import merge_captured_calls
from errorbar.engine.limits import is_in_process
from errorbar.engine.pricing import CostCalculator
from errorbar.engine.retry import ProviderCaller, UsageCounter, add_costs
from errorbar.engine.trial_replay import TrialReplayer
from errorbar.providers import ProviderError
from errorbar.providers.capture.recorder import Recording
from errorbar.providers.replay_session import current_replay
from errorbar.records.exchange import Request, Response
from errorbar.records.run import TrialDetail
from errorbar.records.trace import ModelCall, compact_trace, expand_trace, sum_calls
from errorbar.store import CachedResponse
from errorbar.suite import ConfiguredSystem, SavedAnswer, SecretRegistry
lazy from errorbar.providers.http_client import HttpTransport

_SDK_MODULES = ("openai", "anthropic", "google.genai", "botocore")
_MAX_TRIALS_BEFORE_FIRST_CALL = 20


class ProviderClient:
    """Answers requests to one system from the cache, or else by calling its provider."""

    def __init__(
        self,
        system: ConfiguredSystem,
        cache: ResponseCache,
        caller: ProviderCaller | None,
        secrets: SecretRegistry,
    ) -> None:
        """Create a client. If `caller` is `None`, a cache miss is an error."""
        self.system, self.cache, self._caller = system, cache, caller
        self._cost_calculator = CostCalculator(system)
        self._secrets, self._known_credentials = secrets, frozenset[str]()
        self._has_called = False
        self._has_captured_calls, self._uncaptured_count = False, 0
        self._call_price_usd = system.provider.price.call if system.provider.price else 0.0
        self._max_reported_cost_usd: float | None = None
        """The highest cost that the system has reported. It stands for captured calls that have no price."""

    async def send_request(
        self,
        request: Request,
        namespace: str,
        counter: UsageCounter,
        exit_stack: AsyncExitStack | None = None,
    ) -> tuple[SavedAnswer, bytes]:
        """Return the answer to `request`, or the reason for its failure, and the key for `cache_answer`.

        The trial's first uncached call opens the provider's workspace in `exit_stack`.
        """
        provider = self.system.provider
        prepared = provider.prepare(request)
        key = self.cache.compute_key(prepared, namespace)
        if entry := await self.cache.get(key):
            counter.cache_hits += 1
            # The cache holds running totals of a trial, so they are not added up.
            counter.failed_attempts = max(counter.failed_attempts, entry.failed_attempts)
            if entry.trace:
                counter.trace += tuple(replace(call, replayed=True) for call in expand_trace(entry.trace))
            return self._build_answer(entry, replayed=True), key
        if counter.is_app and not counter.calls:
            counter.failed_attempts = max(counter.failed_attempts, await self.cache.get_failed_attempts(key))
        if self._caller is None:
            hint = "" if self.system.cacheable else ". This provider is cached only when it has a 'version'"
            return SavedAnswer(
                response=None, reason=f"not in the cache, and --cache-only makes no call{hint}"
            ), key
        if not self._has_called:
            # A judge's first call would import it, which would add to the latency of every trial in flight.
            HttpTransport.import_client_library()
            self._has_called = True
        failed_calls = counter.failed_calls
        session = current_replay.get() if provider.is_model else None
        live_count, replayed_count = (session.live_count, session.replayed_count) if session else (0, 0)
        try:
            if exit_stack is not None and not counter.calls:
                await exit_stack.enter_async_context(self._caller.open_workspace(request, prepared))
            timed_response = await self._caller.call(request, prepared, counter)
        except ProviderError as error:
            self._charge_failed_attempts(self._collect_recordings(counter), counter)
            failed = error.fault in provider.count_as_failure
            system_error = counter.is_system_error(error) and not failed
            return SavedAnswer(
                response=None,
                reason=str(error),
                failed=failed,
                system_error=system_error,
                traceback=error.traceback,
            ), key
        finally:
            counter.failed_cost_usd += (counter.failed_calls - failed_calls) * self._call_price_usd
        if (reported_usd := timed_response.response.cost_usd) is not None:
            self._max_reported_cost_usd = max(self._max_reported_cost_usd or 0, reported_usd)
        recordings = self._collect_recordings(counter)
        self._charge_failed_attempts(recordings[:-1], counter)
        if recordings and recordings[-1].trace:
            return self._build_captured_answer(timed_response, recordings[-1], counter), key
        answer = self._build_answer(timed_response, replayed=False)
        if session and session.replayed_count > replayed_count and session.live_count == live_count:
            counter.calls -= 1
            counter.cache_hits += 1
        else:
            counter.add_usage(answer.usage, answer.cost_usd)
        return answer, key

    def _collect_recordings(self, counter: UsageCounter) -> list[Recording]:
        """Move the recordings of `counter` to its trace, and return them with the cost of each call."""
        recordings = []
        for recording in counter.recordings:
            recordings.append(replace(recording, trace=self._cost_calculator.price_calls(recording.trace)))
            counter.trace += recordings[-1].trace
            self._has_captured_calls |= bool(recording.trace) or recording.may_miss_calls
            self.count_unattributed(recording.unattributed, counter)
            if not recording.credentials <= self._known_credentials:
                self._secrets.add(recording.credentials)
                self._known_credentials |= recording.credentials
        counter.recordings = ()
        return recordings

    def count_unattributed(self, calls: Sequence[ModelCall], counter: UsageCounter) -> None:
        if not calls:
            return
        counter.unattributed = sum_calls(self._cost_calculator.price_calls(calls)) + counter.unattributed
        cost_usd = self._cost_calculator.estimate_calls_cost(calls)
        # If the system's own cost is known, a call with no price is reported and does not stop the run.
        if cost_usd is not None or not (
            self.system.provider.is_model or self._max_reported_cost_usd is not None
        ):
            counter.unattributed_cost_usd = add_costs(counter.unattributed_cost_usd, cost_usd)

    def _charge_failed_attempts(self, recordings: Sequence[Recording], counter: UsageCounter) -> None:
        for recording in recordings:
            if recording.trace:
                totals = sum_calls(call for call in recording.trace if not call.replayed)
                counter.add_usage(totals.usage, totals.cost_usd, self._estimate_attempt_cost(recording))

    def _estimate_attempt_cost(self, recording: Recording) -> float | None:
        cost_usd = self._cost_calculator.estimate_calls_cost(recording.trace)
        return self._max_reported_cost_usd if cost_usd is None else cost_usd + self._call_price_usd

    def _build_captured_answer(
        self, timed_response: CachedResponse, recording: Recording, counter: UsageCounter
    ) -> SavedAnswer:
        """Return an answer with the usage of all its calls, and charge `counter` for the live ones."""
        response = merge_captured_calls(timed_response.response, recording)
        answer = self._build_answer(replace(timed_response, response=response), replayed=False)
        usage, cost_usd = answer.usage, answer.cost_usd
        if recording.may_miss_calls or any(call.replayed for call in recording.trace):
            totals = sum_calls(call for call in recording.trace if not call.replayed)
            usage, cost_usd = totals.usage, add_costs(totals.cost_usd, self._call_price_usd)
        counter.add_usage(
            usage, cost_usd, self._estimate_attempt_cost(recording) if cost_usd is None else None
        )
        return replace(answer, trace=recording.trace)

    def is_free_without_calls(self) -> bool:
        """Return whether a trial that reports no cost and has no captured call may be assumed to be free.

        An app may answer some cases without a model, even the first ones.
        """
        self._uncaptured_count += 1
        return self._has_captured_calls or (
            self.system.provider.capture
            and is_in_process(self.system.provider)
            and self._uncaptured_count <= _MAX_TRIALS_BEFORE_FIRST_CALL
            and any(name in sys.modules for name in _SDK_MODULES)
        )

    def cache_answer(self, key: bytes, answer: SavedAnswer, failed_attempts: int = 0) -> None:
        if answer.response and not answer.replayed:
            trace = compact_trace(answer.trace) if answer.trace and self.system.cacheable else ()
            self.cache.put(key, CachedResponse(answer.response, answer.latency_ms, failed_attempts, trace))

    def _build_answer(self, cached_response: CachedResponse, replayed: bool) -> SavedAnswer:
        response = cached_response.response
        if response.tool_calls is None and self.system.provider.is_model:
            response = replace(response, tool_calls=())
        return SavedAnswer(
            response=response,
            latency_ms=cached_response.latency_ms,
            usage=response.usage,
            cost_usd=self._cost_calculator.compute_response_cost(response),
            replayed=replayed,
        )


class JudgeClient(UsageCounter):
    """Sends the judge and embedding requests of one trial, and counts their usage and cost."""

    def __init__(
        self,
        grader: ProviderClient | None,
        embedder: ProviderClient | None,
        trial: TrialDetail,
        replayer: TrialReplayer | None = None,
    ) -> None:
        self._grader, self._embedder, self._trial, self._replayer = grader, embedder, trial, replayer

    async def __call__[T](self, request: Request, parse_response: Callable[[Response], T], /) -> T:
        if self._replayer is None:
            return (await self._request_verdict(request, parse_response))[0]
        if response := self._replayer.take_verdict(request):
            self.cache_hits += 1
            return parse_response(response)
        verdict, response = await self._request_verdict(request, parse_response)
        self._replayer.record_verdict(request, response)
        return verdict

    async def _request_verdict[T](
        self, request: Request, parse_response: Callable[[Response], T]
    ) -> tuple[T, Response]:
        trial = self._trial
        seeds: list[int | None]
        if request.embed:
            # A text's embedding is the same for every trial, so they share a cache entry.
            client, namespace, seeds = self._embedder, "", [None]
        else:
            client, namespace = self._grader, f"{trial.variant}\n{trial.case}\n{trial.index}"
            request, seeds = replace(request, trial=trial.index), [trial.seed]
        if client is None:
            raise CheckError("the suite names no model for this check")
        if client.system.provider.retries and not request.embed:
            seeds.append(None if trial.seed is None else trial.seed ^ 1)
        first_key = None
        while True:
            answer, key = await client.send_request(replace(request, seed=seeds.pop(0)), namespace, self)
            first_key = first_key or key
            if answer.response is None:
                raise CheckError(f"the judge gave no answer: {answer.reason}")
            try:
                verdict = parse_response(answer.response)
            except CheckError:
                # Retry an unparsable verdict once, unless it hit the token limit and would again.
                if not seeds or answer.response.stop == "length":
                    raise
            else:
                client.cache_answer(first_key, answer)
                return verdict, answer.response
