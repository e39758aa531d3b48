"""Forward a program's requests to one origin, and pass its model calls to the trial's recorder."""

import asyncio
import contextlib
import functools
import logging
import re
import secrets
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from errorbar.providers.capture.content_encoding import MAX_BODY_BYTES
from errorbar.providers.capture.endpoints import is_model_url
from errorbar.providers.capture.pending_call import PendingCall
from errorbar.providers.capture.proxy_policy import CA_VARIABLES
from errorbar.providers.capture.recorder import CAPTURE_DISABLED, SCOPE, CallRecorder
from errorbar.providers.capture.tls_settings import TLS_HEADER, digest_tls_settings
from errorbar.providers.credentials import extract_credentials

_HOP_BY_HOP_HEADERS = frozenset(
    ("connection", "expect", "host", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding")
)
_MAX_HEADER_BYTES = 2**17
_OVERRUN_TIMEOUT_S = 1
"""A program that keeps its connection open this long after a partial replayed response is still reading."""
_TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# aiohttp logs a malformed request with its headers, which may hold a key.
_LOGGER = logging.Logger(__name__, logging.CRITICAL)


class Forwarder:
    """Serves `proxy_url` as an alias of `origin`. It adds no credential and follows no redirect."""

    def __init__(self, proxy_url: str, origin: str, recorder: CallRecorder, env: Mapping[str, str]) -> None:
        self._proxy_url, self._origin, self._recorder, self._env = proxy_url, origin, recorder, env
        self._path_prefix = urlsplit(proxy_url).path
        self._tasks: set[asyncio.Task[object]] = set()
        self._server = web.Server(
            self._handle_request,
            handler_cancellation=True,
            access_log=None,
            logger=_LOGGER,
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        self._ca_paths = tuple(filter(None, map(env.get, CA_VARIABLES)))
        self._tls = _create_tls_context(self._ca_paths) if origin.startswith("https:") else None
        # Connections are not shared between trials, as they would not be between the programs.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    def serve_connection(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        task = loop.create_task(loop.connect_accepted_socket(self._server, connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Close every connection, which cancels the requests in progress."""
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        await self._session.close()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if (path := self._get_upstream_path(request)) is None:
            return web.Response(status=404, text="This path is not the errorbar proxy of a running trial.")
        SCOPE.set(CAPTURE_DISABLED)  # The in-process interceptor would record the call a second time.
        url, headers = self._origin + path, _copy_end_to_end_headers(request.headers)
        try:
            if headers.get("upgrade", "").lower() == "websocket":
                return await self._forward_websocket(request, url, headers)
            headers.popall("upgrade", None)
            if request.headers.get("expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if is_model_url(request.method, url) and (request.content_length or 0) <= MAX_BODY_BYTES:
                return await self._forward_model_call(request, url, headers)
            return await self._forward(
                request, url, headers, request.content if request.body_exists else None
            )
        except _TRANSPORT_ERRORS:
            # The program gets a connection error, as it would without the proxy.
            if request.transport:
                request.transport.close()
            return web.Response(status=502)

    def _get_upstream_path(self, request: web.BaseRequest) -> str | None:
        """Return the path and query to request from the origin, or `None` if the client is not the trial."""
        target, length = request.raw_path, len(self._path_prefix)
        if target.isascii() and secrets.compare_digest(target[:length], self._path_prefix):
            return target[length:] if target[length : length + 1] in ("", "/", "?") else None
        # `new URL("/v1/responses", base)` drops the base's path. The program's API key then identifies it.
        if target.startswith("/") and not target.startswith("/errorbar-"):
            keys = {value for name, value in self._env.items() if name.endswith(("_KEY", "_TOKEN")) and value}
            sent = extract_credentials({name.lower(): value for name, value in request.headers.items()})
            if not keys.isdisjoint(sent):
                return target
        return None

    async def _forward_model_call(
        self, request: web.BaseRequest, url: str, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        body = await request.content.read()
        joined_headers = {name: ", ".join(headers.getall(name)) for name in headers}
        if self._tls and self._recorder.replay_session:
            joined_headers[TLS_HEADER] = digest_tls_settings(paths=self._ca_paths)
        if (pending := self._recorder.start_call(url, joined_headers, body)) is None:
            return await self._forward(request, url, headers, body)
        # Brotli is an optional package, without which the response could not be recorded.
        if "br" in (encodings := re.split(r"\s*,\s*", headers.get("accept-encoding", ""))):
            headers["accept-encoding"] = ", ".join(name for name in encodings if name != "br") or "identity"
        with pending.finish_on_error():
            try:
                if pending.replayed_response:
                    return await _send_replayed_response(request, pending)
                return await self._forward(request, url, headers, body, pending)
            except asyncio.CancelledError:
                pending.finish()  # The program has closed the connection.
                raise

    async def _forward(
        self,
        request: web.BaseRequest,
        url: str,
        headers: CIMultiDict[str],
        body: bytes | aiohttp.StreamReader | None,
        pending: PendingCall | None = None,
    ) -> web.StreamResponse:
        async with self._session.request(
            request.method, URL(url, encoded=True), headers=headers, data=body, allow_redirects=False
        ) as upstream:
            response_headers = _copy_end_to_end_headers(upstream.headers)
            if location := response_headers.get("location"):
                response_headers["location"] = self._convert_location(url, location)
            if pending:
                pending.start_response(upstream.status, upstream.headers.items(), is_decoded=False)
            response = web.StreamResponse(
                status=upstream.status, reason=upstream.reason, headers=response_headers
            )
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                if pending:
                    pending.add_chunk(chunk)
                await response.write(chunk)
            if pending:
                pending.finish(is_exhausted=True)
            return response

    def _convert_location(self, url: str, location: str) -> str:
        """Keep a same-origin redirect on the proxy, as a client drops its key when the origin changes."""
        with contextlib.suppress(ValueError):
            location = urljoin(url, location)
        if location.startswith(f"{self._origin}/"):
            return self._proxy_url + location.removeprefix(self._origin)
        return location

    async def _forward_websocket(
        self, request: web.BaseRequest, url: str, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        """Relay a WebSocket's bytes, without capturing them."""
        target = URL(url, encoded=True)
        lines = [f"GET {target.raw_path_qs} HTTP/1.1", f"Host: {target.raw_authority}", "Connection: Upgrade"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        client = request.transport
        assert client
        loop = asyncio.get_running_loop()
        upstream, upstream_pipe = await loop.create_connection(
            lambda: _Pipe(client), str(target.raw_host), target.port or 0, ssl=self._tls
        )
        with contextlib.closing(upstream):
            client.set_protocol(_Pipe(upstream, request.protocol))
            upstream.write("\r\n".join([*lines, "", ""]).encode(errors="surrogateescape"))
            await upstream_pipe.closed.wait()
        return web.Response()


class _Pipe(asyncio.Protocol):
    """Writes a connection's data to `peer`. `replaced_protocol` is still notified when it closes."""

    def __init__(self, peer: asyncio.Transport, replaced_protocol: asyncio.Protocol | None = None) -> None:
        self._peer, self._replaced_protocol = peer, replaced_protocol
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        if not self._peer.is_closing():
            self._peer.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peer.close()
        self.closed.set()
        if self._replaced_protocol:
            self._replaced_protocol.connection_lost(exc)


async def _send_replayed_response(request: web.BaseRequest, pending: PendingCall) -> web.StreamResponse:
    recorded = pending.replayed_response
    assert recorded
    response = web.StreamResponse(status=recorded.status, headers=_copy_end_to_end_headers(recorded.headers))
    for delay_s, chunk in pending.get_replayed_chunks():
        await asyncio.sleep(delay_s)
        if not response.prepared:
            pending.start_response(recorded.status, recorded.headers.items(), is_decoded=True)
            await response.prepare(request)
        pending.add_chunk(chunk)
        await response.write(chunk)
    if recorded.is_partial:
        await asyncio.sleep(_OVERRUN_TIMEOUT_S)
        pending.reject_overrun(ConnectionError)
    pending.finish(is_exhausted=True)
    return response


def _copy_end_to_end_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict(
        [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS]
    )


@functools.cache
def _create_tls_context(ca_paths: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Node.js and Go accept a private certificate that lacks the extensions which this flag requires.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for path in ca_paths:
        with contextlib.suppress(OSError):
            context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
    return context
