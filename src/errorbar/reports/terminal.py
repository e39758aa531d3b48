"""Render a document for a terminal or a log."""

import textwrap
from collections.abc import Iterator, Sequence

import click
from rich.cells import cell_len

from errorbar.escaping import escape_commands, escape_styled
from errorbar.reports.document import LabeledValue, SectionPart, TextDocument, format_single_line

_VERDICT_COLORS = {
    "pass": "green",
    "regression": "red",
    "fail": "red",
    "error": "magenta",
    "inconclusive": "yellow",
}
_LABEL_WIDTH = 11


def render_document(document: TextDocument, width: int | None, details: bool = False) -> str:
    """Render `document` with ANSI color codes, which `click.echo` strips if the output is not a terminal.

    Text is wrapped at `width`. Collapsed sections are included only if `details` is true.
    """
    lines = [
        f"{style_verdict(document.verdict, document.verdict.upper())}  {format_single_line(document.title)}"
    ]
    for sentence in document.summary_lines:
        lines += _wrap_text(sentence, width)
    for section in (section for section in document.sections if details or not section.is_collapsed):
        lines.append("")
        if section.title:
            # Escaped before styling, because the style code hides that the title starts a line.
            lines.append(click.style(escape_commands(format_single_line(section.title)), bold=True))
        for part in section.parts:
            lines += _render_part(part, width)
    footer = [line for note in document.notes for line in _render_part(LabeledValue("Note", note), width)]
    footer += [
        f"  {purpose}: {format_single_line(command)}" for purpose, command in document.commands.items()
    ]
    return escape_styled("\n".join([*lines, *([""] if footer else []), *footer, ""]))


def style_verdict(verdict: str, text: str) -> str:
    return click.style(text, fg=_VERDICT_COLORS.get(verdict), bold=True)


def align_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(cells).rstrip()


def _render_part(part: SectionPart, width: int | None) -> Iterator[str]:
    text_width = width and width - _LABEL_WIDTH - 3
    if isinstance(part, LabeledValue):
        lines = _wrap_text(part.text, text_width)
    else:
        rows = [part.display_columns, *part.display_rows] if part.show_header else part.display_rows
        lines = [*align_columns(rows), *filter(None, [part.overflow_text])]
    for index, line in enumerate(lines):
        yield f"  {part.label if index == 0 else '':<{_LABEL_WIDTH}} {line}"


def _wrap_text(text: str, width: int | None) -> list[str]:
    line = format_single_line(text)
    if width is None:
        return [line]
    return textwrap.wrap(line, max(width, 40), break_on_hyphens=False, break_long_words=False)
