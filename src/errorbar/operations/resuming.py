"""Find the run that `--resume` continues, and verify that its suite and options are unchanged."""

import os
from pathlib import Path
from typing import Any

from msgspec import structs

from errorbar.analysis import diff_settings
from errorbar.analysis.shards import format_shard
from errorbar.engine import TrialKey
from errorbar.engine.attribution import is_app_config, is_retryable
from errorbar.errors import InputError
from errorbar.operations.system_fingerprint import has_code_changed
from errorbar.records.run import Run, RunHeader, TrialDetail
from errorbar.records.settings import RunOptions, Shard
from errorbar.store import RunWriter, StateDirectory, read_details
from errorbar.store.run_file import read_header_and_footer
from errorbar.suite import LoadedSuite

# These options affect only how trials are executed, so a resumed run may override them.
_OVERRIDABLE_OPTIONS = (
    "concurrency",
    "cache",
    "grader_cache",
    "use",
    "grader",
    "embedder",
    "outputs",
    "max_cost",
    "requests_per_minute",
    "resend",
    "scheduler",
    "accept_spent_holdout",
)

FINAL_ERRORS_ADVICE = (
    "The run's errors are final: --resume retries only infrastructure errors. "
    "Fix the cause and start a new run. To grade crashes and timeouts as failures, set "
    "'count_as_failure: [crash, timeout]' on the provider. To allow a share of errors, set the gate's "
    "'error_budget'."
)


def find_unfinished_run(
    state_directory: StateDirectory, suite: str, shard: Shard | None = None
) -> tuple[Path, RunHeader]:
    """Find the suite's newest incomplete or errored run, skipping complete filtered runs and regradings.

    If there is none, return the newest run, for which resuming only repeats the report.
    """
    newest = None
    for path, header, end in state_directory.iter_runs(suite):
        if header.options.shard != shard:
            continue
        if end is None or not end.complete or end.errored:
            return path, header
        newest = newest or (path, header)
        if not (header.filtered or header.options.outputs):
            break
    if newest is None:
        description = f"shard {format_shard(shard)}" if shard else "run"
        raise InputError(
            f"--resume: the suite {suite!r} has no {description} yet. Start one without --resume."
        )
    return newest


def is_resumable(path: Path) -> bool:
    """Return whether the run has missing trials, or errors that `--resume` retries."""
    header, end = read_header_and_footer(path) or (None, None)
    if header is None or end is None or not end.complete:
        return True
    return end.errored > 0 and _has_retryable_errors(path, header)


def _has_retryable_errors(path: Path, header: RunHeader) -> bool:
    variants = header.variants + header.base_variants
    app_variants = {variant.name for variant in variants if is_app_config(variant.config)}
    retryable: set[TrialKey] = set()
    for line in read_details(path):
        if isinstance(line, TrialDetail):
            trial_key = (line.variant, line.case, line.index)
            if is_retryable(line, is_app=line.variant in app_variants, has_answer=not line.scrubbed):
                retryable.add(trial_key)
            else:
                retryable.discard(trial_key)
    return bool(retryable)


def has_final_errors(path: Path, *, is_finished: bool = False) -> bool:
    """Return whether all errors of the run are non-retryable, and it is finished or has no graded trial.

    `is_finished` is for a shard, whose file does not mark the whole run as complete.
    """
    header, end = read_header_and_footer(path) or (None, None)
    if header is None or end is None or not end.errored:
        return False
    is_stopped_by_errors = not (end.passed or end.failed)
    return (is_finished or end.complete or is_stopped_by_errors) and not _has_retryable_errors(path, header)


def increase_max_calls(run: Run, max_calls: int | None, writer: RunWriter) -> str | None:
    """Store a higher `max_calls` for a resumed run. Return a notice if the increase cannot be applied."""
    header = run.header
    if max_calls is None or header.gate.max_calls is None or max_calls <= header.gate.max_calls:
        return None
    if header.options.shard:
        return "max_calls is not raised for one shard. Give --max-calls to 'merge --finish'."
    _, end = read_header_and_footer(writer.path) or (None, None)
    if end and end.verdict in ("pass", "regression"):
        # max_calls determines how alpha is split between looks, so changing it could reverse a verdict.
        return f"max_calls is not raised: the run {header.id} already has the verdict {end.verdict}."
    run.header = structs.replace(header, gate=structs.replace(header.gate, max_calls=max_calls))
    writer.write([run.header])
    return None


def format_resume_notice(path: Path, header: RunHeader) -> str:
    """Name the resumed run, to distinguish it from a later run that was killed before writing a file."""
    if is_resumable(path):
        return f"Resuming the run {header.id}."
    return f"No run is unfinished. This is the run {header.id} again, which began at {header.started}."


def merge_resume_options(header: RunHeader, requested: RunOptions, suite_directory: Path) -> RunOptions:
    """Merge `requested` into the stored options. Raise `InputError` if a non-overridable option differs."""
    stored, defaults = header.options, RunOptions()
    if stored.outputs:
        stored = structs.replace(stored, outputs=os.path.normpath(suite_directory / stored.outputs))
    changes = {
        name: value for name, value in structs.asdict(requested).items() if value != getattr(defaults, name)
    }
    for name, value in changes.items():
        stored_value = getattr(stored, name)
        effective = getattr(header.gate, name, getattr(header, name, stored_value))
        if name == "max_calls" and effective is not None and value > effective:
            stored = structs.replace(stored, max_calls=value)
        elif name not in _OVERRIDABLE_OPTIONS and value not in (stored_value, effective):
            raise InputError(
                f"--resume: the run {header.id} has {name} = {effective!r}, not {value!r}. "
                "Leave the flag out to finish that run, or start a new one without --resume."
            )
    return structs.replace(
        stored, **{name: changes[name] for name in _OVERRIDABLE_OPTIONS if name in changes}
    )


def check_suite_unchanged(stored: Run, current: Run, suite: LoadedSuite) -> None:
    """Raise `InputError` if resuming `stored` with the current suite would mix two systems in one run."""

    def get_settings(run: Run) -> dict[str, object]:
        header = run.header
        configs = {variant.name: get_identifying_settings(variant.config) for variant in header.variants}
        return configs | header.shared_config | {"repeat": header.repeat, "seed": header.seed}

    changes = [setting.name for setting in diff_settings(get_settings(stored), get_settings(current))]
    before, after = (
        {case.id: (case.fingerprint, case.cluster, case.split) for case in run.cases}
        for run in (stored, current)
    )
    changes += [f"case {name!r}" for name in before | after if before.get(name) != after.get(name)]
    if has_code_changed(suite, stored.header.origin):
        changes.append(f"the code, which was at {stored.header.origin.version}")
    if changes:
        raise InputError(
            f"--resume: the suite has changed since the run {stored.header.id} began "
            f"({', '.join(changes[:5])}). Undo that to finish the run, or start a new one without --resume."
        )


def get_identifying_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without the `outputs` reference. Saved answers are identified by their digest."""
    return {name: value for name, value in config.items() if name != "outputs"}


def read_ungraded_answers(path: Path) -> dict[TrialKey, TrialDetail]:
    """Read the trials that have an output but no grade. Resuming regrades them without a provider call."""
    answers = {}
    for line in read_details(path):
        if isinstance(line, TrialDetail):
            trial_key = (line.variant, line.case, line.index)
            if line.outcome == "error" and line.output is not None and not line.scrubbed:
                answers[trial_key] = line
            else:
                answers.pop(trial_key, None)
    return answers
