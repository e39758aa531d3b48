"""Normalize and tokenize text in any script, and the base class of checks that compare normalized text."""

import re
from collections.abc import Callable
from functools import cache
from unicodedata import decomposition, normalize

lazy import regex

from errorbar.checks.base import Rule

# Unicode's Default_Ignorable_Code_Point property.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    "\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_ASCII_EQUIVALENTS = {
    variant: replacement
    for replacement, variants in {
        "'": "\u2018\u2019\u201a\u201b\u02b9\u02bb\u02bc\u2032\u00b4",
        '"': "\u201c\u201d\u201e\u201f\u02ba\u2033\u00ab\u00bb",
        "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe58",
        "/": "\u2044\u2215",
        " ": "\u1680\u2000\u2001",
        "\n": "\u0085\u2028\u2029",
    }.items()
    for variant in variants
}
# NFKC also flattens superscripts, subscripts and fractions, which would turn 10² into 102.
_FOLDED_DECOMPOSITION = re.compile(
    "<(?:compat|noBreak|wide|narrow|small|font|initial|medial|final|isolated)>"
)


def normalize_text(text: str, ignore_case: bool = False) -> str:
    """Return `text` in Unicode NFC with CRLF replaced by LF, case-folded if `ignore_case`."""
    if ignore_case:
        # Folding a composed letter and folding its parts can differ, so Unicode decomposes first.
        text = normalize("NFD", text).casefold()
    return normalize("NFC", text.replace("\r\n", "\n"))


def fold_typography(text: str, ignore_case: bool = False) -> str:
    """Return normalized `text` with plain quotes, dashes, spaces and letters, and no invisible characters."""
    if not text.isascii():
        text = _NON_ASCII.sub(lambda match: _fold_character(match[0]), text)
    return normalize_text(text, ignore_case)


@cache
def _fold_character(character: str) -> str:
    if _INVISIBLE.match(character):
        return ""
    if character in _ASCII_EQUIVALENTS:
        return _ASCII_EQUIVALENTS[character]
    if _FOLDED_DECOMPOSITION.match(decomposition(character)):
        return normalize("NFKC", character)
    return character


def remove_invisible(text: str) -> str:
    return text if text.isascii() else _INVISIBLE.sub("", text)


def is_blank(text: str) -> bool:
    """Return whether `text` has only whitespace and invisible characters."""
    return not text or text.isspace() or (not text.isascii() and not remove_invisible(text).strip())


def is_typography_only(text: str) -> bool:
    """Return whether `text` is only typographic punctuation or spacing, such as an em dash.

    A check for such a value tests the typography itself, so it must not be folded.
    """
    if text.isascii():
        return False
    folded = fold_typography(text)
    return folded.isascii() and not any(map(str.isalnum, folded))


Normalizer = Callable[[str, bool], str]
"""A function of `text` and `ignore_case` that returns normalized text."""


class TextRule(Rule, kw_only=True):
    """A rule that ignores typographic differences unless `exact` is set."""

    exact: bool = False
    promptfoo_compat: bool = False

    def is_exact(self) -> bool:
        return self.exact or self.promptfoo_compat

    def select_normalizer(self, expected: str) -> Normalizer:
        """Return the function to apply to both `expected` and the output."""
        return normalize_text if self.is_exact() or is_typography_only(expected) else fold_typography


# These scripts put no space between words, so each character counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_WORD = rf"{_UNSPACED}\p{{M}}*|{_LETTER}[{_LETTER}\p{{M}}]*"
_TERM = rf"\d+(?:[.,]\d+)+|{_WORD}|\S"
_ANY_UNSPACED = rf"[{_UNSPACED}\p{{Tibetan}}]"


def split_words(text: str, normalize: Normalizer) -> list[str]:
    """Return the case-folded runs of letters and digits in `text`."""
    return _compile_pattern(_WORD).findall(normalize(text, True))


def split_terms(text: str, normalize: Normalizer) -> list[str]:
    """Return the case-folded words, punctuation marks and numbers in `text`. 3.5 is one term."""
    return _compile_pattern(_TERM).findall(normalize(text, True))


def count_words(text: str) -> int:
    """Count runs between whitespace; in a script without spaces, characters or Tibetan syllables."""
    runs = text.split()
    if text.isascii():
        return len(runs)
    unspaced, word = _compile_pattern(_ANY_UNSPACED), _compile_pattern(_WORD)
    return sum(len(word.findall(run)) if unspaced.search(run) else 1 for run in runs)


@cache
def _compile_pattern(source: str) -> regex.Pattern[str]:
    return regex.compile(source, regex.VERSION1)
