"""The Chat Completions wire format."""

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
from errorbar.templates import format_as_text

_STOP_REASONS: dict[str | None, Stop | None] = {
    None: None,
    "stop": "end",
    "length": "length",
    "content_filter": "refusal",
    # vLLM can report this without a tool call, so tool use is read from the message.
    "tool_calls": "end",
    "function_call": "end",
    # Together, Hugging Face's server, Mistral and Zhipu use their own values.
    "eos": "end",
    "eos_token": "end",
    "stop_sequence": "end",
    "model_length": "length",
    "sensitive": "refusal",
}
# The server aborted generation, so the partial text is not an answer.
# Sent by OpenRouter, vLLM, DeepSeek and Zhipu.
_ABORTED_FINISH_REASONS = ("error", "abort", "aborted", "insufficient_system_resource", "network_error")
# Only the fields that a server sent are sent back, because strict servers reject other vendors' fields.
_REPEATED_FIELDS = (
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "thinking_blocks",
    "extra_content",
    "phase",
)


class _ChatUsage(OpenRouterUsage):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class _ChatContentPart(Struct):
    type: str = ""
    text: str | None = None
    summary: str | None = None
    refusal: str | None = None


class _FunctionCall(Struct):
    name: str | None = None
    arguments: Any = None
    input: Any = None
    """A custom tool's input, which replaces `arguments`."""


class _ChatToolCall(Struct):
    id: str | None = None
    function: _FunctionCall | None = None
    custom: _FunctionCall | None = None


class _ChatMessage(Struct):
    content: str | list[_ChatContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[_ChatContentPart] | None = None
    thinking_blocks: Any = None
    extra_content: Any = None
    phase: Any = None
    tool_calls: list[_ChatToolCall] | None = None
    function_call: _FunctionCall | None = None


class _ChatChoice(Struct):
    message: _ChatMessage | None = None
    finish_reason: str | None = None
    error: Any = None


class _ChatCompletion(Struct):
    choices: list[_ChatChoice] | None = None
    model: str | None = None
    usage: _ChatUsage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_ChatCompletion, strict=False)


def build_body(request: Request, response_format: dict[str, Any] | None) -> dict[str, Any]:
    turns = [
        turn for index, message in enumerate(request.messages) for turn in _convert_message(message, index)
    ]
    fields: dict[str, Any] = {"messages": turns}
    if request.tools:
        fields["tools"] = [
            {"type": "function", "function": tool_calls.build_definition(tool)} for tool in request.tools
        ]
    if request.seed is not None:
        fields["seed"] = request.seed
    if response_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": response_format}
    return fields


def _convert_message(message: Message, message_index: int) -> list[dict[str, Any]]:
    if not message.tool_calls:
        return [{"role": message.role, "content": message.content, **(message.turn or {})}]
    calls = tool_calls.assign_call_ids(message, message_index)
    turn = message.turn or {
        "content": message.content or None,
        "tool_calls": list(map(_serialize_tool_call, calls)),
    }
    return [
        {
            "role": "assistant",
            **turn,
            "tool_calls": tool_calls.insert_call_ids(turn["tool_calls"], calls, "id"),
        },
        *({"role": "tool", "tool_call_id": call.id, "content": call.result or ""} for call in calls),
    ]


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": call.name, "arguments": tool_calls.serialize_arguments(call)},
    }


def parse_response(http_response: HttpResponse) -> Response:
    completion = decode_response(http_response, _DECODER)
    choice = completion.choices[0] if completion.choices else _ChatChoice()
    if completion.error or choice.error or choice.finish_reason in _ABORTED_FINISH_REASONS:
        raise make_model_error(http_response, error=completion.error or choice.error)
    # Gemini adds its cause, as in "content_filter: RECITATION", and may then send no message.
    stop = _STOP_REASONS.get(
        choice.finish_reason.partition(":")[0] if choice.finish_reason else None, "other"
    )
    message = choice.message or (_ChatMessage() if stop == "refusal" else None)
    if message is None:
        raise make_bad_response_error(http_response, "the response has no message", retry=True)
    text, refusal = message.content, message.refusal
    if isinstance(text, list):
        refusal = refusal or "".join(part.refusal or "" for part in text)
        text = "".join(part.text or "" for part in text if part.type == "text")
    calls = message.tool_calls or []
    if not calls and message.function_call and message.function_call.name:
        calls = [_ChatToolCall(function=message.function_call)]
    if refusal:
        stop = "refusal"
    elif text is None and stop is None and not calls:
        raise make_bad_response_error(
            http_response, "the response has neither content nor a finish reason", retry=True
        )
    response = Response(
        text or "",
        reasoning=message.reasoning or message.reasoning_content or _join_reasoning_details(message),
        usage=_convert_usage(completion.usage) if completion.usage else None,
        model=completion.model,
        stop=stop,
        stop_reason=choice.finish_reason,
        cost_usd=completion.usage.compute_cost_usd()
        if completion.usage and completion.usage.cost is not None
        else None,
        turn=None if calls else _extract_turn(http_response, message, refusal),
        metadata=describe_refusal(refusal),
    )
    if not calls:
        return response
    turn = (
        decode_response(http_response, UNTYPED_JSON_DECODER)["choices"][0]["message"]
        if message.tool_calls
        else None
    )
    return tool_calls.attach_calls(response, list(map(_parse_tool_call, calls)), turn)


def _extract_turn(
    http_response: HttpResponse, message: _ChatMessage, refusal: str | None
) -> dict[str, Any] | None:
    """Return the message fields that a later request must send back with, or instead of, the output."""
    names = [name for name in _REPEATED_FIELDS if getattr(message, name) is not None]
    # Mistral's thinking is a part of the content.
    if isinstance(message.content, list) and any(part.type == "thinking" for part in message.content):
        names.append("content")
    fields = decode_response(http_response, UNTYPED_JSON_DECODER)["choices"][0]["message"] if names else {}
    return {name: fields[name] for name in names} | ({"content": refusal} if refusal else {}) or None


def _parse_tool_call(call: _ChatToolCall) -> ToolCall:
    function = call.function or call.custom or _FunctionCall()
    arguments = tool_calls.parse_arguments(function.input if call.custom else function.arguments)
    return ToolCall(function.name or "", arguments, call.id or None)


def _join_reasoning_details(message: _ChatMessage) -> str | None:
    if not message.reasoning_details:
        return None
    return "\n".join(filter(None, (part.text or part.summary for part in message.reasoning_details))) or None


def parse_usage(fields: dict[str, Any]) -> Usage:
    return _convert_usage(msgspec.convert(fields, _ChatUsage, strict=False))


def _convert_usage(usage: _ChatUsage) -> Usage:
    output = usage.completion_tokens
    if usage.total_tokens is not None and usage.prompt_tokens is not None:
        # Gemini counts thinking only in `total_tokens`.
        output = max(output or 0, usage.total_tokens - usage.prompt_tokens)
    return build_usage(
        usage.prompt_tokens, output, usage.prompt_tokens_details, usage.completion_tokens_details
    )


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    messages = []
    for message in body["messages"]:
        role, text = message["role"], join_parts(message.get("content"))
        if role in ("tool", "function"):
            call_id = message.get("tool_call_id") or message.get("name")
            messages.append(TraceMessage("tool", text, tool_call_id=call_id))
            continue
        calls = message.get("tool_calls") or []
        if not calls and message.get("function_call"):
            calls = [{"function": message["function_call"]}]
        parsed_calls = tuple(_parse_tool_call(msgspec.convert(call, _ChatToolCall)) for call in calls)
        messages.append(TraceMessage("system" if role == "developer" else role, text, parsed_calls))
    return messages


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    texts: dict[str, list[Any]] = {"content": [], "refusal": [], "reasoning": [], "reasoning_content": []}
    body: dict[str, Any] = {"model": events[0].get("model") if events else None}
    calls: dict[object, dict[str, Any]] = {}
    finish_reason = None
    for event in events:
        if event.get("usage") or event.get("error"):
            body |= {name: value for name, value in event.items() if value}
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            finish_reason, delta = choice.get("finish_reason") or finish_reason, choice.get("delta") or {}
            for name, value in delta.items():
                if not value:
                    continue
                if name in texts:
                    texts[name] += value if isinstance(value, list) else [value]
                elif name == "tool_calls":
                    for call_delta in value:
                        _merge_tool_call(calls, call_delta)
                elif name == "function_call":
                    _merge_tool_call(calls, {"function": value})
    message = {name: join_parts(parts) for name, parts in texts.items()}
    choice = {"message": message | {"tool_calls": list(calls.values())}, "finish_reason": finish_reason}
    return body | {"choices": [choice]}, finish_reason is not None


def _merge_tool_call(calls: dict[object, dict[str, Any]], delta: dict[str, Any]) -> None:
    index, call_id = delta.get("index"), delta.get("id")
    # Gemini gives parallel calls the same index, or none, so a new id starts a new call.
    if call_id and index in calls and calls[index]["id"] not in (None, call_id):
        earlier_calls = [(object() if key == index else key, call) for key, call in calls.items()]
        calls.clear()
        calls.update(earlier_calls)
    call = calls.setdefault(index, {"id": None, "function": {"name": "", "arguments": ""}})
    function = delta.get("function") or delta.get("custom") or {}
    call["id"] = call_id or call["id"]
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    call["function"]["arguments"] += format_as_text(function.get("arguments") or function.get("input"))
