"""Run the system as it is at the merge base with a git ref, as variants for head's cases."""

import contextlib
import itertools
import os
import pickle
import re
import socket
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from errorbar.errors import InputError
from errorbar.operations.base_runtime import definition, fingerprints, regrading
from errorbar.operations.base_runtime.artifacts import ArtifactCheck
from errorbar.operations.base_runtime.preparation import BaseCheckout
from errorbar.operations.base_runtime.process import BaseProcess, spawn_process
from errorbar.operations.base_runtime.protocol import LoadRequest, LoadResult, VariantKey
from errorbar.operations.base_runtime.proxies import (
    BaseProvider,
    BaseToolRegistry,
    BaseVariant,
    UncachedSystem,
)
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.location import SourceLocation
from errorbar.providers.command import CommandProvider
from errorbar.records.git_base import BASE_SUFFIX
from errorbar.records.run import TrialDetail
from errorbar.records.settings import RunOptions
from errorbar.store.git_repository import GitRepository, TreeEntry
from errorbar.suite import ConfiguredSystem, LoadedSuite, SecretRegistry, Variant
from errorbar.suite.outline import SuiteOutline
from errorbar.suite.spec import SuiteSpec
from errorbar.user_code.function import get_registered_callable
from errorbar.user_code.module_loading import get_environment_before_imports

_WORKER_MODULE = "errorbar.operations.base_runtime.worker"


class BaseSystem(Struct, frozen=True, kw_only=True):
    """The running base. Its variants can be called until `open_base_system` exits."""

    commit: str
    """The merge base."""
    suite_directory: Path
    changed_files: tuple[str, ...]
    """The files of the system that head changed, relative to the repository root."""
    variants: tuple[Variant, ...]
    base_names: dict[str, str]
    """The name of each base variant, by that of head's. A variant that head added has none."""
    fingerprints: dict[str, str]
    """The system fingerprint of both sides' variants, by name."""
    notes: tuple[str, ...]
    outline: SuiteOutline | None
    """The base's own suite, if it has one that loads."""
    _process: BaseProcess
    _secrets: SecretRegistry
    _artifact_check: ArtifactCheck
    _has_setup: bool
    regrade_trials: Callable[[list[tuple[str, TrialDetail]]], list[bool | None]]
    """Grades trials with the base's own checks. See `regrading.regrade_trials`."""

    def iter_failures(self) -> Iterator[str | None]:
        """Yield why no result of the base can be trusted, or `None`, once after each trial of a worker."""
        while not self._list_answering_providers():
            yield self._process.find_failure()
        for count in itertools.count(1):
            # Finding the files that were read is too slow for every trial.
            checks_reads = count.bit_count() == 1
            yield self._process.find_failure() or (
                self._find_shared_build(has_history=False) if checks_reads else None
            )

    def _list_providers(self) -> list[tuple[str, BaseProvider]]:
        providers = []
        for variant in self.variants:
            assert isinstance(variant.source, ConfiguredSystem)
            assert isinstance(variant.source.provider, BaseProvider)
            providers.append((variant.name, variant.source.provider))
        return providers

    def _list_answering_providers(self) -> list[BaseProvider]:
        return [provider for _, provider in self._list_providers() if provider.has_answered]

    def _find_shared_build(self, *, has_history: bool) -> str | None:
        isolations = {provider.isolation for provider in self._list_answering_providers()}
        failure = self._artifact_check.find_rebuilt_artifact(has_history=has_history)
        if isolations == {CommandProvider.isolation} and not self._has_setup:
            failure = failure or self._artifact_check.find_external_system()
        return failure

    def raise_if_invalid(self, *, has_history: bool = False) -> None:
        """Raise `InputError` if the base's trials so far must not lead to a verdict.

        `has_history` shows that an earlier valid run of this base had the same ignored files.
        """
        failure = self._process.find_failure()
        for name, provider in self._list_providers():
            if provider.last_error and not provider.has_answered:
                failure = failure or (
                    f"{name} answered no call: {provider.last_error} "
                    "If it needs a build or other dependencies, name a command under 'base: {setup: ...}'."
                )
        if failure := failure or self._find_shared_build(has_history=has_history):
            raise make_base_error(failure, self._secrets)


@contextlib.contextmanager
def open_base_system(
    suite: LoadedSuite,
    ref: str,
    options: RunOptions,
    *,
    document: dict[str, Any] | None = None,
    commit: str | None = None,
    excluded_paths: Collection[Path] = (),
) -> Iterator[BaseSystem]:
    """Start the system at the merge base of HEAD and `ref`. Raise `InputError` if it cannot run as the base.

    `document` is the suite's content if it was built in Python. `commit` overrides the merge base. The files
    and directories in `excluded_paths` are not part of either system.
    """
    with contextlib.ExitStack() as exit_stack:
        try:
            _check_options(suite, options)
            builder = _BaseBuilder(suite, options, document, excluded_paths)
            base = builder.start_base(ref, commit, exit_stack)
        except InputError as error:
            raise make_base_error(str(error), suite.secrets) from None
        except OSError as error:
            raise make_base_error(f"{error}.", suite.secrets) from None
        yield base


def make_base_error(reason: str, secrets: SecretRegistry) -> InputError:
    """Return the error for a base that cannot run, without secrets or the checkout's temporary path."""
    reason = re.sub(r"[^\s'\"]*/errorbar-base-[^/]+/tree/[^/\s]+/", "base:", secrets.redact_excerpt(reason))
    return InputError(
        f"cannot run the base: {reason}\nTo compare with recorded results instead, use --against baseline."
    )


def _check_options(suite: LoadedSuite, options: RunOptions) -> None:
    if not all(isinstance(variant.source, ConfiguredSystem) for variant in suite.variants):
        raise InputError("--outputs grades saved answers, and git has no other version of them.")
    if options.cache == "only":
        raise InputError("--cache-only makes no call, and the base's trials never come from the cache.")
    if options.floor_and_ceiling:
        raise InputError("--floor-and-ceiling compares resource limits, not commits.")
    for variant in suite.variants:
        if variant.name.endswith(BASE_SUFFIX):
            raise InputError(f"the variant {variant.name!r} ends in {BASE_SUFFIX!r}. Give it another id.")


class _BaseBuilder:
    """Exports, prepares and starts the base of one suite."""

    def __init__(
        self,
        suite: LoadedSuite,
        options: RunOptions,
        document: dict[str, Any] | None,
        excluded_paths: Collection[Path],
    ) -> None:
        self._suite, self._options, self._is_in_memory = suite, options, document is not None
        self._suite_path = suite.path.parent.resolve() / suite.path.name
        self._spec = definition.read_head_spec(suite.path, document)
        self._repository = GitRepository.find(self._suite_path.parent)
        self._suite_name = self._get_name(self._suite_path)
        self._excluded_names = {self._suite_name, *map(self._get_name, excluded_paths)}
        self._runs_code = any(map(fingerprints.runs_code, suite.variants))

    def _get_name(self, path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, self._repository.root)

    def start_base(self, ref: str, commit: str | None, exit_stack: contextlib.ExitStack) -> BaseSystem:
        repository = self._repository
        commit = repository.find_merge_base(commit or ref)
        head_entries = repository.list_working_tree()
        self._checkout = checkout = BaseCheckout(
            repository,
            commit,
            self._suite_path.parent,
            self._spec.base,
            exit_stack,
            runs_code=self._runs_code,
        )
        self._mapping = mapping = checkout.mapping
        base_entries = checkout.entries
        base_definition = definition.find_base_definition(
            self._suite_path, self._spec, mapping, commit, is_in_memory=self._is_in_memory
        )
        base_suite_name = str(base_definition.suite_path.relative_to(mapping.base_root))
        self._excluded_names.add(base_suite_name)
        self._check_definition(base_definition)
        head_files = self._select_system_files(head_entries, repository.root)
        base_files = self._select_system_files(base_entries, mapping.base_root)
        changed_names = sorted({name for name, _ in head_files.items() ^ base_files.items()})
        checkout.check_dependencies(changed_names)

        checkout.prepare_environment(base_definition.suite_path, get_environment_before_imports())
        artifact_check = checkout.create_artifact_check(changed_names, self._suite_path)
        process = self._start_process(changed_names, exit_stack)
        shared_inputs = checkout.list_shared_inputs(self._excluded_names, str(self._spec.providers))
        try:
            result = process.load_suite(self._build_load_request(base_definition))
        except InputError as error:
            for name in sorted(head_files.keys() - base_files.keys()):
                if f"{mapping.base_root}/{name}" in str(error):
                    raise InputError(f"the merge base has no {name}. Commit it to {ref!r} first.") from None
            raise
        artifact_check.mark_loaded()
        variants = _build_variants(result, process)
        pairs = [(head, variants[head.name]) for head in self._suite.variants if head.name in variants]
        _check_pairs(pairs)

        system_fingerprints: dict[str, str] = {}
        for side, files in ((self._suite.variants, head_files), (variants.values(), base_files)):
            code_digest = fingerprints.digest_data([sorted(files.items()), shared_inputs])
            system_fingerprints |= {item.name: self._compute_fingerprint(item, code_digest) for item in side}
        changed_files = self._list_changed_files(changed_names, pairs)
        if head_entries.get(self._suite_name) != base_entries.get(base_suite_name) and (
            result.vars_by_case
            or any(_get_inline_config(head) != _get_inline_config(base) for head, base in pairs)
        ):
            changed_files.append(self._suite_name)
        return BaseSystem(
            commit=commit,
            suite_directory=base_definition.suite_path.parent,
            changed_files=tuple(sorted(changed_files)),
            variants=tuple(variants.values()),
            base_names={name: variant.name for name, variant in variants.items()},
            fingerprints=system_fingerprints,
            notes=tuple(map(self._suite.secrets.redact_excerpt, [*base_definition.notes, *result.notes])),
            outline=result.outline,
            _process=process,
            _secrets=self._suite.secrets,
            _artifact_check=artifact_check,
            _has_setup=self._spec.base.setup is not None,
            regrade_trials=partial(self._regrade_trials, base_definition.suite_path),
        )

    def _regrade_trials(self, suite_path: Path, trials: list[tuple[str, TrialDetail]]) -> list[bool | None]:
        checkout = self._checkout
        options = replace(self._options, providers=(), prompts=(), use=(), filters=(), tags=())
        request = regrading.RegradeRequest(suite_path, options, checkout.map_import_paths(sys.path), trials)
        (path := checkout.directory / "regrading.pickle").write_bytes(pickle.dumps(request))
        argv = [str(checkout.environment.python), "-P", "-m", regrading.__name__, str(path)]
        directory = checkout.create_working_directory(Path.cwd())
        with spawn_process(argv, directory, checkout.variables, path.with_suffix(".log")) as process:
            return [None] * len(trials) if process.wait() else pickle.loads(path.read_bytes())

    def _check_definition(self, base_definition: definition.BaseDefinition) -> None:
        if not (base_definition.suite_path.is_file() or self._runs_code or _list_prompt_files(self._spec)):
            raise InputError(
                f"it has no {self._suite_name}, which defines the whole system. Merge the suite first."
            )

    def _select_system_files(self, entries: Mapping[str, TreeEntry], root: Path) -> dict[str, TreeEntry]:
        sources = {case.location.source for case in self._suite.all_cases}
        case_names = {self._get_name(source) for source in sources if isinstance(source, Path)}
        configs = str([variant.info.config for variant in self._suite.variants])
        case_names = {name for name in case_names - self._excluded_names if Path(name).name not in configs}
        return fingerprints.select_system_files(entries, root, case_names, self._excluded_names)

    def _start_process(self, changed_names: list[str], exit_stack: contextlib.ExitStack) -> BaseProcess:
        environment, variables = self._checkout.environment, self._checkout.variables
        working_directory = self._checkout.create_working_directory(Path.cwd())
        connection, child_connection = socket.socketpair()
        exit_stack.enter_context(connection)
        log_path = self._checkout.directory / "process.log"
        with child_connection:
            descriptor = child_connection.fileno()
            argv = [str(environment.python), "-P", "-m", _WORKER_MODULE, str(descriptor)]
            argv = self._checkout.build_traced_command(argv, changed_names)
            exit_stack.enter_context(
                spawn_process(argv, working_directory, variables, log_path, [descriptor])
            )
        process = BaseProcess(connection, log_path, environment.violations_path, self._suite.secrets)
        exit_stack.callback(process.close)
        return process

    def _build_load_request(self, base_definition: definition.BaseDefinition) -> LoadRequest:
        mapping, environment = self._mapping, self._checkout.environment
        return LoadRequest(
            suite_path=base_definition.suite_path,
            spec=base_definition.spec,
            options=self._options,
            mapping=mapping,
            overlay_prefixes=environment.get_overlay_prefixes(),
            guard_directory=environment.guard_directory,
            import_paths=self._checkout.map_import_paths(sys.path),
            head_variants=[
                VariantKey(variant.name, variant.source.id, variant.prompt.id)
                for variant in self._suite.variants
                if isinstance(variant.source, ConfiguredSystem)
            ],
            cases=[
                replace(case, assertions=(), turns=tuple(replace(turn, assertions=()) for turn in case.turns))
                for case in self._suite.all_cases
            ],
            selected_case_ids=frozenset(case.id for case in self._suite.cases),
        )

    def _compute_fingerprint(self, variant: Variant, code_digest: str) -> str:
        config = dict(variant.info.config)
        if function := get_registered_callable(str(config.get("function"))):
            config["function"] = definition.find_reference(function, self._mapping)
        if self._is_in_memory:
            # A callable's digest is not that of its file, which `code_digest` covers.
            config.pop("source", None)
        restored_vars = variant.vars_by_case if isinstance(variant, BaseVariant) else {}
        code = code_digest if fingerprints.runs_code(variant) else None
        return fingerprints.compute_fingerprint(config, self._mapping.head_root, code, restored_vars)

    def _list_changed_files(self, names: list[str], pairs: list[tuple[Variant, Variant]]) -> list[str]:
        patterns = [self._get_name(self._suite_path.parent / name) for name in _list_prompt_files(self._spec)]
        has_code = any(fingerprints.runs_code(variant) for pair in pairs for variant in pair)
        return [
            name
            for name in names
            if any(name == pattern or PurePosixPath(name).full_match(pattern) for pattern in patterns)
            or (has_code and not fingerprints.PROJECT_DOCUMENT.fullmatch(name))
        ]


def _list_prompt_files(spec: SuiteSpec) -> list[str]:
    texts = definition.list_prompt_texts(spec.prompts)
    return [text.removeprefix(FILE_PREFIX) for text in texts if text.startswith(FILE_PREFIX)]


def _get_inline_config(variant: Variant) -> dict[str, Any]:
    return {key: value for key, value in variant.info.config.items() if not key.endswith("source")}


def _build_variants(result: LoadResult, process: BaseProcess) -> dict[str, Variant]:
    """Return each base variant by the name of head's."""
    assert isinstance(result.tool_registry, BaseToolRegistry)
    result.tool_registry.connect(process)
    systems = {
        name: UncachedSystem(
            id=name + BASE_SUFFIX,
            provider=BaseProvider.connect(description, process),
            config=description.config,
            harness=description.harness,
            location=SourceLocation(name + BASE_SUFFIX),
        )
        for name, description in result.systems.items()
    }
    return {
        name: BaseVariant(
            info=replace(description.info, name=name + BASE_SUFFIX),
            prompt=description.prompt,
            tool_registry=result.tool_registry,
            source=systems[description.provider_id],
            vars_by_case=result.vars_by_case,
            input_var_names=result.input_var_names,
        )
        for name, description in result.variants.items()
    }


def _check_pairs(pairs: list[tuple[Variant, Variant]]) -> None:
    if not pairs:
        raise InputError("it has none of the selected variants.")
    for head, base in pairs:
        if (url := _get_service_url(head)) and url == _get_service_url(base):
            raise InputError(
                f"{head.name} calls one deployed service on both sides, so its old version cannot be run."
            )


def _get_service_url(variant: Variant) -> str | None:
    config = variant.info.config
    url = (config["provider"] if config.get("type") == "promptfoo-prompt" else config).get("url")
    return str(url).partition("?")[0].rstrip("/") if url else None
