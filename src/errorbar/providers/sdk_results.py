"""Detect the result objects of SDKs, whose prompts, reasoning and tool results must not be graded."""

import dataclasses
import sys
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any
lazy from importlib import metadata

import msgspec

_ACCESSORS = {
    "agno": ".content",
    "anthropic": "the text blocks of .content",
    "autogen_agentchat": ".messages[-1].content",
    "claude_agent_sdk": ".result",
    "crewai": ".raw",
    "dspy": "the signature's output field",
    "google.genai": ".text",
    "haystack": ".text or .data",
    "huggingface_hub": ".choices[0].message.content",
    "langchain_core": ".text",
    "langgraph": "the last message's .text",
    "litellm": ".choices[0].message.content",
    "llama_index": ".response",
    "openai": ".choices[0].message.content or .output_text",
    "pydantic_ai": ".output",
    "smolagents": ".output",
    "strands": "str(result)",
}
"""The accessor for the answer in each package's result objects."""

_RESPONSE_KEYS = (
    ({"choices", "object"}, "choices[0].message.content"),
    ({"choices", "usage"}, "choices[0].message.content"),
    ({"choices", "id", "model"}, "choices[0].message.content"),
    ({"output", "object", "status"}, "the output_text parts"),
    ({"content", "stop_reason"}, "the text blocks of content"),
    ({"content", "tool_calls", "role"}, "content"),
    ({"content", "response_metadata"}, "content"),
    ({"candidates", "usage_metadata"}, "candidates[0].content.parts[0].text"),
    ({"candidates", "usageMetadata"}, "candidates[0].content.parts[0].text"),
    ({"output", "stopReason"}, "output.message.content[0].text"),
    ({"message", "model", "done"}, "message.content"),
    ({"final_output", "new_items"}, "final_output"),
)
"""The keys that identify an API response as plain data, and the accessor for its answer."""
_STATE_ANSWER_KEYS = ("answer", "result", "generation", "output_text")
_STATE_MESSAGE_KEYS = ("messages", "chat_history")
_INPUT_ROLES = ("user", "human", "system", "developer", "tool")


def get_record_fields(value: object) -> dict[str, Any] | None:
    """Return the public fields of a dataclass, named tuple, attrs class, Struct or pydantic model."""
    value_type: Any = type(value)
    if dataclasses.is_dataclass(value_type):
        names = [field.name for field in dataclasses.fields(value_type)]
    elif isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    elif isinstance(value, tuple) and hasattr(value_type, "_fields"):
        names = list(value_type._fields)
    elif hasattr(value_type, "__attrs_attrs__"):
        names = [field.name for field in value_type.__attrs_attrs__]
    elif hasattr(value_type, "model_fields"):
        names = [*value_type.model_fields, *(getattr(value, "model_extra", None) or ())]
    else:
        return None
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def unwrap_sdk_result(result: object, user_package: str) -> object:
    """Convert a supported agent run result to a response object, and return a user's value unchanged.

    Raise `ValueError` for another SDK object. `user_package` is the top-level package of the user's function.
    """
    if isinstance(result, str | dict):
        return result
    result_type, fields = type(result), get_record_fields(result) or {}
    if result_type.__name__ == "AgentRunResult" and "output" in fields:  # pydantic-ai
        return {"output": fields["output"]}
    if result_type.__name__ == "RunResult" and fields.keys() >= {
        "final_output",
        "new_items",
    }:  # OpenAI Agents
        return {"output": fields["final_output"]}
    _reject_sdk_type(result, user_package)
    return result


def reject_api_response(fields: dict[Any, Any]) -> None:
    """Raise `ValueError` if `fields` has the keys of a model API's raw response."""
    if isinstance(fields.get("output"), str):
        return
    for keys, accessor in _RESPONSE_KEYS:
        if fields.keys() >= keys:
            raise ValueError(f"the value is a whole API response. Return only the answer, such as {accessor}")


def reject_framework_state(value: object) -> None:
    """Raise `ValueError` if `value` is an agent framework's whole state, which has the prompt or context."""
    fields = value if isinstance(value, dict) else get_record_fields(value) or {}
    if accessor := _find_state_accessor(fields):
        raise ValueError(
            f"the value is an agent framework's whole state. Return only the answer, such as {accessor}, "
            "or JSON text if all of it is the answer"
        )


def _find_state_accessor(fields: dict[Any, Any]) -> str | None:
    """Return the location of the answer if `fields` has the shape of a LangGraph or LangChain state."""
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    answer_key = next((key for key in _STATE_ANSWER_KEYS if key in fields), None)
    if any(_is_input_message(message) for name in _STATE_MESSAGE_KEYS for message in lists.get(name, ())):
        return f"[{answer_key!r}]" if answer_key else "the content of the last message"
    has_documents = any(_is_document(item) for items in lists.values() for item in items)
    # A retrieval chain that finds no document still returns its input.
    has_empty_context = "input" in fields and "context" in lists and not lists["context"]
    if answer_key and (has_documents or has_empty_context or "source_documents" in lists):
        return f"[{answer_key!r}]"
    return None


def _is_input_message(message: object) -> bool:
    if isinstance(message, tuple) and len(message) == 2:
        return message[0] in _INPUT_ROLES
    fields = message if isinstance(message, dict) else get_record_fields(message) or {}
    return "content" in fields and fields.get("role", fields.get("type")) in _INPUT_ROLES


def _is_document(item: object) -> bool:
    return "page_content" in item if isinstance(item, dict) else hasattr(item, "page_content")


def reject_sdk_objects(value: object, user_package: str) -> None:
    """Raise `ValueError` if `value` is a raw API response or contains an SDK object at any depth."""
    if isinstance(value, dict):
        reject_api_response(value)
    _reject_nested_objects(value, user_package)


def _reject_nested_objects(value: object, user_package: str) -> None:
    if isinstance(value, str | int | float | Enum | None):
        return
    if isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        children = list(value)
    else:
        _reject_sdk_type(value, user_package)
        fields = get_record_fields(value) or {}
        reject_api_response(fields)
        children = list(fields.values())
    for child in children:
        _reject_nested_objects(child, user_package)


def _reject_sdk_type(value: object, user_package: str) -> None:
    value_type = type(value)
    if accessor := _find_accessor(value_type.__module__, hasattr(value_type, "model_fields"), user_package):
        name = f"{value_type.__module__.partition('.')[0]}.{value_type.__name__}"
        raise ValueError(f"{name} is an SDK object. Return only the answer, such as {accessor}")


@lru_cache(maxsize=256)
def _find_accessor(module_name: str, is_pydantic_model: bool, user_package: str) -> str | None:
    """Return the answer accessor for objects of `module_name`, or `None` if it is not an SDK module."""
    for package, accessor in _ACCESSORS.items():
        if f"{module_name}.".startswith(f"{package}."):
            return accessor
    # Most SDKs return pydantic models, and no list of them is complete.
    source = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(source.parts)
    package = module_name.partition(".")[0]
    is_foreign = is_installed and package not in ("pydantic", user_package)
    if is_pydantic_model and is_foreign and not _is_installed_from_path(package):
        return "its text, or .model_dump() if the whole model is the answer"
    return None


def _is_installed_from_path(package: str) -> bool:
    """Return whether `package` was installed from a local directory or wheel, as by `pip install .`."""
    distributions = [
        metadata.distribution(name) for name in metadata.packages_distributions().get(package, ())
    ]
    return bool(distributions) and all(
        getattr(distribution.origin, "url", "").startswith("file:")
        # A conda package keeps the path of the directory in which it was built.
        and (distribution.read_text("INSTALLER") or "").strip() != "conda"
        for distribution in distributions
    )
