"""Inject rate limits, errors, stalls and malformed text, and verify every trial's outcome."""

import asyncio
import random
import socket
import struct
import time
from collections import Counter
from dataclasses import dataclass

from aiohttp import web

from benchmarks.faults.endpoint import FaultyEndpoint, create_response
from benchmarks.faults.environment import FaultEnvironment, get_only_variant
from benchmarks.mock import encode_completion

RATE_LIMIT_PER_S = 20


class ServerRateLimiter:
    """A token bucket with capacity `burst` or, without `burst`, a fixed-window counter of one second."""

    def __init__(self, burst, retry_after=None):
        self._burst = burst
        self._headers = {"Retry-After": retry_after} if retry_after else {}
        self._tokens, self._updated_s = burst or RATE_LIMIT_PER_S, None

    def try_acquire(self, now):
        self._updated_s = self._updated_s or now
        if self._burst:
            self._tokens, self._updated_s = (
                min(self._burst, self._tokens + (now - self._updated_s) * RATE_LIMIT_PER_S),
                now,
            )
        elif now - self._updated_s >= 1:
            self._tokens, self._updated_s = RATE_LIMIT_PER_S, self._updated_s + int(now - self._updated_s)
        taken = self._tokens >= 1
        self._tokens -= taken
        return taken

    async def __call__(self, call, *_):
        if self.try_acquire(call.arrived_s):
            return None
        call.fault = "429"
        return web.Response(status=429, headers=self._headers)


def run_under_rate_limit(directory, cap, delay_s=0.0, cases=200, flags=()):
    """Return the 429 count and the seconds from the first call to the last."""
    with FaultyEndpoint(cap, delay_s) as endpoint:
        environment = FaultEnvironment(directory, endpoint, cases)
        counts = _verify_trial_counts(environment, cases, environment.run("--seed", 1, *flags))
    assert not counts.errored, f"{counts.errored} trials ran out of retries"
    return counts.faults, counts.seconds


async def _send_status(status, **headers):
    return web.Response(status=status, headers=headers, text="try later")


async def _reset_connection(request, _):
    linger_for_no_time = struct.pack("ii", 1, 0)
    request.transport.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, linger_for_no_time
    )
    request.transport.abort()
    return web.Response()


async def _send_partial_body(request, answer):
    complete = encode_completion(answer)
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(complete[: len(complete) // 2])
    return response


async def _reset_during_body(request, answer):
    await _send_partial_body(request, answer)
    return await _reset_connection(request, answer)


async def _never_respond(*_):
    await asyncio.Event().wait()


async def _stall_during_body(request, answer):
    await _send_partial_body(request, answer)
    await _never_respond()


def _create_endless_handler(chunk, pause_s):
    async def send(request, answer):
        response = await _send_partial_body(request, answer)
        while True:
            await response.write(chunk)
            await asyncio.sleep(pause_s)

    return send


def _create_raw_bytes_handler(value):
    """Return a handler that inserts the raw bytes `value` into the JSON response."""

    async def send(_, answer):
        response = create_response(answer + " ODD")
        response.body = response.body.replace(b"ODD", value)
        return response

    return send


async def _send_malformed_error(*_):
    return web.Response(status=500, body=b'{"error": {"message": "\\ud800 \xff\\u0000 \x1b[2J"}}')


async def _send_malformed_header(request, _):
    request.transport.write(
        b"HTTP/1.1 503 \xff\r\nX-Request-Id: \xed\xa0\x80\xff\r\nConnection: close\r\n\r\n"
    )
    request.transport.close()
    return web.Response()


FAULTS = {
    "429": lambda *_: _send_status(429),
    "500": lambda *_: _send_status(500),
    "reset": _reset_connection,
    "reset in mid-reply": _reset_during_body,
    "silence": _never_respond,
    "stall in mid-reply": _stall_during_body,
    "endless, slowly": _create_endless_handler(b" ", 0.05),
    "endless, at full speed": _create_endless_handler(b" " * 2**20, 0),
    "bad UTF-8": _create_raw_bytes_handler(b"\xff\xc3\xed\xa0\x80"),
    "lone surrogate": _create_raw_bytes_handler(rb"\ud83d"),
    "escaped NUL": _create_raw_bytes_handler(rb"\u0000"),
    "raw NUL": _create_raw_bytes_handler(b"\0"),
    "bad text in an error": _send_malformed_error,
    "bad text in a header": _send_malformed_header,
}
READABLE_FAULTS = ("bad UTF-8", "escaped NUL")


@dataclass
class TrafficCounts:
    calls: int
    faults: int
    errored: int
    seconds: float


def _verify_trial_counts(environment, cases, completed):
    """Assert that trial outcomes and the report's call count match the endpoint's recorded calls."""
    variant, recorded_calls = get_only_variant(completed), environment.endpoint.calls
    answers = [call for call in recorded_calls if call.fault in (None, *READABLE_FAULTS)]
    answered = {call.case: call for call in answers}
    lines = {line["case"]: line for line in environment.read_trial_lines()}
    assert len(lines) == variant["trials"] == cases
    for case, line in lines.items():
        if call := answered.get(case):
            assert line.get("output", "").startswith(environment.endpoint.create_answer(call)), (call, line)
            assert line["outcome"] == ("pass" if environment.endpoint.is_correct(*call.trial) else "fail"), (
                line
            )
        else:
            assert (line["outcome"], bool(line["reason"])) == ("error", True), line
    outcomes = Counter(line["outcome"] for line in lines.values())
    assert [variant[name] for name in ("passed", "failed", "errored")] == [
        outcomes[name] for name in ("pass", "fail", "error")
    ]
    assert variant["provider"]["calls"] == len(recorded_calls), (variant["provider"], len(recorded_calls))
    assert completed.returncode == (3 if outcomes["error"] else 1 if outcomes["fail"] else 0)
    assert not {"\0", "\x1b"} & set(completed.stderr)
    faults = sum(call.fault is not None for call in recorded_calls)
    return TrafficCounts(
        len(recorded_calls),
        faults,
        outcomes["error"],
        recorded_calls[-1].arrived_s - recorded_calls[0].arrived_s,
    )


def _run_and_resume(directory, fault, cases, flags, **settings):
    """Run with the fault, and then resume without it."""
    with FaultyEndpoint(fault) as endpoint:
        environment = FaultEnvironment(directory, endpoint, cases, **settings)
        counts = _verify_trial_counts(environment, cases, environment.run("--seed", 1, *flags))
        if counts.errored:
            endpoint.fault = None
            assert not _verify_trial_counts(environment, cases, environment.run("--resume")).errored
    return counts


def run_with_faults(directory, names, seed, cases=200, fraction=0.2, **settings):
    """Run with one of the faults in `names` injected into `fraction` of the attempts."""
    attempts = Counter()

    async def fault(call, request, answer):
        attempts[call.case] += 1
        rng = random.Random(f"{seed} {call.case} {attempts[call.case]}")
        if rng.random() >= fraction:
            return None
        call.fault = rng.choice(names)
        return await FAULTS[call.fault](request, answer)

    return _run_and_resume(directory, fault, cases, ("-j", 32), **{"timeout_s": 3} | settings)


def run_with_429_burst(directory, seconds, retry_after=None, cases=200):
    """Run against an endpoint that returns 429 for `seconds` after 50 answers."""
    started = None

    async def fault(call, *_):
        nonlocal started
        started = started or (call.number >= 50 and time.monotonic())
        if not started or call.arrived_s > started + seconds:
            return None
        call.fault = "429"
        return await _send_status(429, **({"Retry-After": retry_after} if retry_after else {}))

    return _run_and_resume(directory, fault, cases, ())
