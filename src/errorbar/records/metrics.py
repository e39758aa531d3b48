"""The per-trial numbers that a comparison tests beside the pass rate, stored as one column per key."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from zlib import crc32

if TYPE_CHECKING:
    from errorbar.records.run import TrialResult

COST, TOKENS, LATENCY = "cost", "tokens", "latency"
CACHE_HIT = "cache_hit"
"""The fraction of a trial's input tokens that the vendor's prompt cache served. Absent if it is 0."""
CLASS_PREFIX = "class:"
"""The prefix of an expected class. Its value is 0 if the prediction is correct, else `encode_label` of it."""

type Column = tuple[float | None, ...]
type MetricColumns = dict[str, Column]
"""By key, one value for each trial of a case. A named score has the key `DIRECTION:NAME`."""


def encode_label(label: str) -> int:
    """Return a positive checksum of `label`. A predicted label is model output, which no baseline stores."""
    return crc32(label.encode(errors="surrogatepass")) + 1


def extract_metrics(result: TrialResult) -> dict[str, float]:
    """Return the known values of one trial, by key. An ungraded trial has none."""
    values: dict[str, float] = {}
    if result.outcome == "error":
        return values
    if result.cost_usd is not None:
        values[COST] = _round_significant(result.cost_usd)
    if (usage := result.usage) and usage.input_tokens is not None and usage.output_tokens is not None:
        values[TOKENS] = usage.input_tokens + usage.output_tokens
        if usage.cached_tokens and usage.input_tokens > 0:
            values[CACHE_HIT] = round(min(1.0, usage.cached_tokens / usage.input_tokens), 2)
    if (latency_ms := result.live_latency_ms) is not None and not result.replayed:
        values[LATENCY] = round(latency_ms, 0)
    directions: dict[str, str] = {}
    for check in result.checks:
        if score := check.named_score:
            # Separate checks of a minimum and a maximum are a range, in which no direction is better.
            if (better := directions.setdefault(score.name, score.better)) != score.better:
                values.pop(f"{better}:{score.name}", None)
                better = directions[score.name] = "neither"
            values[f"{better}:{score.name}"] = _round_significant(score.value)
    if result.labels:
        expected, predicted = result.labels
        values[CLASS_PREFIX + expected] = 0 if predicted == expected else encode_label(predicted)
    return values


def _round_significant(value: float) -> float:
    return float(f"{value:.6g}")


def build_columns(trials: Sequence[Mapping[str, float]]) -> MetricColumns | None:
    """Transpose the values of a case's `trials`. Return `None` if there are no values."""
    keys = {key: None for values in trials for key in values}
    return {key: tuple([values.get(key) for values in trials]) for key in keys} or None


def concatenate_columns(
    first: MetricColumns | None, first_count: int, second: MetricColumns | None, second_count: int
) -> MetricColumns | None:
    """Join the columns of two sets of trials of one case. The counts are their numbers of trials."""
    first, second = first or {}, second or {}
    return {
        key: first.get(key, (None,) * first_count) + second.get(key, (None,) * second_count)
        for key in first | second
    } or None


def compress_columns(columns: MetricColumns | None) -> dict[str, float | Column] | None:
    """Replace each constant column with its value, and sort the keys."""
    return {
        key: column[0] if column[0] is not None and len(set(column)) == 1 else column
        for key, column in sorted((columns or {}).items())
    } or None


def expand_columns(stored: Mapping[str, float | Column] | None, trial_count: int) -> MetricColumns | None:
    """Invert `compress_columns`."""
    return {
        key: column if isinstance(column, tuple) else (column,) * trial_count
        for key, column in (stored or {}).items()
    } or None
