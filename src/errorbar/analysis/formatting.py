"""Format counts, percentages and differences for messages and reports."""

from collections.abc import Sequence


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_percent(rate: float | None, sign: str = "%") -> str:
    """Format `rate` as a percentage. A rate strictly between 0 and 1 is never rounded to 0 or 100."""
    if rate is None:
        return "unknown"
    return f"{min(max(rate * 100, 0.1), 99.9) if 0 < rate < 1 else rate * 100:.1f}{sign}"


def format_threshold(rate: float) -> str:
    """Format a user-supplied `rate` as a percentage, with up to six significant digits."""
    return f"{rate * 100:.6g}%"


def format_points(change: float) -> str:
    """Format the magnitude of `change` in percentage points. A nonzero bound is never rounded to 0."""
    size = abs(change) * 100
    return f"{size:.1f}" if size >= 0.05 or size < 1e-9 else f"{max(size, 0.001):.1g}"


def format_signed_points(change: float) -> str:
    return ("" if abs(change) < 1e-11 else "−" if change < 0 else "+") + format_points(change)


def format_dollars(amount: float) -> str:
    return (
        f"${amount:,.2f}"
        if amount >= 0.1 or not amount
        else f"${amount:.2g}"
        if amount >= 1e-4
        else "under $0.0001"
    )


def format_cost_per_thousand(cost_usd_per_trial: float) -> str:
    return f"{format_dollars(cost_usd_per_trial * 1000)} per 1,000"


def format_detectable_drop(drop: float, power: float) -> str:
    """Format a minimum detectable drop with its `power`, as both `plan` and a gate's report state it."""
    return (
        f"{format_points(drop)} points: the gate blocks a typical drop of that size "
        f"about {power:.0%} of the time"
    )


def format_name_list(names: Sequence[str], max_names: int = 3) -> str:
    rest = len(names) - max_names
    return ", ".join(names[:max_names]) + (f" and {rest:,} more" if rest > 0 else "")
