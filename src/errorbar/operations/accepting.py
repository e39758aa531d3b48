"""Accept an intended change to named cases, and load the acceptances that apply to a run."""

import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.engine import RunMonitor
from errorbar.errors import InputError, format_suggestion
from errorbar.operations.sources import StrPath
from errorbar.parsing.location import SourceLocation
from errorbar.records.git_base import Acceptance
from errorbar.records.metric_comparison import METRIC_ID_PATTERN
from errorbar.records.report import BaselineSummary, Report
from errorbar.records.settings import RunOptions
from errorbar.store import StateDirectory
from errorbar.store.acceptances import get_test_suite_path, read_new_acceptances, write_acceptance
from errorbar.store.git_branches import find_default_branch
from errorbar.store.git_repository import GitRepository
from errorbar.suite import LoadedSuite, find_suite, has_suite, load_suite, read_suite_name
from errorbar.suite.load import load_cases
lazy from errorbar.operations.base_runtime.fingerprints import is_auxiliary_file
lazy from errorbar.operations.baseline_acceptance import (
    list_baseline_cases,
    record_accepted_cases,
    record_accepted_tests,
)

_MAX_SUGGESTION_CANDIDATES = 5000


class AcceptedChange(Struct, frozen=True):
    path: Path | None
    """The acceptance for the gate against git. `None` if only a baseline applies."""
    baseline: BaselineSummary | Report | None = None
    """The suite's updated baseline, or the report of the run that failed to update it."""


def accept_cases(
    case_ids: Sequence[str],
    reason: str,
    *,
    tags: Sequence[str] = (),
    suite: StrPath | None = None,
    options: RunOptions | None = None,
    monitor: RunMonitor | None = None,
    document: dict[str, Any] | None = None,
) -> AcceptedChange:
    """Accept a change to `case_ids` and to the cases with any of `tags`, for git and in the baseline."""
    _validate_reason(reason)
    if not case_ids and not tags:
        raise InputError("name the cases to accept, or select them with --tag.")
    if suite is None and not tags and _are_test_ids(case_ids):
        is_recorded = record_accepted_tests(Path.cwd(), case_ids)
        with contextlib.suppress(*[InputError] if is_recorded else []):
            return AcceptedChange(_write_acceptance(get_test_suite_path(Path.cwd()), case_ids, reason))
        return AcceptedChange(None)
    path, options = find_suite(suite), options or RunOptions()
    cases = load_cases(path) if document is None else load_suite(path, options, None, document).all_cases
    known_tags = {tag for case in cases for tag in case.tags}
    if unknown_tags := [tag for tag in tags if tag not in known_tags]:
        tag = unknown_tags[0]
        raise InputError(f"--tag: no case has the tag {tag!r}. {format_suggestion(tag, known_tags)}")
    git_ids = {case.id for case in cases} | _list_removed_cases(path, document)
    if error := _describe_unknown_case(case_ids, git_ids | list_baseline_cases(path)):
        raise InputError(error)
    case_ids = [*case_ids, *(case.id for case in cases if not set(tags).isdisjoint(case.tags))]
    baseline = record_accepted_cases(path, case_ids, options, monitor or RunMonitor(), document)
    if not isinstance(baseline, Report) and (case_ids := [name for name in case_ids if name in git_ids]):
        # A suite with a baseline needs no git repository or base.
        with contextlib.suppress(*[InputError] if baseline else []):
            return AcceptedChange(_write_acceptance(path, case_ids, reason), baseline)
    return AcceptedChange(None, baseline)


def accept_metrics(metric_ids: Sequence[str], reason: str, *, suite: StrPath | None = None) -> Path:
    """Accept a change in `metric_ids` for the gate against git. Return the path of the acceptance."""
    _validate_reason(reason)
    for metric_id in metric_ids:
        if not re.match(METRIC_ID_PATTERN, metric_id):
            raise InputError(
                f"--metric {metric_id!r} is unknown. Write cost, tokens, latency, macro-F1, score:NAME, "
                "class:NAME or tag:NAME."
            )
    path = find_suite(suite) if suite or has_suite(Path()) else get_test_suite_path(Path.cwd())
    return _write_acceptance(path, (), reason, list(dict.fromkeys(metric_ids)))


def _validate_reason(reason: str) -> None:
    if not reason.strip():
        raise InputError("--reason is empty. State why the change is intended.")


def _write_acceptance(
    suite_path: Path, case_ids: Sequence[str], reason: str, metric_ids: Sequence[str] = ()
) -> Path:
    """Accept the change since the merge base with the ref of the newest run, or with the default branch."""
    directory = suite_path.parent
    repository = GitRepository.find(directory)
    runs = StateDirectory(directory).iter_runs(on_unreadable=lambda _: None)
    ref = next((header.git.ref for _, header, _ in runs if header.git), None) or find_default_branch(
        directory
    )
    if ref is None:
        raise InputError("the base is unknown. Run 'errorbar run --against git:REF' first.")
    commit = repository.find_merge_base(ref)
    return write_acceptance(suite_path, list(dict.fromkeys(case_ids)), reason.strip(), commit, metric_ids)


def _are_test_ids(case_ids: Sequence[str]) -> bool:
    """Return whether `case_ids` are pytest node ids, and not the ids of a suite in the working directory."""
    if not all(".py::" in case_id for case_id in case_ids):
        return False
    return not has_suite(Path()) or {case.id for case in load_cases(find_suite(None))}.isdisjoint(case_ids)


def _list_removed_cases(suite_path: Path, document: dict[str, Any] | None) -> set[str]:
    """Return the ids of the cases that the suite's newest run against git reported as removed."""
    runs = StateDirectory(suite_path.parent).iter_runs(read_suite_name(suite_path, document), lambda _: None)
    return next(({*header.git.suite_changes.removed} for _, header, _ in runs if header.git), set())


def load_current_acceptances(
    suite: LoadedSuite, commit: str, base_case_ids: Collection[str], changed_files: Sequence[str]
) -> tuple[list[Acceptance], list[str]]:
    """Return the acceptances of the change since `commit`, and a note on each that has expired.

    Raise `InputError` if one names a case of neither side.
    """
    system_files = [name for name in changed_files if not is_auxiliary_file(name)]
    acceptances, notes = read_new_acceptances(suite.path, commit, system_files)
    for acceptance in acceptances:
        known_ids = {*base_case_ids, *(case.id for case in suite.all_cases)}
        if error := _describe_unknown_case(acceptance.cases, known_ids):
            raise SourceLocation(suite.path.parent / acceptance.file).get_child("cases").make_error(error)
    return acceptances, notes


def _describe_unknown_case(case_ids: Sequence[str], known_ids: set[str]) -> str | None:
    for case_id in case_ids:
        if case_id not in known_ids:
            candidates = sorted(known_ids)[:_MAX_SUGGESTION_CANDIDATES]
            return f"the suite has no case {case_id!r}. {format_suggestion(case_id, candidates)}"
    return None
