"""Intercept aiohttp, which google-genai and LiteLLM use for async calls, with a client middleware."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import ClientRequest, ClientResponse, StreamReader
from aiohttp.client_proto import ResponseHandler

from errorbar.providers.capture.endpoints import is_model_url
from errorbar.providers.capture.pending_call import ROUTE_HEADER, TIMEOUT_HEADER, PendingCall
from errorbar.providers.capture.recorder import start_call
from errorbar.providers.capture.tls_settings import build_tls_headers

_REPLAY_AGENT = "errorbar/replay"


def patch_aiohttp(module: Any) -> None:
    send_request = module.ClientSession._request

    # google-genai inspects this method's signature, which `wraps` preserves.
    @functools.wraps(send_request)
    async def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        is_own_session = session.headers.get("user-agent", "").startswith("errorbar/")
        if not is_own_session and is_model_url(method, f"/{str_or_url}"):
            middlewares = options.get("middlewares")
            is_decoded = options.get("auto_decompress")
            timeout = options.get("timeout")
            intercept = functools.partial(
                _intercept_request,
                is_decoded=session.auto_decompress if is_decoded is None else is_decoded,
                client_timeout=timeout
                if isinstance(timeout, module.ClientTimeout | float | int)
                else session.timeout,
            )
            options["middlewares"] = (
                *((session._middlewares if middlewares is None else middlewares) or ()),
                intercept,
            )
        return await send_request(session, method, str_or_url, **options)

    module.ClientSession._request = request


async def _intercept_request(
    request: ClientRequest,
    send: Callable[[ClientRequest], Awaitable[ClientResponse]],
    *,
    is_decoded: bool,
    client_timeout: object,
) -> ClientResponse:
    pending = None
    if isinstance(request.body, aiohttp.BytesPayload):
        headers = {str(name): value for name, value in request.headers.items()}
        url, connector = str(request.url), request.session.connector
        route = request.proxy, getattr(connector, "path", None)
        tls = getattr(connector, "_ssl", True) if request.ssl is True else request.ssl
        headers |= build_tls_headers(url, getattr(tls, "fingerprint", tls), request.server_hostname)
        headers |= {TIMEOUT_HEADER: str(client_timeout), ROUTE_HEADER: str(route)}
        pending = start_call(url, headers, await request.body.as_bytes())
    if pending is None:
        return await send(request)
    with pending.finish_on_error():
        response = await (_replay_response(request, pending) if pending.replayed_response else send(request))
    pending.start_response(response.status, response.headers.items(), is_decoded=is_decoded)
    _record_reads(response.content, pending)
    return response


def _record_reads(reader: StreamReader, pending: PendingCall) -> None:
    """Pass the chunks of `reader` to `pending`. The reader has slots, so its class is replaced."""
    unread_bytes = len(pending.replayed_response.body) if pending.replayed_response else -1

    def finish_at_end() -> None:
        if reader.at_eof():
            pending.finish(is_exhausted=True)

    class RecordedReader(StreamReader):
        __slots__ = ()

        def _read_nowait_chunk(self, n: int) -> bytes:
            nonlocal unread_bytes
            pending.add_chunk(chunk := super()._read_nowait_chunk(n))
            unread_bytes -= len(chunk)
            finish_at_end()
            return chunk

        async def _wait(self, func_name: str) -> None:
            with pending.finish_on_error():
                if unread_bytes == 0:
                    pending.reject_overrun(aiohttp.ClientPayloadError)
                await super()._wait(func_name)

        def set_exception(self, exc: BaseException, *arguments: Any) -> None:
            if type(exc) is aiohttp.ClientConnectionError:  # The app has closed the response.
                pending.finish()
            else:
                pending.record_error(exc)
            super().set_exception(exc, *arguments)

    if type(reader) is StreamReader:
        reader.__class__ = RecordedReader
    reader.on_eof(finish_at_end)


class _NullTransport(asyncio.Transport):
    """Discards the request of a replayed call."""

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    write = writelines = close = abort = pause_reading = resume_reading = _ignore

    def is_closing(self) -> bool:
        return False


async def _replay_response(request: ClientRequest, pending: PendingCall) -> ClientResponse:
    """Return a real `ClientResponse`, by feeding the replayed bytes to aiohttp's own protocol."""
    loop, response = asyncio.get_running_loop(), pending.replayed_response
    assert response
    protocol = ResponseHandler(loop)
    protocol.connection_made(_NullTransport())
    headers = response.headers | {"transfer-encoding": "chunked"}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    protocol.data_received(f"HTTP/1.1 {response.status} OK\r\n{header_lines}\r\n".encode())

    class ReplayConnector(aiohttp.BaseConnector):
        async def _create_connection(self, *arguments: Any) -> ResponseHandler:
            return protocol

    chunks = pending.get_replayed_chunks()

    def deliver_chunks(chunk: bytes = b"") -> None:
        if chunk and protocol.transport:
            protocol.data_received(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if arrival := next(chunks, None):
            loop.call_later(arrival[0], deliver_chunks, arrival[1])
        elif protocol.transport and not response.is_partial:
            protocol.data_received(b"0\r\n\r\n")

    async with aiohttp.ClientSession(
        connector=ReplayConnector(force_close=True),
        connector_owner=False,
        headers={"user-agent": _REPLAY_AGENT},
        response_class=request.response_class,
    ) as session:
        client_response = await session.post(request.url)
    deliver_chunks()
    return client_response
