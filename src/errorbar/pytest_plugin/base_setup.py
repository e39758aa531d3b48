"""Check out the merge base for a pytest session, and find how it runs each of head's cases.

The first checkout is the merge base as it is. It runs the tests whose assertions are unchanged, so that an
edited fixture or prompt constant is tested. New and edited tests run in a checkout that has head's assertions
in the base's test files or, if they cannot pass there, in one that has head's test files.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path, PurePosixPath

import pytest
from msgspec.structs import replace

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.errors import InputError
from errorbar.operations.base_runtime import fingerprints
from errorbar.operations.base_runtime.artifacts import ArtifactCheck
from errorbar.operations.base_runtime.checkout import CODE_SUFFIXES
from errorbar.operations.base_runtime.preparation import BaseCheckout
from errorbar.pytest_plugin.base_matching import TestMatcher, diff_tests
from errorbar.pytest_plugin.base_protocol import BaseLaunch, CollectRequest, CollectResult, TestBinding
from errorbar.pytest_plugin.base_tests import BaseTests
from errorbar.pytest_plugin.definitions import TEST_DIRECTORY_NAMES, TestDefinition
from errorbar.pytest_plugin.hooks import STARTUP_KEY, StartupState
from errorbar.pytest_plugin.settings import PluginSettings, read_base_settings
from errorbar.pytest_plugin.source_merging import merge_test_source
from errorbar.records.git_base import Acceptance, GitBase
from errorbar.store.acceptances import get_acceptance_directory, get_test_suite_path, read_new_acceptances
from errorbar.store.git_repository import GitRepository, TreeEntry
from errorbar.user_code.closure_fingerprint import digest_data

_ORIGINAL_CHECKOUT = 0
_MERGE_PROBE_COUNT = 3


class BaseTestsBuilder:
    """Prepares `tests` for one session. Its checkouts are removed when `exit_stack` closes."""

    def __init__(
        self, config: pytest.Config, settings: PluginSettings, ref: str, exit_stack: contextlib.ExitStack
    ) -> None:
        self._config, self._settings, self._ref, self._exit_stack = config, settings, ref, exit_stack
        self._startup = config.stash.get(STARTUP_KEY, None) or StartupState.capture(vars(config.option))
        self._root = settings.root.resolve()
        self._repository = GitRepository.find(self._root)
        self._commit = self._repository.find_merge_base(ref)
        self._head_entries = self._repository.list_working_tree()
        self._suite_path = get_test_suite_path(self._root)
        self._excluded_names = {self._get_name(get_acceptance_directory(self._suite_path))}
        self._checkouts = self._exit_stack.enter_context(contextlib.ExitStack())
        self._notes: list[str] = []
        self.artifact_checks: list[ArtifactCheck] = []
        self._replaced_names: set[str] = set()
        self.tests = exit_stack.enter_context(contextlib.closing(BaseTests()))
        self.exact_ids: set[str] = set()
        """The cases that the unmodified base runs with head's assertions."""

    def _get_name(self, path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, self._repository.root)

    def start_base(
        self,
        head_tests: Sequence[TestDefinition],
        deselected_ids: Collection[str] | None,
        names: tuple[str, str],
    ) -> GitBase:
        """Bind `head_tests`, and describe the base. `names` are those of head's variant and the base's."""
        checkout = self._create_checkout()
        head_files, base_files = map(self._select_system_files, (self._head_entries, checkout.entries))
        changed_names = sorted({name for name, _ in head_files.items() ^ base_files.items()})
        checkout.check_dependencies(changed_names)
        self._changed_names = changed_names
        paths = [self._config.invocation_params.dir / text.partition("::")[0] for text in self._config.args]
        if self._config.getoption("pyargs"):
            paths = [self._root / test.id.partition("::")[0] for test in head_tests]
        collected = self._collect_tests(checkout, paths)
        known_ids = {test.id for test in (*collected.tests, *head_tests)}
        acceptances = self._load_acceptances(known_ids, deselected_ids)
        active_tests = [test for test in head_tests if test.is_active]
        accepted_ids = {case for acceptance in acceptances for case in acceptance.cases}
        self._bind_tests(active_tests, collected, accepted_ids)
        changes = diff_tests(collected.tests, head_tests, deselected_ids)
        # An option that a conftest.py adds may choose the model.
        options = {
            name: value
            for name, value in vars(self._config.option).items()
            if name not in self._startup.option_names
        }
        shared_inputs = [
            checkout.list_shared_inputs(self._excluded_names),
            digest_data(options, [str(self._root)]),
        ]
        return GitBase(
            ref=self._ref,
            commit=self._commit,
            base_names={names[0]: names[1]},
            fingerprints={
                name: fingerprints.digest_data([sorted(files.items()), shared_inputs])
                for name, files in zip(names, (head_files, base_files), strict=True)
            },
            changed_files=tuple(changed_names),
            suite_changes=replace(changes, changed_settings=tuple(sorted(self._replaced_names))),
            acceptances=tuple(acceptances),
            new_tests=tuple(
                test.id
                for test in active_tests
                if not (test.id in self.tests.bindings or test.id in accepted_ids)
            ),
            notes=tuple(self._notes),
        )

    def _load_acceptances(
        self, known_ids: set[str], deselected_ids: Collection[str] | None
    ) -> list[Acceptance]:
        """Return the acceptances of `known_ids`. A function's id names all of its parameter sets."""
        acceptances = []
        all_ids = {name for case in known_ids.union(deselected_ids or ()) for name in _list_names(case)}
        system_files = [
            name for name in self._changed_names if not fingerprints.PROJECT_DOCUMENT.fullmatch(name)
        ]
        new_acceptances, notes = read_new_acceptances(self._suite_path, self._commit, system_files)
        self._notes += notes
        for acceptance in new_acceptances:
            names = set(acceptance.cases)
            cases = sorted(case for case in known_ids if not names.isdisjoint(_list_names(case)))
            if cases or acceptance.metrics:
                acceptances.append(replace(acceptance, cases=tuple(cases)))
            if deselected_ids is not None and (unknown_names := sorted(names - all_ids)):
                self._notes.append(
                    f"{acceptance.file} names no collected test: {format_name_list(unknown_names)}."
                )
        return acceptances

    def _select_system_files(self, entries: Mapping[str, TreeEntry]) -> dict[str, TreeEntry]:
        return fingerprints.select_system_files(entries, self._repository.root, (), self._excluded_names)

    def _create_checkout(self) -> BaseCheckout:
        settings = read_base_settings(self._config)
        return BaseCheckout(
            self._repository, self._commit, self._root, settings, self._checkouts, runs_code=True
        )

    def _collect_tests(self, checkout: BaseCheckout, head_paths: Iterable[Path]) -> CollectResult:
        """Start pytest in `checkout` on those of `head_paths` that it has."""
        mapping, invocation = checkout.mapping, self._config.invocation_params
        root = checkout.create_working_directory(self._root)
        checkout.prepare_environment(root / self._suite_path.name, self._startup.variables)
        self.artifact_checks.append(checkout.create_artifact_check(self._changed_names, self._suite_path))
        paths = dict.fromkeys(
            mapping.map_path(path)
            for path in map(Path.resolve, head_paths)
            if path.is_relative_to(mapping.head_root)
        )
        arguments = [mapping.map_text(str(argument)) for argument in invocation.args]
        launch = BaseLaunch(
            python_argv=checkout.build_traced_command(
                [str(checkout.environment.python)], self._changed_names
            ),
            working_directory=checkout.create_working_directory(invocation.dir.resolve()),
            variables=checkout.variables,
            log_directory=checkout.directory,
            violations_path=checkout.environment.violations_path,
            request=CollectRequest(
                arguments=[f"--rootdir={root}", *arguments],
                paths=[str(path) for path in paths if path.exists()],
                import_paths=checkout.map_import_paths(self._startup.import_paths),
            ),
        )
        self.tests.launches.append(launch)
        try:
            return self.tests.start_process(len(self.tests.launches) - 1)
        except InputError as error:
            if launch.violations_path.exists():
                raise
            return CollectResult([], {"": str(error)})

    def _bind_tests(
        self,
        tests: Sequence[TestDefinition],
        collected: CollectResult,
        accepted_ids: Collection[str],
    ) -> None:
        """Bind each of `tests` that can run. Raise `InputError` if one that is not new cannot."""
        original = TestMatcher(_ORIGINAL_CHECKOUT, collected, tests)
        bindings = self.tests.bindings
        bindings |= {test.id: binding for test in tests if (binding := original.bind_test(test, exact=True))}
        self.exact_ids = set(bindings)
        if remaining := [test for test in tests if test.id not in bindings]:
            self._bind_merged_tests(remaining, tests)
        if not (remaining := [test for test in tests if test.id not in bindings]):
            return
        self._probe_tests(remaining, self._start_overlay(remaining, tests, {}))
        remaining = [test for test in remaining if test.id not in bindings]
        # An error in a test that the base has is the base's own, so it needs no probe.
        bindings |= {
            test.id: binding
            for test in remaining
            if original.has_test(test) and (binding := original.bind_test(test, exact=False))
        }
        self._probe_tests([test for test in remaining if test.id not in bindings], original)
        if own_ids := [test.id for test in remaining if test.id in bindings]:
            self._notes.append(
                f"The base ran its own version of {format_count(len(own_ids), 'test')}, because head's "
                f"cannot run on it ({format_name_list(own_ids)})."
            )
        for test in remaining:
            collection_error = original.find_collection_error(test)
            if test.id in bindings or test.id in accepted_ids:
                continue
            if collection_error or original.has_test(test):
                reason = collection_error or "its parameters have changed."
                raise InputError(f"it cannot run {test.id}: {reason}")

    def _bind_merged_tests(
        self, tests: Sequence[TestDefinition], head_tests: Sequence[TestDefinition]
    ) -> None:
        """Bind those of `tests` whose function can pass with the base's prompts, fixtures and helpers.

        One that cannot may have an edited input, so a base without that edit would hide a drop.
        """
        assertion_names = {name for test in tests for name in test.assertion_names}
        merged_sources = {}
        for name in self._list_source_names(tests).intersection(self._changed_names, self._head_entries):
            base_source = self._repository.read_file(self._commit, name)
            head_source = (self._repository.root / name).read_bytes()
            if source := merge_test_source(base_source, head_source, assertion_names):
                merged_sources[name] = source
        if not merged_sources:
            return
        matcher = self._start_overlay(tests, head_tests, merged_sources)
        bindings_by_function: dict[str, dict[str, TestBinding]] = {}
        for test in tests:
            if binding := matcher.bind_test(test, exact=False):
                bindings_by_function.setdefault(test.function_id, {})[test.id] = binding
        for bindings in bindings_by_function.values():
            probes = enumerate(islice(cycle(bindings.items()), _MERGE_PROBE_COUNT))
            if any(
                self.tests.passes_trial(binding, self._settings.create_trial(case, index))
                for index, (case, binding) in probes
            ):
                self.tests.bindings |= bindings

    def _probe_tests(self, tests: Iterable[TestDefinition], matcher: TestMatcher) -> None:
        """Bind those of `tests` whose function finds everything that it uses in a first trial."""
        is_runnable: dict[str, bool] = {}
        for test in tests:
            if (binding := matcher.bind_test(test, exact=False)) is None:
                continue
            if test.function_id not in is_runnable:
                trial = self._settings.create_trial(test.id, 0)
                is_runnable[test.function_id] = self.tests.probe_binding(test.id, binding, trial)
            if is_runnable[test.function_id]:
                self.tests.bindings[test.id] = binding

    def _list_source_names(self, tests: Sequence[TestDefinition]) -> set[str]:
        """Return the files of `tests` and of their assertion helpers, with each possible conftest.py."""
        names = {self._get_name(Path(file)) for test in tests for file in test.helper_files}
        return names | {
            str(parent / "conftest.py") for name in names for parent in PurePosixPath(name).parents
        }

    def _start_overlay(
        self,
        tests: Sequence[TestDefinition],
        head_tests: Sequence[TestDefinition],
        merged_sources: Mapping[str, str],
    ) -> TestMatcher:
        """Start pytest in a new checkout with head's files of `tests`, or their `merged_sources`."""
        checkout = self._create_checkout()
        test_paths = {self._root / test.id.partition("::")[0] for test in tests}
        test_names = set(map(self._get_name, test_paths))
        source_names = self._list_source_names(tests)
        data_directories = {PurePosixPath(name).parent for name in test_names} - {PurePosixPath()}
        ini_name = self._config.inipath and self._get_name(self._config.inipath)

        def is_support_file(path: PurePosixPath) -> bool:
            is_data = path.suffix not in CODE_SUFFIXES and not data_directories.isdisjoint(path.parents)
            return is_data or str(path) == ini_name or not TEST_DIRECTORY_NAMES.isdisjoint(path.parts)

        for name, entry in self._head_entries.items():
            base_entry = checkout.entries.get(name)
            # Any other file that the base has may be part of the system, so it is never replaced.
            is_copied = name in source_names or (base_entry is None and is_support_file(PurePosixPath(name)))
            if entry != base_entry and is_copied and (source := self._repository.root / name).is_file():
                target = checkout.mapping.base_root / name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                shutil.copy(source, target)
                if name in merged_sources:
                    target.write_text(merged_sources[name])
                elif base_entry:
                    self._replaced_names.add(name)
        collected = self._collect_tests(checkout, sorted(test_paths))
        return TestMatcher(len(self.tests.launches) - 1, collected, head_tests)


def _list_names(case_id: str) -> list[str]:
    return [case_id, case_id.partition("[")[0]]
