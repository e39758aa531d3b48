"""The wire format of Amazon Bedrock's Converse API, which the Nova models also use with InvokeModel."""

from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from errorbar.providers import tool_calls
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import (
    UNTYPED_JSON_DECODER,
    decode_response,
    make_bad_response_error,
    make_model_error,
)
from errorbar.providers.message_parts import join_parts
from errorbar.records.exchange import Message, Request, Response, Stop, TokenCount, ToolCall, Usage
from errorbar.records.trace import TraceMessage

_STOP_REASONS: dict[str | None, Stop | None] = {
    None: None,
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "end",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
}


class _CacheDetail(Struct, rename="camel"):
    ttl: str = ""
    input_tokens: TokenCount = 0


class _TokenUsage(Struct, rename="camel"):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_write_input_tokens: TokenCount | None = None
    cache_details: list[_CacheDetail] | None = None


class _ToolUse(Struct, rename="camel"):
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None


class _ReasoningText(Struct):
    text: str = ""
    signature: str | None = None


class _ReasoningContent(Struct, rename="camel"):
    reasoning_text: _ReasoningText | None = None


class _ContentBlock(Struct, rename="camel"):
    text: str | None = None
    tool_use: _ToolUse | None = None
    reasoning_content: _ReasoningContent | None = None


class _Message(Struct):
    content: list[_ContentBlock] = []


class _Output(Struct):
    message: _Message | None = None


class _ConverseResponse(Struct, rename="camel"):
    output: _Output | None = None
    stop_reason: str | None = None
    usage: _TokenUsage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_ConverseResponse, strict=False)


def build_body(request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
    """Return the per-request body fields. The API has no seed and no developer role."""
    system = list(takewhile(lambda message: message.role in ("system", "developer"), request.messages))
    messages: list[dict[str, Any]] = []
    for index, message in enumerate(request.messages[len(system) :]):
        for role, blocks in _convert_message(message, index):
            # The API requires roles to alternate, and rejects a message with no blocks.
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": list(blocks)})
    if not messages:
        raise ValueError("the Bedrock API needs a user message.")
    fields: dict[str, Any] = {"messages": messages}
    if system_blocks := [{"text": message.content} for message in system if message.content]:
        fields["system"] = system_blocks
    if request.tools:
        definitions = map(tool_calls.build_definition, request.tools)
        fields["toolConfig"] = {"tools": [_build_tool_spec(**definition) for definition in definitions]}
    if schema is not None:
        structure = {"jsonSchema": {"name": "reply", "schema": msgspec.json.encode(schema).decode()}}
        fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    return fields


def _build_tool_spec(parameters: dict[str, Any], **fields: str) -> dict[str, Any]:
    return {"toolSpec": {**fields, "inputSchema": {"json": parameters}}}


def _convert_message(message: Message, message_index: int) -> list[tuple[str, list[dict[str, Any]]]]:
    """Return the role and the content blocks of each API message that `message` becomes."""
    if message.role != "assistant":
        return [("user" if message.role == "user" else "system", [{"text": message.content}])]
    calls = tool_calls.assign_call_ids(message, message_index)
    turn = message.turn or [{"text": message.content}, *map(_serialize_tool_call, calls)]
    # A model can generate a blank text block, which the API rejects in a request.
    blocks = [block for block in turn if "text" not in block or block["text"].strip()]
    results = [
        {"toolResult": {"toolUseId": call.id, "content": [{"text": call.result or ""}]}} for call in calls
    ]
    return [("assistant", blocks), ("user", results)]


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = tool_calls.build_argument_object(call)
    return {"toolUse": {"toolUseId": call.id, "name": call.name, "input": arguments}}


def parse_response(http_response: HttpResponse) -> Response:
    result = decode_response(http_response, _DECODER)
    if result.error:
        raise make_model_error(http_response, error=result.error)
    if result.output is None or result.output.message is None:
        raise make_bad_response_error(http_response, "the response has no message", retry=True)
    blocks = result.output.message.content
    reasoning = [block.reasoning_content.reasoning_text for block in blocks if block.reasoning_content]
    response = Response(
        "".join(block.text or "" for block in blocks),
        reasoning="\n".join(part.text for part in reasoning if part) or None,
        usage=_convert_usage(result.usage) if result.usage else None,
        stop=_STOP_REASONS.get(result.stop_reason, "other"),
        stop_reason=result.stop_reason,
    )
    calls = [_parse_tool_call(block.tool_use) for block in blocks if block.tool_use]
    # Only signed reasoning is sent back, because some models reject reasoning in a request.
    is_signed = any(part and part.signature for part in reasoning)
    if not calls and not (is_signed and response.output.strip()):
        return response
    turn = decode_response(http_response, UNTYPED_JSON_DECODER)["output"]["message"]["content"]
    return tool_calls.attach_calls(response, calls, turn) if calls else replace(response, turn=turn)


def _parse_tool_call(call: _ToolUse) -> ToolCall:
    return ToolCall(call.name, tool_calls.parse_arguments(call.input), call.tool_use_id or None)


def parse_usage(fields: dict[str, Any]) -> Usage:
    return _convert_usage(msgspec.convert(fields, _TokenUsage, strict=False))


def _convert_usage(usage: _TokenUsage) -> Usage:
    # This API reports cached tokens separately from input tokens.
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_write_input_tokens or 0)
    written_1h = sum(detail.input_tokens for detail in usage.cache_details or () if detail.ttl == "1h")
    return Usage(
        input_tokens=None if usage.input_tokens is None else usage.input_tokens + cached,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_input_tokens,
        cache_write_tokens=usage.cache_write_input_tokens,
        cache_write_1h_tokens=written_1h or None,
    )


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    messages = [TraceMessage("system", join_parts(body["system"]))] if body.get("system") else []
    for message in body.get("messages") or ():
        calls, other_blocks = [], []
        for block in message["content"]:
            if result := block.get("toolResult"):
                text = join_parts(result.get("content"))
                messages.append(TraceMessage("tool", text, tool_call_id=result.get("toolUseId")))
            elif "toolUse" in block:
                calls.append(_parse_tool_call(msgspec.convert(block["toolUse"], _ToolUse)))
            else:
                other_blocks.append(block)
        if calls or other_blocks:
            messages.append(TraceMessage(message["role"], join_parts(other_blocks), tuple(calls)))
    return messages


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    body: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        match event:
            case {"contentBlockDelta": {"delta": delta} as payload}:
                block = blocks.setdefault(payload.get("contentBlockIndex", 0), {})
                if "toolUse" in delta:
                    _append_text(block.setdefault("toolUse", {}), "input", delta["toolUse"])
                elif "reasoningContent" in delta:
                    reasoning = block.setdefault("reasoningContent", {"reasoningText": {}})
                    _append_text(reasoning["reasoningText"], "text", delta["reasoningContent"])
                else:
                    _append_text(block, "text", delta)
            case {"contentBlockStart": {"start": start} as payload}:
                blocks[payload.get("contentBlockIndex", 0)] = start
            case {"messageStop": fields} | {"metadata": fields}:
                body |= fields
            case {"error": _}:
                body |= event
    return body | {"output": {"message": {"content": list(blocks.values())}}}, "usage" in body


def _append_text(target: dict[str, Any], name: str, delta: dict[str, Any]) -> None:
    target[name] = target.get(name, "") + delta.get(name, "")
