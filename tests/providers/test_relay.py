import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import uvloop
from providers.harness import build_provider, make_request, wait_for_exit
from support.project import wait_until
from support.server import MockResponse, MockServer, make_chat_response

from errorbar.providers import ProviderError, http_client


@pytest.fixture
def relay_processes(monkeypatch):
    """Return the list of relay processes. One starts at the second response, whatever the CPU load."""
    processes, start = [], http_client._start_relay_process
    monkeypatch.setattr(http_client, "_WINDOW_RESPONSE_COUNT", 1)
    monkeypatch.setattr(http_client, "_is_busy", lambda *_: True)
    monkeypatch.setattr(
        http_client,
        "_start_relay_process",
        lambda child_socket: processes.append(start(child_socket)) or processes[-1],
    )
    return processes


async def send_prompt(provider, prompt):
    return (await provider.send(make_request(prompt), provider.prepare(make_request(prompt)))).output


async def wait_until_async(condition):
    while not condition():  # noqa: ASYNC110 (another thread or process changes it)
        await asyncio.sleep(0.005)


def run_with_relay(handler, scenario):
    """Run `scenario(provider, server)` once the provider's calls go through the relay."""

    async def run_scenario(server):
        provider = build_provider("openai", base_url=server.url, api_key="sk-relayed")
        try:
            async with asyncio.timeout(30):
                await send_prompt(provider, "warm")
                await send_prompt(provider, "warm")
                await wait_until_async(lambda: provider._transport._relay.is_ready)
                await scenario(provider, server)
        finally:
            await provider.close()

    with MockServer(
        lambda request: make_chat_response("") if request.prompt == "warm" else handler(request)
    ) as server:
        uvloop.run(run_scenario(server))


def test_relay_routes_each_response_or_error_and_exits_on_close(relay_processes):
    special = {"limit": MockResponse(429, "slow down", {"Retry-After": "7"}), "hang up": None}

    def handle_request(request):
        return special.get(
            request.prompt, make_chat_response(request.prompt, delay_s=len(request.prompt) % 5 / 100)
        )

    async def check_calls(provider, server):
        prompts = ["é" * n for n in range(1, 40)] + ["x" * 3_000_000]
        assert await asyncio.gather(*(send_prompt(provider, prompt) for prompt in prompts)) == prompts
        assert server.requests[-1].headers["authorization"] == "Bearer sk-relayed"
        limit, dropped = await asyncio.gather(
            *(send_prompt(provider, prompt) for prompt in special), return_exceptions=True
        )
        assert (limit.fault, limit.wait_s) == ("rate_limit", 7)
        assert (dropped.fault, dropped.retry) == ("unavailable", True)
        assert server.url in str(dropped)

    run_with_relay(handle_request, check_calls)
    assert [process.returncode is not None for process in relay_processes] == [True]


def test_cancelled_call_closes_connection(relay_processes):
    closed = threading.Event()

    def stream_forever():
        try:
            while True:
                time.sleep(0.005)
                yield b" "
        finally:
            closed.set()

    async def check_calls(provider, server):
        call = asyncio.create_task(send_prompt(provider, "endless"))
        await wait_until_async(lambda: len(server.requests) == 3)
        call.cancel()
        await wait_until_async(closed.is_set)
        assert await send_prompt(provider, "next") == "next"

    run_with_relay(
        lambda request: (
            MockResponse(body=stream_forever()) if request.prompt == "endless" else make_chat_response("next")
        ),
        check_calls,
    )


def test_relay_crash_fails_pending_calls_without_resending_and_later_calls_are_direct(relay_processes):
    async def check_calls(provider, server):
        call = asyncio.create_task(send_prompt(provider, "slow"))
        await wait_until_async(lambda: len(server.requests) == 3)
        relay_processes[0].kill()
        with pytest.raises(ProviderError) as caught:
            await call
        assert (caught.value.fault, caught.value.retry) == ("unavailable", True)
        assert [await send_prompt(provider, "next") for _ in range(3)] == ["next"] * 3
        assert [request.prompt for request in server.requests].count("slow") == 1

    run_with_relay(
        lambda request: make_chat_response(request.prompt, delay_s=60 if request.prompt == "slow" else 0),
        check_calls,
    )
    assert len(relay_processes) == 1


def test_run_completes_when_relay_cannot_start(project, relay_processes, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(project.directory / "missing"))
    with MockServer(lambda _: make_chat_response("yes")) as server:
        project.write_model_suite(server, cases=20)
        assert project.run().variant["passed"] == len(server.requests) == 20


@pytest.mark.parametrize(
    ("wall_s", "cpu_s", "busy"), [(0.04, 0.039, True), (0.04, 0.01, False), (5, 5, False)]
)
def test_relay_starts_only_for_fast_cpu_bound_calls(monkeypatch, wall_s, cpu_s, busy):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert http_client._is_busy(128, wall_s, cpu_s) is busy


_ALWAYS_RELAYED = """
import pathlib
from errorbar import cli
from errorbar.providers import http_client as relay

def send_request(self, *arguments, original=relay.RelayClient.request):
    pathlib.Path("relayed").touch()
    return original(self, *arguments)

def start_process(child_socket, original=relay._start_relay_process):
    process = original(child_socket)
    pathlib.Path("pid").write_text(str(process.pid))
    return process

relay._WINDOW_RESPONSE_COUNT, relay._is_busy = 1, lambda *_: True
relay._start_relay_process, relay.RelayClient.request = start_process, send_request
cli.main()
"""


def test_killed_run_leaves_no_relay_process_and_resumes(project):
    relayed_calls, killed = itertools.count(), threading.Event()

    def handle_request(request):
        if not killed.is_set():
            time.sleep(0.1)
            if (project.directory / "relayed").exists() and next(relayed_calls) == 4:
                run.send_signal(signal.SIGKILL)
                killed.set()
        return make_chat_response("yes")

    with MockServer(handle_request) as server:
        project.write_model_suite(server, cases=300, concurrency=2)
        with subprocess.Popen([sys.executable, "-c", _ALWAYS_RELAYED, "run"], cwd=project.directory) as run:
            wait_until(killed.is_set)
        assert wait_for_exit((project.directory / "pid").read_text())
        assert project.run("--resume").variant["passed"] == 300
        assert 300 < len(server.requests) <= 302


def test_burst_of_slow_responses_does_not_start_relay(relay_processes):
    async def run_scenario():
        shared, sent = http_client.RelayClient.acquire(), time.monotonic()
        for _ in range(500):
            shared.record_direct_response(sent)
        await asyncio.sleep(0)
        await shared.release()

    uvloop.run(run_scenario())
    assert relay_processes == []
