"""Infer the label scale of a `LabelTable`, and convert its rows to a `LabelSet`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from math import isfinite
from statistics import fmean

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.errors import InputError
from errorbar.importers.label_table import LabelRow, LabelTable
from errorbar.importers.table.cells import normalize_keyword, parse_number, parse_outcome
from errorbar.parsing.location import format_path
from errorbar.parsing.tables import is_total_label
from errorbar.records.calibration import (
    FAIL,
    FIRST,
    PASS,
    SECOND,
    TIE,
    Label,
    LabeledAnswer,
    LabelOptions,
    LabelScale,
    LabelSet,
)

_VERDICTS: dict[Label, str] = {1.0: PASS, 0.0: FAIL, "good": PASS, "bad": FAIL, "👍": PASS, "👎": FAIL}
_CHOICES: dict[Label, str] = {1.0: FIRST, 2.0: SECOND, 0.0: TIE} | {
    word: choice
    for choice, words in {
        FIRST: "a first left output_a response_a answer_a model_a",
        SECOND: "b second right output_b response_b answer_b model_b",
        TIE: "tie draw equal same both neither",
    }.items()
    for word in words.split()
}
_THOUSANDS_GROUPING = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_EXPECTED_LABELS = {
    "pass-fail": "pass or fail",
    "pairs": "a, b or tie",
    "graded": "a number",
    "classes": "a class",
}


def build_label_set(
    table: LabelTable, options: LabelOptions, judge_scale: LabelScale | None = None
) -> tuple[LabelSet, list[LabelRow]]:
    """Return the parsed labels and the source rows, for the rows that have a human label.

    If `judge_scale` is set, a judge will grade the rows on that scale, so the table's judge labels are
    ignored.
    """
    humans = ["human_label", *table.raters] if table.has_column("human_label") else table.raters
    judges = (
        []
        if judge_scale
        else [name for name in ("judge_label", "judge_label_swapped") if table.has_column(name)]
    )
    human = _LabelColumns(table, humans, options.pass_at)
    judge = _LabelColumns(table, judges, options.pass_at)
    if not human.token_counts:
        raise InputError(
            f"{format_path(table.path)}: no row has a label yet. Fill in the column 'human_label'."
        )
    scale = judge_scale or options.scale or _infer_scale(table, human, judge)
    _reject_ambiguous_labels(table, scale, human, judge)
    case_column, lengths = table.case_column, _parse_lengths(table)
    rows, kept, ratings, no_consensus_count = [], [], [], 0
    for number, row in enumerate(table.rows, start=1):
        human_labels = {
            name: label
            for name in humans
            if (label := _parse_human_label(row, name, human, scale)) is not None
        }
        label = (
            human_labels.pop("human_label", None)
            if table.has_column("human_label")
            else _compute_consensus(human_labels, scale)
        )
        case_key = (
            f"={row.get_text(case_column)}" if case_column and row.get_text(case_column) else str(number)
        )
        ratings.append((case_key, human_labels))
        if label is None:
            no_consensus_count += bool(human_labels)
            continue
        verdicts = [_parse_judge_label(row.get_text(name), judge, human, scale) for name in judges] + [
            None,
            None,
        ]
        kept.append(row)
        rows.append(
            LabeledAnswer(
                id=row.get_text("id") or str(row.location if row.location.line else f"row {number}"),
                case=case_key,
                human=label,
                judge=verdicts[0],
                swapped=verdicts[1],
                length=_compute_length(row, table, scale, lengths),
                reason=row.get_text("reason") or (row.get_text("judge_label") if verdicts[0] is None else ""),
            )
        )
    if not rows:
        raise InputError(f"{format_path(table.path)}: no row has a human label that its raters agree on.")
    labels = LabelSet(
        source=format_path(table.path),
        judge=table.judge,
        scale=scale,
        rows=rows,
        ratings=ratings,
        unlabelled=len(table.rows) - len(rows),
        both_orders=scale == "pairs" and (len(judges) == 2 or judge_scale is not None),
        answered_by=tuple({row.get_text("model") for row in kept} - {""}),
        notes=tuple(_build_notes(table, scale, rows, case_column, no_consensus_count)),
    )
    return labels, kept


class _LabelColumns:
    """The parsed cells of either the human label columns or the judge label columns."""

    def __init__(self, table: LabelTable, columns: Sequence[str], pass_at: float | None) -> None:
        texts = Counter(row.get_text(name) for row in table.rows for name in columns)
        self.tokens = {text: _parse_token(text) for text in texts}
        # A column of only 0 and 1 is already binary, so a `pass_at` outside (0, 1] does not apply to it.
        numbers = {token for token in self.tokens.values() if isinstance(token, float)}
        if pass_at is not None and not (numbers <= {0, 1} and not 0 < pass_at <= 1):
            for text, token in self.tokens.items():
                if isinstance(token, float):
                    self.tokens[text] = PASS if token >= pass_at else FAIL
        self.token_counts = Counter[Label]()
        for text, token in self.tokens.items():
            if token is not None:
                self.token_counts[token] += texts[text]
        self.numbers = {token for token in self.token_counts if isinstance(token, float)}

    def has_majority_in(self, tokens: set[Label] | set[float]) -> bool:
        """Return whether most cells are in `tokens`, ignoring missing, skipped and error cells."""
        cells = {token: n for token, n in self.token_counts.items() if not _is_missing_or_error(token)}
        return 2 * sum(n for token, n in cells.items() if token in tokens) > sum(cells.values()) or not cells


def _parse_token(text: str) -> Label | None:
    text = unicodedata.normalize("NFKC", text).strip("*").removesuffix(".")
    if parse_outcome(text) == "missing" and normalize_keyword(text) != "none":
        return None
    try:
        number = parse_number(text, 0)
    except ValueError:
        return normalize_keyword(text)
    return number if isfinite(number) else normalize_keyword(text)


def _is_missing_or_error(token: Label) -> bool:
    return parse_outcome(token) in ("missing", "skipped", "error")


def _parse_verdict(token: Label) -> str | None:
    outcome = parse_outcome(token)
    return outcome if outcome in (PASS, FAIL) else _VERDICTS.get(token)


def _infer_scale(table: LabelTable, human: _LabelColumns, judge: _LabelColumns) -> LabelScale:
    if table.has_column("judge_label_swapped") or table.has_column("output_a"):
        return "pairs"
    numbers, sides = human.numbers | judge.numbers, (human, judge)
    verdicts = {token for side in sides for token in side.token_counts if _parse_verdict(token)}
    # A label that both humans and the judge use, such as "partial", is a class and not a typo.
    shared = {
        token
        for token in human.token_counts.keys() & judge.token_counts.keys()
        if not _is_missing_or_error(token)
    }
    if numbers <= {0, 1} and shared <= verdicts and all(side.has_majority_in(verdicts) for side in sides):
        return "pass-fail"
    if not numbers <= {0, 1, 2} and all(side.has_majority_in(verdicts | numbers) for side in sides):
        return "graded"
    return "classes"


def _reject_ambiguous_labels(
    table: LabelTable, scale: LabelScale, human: _LabelColumns, judge: _LabelColumns
) -> None:
    display_path = format_path(table.path)
    if scale == "pairs" and 0 in (numbers := human.numbers | judge.numbers) and 2 not in numbers:
        raise InputError(
            f"{display_path}: among 0 and 1, 0 may be the first answer or a tie. Write a, b or tie."
        )
    judge_tokens = [token for token in judge.token_counts if not _is_missing_or_error(token)]
    if scale == "classes" and judge_tokens and not human.token_counts.keys() & judge_tokens:
        human_text, judge_text = (
            format_name_list(sorted(map(_format_token, side)), 5)
            for side in (human.token_counts, judge_tokens)
        )
        raise InputError(
            f"{display_path}: the human labels ({human_text}) and the judge's ({judge_text}) "
            "have none in common. "
            "Use the same spelling, or set the label type with --labels."
        )


def _convert_token(token: Label, scale: LabelScale) -> Label | None:
    match scale:
        case "pass-fail":
            return _parse_verdict(token)
        case "pairs":
            return _CHOICES.get(token)
        case "graded":
            return (
                token if isinstance(token, float) else {PASS: 1.0, FAIL: 0.0}.get(_parse_verdict(token) or "")
            )
        case "classes":
            return _format_token(token)


def _format_token(token: Label) -> str:
    return f"{token:.15g}" if isinstance(token, float) else token


def _parse_human_label(row: LabelRow, name: str, human: _LabelColumns, scale: LabelScale) -> Label | None:
    token = human.tokens[row.get_text(name)]
    if token is None or (scale != "classes" and parse_outcome(token) in ("missing", "skipped")):
        return None
    if (label := _convert_token(token, scale)) is None:
        is_score = scale == "pass-fail" and isinstance(token, float)
        advice = "For scores, add --pass-at X." if is_score else "Correct it, or leave it empty."
        raise row.location.make_error(
            f"the {name} {row.get_text(name)!r:.60} is not {_EXPECTED_LABELS[scale]}. {advice}"
        )
    return label


def _parse_judge_label(
    text: str, judge: _LabelColumns, human: _LabelColumns, scale: LabelScale
) -> Label | None:
    token = judge.tokens[text]
    if token is None or (_is_missing_or_error(token) and token not in human.token_counts):
        return None
    return _convert_token(token, scale)


def _compute_consensus(raters: dict[str, Label], scale: LabelScale) -> Label | None:
    if not raters:
        return None
    if scale == "graded":
        return fmean(map(float, raters.values()))
    ((label, votes),) = Counter(raters.values()).most_common(1)
    return label if 2 * votes > len(raters) else None


def _parse_lengths(table: LabelTable) -> dict[str, float]:
    """Parse the `length` column. If the other values are integers, `1,200` and `1.200` mean 1200."""
    texts = {row.get_text("length") for row in table.rows}
    numbers = {text: number for text in texts if isinstance(number := _parse_token(text), float)}
    grouped = set(filter(_THOUSANDS_GROUPING.fullmatch, numbers))
    if all(number.is_integer() for text, number in numbers.items() if text not in grouped):
        numbers |= {text: float(round(1000 * numbers[text])) for text in grouped}
    return numbers


def _compute_length(
    row: LabelRow, table: LabelTable, scale: LabelScale, lengths: dict[str, float]
) -> float | None:
    if scale == "pairs":
        first, second = len(row.get_text("output_a")), len(row.get_text("output_b"))
        return (second - first) / (first + second) if first + second else None
    if table.has_column("length"):
        return lengths.get(row.get_text("length"))
    return len(row.get_text("output")) if table.has_column("output") else None


def _build_notes(
    table: LabelTable,
    scale: LabelScale,
    rows: Sequence[LabeledAnswer],
    case_column: str | None,
    no_consensus_count: int,
) -> Iterator[str]:
    if not table.has_column("human_label"):
        yield (
            f"The human label is the {'mean' if scale == 'graded' else 'majority'} "
            f"of {format_name_list(table.raters)}."
        )
    if table.summary_row_location:
        yield f"The last row ({table.summary_row_location}) was left out as a row of totals."
    elif is_total_label(table.rows[-1].get_text("id")):
        yield (
            f"The last row ({table.rows[-1].location}) is read as labels, "
            "since it does not sum up the others."
        )
    if no_consensus_count:
        yield (
            f"The raters settled on no label in {format_count(no_consensus_count, 'row')}, "
            "so the hardest may be left out."
        )
    if case_column and len({row.case for row in rows}) < len(rows):
        yield (
            f"Rows that share their {table.get_column_name(case_column)} count as one case in the intervals."
        )
    if scale == "classes":
        if judge_only_labels := {str(row.judge) for row in rows if row.judge is not None} - {
            row.human for row in rows
        }:
            yield f"Only the judge uses the labels {format_name_list(sorted(judge_only_labels), 5)}."
        yield "The labels are read as classes with no order. --labels changes that."
