"""The worker side: run whole trials, and request each call permit and cached response from the client."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.cluster.protocol import (
    AcquireSlot,
    CacheGet,
    CachePut,
    CacheResult,
    CallCompleted,
    CallFailed,
    Envelope,
    ProtocolMessage,
    RequestCall,
    StartTrial,
    TrialFinished,
    WriteTrial,
)
from errorbar.engine.limits import create_thread_limiter, limit_threads
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.pricing import CostCalculator
from errorbar.engine.retry import UsageCounter, count_new_model_calls, send_attempt
from errorbar.engine.schedule import close_providers
from errorbar.engine.trials import TrialKey, TrialRunner
from errorbar.providers import ProviderError
from errorbar.records.exchange import Request
from errorbar.records.run import TrialDetail
from errorbar.records.settings import RunOptions
from errorbar.store import CachedResponse, SqliteResponseCache
from errorbar.suite import ConfiguredSystem, LoadedSuite

_TRIAL_ID: ContextVar[int] = ContextVar("trial_id")


class _PendingRequest:
    """A request to the client, with the queue of its responses."""

    def __init__(self, send: Callable[[Envelope], None], request_id: int) -> None:
        self._send, self._trial_id, self._request_id = send, _TRIAL_ID.get(), request_id
        self.responses: asyncio.Queue[ProtocolMessage] = asyncio.Queue()

    def send_message(self, message: ProtocolMessage) -> None:
        self._send(Envelope(message, self._trial_id, self._request_id))

    async def wait_for_permit(self) -> None:
        """Wait for the client's permit. Raise `ProviderError` if the client denies it."""
        if isinstance(response := await self.responses.get(), CallFailed):
            raise response.to_error()


class _ClientConnection:
    """A worker's connection to the client. It is also the `RemoteCache`, as the local cache is empty."""

    def __init__(self, send: Callable[[Envelope], None]) -> None:
        self._send = send
        self._request_ids = itertools.count(1)
        self._pending_requests: dict[int, _PendingRequest] = {}

    def send_message(self, message: ProtocolMessage) -> None:
        self._send(Envelope(message, _TRIAL_ID.get()))

    @contextlib.contextmanager
    def open_request(self, message: ProtocolMessage) -> Iterator[_PendingRequest]:
        request_id = next(self._request_ids)
        self._pending_requests[request_id] = pending_request = _PendingRequest(self._send, request_id)
        pending_request.send_message(message)
        try:
            yield pending_request
        except ProviderError:
            raise
        except BaseException:
            if not isinstance(message, CacheGet):
                pending_request.send_message(CallCompleted())
            raise
        finally:
            del self._pending_requests[request_id]

    def receive_envelope(self, envelope: Envelope) -> None:
        if pending_request := self._pending_requests.get(envelope.request_id):
            pending_request.responses.put_nowait(envelope.message)

    async def get(self, key: bytes) -> CachedResponse | None:
        with self.open_request(CacheGet(key)) as pending_request:
            result = await pending_request.responses.get()
        assert isinstance(result, CacheResult)
        return result.entry

    def put(self, key: bytes, entry: CachedResponse) -> None:
        self.send_message(CachePut(key, entry))


class _EmptyCache(SqliteResponseCache):
    def put(self, key: bytes, entry: CachedResponse) -> None:
        pass


class _PermitCaller:
    """Makes each attempt that the client's `RetryingCaller` permits, and reports only its outcome."""

    def __init__(self, system: ConfiguredSystem, suite: LoadedSuite, client: _ClientConnection) -> None:
        self._provider, self._cost_calculator, self._client = system.provider, CostCalculator(system), client
        self._system_index = [id(candidate) for candidate in suite.systems].index(id(system))
        self._redact = suite.secrets.redact_excerpt
        self._thread_limiter = create_thread_limiter(system.provider, suite.concurrency)

    @contextlib.asynccontextmanager
    async def open_workspace(self, request: Request, prepared: bytes) -> AsyncIterator[None]:
        with self._client.open_request(AcquireSlot(self._system_index)) as pending_request:
            await pending_request.wait_for_permit()
            try:
                async with self._provider.open_workspace(request, prepared):
                    yield
            except ProviderError as error:
                pending_request.send_message(CallFailed.from_error(error, self._redact(str(error))))
                raise
            pending_request.send_message(CallCompleted())

    async def call(self, request: Request, prepared: bytes, counter: UsageCounter) -> CachedResponse:
        with self._client.open_request(RequestCall(self._system_index)) as pending_request:
            previous_error = None
            while True:
                await pending_request.wait_for_permit()
                previous_count, rate_limited_calls = counter.model_calls, counter.rate_limited_calls
                try:
                    async with limit_threads(self._thread_limiter):
                        counter.record_attempt(previous_error)
                        timed_response = await send_attempt(self._provider, request, prepared, counter)
                except ProviderError as error:
                    counter.record_error(error)
                    previous_error = error
                    if self._thread_limiter and error.fault == "timeout":
                        # The client counts the call against `concurrency` until it gets the outcome.
                        await self._thread_limiter.wait_for_abandoned()
                    model_calls = count_new_model_calls(counter, previous_count)
                    pending_request.send_message(
                        CallFailed.from_error(
                            error,
                            self._redact(str(error)),
                            model_calls,
                            counter.rate_limited_calls - rate_limited_calls,
                        )
                    )
                else:
                    pending_request.send_message(
                        CallCompleted(
                            timed_response.response.usage,
                            self._cost_calculator.compute_response_cost(timed_response.response),
                            count_new_model_calls(counter, previous_count),
                            counter.rate_limited_calls - rate_limited_calls,
                        )
                    )
                    return timed_response


class TrialWorker:
    """Runs the trials that the client starts in this worker process."""

    def __init__(
        self,
        suite: LoadedSuite,
        options: RunOptions,
        send: Callable[[Envelope], None],
        find_base_failure: Callable[[], str | None] | None,
    ) -> None:
        self._suite, self._client = suite, _ClientConnection(send)
        self._find_base_failure = find_base_failure
        self._variants = {variant.name: variant for variant in suite.variants}
        self._cases = {case.id: case for case in suite.cases}
        self._ungraded: dict[TrialKey, TrialDetail] = {}
        cache = None if options.cache == "off" else _EmptyCache(Path(":memory:"))
        self._runner = TrialRunner(
            suite,
            CachePolicy(suite, options, cache, self._client),
            RunMonitor(),
            lambda trial: self._client.send_message(WriteTrial(trial)),
            self._ungraded,
            create_caller=lambda system: _PermitCaller(system, suite, self._client),
        )

    async def serve(self, envelopes: AsyncIterator[Envelope]) -> None:
        """Handle `envelopes` until the stream ends, and then cancel the running trials."""
        running_tasks: set[asyncio.Task[None]] = set()
        try:
            async with asyncio.TaskGroup() as group:
                async for envelope in envelopes:
                    if isinstance(envelope.message, StartTrial):
                        running_tasks.add(
                            task := group.create_task(self._run_trial(envelope.trial_id, envelope.message))
                        )
                        task.add_done_callback(running_tasks.discard)
                    else:
                        self._client.receive_envelope(envelope)
                for task in running_tasks:
                    task.cancel()
        finally:
            await close_providers(self._suite)

    async def _run_trial(self, trial_id: int, start_message: StartTrial) -> None:
        _TRIAL_ID.set(trial_id)
        trial_key = (start_message.variant, start_message.case, start_message.index)
        if start_message.ungraded:
            self._ungraded[trial_key] = start_message.ungraded
        _, cost_usd = await self._runner.run(
            self._variants[start_message.variant],
            self._cases[start_message.case],
            start_message.index,
            start_message.previous_result,
        )
        self._ungraded.pop(trial_key, None)
        base_failure = self._find_base_failure() if self._find_base_failure else None
        self._client.send_message(TrialFinished(cost_usd, base_failure))
