"""The check that evaluates a template expression, comparing text cells with data by value."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from errorbar.checks.base import PASSED, CheckError, Grade, Rule
from errorbar.checks.return_values import grade_number, serialize_answer
from errorbar.errors import format_suggestion
from errorbar.parsing.quoting import quote_text
from errorbar.parsing.text_values import parse_cell, parse_json
from errorbar.records.exchange import Answer
from errorbar.templates import evaluate_expression, find_expression_variables
from errorbar.truncation import truncate_text

_AVAILABLE_NAMES = {"output", "json", *Answer.__struct_fields__} - {"text", "stop"}
_NON_TEXT_NAMES = _AVAILABLE_NAMES - {"output", "json", "prompt", "messages", "vars"}


class ExpressionCheck(Rule, kw_only=True):
    """Pass if the template expression `value` is true, or is a number that is at least `threshold`."""

    kind = "expression"
    value: str
    threshold: float | None = None

    def setup(self, suite_directory: Path) -> None:
        self._referenced_names = find_expression_variables(self.value)
        if unknown := self._referenced_names - _AVAILABLE_NAMES:
            name = min(unknown)
            suggestion = format_suggestion(name, _AVAILABLE_NAMES)
            raise ValueError(f"unknown name {name!r} (a var is written vars.{name}). {suggestion}")
        if not self._referenced_names & {"output", "json", *_NON_TEXT_NAMES}:
            raise ValueError(
                "`value` references no answer field. Write it without braces, as in 'output | length < 80'."
            )
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise ValueError("`threshold` must be a finite number.")
        self._source = insert_casts(self.value) if "vars" in self._referenced_names else self.value

    def needs_text(self) -> bool:
        return not self._referenced_names & _NON_TEXT_NAMES

    def may_read_any_var(self) -> bool:
        return "vars" in self.value

    def grade(self, answer: Answer) -> Grade:
        data = serialize_answer(answer)
        variables = {name: data[name] for name in self._referenced_names - {"json"}}
        # Templates order `none` below every number, so an unknown cost would be under any limit.
        if unknown := [name for name, value in variables.items() if value is None]:
            raise CheckError(f"`{min(unknown)}` is unknown for this answer")
        if "json" in self._referenced_names:
            try:
                variables["json"] = parse_json(answer.text)
            except ValueError as error:
                return Grade.from_unusable_output(f"expected JSON, found {quote_text(answer.text)}: {error}")
        try:
            return self._grade_result(
                evaluate_expression(self._source, variables | {CAST_FUNCTION: cast_cell})
            )
        except ValueError as error:
            raise CheckError(f"cannot grade with {quote_text(self.value)}: {error}") from None

    def _grade_result(self, result: object) -> Grade:
        if isinstance(result, bool):
            return PASSED if result else Grade.of(False, f"expected {quote_text(self.value)} to be true")
        if not isinstance(result, int | float):
            raise ValueError(f"expected a boolean or a number, found {truncate_text(repr(result), 80)}")
        if self.threshold is None:
            raise ValueError(f"the result is the number {result:g}, but `threshold` is not set")
        return grade_number(result, quote_text(self.value), self.threshold)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected {quote_text(self.value)} not to hold"


CAST_FUNCTION = "_cast_cell"

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[=!<>]=|not\s++in\b|\.?\w++|\S""", re.DOTALL)
_COMPARISON = re.compile(r"[=!]=|[<>]=?|(?:not\s+)?in")
_BARE_VAR = re.compile(r"""vars(?:\.\w+|\[(?:'[^']*'|"[^"]*")\])+""")
_DELIMITERS = frozenset({"and", "or", "not", "if", "else", ",", ":", "="})


def insert_casts(source: str) -> str:
    """Return `source` with each bare `vars.name` operand of a comparison wrapped in `CAST_FUNCTION`."""
    tokens = list(_TOKEN.finditer(source))
    replacements: dict[tuple[int, int], str] = {}
    for index, token in enumerate(tokens):
        if not _COMPARISON.fullmatch(token[0]):
            continue
        left = _take_operand(tokens[:index][::-1], ")]}", "([{")[::-1]
        right = _take_operand(tokens[index + 1 :], "([{", ")]}")
        if not left or not right:
            continue
        spans = [(operand[0].start(), operand[-1].end()) for operand in (left, right)]
        for side, (start, end) in enumerate(spans):
            if _BARE_VAR.fullmatch(source, start, end):
                other_operand = source[slice(*spans[1 - side])]
                operator = token[0] if not token[0].endswith("in") else ("in", "contains")[side]
                replacements[start, end] = (
                    f"{CAST_FUNCTION}({source[start:end]}, {other_operand}, '{operator}')"
                )
    for (start, end), replacement in sorted(replacements.items(), reverse=True):
        source = source[:start] + replacement + source[end:]
    return source


def _take_operand(tokens: Sequence[re.Match[str]], openers: str, closers: str) -> Sequence[re.Match[str]]:
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token[0] in openers) - (token[0] in closers)
        if depth < 0 or (depth == 0 and (token[0] in _DELIMITERS or _COMPARISON.fullmatch(token[0]))):
            return tokens[:index]
    return tokens


def cast_cell(cell: Any, other_operand: Any, operator: str) -> Any:
    """Return the parsed value of `cell` if `other_operand` is not text, or else `cell` unchanged."""
    if not isinstance(cell, str):
        return cell
    parsed = parse_cell(cell)
    if operator == "contains":
        return parsed if isinstance(parsed, list) else cell
    if isinstance(other_operand, str) or (operator == "in" and cell in (other_operand or ())):
        return cell
    if operator[0] in "<>" and isinstance(other_operand, int | float) and type(parsed) not in (int, float):
        raise ValueError(f"the var {quote_text(cell)} is not a number, and is compared with {other_operand}")
    return parsed
