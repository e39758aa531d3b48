"""Checks that a metric is within limits: cost, latency, tokens or a score."""

import math
import sys
from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from errorbar.checks.base import PASSED, CheckError, Grade, Rule
from errorbar.errors import format_suggestion
from errorbar.records.exchange import Answer, NamedScore, ScoreDirection, Usage


class InclusiveRange(Struct, frozen=True):
    """A numeric range that includes both bounds. A bound of `None` is unbounded, and 0 is a valid bound."""

    low: float | None
    high: float | None

    @classmethod
    def from_settings(cls, low: float | None, high: float | None) -> Self:
        """Build a range from a check's `min` and `max`. Raise `ValueError` if they are missing or invalid."""
        if low is None and high is None:
            raise ValueError("give `min`, `max` or both.")
        if not all(abs(end) <= sys.float_info.max for end in (low, high) if end is not None):
            raise ValueError("a limit (`min` or `max`) must be a finite number.")
        if low is not None and high is not None and low > high:
            raise ValueError(f"`min` ({low}) is above `max` ({high}).")
        return cls(low, high)

    def __contains__(self, value: float) -> bool:
        return (self.low is None or value >= self.low) and (self.high is None or value <= self.high)

    def __str__(self) -> str:
        if self.low is None:
            return f"at most {self.high:.12g}"
        if self.high is None:
            return f"at least {self.low:.12g}"
        return f"exactly {self.low:.12g}" if self.low == self.high else f"{self.low:.12g} to {self.high:.12g}"


class _MetricCheck(Rule, kw_only=True):
    def _set_limits(self, low: float | None, high: float | None, unit: str) -> None:
        self._limits = InclusiveRange.from_settings(low, high)
        self._expected_description = f"{self._limits} {unit}"

    def _get_metric(self, answer: Answer) -> float:
        """Return the metric's value for `answer`. Raise `CheckError` if it is unknown."""
        raise NotImplementedError

    def needs_text(self) -> bool:
        return False

    def grade(self, answer: Answer) -> Grade:
        value = self._get_metric(answer)
        if not math.isfinite(value):
            raise CheckError(f"the metric is {value}, which cannot be compared with a limit")
        if value in self._limits:
            return PASSED
        return Grade.of(False, f"expected {self._expected_description}, found {value:.12g}")

    def grade_refusal(self, answer: Answer) -> Grade:
        return self.grade(answer)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected not to have {self._expected_description}, found {self._get_metric(answer):.12g}"


class CostCheck(_MetricCheck, kw_only=True):
    """Pass if the answer cost at most `max` US dollars."""

    kind = "cost"
    max: Annotated[float, Meta(ge=0)]

    def setup(self, suite_directory: Path) -> None:
        self._set_limits(None, self.max, "USD")

    def _get_metric(self, answer: Answer) -> float:
        if answer.cost_usd is None:
            raise CheckError("the cost is unknown. Give the provider a `price`, or have it report `cost_usd`")
        # Round, because floating-point error can put a sum of prices just above a limit that it equals.
        return float(f"{answer.cost_usd:.12g}")


class LatencyCheck(_MetricCheck, kw_only=True):
    """Pass if the answer's latency is at most `max_ms` milliseconds."""

    kind = "latency"
    max_ms: Annotated[float, Meta(ge=0)]

    def setup(self, suite_directory: Path) -> None:
        self._set_limits(None, self.max_ms, "ms")

    def _get_metric(self, answer: Answer) -> float:
        if answer.latency_ms is None:
            raise CheckError("the latency is unknown, since this answer was not timed")
        return answer.latency_ms


class TokensCheck(_MetricCheck, kw_only=True):
    """Pass if the answer used at most `max` tokens. `of` selects total, input or output tokens."""

    kind = "tokens"
    max: Annotated[int, Meta(ge=0)]
    of: Literal["total", "input", "output"] = "total"

    def setup(self, suite_directory: Path) -> None:
        self._set_limits(None, self.max, f"{self.of} tokens")

    def _get_metric(self, answer: Answer) -> float:
        usage = answer.usage or Usage()
        total = 0
        for direction, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if self.of in ("total", direction):
                if count is None:
                    raise CheckError(f"the provider reported no count of {direction} tokens")
                total += count
        return total


class ScoreCheck(_MetricCheck, kw_only=True):
    """Pass if the value that the system reported in `scores[key]` is between `min` and `max`, inclusive."""

    kind = "score"
    key: str
    min: float | None = None
    max: float | None = None
    better: ScoreDirection | None = None
    """The direction of an improvement. With only `min` it is higher, and with only `max` lower."""

    def setup(self, suite_directory: Path) -> None:
        self._set_limits(self.min, self.max, f"for {self.key!r}")
        self._direction: ScoreDirection = self.better or (
            "higher" if self.max is None else "lower" if self.min is None else "neither"
        )

    def grade(self, answer: Answer) -> Grade:
        grade = super().grade(answer)
        return replace(grade, named_score=NamedScore(self.key, answer.scores[self.key], self._direction))

    def _get_metric(self, answer: Answer) -> float:
        if self.key not in answer.scores:
            raise CheckError(
                f"the system reported no score {self.key!r}. {format_suggestion(self.key, answer.scores)}"
            )
        return answer.scores[self.key]
