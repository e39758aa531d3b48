"""Select the metric to import, and convert its values to results."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from errorbar.errors import InputError, format_suggestion
from errorbar.parsing.location import SourceLocation
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import CheckResult
from errorbar.records.run import TrialResult
from errorbar.truncation import truncate_line

_MAX_REASON_LENGTH = 300
# Floating-point sums can miss the bounds of a scale by this much.
_ROUNDING_TOLERANCE = 1e-6


def choose_metric(
    names: Iterable[str], requested: str | None, primary: str | None, location: SourceLocation
) -> str:
    known = list(names)
    if requested is not None:
        if requested not in known:
            raise location.make_error(
                f"there is no metric {requested!r}. {format_suggestion(requested, known)}"
            )
        return requested
    if primary is not None and primary in known:
        return primary
    if len(known) == 1:
        return known[0]
    if not known:
        raise location.make_error("no trial in these results was graded.")
    raise location.make_error(f"there are several metrics: {', '.join(known)}. Choose one with --metric.")


class ScoreScale:
    """Normalizes scores to 0..1, and records whether any were more than a binary pass or fail."""

    def __init__(self, bounds: tuple[float, float] | None) -> None:
        self._explicit_bounds = bounds
        self.worst, self.best = bounds or (0.0, 1.0)
        if self.worst == self.best or not math.isfinite(self.best - self.worst):
            raise InputError("--scale needs two different numbers, such as 1-5.")
        self.scored = False
        self.applied = False

    def normalize(self, value: float) -> float:
        return (value - self.worst) / (self.best - self.worst)

    def convert_score(self, value: float, location: SourceLocation, description: str) -> float:
        """Normalize `value` to 0..1. If it is out of range, raise an error that names `description`."""
        if isinstance(value, bool):
            return float(value if self.best > self.worst else not value)
        fraction = self.normalize(value)
        if not -_ROUNDING_TOLERANCE <= fraction <= 1 + _ROUNDING_TOLERANCE:
            if self._explicit_bounds:
                raise location.make_error(
                    f"{description} is {value:g}, outside --scale {self.worst:g}-{self.best:g}."
                )
            raise location.make_error(
                f"{description} is {value:g}, outside 0 to 1. "
                "Give the worst and best score with --scale LOW-HIGH."
            )
        self.applied = True
        fraction = 1.0 if fraction > 1 - _ROUNDING_TOLERANCE else max(0.0, fraction)
        self.scored = self.scored or 0 < fraction < 1 or {self.worst, self.best} != {0, 1}
        return fraction


def build_result(score: float | None, reason: str | None = None, **details: Any) -> TrialResult:
    """Return a pass if `score` is 1, an error if it is `None`, and otherwise a failure."""
    if score is None:
        return TrialResult(outcome="error", reason=shorten_text(reason) or "no score was recorded", **details)
    if score == 1:
        return TrialResult(outcome="pass", score=1.0, **details)
    return TrialResult(outcome="fail", score=float(score), reason=shorten_text(reason), **details)


def build_check_result(name: str, passed: bool | None, reason: str | None = None) -> CheckResult:
    if passed is None:
        return CheckResult(name, "error", None, shorten_text(reason))
    return CheckResult(name, "pass", 1.0) if passed else CheckResult(name, "fail", 0.0, shorten_text(reason))


def shorten_text(text: str | None, max_length: int = _MAX_REASON_LENGTH) -> str:
    return truncate_line(text or "", max_length)


def compute_optional_digest(value: Any) -> str | None:
    if value is None:
        return None
    return compute_digest(value.encode() if isinstance(value, str) else encode_canonical_json(value))


def convert_seconds_to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def compute_elapsed_ms(start: datetime | None, end: datetime | None) -> float | None:
    return (end.timestamp() - start.timestamp()) * 1000 if start and end else None
