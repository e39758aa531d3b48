"""Checks on the output's literal text: containment, equality and length."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from errorbar.checks.base import PASSED, Grade, Rule
from errorbar.checks.json_difference import find_json_difference
from errorbar.checks.metric_limits import InclusiveRange
from errorbar.checks.normalization import Normalizer, TextRule, count_words, fold_typography, normalize_text
from errorbar.parsing.quoting import format_json_excerpt, format_quoted_list, quote_text
from errorbar.parsing.text_values import convert_expected_value, parse_container, parse_json
from errorbar.records.exchange import Answer

_WORD_SEPARATOR = re.compile(r"(?<=\S) (?=\S)")


class _SearchPhrase:
    """A normalized search string. If typography is folded, a space between words matches any whitespace."""

    def __init__(self, value: str, normalize: Normalizer, ignore_case: bool) -> None:
        self.value = value
        self.normalize = normalize
        self.text = normalize(value, ignore_case)
        self._words = _WORD_SEPARATOR.split(self.text) if normalize is fold_typography else [self.text]

    def occurs_in(self, output: str) -> bool:
        return self.text in output or (self._may_match(output) and bool(self._pattern.search(output)))

    def is_prefix_of(self, output: str) -> bool:
        return output.startswith(self.text) or (self._may_match(output) and bool(self._pattern.match(output)))

    def _may_match(self, output: str) -> bool:
        # Most failures end here, without compiling a pattern for each case.
        return len(self._words) > 1 and all(word in output for word in self._words)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(r"\s++".join(map(re.escape, self._words)))


class _SubstringCheck(TextRule, kw_only=True):
    ignores_case: ClassVar[bool] = False
    needs_all: ClassVar[bool] = True

    def _get_values(self) -> list[str]:
        raise NotImplementedError

    def setup(self, suite_directory: Path) -> None:
        values = self._get_values()
        if not values:
            raise ValueError("`value` is an empty list. List at least one substring.")
        if not all(values):
            raise ValueError("`value` has an empty text, which every answer contains.")
        self._phrases = [
            _SearchPhrase(value, self.select_normalizer(value), self.ignores_case) for value in values
        ]
        self._normalizers = {phrase.normalize for phrase in self._phrases}

    def _find_missing_values(self, answer: Answer) -> list[str]:
        texts = {normalize: normalize(answer.text, self.ignores_case) for normalize in self._normalizers}
        return [phrase.value for phrase in self._phrases if not phrase.occurs_in(texts[phrase.normalize])]

    def grade(self, answer: Answer) -> Grade:
        missing = self._find_missing_values(answer)
        if not missing or (not self.needs_all and len(missing) < len(self._phrases)):
            return PASSED
        quantifier = "" if self.needs_all else "one of "
        return Grade.of(False, f"expected to find {quantifier}{format_quoted_list(missing)}")

    def explain_negated_failure(self, answer: Answer) -> str:
        missing = self._find_missing_values(answer)
        matched_values = [value for value in self._get_values() if value not in missing]
        quantifier = "all of " if self.needs_all and len(matched_values) > 1 else ""
        return f"expected not to find {quantifier}{format_quoted_list(matched_values)}"


class ContainsCheck(_SubstringCheck, kw_only=True):
    """Pass if the output contains `value`."""

    kind = "contains"
    value: str

    def _get_values(self) -> list[str]:
        return [self.value]


class IContainsCheck(ContainsCheck, kw_only=True):
    """Pass if the output contains `value`, ignoring case."""

    kind = "icontains"
    ignores_case = True


class ContainsAllCheck(_SubstringCheck, kw_only=True):
    """Pass if the output contains every string in `value`."""

    kind = "contains-all"
    value: list[str]

    def _get_values(self) -> list[str]:
        return self.value


class IContainsAllCheck(ContainsAllCheck, kw_only=True):
    """Pass if the output contains every string in `value`, ignoring case."""

    kind = "icontains-all"
    ignores_case = True


class ContainsAnyCheck(ContainsAllCheck, kw_only=True):
    """Pass if the output contains at least one string in `value`."""

    kind = "contains-any"
    needs_all = False


class IContainsAnyCheck(ContainsAnyCheck, kw_only=True):
    """Pass if the output contains at least one string in `value`, ignoring case."""

    kind = "icontains-any"
    ignores_case = True


class StartsWithCheck(TextRule, kw_only=True):
    """Pass if the output starts with `value`, ignoring leading whitespace."""

    kind = "starts-with"
    value: str

    def setup(self, suite_directory: Path) -> None:
        normalize = self.select_normalizer(self.value)
        self._prefix = _SearchPhrase(normalize(self.value, False).lstrip(), normalize, ignore_case=False)
        if not self._prefix.text:
            raise ValueError("`value` is empty, and every answer starts with the empty string.")

    def grade(self, answer: Answer) -> Grade:
        text = self._prefix.normalize(answer.text, False).lstrip()
        if self._prefix.is_prefix_of(text):
            return PASSED
        return Grade.of(
            False, f"expected to start with {quote_text(self._prefix.text)}, found {quote_text(text)}"
        )

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to start with {quote_text(self._prefix.text)}"


_CONTEXT_CHARS = 30


class EqualsCheck(TextRule, kw_only=True):
    """Pass if the output equals `value`: text is compared stripped, and a list or mapping as JSON."""

    kind = "equals"
    cell_settings = ("value",)
    value: str | list[Any] | dict[str, Any]
    ignore_case: bool = False

    def setup(self, suite_directory: Path) -> None:
        self._normalize = self.select_normalizer(self.value if isinstance(self.value, str) else "")
        self._is_python_literal = False
        if not isinstance(self.value, str):
            self._data = convert_expected_value(self.value)
            return
        self._text = self._normalize(self.value, self.ignore_case).strip()
        if not self._text:
            raise ValueError("`value` is empty, and an empty answer always fails.")
        # A tuple stays text: (1, 2) may be an interval, which [1, 2] does not equal.
        is_text = self.is_exact() or self._text.startswith("(")
        self._data = None if is_text else parse_container(self.value)
        if self._data is not None:
            try:
                parse_json(self.value)
            except ValueError:
                self._is_python_literal = True

    def grade(self, answer: Answer) -> Grade:
        if self._data is None:
            text = self._normalize(answer.text, self.ignore_case).strip()
            return (
                PASSED if text == self._text else Grade.of(False, _describe_text_difference(self._text, text))
            )
        try:
            actual = parse_json(answer.text)
        except ValueError as error:
            if (
                isinstance(self.value, str)
                and self._text == self._normalize(answer.text, self.ignore_case).strip()
            ):
                return PASSED
            is_comparable = self._is_python_literal and answer.text.lstrip().startswith(("[", "{"))
            actual = parse_container(answer.text) if is_comparable else None
            if actual is None:
                reason = f"expected {format_json_excerpt(self._data)}, found no JSON: {error}"
                # `not-equals` with the string "[]" or "{}" forbids only that literal, so prose passes it.
                is_literal = isinstance(self.value, str) and not self._data
                return (
                    Grade.of(False, reason)
                    if is_literal or self.promptfoo_compat
                    else Grade.from_unusable_output(reason)
                )
        difference = find_json_difference(
            self._data, actual, ignore_case=self.ignore_case, normalize=self._normalize
        )
        return Grade.of(not difference, difference)

    def explain_negated_failure(self, answer: Answer) -> str:
        excerpt = quote_text(self.value) if isinstance(self.value, str) else format_json_excerpt(self._data)
        return f"expected anything but {excerpt}"


def _describe_text_difference(expected: str, actual: str) -> str:
    # Skip a long common prefix, or both truncated strings would be identical.
    prefix_length = next((i for i, char in enumerate(expected) if actual[i : i + 1] != char), len(expected))
    if prefix_length > 2 * _CONTEXT_CHARS:
        expected, actual = (f"...{text[prefix_length - _CONTEXT_CHARS :]}" for text in (expected, actual))
    return f"expected {quote_text(expected)}, found {quote_text(actual)}"


class LengthCheck(Rule, kw_only=True):
    """Pass if the stripped output has between `min` and `max` characters, words or lines, inclusive."""

    kind = "length"
    min: Annotated[int, Meta(ge=0)] | None = None
    max: Annotated[int, Meta(ge=0)] | None = None
    unit: Literal["chars", "words", "lines"] = "chars"
    promptfoo_compat: bool = False

    def setup(self, suite_directory: Path) -> None:
        self._limits = InclusiveRange.from_settings(self.min, self.max)

    def grade(self, answer: Answer) -> Grade:
        count = self._count_units(answer)
        if count in self._limits:
            return PASSED
        return Grade.of(False, f"expected {self._limits} {self.unit}, found {count}")

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to have {self._limits} {self.unit}, found {self._count_units(answer)}"

    def _count_units(self, answer: Answer) -> int:
        text = normalize_text(answer.text).strip()
        if self.unit == "words":
            return len(text.split()) if self.promptfoo_compat else count_words(text)
        return len(text.splitlines() if self.unit == "lines" else text)
