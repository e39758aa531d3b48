"""A loopback chat completions endpoint that records every request and injects faults."""

import asyncio
import contextlib
import json
import random
import re
import threading
import time
from dataclasses import dataclass

import uvloop
from aiohttp import web

from benchmarks.mock import encode_completion

_ANSWER_PATTERN = re.compile(r"(c\d+) seed (\d+) #\d+")


@dataclass
class RecordedCall:
    """One request. For a judge call, `case` and `seed` identify the graded answer."""

    number: int
    judge: bool
    case: str
    seed: int
    key: str
    arrived_s: float
    fault: str | None = None

    @property
    def trial(self):
        return self.case, self.seed


def create_response(text):
    return web.Response(body=encode_completion(text), content_type="application/json")


class FaultyEndpoint:
    """An endpoint whose answers are correct as a function of case and seed, and contain the call number.

    `fault(call, request, answer)` may return a replacement response, and then records the fault's name in
    `call.fault`.
    """

    def __init__(self, fault=None, delay_s=0.0):
        self.fault, self.delay_s = fault, delay_s
        self.pass_rate = 0.9
        self.calls = []

    def __enter__(self):
        self._loop = uvloop.new_event_loop()
        self._runner = self._loop.run_until_complete(self._start_server())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def is_correct(self, case, seed):
        return random.Random(f"{case} {seed}").random() < self.pass_rate

    def create_answer(self, call):
        right = self.is_correct(*call.trial)
        if call.judge:
            return json.dumps({"reason": f"#{call.number}", "verdict": "pass" if right else "fail"})
        return f"{'yes' if right else 'nah'} {call.case} seed {call.seed} #{call.number}"

    async def _start_server(self):
        server = web.Server(self._handle_request, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    async def _handle_request(self, request):
        with contextlib.suppress(ConnectionError):
            call = self._record_call(await request.json(), request.headers.get("Authorization", ""))
            answer = self.create_answer(call)
            if self.fault and (response := await self.fault(call, request, answer)) is not None:
                return response
            if self.delay_s:
                await asyncio.sleep(self.delay_s)
            return create_response(answer)
        return web.Response()

    def _record_call(self, body, authorization):
        judge, prompt = body["model"] == "judge", body["messages"][-1]["content"]
        case, seed = _ANSWER_PATTERN.search(prompt).groups() if judge else (prompt, body.get("seed", 0))
        key = authorization.removeprefix("Bearer ")
        self.calls.append(RecordedCall(len(self.calls), judge, case, int(seed), key, time.monotonic()))
        return self.calls[-1]
