"""Find the stored gates that tested the same system as a new run."""

from collections.abc import Iterator
from functools import cache
from itertools import islice, takewhile
from typing import Literal

from errorbar.operations.sources import BASELINE
from errorbar.operations.system_fingerprint import (
    compute_system_key,
    has_same_code,
    match_system,
    runs_code,
)
from errorbar.records.run import RunFooter, RunHeader
from errorbar.records.snapshot import Origin, Snapshot, UnchangedSystem
from errorbar.store import StateDirectory

_MAX_SCANNED_RUNS = 50
_MAX_COUNTED_GATES = 10


def find_gate_verdict(
    baseline: Snapshot, current: Snapshot, state_directory: StateDirectory
) -> Literal["pass", "regression"] | None:
    """Return the verdict of the newest conclusive gate of the system of `current`, if there is one.

    A regression counts only if it was against `baseline`, and nothing has been recorded or accepted since.
    """
    for header, end in _iter_gates(current, state_directory):
        if end.verdict == "pass" and not header.filtered:
            return "pass"
        if end.verdict == "regression":
            return (
                "regression" if header.options.against == BASELINE and _is_later(header, baseline) else None
            )
    return None


def detect_unchanged_system(
    baseline: Snapshot, current: Snapshot, state_directory: StateDirectory
) -> UnchangedSystem | None:
    """Count the recent gates against `baseline`, if `current` has the system that it recorded."""
    directory, matches = state_directory.root.parent, set()
    for source in baseline.sources:
        matches.add(match_system(source, baseline, current, directory))
        # A provider's `version` may not have been raised with its code.
        if "changed" in matches or _has_other_code(current, source.origin, state_directory):
            return None
    gates = takewhile(lambda gate: _is_later(gate[0], baseline), _iter_gates(current, state_directory))
    verdicts = [
        end.verdict
        for header, end in gates
        if header.options.against == BASELINE and end.verdict in ("pass", "regression")
    ][:_MAX_COUNTED_GATES]
    return UnchangedSystem(
        run_count=len(verdicts),
        regression_count=verdicts.count("regression"),
        is_verified=matches == {"same"},
    )


def _iter_gates(current: Snapshot, state_directory: StateDirectory) -> Iterator[tuple[RunHeader, RunFooter]]:
    """Yield the finished gates of the settings and code of `current`, newest first."""
    keys = {variant.name: compute_system_key(variant.config) for variant in current.variants}
    has_other_code = cache(lambda origin: _has_other_code(current, origin, state_directory))
    runs = state_directory.iter_runs(current.suite, on_unreadable=lambda _: None)
    for _, header, end in islice(runs, _MAX_SCANNED_RUNS):
        if (
            end
            and header.options.against is not None
            and header.id != current.sources[0].run
            and keys == {variant.name: compute_system_key(variant.config) for variant in header.variants}
            and not has_other_code(header.origin)
        ):
            yield header, end


def _has_other_code(current: Snapshot, origin: Origin, state_directory: StateDirectory) -> bool:
    return any(runs_code(variant.config) for variant in current.variants) and not has_same_code(
        origin, current.sources[0].origin, state_directory.root.parent
    )


def _is_later(header: RunHeader, baseline: Snapshot) -> bool:
    return header.id > max(source.run for source in baseline.sources)
