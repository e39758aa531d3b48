"""Build the ASGI application from the REST endpoints and the pages, and serve it."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

import uvicorn
from sqlalchemy.exc import OperationalError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response

from errorbar.errors import InputError, StoreError
from errorbar.records.server_api import API_PREFIX
from errorbar.reports import html
from errorbar.server.storage import ServerStorage
from errorbar.server.web import (
    account_pages,  # noqa: F401 (importing them declares their views)
    project_pages,  # noqa: F401 (importing them declares their views)
)
from errorbar.server.web.app_state import AppState
from errorbar.server.web.endpoints import build_error_response
from errorbar.server.web.page_routing import PAGE_ROUTES
from errorbar.server.web.rest import ENDPOINTS
from errorbar.viewer.security import SECURITY_HEADERS

_PRUNE_INTERVAL_S = 3600
_STORAGE_ERRORS = (OperationalError, OSError, StoreError)
_LOG = logging.getLogger("uvicorn.error")


def serve_team_server(storage: ServerStorage, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the application until interrupted, and call `on_ready` with the URL once it has started."""
    is_v6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}.") from None
    url = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
    config = uvicorn.Config(
        create_app(storage, lambda: on_ready(url)),
        log_level="warning",
        access_log=False,
        server_header=False,
        headers=list(SECURITY_HEADERS.items()),
        ws="none",
        timeout_graceful_shutdown=30,
    )
    # uvicorn completes in-flight requests, and then re-raises the signal.
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def create_app(storage: ServerStorage, on_started: Callable[[], None]) -> Starlette:
    @contextlib.asynccontextmanager
    async def manage_lifespan(app: Starlette) -> AsyncIterator[None]:
        app.state.errorbar = AppState(storage)
        prune_task = asyncio.create_task(_prune_periodically(storage))
        on_started()
        yield
        prune_task.cancel()

    handled_errors = (HTTPException, ClientDisconnect, *_STORAGE_ERRORS, Exception)
    return Starlette(
        routes=[route.build_route() for route in ENDPOINTS] + [route.build_route() for route in PAGE_ROUTES],
        middleware=[Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers=dict.fromkeys(handled_errors, _handle_exception),
        lifespan=manage_lifespan,
    )


async def _prune_periodically(storage: ServerStorage) -> None:
    while True:
        try:
            await run_in_threadpool(storage.prune_expired)
        except _STORAGE_ERRORS as error:
            _LOG.error("Could not delete expired data: %s", error)
        await asyncio.sleep(_PRUNE_INTERVAL_S)


async def _handle_exception(request: Request, error: Exception) -> Response:
    status, message, headers = (
        HTTPStatus.INTERNAL_SERVER_ERROR,
        "Internal server error. See the server's log.",
        {},
    )
    if isinstance(error, HTTPException):
        status, message, headers = (
            HTTPStatus(error.status_code),
            f"{error.detail}.",
            dict(error.headers or {}),
        )
    elif isinstance(error, _STORAGE_ERRORS):
        _LOG.error("%s", getattr(error, "orig", error))
        status, message = HTTPStatus.SERVICE_UNAVAILABLE, "The server cannot use its database or its disk."
    if request.scope["path"].startswith(API_PREFIX):
        return build_error_response(status, message, headers)
    return HTMLResponse(html.render_notice_page(status.phrase, message), status, headers)
