"""Traverse a promptfoo config with source locations, and collect translation errors."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.errors import InputError
from errorbar.parsing.data_files import FILE_PREFIX, find_files, read_document
from errorbar.parsing.location import SourceLocation, format_path, read_text
from errorbar.parsing.yaml_files import MAX_DEPTH, RawScalar
from errorbar.suite.promptfoo import Notice

_MAX_LISTED_LOCATIONS = 3
_MAX_LISTED_ERRORS = 8
_MAX_LISTED_KEYS = 8
_JAVASCRIPT_SUFFIXES = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts")


class TranslationError(Exception):
    """An unsupported or invalid value. It aborts the current entry; other entries are still translated."""

    def __init__(self, location: SourceLocation, message: str) -> None:
        self.location, self.message = location, message


class TranslationContext:
    """The file cache, environment variables and collected errors of one translation."""

    def __init__(self, path: Path, *, for_export: bool) -> None:
        self.path, self.directory = path, path.parent
        self.for_export = for_export
        """Whether the suite will be saved, and so must contain no value from the environment."""
        self.env: dict[str, str] = {}
        """The config's `env`, which takes precedence over the process environment."""
        self.errors: dict[str, dict[SourceLocation | None, None]] = {}
        self.has_redteam = False
        self.lenient_templates: set[str] = set()
        """The templates that render as in Nunjucks only with `NUNJUCKS_MARKER`."""
        self._notices: dict[Notice, SourceLocation | None] = {}
        self._ignored_keys: dict[str, SourceLocation] = {}
        self.read_text, self.read_document = cache(read_text), cache(read_document)

    def report_error(self, location: SourceLocation | None, message: str) -> None:
        self.errors.setdefault(message, {})[location] = None

    def add_notice(self, location: SourceLocation | None, text: str, judge_role: str | None = None) -> None:
        """Add a message for the user. A repeated `text` is shown once, with its first location."""
        self._notices.setdefault(Notice(text, judge_role), location)

    def ignore_key(self, key: str, location: SourceLocation) -> None:
        self._ignored_keys.setdefault(key, location)

    def list_notices(self) -> list[Notice]:
        notices = [
            Notice(f"warning: {location}: {notice.text}") if location else notice
            for notice, location in self._notices.items()
        ]
        keys = [f"{key!r} ({location})" for key, location in self._ignored_keys.items()]
        if keys:
            notices.insert(
                0, Notice(f"warning: ignored, as in promptfoo: {_join_first(keys, _MAX_LISTED_KEYS)}.")
            )
        return notices

    @contextlib.contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a `TranslationError` or `InputError` from the block, and continue after it."""
        try:
            yield
        except TranslationError as problem:
            self.report_error(problem.location, problem.message)
        except InputError as error:
            self.report_error(None, str(error))

    def is_variable_set(self, variable: str) -> bool:
        return bool(self.env.get(variable) or os.environ.get(variable))

    def make_input_error(self) -> InputError:
        lines = []
        # The errors with the most locations come first, so that one-off errors do not displace them.
        for message, locations in sorted(self.errors.items(), key=lambda item: -len(item[1]))[
            :_MAX_LISTED_ERRORS
        ]:
            known_locations = [location for location in locations if location]
            label = _join_first(known_locations, _MAX_LISTED_LOCATIONS)
            lines.append(f"  {label}: {message}" if label else f"  {message}")
        if len(self.errors) > _MAX_LISTED_ERRORS:
            lines.append(f"  and {len(self.errors) - _MAX_LISTED_ERRORS:,} more.")
        heading = f"{format_path(self.path)} is a promptfoo config that errorbar cannot run as it stands:"
        return InputError("\n".join([heading, *lines]))


def _join_first(items: Sequence[object], count: int) -> str:
    text = ", ".join(dict.fromkeys(map(str, items[:count])))
    return f"{text} and {len(items) - count:,} more" if len(items) > count else text


class ConfigNode(Struct, frozen=True):
    """A config value with its location. Indexing resolves `$ref` and converts scalars as JavaScript does."""

    value: Any
    location: SourceLocation
    context: TranslationContext
    root: Any = None
    """The document in which a `$ref` is looked up."""

    def __getitem__(self, key: str | int) -> ConfigNode:
        """Return the child node at `key`. Its value is `None` if the key is missing."""
        value = self.value
        if isinstance(value, dict):
            value = value.get(key)
        else:
            value = value[key] if isinstance(key, int) and isinstance(value, list) else None
        # Fast path: most lookups in a large config return a string or `None`.
        if value is None or type(value) is str:
            return ConfigNode(value, self.location.get_child(key), self.context, self.root)
        return ConfigNode(
            _convert_scalar(value), self.location.get_child(key), self.context, self.root
        )._resolve_reference()

    def __bool__(self) -> bool:
        return self.value is not None

    def replace_value(self, value: Any) -> ConfigNode:
        return ConfigNode(value, self.location, self.context, self.root)

    @property
    def key(self) -> str:
        return next((key for key in reversed(self.location.path) if isinstance(key, str)), "value")

    def make_error(self, message: str) -> TranslationError:
        return TranslationError(self.location, message)

    def report_error(self, message: str) -> None:
        self.context.report_error(self.location, message)

    def report_warning(self, message: str) -> None:
        self.context.add_notice(self.location, message)

    def ignore(self) -> None:
        """Record that this key, if it is set, has no effect in promptfoo either."""
        if self:
            self.context.ignore_key(self.key, self.location)

    def list_items(self) -> list[ConfigNode]:
        """Return the items of a list. Any other value is a single item, and null has none."""
        if isinstance(self.value, list):
            return [self[index] for index in range(len(self.value))]
        return [self] if self else []

    def get_fields(self) -> dict[str, ConfigNode]:
        if self and not isinstance(self.value, dict):
            raise self.make_error(f"{self.key!r} must be a mapping.")
        return {key: self[key] for key in self.value or {}}

    def report_unknown_keys(
        self, known: Collection[str], key_description: str, unsupported: Mapping[str, str] | None = None
    ) -> None:
        """Report each key that has a nonempty value and is not in `known`.

        `unsupported` has a hint for each key that promptfoo honors, which is an error. Others are ignored.
        """
        if isinstance(self.value, dict) and all(key in known for key in self.value):
            return
        for key, node in self.get_fields().items():
            if key == "$ref":
                node.report_error(f"the reference {node.value!r} cannot be resolved.")
            elif key in known or node.value in (None, [], {}):
                continue
            elif unsupported and key in unsupported:
                node.report_error(
                    f"the {key_description} {key!r} is not supported. {unsupported[key]}".rstrip()
                )
            else:
                node.ignore()

    def get_text(self) -> str:
        if isinstance(self.value, dict | list) or not self:
            raise self.make_error(f"{self.key!r} must be text.")
        return str(self.value).lower() if isinstance(self.value, bool) else str(self.value)

    def get_number(self) -> float:
        if isinstance(self.value, bool) or not isinstance(self.value, int | float):
            raise self.make_error(f"{self.key!r} must be a number.")
        return self.value

    def resolve_data(self, *, load_files: bool = False, depth: int = 0) -> Any:
        """Return the value as plain data. With `load_files`, replace each `file://` with its content."""
        if depth > MAX_DEPTH:
            raise self.make_error("a '$ref' or file reference here is circular.")
        node = self.load_file() if load_files else self
        if isinstance(node.value, dict):
            return {
                key: item.resolve_data(load_files=load_files, depth=depth + 1)
                for key, item in node.get_fields().items()
            }
        if isinstance(node.value, list):
            return [item.resolve_data(load_files=load_files, depth=depth + 1) for item in node.list_items()]
        return node.value

    @property
    def is_file_reference(self) -> bool:
        return isinstance(self.value, str) and self.value.startswith(FILE_PREFIX)

    def find_files(self, directory: Path | None = None) -> list[Path]:
        return find_files(self.get_text(), directory or self.context.directory, self.location)

    def read_document(self, path: Path) -> ConfigNode:
        """Return the root node of the YAML or JSON file at `path`, which this node references."""
        value = self.context.read_document(path, self.location)
        return ConfigNode(value, SourceLocation(path), self.context, value)

    def read_file_text(self, path: Path) -> str:
        return self.context.read_text(path, self.location)

    def load_file(self) -> ConfigNode:
        """Return a node with the file's content if this node is a `file://` reference, or else this node."""
        if not self.is_file_reference:
            return self
        path = self.context.directory / self.value.removeprefix(FILE_PREFIX)
        if path.suffix in (".json", ".yaml", ".yml"):
            return self.read_document(path)
        if path.suffix not in (".txt", ".md"):
            raise self.make_error(
                f"only a .json, .yaml, .txt or .md file is supported here, not {path.name}."
            )
        return self.replace_value(self.read_file_text(path))

    def _resolve_reference(self, depth: int = 0) -> ConfigNode:
        reference = self.value.get("$ref") if isinstance(self.value, dict) else None
        if not isinstance(reference, str) or depth > MAX_DEPTH or "://" in reference:
            return self
        file, _, pointer = reference.partition("#")
        assert isinstance(self.location.source, Path)
        root_node = ConfigNode(self.root, SourceLocation(self.location.source), self.context, self.root)
        if file:
            if not (self.location.source.parent / file).is_file():
                return self
            root_node = self.read_document(self.location.source.parent / file)
        value, location = root_node.value, root_node.location
        for segment in pointer.split("/")[1:]:
            name = segment.replace("~1", "/").replace("~0", "~")
            try:
                key = int(name) if isinstance(value, list) else name
                value, location = value[key], location.get_child(key)
            except LookupError, TypeError, ValueError:
                return self
        target = ConfigNode(
            _convert_scalar(value), location, self.context, root_node.root
        )._resolve_reference(depth + 1)
        sibling_fields = {key: item for key, item in self.value.items() if key != "$ref"}
        return (
            target.replace_value(target.value | sibling_fields)
            if sibling_fields and isinstance(target.value, dict)
            else target
        )


def _convert_scalar(value: Any) -> Any:
    # JavaScript has one number type, and formats 2.0 as 2.
    value = value.parsed_value if isinstance(value, RawScalar) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def split_function_reference(reference: str) -> tuple[str, str]:
    """Split `file://bot.py:answer` into the path and the function name, which may be empty."""
    path = reference.removeprefix(FILE_PREFIX)
    file, _, name = path.rpartition(":")
    return (file, name) if file.endswith((".py", *_JAVASCRIPT_SUFFIXES)) else (path, "")


def is_javascript_file(reference: str) -> bool:
    return split_function_reference(reference)[0].endswith(_JAVASCRIPT_SUFFIXES)


def is_python_file(reference: str) -> bool:
    return split_function_reference(reference)[0].endswith(".py")
