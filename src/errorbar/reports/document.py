"""The elements and number formats of a text document, which the terminal and Markdown each render."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from errorbar.analysis.formatting import format_percent
from errorbar.escaping import escape_controls
from errorbar.records.estimates import Estimate
from errorbar.records.report import PassKEstimate
from errorbar.records.run import ImportMetadata
from errorbar.truncation import truncate_line

MAX_ROWS = 10

PartKind = Literal[
    "rate_change",
    "flips",
    "broken",
    "unconfirmed",
    "failing",
    "unstable",
    "repeats",
    "by_tag",
    "by_check",
    "cost",
]
"""Identifies the parts that the HTML pages position separately or replace with a chart."""


class LabeledValue(Struct, frozen=True):
    """A label and one line of text."""

    label: str
    text: str
    kind: PartKind | None = None
    is_detail: bool = False
    """Whether a comparison report moves it to the collapsed Details section."""


class LabeledTable(Struct, frozen=True):
    """A labeled table that displays at most `max_rows` rows."""

    label: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    max_rows: int = MAX_ROWS
    total_rows: int | None = None
    """The total row count, if `rows` is truncated."""
    show_header: bool = False
    """Whether terminal output includes the column names. Other formats always do."""
    kind: PartKind | None = None
    is_detail: bool = False
    """Whether a comparison report moves it to the collapsed Details section."""
    is_expanded: bool = False
    """Whether its `<details>` element in Markdown is initially open."""

    @property
    def display_columns(self) -> tuple[str, ...]:
        return tuple(format_single_line(name, 40) for name in self.columns)

    @property
    def display_rows(self) -> list[tuple[str, ...]]:
        return [tuple(format_single_line(cell, 140) for cell in row) for row in self.rows[: self.max_rows]]

    @property
    def overflow_text(self) -> str | None:
        hidden_count = (self.total_rows or len(self.rows)) - self.max_rows
        return f"and {hidden_count:,} more" if hidden_count > 0 else None


SectionPart = LabeledValue | LabeledTable


class DocumentSection(Struct, frozen=True):
    """A group of parts with an optional title."""

    title: str | None
    parts: Sequence[SectionPart]
    is_collapsed: bool = False
    """Whether it is collapsed in Markdown, and omitted from terminal output without `--details`."""


class TextDocument(Struct, frozen=True, kw_only=True):
    """A report's text, independent of the output format."""

    verdict: str
    title: str
    summary_lines: Sequence[str]
    sections: Sequence[DocumentSection]
    notes: Sequence[str] = ()
    confirm_command: str | None = None
    show_command: str | None = None
    link: str | None = None

    @property
    def commands(self) -> dict[str, str]:
        """The suggested next command, keyed by its label. `confirm_command` takes precedence."""
        if self.confirm_command:
            return {"Confirm": self.confirm_command}
        return {"Details": self.show_command} if self.show_command else {}


def format_single_line(text: str, max_length: int = 1000) -> str:
    """Collapse `text` to one line of at most `max_length` characters, and escape control characters."""
    return escape_controls(truncate_line(text, max_length))


class ScoreFormatter:
    """Formats a fraction as a percentage, or as a score on the scale of the imported results."""

    def __init__(self, imported: ImportMetadata | None = None) -> None:
        self.scored = bool(imported and imported.scored)
        self.label = "Mean score" if self.scored else "Pass rate"
        self.worst, self.best = imported.scale if imported else (0.0, 1.0)

    def format_value(self, fraction: float | None, suffix: str = "%") -> str:
        if not self.scored or fraction is None:
            return format_percent(fraction, suffix)
        width = abs(self.best - self.worst)
        decimals = 3 if width < 2 else 2 if width < 50 else 1
        return f"{self.worst + (self.best - self.worst) * fraction:.{decimals}f}"

    def format_bounds(self, estimate: Estimate | PassKEstimate) -> str:
        bounds = (estimate.low, estimate.high) if self.worst < self.best else (estimate.high, estimate.low)
        return " to ".join(self.format_value(bound, "") for bound in bounds)


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3g}"
