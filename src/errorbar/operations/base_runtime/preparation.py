"""Export the merge base and prepare its environment, for a suite's providers or for pytest's tests."""

import contextlib
import marshal
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from errorbar.errors import InputError
from errorbar.operations.base_runtime import checkout, file_tracer, fingerprints, variables
from errorbar.operations.base_runtime.artifacts import ArtifactCheck
from errorbar.operations.base_runtime.environment import BaseEnvironment
from errorbar.operations.base_runtime.ignored_digests import JOURNAL_NAME, IgnoredFile, open_ignored_files
from errorbar.operations.base_runtime.process import read_log_tail, spawn_process
from errorbar.processes.process import CommandLine
from errorbar.store import StateDirectory
from errorbar.store.git_repository import GitRepository
from errorbar.suite.spec import BaseSpec


class BaseCheckout:
    """The files of one commit in a temporary directory, which is removed when `exit_stack` closes."""

    environment: BaseEnvironment
    variables: dict[str, str]
    """The environment variables of the base's processes."""

    def __init__(
        self,
        repository: GitRepository,
        commit: str,
        suite_directory: Path,
        settings: BaseSpec,
        exit_stack: contextlib.ExitStack,
        *,
        runs_code: bool,
    ) -> None:
        self._suite_directory, self._settings, self._runs_code = suite_directory, settings, runs_code
        self._commit, self._state_directory = commit, StateDirectory(suite_directory)
        self._ignored = checkout.classify_ignored_paths(repository, suite_directory, settings.ignored_files)
        self._ignored_files: dict[str, IgnoredFile] = {}
        if runs_code:
            self._select_ignored_files(repository, exit_stack)
        self.directory = exit_stack.enter_context(checkout.open_temporary_directory())
        self.mapping = checkout.create_tree_mapping(repository.root, self.directory, self._ignored)
        self.entries = repository.export_commit(commit, self.mapping.base_root)

    def _select_ignored_files(self, repository: GitRepository, exit_stack: contextlib.ExitStack) -> None:
        """Add the code that no setup command builds to the files to copy, and remove the app's outputs."""
        ignored, is_default = self._ignored, self._settings.ignored_files is None
        if is_default and not self._settings.setup:
            ignored.files += ignored.source_files
            ignored.files += checkout.list_used_build_files(repository, self._commit, ignored)
        self._state_directory.create()
        names, journal_path = (
            [*ignored.files, *ignored.directories],
            self._state_directory.root / JOURNAL_NAME,
        )
        files = exit_stack.enter_context(
            open_ignored_files(repository.root, names, journal_path, is_complete=is_default)
        )
        # What head created in a run, such as an index, may contain its change. The base creates its own.
        outputs = {name for name, file in files.items() if is_default and file.is_created_by_app}
        ignored.files = [name for name in ignored.files if name not in outputs]
        ignored.directories -= outputs
        self._ignored_files = {name: files[name] for name in ignored.files}

    def check_dependencies(self, changed_names: Iterable[str]) -> None:
        """Raise `InputError` if the base would run with dependencies that head has changed."""
        if not self._runs_code or self._settings.setup is not None:
            return
        directory = self._suite_directory
        if name := fingerprints.find_changed_dependency_file(changed_names, directory, self.mapping):
            raise InputError(
                f"{name} changed, and the base would run with head's dependencies. Name a command that "
                "installs the base's under 'base: {setup: ...}' in the suite, "
                "or write 'setup: []' to share head's."
            )

    def prepare_environment(self, suite_path: Path, head_variables: Mapping[str, str]) -> None:
        """Set `environment` and `variables`, and run the setup command beside the base's `suite_path`."""
        mapping, ignored = self.mapping, self._ignored
        self.environment = environment = BaseEnvironment(
            self.directory, mapping, ignored.virtual_environments, head_variables
        )
        environment.create()
        suite_name = str(suite_path.relative_to(mapping.base_root))
        copied_names = checkout.complete_checkout(mapping, self.entries, ignored, suite_name)
        copy_times = {name: _get_change_time(mapping.base_root / name) for name in copied_names}
        self._head_variables, self._source_words = head_variables, set[bytes]()
        if self._runs_code:
            # A workflow names variables that differ in every job, such as a pull request's number.
            names = (name for name in self.entries if not fingerprints.PROJECT_DOCUMENT.fullmatch(name))
            self._source_words = variables.read_source_words(mapping.base_root, names)
        self.variables = environment.build_variables()
        if self._settings.setup:
            self.variables = environment.redirect_installers(self.variables)
            _run_setup(self._settings, suite_path.parent, self.variables, self.directory / "setup.log")
            environment.link_overlays()
        for name in ignored.node_modules:
            checkout.link_node_modules(name, mapping)
        self._copied_names = [
            name for name in copied_names if _get_change_time(mapping.base_root / name) == copy_times[name]
        ]

    def create_artifact_check(self, changed_names: Sequence[str], head_suite_path: Path) -> ArtifactCheck:
        """Start observing which files the base reads. Call this just before the base starts."""
        patterns = [
            os.path.relpath(self._suite_directory / pattern, self.mapping.head_root)
            for pattern in self._settings.independent_files
        ]
        artifacts = {
            name: self._ignored_files[name]
            for name in (self._copied_names if self._runs_code else ())
            if not (variables.is_settings_file(name) or checkout.match_patterns(name, patterns))
        }
        changed_names = changed_names if self._runs_code else ()
        return ArtifactCheck(
            self.mapping, self._commit, self.entries.keys(), changed_names, artifacts, head_suite_path
        )

    def build_traced_command(self, argv: Sequence[str], changed_names: Collection[str]) -> list[str]:
        """Return a command that runs `argv`, and records a use of head's changes as a violation."""
        is_supported = sys.platform == "linux" and os.uname().machine in file_tracer.SYSCALLS
        if not (is_supported and self._settings.trace and self._runs_code and changed_names):
            return list(argv)
        root = self.mapping.head_root
        # A program that lists a directory of head does not open the files that head deleted.
        deleted_names = [name for name in changed_names if not os.path.lexists(root / name)]
        changed_directories = {name.rpartition("/")[0] for name in deleted_names} - {""}
        config = {
            "head_root": str(root),
            "shared_directories": list(map(str, (*self.mapping.shared_directories, root / ".git"))),
            "changed_names": set(changed_names),
            "unchanged_names": {
                *(name for name in self.entries if name.rpartition("/")[0] not in changed_directories),
                *filter(variables.is_settings_file, self._ignored.files),
            },
            "violations_path": str(self.environment.violations_path),
        }
        (config_path := self.directory / "tracer.config").write_bytes(marshal.dumps(config))
        return [sys.executable, "-IS", file_tracer.__file__, str(config_path), *argv]

    def list_shared_inputs(self, excluded_names: Collection[str], config_text: str = "") -> list[Any]:
        """Return the parts of a system fingerprint that are equal on both sides.

        `config_text` is the part of the system's definition that is not in a file of the base.
        """
        root = self.mapping.head_root
        words = self._source_words | variables.find_words(config_text.encode(errors="replace"))
        settings = variables.select_variables(self._head_variables, words) if self._runs_code else {}
        # An ignored script that nothing names is not part of the system.
        unused_names = {
            name
            for name in self._ignored.source_files
            if not variables.find_words(os.fsencode(PurePosixPath(name).stem)) <= words
        }.union(excluded_names)
        digests = {
            name: file.digest
            for name, file in self._ignored_files.items()
            if file.digest is not None and name not in unused_names
        }
        return [
            sys.version_info[:2],
            self.environment.list_installed_packages(),
            sorted(digests.items()),
            sorted((name, value.replace(str(root), "")) for name, value in settings.items()),
        ]

    def create_working_directory(self, head_directory: Path) -> Path:
        """Return the base's counterpart of `head_directory`, or that directory if it is outside the tree."""
        if not head_directory.is_relative_to(self.mapping.head_root):
            return head_directory
        directory = self.mapping.map_path(head_directory)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def map_import_paths(self, entries: Iterable[str]) -> list[str]:
        """Return the base's counterpart of each entry of `sys.path` that is in head's tree."""
        mapping = self.mapping
        return [
            str(mapping.map_path(path))
            for path in (Path(entry).resolve() for entry in entries)
            if path.is_relative_to(mapping.head_root)
            and not any(map(path.is_relative_to, mapping.shared_directories))
        ]


def _get_change_time(path: Path) -> int | None:
    return path.lstat().st_ctime_ns if os.path.lexists(path) else None


def _run_setup(settings: BaseSpec, directory: Path, env: Mapping[str, str], log_path: Path) -> None:
    assert settings.setup
    try:
        argv = CommandLine(settings.setup, directory, env, use_absolute_paths=False).argv
    except ValueError as error:
        raise InputError(f"base.setup: {error}") from None
    with spawn_process(argv, directory, env, log_path) as process:
        try:
            exit_code = process.wait(settings.setup_timeout_s)
        except subprocess.TimeoutExpired:
            raise InputError(
                f"base.setup timed out after {settings.setup_timeout_s:g} s (base.setup_timeout_s)."
            ) from None
    if exit_code:
        raise InputError(f"base.setup exited with code {exit_code}: {read_log_tail(log_path)}")
