"""Checks on an output that names a class, a multiple-choice option or a level on a scale."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from errorbar.checks.base import EMPTY_ANSWER_GRADE, NO_LABEL, Grade
from errorbar.checks.normalization import Normalizer, TextRule, fold_typography
from errorbar.parsing.quoting import format_quoted_list, quote_text
from errorbar.records.exchange import Answer

_MAX_LABEL_CHARS = 80
_MAX_WRAPPERS = 6
_WRAPPED = re.compile(
    r"""(\*\*|\$\$|[*"'`$])(?P<quoted>.+)\1|\((?P<parenthesized>.+)\)|\[(?P<bracketed>.+)\]"""
    r"|\\[(\[](?P<math>.+)\\[)\]]|\\(?:boxed|text|textbf|mathrm|mathbf)\{(?P<command>.+)\}"
    r"|(?:final )?answer: ?(?P<prefixed>.+)"
)
_DEFAULT_OPTIONS = frozenset("ABCDEFGHIJ")


class _LabelSet:
    """A set of class labels, looked up by normalized text."""

    def __init__(self, names: list[str], setting: str, normalize: Normalizer) -> None:
        self._normalize = normalize
        self._names = {_normalize_label(name, normalize): name.strip() for name in names}
        if len(self._names) < len(names):
            raise ValueError(f"`{setting}` has the same label twice; case is ignored.")
        if self._names.keys() & {"", NO_LABEL}:
            raise ValueError(
                f"`{setting}` has a label that is empty or is {NO_LABEL!r}, which means no label."
            )
        is_multiple_choice = all(re.fullmatch(r"[a-z]|\([a-z]\)", key) for key in self._names)
        self.by_letter = {
            key.strip("()").upper(): name for key, name in self._names.items() if is_multiple_choice
        }

    def find(self, text: str) -> str | None:
        forms = _list_unwrapped_forms(text, self._normalize)
        return next((self._names[key] for key in forms if key in self._names), None)

    def resolve_expected(self, value: str) -> str:
        if (key := _normalize_label(value, self._normalize)) not in self._names:
            raise ValueError(f"`value` is {quote_text(value)}, which is not one of {self}.")
        return self._names[key]

    def __str__(self) -> str:
        return format_quoted_list(list(self._names.values()))


def _normalize_label(text: str, normalize: Normalizer) -> str:
    return " ".join(normalize(text, True).split())


def _list_unwrapped_forms(text: str, normalize: Normalizer) -> list[str]:
    """Return normalized `text`, then each form after removing a period, quotes, brackets or markup."""
    normalized_text = _normalize_label(text, normalize)
    forms = [normalized_text, normalized_text.removesuffix(".")]
    for _ in range(_MAX_WRAPPERS):
        if not (wrapped := _WRAPPED.fullmatch(forms[-1])):
            break
        inner = wrapped[wrapped.lastgroup or 0].strip()
        forms += [inner, inner.removesuffix(".")]
    return forms


class LabelCheck(TextRule, kw_only=True):
    """Pass if the output is the class `value`. Reports add a confusion matrix and macro-F1."""

    kind = "label"
    value: str
    labels: list[str] | None = None

    def setup(self, suite_directory: Path) -> None:
        self._normalize = self.select_normalizer("".join(self.labels or [self.value]))
        if self.labels is None:
            # Without `labels` there is no canonical spelling, so case folding merges "Spam" and "spam".
            self._label_set = _LabelSet(
                [_normalize_label(self.value, self._normalize)], "value", self._normalize
            )
        elif not self.labels:
            raise ValueError("`labels` is an empty list. List the classes, or omit the key.")
        else:
            self._label_set = _LabelSet(self.labels, "labels", self._normalize)
        self._expected = self._label_set.resolve_expected(self.value)

    def grade(self, answer: Answer) -> Grade:
        predicted = (
            self._label_set.find(answer.text)
            or self._find_choice(answer.text)
            or self._get_unlisted_label(answer.text)
        )
        passed = predicted == self._expected
        reason = (
            ""
            if passed
            else f"expected {quote_text(self._expected)}, found {quote_text(answer.text.strip())}"
        )
        return Grade(
            passed, float(passed), reason, (self._expected, predicted), negatable=predicted != NO_LABEL
        )

    def _find_choice(self, text: str) -> str | None:
        """Return the class of a multiple-choice answer, or `NO_LABEL` if it is ambiguous."""
        by_letter = self._label_set.by_letter
        if not by_letter or self.is_exact():
            return None
        options = frozenset(by_letter) if self.labels else _DEFAULT_OPTIONS.union(by_letter)
        letters = extract_choices(text, options)
        if len(letters) == 1:
            (letter,) = letters
            return by_letter.get(letter, NO_LABEL if self.labels else letter.lower())
        mentions_class = any(re.search(rf"\b{letter}\b", text, re.IGNORECASE) for letter in by_letter)
        return NO_LABEL if letters or mentions_class else None

    def _get_unlisted_label(self, text: str) -> str:
        unwrapped = _list_unwrapped_forms(text, self._normalize)[-1]
        return unwrapped if self.labels is None and 0 < len(unwrapped) <= _MAX_LABEL_CHARS else NO_LABEL

    def grade_empty(self) -> Grade:
        return Grade(False, 0.0, EMPTY_ANSWER_GRADE.reason, (self._expected, NO_LABEL), negatable=False)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected anything but {quote_text(self._expected)}"


class OrdinalCheck(TextRule, kw_only=True):
    """Pass if the output is a level of `scale` that is at most `tolerance` levels from `value`."""

    kind = "ordinal"
    value: str
    scale: Annotated[list[str], Meta(min_length=2)]
    tolerance: Annotated[int, Meta(ge=0)] = 0

    def setup(self, suite_directory: Path) -> None:
        self._label_set = _LabelSet(self.scale, "scale", self.select_normalizer("".join(self.scale)))
        self._ranks = {name.strip(): step for step, name in enumerate(self.scale)}
        self._expected = self._label_set.resolve_expected(self.value)

    def grade(self, answer: Answer) -> Grade:
        predicted = self._label_set.find(answer.text)
        if predicted is None:
            return Grade.from_unusable_output(
                f"expected one of {self._label_set}, found {quote_text(answer.text.strip())}"
            )
        distance = abs(self._ranks[predicted] - self._ranks[self._expected])
        passed = distance <= self.tolerance
        reason = "" if passed else f"expected {self._describe_expected()}, found {quote_text(predicted)}"
        return Grade(passed, 1 - distance / (len(self.scale) - 1), reason)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected anything but {self._describe_expected()}"

    def _describe_expected(self) -> str:
        return quote_text(self._expected) + (f" ± {self.tolerance}" if self.tolerance else "")


_BOX = re.compile(r"\\(?:boxed|fbox)\b|<answer>", re.IGNORECASE)
_MARKUP = re.compile(
    r"\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm)|left|right)\b|\\[()\[\],! ]|</?\w++>|[$*_`{}\"]"
)
_LETTER = r"(?:(?i:option|choice|letter) )?(?P<open>[(\['])? ?(?P<letter>[A-Za-z])"
# Excludes the article in "A good answer", and "C++", "C's" and "C.S. Lewis".
_LETTER_END = (
    r"(?(open) ?[)\]']|(?=[)/]|[.,;:!。]?+ *+$|[.,;:!。](?![A-Za-z]\.)| [-(]"
    r"| +(?:because|since|or|and|answer)\b))"
)
_STATEMENT = re.compile(
    r"(?i:\b(?:answer|(?:correct|best|right) (?:option|choice))(?: is\b ?:?| ?[:=-])|答案[是为]?:?)"
    rf"\s*+{_LETTER}{_LETTER_END}",
    re.MULTILINE,
)
_BARE_LINE = re.compile(rf"^ *+{_LETTER}[)\]']?\.? *+$", re.MULTILINE)
_LIST_ITEM = re.compile(rf"^ *+{_LETTER}(?(open) ?[)\]]|(?:\)|[.:] | - ))", re.MULTILINE)
_CORRECTION_LINE = re.compile(
    r"^ *+(?:or|and|also|actually|wait|no|maybe|correction|hm++|sorry|on (?:reflection|second thought))\b.*"
    r"|\b[A-Z]\)? (?:is|would be|could be) also (?:correct|right|valid)\b",
    re.IGNORECASE | re.MULTILINE,
)
_REJECTED_OPTIONS = re.compile(
    r"(?:(?:^|(?<=[.;:] )|(?<=because )|(?<=since ))(?:\(?[A-Z]\)?(?:,? and |, ))*+)?"
    r"\(?\b[A-Z]\)? (?:is|are) (?:all |both )?(?:wrong|incorrect|not (?:correct|right)|too [a-z]++)\b"
    r"|(?<=, not )\(?[A-Z]\b"
)
_NEGATION = re.compile(
    r"(?:\b(?:not|never|if|whether|wrong|incorrect|doubt)|n't)\b[^.,;:\n]*$", re.IGNORECASE
)
_REJECTION = re.compile(r"\W*+is (?:not|wrong|incorrect)\b")
_PRECEDING_ALTERNATIVE = re.compile(r"\b([A-Z])\W{0,3}(?:\bor|\band|[,/&]) *$")
_OTHER_LETTER = re.compile(
    r"(?:\b(?P<noun>[A-Z][a-z]++) )?(?<![\w°])(?<!\w['.-])"
    r"(?P<letter>(?![AI] (?!(?:or|and)\b)(?!(?<=A )(?:is|would|could|might|also|too)\b)[a-z]|I')"
    r"[A-Z](?![\w+#])|[a-z](?=\)|[.,]?$|,))"
)
_CONNECTIVE = re.compile(
    "Or|And|Also|Maybe|Perhaps|Possibly|Probably|Actually|Wait|No|Option|Choice|Answer|Both"
)
_CONTEXT_LENGTH = 200


def extract_choices(output: str, options: frozenset[str]) -> set[str]:
    """Return the upper-case letters that `output` gives as its answer.

    A further letter after a stated answer counts only if it is in `options`.
    """
    text = _MARKUP.sub("", _BOX.sub(" answer: ", fold_typography(output))).strip()
    statements = [match for match in _STATEMENT.finditer(text) if not _is_negated(text, match)]
    statements += _BARE_LINE.finditer(text)
    if not statements and _LIST_ITEM.match(text):
        statements = list(_LIST_ITEM.finditer(text))
    statements = [match for match in statements if not _REJECTION.match(text, match.end())]
    if not statements:
        return set()
    other_letters: set[str] = set()
    for match in statements:
        line_remainder = text[match.end() : match.end() + _CONTEXT_LENGTH].partition("\n")[0]
        other_letters |= _find_letters(line_remainder)
        other_letters.update(_PRECEDING_ALTERNATIVE.findall(_get_prefix(text, match)))
    for line in _CORRECTION_LINE.findall(text, max(match.end() for match in statements)):
        other_letters |= _find_letters(line)
    return {match["letter"].upper() for match in statements} | (other_letters & options)


def _get_prefix(text: str, match: re.Match[str]) -> str:
    return text[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]


def _is_negated(text: str, match: re.Match[str]) -> bool:
    return bool(_NEGATION.search(_get_prefix(text, match).rpartition("\n")[2]))


def _find_letters(line: str) -> set[str]:
    """Return the standalone letters in `line`, except in a name ("Vitamin D") or in "D is wrong"."""
    return {
        match["letter"].upper()
        for match in _OTHER_LETTER.finditer(_REJECTED_OPTIONS.sub("", line))
        if not match["noun"] or _CONNECTIVE.fullmatch(match["noun"])
    }
