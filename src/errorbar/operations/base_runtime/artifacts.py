"""Detect a base that used something that may be built from head's sources, from the files that it read.

Reads are observed through the access times of the base's files, which works for programs in any language.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import msgspec
from msgspec import Struct

from errorbar.operations.base_runtime.checkout import SOURCE_SUFFIXES, TreeMapping, is_code_file
from errorbar.operations.base_runtime.fingerprints import is_auxiliary_file
from errorbar.operations.base_runtime.ignored_digests import IgnoredFile
from errorbar.operations.base_runtime.variables import find_words
from errorbar.store import StateDirectory
from errorbar.store.atomic_write import write_atomically
from errorbar.store.git_repository import GitRepository

_BUILD_SCRIPT_PATHSPECS = (*(f"*{suffix}" for suffix in SOURCE_SUFFIXES), "*Makefile", "*justfile")
_MAX_SCANNED_BYTES = 2**20
_NS_PER_S = 10**9
_OBSERVATIONS_NAME = "base-reads.msgpack"


class _Observations(Struct, frozen=True):
    """What the runs without a history saw. A run with one may not call the base at all."""

    read_names: set[bytes] = set()
    first_seen_ns: dict[str, int] = {}
    """The time of the first such run with each ignored file, by its digest."""


class ReadMonitor:
    """Finds which of the files `names` under `root` were read."""

    def __init__(self, root: Path, names: Iterable[str], probe_path: Path) -> None:
        self._root, self._names = root, list(names)
        probe_path.write_text("probe")
        os.utime(probe_path, (0, probe_path.stat().st_mtime))
        probe_path.read_text()
        self.is_supported = probe_path.stat().st_atime_ns != 0
        """False on a file system that is mounted with `noatime`."""
        self.take_read_names()

    def take_read_names(self) -> set[str]:
        """Return the files that were read or replaced since the last call."""
        read_names = set()
        for name in self._names:
            path = f"{self._root}/{name}"
            with contextlib.suppress(OSError):
                if (status := os.lstat(path)).st_atime_ns:
                    read_names.add(name)
                    os.utime(path, ns=(0, status.st_mtime_ns), follow_symlinks=False)
        return read_names


class ArtifactCheck:
    """Compares what the base read with head's changes and with the ignored files that it got from head."""

    def __init__(
        self,
        mapping: TreeMapping,
        commit: str,
        tracked_names: Collection[str],
        changed_names: Sequence[str],
        artifacts: Mapping[str, IgnoredFile],
        suite_path: Path,
    ) -> None:
        """`tracked_names` are the base's files, and `artifacts` the copies of head's ignored files."""
        self._mapping, self._commit, self._suite_path = mapping, commit, suite_path
        self._repository, self._tracked_names = GitRepository(mapping.head_root), tracked_names
        self._changed_names = [name for name in changed_names if not is_auxiliary_file(name)]
        self._artifacts = artifacts
        monitored_names = [*tracked_names, *artifacts] if self._changed_names or artifacts else []
        self._monitor = ReadMonitor(mapping.base_root, monitored_names, mapping.base_root.with_name(".probe"))
        self._load_reads, self._trial_reads = set[str](), set[str]()

    def mark_loaded(self) -> None:
        """Attribute the reads so far to loading the suite, and later ones to trials."""
        self._load_reads = self._monitor.take_read_names()

    def _list_read_names(self) -> set[str]:
        self._trial_reads |= self._monitor.take_read_names()
        if self._monitor.is_supported:
            return self._load_reads | self._trial_reads
        return {*self._artifacts, *(name for name in self._tracked_names if name.endswith(".py"))}

    def find_external_system(self) -> str | None:
        """Return why commands that read no file of the base cannot be trusted, or `None`."""
        self._list_read_names()
        sources = [name for name in self._changed_names if name.endswith(SOURCE_SUFFIXES)]
        sources = [name for name in sources if name not in self._load_reads]
        if self._trial_reads or not sources or not self._monitor.is_supported:
            return None
        return (
            f"{sources[0]} changed, and the base's command read no file of the base, so it may run a program "
            "or a service that is built from head. Build the base's under 'base: {setup: ...}' in the suite, "
            "or write 'setup: []' if the command does not depend on this repository."
        )

    def find_rebuilt_artifact(self, *, has_history: bool = False) -> str | None:
        """Return why an ignored file that the base reads may contain head's change, or `None`.

        `has_history` shows that an earlier valid run of this base had the same ignored files.
        """
        if not self._artifacts:
            return None
        observations = self._update_observations(has_history=has_history)
        # The few trials beside another machine's history do not show which files the system uses.
        if has_history and not observations.read_names:
            return None
        read_names = self._list_read_names()
        if has_history:
            read_names |= set(map(os.fsdecode, observations.read_names))
        artifacts = [name for name in self._artifacts if name in read_names]
        if not (artifacts and self._changed_names):
            return None
        unused_names = self._list_unused_changes(read_names)
        edit_times = self._find_edit_times()
        for artifact in sorted(artifacts, key=lambda name: -self._artifacts[name].built_ns):
            built_ns = self._artifacts[artifact].built_ns
            is_code = is_code_file(self._mapping.head_root / artifact)
            # A history clears the file only if it began elsewhere or before the change.
            first_seen_ns = observations.first_seen_ns.get(self._artifacts[artifact].digest or "", 0)
            candidates = [
                name
                for name, (earliest_ns, latest_ns) in edit_times.items()
                if (earliest_ns <= built_ns and (not has_history or latest_ns <= first_seen_ns))
                # Compiled code that is older than its source does not test the change either.
                or (is_code and name.endswith(SOURCE_SUFFIXES) and built_ns < self._get_head_mtime(name))
            ]
            sources = [name for name in candidates if name in unused_names]
            if sources := sources or self._select_build_inputs(artifact, candidates, read_names):
                return (
                    f"it read head's copy of the ignored file {artifact}, which may be built from the "
                    f"changed file {sources[0]}. Rebuild it under 'base: {{setup: ...}}' in the suite. "
                    "If it is not built from tracked files, list it in 'base.independent_files'."
                )
        return None

    def _update_observations(self, *, has_history: bool) -> _Observations:
        """Return the stored observations, to which a run without a history adds its own."""
        path, stored = StateDirectory(self._suite_path.parent).root / _OBSERVATIONS_NAME, _Observations()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            stored = msgspec.msgpack.decode(path.read_bytes(), type=_Observations)
        if has_history:
            return stored
        digests = [file.digest or "" for file in self._artifacts.values()]
        now_ns = time.time_ns()
        observations = _Observations(
            stored.read_names.union(map(os.fsencode, self._list_read_names())),
            {digest: stored.first_seen_ns.get(digest, now_ns) for digest in digests},
        )
        write_atomically(path, msgspec.msgpack.encode(observations))
        return observations

    def _list_unused_changes(self, read_names: set[str]) -> set[str]:
        """Return the changed files that neither side reads directly, so that only a build can use them."""
        read_kinds = {_get_kind(name) for name in read_names if not name.endswith(SOURCE_SUFFIXES)}
        unused_names = {
            name
            for name in self._changed_names
            if name not in read_names and (name in self._tracked_names or _get_kind(name) not in read_kinds)
        }
        # Head reads the files that its edits to a file in use refer to.
        suite_name = os.path.relpath(self._suite_path, self._mapping.head_root)
        pending = [name for name in self._changed_names if name not in unused_names]
        pending = [suite_name, *(name for name in pending if name.endswith(SOURCE_SUFFIXES))]
        while pending:
            name = pending.pop()
            new_words = _read_words(self._mapping.head_root / name)
            new_words -= find_words(self._repository.read_file(self._commit, name))
            used_names = {other for other in unused_names if _get_module_words(other) & new_words}
            unused_names -= used_names
            pending += [other for other in used_names if other.endswith(SOURCE_SUFFIXES)]
        return unused_names

    def _select_build_inputs(self, artifact: str, names: Sequence[str], read_names: set[str]) -> list[str]:
        """Return the files in `names` that are named by a script that names `artifact` and did not run."""
        if not names:
            return []
        path = PurePosixPath(artifact)
        scripts = self._repository.find_files_containing([path.name], _BUILD_SCRIPT_PATHSPECS)
        words = set[bytes]().union(
            *(
                _read_words(self._mapping.head_root / script)
                for script in scripts
                if script in self._tracked_names and not (script in read_names or is_auxiliary_file(script))
            )
        )
        return [name for name in names if any(item and item <= words for item in _list_names(name))]

    def _find_edit_times(self) -> dict[str, tuple[int, int]]:
        """Return the earliest and the latest time, in ns, at which head may have first changed each file."""
        base_s, first_commits_s = self._repository.read_change_times(self._commit)
        edit_times = {}
        for name in self._changed_names:
            mtime_ns, commit_s = self._get_head_mtime(name), first_commits_s.get(name)
            edit_times[name] = (mtime_ns, mtime_ns)
            # A checkout or a later edit has overwritten the time of the first edit.
            if commit_s is not None and mtime_ns >= (commit_s + 1) * _NS_PER_S:
                edit_times[name] = (min(base_s, commit_s) * _NS_PER_S, commit_s * _NS_PER_S)
        return edit_times

    def _get_head_mtime(self, name: str) -> int:
        """Return the mtime of head's file `name` or, if it was deleted, of its nearest directory."""
        path = self._mapping.head_root / name
        return next(item for item in (path, *path.parents) if item.exists()).stat().st_mtime_ns


def _get_kind(name: str) -> tuple[PurePosixPath, str]:
    path = PurePosixPath(name)
    return path.parent, path.suffix


def _read_words(path: Path) -> set[bytes]:
    is_scanned = path.is_file() and path.stat().st_size <= _MAX_SCANNED_BYTES
    return find_words(path.read_bytes()) if is_scanned else set()


def _get_module_words(name: str) -> set[bytes]:
    """Return the words of the name by which source code refers to the file `name`."""
    path = PurePosixPath(name)
    stem = path.parent.name if re.fullmatch("__init__|index|mod", path.stem) else path.stem
    return find_words(os.fsencode(stem))


def _list_names(name: str) -> list[set[bytes]]:
    """Return the words of each name by which a build script may refer to the file `name`."""
    directories = () if name.endswith(SOURCE_SUFFIXES) else PurePosixPath(name).parent.parts
    return [_get_module_words(name), *(find_words(os.fsencode(directory)) for directory in directories)]
