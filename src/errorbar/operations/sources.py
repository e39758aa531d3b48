"""Resolve a results reference to a run: a stored run, a baseline, a download or another tool's files."""

import filecmp
import glob
import os
import secrets
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from errorbar.analysis import build_snapshot, merge_as_repeats, reconstruct_run, record_gate_decisions
from errorbar.errors import InputError, format_suggestion
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.run import CaseDetail, Run
from errorbar.records.server_api import BaselineCriteria
from errorbar.records.snapshot import Snapshot
from errorbar.store import (
    LATEST,
    StateDirectory,
    get_baseline_path,
    is_baseline_file,
    is_run_file,
    read_baseline,
    read_details,
    read_run,
)
from errorbar.store.atomic_write import replace_atomically
from errorbar.store.baselines import BASELINE_SUFFIX
from errorbar.suite import find_suite, read_suite_name
from errorbar.templates import format_as_text
lazy from errorbar.importers import ReadOptions, read_frame, read_results
lazy from errorbar.importers.table.validation import reject_collisions
lazy from errorbar.remote import TeamServerClient

StrPath = str | os.PathLike[str]
ResultsSource = StrPath | Sequence[StrPath] | Any
"""A reference, several that are repeats of each other, or a pandas or polars data frame."""

BASELINE = "baseline"

_DEFAULT_READ_OPTIONS = ReadOptions()


def resolve_state_directory(suite: StrPath | None) -> tuple[StateDirectory, str | None]:
    """Return the state directory of `suite` and its name. The name is `None` for a directory."""
    path = Path(suite or ".")
    return (
        (StateDirectory(path), None)
        if path.is_dir()
        else (StateDirectory(path.parent), read_suite_name(path))
    )


def open_results(
    results: ResultsSource, suite: StrPath | None, read_options: ReadOptions = _DEFAULT_READ_OPTIONS
) -> Run:
    """Load `results` as one run. Globs and commas are expanded, and `SOURCE#NAME` selects a system."""
    if hasattr(results, "columns"):
        return read_frame(results, read_options)
    entries = [results] if isinstance(results, str | os.PathLike) else results
    references = [reference for entry in entries for reference in _expand_reference(os.fspath(entry))]
    runs = [_open_reference(reference, suite, read_options) for reference in references]
    if len({(os.path.realpath(run.path or run.header.id), tuple(run.trials)) for run in runs}) < len(runs):
        raise InputError("the same results are named twice, and would count as two repeats.")
    files = [pair for pair in map(split_reference, references) if Path(pair[0]).is_file()]
    for (first, first_variant), (second, second_variant) in combinations(files, 2):
        if first_variant == second_variant and filecmp.cmp(first, second, shallow=False):
            raise InputError(
                f"{second} is identical to {first}, and a copy is not a repeat. Name only one. "
                "If they are separate runs, put them in one table with a 'trial' column."
            )
    if len(runs) > 1:
        system_names = dict.fromkeys(name for run in runs if len(run.trials) > 1 for name in run.trials)
        reject_collisions("systems", system_names, SourceLocation(", ".join(references)))
    return merge_as_repeats(runs)


def open_snapshot(
    results: ResultsSource, suite: StrPath | None, read_options: ReadOptions = _DEFAULT_READ_OPTIONS
) -> Snapshot:
    """Load only the outcomes of `results`. A baseline file keeps its outcomes grouped by source run."""
    if isinstance(results, str | os.PathLike):
        source, variant = split_reference(os.fspath(results))
        if file := resolve_baseline_reference(source, suite):
            return load_baseline_variant(file, variant, source)
    return build_snapshot(open_results(results, suite, read_options))


def load_baseline_variant(file: Path, variant: str | None, source: str) -> Snapshot:
    baseline = open_baseline(file)
    if variant is None:
        return baseline
    names = select_variant(reconstruct_run(baseline), variant, source).trials
    return replace(
        baseline, variants=tuple(outcomes for outcomes in baseline.variants if outcomes.name in names)
    )


def open_baseline(file: Path) -> Snapshot:
    if not file.exists():
        raise InputError(
            f"there is no baseline {format_path(file)}. Run 'errorbar baseline record', and commit the file."
        )
    return read_baseline(file)


def read_concluded_run(path: Path) -> Run:
    """Read a stored run. Compute the gate decision if an adaptive run was killed before storing it."""
    run = read_run(path)
    if run.rulings is None:
        record_gate_decisions(run)
    return run


def split_reference(reference: str) -> tuple[str, str | None]:
    source, separator, variant = reference.partition("#")
    return (source, variant) if separator and not os.path.lexists(reference) else (reference, None)


def pin_reference(reference: StrPath, suite: StrPath | None) -> str:
    """Return `reference` with `latest` replaced by the id of the current latest run."""
    source, variant = split_reference(os.fspath(reference))
    if source == LATEST:
        state_directory, name = resolve_state_directory(suite)
        source = state_directory.find_run(source, name).stem
    return source if variant is None else f"{source}#{variant}"


def resolve_baseline_reference(reference: str, suite: StrPath | None) -> Path | None:
    if reference == BASELINE:
        return get_baseline_path(find_suite(suite))
    if reference == SERVER_BASELINE:
        path = find_suite(suite)
        return fetch_baseline(StateDirectory(path.parent), read_suite_name(path), None)
    return Path(reference) if is_baseline_file(Path(reference)) else None


def find_run(reference: str, state_directory: StateDirectory, suite: str | None) -> Path:
    return (
        fetch_run(state_directory, reference)
        if reference.startswith(SERVER_PREFIX)
        else state_directory.find_run(reference, suite)
    )


def select_variant(run: Run, variant: str | None, source: str) -> Run:
    if variant is not None:
        if variant not in run.trials:
            raise InputError(f"{source} has no system {variant!r}. {format_suggestion(variant, run.trials)}")
        run.select_variant(variant)
    return run


def _expand_reference(reference: str) -> list[str]:
    source, variant = split_reference(reference)
    if os.path.lexists(source):
        return [reference]
    if "," in source:
        return [
            expanded
            for part in source.split(",")
            for expanded in _expand_reference(part + reference[len(source) :])
        ]
    matches = sorted(glob.glob(source))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return [match if variant is None else f"{match}#{variant}" for match in matches] or [reference]


def _open_reference(reference: str, suite: StrPath | None, read_options: ReadOptions) -> Run:
    source, variant = split_reference(reference)
    if file := resolve_baseline_reference(source, suite):
        return select_variant(reconstruct_run(open_baseline(file)), variant, source)
    state_directory, name = resolve_state_directory(suite)
    path = find_run(source, state_directory, name)
    if not is_run_file(path):
        return select_variant(read_results(path, read_options), variant, source)
    run = read_concluded_run(path)
    if read_options.cluster:
        _cluster_by_var(run, path, read_options.cluster)
    return select_variant(run, variant, source)


def _cluster_by_var(run: Run, path: Path, name: str) -> None:
    variables = {line.id: line.vars for line in read_details(path) if isinstance(line, CaseDetail)}
    if not any(name in case_vars for case_vars in variables.values()):
        known_names = {key for case_vars in variables.values() for key in case_vars}
        raise InputError(
            f"--cluster: no case of {format_path(path)} has the var {name!r}. "
            f"{format_suggestion(name, known_names)}"
        )
    run.cases = [
        replace(case, cluster=format_as_text(variables[case.id].get(name)) or None) for case in run.cases
    ]


SERVER_PREFIX = "server:"
SERVER_BASELINE = f"{SERVER_PREFIX}baseline"


def create_server_client() -> TeamServerClient:
    return TeamServerClient(os.environ)


def fetch_baseline(state_directory: StateDirectory, suite: str, kind: BaselineCriteria | None) -> Path:
    """Download the suite's baseline. It is never cached, so a stale copy cannot hide a server outage."""
    with create_server_client() as client:
        name = compute_digest(encode_canonical_json([suite, kind])) + BASELINE_SUFFIX
        return _download_file(state_directory, name, lambda file: client.download_baseline(suite, kind, file))


def fetch_run(state_directory: StateDirectory, reference: str) -> Path:
    run = reference.removeprefix(SERVER_PREFIX)
    if not run.replace("-", "").isalnum():
        raise InputError(f"{reference!r} names no run. Write server:baseline, or server: and a full run id.")
    with create_server_client() as client:
        return _download_file(state_directory, f"{run}.jsonl", lambda file: client.download_run(run, file))


def _download_file(state_directory: StateDirectory, name: str, download: Callable[[IO[bytes]], None]) -> Path:
    # Kept outside the runs directory, so that a downloaded run cannot become `latest`.
    state_directory.create()
    path = state_directory.root / "fetched" / name
    with (
        replace_atomically(path, path.with_name(f"{secrets.token_hex(8)}.part")) as temp_path,
        temp_path.open("wb") as file,
    ):
        download(file)
    return path
