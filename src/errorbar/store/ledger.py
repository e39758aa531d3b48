"""Holdout ledger files: sorted ids, splits and digests, one entry per line, with no case text."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.parsing.conversion import RawValue, convert_value
from errorbar.parsing.location import SourceLocation, read_text
from errorbar.records.ledger import HoldoutFirstRun, HoldoutLedger, InputUsage, SplitAssignment
from errorbar.store.versioned_json import encode_single_line, read_versioned_document, write_document

LEDGER_FORMAT = "errorbar.ledger.v1"
LEDGER_SUFFIX = ".ledger.json"


class _LedgerDocument(Struct, forbid_unknown_fields=True):
    format: str
    systems: dict[str, RawValue]
    var_names: list[tuple[str, ...]]
    cases: dict[str, RawValue]
    seen: dict[str, RawValue]


def get_ledger_path(suite: Path) -> Path:
    return suite.with_name(suite.stem + LEDGER_SUFFIX)


def read_ledger(path: Path) -> HoldoutLedger | None:
    if not path.exists():
        return None
    text, location = read_text(path), SourceLocation(path)
    if marker := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
        raise SourceLocation(path, text.count("\n", 0, marker.start()) + 1).make_error(
            "the ledger has a merge conflict. Keep the entries of both sides, and merge the lists of any "
            "entry that is on both, so that no recorded use is lost."
        )
    file = convert_value(
        read_versioned_document(path, [LEDGER_FORMAT], "a ledger"), _LedgerDocument, location
    )
    ledger = HoldoutLedger(
        cases=_convert_entries(file.cases, SplitAssignment, location.get_child("cases")),
        seen=_convert_entries(file.seen, InputUsage, location.get_child("seen")),
        systems=_convert_entries(file.systems, HoldoutFirstRun, location.get_child("systems")),
        var_names=frozenset(file.var_names),
    )
    for inputs, seen in ledger.seen.items():
        for key in (*seen.incumbents, *seen.candidates):
            if key not in ledger.systems:
                raise location.get_child("seen", inputs).make_error(
                    f"{key} is not under 'systems'. Restore it from git."
                )
    return ledger


def _convert_entries[T](
    entries: dict[str, Any], entry_type: type[T], location: SourceLocation
) -> dict[str, T]:
    return {key: convert_value(entry, entry_type, location.get_child(key)) for key, entry in entries.items()}


def write_ledger(ledger: HoldoutLedger, path: Path) -> None:
    def encode_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: encode_single_line(entries[key]) for key in sorted(entries)}

    document = {
        "format": LEDGER_FORMAT,
        "systems": encode_entries(ledger.systems),
        "var_names": [encode_single_line(names) for names in sorted(ledger.var_names)],
        "cases": encode_entries(ledger.cases),
        "seen": encode_entries(ledger.seen),
    }
    write_document(document, path)


@contextlib.contextmanager
def lock_parent_directory(path: Path) -> Iterator[None]:
    """Acquire an exclusive lock on the directory of `path`, blocking until it is available.

    The file itself cannot be locked, because each write replaces it.
    """
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
