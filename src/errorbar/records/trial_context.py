"""The information that a repeated pytest test receives about its current trial."""

from dataclasses import dataclass


@dataclass(slots=True)
class Trial:
    """The value of the `errorbar_trial` fixture."""

    index: int
    """The zero-based index of this repeat of the test."""
    seed: int | None
    """This trial's seed, derived from `--errorbar-seed`. `None` without that option."""
    output: object = None
    """Assign the system's output to store it for `errorbar show`."""
