"""The wire format of Anthropic's Messages API."""

from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Struct

from errorbar.providers import tool_calls
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import (
    UNTYPED_JSON_DECODER,
    decode_response,
    make_bad_response_error,
    make_model_error,
)
from errorbar.providers.message_parts import join_parts
from errorbar.providers.model_api import describe_refusal
from errorbar.providers.openai_service import OpenRouterUsage
from errorbar.records.exchange import Message, Request, Response, Stop, TokenCount, ToolCall, Usage
from errorbar.records.trace import TraceMessage

_STOP_REASONS: dict[str | None, Stop | None] = {
    None: None,
    "end_turn": "end",
    "stop_sequence": "end",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    # Tool use is read from the content.
    "tool_use": "end",
}


class _CacheCreationUsage(Struct):
    ephemeral_1h_input_tokens: TokenCount | None = None


class _OutputTokenDetails(Struct):
    thinking_tokens: TokenCount | None = None


class _AnthropicUsage(OpenRouterUsage):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_creation: _CacheCreationUsage | None = None
    output_tokens_details: _OutputTokenDetails | None = None


class _ContentBlock(Struct):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _StopDetails(Struct):
    explanation: str | None = None
    category: str | None = None


class _MessagesResponse(Struct):
    content: list[_ContentBlock] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    model: str | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_MessagesResponse, strict=False)


def build_body(request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
    """Return the per-request body fields. The API has no seed and no developer role."""
    system = list(takewhile(lambda message: message.role in ("system", "developer"), request.messages))
    turns = request.messages[len(system) :]
    if not turns:
        raise ValueError("the Anthropic API needs a user message.")
    fields: dict[str, Any] = {
        "messages": [
            converted for index, turn in enumerate(turns) for converted in _convert_message(turn, index)
        ]
    }
    if request.tools:
        fields["tools"] = [tool_calls.build_definition(tool, "input_schema") for tool in request.tools]
    if system:
        fields["system"] = "\n\n".join(message.content for message in system)
    if schema is not None:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return fields


def parse_response(http_response: HttpResponse) -> Response:
    message = decode_response(http_response, _DECODER)
    if message.error:
        raise make_model_error(http_response, error=message.error)
    if message.content is None or not (message.content or message.stop_reason):
        raise make_bad_response_error(http_response, "the response has no content", retry=True)
    if message.stop_reason == "schema_enforcement_failed":
        raise make_bad_response_error(
            http_response, "the server could not enforce the response schema", retry=True
        )
    text = "".join(block.text or "" for block in message.content if block.type == "text")
    stop = _STOP_REASONS.get(message.stop_reason, "other")
    details = message.stop_details if stop == "refusal" else None
    has_thinking = any(block.type in ("thinking", "redacted_thinking") for block in message.content)
    # The API rejects an assistant message that ends in thinking or in an unfinished server tool call.
    keeps_turn = has_thinking and text.strip() and stop != "other"
    response = Response(
        text,
        reasoning="\n".join(block.thinking for block in message.content if block.thinking) or None,
        usage=_convert_usage(message.usage) if message.usage else None,
        model=message.model,
        stop=stop,
        stop_reason=message.stop_reason,
        turn=_trim_blocks(decode_response(http_response, UNTYPED_JSON_DECODER)["content"])
        if keeps_turn
        else None,
        cost_usd=message.usage.compute_cost_usd() if message.usage else None,
        metadata=describe_refusal(details.explanation or details.category) if details else {},
    )
    calls = [
        ToolCall(block.name or "", tool_calls.parse_arguments(block.input), block.id or None)
        for block in message.content
        if block.type == "tool_use"
    ]
    return (
        tool_calls.attach_calls(
            response, calls, decode_response(http_response, UNTYPED_JSON_DECODER)["content"]
        )
        if calls
        else response
    )


def _trim_blocks(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `blocks` up to the last text block, without blank text blocks, which the API rejects."""
    kept = [block for block in blocks if block.get("type") != "text" or (block.get("text") or "").strip()]
    while kept[-1].get("type") != "text":
        kept.pop()
    return kept


def _convert_message(message: Message, message_index: int) -> list[dict[str, Any]]:
    if not message.tool_calls:
        if message.role == "assistant" and not message.content.strip():
            # The API rejects an empty message, and joins the user messages on both sides of a missing one.
            return []
        role = "system" if message.role == "developer" else message.role
        return [{"role": role, "content": message.turn or message.content}]
    calls = tool_calls.assign_call_ids(message, message_index)
    text_blocks = [{"type": "text", "text": message.content}] if message.content.strip() else []
    blocks = tool_calls.insert_call_ids(
        message.turn or [*text_blocks, *map(_serialize_tool_call, calls)], calls, "id", ("tool_use",)
    )
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": call.result or ""} for call in calls
    ]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "name": call.name, "input": tool_calls.build_argument_object(call)}


def parse_usage(fields: dict[str, Any]) -> Usage:
    return _convert_usage(msgspec.convert(fields, _AnthropicUsage, strict=False))


def _convert_usage(usage: _AnthropicUsage) -> Usage:
    # This API reports cached tokens separately from input tokens.
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return Usage(
        input_tokens=None if usage.input_tokens is None else usage.input_tokens + cached,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_input_tokens,
        reasoning_tokens=usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else None,
        cache_write_tokens=usage.cache_creation_input_tokens,
        cache_write_1h_tokens=usage.cache_creation.ephemeral_1h_input_tokens
        if usage.cache_creation
        else None,
    )


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    messages = [TraceMessage("system", join_parts(body["system"]))] if body.get("system") else []
    for message in body["messages"]:
        if not isinstance(content := message.get("content"), list):
            messages.append(TraceMessage(message["role"], join_parts(content)))
            continue
        calls, other_blocks = [], []
        for block in content:
            if block.get("type") == "tool_result":
                result = join_parts(block.get("content"))
                messages.append(TraceMessage("tool", result, tool_call_id=block.get("tool_use_id")))
            elif block.get("type") == "tool_use":
                calls.append(ToolCall(block["name"], block.get("input"), block.get("id")))
            else:
                other_blocks.append(block)
        if calls or other_blocks:
            messages.append(TraceMessage(message["role"], join_parts(other_blocks), tuple(calls)))
    return messages


def parse_hosted_calls(body: dict[str, Any]) -> list[ToolCall]:
    """Return the tool calls in a response that the vendor ran, such as a web search."""
    blocks = body.get("content") or ()
    results = {block["tool_use_id"]: block.get("content") for block in blocks if "tool_use_id" in block}
    return [
        ToolCall(block["name"], block.get("input"), block["id"], join_parts(results.get(block["id"])))
        for block in blocks
        if block.get("type") in ("server_tool_use", "mcp_tool_use")
    ]


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    message: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        match event.get("type"):
            case "content_block_delta":
                block, delta = blocks.setdefault(event["index"], {}), event["delta"]
                for name in ("text", "thinking", "signature", "partial_json"):
                    if name in delta:
                        block[name] = (block.get(name) or "") + delta[name]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "message_start":
                message = event["message"]
                # The output count is final only in `message_delta`.
                usage = (message.get("usage") or {}) | {"output_tokens": None}
            case "message_delta":
                message |= event.get("delta") or {}
                usage |= {name: count for name, count in event.get("usage", {}).items() if count is not None}
            case "error":
                message["error"] = event.get("error") or event
    for block in blocks.values():
        if arguments := block.pop("partial_json", None):
            block["input"] = tool_calls.parse_arguments(arguments)
    content = [*(message.get("content") or ()), *blocks.values()]
    return message | {"content": content, "usage": usage}, bool(message.get("stop_reason"))
