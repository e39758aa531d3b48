"""Checks on similarity to an expected text: edit distance, ROUGE-L and embeddings."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta
lazy from rapidfuzz.distance.LCSseq import similarity
lazy from rapidfuzz.distance.Levenshtein import distance

from errorbar.checks.base import PASSED, AskJudge, CheckError, Grade, Judge, UnitInterval
from errorbar.checks.normalization import TextRule, is_blank, split_words
from errorbar.parsing.quoting import quote_text
from errorbar.records.exchange import Answer, Request, Response

_DEFAULT_SIMILARITY_THRESHOLD = 0.8


class LevenshteinCheck(TextRule, kw_only=True):
    """Pass if the output is within `max` edits of `value`, or its similarity is at least `threshold`."""

    kind = "levenshtein"
    value: str
    max: Annotated[int, Meta(ge=0)] | None = None
    threshold: UnitInterval | None = None
    ignore_case: bool = False

    def setup(self, suite_directory: Path) -> None:
        if self.max is not None and self.threshold is not None:
            raise ValueError("give `max`, a number of edits, or `threshold`, a similarity, but not both.")
        self._normalize = self.select_normalizer(self.value)
        self._expected = self._normalize(self.value, self.ignore_case).strip()
        if not self._expected:
            raise ValueError("`value` is empty, so there is no reference text to compare with.")

    def grade(self, answer: Answer) -> Grade:
        text = self._normalize(answer.text, self.ignore_case).strip()
        edits = distance(text, self._expected)
        detail = f"{quote_text(text)} is at a distance of {edits} from {quote_text(self._expected)}"
        if self.max is not None:
            return PASSED if edits <= self.max else Grade.of(False, f"{detail}, over {self.max}")
        similarity = 1 - edits / max(len(text), len(self._expected))
        threshold = _DEFAULT_SIMILARITY_THRESHOLD if self.threshold is None else self.threshold
        return Grade.from_score(similarity, threshold, "the similarity", detail)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to be close to {quote_text(self._expected)}"


class RougeLCheck(TextRule, kw_only=True):
    """Pass if the ROUGE-L F-measure of the output against `value` is at least `threshold`."""

    kind = "rouge-l"
    value: str
    threshold: UnitInterval = 0.5

    def setup(self, suite_directory: Path) -> None:
        self._word_ids: dict[str, int] = {}
        self._normalize = self.select_normalizer(self.value)
        expected_words = split_words(self.value, self._normalize)
        self._expected_ids = [
            self._word_ids.setdefault(word, len(self._word_ids) + 1) for word in expected_words
        ]
        if not self._expected_ids:
            raise ValueError("`value` has no words, so every answer would score 0.")

    def grade(self, answer: Answer) -> Grade:
        # Use integer ids, because rapidfuzz compares strings by hash, which can collide.
        output_ids = [self._word_ids.get(word, 0) for word in split_words(answer.text, self._normalize)]
        score = 2 * similarity(output_ids, self._expected_ids) / (len(output_ids) + len(self._expected_ids))
        return Grade.from_score(
            score, self.threshold, "ROUGE-L", f"expected something like {quote_text(self.value)}"
        )

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to be close to {quote_text(self.value)}"


class SimilarCheck(Judge, kw_only=True):
    """Pass if the embeddings of the output and `value` have a cosine similarity of at least `threshold`."""

    kind = "similar"
    model_role = "embedder"
    value: str
    threshold: UnitInterval = 0.75

    def setup(self, suite_directory: Path) -> None:
        if is_blank(self.value):
            raise ValueError("`value` is empty, so there is no reference text to compare with.")

    async def grade(self, answer: Answer, ask: AskJudge) -> Grade:
        cosine = await ask(
            Request(embed=(answer.text, self.value), prompt="", messages=(), vars={}),
            _compute_cosine_similarity,
        )
        detail = f"expected something like {quote_text(self.value)}"
        return Grade.from_score(max(0.0, cosine), self.threshold, "the similarity", detail)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to be close to {quote_text(self.value)}"


def _compute_cosine_similarity(response: Response) -> float:
    try:
        first, second = msgspec.json.decode(response.output, type=tuple[list[float], list[float]])
    except msgspec.MsgspecError as error:
        raise CheckError(f"the embedder's response is not a list of two vectors: {error}") from None
    if len(first) != len(second):
        raise CheckError(f"the embedder's vectors differ in length: {len(first)} and {len(second)}")
    norm_product = math.hypot(*first) * math.hypot(*second)
    if not 0 < norm_product < math.inf:
        raise CheckError("the embedder returned a vector whose norm is zero or not finite")
    # Rounded, so that equal texts score exactly 1.
    return round(math.fsum(a * b for a, b in zip(first, second, strict=True)) / norm_product, 12)
