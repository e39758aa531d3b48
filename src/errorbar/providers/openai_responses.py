"""The Responses wire format."""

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
from errorbar.providers.openai_service import OpenRouterUsage, TokenDetails, build_usage
from errorbar.records.exchange import Message, Request, Response, Stop, TokenCount, ToolCall, Usage
from errorbar.records.trace import TraceMessage

_STOP_REASONS: dict[str | None, Stop | None] = {
    None: None,
    "completed": "end",
    "max_output_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "content_filter": "refusal",
}
_TOOL_CALL_TYPES = ("function_call", "custom_tool_call")


class _ResponsesUsage(OpenRouterUsage):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _OutputContentPart(Struct):
    type: str = ""
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct):
    type: str = ""
    phase: str | None = None
    content: list[_OutputContentPart] | None = None
    summary: list[_OutputContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    """A custom tool's input, which replaces `arguments`."""


class _IncompleteDetails(Struct):
    reason: str | None = None


class _ResponseObject(Struct):
    output: list[_OutputItem] | None = None
    status: str | None = None
    incomplete_details: _IncompleteDetails | None = None
    model: str | None = None
    usage: _ResponsesUsage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_ResponseObject, strict=False)


def build_body(request: Request, response_format: dict[str, Any] | None) -> dict[str, Any]:
    """Return the per-request body fields. The API has no seed."""
    items = [
        item for index, message in enumerate(request.messages) for item in _convert_message(message, index)
    ]
    fields: dict[str, Any] = {"input": items}
    if request.tools:
        # The API requires `strict`, and strict mode supports only a subset of JSON Schema.
        fields["tools"] = [
            {"type": "function", **tool_calls.build_definition(tool), "strict": False}
            for tool in request.tools
        ]
    if response_format:
        fields["text"] = {"format": {"type": "json_schema", **response_format}}
    return fields


def drop_stored_references(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `items` without references to stored items, which OpenAI rejects under `store: false`.

    Reasoning without `encrypted_content` refers to a stored item, and so does the id of the item after it.
    """
    if all(item.get("encrypted_content") for item in items if item.get("type") == "reasoning"):
        return items
    return [
        {name: value for name, value in item.items() if name != "id"}
        for item in items
        if item.get("type") != "reasoning"
    ]


def _convert_message(message: Message, message_index: int) -> list[dict[str, Any]]:
    # llama.cpp rejects an assistant message without `type`.
    text_items = [{"type": "message", "role": message.role, "content": message.content}]
    if not message.tool_calls:
        return message.turn or text_items
    calls = tool_calls.assign_call_ids(message, message_index)
    turn = message.turn or [*(text_items if message.content else ()), *map(_serialize_tool_call, calls)]
    items = tool_calls.insert_call_ids(turn, calls, "call_id", _TOOL_CALL_TYPES)
    kinds = [item["type"] for item in items if item.get("type") in _TOOL_CALL_TYPES]
    return items + [
        {"type": f"{kind}_output", "call_id": call.id, "output": call.result or ""}
        for kind, call in zip(kinds, calls, strict=True)
    ]


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    return {"type": "function_call", "name": call.name, "arguments": tool_calls.serialize_arguments(call)}


def parse_response(http_response: HttpResponse, max_tokens: int | None) -> Response:
    """Parse `http_response`. An output of `max_tokens` tokens counts as truncated, whatever its status."""
    result = decode_response(http_response, _DECODER)
    if result.error or result.status == "failed":
        raise make_model_error(http_response, error=result.error)
    if result.status in ("queued", "in_progress", "cancelled"):
        raise make_bad_response_error(http_response, f"the response has the status {result.status}")
    if result.output is None and result.status != "incomplete":
        raise make_bad_response_error(http_response, "the response has no output", retry=True)
    items = result.output or []
    answer_parts: list[_OutputContentPart] = []
    reasoning_parts: list[_OutputContentPart] = []
    for item in items:
        if item.type == "message" and item.phase in (None, "final_answer"):
            answer_parts += item.content or []
        elif item.type in ("message", "reasoning"):
            reasoning_parts += item.content or item.summary or []
    reason = (result.incomplete_details.reason if result.incomplete_details else None) or result.status
    stop = _STOP_REASONS.get(reason, "other")
    text = "".join(part.text or "" for part in answer_parts if part.type == "output_text")
    if refusals := [part.refusal or "" for part in answer_parts if part.type == "refusal"]:
        stop = "refusal"
    elif stop == "end" and max_tokens and result.usage and (result.usage.output_tokens or 0) >= max_tokens:
        stop = "length"
    calls = [_parse_tool_call(item) for item in items if item.type in _TOOL_CALL_TYPES]
    keeps_turn = not calls and (refusals or any(item.phase or item.type != "message" for item in items))
    response = Response(
        text,
        reasoning="\n".join(part.text for part in reasoning_parts if part.text) or None,
        usage=_convert_usage(result.usage) if result.usage else None,
        model=result.model,
        stop=stop,
        stop_reason=reason,
        turn=_trim_items(decode_response(http_response, UNTYPED_JSON_DECODER)["output"])
        if keeps_turn
        else None,
        cost_usd=result.usage.compute_cost_usd() if result.usage else None,
        metadata=describe_refusal("".join(refusals)),
    )
    return (
        tool_calls.attach_calls(
            response, calls, decode_response(http_response, UNTYPED_JSON_DECODER)["output"]
        )
        if calls
        else response
    )


def _trim_items(items: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Return `items` up to the last message. The API rejects trailing reasoning items."""
    while items and items[-1].get("type") != "message":
        items.pop()
    return items or None


def _parse_tool_call(item: _OutputItem) -> ToolCall:
    arguments = tool_calls.parse_arguments(item.arguments if item.type == "function_call" else item.input)
    return ToolCall(item.name or "", arguments, item.call_id or None)


def parse_usage(fields: dict[str, Any]) -> Usage:
    return _convert_usage(msgspec.convert(fields, _ResponsesUsage, strict=False))


def _convert_usage(usage: _ResponsesUsage) -> Usage:
    return build_usage(
        usage.input_tokens, usage.output_tokens, usage.input_tokens_details, usage.output_tokens_details
    )


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    messages = [TraceMessage("system", join_parts(body["instructions"]))] if body.get("instructions") else []
    if isinstance(items := body.get("input") or [], str):
        return [*messages, TraceMessage("user", items)]
    for item in items:
        kind = item.get("type") or "message"
        if kind in _TOOL_CALL_TYPES:
            call = _parse_tool_call(msgspec.convert(item, _OutputItem))
            messages.append(TraceMessage("assistant", tool_calls=(call,)))
        elif kind.endswith("_call_output"):
            result = join_parts(item.get("output"))
            messages.append(TraceMessage("tool", result, tool_call_id=item.get("call_id")))
        elif "role" in item:
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append(TraceMessage(role, join_parts(item.get("content"))))
    return messages


def parse_hosted_calls(body: dict[str, Any]) -> list[ToolCall]:
    """Return the calls of built-in and MCP tools in a response, such as a web search."""
    return [
        ToolCall(
            item.get("name") or kind.removesuffix("_call"),
            tool_calls.parse_arguments(
                item.get("arguments")
                or item.get("action")
                or {name: item[name] for name in ("queries", "code", "operation") if name in item}
            ),
            item.get("call_id") or item.get("id"),
            join_parts(item.get("output") or item.get("results")) or None,
        )
        for item in body.get("output") or ()
        if (kind := item.get("type", "")).endswith("_call") and kind not in _TOOL_CALL_TYPES
    ]


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    items, text = [], ""
    for event in events:
        match event.get("type"):
            case "response.output_text.delta":
                text += event["delta"]
            case "response.output_item.done":
                items.append(event["item"])
                text = ""
            case "response.completed" | "response.incomplete" | "response.failed":
                return event["response"] | {"output": event["response"].get("output") or items}, True
            case "error":
                return {"error": event.get("error") or event}, False
    return {
        "output": [*items, {"type": "message", "content": [{"type": "output_text", "text": text}]}]
    }, False
