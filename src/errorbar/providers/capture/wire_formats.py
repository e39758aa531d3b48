"""Select the wire format of a raw request, and parse the request and its response into a `ModelCall`."""

import re
from functools import lru_cache
from types import ModuleType
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from errorbar.provider_errors import ProviderError
from errorbar.providers import (
    anthropic_messages,
    bedrock_converse,
    bedrock_invoke,
    gemini_content,
    openai_chat,
    openai_responses,
    text_completion,
)
from errorbar.providers.capture.endpoints import MODEL_PATH
from errorbar.providers.credentials import redact_credential_fields
from errorbar.providers.event_streams import parse_aws_events, parse_server_sent_events
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import UNTYPED_JSON_DECODER, make_model_error
from errorbar.records.replay import RecordedResponse
from errorbar.records.trace import ModelCall, TraceMessage

_FORMATS: dict[str, ModuleType] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "gemini": gemini_content,
    "bedrock-converse": bedrock_converse,
    "text": text_completion,
}
"""Each module has `parse_request`, `parse_response` and `merge_events`, and may have `parse_hosted_calls`."""

_MESSAGE_KEYS = frozenset(
    ("model", "messages", "system", "instructions", "contents", "systemInstruction", "system_instruction")
) | set(text_completion.INPUT_KEYS)
_NAMES_AND_IDS = tuple[list[str], list[str | None]]
_MALFORMED_DATA_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What the parsers raise for JSON of an unexpected shape."""


def parse_request(endpoint: str, body: bytes) -> ModelCall | None:
    """Return the request's part of a `ModelCall`, or `None` if the request is not a model call."""
    try:
        match, fields = MODEL_PATH.search(endpoint), UNTYPED_JSON_DECODER.decode(body)
        if not match or not isinstance(fields, dict) or not (api := _select_api(match, fields)):
            return None
    except _MALFORMED_DATA_ERRORS:
        return None
    model = unquote(match["bedrock_model"] or match["google_model"] or "") or fields.get("model")
    call = ModelCall(endpoint=endpoint, api=api, model=model if isinstance(model, str) else None)
    try:
        parameters = {name: value for name, value in fields.items() if name not in _MESSAGE_KEYS}
        call = replace(call, parameters=_decode_parameters(msgspec.json.encode(parameters)))
        messages = _FORMATS[api].parse_request(fields)
        _validate_messages(messages)
        return replace(call, messages=tuple(messages))
    except _MALFORMED_DATA_ERRORS:
        return call  # The server will reject it, or it has a newer format. It is a call either way.


def _validate_messages(messages: list[TraceMessage]) -> None:
    """Raise `ValueError` if a field that was copied from the request would make a run file unreadable."""
    calls = [call for message in messages for call in message.tool_calls]
    names = [message.role for message in messages] + [call.name for call in calls]
    ids = [message.tool_call_id for message in messages] + [call.id for call in calls]
    msgspec.convert((names, ids), _NAMES_AND_IDS)


def _select_api(match: re.Match[str], fields: dict[str, Any]) -> str | None:
    has_messages = isinstance(fields.get("messages"), list)
    has_model = isinstance(fields.get("model"), str) or "/deployments/" in match.string
    match match["bedrock"] or match["google"] or match["resource"]:
        case "chat/completions" if has_messages:
            return "openai-chat"
        case "responses" if has_model and fields.keys() & {"input", "previous_response_id", "conversation"}:
            return "openai-responses"
        case "responses" if isinstance(fields.get("prompt"), dict) and "id" in fields["prompt"]:
            return "openai-responses"
        case "messages" if has_messages and has_model:
            return "anthropic"
        case "completions" | "embeddings" if has_model and fields.keys() & {"prompt", "input"}:
            return "text"
        case "generateContent" | "streamGenerateContent" if "contents" in fields:
            return "gemini"
        case "embedContent" | "batchEmbedContents":
            return "text"
        case "converse":
            return "bedrock-converse"
        case "invoke" | "rawPredict" | "streamRawPredict" if has_messages:
            if "anthropic_version" in fields:
                return "anthropic"
            is_nova = "nova" in match.string or fields.keys() & {"schemaVersion", "inferenceConfig"}
            return "bedrock-converse" if is_nova else "openai-chat"
        case "invoke" if not fields.keys().isdisjoint(text_completion.INPUT_KEYS):
            return "text"
    return None


@lru_cache(maxsize=32)
def _decode_parameters(encoded: bytes) -> dict[str, Any]:
    """Return the parameters without credentials. Cached, as an agent sends the same tools in each call."""
    parameters: dict[str, Any] = redact_credential_fields(UNTYPED_JSON_DECODER.decode(encoded))
    return parameters


def parse_response(call: ModelCall, response: RecordedResponse) -> tuple[ModelCall, bool]:
    """Return `call` with the fields of `response`, and whether the body has its format's ending."""
    if response.status >= 300:
        error = make_model_error(_decode_text(response, response.body))
        return replace(call, error=str(error), failed=True), False
    events: list[dict[str, Any]] = []
    wire_format, body, has_ended = _FORMATS[call.api], response.body, True
    try:
        if is_streamed(response):
            events = _parse_events(response)
            merged_body, has_ended = wire_format.merge_events(events)
            body = msgspec.json.encode(merged_body)
        call = replace(call, usage=bedrock_invoke.read_usage(response.headers, events))
        http_response = _decode_text(response, body)
        if wire_format is openai_responses:
            parsed = openai_responses.parse_response(http_response, None)
        else:
            parsed = wire_format.parse_response(http_response)
        hosted_calls = []
        if hasattr(wire_format, "parse_hosted_calls"):
            hosted_calls = wire_format.parse_hosted_calls(UNTYPED_JSON_DECODER.decode(body))
            _validate_messages([TraceMessage("assistant", tool_calls=tuple(hosted_calls))])
    except ProviderError as error:
        return replace(call, error=str(error)), False
    except _MALFORMED_DATA_ERRORS as error:
        return replace(call, error=f"the response has an unknown format ({type(error).__name__})"), False
    has_counts = parsed.usage is not None and parsed.usage.output_tokens is not None
    return replace(
        call,
        model=call.model or parsed.model,
        output=parsed.output or parsed.metadata.get("refusal", ""),
        reasoning=parsed.reasoning,
        tool_calls=(*hosted_calls, *(parsed.tool_calls or ())),
        stop=parsed.stop,
        usage=parsed.usage if has_counts else call.usage or parsed.usage,
        cost_usd=parsed.cost_usd,
    ), has_ended


def is_streamed(response: RecordedResponse) -> bool:
    content_type = response.headers.get("content-type", "")
    is_event_stream = "event-stream" in content_type or "eventstream" in content_type
    return is_event_stream or response.body.startswith((b"data:", b"event:", b"["))


def _parse_events(response: RecordedResponse) -> list[dict[str, Any]]:
    if "eventstream" in response.headers.get("content-type", ""):
        events = parse_aws_events(response.body)
        return bedrock_invoke.unwrap_chunks(events) if events and "chunk" in events[0] else events
    if response.body.startswith(b"["):  # Gemini's stream without `alt=sse`.
        return msgspec.json.decode(response.body, type=list[dict[str, Any]])
    return parse_server_sent_events(response.body)


def _decode_text(response: RecordedResponse, body: bytes) -> HttpResponse:
    return HttpResponse(response.status, response.headers, body.decode(errors="replace"))
