"""Start the base system on a Dask worker, from the worker's own clone."""

import contextlib
import filecmp
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from errorbar.errors import InputError
from errorbar.operations.base_system import BaseSystem, open_base_system
from errorbar.records.settings import RunOptions
from errorbar.store.acceptances import get_acceptance_directory
from errorbar.store.git_repository import GitRepository
from errorbar.suite import LoadedSuite


@contextlib.contextmanager
def open_worker_base(suite: LoadedSuite, options: RunOptions, commit: str) -> Iterator[BaseSystem]:
    """Start the system at the client's merge base `commit`, whatever the worker's own refs name."""
    try:
        repository = GitRepository.find(suite.path.parent)
        has_commit = repository.find_merge_base(commit) == commit
    except InputError:
        has_commit = False
    if not has_commit:
        raise InputError(
            f"it needs a git clone whose HEAD descends from the merge base {commit[:12]}, to run the base."
        )
    excluded_paths = [get_acceptance_directory(suite.path)]
    with open_base_system(suite, commit, options, excluded_paths=excluded_paths) as base:
        if path := _find_external_copy(repository.root, base.changed_files):
            raise InputError(
                f"it imports {path}, a copy of head's file outside its clone {repository.root}, so the base "
                "would run head's code. Point its editable install or PYTHONPATH at its own clone."
            )
        yield base


def _find_external_copy(root: Path, changed_names: Iterable[str]) -> Path | None:
    """Return an importable copy of a changed file in another checkout, which the import guard allows.

    A worker with its own directory may share the client's environment. The guard covers site-packages.
    """
    for name in changed_names:
        if not ((head_path := root / name).is_file() and head_path.stat().st_size):
            continue
        parts = PurePosixPath(name).parts
        for index, part in enumerate(parts):
            for location in _list_module_locations(part.removesuffix(".py")):
                path = Path(location, *parts[index + 1 :]).resolve()
                is_guarded = path.is_relative_to(root) or "site-packages" in path.parts
                if not is_guarded and path.is_file() and filecmp.cmp(path, head_path, shallow=False):
                    return path
    return None


def _list_module_locations(name: str) -> list[str]:
    """Return the directories of the top-level package `name`, or the file of that module."""
    with contextlib.suppress(ValueError):  # A loaded module may have no spec.
        if name.isidentifier() and (spec := importlib.util.find_spec(name)):
            return list(spec.submodule_search_locations or filter(None, [spec.origin]))
    return []
