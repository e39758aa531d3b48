"""Point a program's base-URL variables at loopback ports that exist for one run of that program."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urlsplit

from errorbar.providers.capture.proxy_policy import PROXY_HOST, ProxyPlan
from errorbar.providers.capture.recorder import CallRecorder, Recording, get_current_recorder
lazy from errorbar.providers.capture.proxy_forwarder import Forwarder


class _Listener:
    """The port for one upstream origin. aiohttp is slow to import, so it loads on the first connection."""

    def __init__(self, origin: str, recorder: CallRecorder, env: Mapping[str, str]) -> None:
        self._origin, self._recorder, self._env = origin, recorder, env
        self._socket = socket.create_server((PROXY_HOST, 0), backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        # With the upstream host in the path, a program that searches the URL for it still finds it.
        path = f"/errorbar-{secrets.token_hex(16)}/{urlsplit(origin).netloc.strip('[').replace(']', '')}"
        self.url = f"http://{PROXY_HOST}:{self._socket.getsockname()[1]}{path}"
        self._forwarder: Forwarder | None = None
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept_connection)

    def _accept_connection(self) -> None:
        self._forwarder = self._forwarder or Forwarder(self.url, self._origin, self._recorder, self._env)
        with contextlib.suppress(OSError):
            self._forwarder.serve_connection(self._socket.accept()[0])

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        if self._forwarder:
            await self._forwarder.close()


class CaptureProxy:
    """The environment for a program whose model calls are captured."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        self.listeners: dict[str, _Listener] = {}

    def restore_urls(self, text: str) -> str:
        """Replace the proxy's URLs in a program's output, which would otherwise differ in every trial."""
        for origin, listener in self.listeners.items():
            text = text.replace(listener.url, origin)
        return text


@contextlib.asynccontextmanager
async def open_proxy(plan: ProxyPlan, env: Mapping[str, str]) -> AsyncIterator[CaptureProxy]:
    """Record the calls to the URLs of `plan` with the current recorder, if there is one."""
    proxy, recorder = CaptureProxy(env), get_current_recorder()
    async with contextlib.AsyncExitStack() as exit_stack:
        for name, url in plan.base_urls.items():
            origin = "/".join(url.split("/")[:3])
            if recorder and origin not in proxy.listeners:
                # Without a free port, the program runs uncaptured.
                with contextlib.suppress(OSError):
                    proxy.listeners[origin] = _Listener(origin, recorder, env)
                    exit_stack.push_async_callback(proxy.listeners[origin].close)
            if listener := proxy.listeners.get(origin):
                proxy.env = {**proxy.env, name: listener.url + url.removeprefix(origin)}
        yield proxy
    if plan.may_miss_calls and recorder and recorder.has_calls:
        # A check of a limit or of a forbidden tool must not pass on a part of the calls.
        recorder.recording += Recording(may_miss_calls=True, may_miss_tool_calls=True)
