"""Render a document as Markdown for a pull request comment, escaping user-supplied text."""

import html
import re
from collections.abc import Iterator, Sequence

from errorbar.escaping import escape_commands
from errorbar.reports.document import (
    DocumentSection,
    LabeledTable,
    LabeledValue,
    TextDocument,
    format_single_line,
)

MAX_CHARACTERS = 60_000
"""GitHub rejects a comment of more than 65,536 characters."""

_VERDICT_EMOJI = {"pass": "✅", "regression": "❌", "fail": "❌", "error": "💥", "inconclusive": "⚠️"}
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=](?!\d)")
_AUTOLINK_TRIGGERS = re.compile(r"(?<!pass)@(?=\w)|#(?=\d)|:(?=//)|(?<=www)\.", re.IGNORECASE)


def render_document(document: TextDocument) -> str:
    blocks = [
        f"## {_VERDICT_EMOJI.get(document.verdict, '📊')} {document.verdict.upper()}: "
        f"{escape_markdown(document.title)}",
        *map(escape_markdown, document.summary_lines[:20]),
    ]
    if document.link:
        blocks.append(f"[Open it on the team server](<{document.link}>)")
    footer = [f"> {escape_markdown(note)}" for note in document.notes[:10]]
    footer += [
        f"{purpose}:\n\n    {format_single_line(command)}" for purpose, command in document.commands.items()
    ]
    remaining_size = MAX_CHARACTERS - sum(map(len, blocks + footer))
    for index, section in enumerate(document.sections):
        text = "\n\n".join(_render_section(section))
        if (remaining_size := remaining_size - len(text)) < 0:
            blocks.append(f"{len(document.sections) - index} more sections are in the JSON report.")
            break
        blocks.append(text)
    return escape_commands("\n\n".join(blocks + footer)) + "\n"


def escape_markdown(text: str) -> str:
    line = format_single_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A zero-width space prevents GitHub from creating a mention, a reference or a link.
    return _AUTOLINK_TRIGGERS.sub("\\g<0>\u200b", _MARKUP.sub(r"\\\g<0>", line))


def _escape_html(text: str) -> str:
    """Escape `text` for an HTML element, whose content GitHub does not parse as Markdown."""
    return _AUTOLINK_TRIGGERS.sub("\\g<0>\u200b", html.escape(format_single_line(text), quote=False))


def _render_section(section: DocumentSection) -> Iterator[str]:
    if section.title:
        yield (
            f"<details><summary>{_escape_html(section.title)}</summary>"
            if section.is_collapsed
            else f"### {escape_markdown(section.title)}"
        )
    labeled_values = [part for part in section.parts if isinstance(part, LabeledValue)]
    yield "\n".join(f"- **{value.label}:** {escape_markdown(value.text)}" for value in labeled_values)
    for part in section.parts:
        if isinstance(part, LabeledTable):
            rows = [
                [*map(escape_markdown, part.display_columns)],
                ("---",) * len(part.columns),
                *([*map(escape_markdown, row)] for row in part.display_rows),
            ]
            table = "\n".join(map(_render_table_row, rows)) + (
                f"\n\n{part.overflow_text}" if part.overflow_text else ""
            )
            state = " open" if part.is_expanded else ""
            yield f"<details{state}><summary>{part.label}</summary>\n\n{table}\n\n</details>"
    if section.is_collapsed:
        yield "</details>"


def _render_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
