"""Print Markdown tables and collect the missed targets."""

from dataclasses import dataclass, field
from math import sqrt
from zlib import crc32

# Standard errors beyond which a miss is significant, corrected for about 100 metrics.
SIGNIFICANT_MISS_Z = 3.5


@dataclass
class BenchmarkReport:
    replicates: int
    quick: bool
    misses: list[str] = field(default_factory=list)
    has_significant_miss: bool = False

    def print_header(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.print_row(*columns)
        print("|---" * len(columns) + "|")

    def print_row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    def check_target(
        self, label: str, value: float, standard_error: float, *, maximum: float = 1e9, minimum: float = 0
    ) -> None:
        if not minimum <= value <= maximum:
            target = f"at most {maximum:g}" if value > maximum else f"at least {minimum:g}"
            self.misses.append(f"{label}: {value:.3f} (standard error {standard_error:.3f}), wanted {target}")
            self.has_significant_miss |= (
                max(value - maximum, minimum - value) > SIGNIFICANT_MISS_Z * standard_error
            )

    def check_fraction(
        self, label: str, fraction: float, *, maximum: float = 1, minimum: float = 0, sample_size: int = 0
    ) -> None:
        target = minimum or maximum
        self.check_target(
            label,
            fraction,
            sqrt(target * (1 - target) / (sample_size or self.replicates)),
            maximum=maximum,
            minimum=minimum,
        )


def derive_seed(*labels: object) -> int:
    """Return a seed for `labels`, so that a result does not depend on which other sections run."""
    return crc32(" ".join(map(str, labels)).encode())


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}%"
