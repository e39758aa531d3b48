"""Build a suite in Python, converting its values to the plain data of a suite file."""

import datetime
import enum
import inspect
import math
import numbers
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from errorbar.errors import InputError
from errorbar.parsing.data_files import read_document
from errorbar.parsing.data_frames import read_frame_records
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.yaml_files import MAX_DEPTH, RawScalar
from errorbar.suite import find_suite
from errorbar.user_code import CallableRegistry, get_callable_name

_MERGED_KEYS = ("gate", "defaults")


class Suite:
    """A suite whose keywords are the keys of a suite file. Providers, checks and tools may be callables.

    A key overrides that of `base`, which is a file or another suite. `gate` and `defaults` are merged with
    the base's, key by key. Without a file, `folder` is the directory for relative paths, runs and baselines.
    """

    def __init__(
        self,
        base: Suite | str | os.PathLike[str] | None = None,
        /,
        *,
        folder: str | os.PathLike[str] | None = None,
        **keys: Any,
    ) -> None:
        if base is not None and folder is not None:
            raise InputError("folder: cannot be combined with a base suite, whose directory is used.")
        self._file: Path | None = None
        self._directory = Path(folder or ".").absolute()
        self._layers: list[dict[str, Any]] = []
        if isinstance(base, Suite):
            self._file, self._directory, self._layers = base._file, base._directory, list(base._layers)
        elif isinstance(base, str | os.PathLike):
            self._file = find_suite(base)
        elif base is not None:
            raise InputError(
                f"expected a suite's file, found a {type(base).__name__}. Pass keys as keywords."
            )
        if keys:
            self._layers.append(_materialize_iterators(keys))

    def __repr__(self) -> str:
        keys = ", ".join(dict.fromkeys(key for layer in self._layers for key in layer))
        return f"<Suite {self.path.stem}{f' with {keys}' if keys else ''}>"

    @property
    def path(self) -> Path:
        """The suite's file, or else a virtual path in its directory, from which the baseline is named."""
        if self._file:
            return self._file
        name = next((layer["suite"] for layer in reversed(self._layers) if layer.get("suite")), "suite")
        return self._directory / (re.sub(r"[^\w.-]+", "-", str(name)) + ".code")

    def build_document(self, callables: CallableRegistry) -> dict[str, Any] | None:
        """Return the suite as the data of a suite file, or `None` if its file has no overrides."""
        if self._file and not self._layers:
            return None
        document = read_document(self._file) if self._file else {"suite": "suite"}
        if not isinstance(document, dict):
            raise SourceLocation(self.path, 1).make_error(
                "a suite is a mapping with 'providers' and 'tests'."
            )
        for layer in self._layers:
            for key, value in layer.items():
                should_merge = (
                    key in _MERGED_KEYS and isinstance(value, Mapping) and isinstance(document.get(key), dict)
                )
                document[key] = document[key] | dict(value) if should_merge else value
        return {
            key: convert_to_builtins(value, (key,), callables)
            for key, value in document.items()
            if not key.startswith(("x-", "$schema"))
        }


def _materialize_iterators(value: Any, depth: int = 0) -> Any:
    """Recursively convert iterators in `value` to lists, so that the suite can be run more than once."""
    if depth > 8:
        return value
    if isinstance(value, Mapping):
        return {key: _materialize_iterators(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_materialize_iterators(item, depth + 1) for item in value]
    return value


ValuePath = tuple[str | int, ...]

_PROVIDER_KEYS = ("providers", "grader", "embedder")
_DATA_KEYS = ("vars", "config", "parameters", "result")
_FILE_KEYS = ("tests", "prompts")


def convert_to_builtins(value: Any, key_path: ValuePath, callables: CallableRegistry) -> Any:
    """Convert `value` to JSON-compatible data. `key_path` determines how a callable or path is converted."""
    if len(key_path) > MAX_DEPTH:
        raise _build_input_error(
            key_path[:4], f"the value is nested more than {MAX_DEPTH} deep, or contains itself."
        )
    if value is None or type(value) in (bool, int) or isinstance(value, RawScalar):
        return value
    if isinstance(value, enum.Enum):
        return convert_to_builtins(value.value, key_path, callables)
    if isinstance(value, str):
        return _validate_unicode(value, key_path)
    if isinstance(value, os.PathLike):
        is_file = key_path[0] in _FILE_KEYS and _get_last_named_key(key_path) == key_path[0]
        return f"{'file://' if is_file else ''}{os.fsdecode(value)}"
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | Decimal):
        # Convert through str, so that a 32-bit 0.1 stays 0.1.
        return _validate_finite(float(value if isinstance(value, numbers.Rational) else str(value)), key_path)
    if isinstance(value, datetime.date | datetime.time) and value == value:
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, msgspec.Struct):
        return convert_to_builtins(msgspec.to_builtins(value), key_path, callables)
    if isinstance(value, Mapping):
        return _convert_mapping(value, key_path, callables)
    if hasattr(value, "columns"):
        if key_path[0] == "tests" == _get_last_named_key(key_path):
            records = convert_to_builtins(read_frame_records(value), (*key_path, "rows"), callables)
            return records if len(key_path) > 1 else [records]
        raise _build_input_error(key_path, "found a data frame, which only `tests` takes. Give a list.")
    if callable(value):
        return _convert_callable(value, key_path, callables)
    if type(value).__module__ == "numpy" and not value.shape:
        return convert_to_builtins(value.item(), key_path, callables)
    if isinstance(value, set | frozenset):
        if not all(isinstance(item, str) for item in value):
            raise _build_input_error(key_path, "a set has no order. Give a list.")
        value = sorted(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return [convert_to_builtins(item, (*key_path, index), callables) for index, item in enumerate(value)]
    raise _build_input_error(
        key_path, f"found a {type(value).__name__}. Give text, a number, a list or a mapping."
    )


def _validate_unicode(value: str, key_path: ValuePath) -> str:
    try:
        return value.encode().decode()
    except UnicodeEncodeError:
        raise _build_input_error(key_path, "the text is not valid Unicode.") from None


def _validate_finite(number: float, key_path: ValuePath) -> float:
    if not math.isfinite(number):
        raise _build_input_error(
            key_path, f"found {number}. Give a finite number, or None for a missing value."
        )
    return number


def _convert_mapping(
    value: Mapping[Any, Any], key_path: ValuePath, callables: CallableRegistry
) -> dict[str, Any]:
    converted = {}
    for key, item in value.items():
        name = convert_to_builtins(key, key_path, callables)
        if isinstance(name, bool) or not isinstance(name, str | int) or str(name) in converted:
            raise _build_input_error(key_path, f"the key {key!r} must be a unique string or integer.")
        converted[str(name)] = convert_to_builtins(item, (*key_path, str(name)), callables)
    if callable(function := value.get("function")):
        name = get_callable_name(function)
        if _get_last_named_key(key_path) in _PROVIDER_KEYS:
            return {"type": "python", "id": name} | converted
        if _get_last_named_key(key_path) == "assert":
            return {"type": "python", "name": name} | converted
        if _get_last_named_key(key_path) == "tools":
            description = inspect.getdoc(function) if inspect.isroutine(function) else None
            return {"name": name, "description": description or ""} | converted
    return converted


def _convert_callable(function: Any, key_path: ValuePath, callables: CallableRegistry) -> Any:
    parent_key = _get_last_named_key(key_path)
    if not any(key in _DATA_KEYS for key in key_path):
        if parent_key in (*_PROVIDER_KEYS, "assert", "tools"):
            entry = _convert_mapping({"function": function}, key_path, callables)
            # Wrap a single function where a list is expected.
            return [entry] if key_path[-1] in ("providers", "assert", "tools") else entry
        if parent_key == "function":
            return callables.register(function)
    raise _build_input_error(
        key_path, f"found the function {get_callable_name(function)}, but only data is allowed here."
    )


def _get_last_named_key(key_path: ValuePath) -> str:
    return next(key for key in reversed(key_path) if isinstance(key, str))


def _build_input_error(key_path: ValuePath, message: str) -> InputError:
    return InputError(f"{key_path[0]}{''.join(f'[{key!r}]' for key in key_path[1:])}: {message}")
