"""Summarize a shard's results, and merge shards into one stored run."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from errorbar.analysis import build_report, create_sampling_plan, record_gate_decisions
from errorbar.analysis.shards import (
    build_unfinished_shard_error,
    is_in_shard,
    iterate_shard_trials,
    validate_shard_set,
)
from errorbar.engine import RunMonitor
from errorbar.errors import InputError, ServerError
from errorbar.operations.preparation import prepare_run
from errorbar.operations.query import report_results as report_on
from errorbar.operations.resuming import merge_resume_options
from errorbar.operations.run_lifecycle import build_end_line
from errorbar.operations.running import execute_run
from errorbar.operations.sources import SERVER_PREFIX, StrPath, fetch_run, resolve_state_directory
from errorbar.parsing.location import format_path
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.report import BaseReport, Report, VariantReport
from errorbar.records.run import (
    BaselineLine,
    CaseDetail,
    PlannedTrialsLine,
    Run,
    RunHeader,
    RunLine,
    TrialDetail,
)
from errorbar.records.settings import RunOptions
from errorbar.store import RunWriter, StateDirectory, is_run_file, read_details, read_run
from errorbar.store.atomic_write import replace_atomically
from errorbar.store.run_file import read_header_and_footer
from errorbar.suite import LoadedSuite

_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]+")
_WRITE_BATCH_SIZE = 256


class ShardSummary(Struct, frozen=True, kw_only=True):
    passed: int
    failed: int
    errored: int
    missing: int
    first_error: str
    invalidates_run: bool = field(name="spoils_the_run")
    """The shard is incomplete, or its errors alone exceed the whole run's error budget."""


class MergeResult(Struct, frozen=True):
    report: Report
    requested_trials: int = field(name="trials_wanted")
    """The trial count that the adaptive gate requests next. Later rounds may request more."""


def summarize_shard(file: StrPath) -> ShardSummary:
    run = read_run(Path(file))
    assert run.header.options.shard
    trials = list(iterate_shard_trials(run, run.header.options.shard))
    counts = Counter(trial and trial.outcome for trial in trials)
    # The error budget applies per variant, with each case weighted equally.
    error_totals = (
        sum(
            sum(result.outcome == "error" for result in case_trials if result) / planned_count
            for case_trials, planned_count in zip(cases, run.planned_trials[name], strict=True)
        )
        for name, cases in run.trials.items()
    )
    return ShardSummary(
        passed=counts["pass"],
        failed=counts["fail"],
        errored=counts["error"],
        missing=counts[None],
        first_error=next((trial.reason for trial in trials if trial and trial.outcome == "error"), ""),
        invalidates_run=bool(counts[None])
        or bool(run.base and run.baseline and run.baseline.incomplete)
        or max(error_totals) / len(run.cases) > run.header.gate.error_budget * (1 + 1e-9),
    )


def merge_shards(
    files: Sequence[StrPath],
    options: RunOptions | None = None,
    *,
    suite: StrPath | None = None,
    finish: bool = False,
    monitor: RunMonitor | None = None,
) -> MergeResult:
    """Merge the shards in `files` into a stored run and report on it.

    With `finish`, also run the trials that the adaptive gate still requests.
    """
    options, monitor, (state_directory, name) = (
        options or RunOptions(),
        monitor or RunMonitor(),
        resolve_state_directory(suite),
    )
    paths = [path for file in files for path in _list_shard_files(Path(file))]
    shards = [read_run(path) for path in paths]
    validate_shard_set(shards)
    for path, shard in zip(paths, shards, strict=True):
        if not ((header_and_end := read_header_and_footer(path)) and header_and_end[1]):
            raise build_unfinished_shard_error(shard, "its process was killed, or is still running")
    if name not in (None, shards[0].header.suite):
        raise InputError(f"--suite: the shards are of the suite {shards[0].header.suite!r}, not {name!r}.")
    header = _build_merged_header(shards)
    # The merged id is deterministic, so merging the same shards twice does not create a second run.
    if not (merged_path := state_directory.get_run_path(header.id)).exists() and not _try_fetch_merged_run(
        header.id, state_directory, monitor
    ):
        _write_merged_run(header, shards[0], dict(zip(paths, shards, strict=True)), state_directory)
    # Finishing a run against git also stores its history, even if it needs no more trials.
    if finish and (header.git or options.max_calls or _count_requested_trials(read_run(merged_path))):
        file = state_directory.root.parent.absolute() / Path(header.file).name
        if not file.is_file():
            raise InputError(
                f"--finish needs the suite, and there is no {format_path(file)}. Name it with --suite."
            )
        requested = RunOptions(scheduler=options.scheduler, max_calls=options.max_calls)
        run_context = prepare_run(file, merge_resume_options(header, requested, file.parent))
        execute_run(
            replace(
                run_context,
                suite=_subtract_spent_cost(run_context.suite, merged_path),
                resume_path=merged_path,
            ),
            monitor,
        )
    return MergeResult(
        report_on(merged_path, replace(options, max_calls=None), suite=suite),
        _count_requested_trials(read_run(merged_path)),
    )


def _try_fetch_merged_run(run_id: str, state_directory: StateDirectory, monitor: RunMonitor) -> bool:
    """Download the merged run `run_id` from the team server, and return whether that succeeded.

    A retried CI job starts with an empty directory, and must not resample a verdict that already exists.
    """
    try:
        fetch_run(state_directory, SERVER_PREFIX + run_id).replace(state_directory.get_run_path(run_id))
    except InputError, ServerError:
        return False
    monitor.on_notice(f"These shards were merged before. This is the team server's run {run_id}.")
    return True


def _subtract_spent_cost(suite: LoadedSuite, stored: Path) -> LoadedSuite:
    """Subtract the shards' cost from `suite.max_cost`, which covers the shards and `--finish` together."""
    if suite.max_cost is None:
        return suite
    report = report_on(stored)
    sides: list[VariantReport | BaseReport] = [*report.variants, *(report.git.bases if report.git else ())]
    usages = (usage for side in sides for usage in (side.provider, side.judge))
    return replace(suite, max_cost=max(0.0, suite.max_cost - sum(usage.cost_usd or 0 for usage in usages)))


def _list_shard_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(filter(is_run_file, path.rglob("*.jsonl"))):
        return files
    raise InputError(f"there is no shard in {format_path(path)}.")


def _build_merged_header(shards: Sequence[Run]) -> RunHeader:
    headers = sorted((shard.header for shard in shards), key=lambda header: header.id)
    if not _RUN_ID.fullmatch(newest_id := headers[-1].id):
        raise InputError(f"{newest_id!r} is not the id of a run.")
    # The id covers the trials, so a shard resumed to retry errors yields a new merged run.
    trial_digests = sorted(
        compute_digest(encode_canonical_json(shard.trials_of_both_sides)) for shard in shards
    )
    merged_id = (
        newest_id
        + compute_digest(encode_canonical_json([[header.id for header in headers], trial_digests]))[:6]
    )
    hidden_drops = {case_id for header in headers if header.git for case_id in header.git.hidden_drops}
    git = headers[0].git and replace(headers[0].git, hidden_drops=tuple(sorted(hidden_drops)))
    return replace(headers[0], id=merged_id, git=git, options=replace(headers[0].options, shard=None))


def _write_merged_run(
    header: RunHeader, first_shard: Run, shards: dict[Path, Run], state_directory: StateDirectory
) -> None:
    state_directory.create()
    path = state_directory.get_run_path(header.id)
    with replace_atomically(path, path.with_suffix(f".{os.getpid()}.part")) as temp_path:
        with RunWriter(temp_path) as writer:
            lines = _iter_merged_lines(header, first_shard, shards)
            while batch := list(itertools.islice(lines, _WRITE_BATCH_SIZE)):
                writer.write(batch)
        run = read_run(temp_path)
        with RunWriter(temp_path) as writer:
            writer.write([*record_gate_decisions(run), build_end_line(build_report(run, header.gate))])


def _iter_merged_lines(header: RunHeader, first_shard: Run, shards: dict[Path, Run]) -> Iterator[RunLine]:
    yield header
    yield from itertools.takewhile(
        lambda line: isinstance(line, CaseDetail), read_details(next(iter(shards)))
    )
    yield from (
        PlannedTrialsLine(variant=name, trials=planned_counts)
        for name, planned_counts in first_shard.planned_trials_of_both_sides.items()
    )
    if first_shard.history.variants:
        yield first_shard.history
    if first_shard.baseline:
        yield BaselineLine(baseline=first_shard.baseline)
    for path, run in shards.items():
        shard = run.header.options.shard
        assert shard
        for line in read_details(path):
            if isinstance(line, TrialDetail):
                if not is_in_shard(shard, run.case_indices[line.case], line.index):
                    raise InputError(
                        f"{format_path(path)} has a trial of {line.case!r} that is another shard's."
                    )
                yield line


def _count_requested_trials(run: Run) -> int:
    return sum(
        max(0, requested_count - sum(trial is not None for trial in trials))
        for name, counts in create_sampling_plan(run)(run).items()
        for requested_count, trials in zip(counts, run.trials_of_both_sides[name], strict=True)
    )
