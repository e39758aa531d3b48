"""Convert parsed data to typed settings, and validation errors to messages with a file and line."""

import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import inspect as types

from errorbar.errors import format_suggestion
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.text_values import parse_container, parse_embedded_json
from errorbar.parsing.yaml_files import RawScalar, convert_scalars_to_values
from errorbar.templates import format_as_text

RawValue = Annotated[Any, msgspec.Meta(extra={"unread": True})]
"""A value that `convert_value` leaves unchanged, for a later step to parse."""

_Coercer = Callable[[Any], Any]

# Keys of other tools, which are too dissimilar from errorbar's for fuzzy matching.
_KEY_SYNONYMS = {
    "checks": "assert",
    "assertions": "assert",
    "cases": "tests",
    "repetitions": "repeat",
    "judge": "grader",
    "defaultTest": "defaults",
    "name": "suite",
    "label": "id",
    "timeout": "timeout_s",
    "max_retries": "retries",
}
_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_TYPE_DESCRIPTIONS = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_TYPE_DESCRIPTIONS |= {"array": "a list", "object": "a mapping", "null": "nothing"}


class _UnknownKeyError(Exception):
    def __init__(self, key: str, known: list[str]) -> None:
        synonym = _KEY_SYNONYMS.get(key)
        hint = f"Did you mean {synonym!r}?" if synonym in known else format_suggestion(key, known)
        super().__init__(f"unknown key {key!r}. {hint}")
        self.path: list[str | int] = [key]


def convert_value[T](value: Any, target_type: type[T], location: SourceLocation) -> T:
    """Convert `value` to `target_type`, or raise `InputError` with the location of the invalid key.

    A scalar is coerced to the type of its field: `007` becomes the string "007" or the integer 7.
    """
    try:
        return msgspec.convert(_get_coercer(target_type)(value), target_type, strict=False)  # type: ignore[arg-type]
    except _UnknownKeyError as error:
        raise location.get_child(*error.path).make_error(str(error)) from None
    except msgspec.ValidationError as error:
        message, _, path_text = str(error).partition(" - at `$")
        path = [
            name or int(index)
            for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path_text.split("[...]")[0])
        ]
        key_prefix = next(
            (f"{key!r}: " for key in reversed([*location.path, *path]) if isinstance(key, str)), ""
        )
        raise location.get_child(*path).make_error(
            key_prefix + _format_validation_error(message, value, path)
        ) from None


def _format_validation_error(message: str, value: Any, path: list[str | int]) -> str:
    """Rewrite msgspec's `message` with YAML type names, and append the scalar at `path` in `value`."""
    if missing_field := re.match(r"Object missing required field `(.*)`", message):
        return f"the key {missing_field[1]!r} is missing."
    message = re.sub(r"`([\w |]+)`", lambda types: _describe_union(types[1]), message)
    message = message.replace("Invalid enum value", "unknown choice").replace(", got", ", found")
    message = message[0].lower() + message[1:]
    for key in path:
        value = value if isinstance(value, str) else value[key]
    is_scalar = value is not None and not isinstance(value, dict | list) and "choice" not in message
    return f"{message} ({value!r:.60})." if is_scalar else f"{message}."


def _describe_union(union: str) -> str:
    names = union.split(" | ")
    return " or ".join(
        _TYPE_DESCRIPTIONS.get(name, name) for name in names if name != "null" or len(names) == 1
    )


@cache
def _get_coercer(target_type: Any) -> _Coercer:
    return _build_coercer(types.type_info(target_type))


def _build_coercer(info: types.Type) -> _Coercer:
    """Return a function that coerces parsed data toward the type `info`, before msgspec validates it."""
    if isinstance(info, types.Metadata) and info.extra and info.extra.get("unread"):
        return _keep_raw_value
    members = _flatten_union(info)
    if any(isinstance(member, types.AnyType) for member in members):
        return convert_scalars_to_values
    coerce_mapping = next(filter(None, map(_build_mapping_coercer, members)), None)
    item_types = [member.item_type for member in members if isinstance(member, types.CollectionType)]
    coerce_item = _build_coercer(item_types[0]) if item_types else None
    accepted_types = {type(member) for member in members}
    accepts_text = types.StrType in accepted_types
    accepts_scalar: dict[type, bool] = {
        bool: types.BoolType in accepted_types,
        float: types.FloatType in accepted_types,
    }
    accepts_scalar[int] = accepts_scalar[float] or types.IntType in accepted_types

    def coerce_value(value: Any) -> Any:
        if isinstance(value, str):
            if accepts_text:
                return str(value)
            if isinstance(value, RawScalar):
                return value.parsed_value
            if accepts_scalar[bool]:
                return _BOOLEAN_WORDS.get(value.lower(), value)
            if not (coerce_item or coerce_mapping):
                return value
            if (
                isinstance(data := parse_embedded_json(str(value)), str)
                and (data := parse_container(data)) is None
            ):
                return str(value)
            value = data
        if isinstance(value, dict):
            return coerce_mapping(value) if coerce_mapping else value
        if isinstance(value, list):
            if coerce_item and coerce_item is not _keep_raw_value:
                return [_coerce_child(index, coerce_item, item) for index, item in enumerate(value)]
            return value
        return format_as_text(value) if accepts_text and not accepts_scalar.get(type(value), True) else value

    return coerce_value


def _keep_raw_value(value: Any) -> Any:
    return value


def _build_mapping_coercer(info: types.Type) -> _Coercer | None:
    if isinstance(info, types.DictType):
        if (coerce_item := _build_coercer(info.value_type)) is _keep_raw_value:
            return _keep_raw_value
        return lambda mapping: {key: _coerce_child(key, coerce_item, value) for key, value in mapping.items()}
    if not isinstance(info, types.StructType):
        return None
    coercers = {field.encode_name: _build_coercer(field.type) for field in info.fields}
    optional_keys = {field.encode_name for field in info.fields if not field.required}

    def coerce_struct(mapping: dict[str, Any]) -> dict[str, Any]:
        coerced = {}
        for key, value in mapping.items():
            if key not in coercers:
                raise _UnknownKeyError(key, list(coercers))
            if value is not None or key not in optional_keys:
                coerced[key] = _coerce_child(key, coercers[key], value)
        return coerced

    return coerce_struct


def _coerce_child(key: str | int, coercer: _Coercer, value: Any) -> Any:
    """Apply `coercer` to `value`, and prepend `key` to the path of an `_UnknownKeyError`."""
    try:
        return coercer(value)
    except _UnknownKeyError as error:
        error.path.insert(0, key)
        raise


def _flatten_union(info: types.Type) -> list[types.Type]:
    if isinstance(info, types.Metadata):
        return _flatten_union(info.type)
    if isinstance(info, types.UnionType):
        return [member for choice in info.types for member in _flatten_union(choice)]
    return [info]
