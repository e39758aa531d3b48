"""Read from an earlier run how many model calls an app makes per request, and what they cost."""

import contextlib
from collections import defaultdict
from itertools import islice

from msgspec import Struct
from msgspec.structs import asdict

from errorbar.errors import InputError
from errorbar.records.exchange import Usage
from errorbar.records.git_base import BASE_SUFFIX
from errorbar.records.run import TrialDetail
from errorbar.records.trace import sum_calls
from errorbar.store import StateDirectory, read_details
from errorbar.suite import ConfiguredSystem, LoadedSuite

_MAX_SAMPLED_TRIALS = 500


class MeasuredUsage(Struct, frozen=True):
    """The means per call to the app."""

    model_calls: float
    usage: Usage | None
    cost_usd: float | None


def read_measured_usage(suite: LoadedSuite, state_directory: StateDirectory) -> dict[str, MeasuredUsage]:
    """Return the usage of each variant whose model calls were captured in the suite's latest finished run."""
    apps = [
        variant
        for variant in suite.variants
        if isinstance(source := variant.source, ConfiguredSystem)
        and source.provider.capture
        and not source.provider.is_model
    ]
    runs = state_directory.iter_runs(suite.name, on_unreadable=lambda _: None) if apps else iter(())
    if (path := next((path for path, _, footer in runs if footer), None)) is None:
        return {}
    trials: dict[str, list[TrialDetail]] = defaultdict(list)
    with contextlib.suppress(InputError, OSError):
        lines = (line for line in read_details(path) if isinstance(line, TrialDetail))
        for trial in islice(lines, _MAX_SAMPLED_TRIALS):
            if trial.digest:
                trials[trial.variant].append(trial)
    measured = {
        name: _compute_means(samples)
        for name, samples in trials.items()
        if any(trial.trace for trial in samples)
    }
    # A git base that has not run yet is assumed to be like its head.
    return {
        variant.name: usage
        for variant in apps
        if (usage := measured.get(variant.name) or measured.get(variant.name.removesuffix(BASE_SUFFIX)))
    }


def _compute_means(trials: list[TrialDetail]) -> MeasuredUsage:
    request_count = sum(len(trial.turns) or 1 for trial in trials)
    totals = sum_calls(call for trial in trials for call in trial.trace)
    counts = asdict(totals.usage or Usage())
    return MeasuredUsage(
        totals.calls / request_count,
        Usage(**{name: count and round(count / request_count) for name, count in counts.items()}),
        totals.cost_usd and totals.cost_usd / request_count,
    )
