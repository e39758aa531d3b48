"""The state of one captured call, from its request until the app has read its response."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from errorbar.provider_errors import format_error_excerpt, replace_surrogates
from errorbar.providers.capture.content_encoding import MAX_BODY_BYTES, decompress_body
from errorbar.providers.replay_session import ReplayCall
from errorbar.records.replay import RecordedResponse
from errorbar.records.trace import ModelCall, estimate_usage
lazy from errorbar.providers.capture import wire_formats

TIMEOUT_HEADER = "errorbar-client-timeout"
"""A pseudo-header that is never sent. A replayed response cannot time out, so a new timeout is a miss."""
ROUTE_HEADER = "errorbar-client-route"
"""A pseudo-header with the client's proxy and Unix socket, which can lead an equal URL to another server."""

CallOwner = threading.Thread | asyncio.Task[Any]

_CHUNK_INTERVAL_S = 0.02
"""The resolution with which the timing of a stream is replayed."""
# Each library is imported only by the app, so its exception types are matched by name.
_CONNECT_ERROR_NAMES = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout"}  # httpx
    | {"ClientConnectorError", "ConnectionTimeoutError"}  # aiohttp
    | {"ConnectTimeoutError"}  # urllib3
)


class PendingCall:
    """A model call whose response is being received.

    If `replayed_response` is set, the interceptor sends nothing and delivers `get_replayed_chunks`.
    """

    def __init__(self, call: ModelCall, credentials: list[str]) -> None:
        self.call, self.credentials = replace(call, started_at=round(time.time(), 4)), credentials
        self.replayed_response: RecordedResponse | None = None
        self.owners: tuple[CallOwner, ...] = ()
        self.is_finished = False
        self._replay_call: ReplayCall | None = None
        self._status: int | None = None
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._encoding, self._error, self._is_exhausted = "", "", False
        self._started_at = self._last_read_at = time.perf_counter()
        self._arrivals: list[tuple[int, float]] = []
        """The offset and the time of the first chunk in each `_CHUNK_INTERVAL_S`."""
        self._interval_end = 0.0

    def attach_replay(self, replay_call: ReplayCall) -> None:
        self._replay_call, self.replayed_response = replay_call, replay_call.response

    def detach_replay(self) -> None:
        """Keep a live response out of the trial's recording."""
        if not self.replayed_response:
            self._replay_call = None

    def get_replayed_chunks(self) -> Iterator[tuple[float, bytes]]:
        """Yield the chunks of `replayed_response`, each with the seconds until its recorded arrival."""
        response, start = self.replayed_response, 0
        assert response
        for end, arrival_ms in (*response.arrivals, (len(response.body), response.latency_ms)):
            yield max(0, self._started_at + arrival_ms / 1000 - time.perf_counter()), response.body[start:end]
            start = end

    def reject_overrun(self, error_type: type[Exception]) -> None:
        """Raise `error_type` if `replayed_response` is partial. Call it when the app reads past its end."""
        if self._replay_call and self.replayed_response and self.replayed_response.is_partial:
            self._replay_call.report_overrun()
            raise error_type("the replayed response ends here")

    def start_response(self, status: int, headers: Iterable[tuple[str, str]], *, is_decoded: bool) -> None:
        """Record the response's head. `is_decoded` is whether the chunks are already decompressed."""
        self._status, self._last_read_at = status, time.perf_counter()
        self._headers = {name.lower(): replace_surrogates(value) for name, value in headers}
        self._encoding = "" if is_decoded else self._headers.get("content-encoding", "")

    def add_chunk(self, chunk: bytes) -> None:
        if not chunk or self.is_finished:
            return
        self._last_read_at = now = time.perf_counter()
        if now > self._interval_end:
            self._arrivals.append((len(self._body), now))
            self._interval_end = now + _CHUNK_INTERVAL_S
        self._body += chunk
        if len(self._body) > MAX_BODY_BYTES:
            self._error, self.is_finished = f"it is larger than {MAX_BODY_BYTES >> 20} MiB", True

    def finish(self, *, is_exhausted: bool = False) -> None:
        """End the call, because its body `is_exhausted` or the app has closed it."""
        if not self.is_finished:
            self._is_exhausted, self.is_finished = is_exhausted, True

    def record_error(self, error: BaseException) -> None:
        if not self.is_finished:
            # The message of a transport's error may contain the URL with its credentials.
            self._error, self._last_read_at = type(error).__name__, time.perf_counter()
            self.is_finished = True
            if any(error_type.__name__ in _CONNECT_ERROR_NAMES for error_type in type(error).__mro__):
                self.call = replace(self.call, sent=False)

    @contextlib.contextmanager
    def finish_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            self.finish()
            raise
        except BaseException as error:
            self.record_error(error)
            raise

    @property
    def declares_tools(self) -> bool:
        return not {"tools", "toolConfig", "functions"}.isdisjoint(self.call.parameters or ())

    def has_running_owner(self) -> bool:
        return any(
            owner.is_alive()
            if isinstance(owner, threading.Thread)
            else not (owner.done() or owner.cancelling())
            for owner in self.owners
        )

    def close(self) -> ModelCall:
        """Stop recording, pass a live response to the replay session, and return the parsed call."""
        call = self._parse_call()
        if call.failed or (call.usage and call.usage.is_complete):
            return call
        return replace(call, estimated_usage=estimate_usage(call))

    def _parse_call(self) -> ModelCall:
        ended_at = self._last_read_at if self._status or self.is_finished else time.perf_counter()
        self.is_finished, latency_ms = True, self._get_elapsed_ms(ended_at)
        call = replace(self.call, latency_ms=latency_ms, replayed=self.replayed_response is not None)
        if self._status is None:
            return replace(call, error=f"no response: {self._error or 'still waiting'}", failed=True)
        if self._status >= 300:
            call = replace(call, error_status=self._status)
        try:
            body = decompress_body(bytes(self._body), self._encoding)
        except Exception:
            error = f"cannot decode the content encoding {format_error_excerpt(self._encoding)}"
            return replace(call, error=error, failed=self._status >= 300)
        is_exhausted = self._is_exhausted or self._headers.get("content-length") == str(len(self._body))
        response = RecordedResponse(
            self._status, self._headers, body, latency_ms, is_partial=not is_exhausted
        )
        if is_streamed := bool(self._arrivals) and wire_formats.is_streamed(response):
            call = replace(call, first_chunk_ms=self._get_elapsed_ms(self._arrivals[0][1]))
        call, has_ended = wire_formats.parse_response(call, response)
        # An error inside a 200 response may be transient, like an error status.
        has_vendor_error = call.error and not call.failed and (is_exhausted or is_streamed)
        if self._replay_call and not (self.replayed_response or self._error or has_vendor_error):
            arrivals = self._list_arrivals(len(body)) if is_streamed else ()
            self._replay_call.finish(replace(response, arrivals=arrivals), is_error_seen_by_app=True)
        if has_ended or is_exhausted or call.failed or has_vendor_error:
            return call
        return replace(call, error=f"incomplete response: {self._error or 'the app stopped reading it'}")

    def _list_arrivals(self, decoded_size: int) -> tuple[tuple[int, float], ...]:
        """Return `RecordedResponse.arrivals`, with a compressed body's offsets scaled to `decoded_size`."""
        return tuple(
            (end * decoded_size // len(self._body), self._get_elapsed_ms(arrived_at))
            for (_, arrived_at), (end, _) in itertools.pairwise(self._arrivals)
        )

    def _get_elapsed_ms(self, time_s: float) -> float:
        return round((time_s - self._started_at) * 1000, 2)
