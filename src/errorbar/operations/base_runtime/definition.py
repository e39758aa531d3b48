"""Decide which suite defines the base's system: the base's own file, or head's definition."""

import ast
import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from errorbar.errors import InputError
from errorbar.operations.base_runtime.checkout import TreeMapping
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.location import SourceLocation
from errorbar.records.digest import encode_canonical_json
from errorbar.store.git_repository import GitRepository
from errorbar.suite import read_suite_settings
from errorbar.suite.spec import PromptSpec, SuiteSpec
from errorbar.suite.variants import parse_provider_entry
from errorbar.user_code import get_callable_name
from errorbar.user_code.function import get_registered_callable

_SYSTEM_KEYS = ("providers", "prompts", "tools", "max_tool_rounds")
_CODE_REFERENCE_KEYS = frozenset(
    {"type", "id", "function", "command", "input", "output", "timeout_s", "retries", "concurrency"}
    | {"count_as_failure", "side_effects", "price", "capture", "version"}
)
_VARIABLES_ONLY = re.compile(r"(\s*\{\{\s*\w+\s*\}\})+\s*")


class BaseDefinition(Struct, frozen=True):
    suite_path: Path
    """The suite's file in the base, which may not exist."""
    spec: SuiteSpec | None = None
    """The definition to use instead of that file's."""
    notes: tuple[str, ...] = ()


def read_head_spec(path: Path, document: dict[str, Any] | None) -> SuiteSpec:
    if document is None:
        return read_suite_settings(path)
    keys = {key: document[key] for key in (*_SYSTEM_KEYS, "base") if key in document}
    return convert_value(keys, SuiteSpec, SourceLocation("the suite"))


def find_base_definition(
    head_path: Path, head_spec: SuiteSpec, mapping: TreeMapping, commit: str, *, is_in_memory: bool
) -> BaseDefinition:
    path, notes = mapping.map_path(head_path), tuple[str, ...]()
    name = str(head_path.relative_to(mapping.head_root))
    is_in_base = path.is_file()
    if not is_in_base and (old_name := _find_previous_suite(name, mapping, commit)):
        path, notes, is_in_base = mapping.base_root / old_name, (f"The base's suite is {old_name}.",), True
    overrides = {key: getattr(head_spec, key) for key in _SYSTEM_KEYS}
    if is_in_memory:
        file_spec = read_suite_settings(head_path) if head_path.is_file() else SuiteSpec()
        overrides = {
            key: value
            for key, value in overrides.items()
            if encode_canonical_json(value) != encode_canonical_json(getattr(file_spec, key))
        }
        overrides = {key: _convert_override(key, value, mapping) for key, value in overrides.items()}
    if is_in_base:
        spec = replace(read_suite_settings(path), **overrides) if is_in_memory and overrides else None
        return BaseDefinition(path, spec, notes)
    if head_path.is_file():
        notes = (f"The base has no {name}, so head's suite runs the base's code and prompt files.",)
    path.parent.mkdir(parents=True, exist_ok=True)
    return BaseDefinition(path, replace(head_spec, tests=None, **overrides), notes)


def _find_previous_suite(name: str, mapping: TreeMapping, commit: str) -> str | None:
    """Return the base's name for head's suite file `name`: a rename, or the only suite that head deleted."""
    if not (mapping.head_root / name).is_file():
        return None
    repository = GitRepository(mapping.head_root)
    if previous_name := repository.find_previous_name(commit, name):
        return previous_name
    deleted_suites = []
    for deleted_name in repository.list_deleted_files(commit, ["*.yaml", "*.yml"]):
        with contextlib.suppress(InputError):
            if read_suite_settings(mapping.base_root / deleted_name).providers:
                deleted_suites.append(deleted_name)
    if len(deleted_suites) > 1:
        raise InputError(f"{name} could replace any of {', '.join(deleted_suites)}. Rename it with 'git mv'.")
    return next(iter(deleted_suites), None)


def list_prompt_texts(spec_prompts: list[str | PromptSpec] | str) -> list[str]:
    """Return each inline template and `file://` reference in a suite's `prompts`."""
    texts = []
    for entry in [spec_prompts] if isinstance(spec_prompts, str) else spec_prompts:
        if isinstance(entry, str):
            texts.append(entry)
        else:
            texts += [entry.text] if entry.text else [message.content for message in entry.messages or ()]
    return texts


def _convert_override(key: str, value: Any, mapping: TreeMapping) -> Any:
    """Return the base's form of a key that was set in Python. It may only refer to code and files.

    Any other value is head's, so a change to it would be on both sides.
    """
    if key == "providers":
        entries = [parse_provider_entry(entry, SourceLocation(key)) for entry in value]
        if all(entry.keys() <= _CODE_REFERENCE_KEYS for entry in entries):
            return [_convert_provider(entry, mapping) for entry in entries]
    elif key == "prompts" and all(
        text.startswith(FILE_PREFIX) or _VARIABLES_ONLY.fullmatch(text) for text in list_prompt_texts(value)
    ):
        return value
    raise InputError(
        f"{key!r} is set in Python, so its value in the base is unknown. Move it to a suite file."
    )


def _convert_provider(entry: dict[str, Any], mapping: TreeMapping) -> dict[str, Any]:
    function = get_registered_callable(str(entry.get("function")))
    return entry if function is None else entry | {"function": find_reference(function, mapping)}


def find_reference(function: Callable[..., Any], mapping: TreeMapping) -> str:
    """Return the reference by which the base imports its own version of `function`."""
    name = get_callable_name(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = Path(getattr(module, "__file__", None) or os.sep).resolve()
    if inspect.isclass(function) or getattr(module, name, None) is not function or not file.is_file():
        raise InputError(
            f"the callable {name!r} exists only in memory. Pass a function at the top level of a module."
        )
    assert module
    if "." in module.__name__ or file.name == "__init__.py":
        return f"{module.__name__}:{name}"
    if not file.is_relative_to(mapping.head_root):
        raise InputError(f"the callable {name!r} is defined in {file}, which is outside the repository.")
    base_file = mapping.map_path(file)
    if module.__name__ == "__main__" and base_file.is_file() and not _has_main_guard(base_file):
        raise InputError(
            f"importing {name!r} from the base's {file.name} would run that script. "
            "Move the function to a module, or put the run under 'if __name__ == \"__main__\"'."
        )
    return f"{file}:{name}"


def _has_main_guard(file: Path) -> bool:
    return any(
        isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
        for statement in ast.parse(file.read_bytes()).body
    )
