"""Read and write acceptance files, each of which marks one change to named cases as intended."""

import secrets
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from errorbar.errors import InputError
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import read_document
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.git_base import ACCEPTANCE_SUFFIX, Acceptance
from errorbar.records.metric_comparison import METRIC_ID_PATTERN
from errorbar.store.atomic_write import write_atomically
from errorbar.store.git_metadata import run_git
from errorbar.store.git_repository import GitRepository


class _AcceptanceFile(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(pattern=r"\S")]
    cases: tuple[str, ...] = ()
    metrics: tuple[Annotated[str, Meta(pattern=METRIC_ID_PATTERN)], ...] = ()
    id: str = ""
    """Makes the content unique, so that it differs from every earlier acceptance of the same cases."""
    changes: dict[str, str] = {}
    """The digest of the accepted change to each file, by its path in the repository."""

    def __post_init__(self) -> None:
        if not self.cases and not self.metrics:
            raise ValueError("'cases' is missing or empty, and so is 'metrics'")


def get_acceptance_directory(suite_path: Path) -> Path:
    return suite_path.with_suffix(ACCEPTANCE_SUFFIX)


def get_test_suite_path(root: Path) -> Path:
    """Return the path that stands for the suite file of the pytest tests under `root`. It does not exist."""
    return root / "pytest.py"


def write_acceptance(
    suite_path: Path, case_ids: Sequence[str], reason: str, commit: str, metrics: Sequence[str] = ()
) -> Path:
    """Accept the change since `commit` in a new file, which avoids merge conflicts. Return its path."""
    digests = GitRepository.find(suite_path.parent).digest_changes(commit)
    changes = {name: digest for name, digest in digests.items() if f"{ACCEPTANCE_SUFFIX}/" not in name}
    acceptance_id = f"{datetime.now(UTC):%Y-%m-%d}-{secrets.token_hex(3)}"
    path = get_acceptance_directory(suite_path) / f"{acceptance_id}.yaml"
    content = _AcceptanceFile(
        reason=reason, cases=tuple(case_ids), metrics=tuple(metrics), id=acceptance_id, changes=changes
    )
    write_atomically(path, msgspec.yaml.encode(content))
    return path


def read_new_acceptances(
    suite_path: Path, commit: str, changed_names: Collection[str]
) -> tuple[list[Acceptance], list[str]]:
    """Return the acceptances of the change since `commit`, and a note on each that has expired.

    An acceptance expires when the change to a file in `changed_names` is not the one that it recorded.
    """
    if not (paths := _list_new_files(suite_path, commit)):
        return [], []
    repository = GitRepository.find(suite_path.parent)
    digests = repository.digest_changes(commit)
    # An untracked file, such as a report that a CI job wrote, counts only if the acceptance recorded it.
    untracked_names = set(repository.list_untracked_files())
    # A submodule has one digest for all of its files.
    names = {str(path) for name in changed_names for path in (name, *PurePosixPath(name).parents)}
    changes = {name: digest for name, digest in sorted(digests.items()) if name in names}
    acceptances, expired = [], []
    for path in paths:
        content = convert_value(read_document(path), _AcceptanceFile, SourceLocation(path))
        acceptance = Acceptance(
            cases=content.cases,
            metrics=content.metrics,
            reason=content.reason,
            file=f"{path.parent.name}/{path.name}",
        )
        accepted_changes = {name: changes.get(name) for name in untracked_names} | content.changes
        if edited_names := [name for name, digest in changes.items() if accepted_changes.get(name) != digest]:
            expired.append((acceptance, edited_names[0]))
        else:
            acceptances.append(acceptance)
    accepted_ids = {case_id for acceptance in acceptances for case_id in acceptance.cases}
    accepted_metrics = {metric for acceptance in acceptances for metric in acceptance.metrics}
    notes = [
        f"{acceptance.file} has expired, because {name} changed after it was written. Its cases are tested "
        "until you run 'errorbar accept' again."
        for acceptance, name in expired
        if not (accepted_ids.issuperset(acceptance.cases) and accepted_metrics.issuperset(acceptance.metrics))
    ]
    return acceptances, notes


def _list_new_files(suite_path: Path, commit: str) -> list[Path]:
    """Return the suite's acceptance files that `commit` lacks.

    A file is matched by name and by content, so that editing or moving a merged one does not reactivate it.
    """
    directory = get_acceptance_directory(suite_path)
    paths = sorted(directory.glob("*.yaml"))
    if not paths:
        return []
    tree = run_git(directory, "ls-tree", "-rz", "--full-tree", commit)
    hashes = run_git(directory, "hash-object", "--", *(path.name for path in paths))
    if tree is None or hashes is None:
        raise InputError(f"git cannot compare {format_path(directory)} with the commit {commit}.")
    merged_names, merged_hashes = set(), set()
    for entry in filter(None, tree.split("\0")):
        metadata, _, name = entry.partition("\t")
        if ACCEPTANCE_SUFFIX in name and (file := PurePosixPath(name)).parent.suffix == ACCEPTANCE_SUFFIX:
            merged_names.add(file.name)
            merged_hashes.add(metadata.split()[2])
    return [
        path
        for path, blob_hash in zip(paths, hashes.split(), strict=True)
        if path.name not in merged_names and blob_hash not in merged_hashes
    ]
