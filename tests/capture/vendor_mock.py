"""A loopback server with the wire formats of four vendors, which logs the tokens of each response.

`python vendor_mock.py LOG COMMAND...` runs COMMAND with the server's address in MOCK_URL, and writes the log.
A request with tools and no tool result gets a call of `lookup`. Any other gets an answer. The prompt has a
label such as `<NAME:CASE>`, whose words `retry`, `throttle`, `gzip`, `unmetered` and `stall`
select a behavior.
"""

import asyncio
import base64
import json
import os
import random
import re
import struct
import sys
import time
import zlib
from pathlib import Path

from aiohttp import web

COMMENTARY = "Let me look that up."
TOOL_RESULT = "status=shipped"


def split_text(text):
    return [text[:5], text[5:]]


def encode_sse(events):
    return [
        (f"event: {event['type']}\n" if "type" in event else "").encode()
        + f"data: {json.dumps(event)}\n\n".encode()
        for event in events
    ]


def encode_aws_event(event_type, payload):
    fields = {":event-type": event_type, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def build_chat(text, arguments, tokens):
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    head = {"id": "c1", "created": 1, "model": "mock"}
    message, reason = {"role": "assistant", "content": text}, "tool_calls" if arguments else "stop"
    deltas = [{"role": "assistant"}, *({"content": part} for part in split_text(text))]
    if arguments:
        call = {"id": "call_1", "type": "function", "function": {"name": "lookup", "arguments": ""}}
        deltas.append({"tool_calls": [{"index": 0, **call}]})
        parts = split_text(json.dumps(arguments))
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in parts]
        message["tool_calls"] = [call | {"function": {"name": "lookup", "arguments": "".join(parts)}}]
    choices = [[{"index": 0, "delta": delta}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": reason}])
    events = [head | {"object": "chat.completion.chunk", "choices": choice} for choice in choices]
    events.append(events[0] | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": reason}
    body = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return body, [*encode_sse(events), b"data: [DONE]\n\n"]


def build_responses(text, arguments, tokens):
    part = {"type": "output_text", "text": text, "annotations": []}
    items = [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [part]}]
    if arguments:
        call = {"type": "function_call", "id": "f1", "call_id": "call_1", "name": "lookup"}
        items.append(call | {"arguments": json.dumps(arguments), "status": "completed"})
    usage = {
        "input_tokens": tokens[0],
        "output_tokens": tokens[1],
        "total_tokens": sum(tokens),
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": "r1", "object": "response", "created_at": 1, "model": "mock", "tools": [], "output": []}
    body = head | {"status": "completed", "output": items, "usage": usage}
    position = {"item_id": "m1", "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": head | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": items[0] | {"content": []}},
        {"type": "response.content_part.added", **position, "part": part | {"text": ""}},
        *(
            {"type": "response.output_text.delta", **position, "delta": delta, "logprobs": []}
            for delta in split_text(text)
        ),
        *({"type": "response.output_item.added", "output_index": 1, "item": item} for item in items[1:]),
        *(
            {"type": "response.output_item.done", "output_index": index, "item": item}
            for index, item in enumerate(items)
        ),
        {"type": "response.completed", "response": body},
    ]
    return body, encode_sse(event | {"sequence_number": index} for index, event in enumerate(events))


def list_anthropic_events(text, arguments, tokens):
    usage = {"input_tokens": tokens[0] - 7, "cache_read_input_tokens": 7, "output_tokens": 1}
    head = {
        "id": "m1",
        "type": "message",
        "role": "assistant",
        "model": "mock",
        "content": [],
        "usage": usage,
    }
    blocks, reason = [{"type": "text", "text": text}], "tool_use" if arguments else "end_turn"
    streams = [
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in split_text(text)])
    ]
    if arguments:
        blocks.append({"type": "tool_use", "id": "call_1", "name": "lookup", "input": arguments})
        parts = split_text(json.dumps(arguments))
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        streams.append((blocks[1] | {"input": {}}, deltas))
    events = [{"type": "message_start", "message": head}]
    for index, (block, deltas) in enumerate(streams):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    final_usage = {"output_tokens": tokens[1]}
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": final_usage})
    body = head | {"content": blocks, "stop_reason": reason, "usage": usage | final_usage}
    return body, [*events, {"type": "message_stop"}]


def build_anthropic(text, arguments, tokens):
    body, events = list_anthropic_events(text, arguments, tokens)
    return body, encode_sse(events)


def build_invoke(text, arguments, tokens):
    body, events = list_anthropic_events(text, arguments, tokens)
    payloads = [{"bytes": base64.b64encode(json.dumps(event).encode()).decode()} for event in events]
    return body, [encode_aws_event("chunk", payload) for payload in payloads]


def build_gemini(text, arguments, tokens):
    usage = {"promptTokenCount": tokens[0], "candidatesTokenCount": tokens[1] - 3, "thoughtsTokenCount": 3}
    first, *rest = [{"text": part} for part in split_text(text)]
    rest += [{"functionCall": {"name": "lookup", "args": arguments}}] if arguments else []

    def build_chunk(parts, usage, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "mock"}

    events = [
        build_chunk([first], {"promptTokenCount": tokens[0]}),
        build_chunk(rest, usage, finishReason="STOP"),
    ]
    return build_chunk([first, *rest], usage, finishReason="STOP"), encode_sse(events)


def build_converse(text, arguments, tokens):
    usage = {"inputTokens": tokens[0], "outputTokens": tokens[1], "totalTokens": sum(tokens)}
    blocks, reason = [{"text": text}], "tool_use" if arguments else "end_turn"
    events = [("messageStart", {"role": "assistant"})]
    events += [
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": part}}) for part in split_text(text)
    ]
    if arguments:
        call = {"toolUseId": "call_1", "name": "lookup"}
        blocks.append({"toolUse": call | {"input": arguments}})
        events.append(("contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": call}}))
        events += [
            ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"toolUse": {"input": part}}})
            for part in split_text(json.dumps(arguments))
        ]
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}
    events += [("messageStop", {"stopReason": reason}), ("metadata", metadata)]
    body = {"output": {"message": {"role": "assistant", "content": blocks}}, "stopReason": reason, **metadata}
    return body, [encode_aws_event(*event) for event in events]


BUILDERS = {
    "chat/completions": build_chat,
    "/responses": build_responses,
    "/messages": build_anthropic,
    "enerateContent": build_gemini,
    "/converse": build_converse,
    "/invoke": build_invoke,
}


class VendorMock:
    def __init__(self):
        self.log = []
        self._random = random.Random(1)

    async def handle_request(self, request):
        text = await request.text()
        build = next((build for marker, build in BUILDERS.items() if marker in request.path), None)
        if build is None or request.path.endswith("/search"):
            return web.json_response({"ok": True})
        fields, label = json.loads(text), re.search(r"<([\w:-]+)>", text)[1]
        entry = {"label": label, "tokens": (0, 0), "time": time.time()}
        is_first = all(other["label"] != label for other in self.log)
        self.log.append(entry)
        if "retry" in label and is_first:
            error = {"message": "try again", "code": 503}
            return web.json_response({"error": error}, status=503, headers={"retry-after-ms": "1"})
        if "throttle" in label and is_first:
            return web.json_response({"error": {"message": "slow down"}}, status=429)
        if "unauthorized" in label:
            return web.json_response({"error": {"message": request.headers["authorization"]}}, status=401)
        entry["tokens"] = (self._random.randint(10, 999), self._random.randint(10, 999))
        if fields.keys() & {"tools", "toolConfig"} and fields.get("tools", True) and TOOL_RESULT not in text:
            body, chunks = build(COMMENTARY, {"order": label}, entry["tokens"])
        else:
            body, chunks = build(f"Shipped: {label}", None, entry["tokens"])
        if "unmetered" in label:
            chunks = [chunk for chunk in chunks if b'"usage"' not in chunk]
        await asyncio.sleep(self._random.random() * float(os.environ.get("MOCK_DELAY_S", 0)))
        is_streamed = fields.get("stream") or "stream" in request.path.rpartition("/")[2]
        response = web.StreamResponse() if is_streamed else web.json_response(body)
        if "gzip" in label:
            response.enable_compression(web.ContentCoding.gzip)
        if not is_streamed:
            return response
        is_aws = "/model/" in request.path
        response.content_type = "application/vnd.amazon.eventstream" if is_aws else "text/event-stream"
        await response.prepare(request)
        for chunk in chunks[: -1 if build is build_gemini else -3] if "stall" in label else chunks:
            await response.write(chunk)
        if "stall" in label:
            await asyncio.sleep(60)
        return response


async def run_command(log_path, command):
    mock, app = VendorMock(), web.Application()
    app.router.add_post("/{path:.*}", mock.handle_request)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | {"MOCK_URL": url})
    exit_code = await process.wait()
    await runner.cleanup()
    await asyncio.to_thread(Path(log_path).write_text, json.dumps(mock.log))
    return exit_code


if __name__ == "__main__":
    sys.exit(asyncio.run(run_command(sys.argv[1], sys.argv[2:])))
