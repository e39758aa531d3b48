"""Assign trials to shards, and validate that a set of shards forms one run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.pairing import diff_settings
from errorbar.errors import InputError
from errorbar.records.run import Run, TrialResult
from errorbar.records.settings import Shard

_BASELINE_CHANGED_ADVICE = " It may have changed between their start times. Rerun every shard, not just one."


def is_in_shard(shard: Shard, case_index: int, trial_index: int) -> bool:
    """Return whether `shard` runs a trial. A case's trials are spread over the shards."""
    number, shards = shard
    return (case_index + trial_index) % shards == number - 1


def format_shard(shard: Shard) -> str:
    return f"{shard[0]}/{shard[1]}"


def iterate_shard_trials(run: Run, shard: Shard) -> Iterator[TrialResult | None]:
    """Yield the result of each planned trial of `shard`, or `None` for a trial that never ran."""
    for variant, planned_counts in run.planned_trials_of_both_sides.items():
        for case_index, (planned_count, trials) in enumerate(
            zip(planned_counts, run.trials_of_both_sides[variant], strict=True)
        ):
            for index in range(planned_count):
                if is_in_shard(shard, case_index, index):
                    yield trials[index] if index < len(trials) else None


def validate_shard_set(runs: Sequence[Run]) -> None:
    """Raise `InputError` unless `runs` has each shard of one run exactly once, and all are finished."""
    by_shard = defaultdict[Shard, list[Run]](list)
    for run in runs:
        if (shard := run.header.options.shard) is None:
            raise InputError(f"{run.path} is not a shard. Only 'errorbar run --shard I/N' makes one.")
        if differences := _list_differences(runs[0], run):
            advice = _BASELINE_CHANGED_ADVICE if differences == ["the baseline"] else ""
            raise InputError(
                f"{runs[0].path} and {run.path} are not shards of one run. "
                f"They differ in {format_name_list(differences, 5)}.{advice}"
            )
        by_shard[shard].append(run)
    for shard, (run, *duplicates) in by_shard.items():
        if duplicates:
            raise InputError(
                f"the shard {format_shard(shard)} is repeated, in {run.path} and {duplicates[0].path}. "
                "Keep one, and do not choose it by its results."
            )
        if run.base and run.baseline and run.baseline.incomplete:
            raise InputError(
                f"the base of the shard {format_shard(shard)} is invalid: {run.baseline.incomplete}"
            )
        if missing := sum(trial is None for trial in iterate_shard_trials(run, shard)):
            raise build_unfinished_shard_error(run, f"{format_count(missing, 'trial')} never ran")
    shards = next(iter(by_shard))[1]
    if absent := [format_shard((n, shards)) for n in range(1, shards + 1) if (n, shards) not in by_shard]:
        raise InputError(
            f"the run lacks {format_count(len(absent), 'shard')}: {format_name_list(absent, 10)}."
        )


def build_unfinished_shard_error(run: Run, reason: str) -> InputError:
    assert run.header.options.shard
    name = format_shard(run.header.options.shard)
    return InputError(
        f"the shard {name} in {run.path} is unfinished: {reason}. "
        f"Finish it: errorbar run --shard {name} --resume"
    )


def _list_differences(first: Run, second: Run) -> list[str]:
    def get_run_attributes(run: Run) -> dict[str, object]:
        header = run.header
        return {
            "the number of shards": header.options.shard and header.options.shard[1],
            "the suite's name": header.suite,
            "the commit": header.origin.commit,
            "the code": header.origin.code,
            "the version of errorbar": header.errorbar,
            "the cases": (run.cases, header.filtered, header.splits),
            "the variants": [variant.name for variant in header.variants],
            "the repeats": (header.repeat, header.sampling),
            "the seed": header.seed,
            "the gate's settings": (header.gate, header.target_delta),
            "the baseline": None if header.git else run.baseline,
            "the git base": header.git
            and (header.git.commit, header.git.fingerprints, header.git.acceptances),
            "their use of the cache": header.options.cache,
        }

    def get_settings(run: Run) -> dict[str, object]:
        variant_settings = {variant.name: variant.config | variant.harness for variant in run.header.variants}
        return variant_settings | run.header.shared_config

    first_attributes, second_attributes = get_run_attributes(first), get_run_attributes(second)
    names = [name for name in first_attributes if first_attributes[name] != second_attributes[name]]
    names += [setting.name for setting in diff_settings(get_settings(first), get_settings(second))]
    if not names and first.planned_trials_of_both_sides != second.planned_trials_of_both_sides:
        return ["the planned trial counts"]
    return names
