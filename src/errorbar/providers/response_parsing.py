"""The request passed to a user's program, and conversion of its result and tool calls to a `Response`."""

import contextlib
import math
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

import msgspec
from msgspec.structs import replace

from errorbar.provider_errors import format_error_excerpt, replace_surrogates
from errorbar.providers.sdk_responses import is_pydantic_ai_messages, list_pydantic_ai_calls, parse_sdk_usage
from errorbar.providers.sdk_results import get_record_fields, reject_api_response, reject_sdk_objects
from errorbar.providers.tool_calls import parse_arguments
from errorbar.providers.truncation import find_truncation
from errorbar.records.exchange import Passage, Request, Response, ToolCall
from errorbar.templates import format_as_text

_RESPONSE_KEYS = frozenset(Response.__struct_fields__) - {"turn", "has_captured_tool_calls"} | {"trajectory"}
_OUTPUT_ALTERNATIVE_KEYS = ("tool_calls", "trajectory", "scores")


def get_request_fields(request: Request) -> dict[str, Any]:
    """Return the fields of `request`, omitting `tools` and `embed` if they are empty."""
    fields = msgspec.structs.asdict(request)
    for name in ("tools", "embed"):
        if not fields[name]:
            del fields[name]
    return fields


def encode_request(request: Request) -> bytes:
    """Encode `request` as one JSON object. `reply_schema` is included only for a judge."""
    fields = get_request_fields(request) | {"vars": dict(sorted(request.vars.items()))}
    if request.reply_schema is None:
        del fields["reply_schema"]
    try:
        return msgspec.json.encode(fields)
    except TypeError as error:
        raise ValueError(f"the vars cannot be written as JSON: {error}") from None


def serialize_output(value: object, user_package: str = "") -> str:
    """Return a string unchanged and any other `value` as JSON. Raise `ValueError` if it is not gradable."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, bytes | bytearray):
        raise ValueError("the output is bytes; decode it to text")
    try:
        reject_sdk_objects(value, user_package)
        text = msgspec.json.encode(value, enc_hook=_dump_model).decode()
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the output is neither text nor JSON data ({error})") from None
    # None, NaN and infinity all encode as null, which is not a gradable answer.
    if text == "null":
        raise ValueError(f"the output is {'null' if value is None else value}")
    return text


def _dump_model(value: object) -> Any:
    """Return a pydantic model's JSON data. Raise `TypeError` for any other `value`."""
    if not hasattr(value, "model_dump") or isinstance(value, type):
        raise TypeError(f"the value contains a {type(value).__name__}")
    return value.model_dump(mode="json")


def get_response_fields(result: object) -> dict[Any, Any] | None:
    """Return the fields of `result` if it is a response object, or `None` if it is data to grade."""
    if not isinstance(result, dict):
        fields = get_record_fields(result)
        return fields if fields and "output" in fields else None
    if "output" in result:
        return result
    if result.keys() <= _RESPONSE_KEYS:
        return None if result.keys().isdisjoint(_OUTPUT_ALTERNATIVE_KEYS) else result
    # As data, the passages and tool results would be graded as a part of the answer.
    has_context = any(
        isinstance(result.get(key), list | tuple) for key in ("retrieved", "tool_calls", "trajectory")
    )
    return result if has_context else None


def parse_response_fields(fields: dict[str, Any], user_package: str = "") -> Response:
    """Build a `Response` from a response object's `fields`. Raise `ValueError` if they are invalid."""
    reject_api_response(fields)
    values = {
        key: replace_surrogates(value) if isinstance(value, str) else value
        for key, value in fields.items()
        if value is not None and key in _RESPONSE_KEYS
    }
    if metadata := _collect_metadata(values.pop("metadata", {}), fields):
        values["metadata"] = metadata
    if "stop" not in values:
        values |= find_truncation(values, metadata)
    if "output" not in values and not values.keys().isdisjoint(_OUTPUT_ALTERNATIVE_KEYS):
        values["output"] = ""
    elif "output" not in fields:
        key_list = format_error_excerpt(", ".join(map(repr, fields))) or "none"
        raise ValueError(f"there is no 'output' key for the answer. Its keys: {key_list}")
    values["output"] = serialize_output(values.get("output"), user_package)
    if "trajectory" in values:
        if "tool_calls" in values:
            raise ValueError("give 'tool_calls' or 'trajectory', not both")
        values["tool_calls"] = values.pop("trajectory")
    parsed = {key: parse(values.pop(key)) for key, parse in _FIELD_PARSERS.items() if key in values}
    if not fields.keys().isdisjoint(("tool_calls", "trajectory")):
        parsed.setdefault("tool_calls", ())
    response = msgspec.convert(values, Response)
    return msgspec.structs.replace(response, **parsed) if parsed else response


def _collect_metadata(declared: object, fields: dict[Any, Any]) -> dict[str, Any]:
    """Merge the `declared` metadata with the entries of `fields` that are not response keys."""
    entries = declared if isinstance(declared, dict) else {"metadata": declared}
    extra = {key: value for key, value in fields.items() if key not in _RESPONSE_KEYS}
    return {
        replace_surrogates(str(key)): _serialize_metadata_value(value)
        for key, value in (entries | extra).items()
    }


def _serialize_metadata_value(value: object) -> Any:
    """Return `value` as JSON data, or else its type name. Ungraded metadata must not fail a trial."""
    try:
        return convert_to_json_data(replace_surrogates(value) if isinstance(value, str) else value)
    except Exception:
        return f"<{type(value).__name__}>"


def convert_to_json_data(value: object) -> Any:
    """Return `value` after a JSON round trip, as the cache would return it."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_dump_array_or_model))
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the response is not JSON data ({error})") from None


def _dump_array_or_model(value: object) -> Any:
    """Convert a NumPy value or a pydantic model to built-in types. Raise `TypeError` otherwise."""
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"the value contains a {type(value).__name__}")


def _parse_passages(value: object) -> tuple[Passage, ...]:
    # A set has no order to rank by.
    if isinstance(value, set | frozenset) or not isinstance(items := convert_to_json_data(value), list):
        raise ValueError("'retrieved' must be a list, best first")
    return tuple(map(_parse_passage, items))


def _parse_passage(item: object) -> Passage:
    fields = item if isinstance(item, dict) else {"text" if isinstance(item, str) else "id": item}
    name, text = fields.get("id"), fields.get("text")
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    if (
        type(name) not in (str, int, float, type(None))
        or not isinstance(text, str | None)
        or name is text is None
    ):
        raise ValueError("each of 'retrieved' must be a text, a number, or an object with 'id' or 'text'")
    return Passage(None if name is None else str(name), text)


def _parse_scores(value: object) -> dict[str, float]:
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise ValueError("'scores' must map names to numbers")
    return {
        replace_surrogates(name): _parse_finite_number(score, f"the score {format_error_excerpt(name)!r}")
        for name, score in value.items()
    }


def _parse_cost(value: object) -> float:
    if (cost := _parse_finite_number(value, "'cost_usd'")) < 0:
        raise ValueError("'cost_usd' is negative")
    return cost


def _parse_finite_number(value: object, description: str) -> float:
    with contextlib.suppress(OverflowError):
        if isinstance(value, Real | Decimal) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    raise ValueError(f"{description} is not a finite number")


def _parse_reported_calls(steps: Any) -> tuple[ToolCall, ...]:
    return parse_tool_calls(
        convert_to_json_data(list_pydantic_ai_calls(steps) if is_pydantic_ai_messages(steps) else steps)
    )


_FIELD_PARSERS: dict[str, Callable[[object], object]] = {
    "tool_calls": _parse_reported_calls,
    "usage": parse_sdk_usage,
    "retrieved": _parse_passages,
    "scores": _parse_scores,
    "cost_usd": _parse_cost,
}


_ARGUMENT_KEYS = ("arguments", "args", "input")
_KNOWN_CALL_KEYS = {"name", "result", "id", "call_id", "type"}


def parse_tool_calls(steps: object) -> tuple[ToolCall, ...]:
    """Parse the tool calls in `steps`, a JSON list of calls or chat messages.

    Raise `ValueError` for an unknown format, because a skipped call would pass a check that forbids it.
    """
    calls: list[ToolCall] = []
    for step in _require_list(steps):
        if isinstance(step, dict) and "role" in step:
            _collect_message_calls(step, calls)
        elif isinstance(step, dict) and step.get("type") in (
            "function_call_output",
            "custom_tool_call_output",
        ):
            _attach_tool_result(calls, step.get("call_id"), step.get("output"))
        elif not (isinstance(step, dict) and step.get("type") == "reasoning"):
            calls.append(_parse_tool_call(step))
    return tuple(calls)


def _require_list(steps: object) -> list[Any]:
    if not isinstance(steps, list):
        raise ValueError("tool calls must be a list")
    return steps


def _collect_message_calls(message: dict[str, Any], calls: list[ToolCall]) -> None:
    content = message.get("content")
    if message["role"] in ("tool", "function"):
        _attach_tool_result(calls, message.get("tool_call_id"), content)
        return
    if not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError("a message in the trajectory has neither 'content' nor 'tool_calls'")
    listed_calls = message.get("tool_calls") or list(filter(None, [message.get("function_call")]))
    block_call_ids = set()
    for block in content if isinstance(content, list) else ():
        kind = str(block.get("type", "")) if isinstance(block, dict) else "text"
        if kind.endswith("tool_use"):
            calls.append(_parse_tool_call(block))
            block_call_ids.add(calls[-1].id)
        elif kind.endswith("tool_result"):
            _attach_tool_result(calls, block.get("tool_use_id"), block.get("content"))
        elif not kind or "tool" in kind or "call" in kind:
            raise ValueError(f"a message in the trajectory has a part of unknown type {kind[:40]!r}")
    # Some frameworks give each call twice, as a block and in the list.
    calls += [
        call
        for call in map(_parse_tool_call, _require_list(listed_calls))
        if call.id is None or call.id not in block_call_ids
    ]


def _parse_tool_call(step: object) -> ToolCall:
    fields = {"name": step} if isinstance(step, str) else step
    if isinstance(fields, dict) and isinstance(fields.get("function"), dict):
        fields = {key: fields[key] for key in ("id", "result") if key in fields} | fields["function"]
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str) or not fields["name"]:
        raise ValueError("a tool call needs a 'name'")
    argument_values = [fields[key] for key in _ARGUMENT_KEYS if key in fields]
    if not argument_values and (unknown := sorted(fields.keys() - _KNOWN_CALL_KEYS)):
        raise ValueError(f"a tool call has no 'arguments', and the unknown key {unknown[0][:40]!r}")
    return ToolCall(
        fields["name"],
        parse_arguments(argument_values[0]) if argument_values and argument_values[0] is not None else None,
        format_as_text(fields.get("call_id", fields.get("id"))) or None,
        None if fields.get("result") is None else format_as_text(fields["result"]),
    )


def _attach_tool_result(calls: list[ToolCall], call_id: object, content: Any) -> None:
    """Set `content` as the result of the first call in `calls` that matches `call_id` and has no result."""
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        content = "".join(format_as_text(part["text"]) for part in content)
    expected_id = format_as_text(call_id)
    for index, call in enumerate(calls):
        if call.result is None and (not expected_id or call.id in (expected_id, None)):
            calls[index] = replace(call, result=format_as_text(content))
            return
    raise ValueError("the trajectory has a tool result that answers no call")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "input_text") and "text" in part
