"""Send an HTTP request from this process or, when HTTP saturates a core, through the relay process.

HTTP is about half of a trial's CPU time. With a high-latency endpoint, the relay process never starts.
"""

import asyncio
import contextlib
import importlib
import itertools
import os
import pickle
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec import Struct
lazy import aiohttp
lazy from yarl import URL

from errorbar.provider_errors import MAX_RESPONSE_BYTES, ProviderError
from errorbar.providers.url import ParsedUrl, find_proxy
from errorbar.version import VERSION

CONNECT_TIMEOUT_S = 10
# Gateways drop a connection that is idle for about four minutes, and generation can take longer.
_KEEP_ALIVE_S = 60
if sys.platform == "darwin":
    _IDLE_OPTION = socket.TCP_KEEPALIVE
else:
    _IDLE_OPTION = socket.TCP_KEEPIDLE


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    """Keyed by lower-case header name."""
    text: str


class ConnectionSettings(Struct, frozen=True):
    """The host description, proxy and CA file that identify a connection pool."""

    display_host: str
    """The host as shown in error messages."""
    proxy: str | None
    ca_file: str | None


class ConnectionPool:
    """A pool of connections to one host. aiohttp is slow to import, so it loads on the first request."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self._display_host, self._proxy, self._ca_file = (
            settings.display_host,
            settings.proxy,
            settings.ca_file,
        )
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> HttpResponse:
        """Send a request and return the response, whatever its status. `url` must be percent-encoded."""
        session = self._session = self._session or self._open_session()
        try:
            # Following a redirect would send the API key and the prompt to an unconfigured host.
            async with session.request(
                method, _parse_encoded_url(url), headers=headers, data=body, allow_redirects=False
            ) as response:
                response_headers = {name.lower(): value for name, value in response.headers.items()}
                return HttpResponse(response.status, response_headers, await _read_body(response))
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            hint = ""
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                hint = " To trust a private certificate authority, set SSL_CERT_FILE."
            raise ProviderError(
                "blocked", f"cannot connect to {self._display_host}: {error}.{hint}"
            ) from None
        except aiohttp.ClientResponseError as error:
            # `str(error)` contains the full URL, including any API key or proxy password.
            message = f"no HTTP response from {self._display_host}: {error.status} {error.message[:200]}"
            if error.status in (403, 407):
                raise ProviderError("blocked", message) from None
            was_sent = not isinstance(error, aiohttp.ClientHttpProxyError)
            raise ProviderError("unavailable", message, retry=True, target_failed=was_sent) from None
        except aiohttp.ConnectionTimeoutError:
            message = f"no connection to {self._display_host} within {CONNECT_TIMEOUT_S} s"
            raise ProviderError("unavailable", message, retry=True) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            message = (
                f"the connection to {self._display_host} failed: {str(error)[:300] or type(error).__name__}"
            )
            was_sent = not isinstance(error, aiohttp.ClientConnectorError)
            raise ProviderError("unavailable", message, retry=True, target_failed=was_sent) from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        if self._proxy and not self._proxy.startswith(("http://", "https://")):
            raise ProviderError("blocked", "the proxy in the environment must be an http or https URL.")
        try:
            tls = ssl.create_default_context(cafile=self._ca_file) if self._ca_file else True
        except OSError as error:
            raise ProviderError("blocked", f"cannot read SSL_CERT_FILE: {error}") from None
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=_create_keepalive_socket),
            # A cookie would let one trial affect the next.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": f"errorbar/{VERSION}"},
            proxy=self._proxy,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        )


def _create_keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    tcp_socket = socket.socket(*address[:3])
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    tcp_socket.setsockopt(socket.IPPROTO_TCP, _IDLE_OPTION, _KEEP_ALIVE_S)
    return tcp_socket


@lru_cache(maxsize=64)
def _parse_encoded_url(url: str) -> URL:
    return URL(url, encoded=True)


async def _read_body(http_response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    while chunk := await http_response.content.readany():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise ProviderError("bad_reply", f"the response is larger than {MAX_RESPONSE_BYTES >> 20} MiB")
    return body.decode(errors="replace").removeprefix("\ufeff")


__all__ = ["HttpResponse", "HttpTransport"]


class HttpTransport:
    """An HTTP client for one host that switches from direct requests to the relay process under load."""

    _has_instances: ClassVar[bool] = False

    @classmethod
    def import_client_library(cls) -> None:
        """Import aiohttp if any provider uses HTTP. The import blocks the event loop for over 100 ms."""
        if cls._has_instances:
            importlib.import_module("aiohttp")

    def __init__(self, parsed_url: ParsedUrl, environ: Mapping[str, str]) -> None:
        HttpTransport._has_instances = True
        proxy = find_proxy(parsed_url, environ)
        self._settings = ConnectionSettings(
            display_host=f"{parsed_url.origin} through the proxy" if proxy else parsed_url.origin,
            proxy=proxy,
            ca_file=environ.get("SSL_CERT_FILE") if parsed_url.scheme == "https" else None,
        )
        self._connection_pool = ConnectionPool(self._settings)
        self._relay: RelayClient | None = None

    def get_credentials(self) -> list[str]:
        password = urlsplit(self._settings.proxy or "").password
        return [password] if password else []

    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> HttpResponse:
        """Send a request and return the response, whatever its status. `url` must be percent-encoded."""
        relay = self._relay = self._relay or RelayClient.acquire()
        if relay.is_ready:
            return await relay.request(self._settings, method, url, headers, body)
        sent_at = time.monotonic()
        response = await self._connection_pool.request(method, url, headers, body)
        relay.record_direct_response(sent_at)
        return response

    async def close(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            await relay.release()
        await self._connection_pool.close()


# The relay process starts when a window of responses exceeds both the rate and the CPU threshold.
_WINDOW_RESPONSE_COUNT = 128
_MIN_RESPONSES_PER_S = 500
_MIN_CPU_FRACTION = 0.75

_LENGTH_PREFIX_BYTES = 8
# Smaller batches let both processes work at once, and larger ones save system calls.
_MAX_BATCH_SIZE = 16


class RelayChannel:
    """One end of the socket between this process and the relay process. Messages are sent in batches."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._batch: list[Any] = []

    def send(self, message: Any) -> None:
        self._batch.append(message)
        if len(self._batch) == 1:
            self._loop.call_soon(self._flush)
        elif len(self._batch) >= _MAX_BATCH_SIZE:
            self._flush()

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch and not self._writer.is_closing():
            content = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(content).to_bytes(_LENGTH_PREFIX_BYTES) + content)

    async def receive_batches(self) -> AsyncIterator[list[Any]]:
        """Yield each received batch of messages until the peer disconnects."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_PREFIX_BYTES))
                yield pickle.loads(await self._reader.readexactly(size))


class RelayClient:
    """The client of the relay process, shared per event loop. If the process fails, requests go direct."""

    _instances_by_loop: ClassVar[dict[asyncio.AbstractEventLoop, RelayClient]] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_ready = False
        self._loop = loop
        self._reference_count = 0
        self._response_count = _WINDOW_RESPONSE_COUNT
        self._window_start = (0.0, 0.0)
        self._task: asyncio.Task[None] | None = None
        self._request_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[HttpResponse | Exception]] = {}

    @classmethod
    def acquire(cls) -> RelayClient:
        loop = asyncio.get_running_loop()
        relay = cls._instances_by_loop.setdefault(loop, cls(loop))
        relay._reference_count += 1
        return relay

    async def release(self) -> None:
        self._reference_count -= 1
        if not self._reference_count:
            del self._instances_by_loop[self._loop]
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])

    def record_direct_response(self, sent_at: float) -> None:
        """Count a direct response, and start the relay process if the rate and CPU load are high.

        A window is evaluated only once it spans an entire request, because slow responses arrive in bursts.
        """
        self._response_count += 1
        if self._task or self._response_count < _WINDOW_RESPONSE_COUNT or sent_at < self._window_start[0]:
            return
        previous_start, self._window_start = self._window_start, (time.monotonic(), time.thread_time())
        response_count, self._response_count = self._response_count, 0
        if previous_start[0] and _is_busy(
            response_count,
            self._window_start[0] - previous_start[0],
            self._window_start[1] - previous_start[1],
        ):
            self._task = self._loop.create_task(self._run_process())

    async def request(
        self,
        settings: ConnectionSettings,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> HttpResponse:
        request_id = next(self._request_ids)
        future: asyncio.Future[HttpResponse | Exception] = self._loop.create_future()
        self._pending[request_id] = future
        self._channel.send((request_id, settings, (method, url, headers, body)))
        try:
            response = await future
        finally:
            if self._pending.pop(request_id, None):
                # The call was cancelled, so its connection must close.
                self._channel.send((request_id, None, None))
        if isinstance(response, Exception):
            raise response
        return response

    async def _run_process(self) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            parent_socket, child_socket = map(stack.enter_context, socket.socketpair())
            # The relay has its own session, so it does not get SIGINT. It exits when the socket closes.
            process = stack.enter_context(_start_relay_process(child_socket))
            stack.callback(process.kill)
            child_socket.close()
            reader, writer = await asyncio.open_connection(sock=parent_socket)
            stack.callback(writer.transport.abort)
            stack.callback(self._fail_pending_requests)
            self._channel = RelayChannel(reader, writer)
            async for batch in self._channel.receive_batches():
                self.is_ready = True
                for request_id, response in batch:
                    if (future := self._pending.pop(request_id, None)) and not future.done():
                        future.set_result(response)

    def _fail_pending_requests(self) -> None:
        self.is_ready = False
        while self._pending:
            if not (future := self._pending.popitem()[1]).done():
                message = "the connection failed: the relay process exited"
                future.set_result(ProviderError("unavailable", message, retry=True))


def _is_busy(response_count: int, wall_s: float, cpu_s: float) -> bool:
    return (
        wall_s < response_count / _MIN_RESPONSES_PER_S
        and cpu_s > _MIN_CPU_FRACTION * wall_s
        and (os.cpu_count() or 1) > 1
    )


def _start_relay_process(child_socket: socket.socket) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "errorbar.providers.relay_process"]
    devnull = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=child_socket.fileno(), stdout=devnull, stderr=devnull, start_new_session=True
    )
