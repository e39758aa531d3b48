"""A loopback HTTP server for tests, and builders for model API responses.

with Server(lambda request: chat("Paris")) as server:
    ...  # point a provider at server.url, then inspect server.requests
"""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class MockResponse:
    """A response for `MockServer` to send.

    `body` is text, bytes, an iterator of bytes (chunked), or a value to encode as JSON.
    """

    status: int = 200
    body: Any = ""
    headers: dict[str, str] = field(default_factory=dict)
    delay_s: float = 0


@dataclass
class ReceivedRequest:
    method: str
    path: str
    """The raw path, including the query string."""
    headers: Message
    """Case-insensitive. A missing header is None."""
    body: bytes
    arrived_s: float
    """The arrival time, from `time.monotonic`."""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def prompt(self):
        """The last message of a request to a model API."""
        body = self.json
        return (body.get("messages") or body["input"])[-1]["content"]

    @property
    def tool_results(self):
        """Every tool result in a request to a model API, in order."""
        turns = self.json.get("messages") or self.json["input"]
        blocks = [
            block for turn in turns if isinstance(turn.get("content"), list) for block in turn["content"]
        ]
        return (
            [turn["content"] for turn in turns if turn.get("role") == "tool"]
            + [turn["output"] for turn in turns if turn.get("type") == "function_call_output"]
            + [block["content"] for block in blocks if block.get("type") == "tool_result"]
        )


def make_chat_response(text, *, finish_reason="stop", model="mock", usage=None, delay_s=0, **message):
    """Return a Chat Completions response. Extra keyword arguments become fields of its message."""
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    usage = usage or {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return MockResponse(body={"model": model, "choices": [choice], "usage": usage}, delay_s=delay_s)


def make_responses_api_response(text, *, delay_s=0, **fields):
    """Return a Responses API response. `fields` override its top-level fields."""
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    usage = {"input_tokens": 10, "output_tokens": 5}
    body = {"model": "mock", "status": "completed", "error": None, "output": [message], "usage": usage}
    return MockResponse(body=body | fields, delay_s=delay_s)


def make_anthropic_response(text, *, delay_s=0, **fields):
    """Return an Anthropic Messages response. `fields` override its top-level fields."""
    content = [{"type": "text", "text": text}]
    usage = {"input_tokens": 10, "output_tokens": 5}
    body = {"type": "message", "model": "mock", "content": content, "stop_reason": "end_turn", "usage": usage}
    return MockResponse(body=body | fields, delay_s=delay_s)


def make_chat_tool_calls(*calls, text=None, **keywords):
    """Return a Chat Completions response with tool `calls`, each `(name, arguments)`.

    String arguments are sent unchanged, and others are encoded as JSON.
    """
    tool_calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": _encode_arguments(arguments)},
        }
        for call_id, name, arguments in _assign_call_ids(calls)
    ]
    return make_chat_response(text, **{"finish_reason": "tool_calls", "tool_calls": tool_calls} | keywords)


def make_responses_api_tool_calls(*calls, text=None, before=(), **fields):
    """Return a Responses API response with tool `calls`, after the output items in `before`."""
    text_items = make_responses_api_response(text).body["output"] if text else []
    tool_calls = [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": _encode_arguments(arguments)}
        for call_id, name, arguments in _assign_call_ids(calls)
    ]
    return make_responses_api_response(text, output=[*before, *text_items, *tool_calls], **fields)


def make_anthropic_tool_calls(*calls, text=None, before=(), **fields):
    """Return an Anthropic Messages response with tool `calls`, after the content blocks in `before`."""
    text_blocks = make_anthropic_response(text).body["content"] if text else []
    tool_calls = [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in _assign_call_ids(calls)
    ]
    return make_anthropic_response(
        text, **{"content": [*before, *text_blocks, *tool_calls], "stop_reason": "tool_use"} | fields
    )


def make_embeddings_response(*vectors, **fields):
    """Return an embeddings response with `vectors`. `fields` override its top-level fields."""
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": 10, "total_tokens": 10}
    return MockResponse(body={"model": "mock", "data": data, "usage": usage} | fields)


def _assign_call_ids(calls):
    return [(f"call_{number}", name, arguments) for number, (name, arguments) in enumerate(calls, 1)]


def _encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


class MockServer(ThreadingHTTPServer):
    """A threaded HTTP server that responds with `handler(request)`, or closes the connection if that is None.

    An exception in `handler` is re-raised when the `with` block exits.
    """

    request_queue_size = 1024

    def __init__(self, handler, tls=None, port=0):
        super().__init__(("127.0.0.1", port), _MockRequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.handler = handler
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.requests: list[ReceivedRequest] = []
        self.stopping = threading.Event()
        self.failures = []
        self.connections = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self.failures:
            raise self.failures[0]


class _MockRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        # A client closes the connection on timeout, which many tests cause on purpose.
        with contextlib.suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def dispatch_request(self):
        length = int(self.headers.get("Content-Length", 0))
        request = ReceivedRequest(
            self.command, self.path, self.headers, self.rfile.read(length), time.monotonic()
        )
        response = None
        if len(request.body) == length:
            self.server.requests.append(request)
            try:
                response = self.server.handler(request)
            except Exception as failure:
                self.server.failures.append(failure)
        if response is None or self.server.stopping.wait(response.delay_s):
            self.close_connection = True
        else:
            self.write_response(response)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = dispatch_request

    def write_response(self, response):
        body = response.body
        if isinstance(body, Iterator):
            self.write_headers(response, {"Transfer-Encoding": "chunked"})
            for chunk in body:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
            return
        content_type = "text/plain" if isinstance(body, str | bytes) else "application/json"
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.write_headers(response, {"Content-Type": content_type, "Content-Length": str(len(body))})
        self.wfile.write(body)

    def write_headers(self, response, defaults):
        self.send_response_only(response.status)
        for name, value in (defaults | response.headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
