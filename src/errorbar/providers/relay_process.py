"""The relay process, which sends the HTTP requests that it receives on the socket at its stdin."""

import asyncio
import gc
import socket
from functools import cache
from typing import Any

import aiohttp  # noqa: F401 (slow to import, so it loads before the process signals readiness)
import uvloop

from errorbar.provider_errors import ProviderError
from errorbar.providers.http_client import ConnectionPool, ConnectionSettings, HttpResponse, RelayChannel


async def serve_requests() -> None:
    channel = RelayChannel(*await asyncio.open_connection(sock=socket.socket(fileno=0)))
    loop, get_connection_pool = asyncio.get_running_loop(), cache(ConnectionPool)
    running: dict[int, asyncio.Task[None]] = {}

    async def handle_request(request_id: int, settings: ConnectionSettings, arguments: Any) -> None:
        response: HttpResponse | Exception
        try:
            response = await get_connection_pool(settings).request(*arguments)
        except ProviderError as error:
            response = error
        except Exception as error:
            response = RuntimeError(f"in the relay's process: {error!r}")
        running.pop(request_id, None)
        channel.send((request_id, response))

    channel.send((None, None))
    async for batch in channel.receive_batches():
        for request_id, settings, arguments in batch:
            if settings:
                running[request_id] = loop.create_task(handle_request(request_id, settings, arguments))
            elif cancelled := running.pop(request_id, None):
                cancelled.cancel()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)
    uvloop.run(serve_requests())
