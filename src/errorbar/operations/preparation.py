"""Load and validate the suite, its options and any saved outputs before a run's first call."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import fields, replace

from errorbar.errors import InputError
from errorbar.operations.resuming import find_unfinished_run, merge_resume_options
from errorbar.operations.sources import read_concluded_run
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.location import SourceLocation
from errorbar.records.exchange import Response
from errorbar.records.ledger import HOLDOUT
from errorbar.records.run import TrialDetail
from errorbar.records.settings import RunOptions, Shard
from errorbar.store import StateDirectory, is_run_file, read_details
from errorbar.suite import (
    LoadedSuite,
    SavedAnswer,
    SavedAnswers,
    load_suite,
    parse_split_names,
    read_outputs,
    read_suite_name,
)

_OPTION_TYPES = {field.name: field.type for field in fields(RunOptions)}


class RunContext(Struct, frozen=True, kw_only=True):
    """The loaded suite, options and storage locations that are needed to execute a run."""

    suite: LoadedSuite
    options: RunOptions
    """The options as stored in the run header, with paths relative to the suite directory."""
    state_directory: StateDirectory
    resume_path: Path | None
    """The file of the run being resumed, or `None` for a new run."""
    document: dict[str, Any] | None = None
    """The content that replaces the suite's file, if the suite was built in Python."""


def check_options(arguments: Mapping[str, Any]) -> RunOptions:
    """Build `RunOptions` from `arguments`. Raise `InputError` naming the flag of any invalid value."""
    for name, value in arguments.items():
        convert_value(value, _OPTION_TYPES[name], SourceLocation(f"--{name.replace('_', '-')}"))
    return RunOptions(**arguments)


def prepare_run(
    path: Path, options: RunOptions, *, resume: bool = False, document: dict[str, Any] | None = None
) -> RunContext:
    """Load the suite at `path` for a run. If `document` is given, it replaces the file's content."""
    state_directory, resume_path, saved = (
        StateDirectory(path.parent, for_shards=options.shard is not None),
        None,
        None,
    )
    options = replace(options, splits=parse_split_names(options.splits))
    if resume:
        resume_path, header = find_unfinished_run(
            state_directory, read_suite_name(path, document), options.shard
        )
        options = merge_resume_options(header, options, path.parent)
    stored_options = options
    if options.outputs is not None:
        saved, file = load_saved_answers(
            options.outputs, StateDirectory(path.parent), read_suite_name(path, document)
        )
        stored_options = replace(options, outputs=os.path.relpath(file, path.parent))
    suite = load_suite(path, options, saved, document)
    if not suite.cache and options.cache is None:
        stored_options = replace(stored_options, cache="off")
    if options.shard:
        suite = _apply_shard_limits(suite, options.shard)
    return RunContext(
        suite=suite,
        options=stored_options,
        state_directory=state_directory,
        resume_path=resume_path,
        document=document,
    )


def _apply_shard_limits(suite: LoadedSuite, shard: Shard) -> LoadedSuite:
    """Divide the cost and rate limits of `suite` by the shard count. Every case is kept."""
    shard_number, shard_count = shard
    if shard_number > shard_count:
        raise InputError(f"--shard: there is no shard {shard_number} of {shard_count}.")
    if HOLDOUT in suite.splits:
        raise InputError(
            "--shard: the holdout's ledger is a local file, so run it unsharded, or with --scheduler."
        )
    return replace(
        suite,
        max_cost=suite.max_cost and suite.max_cost / shard_count,
        requests_per_minute=suite.requests_per_minute and suite.requests_per_minute / shard_count,
    )


def check_credentials(suite: LoadedSuite) -> None:
    for error in suite.secrets.unset_errors:
        raise error
    for system in suite.systems:
        try:
            system.provider.require_credentials()
            system.provider.check_host()
        except ValueError as error:
            raise system.location.make_error(str(error)) from None


_MISSING_TRIAL_ANSWER = SavedAnswer(response=None, reason="the stored run stopped before this trial")
_REDACTED_ANSWER = SavedAnswer(
    response=None, reason="the stored answer had a secret removed, so it is not the real one"
)


def load_saved_answers(
    reference: str, state_directory: StateDirectory, suite: str
) -> tuple[SavedAnswers, Path]:
    """Return the saved answers that `reference` names, and the path of their file."""
    path = Path(reference)
    if not path.suffix:
        path = state_directory.find_run(reference, suite)
    if not is_run_file(path):
        return read_outputs(path), path
    run = read_concluded_run(path)
    # Only the planned trials: an adaptive gate's reruns would bias the new rates.
    answers_by_variant: dict[str, dict[str, list[SavedAnswer | None]]] = {
        name: {
            case.id: [_MISSING_TRIAL_ANSWER] * count
            for case, count in zip(run.cases, planned_counts, strict=True)
        }
        for name, planned_counts in run.planned_trials.items()
    }
    for line in read_details(path):
        if isinstance(line, TrialDetail) and line.index < len(
            answers := answers_by_variant[line.variant][line.case]
        ):
            answers[line.index] = None if line.regrade else _convert_to_saved_answer(line)
    saved = {
        name: {case: list(filter(None, trials)) for case, trials in cases.items()}
        for name, cases in answers_by_variant.items()
    }
    return saved, path


def _convert_to_saved_answer(trial: TrialDetail) -> SavedAnswer:
    if trial.scrubbed:
        return replace(_REDACTED_ANSWER, failed_attempts=trial.failed_attempts)
    if trial.output is None:
        return SavedAnswer(
            response=None,
            reason=trial.reason,
            failed=trial.outcome == "fail",
            system_error=trial.system_error,
            failed_attempts=trial.failed_attempts,
            messages=trial.messages,
        )
    response = Response(
        trial.output,
        trial.reasoning,
        model=trial.model,
        stop=trial.stop,
        stop_reason=trial.stop_reason,
        tool_calls=trial.tool_calls,
        retrieved=trial.retrieved,
        scores=trial.scores,
        metadata=trial.metadata,
    )
    return SavedAnswer(
        response=response,
        messages=trial.messages,
        latency_ms=trial.latency_ms,
        usage=trial.usage,
        cost_usd=trial.cost_usd,
        turns=trial.turns,
        replayed=True,
        failed_attempts=trial.failed_attempts,
    )
