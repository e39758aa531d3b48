"""JavaScript's conversions and operators, and Nunjucks's filters and tests, for JSON values.

An operation whose JavaScript result is not modeled here raises `UnsupportedTemplateError`.
"""

import json
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from errorbar.templates import MAX_CHARACTERS, OBJECT_TEXT

WHITESPACE = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)
UNDEFINED: Any = object()

_DECIMAL = re.compile(r"[-+]?([0-9]++\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?Infinity")
_ARRAY_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_INHERITED_KEY = re.compile(
    r"__\w+__|constructor|valueOf|to(Locale)?String|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
)
_ORDERINGS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "%": math.fmod}


class UnsupportedTemplateError(Exception):
    """The template uses Nunjucks syntax or behavior outside the supported subset."""


class SafeString(NamedTuple):
    """The result of `safe` or of a macro. It renders as text, but operators treat it as an object."""

    text: str


def get_type_name(value: Any) -> str:
    if value is UNDEFINED:
        return "an undefined value"
    names = {
        str: "text",
        bool: "a boolean",
        int: "a number",
        float: "a number",
        list: "a list",
        dict: "a mapping",
    }
    return "null" if value is None else names.get(type(value), "an object")


def make_type_error(operation: str, *values: Any) -> UnsupportedTemplateError:
    types = " and ".join(map(get_type_name, values))
    return UnsupportedTemplateError(f"{operation} on {types} is not supported in a template.")


def check_length(character_count: int) -> None:
    if character_count > MAX_CHARACTERS:
        raise UnsupportedTemplateError(f"the template renders more than {MAX_CHARACTERS:,} characters.")


def is_nullish(value: Any) -> bool:
    return value is None or value is UNDEFINED


def is_truthy(value: Any) -> bool:
    if isinstance(value, list | dict):
        return True
    return value is not UNDEFINED and bool(value) and not (isinstance(value, float) and math.isnan(value))


def convert_to_text(value: Any) -> str:
    match value:
        case str(text) | SafeString(text):
            return text
        case bool() | None:
            return json.dumps(value)
        case int() | float():
            return _format_number(float(value))
        case list():
            return _join_items(value, ",")
        case dict():
            return OBJECT_TEXT
    raise make_type_error("conversion to text", value)


def _format_number(number: float) -> str:
    if not math.isfinite(number):
        return json.dumps(number)
    digits = Decimal(repr(number or 0.0)).normalize()
    return format(digits, "f" if number == 0 or 1e-6 <= abs(number) < 1e21 else "e")


def convert_to_number(value: Any) -> float:
    if isinstance(value, int | float) or value is None:
        return float(value or 0)
    if not isinstance(value, str) or re.match(r"0[xob]", text := value.strip(WHITESPACE), re.IGNORECASE):
        raise make_type_error("conversion to a number", value)
    return float(text or 0) if not text or _DECIMAL.fullmatch(text) else math.nan


def apply_operator(symbol: str, left: Any, right: Any) -> Any:
    if symbol in ("==", "!="):
        return _is_loosely_equal(left, right) == (symbol == "==")
    if symbol == "~" or (symbol == "+" and str in (type(left), type(right))):
        check_length(len(text := convert_to_text(left) + convert_to_text(right)))
        return text
    if symbol in _ORDERINGS and isinstance(left, str) and isinstance(right, str):
        return _ORDERINGS[symbol](_encode_utf16(left), _encode_utf16(right))
    if symbol in _ORDERINGS and {get_type_name(left), get_type_name(right)} == {"text", "a number"}:
        raise UnsupportedTemplateError(
            f"text is compared with a number by {symbol!r} in a template, and only promptfoo converts it."
        )
    try:
        return (_ORDERINGS | _ARITHMETIC)[symbol](convert_to_number(left), convert_to_number(right))
    except ZeroDivisionError, ValueError:
        raise UnsupportedTemplateError(
            f"{left!r} {symbol} {right!r} in a template has no finite result."
        ) from None


def _is_loosely_equal(left: Any, right: Any) -> bool:
    if is_nullish(left) or is_nullish(right):
        return is_nullish(left) and is_nullish(right)
    if not isinstance(left, str | int | float) or not isinstance(right, str | int | float):
        raise make_type_error("comparison", left, right)
    if isinstance(left, str) and isinstance(right, str):
        return left == right
    return convert_to_number(left) == convert_to_number(right)


def contains_item(container: Any, item: Any) -> bool:
    if isinstance(container, str):
        return convert_to_text(item) in container
    if isinstance(container, dict):
        return get_member(container, item) is not UNDEFINED
    if not isinstance(container, list) or isinstance(item, list | dict | SafeString):
        raise make_type_error("'in'", item, container)
    return any(
        get_type_name(other) == get_type_name(item) and _is_loosely_equal(other, item) for other in container
    )


def get_member(value: Any, key: Any) -> Any:
    name = convert_to_text(key)
    if is_nullish(value):
        return UNDEFINED
    if isinstance(value, dict) and (name in value or not _INHERITED_KEY.fullmatch(name)):
        return value.get(name, UNDEFINED)
    if isinstance(value, str | list) and name == "length":
        return _get_length(value)
    if isinstance(value, str | list) and _ARRAY_INDEX.fullmatch(name):
        items = get_items(value)
        return items[int(name)] if int(name) < len(items) else UNDEFINED
    raise make_type_error(f"the key or index {name!r}", value)


def get_items(value: Any) -> str | list[Any]:
    """Return `value` as a sequence. Text with a surrogate pair is rejected: JavaScript would split it."""
    if isinstance(value, list) or (isinstance(value, str) and _get_length(value) == len(value)):
        return value
    raise make_type_error("iteration or indexing", value)


def _encode_utf16(text: str) -> bytes:
    return text.encode("utf-16-be", "surrogatepass")


def _get_length(value: Any) -> int:
    if isinstance(value, list | dict):
        return len(value)
    return len(_encode_utf16(_require_text(value))) // 2


def _is_iterable(value: Any) -> bool:
    if is_nullish(value) or isinstance(value, SafeString):
        raise make_type_error("'is iterable'", value)
    return isinstance(value, str | list)


def _require_text(value: Any) -> str:
    if is_nullish(value) or value is False:
        return ""
    if not isinstance(value, str | SafeString):
        raise make_type_error("a text filter", value)
    return convert_to_text(value)


def _trim_text(value: Any) -> Any:
    if not isinstance(value, str | SafeString):
        raise make_type_error("'trim'", value)
    return type(value)(convert_to_text(value).strip(WHITESPACE))


def _capitalize_text(value: Any) -> Any:
    text = _require_text(value).lower()
    if text[:1] <= "\uffff":
        text = text[:1].upper() + text[1:]
    return SafeString(text) if isinstance(value, SafeString) else text


def _join_items(items: Any, separator: Any = "") -> str:
    if not isinstance(items, list) or not isinstance(separator, str):
        raise make_type_error("'join'", items, separator)
    texts = ["" if is_nullish(item) else convert_to_text(item) for item in items]
    check_length(sum(map(len, texts)) + len(separator) * len(texts))
    return separator.join(texts)


def _replace_text(value: Any, old: Any, new: Any) -> Any:
    if (
        not {type(value), type(old)} <= {str, int, float, SafeString}
        or isinstance(old, SafeString)
        or old == ""
    ):
        raise make_type_error("'replace'", value, old)
    text, old, new = map(convert_to_text, (value, old, new))
    check_length(text.count(old) * len(new))
    return SafeString(text.replace(old, new)) if isinstance(value, SafeString) else text.replace(old, new)


def _apply_default(value: Any, default: Any, replaces_falsy: Any = False) -> Any:
    is_kept = is_truthy(value) if is_truthy(replaces_falsy) else value is not UNDEFINED
    return value if is_kept else default


def _dump_json(value: Any) -> str:
    if isinstance(value, dict):
        # An object lists its integer keys first, in ascending order.
        keys = sorted(
            value, key=lambda key: min(int(key), 2**32 - 1) if _ARRAY_INDEX.fullmatch(key) else 2**32 - 1
        )
        return "{" + ",".join(f"{_dump_json(key)}:{_dump_json(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_dump_json, value)) + "]"
    if isinstance(value, SafeString):
        raise make_type_error("'dump'", value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else convert_to_text(value)


FILTERS: dict[str, Callable[..., Any]] = {
    "upper": lambda value: _require_text(value).upper(),
    "lower": lambda value: _require_text(value).lower(),
    "capitalize": _capitalize_text,
    "trim": _trim_text,
    "length": _get_length,
    "join": _join_items,
    "first": lambda value: next(iter(get_items(value)), UNDEFINED),
    "last": lambda value: next(reversed(get_items(value)), UNDEFINED),
    "replace": _replace_text,
    "default": _apply_default,
    "safe": lambda value: SafeString("" if is_nullish(value) else convert_to_text(value)),
    "dump": _dump_json,
    "json_escape": lambda text: _dump_json(text)[1:-1],
}
TESTS: dict[str, Callable[..., bool]] = {
    "defined": lambda value: value is not UNDEFINED,
    "undefined": lambda value: value is UNDEFINED,
    "none": lambda value: value is None,
    "string": lambda value: isinstance(value, str),
    "number": lambda value: type(value) in (int, float),
    "mapping": lambda value: isinstance(value, dict | SafeString),
    "iterable": _is_iterable,
    "odd": lambda value: apply_operator("%", value, 2) == 1,
    "even": lambda value: apply_operator("%", value, 2) == 0,
    "divisibleby": lambda value, divisor: apply_operator("%", value, divisor) == 0,
}
