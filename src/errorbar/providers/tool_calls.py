"""Serialization of tool definitions and tool calls, shared by the wire formats."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from errorbar.records.exchange import Message, Response, Tool, ToolCall
from errorbar.templates import format_as_text


def build_definition(tool: Tool, schema_key: str = "parameters") -> dict[str, Any]:
    description = {"description": tool.description} if tool.description else {}
    # The APIs require an object schema, even for a tool with no parameters.
    schema = tool.parameters or {"type": "object", "properties": {}}
    object_schema = schema if "type" in schema else {"type": "object", **schema}
    return {"name": tool.name, **description, schema_key: object_schema}


def parse_arguments(value: object) -> dict[str, Any] | str:
    """Return `value` as a mapping, or as text if it is not a JSON object. Empty text means no arguments."""
    if isinstance(value, dict):
        return value
    text = format_as_text(value)
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        return text


def serialize_arguments(call: ToolCall) -> str:
    return "{}" if call.arguments is None else format_as_text(call.arguments)


def build_argument_object(call: ToolCall) -> dict[str, Any]:
    """Return the arguments of `call` for an API that takes only an object."""
    arguments = parse_arguments(call.arguments)
    return arguments if isinstance(arguments, dict) else {"invalid_json": arguments}


def attach_calls(response: Response, calls: Sequence[ToolCall], turn: Any) -> Response:
    """Add `calls` and `turn` to `response`. An abnormal `stop` is kept: the last call may be incomplete."""
    stop = "tools" if response.stop in ("end", None) else response.stop
    return replace(response, tool_calls=tuple(calls), turn=turn, stop=stop)


def assign_call_ids(message: Message, message_index: int) -> list[ToolCall]:
    """Return the tool calls of `message`, generating any missing id so that a result can reference it."""
    return [
        call if call.id else replace(call, id=f"c{message_index:04}{index:04}")
        for index, call in enumerate(message.tool_calls)
    ]


def insert_call_ids(
    parts: list[dict[str, Any]], calls: list[ToolCall], key: str, call_types: tuple[str, ...] | None = None
) -> list[dict[str, Any]]:
    """Return `parts` with the ids of `calls` under `key`. `call_types` selects the parts that are calls."""
    call_indexes = [
        index for index, part in enumerate(parts) if call_types is None or part.get("type") in call_types
    ]
    if len(call_indexes) != len(calls):
        raise ValueError("an assistant message must answer every tool call of its turn.")
    ids = {index: {key: call.id} for index, call in zip(call_indexes, calls, strict=True)}
    return [part | ids.get(index, {}) for index, part in enumerate(parts)]
