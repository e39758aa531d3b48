"""A chat completions endpoint on loopback that answers at once, or after `--delay-ms`. It prints its URL."""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import urllib.request

import uvloop

FAILING_KEYWORD = "riddle"
"""A request with this word gets an answer that fails the benchmarks' checks."""


def encode_completion(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 12, "completion_tokens": 6, "total_tokens": 18}
    envelope = {"id": "chatcmpl-1", "object": "chat.completion", "created": 0, "model": "mock"}
    return json.dumps(envelope | {"choices": [choice], "usage": usage}).encode()


@contextlib.contextmanager
def start_mock_server(delay_ms=0, varied=False):
    """Start the endpoint in a subprocess, and yield its URL."""
    command = [sys.executable, __file__, "--delay-ms", str(delay_ms), *(["--varied"] if varied else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def get_call_count(url):
    """Return the number of completion requests that the endpoint has received."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return int(response.read())


async def run_server(delay_s, varied):
    # Not at the top: a child's peak memory starts from that of the process that times it.
    from aiohttp import web

    correct_body, wrong_body, failing_keyword = (
        encode_completion("The answer is 42."),
        encode_completion("I cannot say."),
        FAILING_KEYWORD.encode(),
    )
    calls = 0

    async def handle_request(request):
        nonlocal calls
        if request.method == "GET":
            return web.Response(text=str(calls))
        number = calls = calls + 1
        request_body = await request.read()
        if delay_s:
            await asyncio.sleep(delay_s)
        body = wrong_body if failing_keyword in request_body else correct_body
        if varied:
            body = body.replace(b'."', b' (%d)."' % number)
        return web.Response(body=body, content_type="application/json")

    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=0)
    parser.add_argument("--varied", action="store_true", help="never give the same answer twice")
    options = parser.parse_args()
    uvloop.run(run_server(options.delay_ms / 1000, options.varied))
