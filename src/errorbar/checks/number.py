"""The check that compares a number by its value."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from errorbar.checks.base import PASSED, Grade, Rule
from errorbar.checks.normalization import fold_typography, normalize_text
from errorbar.checks.number_parsing import find_last_numeral, find_numerals, parse_numeral
from errorbar.checks.patterns import TimeLimitedPattern, get_captured_text
from errorbar.parsing.quoting import quote_text
from errorbar.records.exchange import Answer
from errorbar.truncation import truncate_text

_CONTEXT_LENGTH = 48

_Tolerance = Annotated[float, Meta(ge=0, le=1e300)]


class NumberCheck(Rule, kw_only=True):
    """Pass if the last number in the output, or in the last capture of `pattern`, equals `value`."""

    kind = "number"
    value: str
    tolerance: _Tolerance = 0
    relative_tolerance: _Tolerance = 0
    pattern: str | None = None

    def setup(self, suite_directory: Path) -> None:
        value_numerals = find_numerals(self.value)
        expected = parse_numeral(value_numerals[0]) if len(value_numerals) == 1 else None
        if expected is None:
            raise ValueError(
                f"`value` must be one number, such as 18, -0.5 or $1,234, not {quote_text(self.value)}."
            )
        self._expected_value = expected
        self._margin: Fraction | int = 0
        self._expected_description = truncate_text(value_numerals[0], 80)
        if self.tolerance or self.relative_tolerance:
            # Parse as decimals, because 1.1 - 1 exceeds 0.1 in floating point.
            absolute, relative = Fraction(str(self.tolerance)), Fraction(str(self.relative_tolerance))
            self._margin = max(absolute, relative * abs(expected))
            self._expected_description += (
                f" ± {self.tolerance:g}" if self._margin == absolute else f" ± {float(relative * 100):g}%"
            )
        self._pattern = None if self.pattern is None else TimeLimitedPattern(normalize_text(self.pattern))

    def grade(self, answer: Answer) -> Grade:
        text = normalize_text(answer.text)
        before = after = ""
        if self._pattern:
            match = self._pattern.find(text, last=True)
            if match is None and not text.isascii():
                match = self._pattern.find(fold_typography(text), last=True)
            if match is None:
                return Grade.from_unusable_output(
                    self._format_reason(f"no match for {quote_text(self._pattern.source)}")
                )
            text = get_captured_text(match)
            # A pattern such as (\d+) can end inside a quantity. Context that it matched is deliberate.
            if match[0].startswith(text):
                before = match.string[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]
            if match[0].endswith(text):
                after = match.string[match.end() : match.end() + _CONTEXT_LENGTH]
        numeral = find_last_numeral(text)
        if numeral is None:
            return Grade.from_unusable_output(self._format_reason(f"no number in {quote_text(text)}"))
        if before and text.startswith(numeral):
            numeral = find_last_numeral(before + numeral) or before + numeral
        if after and text.endswith(numeral):
            numeral = next(iter(find_numerals(numeral + after)), numeral)
        actual = parse_numeral(numeral)
        if actual is None:
            return Grade.from_unusable_output(
                self._format_reason(f"{quote_text(numeral)}, which is not one number")
            )
        if abs(actual - self._expected_value) <= self._margin:
            return PASSED
        return Grade.of(False, self._format_reason(truncate_text(numeral, 80)))

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected anything but {self._expected_description}"

    def _format_reason(self, actual: str) -> str:
        return f"expected {self._expected_description}, found {actual}"
