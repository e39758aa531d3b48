"""Parse values from untyped text: strict JSON, JSON within prose, and table cells."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec

from errorbar.parsing.quoting import quote_text

MAX_JSON_DEPTH = 64

_SCALAR = r"(?:-?\d[\d.eE+-]*+|true|false|null)\s*+"
# A bracket starts a candidate only if JSON-like text follows, unlike in [a link], {name} or [0, 5).
_JSON_START = re.compile(
    rf"""\{{\s*+(?:["'}}]|/[/*]|\w++\s*+:)|\[\s*+(?:{_SCALAR},\s*+)*+(?:["{{\[\]]|{_SCALAR}\])"""
)
_STRUCTURE_TOKEN = re.compile(
    r"""(?P<open>[\[{])|(?P<close>[\]}])|"(?:[^"\\]++|\\.)*+"?|(?P<prose>```|\n\r?\n(?=[^\W\d]))""", re.DOTALL
)


class JsonConstantError(ValueError):
    """JSON text contains `NaN`, `Infinity` or `-Infinity`."""

    def __init__(self, constant: str) -> None:
        super().__init__(f"{constant} is not a JSON value")
        self.constant = constant


class DuplicateKeyError(ValueError):
    """A JSON object contains `key` more than once."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {quote_text(key)} is repeated")
        self.key = key


def _reject_constant(constant: str) -> NoReturn:
    raise JsonConstantError(constant)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DuplicateKeyError(key)
    return mapping


STRICT_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=_reject_constant)
NAN_AS_NULL_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object,
    parse_constant=lambda constant: None if constant == "NaN" else _reject_constant(constant),
)


def parse_json(text: str) -> Any:
    """Parse `text` as one JSON value. Raise `ValueError` for invalid JSON, `NaN` or a duplicate key."""
    try:
        return STRICT_DECODER.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def parse_embedded_json(value: Any, *, strict: bool = False) -> Any:
    """Parse `value` if it is a string with a JSON array or object; otherwise return it unchanged.

    With `strict`, the rules of `parse_json` apply. Without it, the last duplicate key takes precedence, as
    in JavaScript, and nesting is limited to `MAX_JSON_DEPTH`.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            if strict:
                return parse_json(value)
            if not exceeds_max_depth(parsed := msgspec.json.decode(value)):
                return parsed
    return value


def exceeds_max_depth(value: Any) -> bool:
    """Return whether `value` is nested more than `MAX_JSON_DEPTH` levels deep."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        if not containers:
            break
        containers = [
            child
            for parent in containers
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    return bool(containers)


def find_json_candidates(text: str) -> Iterator[str]:
    """Yield the outermost substrings of `text` that look like a JSON object or array, in one pass.

    An invalid or truncated candidate is yielded entire, so that no nested value becomes a candidate.
    """
    offset = 0
    while start_match := _JSON_START.search(text, offset):
        offset = _find_candidate_end(text, start_match.start())
        yield text[start_match.start() : offset]


def _find_candidate_end(text: str, start: int) -> int:
    """Return the index after the bracket that closes `start`, or of an earlier code fence or paragraph."""
    depth = 0
    for token in _STRUCTURE_TOKEN.finditer(text, start):
        if token.lastgroup == "open":
            depth += 1
        elif token.lastgroup == "close":
            depth -= 1
            if not depth:
                return token.end()
        elif token.lastgroup == "prose":
            return token.start()
    return len(text)


def convert_to_json_data(value: Any) -> Any:
    """Convert `value` to JSON data: tuples become lists, structs mappings, and dates strings."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,399})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]{1,2})?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None, "": None}
_LITERAL_TOKEN = re.compile(
    r"""(?P<value>u?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")|[-+]?\.?\d[\d.eE+-]*+|True|False|None)"""
    r"|(?P<open>(?:np\.(?:str_|u?int\d+|float\d+)|array)?\(|[\[{])|(?P<close>[\])}])"
    r"|(?P<skip>\s++|dtype=[\w'<]++)|(?P<separator>[,:])|(?P<invalid>.)",
    re.DOTALL,
)


class CellText(str):
    """Text from a table cell. It equals both the same text and the value that `parse_cell` returns."""

    __slots__ = ()


def parse_cell(text: str) -> Any:
    """Return the number, boolean, null, list or mapping in `text`, or else `text`. `007` stays text."""
    stripped = text.strip()
    if number := _NUMBER.fullmatch(stripped):
        return int(stripped) if number.lastindex is None else float(stripped)
    if stripped.lower() in _CONSTANTS:
        return _CONSTANTS[stripped.lower()]
    container = parse_container(stripped)
    return text if container is None else container


def parse_container(text: str, *, allow_sets: bool = False) -> list[Any] | dict[str, Any] | None:
    """Return the list or mapping in `text`, written as JSON or as pandas writes it, or else `None`.

    With `allow_sets`, a set becomes a sorted list.
    """
    text = text.strip()
    if not text.startswith(("[", "{", "(", "array(")):
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        try:
            parsed = parse_json(text)
        except ValueError:
            parsed = _parse_python_literal(text)
        if allow_sets and isinstance(parsed, set):
            parsed = sorted(parsed, key=str)
        if isinstance(data := _convert_literal_to_json(parsed, MAX_JSON_DEPTH), list | dict):
            return data
    return None


def _parse_python_literal(text: str) -> Any:
    """Parse a `repr`, including NumPy's: `['a' 'b']` has two items, which Python would concatenate."""
    source: list[str] = []
    is_call: list[bool] = []
    previous_kind = None
    for token in _LITERAL_TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "invalid" or (kind == "close" and not is_call):
            raise ValueError(f"unexpected {token[0]!r}")
        if kind == "skip":
            continue
        if kind in ("value", "open") and previous_kind in ("value", "close"):
            if not is_call:
                raise ValueError("more than one value")
            source.append(",")
        if kind == "open":
            is_call.append(len(token[0]) > 1)
        elif kind == "close" and is_call.pop() and source[-1] == ",":
            source.pop()  # The comma before `dtype=` would make a tuple.
        source.append(token[0][-1] if kind == "open" else token[0])
        previous_kind = kind
    with warnings.catch_warnings(action="ignore"):  # An invalid escape sequence is a SyntaxWarning.
        return ast.literal_eval(" ".join(source))


def _convert_literal_to_json(value: Any, remaining_depth: int) -> Any:
    if (
        remaining_depth < 0
        or isinstance(value, set)
        or (isinstance(value, float) and not math.isfinite(value))
    ):
        raise ValueError("not JSON data")
    if isinstance(value, dict):
        return {
            _convert_literal_to_json(str(key), 0): _convert_literal_to_json(item, remaining_depth - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_convert_literal_to_json(item, remaining_depth - 1) for item in value]
    if isinstance(value, str):
        value.encode()  # Raises a ValueError for a lone surrogate.
    return value


def convert_expected_value(value: Any) -> Any:
    """Convert `value` as `convert_to_json_data` does, but preserve each `CellText`."""
    if isinstance(value, dict):
        return {str(key): convert_expected_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(convert_expected_value, value))
    return value if isinstance(value, CellText) else convert_to_json_data(value)
