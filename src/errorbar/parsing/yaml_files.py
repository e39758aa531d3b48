"""Parse YAML, preserving each scalar's original text.

A plain scalar becomes a number, a boolean or null only if that value serializes to the same text. `007`,
`1.10` and `True` become `RawScalar` strings, which a numeric or boolean setting can still convert.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import yaml

MAX_DEPTH = 64
MAX_ALIASED_VALUES = 5_000_000
MAX_ALIASED_CHARACTERS = 1_000_000_000

DocumentPath = tuple[str | int, ...]

_CANONICAL_CONSTANTS: dict[str, Any] = {"": None, "null": None, "true": True, "false": False}
_CONSTANTS: dict[str, Any] = _CANONICAL_CONSTANTS | {"~": None}
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,400}(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]{1,2})?")


class RawScalar(str):
    """The original text of a scalar whose `parsed_value` is a number, a boolean or null."""

    parsed_value: Any


class YamlError(ValueError):
    """Invalid or unsupported YAML, with the line number of the error."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def parse_yaml(text: str, lines: dict[DocumentPath, int] | None = None) -> Any:
    """Parse the single document in `text`. If `lines` is given, store each value's line number in it."""
    try:
        events = iter(yaml.CBaseLoader(text).get_event, None)
        documents = []
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                document = _DocumentBuilder(events, lines).build_value(next(events), ())
                if document is not None:
                    documents.append(document)
                if len(documents) > 1:
                    raise _make_error(event, "a second YAML document starts here. Use one document per file.")
        return documents[0] if documents else None
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is detected far from its start, so report both lines.
        line_numbers = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        context_note = (
            f" ({error.context} that starts on line {line_numbers[-1]})" if len(set(line_numbers)) > 1 else ""
        )
        raise YamlError(
            f"not valid YAML: {error.problem}{context_note}.", line_numbers[0] if line_numbers else 1
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise YamlError(f"not valid YAML: {error.reason}.", line) from None


class _DocumentBuilder:
    """Builds one document from YAML parser events, with limits on nesting and alias expansion."""

    def __init__(self, events: Iterator[Any], lines: dict[DocumentPath, int] | None) -> None:
        self._events = events
        self._lines = lines
        self._anchors: dict[str, Any] = {}
        self._sizes: dict[int, tuple[tuple[int, int, int], Any]] = {}
        """Sizes by object `id`. Each entry references its object, so that the id cannot be reused."""
        self._aliased_value_count = self._aliased_character_count = 0

    def build_value(self, event: Any, path: DocumentPath) -> Any:
        if self._lines is not None:
            self._lines.setdefault(path, _get_line_number(event))
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._resolve_alias(event, len(path))
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            raise _make_error(
                event, f"the YAML tag {event.tag!r} is not supported. Quote text that starts with '!'."
            )
        if kind is yaml.ScalarEvent:
            value = _parse_scalar(event.value) if event.implicit[0] else event.value
        elif len(path) >= MAX_DEPTH:
            raise _make_error(event, f"nested more than {MAX_DEPTH} levels deep.")
        else:
            value = (
                self._build_mapping(path) if kind is yaml.MappingStartEvent else self._build_sequence(path)
            )
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _make_error(
                event,
                f"no anchor &{event.anchor} is defined before this alias. Quote text that starts with '*'.",
            )
        value = self._anchors[event.anchor]
        values, characters, levels = self._measure_size(value)
        self._aliased_value_count += values
        self._aliased_character_count += characters
        if self._aliased_value_count > MAX_ALIASED_VALUES:
            raise _make_error(event, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values.")
        if self._aliased_character_count > MAX_ALIASED_CHARACTERS:
            raise _make_error(event, f"aliases expand to more than {MAX_ALIASED_CHARACTERS:,} characters.")
        if depth + levels > MAX_DEPTH:
            raise _make_error(event, f"with this alias, nested more than {MAX_DEPTH} levels deep.")
        return value

    def _measure_size(self, value: Any) -> tuple[int, int, int]:
        """Return the value count, character count and depth of `value` with all aliases expanded."""
        if not isinstance(value, dict | list):
            return 1, len(value) if isinstance(value, str) else 0, 0
        if id(value) not in self._sizes:
            keys, items = (value, value.values()) if isinstance(value, dict) else ((), value)
            values, characters, levels = zip(
                (1, sum(map(len, keys)), 0), *map(self._measure_size, items), strict=True
            )
            self._sizes[id(value)] = (sum(values), sum(characters), max(levels) + 1), value
        return self._sizes[id(value)][0]

    def _build_sequence(self, path: DocumentPath) -> list[Any]:
        items: list[Any] = []
        while type(event := next(self._events)) is not yaml.SequenceEndEvent:
            items.append(self.build_value(event, (*path, len(items))))
        return items

    def _build_mapping(self, path: DocumentPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._events:
            if type(event) is not yaml.ScalarEvent:
                if type(event) is yaml.MappingEndEvent:
                    break
                raise _make_error(event, "a key must be plain text. Quote a value that starts with '{{'.")
            if (key := event.value) in explicit:
                raise _make_error(event, f"the key {key!r} is given twice.")
            if self._lines is not None:
                self._lines[(*path, key)] = _get_line_number(event)
            value = self.build_value(next(self._events), (*path, key))
            if key != "<<":
                explicit[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _make_error(event, "'<<' merges only mappings.")
                merged = source | merged
        return merged | explicit if merged else explicit


@lru_cache(maxsize=1024)
def _parse_scalar(text: str) -> Any:
    if text in _CANONICAL_CONSTANTS:
        return _CANONICAL_CONSTANTS[text]
    if number := _NUMBER.fullmatch(text):
        parsed_value = int(text) if number.lastindex is None else float(text)
        if repr(parsed_value) == text:
            return parsed_value
    elif len(text) <= 5 and text.lower() in _CONSTANTS:
        parsed_value = _CONSTANTS[text.lower()]
    else:
        return text
    scalar = RawScalar(text)
    scalar.parsed_value = parsed_value
    return scalar


def convert_scalars_to_text(value: Any) -> Any:
    """Return `value` with each `RawScalar` replaced by its original text."""
    return _replace_raw_scalars(value, keep_text=True)


def convert_scalars_to_values(value: Any) -> Any:
    """Return `value` with each `RawScalar` replaced by its `parsed_value`."""
    return _replace_raw_scalars(value, keep_text=False)


def _replace_raw_scalars(value: Any, keep_text: bool) -> Any:
    if isinstance(value, RawScalar):
        return str(value) if keep_text else value.parsed_value
    if isinstance(value, dict):
        return {key: _replace_raw_scalars(item, keep_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_raw_scalars(item, keep_text) for item in value]
    return value


def _make_error(event: Any, message: str) -> YamlError:
    return YamlError(message, _get_line_number(event))


def _get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1
