"""Describe a changed setting by an excerpt of each edit."""

import re
from collections.abc import Iterator

lazy from rapidfuzz.distance import Indel

from errorbar.analysis.formatting import format_count
from errorbar.records.comparison import SettingChange
from errorbar.templates import format_as_text
from errorbar.truncation import truncate_text

_MAX_EXCERPT_CHARACTERS = 60
_MAX_EDITS = 5
_CONTEXT_WORDS = 2
# Long tokens are split, so that an edit in compact JSON or in a script without spaces is still located.
_WORD = re.compile(r"\s*(?:\w{1,20}[^\w\s]?|[^\w\s]{1,20})|\s+")

type _Edit = tuple[int, int, int, int]
"""The start and stop index of the edited words in the base, and then in the head."""


def generate_setting_rows(setting: SettingChange) -> Iterator[tuple[str, str]]:
    """Yield the setting's name and both values. Long values give a row for each edit."""
    base, head = (
        "unset" if value is None else format_as_text(value) for value in (setting.base, setting.head)
    )
    if max(len(base), len(head)) <= _MAX_EXCERPT_CHARACTERS or base == head:
        yield (
            setting.name,
            " → ".join(truncate_text(text, _MAX_EXCERPT_CHARACTERS, "…") for text in (base, head)),
        )
        return
    base_words, head_words = _WORD.findall(base), _WORD.findall(head)
    edits = _find_edits(base_words, head_words)
    for base_start, base_stop, head_start, head_stop in edits[:_MAX_EDITS]:
        before = _format_excerpt(base_words, base_start, base_stop)
        yield setting.name, f"{before} → {_format_excerpt(head_words, head_start, head_stop)}"
    if len(edits) > _MAX_EDITS:
        yield setting.name, f"and {format_count(len(edits) - _MAX_EDITS, 'more edit')}"


def _find_edits(base_words: list[str], head_words: list[str]) -> list[_Edit]:
    """Return the edits in order, joining those whose excerpts would overlap."""
    edits: list[_Edit] = []
    for tag, base_start, base_stop, head_start, head_stop in Indel.opcodes(base_words, head_words).as_list():
        if tag == "equal":
            continue
        if edits and base_start - edits[-1][1] <= _CONTEXT_WORDS:
            base_start, _, head_start, _ = edits.pop()
        edits.append((base_start, base_stop, head_start, head_stop))
    return edits


def _format_excerpt(words: list[str], start: int, stop: int) -> str:
    """Return `words[start:stop]` with its context, and an ellipsis at each end that was cut."""
    context = "".join(words[max(0, start - _CONTEXT_WORDS) : start])[-_MAX_EXCERPT_CHARACTERS // 2 :]
    is_cut = len(context) < sum(map(len, words[:start]))
    text = (context + "".join(words[start : stop + _CONTEXT_WORDS])).strip(" ")
    has_rest = stop + _CONTEXT_WORDS < len(words)
    if len(text) > _MAX_EXCERPT_CHARACTERS or has_rest:
        text = text[:_MAX_EXCERPT_CHARACTERS] + "…"
    return f"…{text}" if is_cut else text
