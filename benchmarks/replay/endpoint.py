"""A loopback mock of both of the agent's APIs, which counts calls and answers each case at its pass rate."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

WORSE_MARKER = "Refuse if unsure."
"""A system prompt that contains this text gets `worse_pass_rates`."""


class MockEndpoint(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, pass_rates: np.ndarray, worse_pass_rates: np.ndarray, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.pass_rates, self.worse_pass_rates = pass_rates, worse_pass_rates
        self.call_count = 0
        self._random, self._lock = np.random.default_rng(seed), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def count_call(self) -> tuple[int, float]:
        """Return the number of a new call, and a uniform random value for its outcome."""
        with self._lock:
            self.call_count += 1
            return self.call_count, self._random.random()


def build_plan(call_number: int) -> str:
    function = {"name": "search", "arguments": json.dumps({"query": f"query {call_number}"})}
    tool_call = {"id": f"call_{call_number}", "type": "function", "function": function}
    message = {"role": "assistant", "content": None, "tool_calls": [tool_call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": 40, "completion_tokens": 10, "total_tokens": 50}
    return json.dumps({"id": f"chat-{call_number}", "model": "planner", "choices": [choice], "usage": usage})


def build_answer_stream(call_number: int, answer: str) -> str:
    usage = {"input_tokens": 60, "output_tokens": 1}
    message = {"id": f"m{call_number}", "role": "assistant", "model": "writer", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": {"type": "message", **message}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
            for text in ("Answer: ", answer, f" ({call_number})")
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 8}},
        {"type": "message_stop"},
    ]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"])).decode()
        call_number, value = self.server.count_call()
        if self.path.endswith("/chat/completions"):
            content_type, body = "application/json", build_plan(call_number)
        else:
            rates = self.server.worse_pass_rates if WORSE_MARKER in request else self.server.pass_rates
            is_correct = value < rates[int(re.search(r"Question (\d+)", request)[1])]
            content_type = "text/event-stream"
            body = build_answer_stream(call_number, "correct" if is_correct else "wrong")
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments: object) -> None:
        pass
