"""Build providers as the suite loader does, and call them as the engine does."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import msgspec
import pytest
from support.server import MockServer

from errorbar.providers import PROVIDERS, ProviderError
from errorbar.records.exchange import Message, Request


def build_provider(kind, suite_directory=Path(), environ=None, **settings):
    if kind in ("openai", "anthropic", "embeddings"):
        settings.setdefault("model", "my-model")
    provider = msgspec.convert(settings, PROVIDERS.find(kind))
    provider.setup(suite_directory, environ or {})
    return provider


def make_request(prompt="hi", **fields):
    return Request(**{"prompt": prompt, "messages": (Message("user", prompt),), "vars": {}} | fields)


async def send_requests(provider, *requests):
    try:
        async with asyncio.timeout(20):
            return [await provider.send(request, provider.prepare(request)) for request in requests]
    finally:
        await provider.close()


def call_provider(provider, request=None):
    return asyncio.run(send_requests(provider, request or make_request()))[0]


def exchange_with_server(kind, mock_response, request=None, path="", **settings):
    """Serve `mock_response` to a provider. Return the parsed response and the server's request."""
    with MockServer(lambda _: mock_response) as server:
        url_setting = {"url" if kind == "http" else "base_url": server.url + path}
        return call_provider(build_provider(kind, **url_setting, **settings), request), server.requests[0]


def get_response(kind, mock_response, **settings):
    return exchange_with_server(kind, mock_response, **settings)[0]


def get_sent_request(kind, mock_response, request=None, **settings):
    return exchange_with_server(kind, mock_response, request, **settings)[1]


def capture_provider_error(function, *arguments, **keywords):
    with pytest.raises(ProviderError) as caught:
        function(*arguments, **keywords)
    msgspec.json.encode(str(caught.value))
    return caught.value


def get_cache_key(provider, request=None):
    return provider.prepare(request or make_request()), provider.resolved()


def wait_for_exit(pid):
    """Return whether `pid` exits within 4 seconds. A zombie counts, as some containers reap no orphans."""
    for _ in range(200):
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        with contextlib.suppress(OSError):
            if ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return True
        time.sleep(0.02)
    return False
