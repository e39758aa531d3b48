"""Parse the messages of a span, in each of the forms that instrumentations write."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from errorbar.providers.message_parts import join_parts
from errorbar.providers.tool_calls import parse_arguments
from errorbar.records.exchange import ToolCall
from errorbar.records.trace import TraceMessage
from errorbar.templates import format_as_text

_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_MAX_KEY_DEPTH = 12


class ParsedMessage(Struct):
    """One message. An API that puts tool results in a user's message yields several `messages`."""

    messages: list[TraceMessage]
    reasoning: str
    finish_reason: str


def decode_json(value: Any) -> Any:
    """Return the data that `value` encodes if it is a JSON string, and otherwise `value`."""
    if isinstance(value, str):
        try:
            return msgspec.json.decode(value)
        except msgspec.DecodeError, RecursionError:
            pass
    return value


def list_mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def unflatten_list(attributes: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """Return the list that attributes such as `NAME.0.message.role` encode."""
    tree: dict[str, Any] = {}
    prefix = f"{name}."
    for key, value in attributes.items():
        if key.startswith(prefix):
            *parents, leaf = key.removeprefix(prefix).split(".", _MAX_KEY_DEPTH)
            node = tree
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[leaf] = value
    return list_mappings(_restore_lists(tree)) if tree else []


def _restore_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if indexes := sorted(filter(str.isdecimal, node), key=lambda index: (len(index), index)):
        return [_restore_lists(node[index]) for index in indexes]
    return {key: _restore_lists(value) for key, value in node.items()}


def _unwrap(fields: dict[str, Any], key: str) -> dict[str, Any]:
    """Merge the mapping under `key`, in which OpenInference and OpenAI nest some fields, into `fields`."""
    return fields | inner if isinstance(inner := fields.get(key), dict) else fields


def parse_message(fields: dict[str, Any], default_role: str) -> ParsedMessage:
    """Parse a message with GenAI `parts`, OpenInference `contents` or OpenAI `content`."""
    fields = _unwrap(fields, "message")
    role = format_as_text(fields.get("role") or default_role).lower()
    role = _ROLES.get(role, role)
    texts, reasoning, results = [], [], []
    calls = [_parse_tool_call(call) for call in list_mappings(decode_json(fields.get("tool_calls")))]
    if name := fields.get("function_call_name"):
        calls.append(ToolCall(str(name), parse_arguments(fields.get("function_call_arguments_json"))))
    for part in _iter_parts(fields):
        match part.get("type"):
            case "text" | "input_text" | "output_text" | "refusal" | None:
                texts.append(format_as_text(part.get("content", part.get("text"))))
            case "reasoning" | "thinking":
                reasoning.append(format_as_text(part.get("content", part.get("text"))))
            case "tool_call" | "server_tool_call" | "tool_use":
                # OpenInference repeats a call of `tool_calls` among the parts, to record its position.
                if (call := _parse_tool_call(part)).name and not (call.id and call in calls):
                    calls.append(call)
            case "tool_call_response" | "server_tool_call_response" as kind:
                # pydantic-ai names the field `result`.
                result = part.get("response", part.get("result", part.get(kind)))
                call_id = format_as_text(part.get("id") or part.get("name")) or None
                results.append(TraceMessage("tool", format_as_text(result), tool_call_id=call_id))
            case kind:
                texts.append(join_parts({"type": format_as_text(part.get("modality") or kind)}))
    call_id = fields.get("tool_call_id") or fields.get("id") or fields.get("name") if role == "tool" else None
    if texts or calls or not results:
        results.append(TraceMessage(role, "".join(texts), tuple(calls), format_as_text(call_id) or None))
    return ParsedMessage(results, "".join(reasoning), format_as_text(fields.get("finish_reason")))


def _iter_parts(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    content = fields.get("parts") or fields.get("content") or fields.get("contents")
    if not isinstance(content, list):
        content = [] if content is None else [format_as_text(content)]
    for part in content:
        yield _unwrap(part, "message_content") if isinstance(part, dict) else {"content": part}


def _parse_tool_call(fields: dict[str, Any]) -> ToolCall:
    fields = _unwrap(_unwrap(fields, "tool_call"), "function")
    arguments = fields.get("arguments", fields.get("server_tool_call", fields.get("input")))
    return ToolCall(
        format_as_text(fields.get("name")),
        parse_arguments(arguments),
        format_as_text(fields.get("id")) or None,
    )
