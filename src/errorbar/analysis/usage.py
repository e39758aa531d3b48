"""Total a variant's calls, tokens, cost and latency."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from errorbar.records.exchange import Usage
from errorbar.records.report import LatencySummary, UsageTotals
from errorbar.records.run import TrialResult
from errorbar.records.trace import CallTotals

ResultCounts = Counter[TrialResult]


_BilledAttempts = list[tuple[Usage | None, float | None, int]]


def sum_provider_usage(results: ResultCounts) -> UsageTotals:
    attempts = _expand_attempts(results)
    # For a system whose model calls are captured, an attempt without any has spent no tokens.
    is_captured = any(attempt.model_calls is not None for attempt in attempts)
    answered = (
        attempt
        for attempt in attempts
        if attempt.calls
        and (attempt.usage or attempt.cost_usd or (attempt.model_calls if is_captured else attempt.digest))
    )
    billed = [(attempt.usage, attempt.cost_usd, attempts[attempt]) for attempt in answered]
    calls = _sum_field(attempts, "model_calls" if is_captured else "calls")
    return _build_usage_totals(calls, _sum_field(results, "replayed"), billed)


def sum_unattributed_calls(results: Iterable[TrialResult]) -> CallTotals | None:
    totals = None
    for result in results:
        for attempt in result.bills or (result,):
            if attempt.unattributed:
                totals = attempt.unattributed + totals
    return totals


def sum_judge_usage(results: ResultCounts) -> UsageTotals:
    attempts = _expand_attempts(results)
    billed = [
        (attempt.judge_usage, attempt.judge_cost_usd, frequency)
        for attempt, frequency in attempts.items()
        if attempt.judge_calls
    ]
    return _build_usage_totals(
        _sum_field(attempts, "judge_calls"), _sum_field(results, "judge_replays"), billed
    )


def compute_tokens_per_trial(results: ResultCounts) -> float | None:
    """Return the mean tokens per graded trial, including replayed ones, or `None` if any is unknown."""
    return _compute_weighted_mean(
        (_count_tokens(result.usage), frequency)
        for result, frequency in results.items()
        if result.outcome != "error"
    )


def compute_cost_per_trial(results: ResultCounts) -> float | None:
    return _compute_weighted_mean(
        (result.cost_usd, frequency) for result, frequency in results.items() if result.outcome != "error"
    )


def summarize_latency(results: ResultCounts) -> LatencySummary | None:
    times_ms = sorted(
        result.latency_ms
        for result, frequency in results.items()
        if result.latency_ms is not None
        for _ in range(frequency)
    )
    return (
        LatencySummary(times_ms[len(times_ms) // 2], times_ms[len(times_ms) * 95 // 100])
        if times_ms
        else None
    )


def _expand_attempts(results: ResultCounts) -> ResultCounts:
    if not any(result.bills for result in results):
        return results
    return Counter(attempt for result in results.elements() for attempt in result.bills or (result,))


def _sum_field(results: ResultCounts, name: str) -> int:
    return sum((getattr(result, name) or 0) * frequency for result, frequency in results.items())


def _count_tokens(usage: Usage | None) -> int | None:
    if usage is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens


def _compute_weighted_mean(weighted: Iterable[tuple[float | None, int]]) -> float | None:
    amounts = list(weighted)
    total, count = _sum_amounts(amounts), sum(frequency for _, frequency in amounts)
    return total / count if count and total is not None else None


def _sum_amounts(amounts: Iterable[tuple[Any, int]]) -> Any:
    """Return the sum of each amount times its frequency, or `None` if an amount is unknown.

    Equal amounts are merged and sorted, so that rounding does not depend on how the results are grouped.
    """
    frequencies = Counter[Any]()
    for amount, frequency in amounts:
        frequencies[amount] += frequency
    if None in frequencies:
        return None
    return sum(amount * frequency for amount, frequency in sorted(frequencies.items()))


def _build_usage_totals(calls: int, replayed: int, billed_attempts: _BilledAttempts) -> UsageTotals:
    return UsageTotals(
        calls=calls,
        replayed=replayed,
        input_tokens=_sum_amounts(
            [(usage and usage.input_tokens, frequency) for usage, _, frequency in billed_attempts]
        ),
        output_tokens=_sum_amounts(
            [(usage and usage.output_tokens, frequency) for usage, _, frequency in billed_attempts]
        ),
        cost_usd=_sum_amounts([(cost, frequency) for _, cost, frequency in billed_attempts]),
    )
