"""Intercept the network transports of httpx and httpx2, which have the same interface.

A mock or ASGI transport is not patched: it reaches no model, or does so through a network transport.
"""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from errorbar.providers.capture.endpoints import is_model_url
from errorbar.providers.capture.pending_call import ROUTE_HEADER, TIMEOUT_HEADER, PendingCall
from errorbar.providers.capture.recorder import start_call
from errorbar.providers.capture.tls_settings import build_tls_headers


class _RecordedStream:
    """Passes a response's chunks to `pending` as the app reads them."""

    def __init__(self, stream: Any, pending: PendingCall) -> None:
        self._stream, self._pending = stream, pending

    def __iter__(self) -> Iterator[bytes]:
        with self._pending.finish_on_error():
            for chunk in self._stream:
                self._pending.add_chunk(chunk)
                yield chunk
        self._pending.finish(is_exhausted=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._pending.finish_on_error():
            async for chunk in self._stream:
                self._pending.add_chunk(chunk)
                yield chunk
        self._pending.finish(is_exhausted=True)

    def close(self) -> None:
        self._pending.finish()
        self._stream.close()

    async def aclose(self) -> None:
        self._pending.finish()
        await self._stream.aclose()


class _ReplayedStream:
    def __init__(self, pending: PendingCall, error_type: type[Exception]) -> None:
        self._pending, self._error_type = pending, error_type

    def __iter__(self) -> Iterator[bytes]:
        for delay_s, chunk in self._pending.get_replayed_chunks():
            time.sleep(delay_s)
            yield chunk
        self._pending.reject_overrun(self._error_type)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for delay_s, chunk in self._pending.get_replayed_chunks():
            await asyncio.sleep(delay_s)
            yield chunk
        self._pending.reject_overrun(self._error_type)

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


def patch_httpx(httpx: Any) -> None:
    send_request = httpx.HTTPTransport.handle_request
    send_async_request = httpx.AsyncHTTPTransport.handle_async_request
    # The client asserts these base classes.
    stream_type = type("RecordedStream", (_RecordedStream, httpx.SyncByteStream, httpx.AsyncByteStream), {})

    def start_request(transport: Any, request: Any) -> PendingCall | None:
        if not is_model_url(request.method, request.url.path) or not isinstance(
            request.stream, httpx.ByteStream
        ):
            return None
        pool = getattr(transport, "_pool", None)
        headers = dict(request.headers.items()) | {
            TIMEOUT_HEADER: str(request.extensions.get("timeout")),
            ROUTE_HEADER: str([getattr(pool, name, None) for name in ("_proxy_url", "_uds")]),
        }
        url, context = str(request.url), getattr(pool, "_ssl_context", None)
        headers |= build_tls_headers(url, context, request.extensions.get("sni_hostname"))
        return start_call(url, headers, b"".join(request.stream))

    def build_replayed_response(pending: PendingCall) -> Any:
        if (response := pending.replayed_response) is None:
            return None
        stream = _ReplayedStream(pending, httpx.ReadError)
        headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
        return httpx.Response(response.status, headers=headers, stream=stream)

    def record_response(pending: PendingCall, response: Any) -> Any:
        pending.start_response(response.status_code, response.headers.items(), is_decoded=False)
        response.stream = stream_type(response.stream, pending)
        return response

    @functools.wraps(send_request)
    def handle_request(transport: Any, request: Any) -> Any:
        if (pending := start_request(transport, request)) is None:
            return send_request(transport, request)
        with pending.finish_on_error():
            response = build_replayed_response(pending) or send_request(transport, request)
        return record_response(pending, response)

    @functools.wraps(send_async_request)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        if (pending := start_request(transport, request)) is None:
            return await send_async_request(transport, request)
        with pending.finish_on_error():
            response = build_replayed_response(pending) or await send_async_request(transport, request)
        return record_response(pending, response)

    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request
