"""Read the answer, usage and tool calls from the objects that SDKs and agent frameworks return."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict

from errorbar.provider_errors import ProviderError
from errorbar.providers.sdk_results import get_record_fields
from errorbar.records.exchange import Response, Usage
lazy from errorbar.providers import (
    anthropic_messages,
    bedrock_converse,
    gemini_content,
    openai_chat,
    openai_responses,
)
lazy from errorbar.providers.http_client import HttpResponse

_OUTPUT_TOOL_PREFIX = "final_result"
_PYDANTIC_AI_STOPS = {"length": "length", "content_filter": "refusal"}


def read_sdk_response(result: Any) -> dict[str, Any] | None:
    """Return `result` as the fields of a response object, or `None` if it is no known SDK object.

    Raise `ValueError` if it is an error response.
    """
    package, name = type(result).__module__.partition(".")[0], type(result).__name__
    if isinstance(result, dict):
        is_converse = result.keys() >= {"ResponseMetadata", "output", "stopReason"}
        return _parse_body(bedrock_converse.parse_response, result) if is_converse else None
    if is_pydantic_ai_messages(result):
        return _read_pydantic_ai_messages(result)
    if package == "pydantic_ai" and name == "AgentRunResult" and hasattr(result, "new_messages"):
        return _read_pydantic_ai_messages(result.new_messages()) | {"output": result.output}
    if (
        package == "agents"
        and name in ("RunResult", "RunResultStreaming")
        and hasattr(result, "raw_responses")
    ):
        return {"output": result.final_output, "usage": result.context_wrapper.usage}
    if package == "langchain_core" and hasattr(result, "usage_metadata"):
        return {"output": str(result.text), "usage": result.usage_metadata} | _get_calls_field(
            result.tool_calls
        )
    if not hasattr(result, "model_dump"):
        return None
    if package in ("openai", "litellm") and hasattr(result, "choices"):
        return _parse_model(openai_chat.parse_response, result)
    if package in ("openai", "litellm") and hasattr(result, "output_text"):
        return _parse_model(partial(openai_responses.parse_response, max_tokens=None), result)
    if package == "anthropic" and hasattr(result, "stop_reason"):
        return _parse_model(anthropic_messages.parse_response, result)
    if package == "google" and name == "GenerateContentResponse":
        return _parse_model(gemini_content.parse_response, result)
    return None


def _parse_model(parse_response: Callable[[HttpResponse], Response], model: Any) -> dict[str, Any]:
    return _parse_body(parse_response, model.model_dump(by_alias=True, exclude_none=True, warnings=False))


def _parse_body(parse_response: Callable[[HttpResponse], Response], body: object) -> dict[str, Any]:
    try:
        response = parse_response(HttpResponse(200, {}, msgspec.json.encode(body, enc_hook=str).decode()))
    except ProviderError as error:
        raise ValueError(str(error)) from None
    fields = asdict(response)
    del fields["turn"], fields["scores"], fields["tool_calls"], fields["has_captured_tool_calls"]
    return fields | _get_calls_field(response.tool_calls)


def _get_calls_field(calls: Any) -> dict[str, Any]:
    """Return no field if a last response has no `calls`, since an earlier one may have had some."""
    return {"tool_calls": calls} if calls else {}


def is_pydantic_ai_messages(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(type(item).__module__ == "pydantic_ai.messages" and hasattr(item, "parts") for item in value)
    )


def _read_pydantic_ai_messages(messages: list[Any]) -> dict[str, Any]:
    if not (responses := [message for message in messages if message.kind == "response"]):
        raise ValueError("the message list has no response of a model")
    parts = responses[-1].parts
    output_calls = [part for part in parts if part.part_kind == "tool-call" and _is_output_tool(part)]
    text = "".join(part.content for part in parts if part.part_kind == "text")
    first_usage, *other_usages = (parse_sdk_usage(response.usage) for response in responses)
    return {
        "output": output_calls[0].args_as_dict() if output_calls else text,
        "usage": sum(other_usages, first_usage),
        "stop": _PYDANTIC_AI_STOPS.get(responses[-1].finish_reason),
        "tool_calls": list_pydantic_ai_calls(messages),
    }


def list_pydantic_ai_calls(messages: list[Any]) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    for part in (part for message in messages for part in message.parts):
        if part.part_kind.endswith("tool-call") and not _is_output_tool(part):
            calls.append({"name": part.tool_name, "arguments": part.args, "id": part.tool_call_id})
        elif part.part_kind.endswith("tool-return"):
            unanswered = (call for call in calls if call["id"] == part.tool_call_id and "result" not in call)
            next(unanswered, {})["result"] = part.model_response_str()
    return calls


def _is_output_tool(part: Any) -> bool:
    return bool(part.tool_name.startswith(_OUTPUT_TOOL_PREFIX))


def parse_sdk_usage(value: Any) -> Usage:
    """Convert the usage of any SDK, as an object or as JSON data. Raise `ValueError` if it is invalid."""
    fields = _convert_to_data(value)
    if not isinstance(fields, dict):
        return msgspec.convert(fields, Usage)
    if "prompt_token_count" in fields:  # google-genai's attributes are the API's fields in snake case.
        fields = {name[0] + name.title().replace("_", "")[1:]: count for name, count in fields.items()}
    if "promptTokenCount" in fields:
        return gemini_content.parse_usage(fields) or Usage()
    if "inputTokens" in fields:
        return bedrock_converse.parse_usage(fields)
    if "prompt_tokens" in fields and "input_tokens" not in fields:
        return openai_chat.parse_usage(fields)
    if not fields.keys().isdisjoint(("cache_read_input_tokens", "cache_creation_input_tokens")):
        return anthropic_messages.parse_usage(fields)
    if "input_tokens_details" in fields:
        return openai_responses.parse_usage(fields)
    if isinstance(details := fields.get("input_token_details"), dict):  # LangChain
        fields |= {
            "cached_tokens": details.get("cache_read"),
            "cache_write_tokens": details.get("cache_creation"),
        }
    elif "cache_read_tokens" in fields:  # pydantic-ai
        fields["cached_tokens"] = fields["cache_read_tokens"]
    return msgspec.convert(fields, Usage)


def _convert_to_data(value: Any, depth: int = 2) -> Any:
    """Return a record as a dict without its `None` values, to a nesting of `depth`."""
    fields = value if isinstance(value, dict) else get_record_fields(value)
    if fields is None or not depth:
        return value
    return {name: _convert_to_data(item, depth - 1) for name, item in fields.items() if item is not None}
