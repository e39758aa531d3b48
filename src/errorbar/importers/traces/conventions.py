"""Interpret one span by the OpenTelemetry GenAI conventions or by OpenInference."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from errorbar.importers.traces.messages import (
    ParsedMessage,
    decode_json,
    list_mappings,
    parse_message,
    unflatten_list,
)
from errorbar.importers.traces.otlp import Span
from errorbar.providers.tool_calls import parse_arguments
from errorbar.providers.truncation import find_truncation
from errorbar.records.exchange import Passage, Stop, ToolCall, Usage
from errorbar.records.trace import ModelCall, TraceMessage
from errorbar.templates import format_as_text

SpanKind = Literal["model", "tool", "agent", "retrieval", "other"]

KIND_ATTRIBUTE = "openinference.span.kind"

_KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("chat", "generate_content", "text_completion", "LLM"), "model"),
    **dict.fromkeys(("execute_tool", "TOOL"), "tool"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "AGENT"), "agent"),
    **dict.fromkeys(("retrieval", "RETRIEVER"), "retrieval"),
}
_USAGE_ATTRIBUTES = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
    ),
    "cached_tokens": ("gen_ai.usage.cache_read.input_tokens", "llm.token_count.prompt_details.cache_read"),
    "cache_write_tokens": (
        "gen_ai.usage.cache_creation.input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens",
        "llm.token_count.completion_details.reasoning",
    ),
}
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed"), "end"),
    **dict.fromkeys(("tool_call", "tool_calls", "tool_use", "function_call"), "tools"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refusal"),
}
_MESSAGE_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_REQUEST_PREFIX = "gen_ai.request."
_MASKED = "__REDACTED__"
"""OpenInference's replacement for content that is hidden."""
_MAX_NUMBER = 2**40


class SpanContent(Struct):
    """The request and response that a model or agent span records."""

    call: ModelCall
    has_output: bool
    """Whether the response was recorded. It may still be empty."""


def classify_span(span: Span) -> SpanKind:
    attributes = span.attributes
    if operation := _get_first(attributes, "gen_ai.operation.name", KIND_ATTRIBUTE):
        return _KINDS.get(str(operation), "other")
    if "gen_ai.tool.name" in attributes:
        return "tool"
    is_embedding = attributes.get("llm.request.type") == "embedding"
    return "model" if "gen_ai.request.model" in attributes and not is_embedding else "other"


def describe_error(span: Span) -> str | None:
    """Return the cause of the span's failure, or `None` if it did not fail."""
    error_type = span.attributes.get("error.type")
    if span.error is None and not error_type:
        return None
    exception = next((event.attributes for event in span.events if event.name == "exception"), {})
    return format_as_text(span.error or exception.get("exception.message") or error_type or "unknown error")


def parse_content(span: Span) -> SpanContent:
    attributes = span.attributes
    for event in span.events:
        if event.name.startswith("gen_ai."):
            attributes = event.attributes | attributes
    outputs = _parse_outputs(span, attributes)
    # Further outputs are alternative choices, except that the Responses API has one for each item.
    is_single_choice = _get_number(attributes, "gen_ai.request.choice.count") in (None, 1)
    parameters = _parse_parameters(attributes)
    outputs = outputs if is_single_choice and parameters.get("n") in (None, 1) else outputs[:1]
    output_messages = [message for output in outputs for message in output.messages]
    results = {message.tool_call_id: message.content for message in output_messages if message.role == "tool"}
    text = "".join(message.content for message in output_messages if message.role != "tool")
    tool_calls = tuple(
        replace(call, result=results.get(call.id))
        for message in output_messages
        for call in message.tool_calls
    )
    finish_reasons = _get_first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason")
    if isinstance(finish_reasons := decode_json(finish_reasons), list):
        finish_reasons = next(iter(finish_reasons), None)
    finish_reason = format_as_text(finish_reasons) or (outputs[-1].finish_reason if outputs else "")
    error = describe_error(span) or ("the model stopped with an error" if finish_reason == "error" else None)
    counts = {name: _get_number(attributes, *keys) for name, keys in _USAGE_ATTRIBUTES.items()}
    usage = Usage(**{name: int(count) for name, count in counts.items() if count is not None})
    model = _get_first(attributes, "gen_ai.response.model", "llm.model_name", "gen_ai.request.model")
    host, first_chunk_s = (
        attributes.get("server.address"),
        _get_number(attributes, "gen_ai.response.time_to_first_chunk"),
    )
    call = ModelCall(
        endpoint=f"https://[{host}]" if ":" in str(host) else f"https://{host}" if host else "",
        api=format_as_text(_get_first(attributes, "gen_ai.provider.name", "gen_ai.system", "llm.system")),
        model=format_as_text(model or parameters.get("model")) or None,
        parameters={name: value for name, value in parameters.items() if name != "model"},
        messages=tuple(_parse_inputs(span, attributes)),
        output=text,
        reasoning="".join(output.reasoning for output in outputs) or None,
        tool_calls=tool_calls,
        stop=_convert_finish_reason(finish_reason),
        error=error,
        failed=error is not None and usage == Usage(),
        usage=None if usage == Usage() else usage,
        cost_usd=_get_number(attributes, "llm.cost.total", "operation.cost"),
        started_at=span.start_ns / 1e9,
        latency_ms=max(0, span.end_ns - span.start_ns) / 1e6,
        first_chunk_ms=None if first_chunk_s is None else first_chunk_s * 1000,
    )
    # With content capture off, an instrumentation may still write roles, part types and tool names.
    has_request_text = any(isinstance(entry, TraceMessage) and entry.content for entry in call.messages)
    return SpanContent(call, bool(outputs) and _MASKED not in text and bool(text or has_request_text))


def parse_text_content(span: Span) -> SpanContent | None:
    """Return the input and output of an OpenInference chain or agent, if either is plain text."""
    attributes = span.attributes
    if attributes.get(KIND_ATTRIBUTE) not in ("CHAIN", "AGENT"):
        return None
    prompt, output = (
        format_as_text(_get_first(attributes, f"{side}.value"))
        if attributes.get(f"{side}.mime_type", "text/plain") == "text/plain"
        else ""
        for side in ("input", "output")
    )
    if not prompt and not output:
        return None
    call = ModelCall(messages=(TraceMessage("user", prompt),), output=output, error=describe_error(span))
    return SpanContent(call, bool(output))


def _parse_inputs(span: Span, attributes: Mapping[str, Any]) -> list[TraceMessage]:
    entries = _find_messages(attributes, "gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt") or [
        {"role": role} | _get_event_fields(event.body, event.attributes)
        for event in span.events
        if (role := _MESSAGE_EVENT_ROLES.get(event.name))
    ]
    if not entries and span.error is not None:
        # pydantic-ai records the request of a failed call only on the agent's span.
        entries = _find_messages(attributes, "pydantic_ai.all_messages")
    if not entries:
        prompts = unflatten_list(attributes, "llm.prompts")
        entries = [
            {"content": prompt.get("text")}
            for item in prompts
            for prompt in list_mappings(item.get("prompt"))
        ]
    if instructions := attributes.get("gen_ai.system_instructions"):
        parts = decode_json(instructions)
        entries.insert(0, {"role": "system", "content": parts if isinstance(parts, list) else instructions})
    messages = [message for entry in entries for message in parse_message(entry, "user").messages]
    return [replace(message, content="") if message.content == _MASKED else message for message in messages]


def _parse_outputs(span: Span, attributes: Mapping[str, Any]) -> list[ParsedMessage]:
    entries = _find_messages(attributes, "gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
    if not entries:
        choices = [event for event in span.events if event.name == "gen_ai.choice"]
        entries = [_get_event_fields(event.body, event.attributes) for event in choices[:1]] or [
            {"content": completion.get("text")}
            for choice in unflatten_list(attributes, "llm.choices")[:1]
            for completion in list_mappings(choice.get("completion"))
        ]
    return [parse_message(entry, "assistant") for entry in entries]


def _find_messages(attributes: Mapping[str, Any], *names: str) -> list[dict[str, Any]]:
    """Return the first list of messages under `names`, which is structured, JSON text or flattened."""
    for name in names:
        if name in attributes:
            return list_mappings(decode_json(attributes[name]))
    for name in names[1:]:
        if entries := unflatten_list(attributes, name):
            return [entry for entry in entries if entry.keys() != {"name"}]
    return []


def _get_event_fields(body: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the message of an event. A span event has no body, so its attributes hold the fields."""
    content = decode_json(body or attributes.get("gen_ai.event.content"))
    fields = content if isinstance(content, dict) else attributes
    message = decode_json(fields.get("message"))
    return fields | (
        {"message": message} if isinstance(message, dict) else {"content": message} if message else {}
    )


def _parse_parameters(attributes: Mapping[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = next(
        iter(list_mappings(decode_json(attributes.get("llm.invocation_parameters")))), {}
    ) | {
        key.removeprefix(_REQUEST_PREFIX): value
        for key, value in attributes.items()
        if key.startswith(_REQUEST_PREFIX)
    }
    tools = decode_json(attributes.get("gen_ai.tool.definitions")) or [
        decode_json(tool.get("json_schema"))
        for entry in unflatten_list(attributes, "llm.tools")
        for tool in list_mappings(entry.get("tool"))
    ]
    return parameters | {"tools": tools} if tools else parameters


def _convert_finish_reason(reason: str) -> Stop | None:
    if find_truncation({"finish_reason": reason}):
        return "length"
    return _STOPS.get(reason.lower(), "other") if reason else None


def parse_tool_span(span: Span) -> ToolCall:
    """Return the call that a tool span executed. Its `arguments` are `None` if they were not recorded."""
    attributes = span.attributes
    arguments = _get_first(attributes, "gen_ai.tool.call.arguments", "tool_arguments", "input.value")
    result = _get_first(attributes, "gen_ai.tool.call.result", "tool_response", "output.value")
    if result is None and (error := describe_error(span)):
        result = f"Error: {error}"
    return ToolCall(
        format_as_text(_get_first(attributes, "gen_ai.tool.name", "tool.name") or span.name),
        None if arguments is None else parse_arguments(arguments),
        format_as_text(_get_first(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id")) or None,
        None if result is None else format_as_text(result),
    )


def parse_passages(span: Span) -> list[Passage]:
    documents = list_mappings(decode_json(span.attributes.get("gen_ai.retrieval.documents"))) or [
        document
        for entry in unflatten_list(span.attributes, "retrieval.documents")
        for document in list_mappings(entry.get("document"))
    ]
    return [
        Passage(format_as_text(document.get("id")) or None, format_as_text(document.get("content")) or None)
        for document in documents
    ]


def _get_first(attributes: Mapping[str, Any], *names: str) -> Any:
    return next((value for name in names if (value := attributes.get(name)) not in (None, _MASKED)), None)


def _get_number(attributes: Mapping[str, Any], *names: str) -> float | None:
    value = decode_json(_get_first(attributes, *names))
    return value if type(value) in (int, float) and 0 <= value < _MAX_NUMBER else None
