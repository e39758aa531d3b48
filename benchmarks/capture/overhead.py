"""Measure the CPU time that capture adds to a model call, through httpx2 with the network stubbed out.

    PYTHONPATH=tests python benchmarks/capture/overhead.py

A trial has two calls with 10 tools and 4,000 characters of messages. The time covers interception, parsing,
totals, tool calls and the encoding of the stored trace.
"""

import json
import time

import httpx2
import msgspec
from capture.vendor_mock import build_chat

from errorbar.providers.capture.installation import intercept_calls
from errorbar.providers.capture.recorder import CallRecorder
from errorbar.records.trace import collect_tool_calls, compact_trace, sum_calls

TRIALS, CALLS_PER_TRIAL = 300, 2
SCHEMA = {"type": "object", "properties": {name: {"type": "string", "description": name} for name in "abcde"}}
TOOLS = [{"type": "function", "function": {"name": f"tool{i}", "parameters": SCHEMA}} for i in range(10)]
MESSAGES = [{"role": "user", "content": f"{index} " + "word " * 80} for index in range(10)]
REQUEST = json.dumps({"model": "mock", "messages": MESSAGES, "tools": TOOLS}).encode()
BODY, EVENTS = build_chat("word " * 100, {"order": "1"}, (1000, 100))
RESPONSES = {
    "not streamed": ("application/json", [json.dumps(BODY).encode()]),
    "100 events": ("text/event-stream", EVENTS[1:2] * (100 - len(EVENTS)) + EVENTS),
    "1,000 events": ("text/event-stream", EVENTS[1:2] * (1000 - len(EVENTS)) + EVENTS),
}


class StubTransport(httpx2.HTTPTransport):
    response = RESPONSES["not streamed"]


def send_stub_response(transport, request):
    content_type, chunks = transport.response
    return httpx2.Response(200, headers={"content-type": content_type}, content=iter(chunks))


def make_calls(client):
    for _ in range(CALLS_PER_TRIAL):
        client.post("http://127.0.0.1/v1/chat/completions", content=REQUEST)


def make_captured_calls(client):
    with CallRecorder() as recorder:
        make_calls(client)
    trace = recorder.recording.trace
    assert sum_calls(trace).usage.input_tokens == 1000 * len(collect_tool_calls(trace)) == 2000
    msgspec.json.encode(compact_trace(trace))


def measure_ms_per_call(run_trial, response):
    transport = StubTransport()
    transport.response = response
    with httpx2.Client(transport=transport, headers={"authorization": "Bearer 0123456789abcdef"}) as client:
        run_trial(client)
        started_at = time.process_time()
        for _ in range(TRIALS):
            run_trial(client)
        return (time.process_time() - started_at) * 1000 / TRIALS / CALLS_PER_TRIAL


def main():
    httpx2.HTTPTransport.handle_request = send_stub_response
    plain_ms = {name: measure_ms_per_call(make_calls, response) for name, response in RESPONSES.items()}
    with intercept_calls():
        for name, response in RESPONSES.items():
            print(f"{name}: {measure_ms_per_call(make_captured_calls, response) - plain_ms[name]:.2f} ms")


if __name__ == "__main__":
    main()
