"""A table, independent of its file format, and parsing of its cells."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from errorbar.parsing.location import SourceLocation
from errorbar.parsing.text_values import parse_embedded_json

CellValue = str | int | float | bool | None
NumberedRow = tuple[int, Sequence[CellValue]]

SAMPLE_ROWS = 1000


class ResultTable:
    """Column names and a single-pass row iterator, with the first rows buffered as a sample."""

    def __init__(
        self,
        path: Path | None,
        names: list[str],
        rows: Iterator[NumberedRow],
        locate_row: Callable[[int], SourceLocation],
        non_data_rows: list[int] | None = None,
    ) -> None:
        self.path = path
        self.names = names
        self.locate_row = locate_row
        """Returns the source location of a row number."""
        self.non_data_rows = [] if non_data_rows is None else non_data_rows
        """The numbers of the rows skipped so far as totals or footnotes."""
        self._sample = list(itertools.islice(rows, SAMPLE_ROWS))
        self.rows = itertools.chain(self._sample, rows)

    def sample_column(self, column: int) -> list[CellValue]:
        """Return the cells of `column` in the first `SAMPLE_ROWS` rows."""
        return [cells[column] for _, cells in self._sample]

    @property
    def is_empty(self) -> bool:
        return not self._sample


CellOutcome = Literal["pass", "fail", "error", "missing", "skipped"]

_OUTCOME_KEYWORDS: dict[CellOutcome, str] = {
    "pass": "true t yes y pass passed passing ok success successful succeeded correct c right resolved "
    "solved ✓ ✔ ✅ ☑ wahr vrai verdadero",
    "fail": "false f no n fail failed failing failure incorrect i wrong unresolved unsolved "
    "✗ ✘ ❌ ✕ ✖ × falsch faux falso",
    "error": "error errored err exception crash crashed timeout timed_out",
    "missing": "na n/a nan null none <na> - – — ? #n/a #div/0! #value! #ref! #num! #name? #null!",
    "skipped": "skip skipped",
}
OUTCOMES_BY_KEYWORD: dict[str, CellOutcome] = {
    keyword: outcome for outcome, keywords in _OUTCOME_KEYWORDS.items() for keyword in keywords.split()
}
OUTCOMES_BY_KEYWORD[""] = "missing"

INTEGER_PATTERN = re.compile(r"-?\d{1,18}(\.0+)?")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d++\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<by>[,. '])\d{3}((?P=by)\d{3})*(?P<rest>(?!(?P=by))[.,]\d+)?"
)
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|all|count|std|accuracy|pass rate):?", re.IGNORECASE)


def format_cell(cell: CellValue) -> str:
    """Return `cell` as stripped text. An integral float is formatted as an integer, so that ids match."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def normalize_keyword(cell: CellValue) -> str:
    return format_cell(cell).casefold().replace("\ufe0f", "").replace(" ", "_")


def parse_outcome(cell: CellValue) -> CellOutcome | None:
    if isinstance(cell, float) or (isinstance(cell, str) and cell[-1:].isdigit()):
        return None
    return OUTCOMES_BY_KEYWORD.get(normalize_keyword(cell))


def parse_number(cell: CellValue, max_value: float = float("inf")) -> float:
    """Parse `cell` as a number, or raise `ValueError` with the reason.

    The ambiguous `1,250` is parsed as 1.25 if 1250 exceeds `max_value`, and is otherwise rejected.
    """
    if isinstance(cell, int | float):
        return float(cell)
    text = format_cell(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        ungrouped = float(text.replace(grouped["by"], "").replace(",", "."))
        if grouped["rest"] or grouped["by"] != "," or text.count(",") > 1:
            return ungrouped
        if abs(ungrouped) <= max_value:
            raise ValueError("whose comma may mark decimals or thousands. Write it without the comma")
    if _PLAIN_NUMBER.fullmatch(text := text.replace(",", ".")):
        return float(text)
    raise ValueError("which is not a number")


def is_number(cell: CellValue) -> bool:
    with contextlib.suppress(ValueError):
        return parse_number(format_cell(cell).removesuffix("%"), 0) is not None
    return False


def parse_count(cell: CellValue) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", format_cell(cell)):
        raise ValueError("whose point may mark decimals or thousands. Write it without the point")
    number = parse_number(cell)
    if number < 0 or not number.is_integer():
        raise ValueError("which is not a count")
    return int(number)


def parse_trial_label(trial: str) -> int | str:
    return int(trial.partition(".")[0]) if INTEGER_PATTERN.fullmatch(trial) else trial


def parse_tags(cell: CellValue) -> tuple[str, ...]:
    text = format_cell(cell)
    if isinstance(listed := parse_embedded_json(text), list):
        return tuple(map(str, listed))
    return tuple(filter(None, (tag.strip(" '\"") for tag in re.split(r"[,;|]", text.strip("[]")))))


def is_statistic(text: str) -> bool:
    """Return whether `text` names a statistic, which may label a summary row or be a case id."""
    return bool(_STATISTIC.fullmatch(text))
