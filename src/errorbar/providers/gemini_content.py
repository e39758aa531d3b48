"""The `generateContent` wire format of the Gemini API and Vertex AI."""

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
from errorbar.providers.model_api import describe_refusal
from errorbar.records.exchange import Message, Request, Response, Stop, TokenCount, ToolCall, Usage
from errorbar.records.trace import TraceMessage
from errorbar.templates import format_as_text

_REFUSAL_REASONS = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
_STOP_REASONS: dict[str | None, Stop | None] = {
    None: None,
    "STOP": "end",
    "MAX_TOKENS": "length",
    **dict.fromkeys(_REFUSAL_REASONS, "refusal"),
}


class _UsageMetadata(Struct, rename="camel"):
    """The API omits a count that is zero."""

    prompt_token_count: TokenCount | None = None
    tool_use_prompt_token_count: TokenCount = 0
    candidates_token_count: TokenCount = 0
    thoughts_token_count: TokenCount | None = None
    cached_content_token_count: TokenCount | None = None


class _FunctionCall(Struct):
    name: str = ""
    args: Any = None
    id: str | None = None


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None


class _Content(Struct):
    parts: list[_Part] | None = None


class _Candidate(Struct, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None


class _PromptFeedback(Struct, rename="camel"):
    block_reason: str | None = None


class _GenerateContentResponse(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _PromptFeedback | None = None
    usage_metadata: _UsageMetadata | None = None
    model_version: str | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_GenerateContentResponse, strict=False)


def build_body(request: Request, schema: dict[str, Any] | None, parameters_key: str) -> dict[str, Any]:
    """Return the per-request body fields. `contents` has no system role, so every such message moves."""
    system, contents = [], []
    for message in request.messages:
        if message.role in ("system", "developer"):
            system.append({"text": message.content})
        else:
            contents += _convert_message(message)
    if not contents:
        raise ValueError("the Gemini API needs a user message.")
    fields: dict[str, Any] = {"contents": contents}
    if system:
        fields["systemInstruction"] = {"role": "user", "parts": system}
    if request.tools:
        declarations = [tool_calls.build_definition(tool, parameters_key) for tool in request.tools]
        fields["tools"] = [{"functionDeclarations": declarations}]
    config: dict[str, Any] = {} if request.seed is None else {"seed": request.seed}
    if schema is not None:
        config |= {"responseMimeType": "application/json", "responseJsonSchema": schema}
    return fields | ({"generationConfig": config} if config else {})


def _convert_message(message: Message) -> list[dict[str, Any]]:
    if message.role == "user":
        return [{"role": "user", "parts": [{"text": message.content}]}]
    parts = message.turn or [
        *([{"text": message.content}] if message.content else ()),
        *({"functionCall": _serialize_tool_call(call)} for call in message.tool_calls),
    ]
    results = [
        {"functionResponse": _identify_call(call) | {"response": {"output": call.result or ""}}}
        for call in message.tool_calls
    ]
    # The API rejects a content with no parts.
    return [{"role": role, "parts": items} for role, items in (("model", parts), ("user", results)) if items]


def _identify_call(call: ToolCall) -> dict[str, Any]:
    """Without an id, the API matches results to calls by their order."""
    return {"name": call.name} | ({"id": call.id} if call.id else {})


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    return _identify_call(call) | {"args": tool_calls.build_argument_object(call)}


def parse_response(http_response: HttpResponse) -> Response:
    result = decode_response(http_response, _DECODER)
    if result.error:
        raise make_model_error(http_response, error=result.error)
    block_reason = result.prompt_feedback.block_reason if result.prompt_feedback else None
    if not result.candidates and not block_reason:
        raise make_bad_response_error(http_response, "the response has no candidate", retry=True)
    candidate = result.candidates[0] if result.candidates else _Candidate()
    parts = (candidate.content.parts if candidate.content else None) or []
    response = Response(
        "".join(part.text or "" for part in parts if not part.thought),
        reasoning="".join(part.text or "" for part in parts if part.thought) or None,
        usage=_convert_usage(result.usage_metadata) if result.usage_metadata else None,
        model=result.model_version,
        stop="refusal" if block_reason else _STOP_REASONS.get(candidate.finish_reason, "other"),
        stop_reason=block_reason or candidate.finish_reason,
        metadata=describe_refusal(block_reason),
    )
    calls = [_parse_tool_call(part.function_call) for part in parts if part.function_call]
    if not calls and not any(part.thought_signature for part in parts):
        return response
    turn = decode_response(http_response, UNTYPED_JSON_DECODER)["candidates"][0]["content"]["parts"]
    return tool_calls.attach_calls(response, calls, turn) if calls else replace(response, turn=turn)


def _parse_tool_call(call: _FunctionCall) -> ToolCall:
    return ToolCall(call.name, tool_calls.parse_arguments(call.args), call.id or None)


def parse_usage(fields: dict[str, Any]) -> Usage | None:
    return _convert_usage(msgspec.convert(fields, _UsageMetadata, strict=False))


def _convert_usage(usage: _UsageMetadata) -> Usage | None:
    if usage.prompt_token_count is None:
        return None
    # Thinking and the results of built-in tools are counted separately from the candidates and the prompt.
    return Usage(
        input_tokens=usage.prompt_token_count + usage.tool_use_prompt_token_count,
        output_tokens=usage.candidates_token_count + (usage.thoughts_token_count or 0),
        cached_tokens=usage.cached_content_token_count,
        reasoning_tokens=usage.thoughts_token_count,
    )


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    """Return the messages of a request. The API accepts field names in camel case and in snake case."""
    system = body.get("systemInstruction") or body.get("system_instruction")
    messages = [TraceMessage("system", join_parts(system["parts"]))] if system else []
    for content in _ensure_list(body["contents"]):
        calls, other_parts = [], []
        for part in _ensure_list(content.get("parts") or []):
            if call := part.get("functionCall") or part.get("function_call"):
                calls.append(_parse_tool_call(msgspec.convert(call, _FunctionCall)))
            elif result := part.get("functionResponse") or part.get("function_response"):
                call_id = result.get("id") or result.get("name")
                messages.append(TraceMessage("tool", _format_result(result), tool_call_id=call_id))
            else:
                other_parts.append(part)
        if calls or other_parts:
            role = "assistant" if content.get("role") == "model" else "user"
            messages.append(TraceMessage(role, join_parts(other_parts), tuple(calls)))
    return messages


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _format_result(result: dict[str, Any]) -> str:
    """Return a tool's result without the single-key object in which SDKs wrap it."""
    value = result.get("response")
    if isinstance(value, dict) and list(value) in (["result"], ["output"], ["content"], ["return_value"]):
        [value] = value.values()
    return format_as_text(value)


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    body: dict[str, Any] = {}
    parts: list[Any] = []
    finish_reason = None
    for event in events:
        body |= event
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                parts += (candidate.get("content") or {}).get("parts") or ()
                finish_reason = candidate.get("finishReason") or finish_reason
    has_ended = bool(finish_reason or (body.get("promptFeedback") or {}).get("blockReason"))
    if not has_ended:
        body.pop("usageMetadata", None)  # Its counts are running totals.
    return body | {"candidates": [{"content": {"parts": parts}, "finishReason": finish_reason}]}, has_ended
