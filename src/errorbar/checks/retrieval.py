"""Checks on retrieved passages: ranking metrics, answer containment and citations."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from errorbar.checks.base import PASSED, CheckError, Grade, Rule, UnitInterval
from errorbar.checks.normalization import Normalizer, TextRule, is_blank, split_terms
from errorbar.checks.patterns import TimeLimitedPattern
from errorbar.parsing.quoting import format_quoted_list, quote_text
from errorbar.parsing.text_values import parse_container, parse_json
from errorbar.records.exchange import Answer, Passage


class _RankingCheck(Rule, kw_only=True):
    value: list[str] | dict[str, float] | str
    k: Annotated[int, Meta(ge=1)] | None = None

    def setup(self, suite_directory: Path) -> None:
        collection = unpack_collection(self.value)
        gains = collection if isinstance(collection, dict) else dict.fromkeys(parse_ids(self.value), 1)
        if not all(type(gain) in (int, float) and 0 <= gain < math.inf for gain in gains.values()):
            raise ValueError("each gain in `value` must be a finite number, 0 or more.")
        self._gains: dict[str, float] = {name: gain for name, gain in gains.items() if gain}
        if not self._gains:
            raise ValueError("`value` has no id with a gain above 0, so every ranking would score 0.")
        self._cutoff_suffix = "" if self.k is None else f"@{self.k}"

    def needs_text(self) -> bool:
        return False

    def grade(self, answer: Answer) -> Grade:
        ids = get_passage_ids(get_top_passages(answer, self.k))
        if not ids:
            return Grade.of(False, "nothing was retrieved")
        # A duplicate id occupies its rank and has a gain of 0.
        unseen = dict(self._gains)
        gains = [unseen.pop(name, 0.0) for name in ids]
        return self._grade_gains(
            gains, f"wanted {format_quoted_list(list(self._gains))}, found {format_quoted_list(ids)}"
        )

    def _grade_gains(self, gains: list[float], detail: str) -> Grade:
        raise NotImplementedError

    def explain_negated_failure(self, answer: Answer) -> str:
        relevant_ids = [
            name
            for name in dict.fromkeys(get_passage_ids(get_top_passages(answer, self.k)))
            if name in self._gains
        ]
        actual = format_quoted_list(relevant_ids) or "nothing relevant"
        return f"expected {self.kind} not to pass, found {actual}"


class HitAtKCheck(_RankingCheck, kw_only=True):
    """Pass if at least one id in `value` is among the top `k` retrieved passages."""

    kind = "hit-at-k"
    threshold: UnitInterval = 1

    def _grade_gains(self, gains: list[float], detail: str) -> Grade:
        return (
            PASSED
            if any(gains)
            else Grade.from_score(0.0, self.threshold, f"hit{self._cutoff_suffix}", detail)
        )


class RecallAtKCheck(_RankingCheck, kw_only=True):
    """Pass if the fraction of the ids in `value` among the top `k` retrieved is at least `threshold`."""

    kind = "recall-at-k"
    threshold: UnitInterval = 1

    def _grade_gains(self, gains: list[float], detail: str) -> Grade:
        return Grade.from_score(
            sum(map(bool, gains)) / len(self._gains), self.threshold, f"recall{self._cutoff_suffix}", detail
        )


class ReciprocalRankCheck(_RankingCheck, kw_only=True):
    """Pass if the reciprocal rank of the first retrieved id that is in `value` is at least `threshold`."""

    kind = "mrr"
    threshold: UnitInterval = 0.5

    def _grade_gains(self, gains: list[float], detail: str) -> Grade:
        score = next((1 / rank for rank, gain in enumerate(gains, 1) if gain), 0.0)
        return Grade.from_score(score, self.threshold, f"the reciprocal rank{self._cutoff_suffix}", detail)


class NdcgAtKCheck(_RankingCheck, kw_only=True):
    """Pass if the normalized discounted cumulative gain of the top `k` retrieved is at least `threshold`."""

    kind = "ndcg-at-k"
    threshold: UnitInterval = 0.5

    def _grade_gains(self, gains: list[float], detail: str) -> Grade:
        ideal = sorted(self._gains.values(), reverse=True)[: self.k]
        return Grade.from_score(
            min(1.0, _compute_dcg(gains) / _compute_dcg(ideal)),
            self.threshold,
            f"nDCG{self._cutoff_suffix}",
            detail,
        )


def _compute_dcg(gains: Iterable[float]) -> float:
    return math.fsum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


class AnswerContainmentCheck(TextRule, kw_only=True):
    """Pass if one of the top `k` retrieved passages contains `value`, or any item if it is a list."""

    kind = "answer-containment"
    value: list[str] | str
    k: Annotated[int, Meta(ge=1)] | None = None

    def setup(self, suite_directory: Path) -> None:
        self._answers = parse_text_list(self.value, "an answer")
        self._normalize = self.select_normalizer("".join(self._answers))
        self._delimited_answers = [_delimit_terms(text, self._normalize) for text in self._answers]

    def needs_text(self) -> bool:
        return False

    def grade(self, answer: Answer) -> Grade:
        passages = get_top_passages(answer, self.k)
        if not passages:
            return Grade.of(False, "nothing was retrieved")
        texts = (_delimit_terms(passage.text, self._normalize) for passage in passages if passage.text)
        if any(expected in text for text in texts for expected in self._delimited_answers):
            return PASSED
        if any(passage.text is None for passage in passages):
            raise CheckError("a retrieved passage has no `text` to search")
        return Grade.of(
            False, f"expected to find {format_quoted_list(self._answers)} in the top {len(passages)}"
        )

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected no passage to hold {format_quoted_list(self._answers)}"


def _delimit_terms(text: str, normalize: Normalizer) -> str:
    """Return the terms of `text` with a space around each, so that 8 does not match inside 128."""
    return f" {' '.join(split_terms(text, normalize))} "


class CitationsCheck(TextRule, kw_only=True):
    """Pass if the output cites at least `min` passages, only retrieved ones, and every id in `value`."""

    kind = "citations"
    value: list[str] | str | None = None
    pattern: str = r"\[([^\[\]\n]+)\](?!\()"
    min: Annotated[int, Meta(ge=0)] = 1
    by: Literal["id", "rank"] = "id"

    def setup(self, suite_directory: Path) -> None:
        self._pattern = TimeLimitedPattern(self.pattern)
        self._expected = [] if self.value is None else parse_ids(self.value)

    def grade(self, answer: Answer) -> Grade:
        passages = answer.retrieved
        if passages is None:
            raise CheckError(UNKNOWN_RETRIEVAL_MESSAGE)
        if self.by == "id":
            ids_by_citation = {name: name for name in get_passage_ids(passages)}
        else:
            ranks = [str(rank) for rank in range(1, len(passages) + 1)]
            ids_by_citation = dict(
                zip(ranks, get_passage_ids(passages) if self._expected else ranks, strict=True)
            )
        normalize = self.select_normalizer("")
        by_normalized = {normalize(name, False): name for name in ids_by_citation}
        citations = dict.fromkeys(
            part.strip()
            if part.strip() in ids_by_citation
            else by_normalized.get(normalize(part, False).strip(), part.strip())
            for citation in self._pattern.find_captures(answer.text)
            for part in ([citation] if citation.strip() in ids_by_citation else re.split("[,;]", citation))
            if part.strip()
        )
        if unknown_citations := [citation for citation in citations if citation not in ids_by_citation]:
            return Grade.of(False, f"cites what was not retrieved: {format_quoted_list(unknown_citations)}")
        cited = {ids_by_citation[citation] for citation in citations}
        if missing := [name for name in self._expected if name not in cited]:
            return Grade.of(False, f"expected to cite {format_quoted_list(missing)}")
        if len(cited) < self.min:
            return Grade.of(
                False, f"expected to cite at least {self.min} of the passages, found {len(cited)}"
            )
        return PASSED

    def explain_negated_failure(self, answer: Answer) -> str:
        return "expected the citations not to hold"


UNKNOWN_RETRIEVAL_MESSAGE = "the retrieved passages are unknown. Have the provider return `retrieved`"

_QUOTED_LIST = re.compile(r"""\s*(?:array\()?[\[{]\s*["'].*""", re.DOTALL)
_UNQUOTED_LIST = re.compile(r"\s*(?:\[[^\]]*+\]|\[[^\],]*+,[^\]]*+|\{[^},:]*+[,:].*)\s*", re.DOTALL)


class _RetrievedItem(Struct):
    id: str | int | None = None
    text: str | None = None


def get_top_passages(answer: Answer, k: int | None) -> Sequence[Passage]:
    """Return the top `k` of `answer.retrieved`, or else of a JSON output. Otherwise raise `CheckError`."""
    if answer.retrieved is not None:
        return answer.retrieved[:k]
    try:
        data = parse_json(answer.text)
        items = msgspec.convert(
            data.get("retrieved") if isinstance(data, dict) else data, list[str | int | _RetrievedItem]
        )
    except ValueError, msgspec.ValidationError:
        raise CheckError(
            f"{UNKNOWN_RETRIEVAL_MESSAGE}, or output a JSON list of ids or of objects with `id` and `text`"
        ) from None
    retrieved_items = (
        item if isinstance(item, _RetrievedItem) else _RetrievedItem(item) for item in items[:k]
    )
    return [Passage(None if item.id is None else str(item.id), item.text) for item in retrieved_items]


def get_passage_ids(passages: Sequence[Passage]) -> list[str]:
    ids = [passage.id for passage in passages if passage.id is not None]
    if len(ids) < len(passages):
        raise CheckError("a retrieved passage has no `id`")
    return ids


def parse_text_list(value: Any, item_description: str) -> list[str]:
    """Return `value`, a string or a list, as a list of strings. Raise `ValueError` if any is empty."""
    collection = unpack_collection(value)
    items = collection if isinstance(collection, list) else [value]
    if not items or not all(type(item) in (str, int, float) and not is_blank(str(item)) for item in items):
        raise ValueError(f"`value` must be {item_description} or a list of them, and not empty.")
    return [str(item) for item in items]


def parse_ids(value: Any) -> list[str]:
    """Return the ids in `value`. Raise `ValueError` for a malformed list, which no id would match."""
    if isinstance(unpack_collection(value), str) and _UNQUOTED_LIST.fullmatch(value):
        raise _make_list_error(value)
    return parse_text_list(value, "an id")


def unpack_collection(value: Any) -> Any:
    """Return the list or mapping parsed from the string `value`, or else `value` unchanged."""
    if not isinstance(value, str):
        return value
    collection = parse_container(value, allow_sets=True)
    if value.lstrip().startswith("(") and not re.search("['\"]", value):
        return value  # (3, 4) is as likely to be one answer.
    if collection is None and _QUOTED_LIST.fullmatch(value):
        raise _make_list_error(value)
    return value if collection is None else collection


def _make_list_error(value: str) -> ValueError:
    return ValueError(
        f'`value` is {quote_text(value)}, which is not a valid list. Write it as JSON: ["a", "b"].'
    )
