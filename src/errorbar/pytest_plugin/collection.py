"""Convert marked tests to cases, as plain data that an xdist worker can send to its controller."""

import functools
import inspect
import os
import pickle
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import TestCase

import msgspec
import pytest

from errorbar.errors import InputError, format_suggestion
from errorbar.operations.pytest_baselines import find_unrecorded_tests
from errorbar.pytest_plugin.definitions import (
    TestDefinition,
    build_definition,
    get_parameters,
    get_test_function,
    list_marked_functions,
)
from errorbar.pytest_plugin.hooks import MARKER
from errorbar.pytest_plugin.run_setup import get_session_baseline_path, load_baseline_fingerprints
from errorbar.pytest_plugin.settings import PluginSettings
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.settings import Repeat
from errorbar.suite import SecretRegistry
from errorbar.user_code.closure_fingerprint import digest_data, replace_root_paths, serialize_code

_MAX_VAR_LENGTH = 2000


class _MarkerArguments(msgspec.Struct):
    repeat: Repeat | None = None
    tags: str | tuple[str, ...] = ()
    cluster: str | None = None


def describe_collection(
    config: pytest.Config,
    items: Sequence[pytest.Item],
    files: Collection[str],
    deselected_items: Collection[pytest.Item],
    has_errors: bool,
) -> dict[str, Any]:
    """Return the cases of `items` and how they were selected, or `{"error": message}` for invalid input.

    `deselected_items` are marked tests. `has_errors` means that collection failed, so tests may be missing.
    """
    # Node id arguments and --lf exclude tests before they are collected.
    has_node_ids = any("::" in argument for argument in config.args)
    last_failed = config.cache.get("cache/lastfailed", {}) if config.getoption("lf", False) else {}
    has_deselection, is_filtered_by_path = (
        bool(has_errors or deselected_items or has_node_ids or last_failed),
        _is_filtered_by_path(config),
    )
    try:
        settings = PluginSettings.read(config)
        _reject_secrets_in_ids(items)
        cases = [_build_case(item, settings) for item in items]
        if len({case["id"] for case in cases}) < len(items):
            raise InputError("a marked test was collected twice, and would count as two cases.")
        ungated = False
        if (
            cases
            and (has_deselection or is_filtered_by_path)
            and (baseline_tests := load_baseline_fingerprints(settings))
        ):
            uncollected_files = (
                {case.partition("::")[0] for case in baseline_tests}.difference(files)
                if is_filtered_by_path
                else ()
            )
            fingerprints = set(baseline_tests.values())
            is_new = not any(
                case["id"] in baseline_tests or case["fingerprint"] in fingerprints for case in cases
            )
            # Rewritten tests also look new, so require evidence that the baseline's tests were deselected.
            ungated = is_new and (
                has_node_ids
                or all(item.nodeid in last_failed for item in items)
                or any(get_case_id(item) in baseline_tests for item in deselected_items)
                or any((settings.root / file).exists() for file in uncollected_files)
            )
        if ungated:
            settings = PluginSettings.read(config, ungated=True)
            cases = [_build_case(item, settings) for item in items]
        if settings.recording == "update":
            fingerprints_by_id = {case["id"]: case["fingerprint"] for case in cases}
            unrecorded_ids = find_unrecorded_tests(get_session_baseline_path(settings), fingerprints_by_id)
            cases = [case if case["id"] in unrecorded_ids else case | {"trials": 0} for case in cases]
    except InputError as error:
        return {"error": str(error)}
    is_partial = bool(has_errors or has_node_ids or last_failed)
    return {
        "cases": cases,
        "definitions": None
        if settings.git_ref is None
        else pickle.dumps(describe_tests(list_marked_functions(items))),
        "deselected_ids": None if is_partial else set(map(get_case_id, deselected_items)),
        "files": sorted(files),
        "has_deselection": has_deselection,
        "is_filtered_by_path": is_filtered_by_path,
        "ungated": ungated,
    }


def describe_tests(items: Sequence[pytest.Function]) -> list[TestDefinition]:
    return [
        build_definition(item, get_case_id(item), _get_root_paths(item.config.rootpath)) for item in items
    ]


def get_case_id(item: pytest.Item) -> str:
    """Return the node id without the root directory, so that it is the same in every checkout."""
    return replace_root_paths(item.nodeid, _get_root_paths(item.config.rootpath))


@functools.cache
def _get_root_paths(root: Path) -> frozenset[str]:
    return frozenset(str(path) for path in (root, root.resolve()) if path != path.parent)


def _reject_secrets_in_ids(items: Sequence[pytest.Item]) -> None:
    secrets = SecretRegistry(os.environ)
    for item in items:
        if (redacted_id := secrets.redact_text(item.nodeid)) != item.nodeid:
            raise InputError(
                f"{redacted_id}: the test's id contains a credential, which would be saved in the run "
                "and the baseline. Name the parameters with ids=, or read the credential in a fixture."
            )


def _is_filtered_by_path(config: pytest.Config) -> bool:
    """Return whether path arguments or `--ignore` exclude files that plain `pytest` would collect."""
    if config.getoption("ignore") or config.getoption("ignore_glob"):
        return True
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return False
    argument_paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    default_paths: list[Path] = [
        (config.rootpath / path).resolve() for path in config.getini("testpaths") or ["."]
    ]
    return not all(any(path.is_relative_to(start) for start in argument_paths) for path in default_paths)


def _build_case(item: pytest.Item, settings: PluginSettings) -> dict[str, Any]:
    if not isinstance(item, pytest.Function) or issubclass(item.cls or object, TestCase):
        raise InputError(f"{item.nodeid}: only a plain test function or method can be marked.")
    if "subtests" in item.fixturenames or inspect.isasyncgenfunction(item.function):
        raise InputError(f"{item.nodeid}: a trial has one outcome. Use parametrize, not subtests or yield.")
    markers = [_parse_marker(mark, item) for mark in item.iter_markers(MARKER)]
    tags = [
        tag for marker in markers for tag in ([marker.tags] if isinstance(marker.tags, str) else marker.tags)
    ]
    parameters = get_parameters(item)
    for name, value in parameters.items():
        if inspect.isgenerator(value):
            raise InputError(
                f"{item.nodeid}: the parameter {name!r} is a generator, which the first trial would exhaust. "
                "Pass a list."
            )
    code = getattr(get_test_function(item), "__code__", None)
    return {
        "id": get_case_id(item),
        "fingerprint": compute_digest(
            encode_canonical_json(
                [
                    code and _compute_code_digest(code, code.co_filename),
                    digest_data(parameters, _get_root_paths(settings.root)),
                ]
            )
        ),
        "tags": list(dict.fromkeys(tags)),
        "cluster": next((marker.cluster for marker in markers if marker.cluster), None),
        "vars": {name: format_value(value)[:_MAX_VAR_LENGTH] for name, value in parameters.items()},
        "trials": settings.get_trial_count(
            next((marker.repeat for marker in markers if marker.repeat), None)
        ),
    }


@functools.lru_cache(maxsize=16)
def _compute_code_digest(code: CodeType, file: str) -> str:
    return compute_digest(encode_canonical_json(serialize_code(code, rewritten=True)))


def _parse_marker(mark: pytest.Mark, item: pytest.Item) -> _MarkerArguments:
    if mark.args:
        raise InputError(f"{item.nodeid}: the marker takes keywords, as in errorbar(repeat=5).")
    for name in mark.kwargs.keys() - set(_MarkerArguments.__struct_fields__):
        raise InputError(
            f"{item.nodeid}: the marker has no {name!r}. "
            f"{format_suggestion(name, _MarkerArguments.__struct_fields__)}"
        )
    try:
        return msgspec.convert(dict(mark.kwargs), _MarkerArguments)
    except msgspec.ValidationError as error:
        raise InputError(f"{item.nodeid}: in the marker: {str(error).replace('$.', '')}.") from None


def format_value(value: object) -> str:
    """Return `value` as valid Unicode text, without memory addresses."""
    try:
        text = value if isinstance(value, str) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    except Exception:
        text = type(value).__name__
    return text.encode(errors="replace").decode()
