"""Read one trial's texts from a run file without loading the other trials."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from errorbar.errors import InputError
from errorbar.parsing.location import format_path
from errorbar.records.run import CaseDetail, TrialDetail
from errorbar.store.index import ChunkedList, RunIndex, get_file_signature, get_index_path, split_into_chunks
from errorbar.templates import format_as_text

_PREVIEW_LENGTH = 500
_MAX_SEARCH_BYTES = 24_000_000
"""The total bytes of output to index for search, limited so that a search fits in a page's response time."""


class _ScannedLine(msgspec.Struct, gc=False):
    kind: str
    id: str = ""
    vars: dict[str, Any] | None = None
    variant: str = ""
    case: str = ""
    index: int = 0
    outcome: str = ""
    output: str | None = None


class _CaseOffsets(msgspec.Struct, array_like=True, gc=False):
    """The file offsets of a case's lines."""

    offset: int
    preview: str
    trials: list[tuple[str, int, int, str]]
    """The variant, trial index, offset and outcome of each trial line. Later lines supersede earlier ones."""


class TrialTextIndex:
    """Reads text fields by file offset. A run file is append-only, so offsets remain valid.

    With `persist`, the offsets are stored in an index file.
    """

    def __init__(self, path: Path, *, persist: bool = False) -> None:
        # A symlink uses its target's index, which is deleted with the target.
        self._path, self._persist = path.resolve() if path.is_symlink() else path.absolute(), persist
        self._last_lookup: tuple[tuple[str, str] | None, dict[int, tuple[int, str]]] = None, {}

    def preload(self) -> None:
        _ = self._index

    def get_preview(self, case: str) -> str:
        offsets = self._case_offsets.find(case)
        return offsets.preview if offsets else ""

    def read_vars(self, case: str) -> dict[str, Any]:
        offsets = self._case_offsets.find(case)
        return self._read_line(offsets.offset, CaseDetail).vars if offsets else {}

    def read_trial(self, variant: str, case: str, index: int) -> TrialDetail | None:
        entry = self._get_trial_offsets(variant, case).get(index)
        return None if entry is None else self._read_line(entry[0], TrialDetail)

    def get_trial_outcomes(self, variant: str, case: str) -> dict[int, str]:
        return {
            index: outcome for index, (_, outcome) in sorted(self._get_trial_offsets(variant, case).items())
        }

    def search_cases(self, query: str, variants: list[str]) -> set[str]:
        stored_variants = self._index.get("variants", list[str])
        names = [
            "inputs",
            *(f"outputs/{index}" for index, name in enumerate(stored_variants) if name in variants),
        ]
        return {
            case
            for name in names
            for case, text in zip(self._case_offsets.ids, self._index.get(name, list[str]), strict=True)
            if query in text
        }

    @property
    def search_limit(self) -> int | None:
        return self._index.get("searched", int) or None

    @cached_property
    def _index(self) -> RunIndex:
        path = get_index_path(self._path, "texts") if self._persist else None
        return RunIndex(path, get_file_signature(self._path), self._scan_file)

    @cached_property
    def _case_offsets(self) -> ChunkedList[_CaseOffsets]:
        return ChunkedList(self._index, "places", list[_CaseOffsets])

    def _get_trial_offsets(self, variant: str, case: str) -> dict[int, tuple[int, str]]:
        # Cache the last lookup, because a page reads a case's trials consecutively.
        cached_key, trial_offsets = self._last_lookup
        if cached_key != (variant, case):
            lines = offsets.trials if (offsets := self._case_offsets.find(case)) else []
            trial_offsets = {
                index: (offset, outcome) for name, index, offset, outcome in lines if name == variant
            }
            self._last_lookup = (variant, case), trial_offsets
        return trial_offsets

    def _scan_file(self) -> dict[str, Any]:
        offsets_by_case: dict[str, _CaseOffsets] = {}
        outputs = _OutputSearchBuffer()
        offset, decoder = 0, msgspec.json.Decoder(_ScannedLine)
        with self._path.open("rb") as file:
            for text in file:
                if text.endswith(b"\n") and not text.isspace():
                    line = self._decode_line(text, decoder)
                    if line.kind == "trial" and (offsets := offsets_by_case.get(line.case)):
                        offsets.trials.append((line.variant, line.index, offset, line.outcome))
                        outputs.add_output(line)
                    elif line.kind == "case":
                        values = [
                            format_as_text(value)[:_PREVIEW_LENGTH] for value in (line.vars or {}).values()
                        ]
                        offsets_by_case[line.id] = _CaseOffsets(
                            offset, " · ".join(values)[:_PREVIEW_LENGTH], []
                        )
                offset += len(text)
        ids = list(offsets_by_case)
        return {
            **dict(split_into_chunks("places", ids, list(offsets_by_case.values()))),
            "inputs": [offsets.preview.lower() for offsets in offsets_by_case.values()],
            **outputs.build_entries(ids),
        }

    def _read_line[T](self, offset: int, line_type: type[T]) -> T:
        with self._path.open("rb") as file:
            file.seek(offset)
            return self._decode_line(file.readline(), msgspec.json.Decoder(line_type))

    def _decode_line[T](self, line: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{format_path(self._path)}: the run file is corrupt: {error}.") from None


class _OutputSearchBuffer:
    """Collects outputs for search. Above `_MAX_SEARCH_BYTES`, all are truncated to the same length."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, str, int], str] = {}
        self._size, self._max_length = 0, 0

    def add_output(self, line: _ScannedLine) -> None:
        text = (line.output or "")[: self._max_length or None].lower()
        self._texts[line.variant, line.case, line.index] = text
        self._size += len(text.encode())
        while self._size > _MAX_SEARCH_BYTES:
            self._max_length = max(1, max(map(len, self._texts.values())) * 3 // 4)
            self._texts = {trial: output[: self._max_length] for trial, output in self._texts.items()}
            self._size = (
                sum(len(output.encode()) for output in self._texts.values()) if self._max_length > 1 else 0
            )

    def build_entries(self, cases: list[str]) -> dict[str, Any]:
        by_variant: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for (variant, case, _), text in self._texts.items():
            by_variant[variant][case].append(text)
        joined = {
            f"outputs/{index}": ["\0".join(by_case.get(case, ())) for case in cases]
            for index, by_case in enumerate(by_variant.values())
        }
        return {"variants": list(by_variant), "searched": self._max_length, **joined}
