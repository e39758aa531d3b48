"""Read and write the JSON files that users commit: versioned, with one entry per line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from errorbar.parsing.data_files import read_document
from errorbar.parsing.location import SourceLocation
from errorbar.store.atomic_write import write_atomically


def read_versioned_document(path: Path, formats: Sequence[str], description: str) -> Any:
    """Return the parsed document if its `format` is one of `formats`."""
    document = read_document(path)
    file_format = document.get("format") if isinstance(document, dict) else None
    if file_format in formats:
        return document
    newer = str(file_format).startswith(formats[0].rpartition("v")[0])
    cause = (
        f"the format {file_format} is newer than this errorbar. Upgrade it."
        if newer
        else f"this is not {description}."
    )
    raise SourceLocation(path).get_child("format").make_error(cause)


def write_document(document: dict[str, Any], path: Path) -> None:
    write_atomically(path, (_format_json(document, "") + "\n").encode())


def encode_single_line(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.format(msgspec.json.encode(value), indent=0))


def _format_json(value: Any, indent: str) -> str:
    """Format `value` as indented JSON, with each `Raw` value on a single line."""
    if not value or not isinstance(value, dict | list):
        return msgspec.json.encode(value).decode()
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _format_json(item, inner) for item in value) + f"\n{indent}]"
    entries = (f"{inner}{_format_json(key, '')}: {_format_json(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
