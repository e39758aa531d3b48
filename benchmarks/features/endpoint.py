"""Serve each provider and judge API on loopback, and print the URL."""

import asyncio
import json
import random

import uvloop
from aiohttp import web

_TEXT = "Orders can be returned within 30 days of delivery, for a full refund. " * 6
_rng = random.Random(0)
_VECTORS = [[round(_rng.gauss(0.02, 0.01), 8) for _ in range(1536)] for _ in range(8)]


def create_schema_instance(schema):
    """Return a value that is valid under the judge's JSON `schema`."""
    if "properties" in schema:
        return {name: create_schema_instance(part) for name, part in schema["properties"].items()}
    return schema["enum"][0] if "enum" in schema else "The answer does what was asked, and no more."


def create_chat_response(request_body):
    message = {"role": "assistant", "content": _TEXT}
    if "response_format" in request_body:
        message["content"] = json.dumps(
            create_schema_instance(request_body["response_format"]["json_schema"]["schema"])
        )
    elif "tools" in request_body and request_body["messages"][-1]["role"] != "tool":
        call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"query": "a"}'}}
        message |= {"content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": 60, "completion_tokens": 90}
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


_USAGE = {"input_tokens": 60, "output_tokens": 90}
_OUTPUT_MESSAGE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "output_text", "text": _TEXT}],
}
RESPONSE_BUILDERS = {
    "completions": create_chat_response,
    "responses": lambda _: {"status": "completed", "output": [_OUTPUT_MESSAGE], "usage": _USAGE},
    "messages": lambda _: {
        "type": "message",
        "content": [{"type": "text", "text": _TEXT}],
        "stop_reason": "end_turn",
        "usage": _USAGE,
    },
    "embeddings": lambda asked: {
        "data": [
            {"index": at, "embedding": _VECTORS[len(text) % 8]} for at, text in enumerate(asked["input"])
        ]
    },
    "ask": lambda _: {"data": {"answer": _TEXT}},
}


async def run_server():
    async def handle_request(request):
        return web.json_response(RESPONSE_BUILDERS[request.path.rpartition("/")[2]](await request.json()))

    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(run_server())
