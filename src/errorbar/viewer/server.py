"""The viewer's HTTP server, which listens on loopback and accepts only loopback `Host` headers."""

import asyncio
import contextlib
import re
import signal
import socket
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import parse_qsl

from aiohttp import web

from errorbar.errors import InputError
from errorbar.viewer.routes import ViewerRoutes
from errorbar.viewer.security import SECURITY_HEADERS, validate_post_request

_DEFAULT_PORT = 7350
# This prevents DNS rebinding: a site can resolve to 127.0.0.1, but cannot send one of these hosts.
# Any port is accepted, to support port forwarding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def serve_viewer(routes: ViewerRoutes, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve `routes` until interrupted, and call `on_ready` with the URL once listening."""
    with _create_listener(port) as listener:
        asyncio.run(_serve_until_signal(routes, listener, on_ready))


def _create_listener(port: int | None) -> socket.socket:
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", _DEFAULT_PORT))
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


async def _handle_post(routes: ViewerRoutes, request: web.BaseRequest) -> web.Response:
    if rejection := validate_post_request(request.headers, request.content_length):
        return web.Response(status=rejection[0], text=rejection[1])
    form = dict(parse_qsl((await request.read()).decode(errors="replace")))
    status, page = routes.post(request.path, form)
    redirect_headers = {"Location": request.rel_url.raw_path} if status == HTTPStatus.SEE_OTHER else {}
    return web.Response(
        status=status, text=page, content_type="text/html", headers=SECURITY_HEADERS | redirect_headers
    )


async def _serve_until_signal(
    routes: ViewerRoutes, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    async def handle_request(request: web.BaseRequest) -> web.Response:
        if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
            return web.Response(status=HTTPStatus.FORBIDDEN, text="Use 127.0.0.1 or localhost.\n")
        if request.method == "POST" and routes.accepts_post(request.path):
            return await _handle_post(routes, request)
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=HTTPStatus.METHOD_NOT_ALLOWED, headers={"Allow": "GET, HEAD"})
        status, page = routes.get(request.path, list(request.query.items()))
        return web.Response(status=status, text=page, content_type="text/html", headers=SECURITY_HEADERS)

    stopped = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopped.set)
    runner = web.ServerRunner(web.Server(handle_request, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}")
        await stopped.wait()
    finally:
        await runner.cleanup()
