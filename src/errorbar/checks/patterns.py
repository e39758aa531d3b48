"""Regular expressions with a timeout, and the `regex` check."""

import re
from collections import deque
from functools import lru_cache
from pathlib import Path

lazy import regex

from errorbar.checks.base import PASSED, CheckError, Grade
from errorbar.checks.normalization import TextRule, fold_typography, normalize_text
from errorbar.parsing.quoting import quote_text
from errorbar.records.exchange import Answer

TIMEOUT_S = 1.0
MAX_EXPANDED_LENGTH = 100_000

_PATTERN_TOKEN = re.compile(
    r"(?P<count>\{(?P<least>\d{1,18})(?:,\d*)?\}|\+)[+?]?|\\.|\[\^?+\]?+(?:\\.|[^\]\\])*+\]?|\S", re.DOTALL
)
_CODE_POINT_REFERENCE = re.compile(r"\\[xuUN0]|(?i:\\p\{ascii\}|\[:ascii:\])|[ !]-~")


class TimeLimitedPattern:
    """A compiled regular expression whose searches raise `CheckError` after `TIMEOUT_S`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._compiled = _compile_pattern(source)

    def find(self, text: str, *, last: bool = False) -> regex.Match[str] | None:
        try:
            if not last:
                return self._compiled.search(text, timeout=TIMEOUT_S)
            return next(iter(deque(self._compiled.finditer(text, timeout=TIMEOUT_S), maxlen=1)), None)
        except TimeoutError:
            raise self._make_timeout_error() from None

    def find_captures(self, text: str) -> list[str]:
        """Return the captured text of each match in `text`."""
        try:
            return [get_captured_text(match) for match in self._compiled.finditer(text, timeout=TIMEOUT_S)]
        except TimeoutError:
            raise self._make_timeout_error() from None

    def _make_timeout_error(self) -> CheckError:
        return CheckError(f"the pattern {quote_text(self.source)} ran for over {TIMEOUT_S:g} s")


def get_captured_text(match: regex.Match[str]) -> str:
    """Return the first group that matched, or the entire match if the pattern has no groups."""
    return next((group for group in match.groups() or [match[0]] if group is not None), "")


@lru_cache(maxsize=4096)
def _compile_pattern(source: str) -> regex.Pattern[str]:
    if not source:
        raise ValueError("the pattern is empty, so it matches every answer.")
    if _estimate_expanded_length(source) > MAX_EXPANDED_LENGTH:
        raise ValueError(
            f"the repeats in {quote_text(source)} make it longer than {MAX_EXPANDED_LENGTH:,} characters."
        )
    try:
        return regex.compile(source, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{quote_text(source)} is not a regular expression: {error}.") from None


def _estimate_expanded_length(source: str) -> int:
    """Return the length that quantifiers add to `source`. `regex` unrolls minimum counts with no timeout."""
    group_lengths, last_length, added_length = [0], 0, 0
    for token in _PATTERN_TOKEN.finditer(source):
        if token[0] == "(":
            group_lengths.append(0)
        elif token["count"]:
            repeat_length = last_length * int(token["least"] or 1)
            group_lengths[-1] += repeat_length
            if (added_length := added_length + repeat_length) > MAX_EXPANDED_LENGTH:
                break
        else:
            last_length = group_lengths.pop() if token[0] == ")" and len(group_lengths) > 1 else 1
            group_lengths[-1] += last_length
    return added_length


def fold_pattern(source: str) -> str | None:
    """Return the pattern to apply to `fold_typography(text)`, or `None` if `source` tests typography itself.

    It does so if it names a code point, or has a typographic character that is in a set or outside a word.
    """
    if _CODE_POINT_REFERENCE.search(source):
        return None
    if source.isascii():
        return source
    if any(
        piece[0][0] == "[" and fold_typography(piece[0]) != piece[0]
        for piece in _PATTERN_TOKEN.finditer(source)
    ):
        return None
    tokens = re.findall(r"\\[\x00-\x7f]|\\?.", source, re.DOTALL)
    folded_tokens = []
    for index, token in enumerate(tokens):
        character = token[-1]
        folded = fold_typography(character)
        if folded == character:
            folded_tokens.append(token)
        elif any(neighbor.isalnum() for neighbor in tokens[max(0, index - 1) : index + 2]):
            folded_tokens.append(re.escape(folded))
        else:
            return None
    return "".join(folded_tokens)


class RegexCheck(TextRule, kw_only=True):
    """Pass if the regular expression `value` matches anywhere in the output."""

    kind = "regex"
    value: str

    def setup(self, suite_directory: Path) -> None:
        self._pattern = TimeLimitedPattern(normalize_text(self.value))
        folded_source = None if self.is_exact() else fold_pattern(self._pattern.source)
        self._folded_pattern = TimeLimitedPattern(folded_source) if folded_source else None

    def _find_match(self, output: str) -> regex.Match[str] | None:
        match = self._pattern.find(normalize_text(output))
        if match or not self._folded_pattern or (output.isascii() and self.value.isascii()):
            return match
        return self._folded_pattern.find(fold_typography(output))

    def grade(self, answer: Answer) -> Grade:
        if self._find_match(answer.text):
            return PASSED
        return Grade.of(False, f"expected a match for {quote_text(self.value)}")

    def explain_negated_failure(self, answer: Answer) -> str:
        match = self._find_match(answer.text)
        return (
            f"expected no match for {quote_text(self.value)}, found {quote_text(match[0] if match else '')}"
        )
