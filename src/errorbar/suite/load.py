"""Load a suite file into a `LoadedSuite`, with all the validation that needs no provider call."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from errorbar.errors import InputError
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import read_document
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.settings import RunOptions
from errorbar.suite.cases import LocatedCaseSpec, build_cases, read_tests
from errorbar.suite.golden import is_golden_dataset, read_golden_dataset
from errorbar.suite.model import Case, ConfiguredSystem, LoadedSuite, SavedAnswers
from errorbar.suite.promptfoo import CONFIG_FILES, Notice, convert_to_native_suite
from errorbar.suite.prompts import INPUT_VARS, PromptTemplate, read_prompts
from errorbar.suite.saved_outputs import reject_misspelled_ids
from errorbar.suite.secrets import SecretRegistry
from errorbar.suite.selection import parse_split_names, select_cases, select_splits
from errorbar.suite.spec import SuiteSpec
from errorbar.suite.tools import ToolRegistry
from errorbar.suite.variants import (
    ProviderEntry,
    build_live_variants,
    build_saved_variants,
    list_prompt_ids,
    list_providers,
    load_system,
    parse_provider_entry,
)
from errorbar.templates import find_template_variables, format_as_text

SUITE_FILES = ("errorbar.yaml", "errorbar.yml")

# These keys select an endpoint or a credential, and are excluded from a judge's identity.
_CONNECTION_KEYS = ("base_url", "headers", "auth_header")


def find_suite(location: str | os.PathLike[str] | None) -> Path:
    """Return the absolute path of `location` or, for a directory, of the default suite file in it."""
    # The path is absolute because importing user code may change the working directory.
    path = Path(location or ".").absolute()
    if not path.is_dir():
        return path
    for name in (*SUITE_FILES, *CONFIG_FILES):
        if (path / name).is_file():
            return path / name
    raise InputError(
        f"there is no {format_path(path / SUITE_FILES[0])}. Name a suite, or run 'errorbar init'."
    )


def has_suite(directory: Path) -> bool:
    return any((directory / name).is_file() for name in (*SUITE_FILES, *CONFIG_FILES))


def read_suite_name(path: Path, document: dict[str, Any] | None = None) -> str:
    return get_suite_name(document or read_suite_document(path), path)


def read_suite_settings(path: Path) -> SuiteSpec:
    """Parse the top-level keys of the suite at `path`, without loading its cases or providers."""
    document = read_suite_document(path)
    if is_golden_dataset(document):
        document = {"repeat": document.get("repetitions")}
    return convert_value(document, SuiteSpec, SourceLocation(path))


def read_suite_document(path: Path) -> dict[str, Any]:
    return _read_document_and_notices(path)[0]


def _read_document_and_notices(path: Path) -> tuple[dict[str, Any], list[Notice]]:
    document = read_document(path)
    if not isinstance(document, dict):
        raise SourceLocation(path, 1).make_error(
            "a suite is a mapping with 'providers' and 'tests'. See 'errorbar init'."
        )
    document, notices = convert_to_native_suite(path, document)
    # Keys that start with `x-` define YAML anchors, and `$schema` is for editors.
    return {key: value for key, value in document.items() if not key.startswith(("x-", "$schema"))}, notices


def get_suite_name(document: dict[str, Any], path: Path) -> str:
    return str(format_as_text(document.get("name" if is_golden_dataset(document) else "suite"))) or path.stem


def load_suite(
    path: Path,
    options: RunOptions,
    saved_answers: SavedAnswers | None = None,
    document: dict[str, Any] | None = None,
) -> LoadedSuite:
    """Load the suite at `path` and apply `options`. With `saved_answers`, providers are not loaded.

    If `document` is given, it replaces the content of `path`, which need not exist.
    """
    location, suite_directory = SourceLocation(path if document is None else "the suite"), path.parent
    document, notices = (document, []) if document else _read_document_and_notices(path)
    spec, case_specs = parse_suite_spec(document, options.metrics, location)
    secrets = SecretRegistry(os.environ)
    prompts = read_prompts(spec.prompts, suite_directory, location.get_child("prompts"))
    providers = list_providers(spec.providers, options, location.get_child("providers"))
    if not providers and saved_answers is None:
        raise location.make_error(
            "the suite has no provider to run. Add 'providers', or pass --use SPEC or --outputs FILE."
        )
    judges = load_judges(spec, options, suite_directory, secrets, location)
    tool_registry = ToolRegistry(
        spec.tools, spec.max_tool_rounds, suite_directory, location.get_child("tools")
    )

    all_cases = _build_suite_cases(
        location,
        suite_directory,
        spec,
        case_specs,
        prompts,
        providers,
        {role: _get_judge_identity(judge) for role, judge in judges.items()},
    )
    splits = parse_split_names(options.splits)
    split_cases, other_split_cases = select_splits(all_cases, splits)
    cases = select_cases(split_cases, options.filters, options.tags, other_split_cases)

    if saved_answers is None:
        variants = build_live_variants(providers, prompts, tool_registry, options, suite_directory, secrets)
        variant_count = sum(len(list_prompt_ids(entry, prompts)) for entry in providers)
    else:
        reject_misspelled_ids(
            saved_answers, {case.id for case in all_cases}, SourceLocation(options.outputs or "--outputs")
        )
        variants, variant_count = (
            build_saved_variants(saved_answers, prompts, tool_registry, cases, options),
            len(saved_answers),
        )
    return LoadedSuite(
        name=get_suite_name(document, path),
        path=path,
        variants=tuple(variants),
        cases=tuple(cases),
        all_cases=tuple(all_cases),
        splits=splits,
        other_split_cases=tuple(other_split_cases),
        judges=select_required_judges(judges, cases),
        filtered=len(cases) < len(split_cases) or len(variants) < variant_count or options.floor_and_ceiling,
        repeat=options.repeat or spec.repeat,
        seed=spec.seed if options.seed is None else options.seed,
        concurrency=options.concurrency or spec.concurrency,
        requests_per_minute=options.requests_per_minute or spec.requests_per_minute,
        max_cost=options.max_cost or spec.max_cost,
        resend=options.resend,
        target_delta=options.target_delta or spec.target_delta,
        gate=(gate := options.override_gate(spec.gate)),
        secrets=secrets,
        cache=spec.cache,
        notices=tuple(
            secrets.redact_text(text) for text, role in notices if not (role and getattr(options, role))
        ),
        # A limit on latency needs live calls on both sides.
        replay=spec.base.replay and gate.max_latency_ratio is None,
    )


def load_cases(path: Path) -> list[Case]:
    """Load all cases without providers or judges. Their fingerprints may differ from a run's."""
    document, location = read_suite_document(path), SourceLocation(path)
    # A dataset's metric may come from a flag. The vars do not depend on the check, so any will work.
    metrics = ["exact-match"] if is_golden_dataset(document) and not document.get("metrics") else []
    spec, case_specs = parse_suite_spec(document, metrics, location)
    prompts = read_prompts(spec.prompts, path.parent, location.get_child("prompts"))
    providers = list_providers(spec.providers, RunOptions(), location.get_child("providers"))
    return _build_suite_cases(location, path.parent, spec, case_specs, prompts, providers, {})


def parse_suite_spec(
    document: dict[str, Any], metrics: Sequence[str], location: SourceLocation
) -> tuple[SuiteSpec, Iterator[LocatedCaseSpec] | None]:
    """Return the suite spec, and the case specs if `document` is a golden dataset."""
    if is_golden_dataset(document):
        return read_golden_dataset(document, metrics, location)
    if metrics:
        raise InputError("--metric applies to a golden dataset. A suite's checks go under 'assert'.")
    return convert_value(document, SuiteSpec, location), None


def _build_suite_cases(
    location: SourceLocation,
    suite_directory: Path,
    spec: SuiteSpec,
    case_specs: Iterator[LocatedCaseSpec] | None,
    prompts: list[PromptTemplate],
    providers: list[ProviderEntry],
    judges: dict[str, Any],
) -> list[Case]:
    used_vars = set[str]()
    defaults_location = location.get_child("defaults" if case_specs is None else "metrics")
    if case_specs is None:
        templates = [
            [prompt.config for prompt in prompts],
            spec.defaults.checks,
            [tool.result for tool in spec.tools],
            [settings for settings, _ in providers],
        ]
        used_vars = set(find_template_variables(templates)) | set(() if spec.prompts else INPUT_VARS)
        case_specs = read_tests(spec.tests or [], suite_directory, location.get_child("tests"), used_vars)
    if cases := build_cases(case_specs, spec, defaults_location, suite_directory, judges, used_vars):
        return cases
    raise location.get_child("tests").make_error("the suite has no cases.")


def load_judges(
    spec: SuiteSpec,
    options: RunOptions,
    suite_directory: Path,
    secrets: SecretRegistry,
    location: SourceLocation,
) -> dict[str, ConfiguredSystem]:
    judges = {}
    for role in ("grader", "embedder"):
        flag = getattr(options, role)
        entry, entry_location = (
            (flag, SourceLocation(f"--{role}")) if flag else (getattr(spec, role), location.get_child(role))
        )
        if entry is not None:
            judges[role] = load_system(
                (parse_provider_entry(entry, entry_location), entry_location), suite_directory, secrets
            )
    return judges


def _get_judge_identity(judge: ConfiguredSystem) -> dict[str, Any]:
    return {
        key: value for key, value in judge.config.items() if key not in _CONNECTION_KEYS
    } | judge.provider.get_judge_identity()


def select_required_judges(
    judges: dict[str, ConfiguredSystem], cases: list[Case]
) -> dict[str, ConfiguredSystem]:
    cases_by_role = {check.model_role: case for case in reversed(cases) for check in case.judges}
    for role, case in cases_by_role.items():
        if role not in judges:
            requirement = "a judge" if role == "grader" else "embeddings"
            raise case.location.make_error(
                f"the case {case.id!r} needs {requirement}. Add '{role}' to the suite, or pass --{role}."
            )
    return {role: system for role, system in judges.items() if role in cases_by_role}
