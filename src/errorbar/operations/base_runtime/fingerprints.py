"""Identify each side's system by its content, and list the files in which the two differ."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from errorbar.operations.base_runtime.checkout import CODE_SUFFIXES, TreeMapping
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.store.baselines import BASELINE_SUFFIX
from errorbar.store.git_repository import GitRepository, TreeEntry
from errorbar.store.ledger import LEDGER_SUFFIX
from errorbar.suite import ConfiguredSystem, Variant

PROJECT_DOCUMENT = re.compile(r"(.*/)?(README|CHANGELOG|CONTRIBUTING|LICENSE)[^/]*|\.github/.*|.*\.gitignore")
_DEVELOPMENT_FILE = re.compile(
    r"(.*/)?((tests?|__tests__)/.*|test_[^/]*\.py|conftest\.py|[^/]*[._](test|spec)\.\w+"
    r"|\.(gitlab-ci\.yml|pre-commit-config\.yaml|editorconfig|dockerignore)|CODEOWNERS)"
)
_TEST_REPORT = re.compile(r"(.*/)?(junit[^/]*|coverage)\.xml")
_DEPENDENCY_FILE = re.compile(
    r"(requirements|constraints)(?![\w.-]*(dev|test|doc|lint))[\w.-]*\.(txt|lock)|pylock(\.\w+)?\.toml"
    r"|(uv|poetry|pdm|Pipfile|yarn|bun)\.lock|package-lock\.json|pnpm-lock\.yaml|pyproject\.toml"
)


def runs_code(variant: Variant) -> bool:
    """Return whether `variant` runs the user's code, which may read any file in the repository."""
    assert isinstance(variant.source, ConfiguredSystem)
    return not variant.source.provider.is_model or bool(variant.tool_registry.get_functions())


def is_auxiliary_file(name: str) -> bool:
    """Return whether the file `name` is a project document, a test or the configuration of a tool."""
    return bool(PROJECT_DOCUMENT.fullmatch(name) or _DEVELOPMENT_FILE.fullmatch(name))


def select_system_files(
    entries: Mapping[str, TreeEntry], root: Path, case_names: Collection[str], excluded_names: Collection[str]
) -> dict[str, TreeEntry]:
    """Return the `entries` that code may use. A case file is among them only if a source file names it."""
    repository, pathspecs = GitRepository(root), [f"*{suffix}" for suffix in CODE_SUFFIXES]
    unused_names = {
        name for name in case_names if not repository.find_files_containing([Path(name).name], pathspecs)
    }
    prefixes = tuple(f"{name}/" for name in (*excluded_names, *unused_names))
    return {
        name: entry
        for name, entry in entries.items()
        if not f"{name}/".startswith(prefixes)
        and not (name.endswith((BASELINE_SUFFIX, LEDGER_SUFFIX)) or _TEST_REPORT.fullmatch(name))
    }


def digest_data(value: Any) -> str:
    # A file name need not be valid UTF-8.
    return compute_digest(ascii(value).encode())


def compute_fingerprint(config: Mapping[str, Any], root: Path, *other_inputs: Any) -> str:
    """Return the fingerprint of a variant. It does not depend on where the repository's `root` is."""
    content = encode_canonical_json([config, *other_inputs])
    return compute_digest(content.replace(os.fsencode(f"{root}/"), b"/"))


def find_changed_dependency_file(
    changed_names: Iterable[str], suite_directory: Path, mapping: TreeMapping
) -> str | None:
    """Return a changed file that declares dependencies for a directory above or below `suite_directory`."""
    for name in changed_names:
        head_path, base_path = mapping.head_root / name, mapping.base_root / name
        is_related = suite_directory.is_relative_to(head_path.parent) or head_path.is_relative_to(
            suite_directory
        )
        if not (is_related and _DEPENDENCY_FILE.fullmatch(PurePosixPath(name).name) and base_path.is_file()):
            continue
        if not head_path.is_file() or not _read_requirements(base_path) <= _read_requirements(head_path):
            return name
    return None


def _read_requirements(path: Path) -> set[str]:
    """Return the requirements in `path`. If head has all of the base's, its environment suits the base."""
    text = path.read_text(errors="replace")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        document = {}
    if path.name == "pyproject.toml":
        poetry = document.get("tool", {}).get("poetry", {}).get("dependencies", {})
        return set(map(str, [*document.get("project", {}).get("dependencies", ()), *poetry.items()]))
    if packages := document.get("package") or document.get("packages"):
        return {
            f"{package.get('name')} {package.get('version')} {package.get('source')}"
            for package in packages
            if not {"editable", "virtual"} & set(package.get("source", ()))
        }
    if path.name == "package-lock.json":
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            return {
                f"{name} {package.get('version')} {package.get('integrity') or package.get('resolved')}"
                for name, package in json.loads(text)["packages"].items()
                if "node_modules/" in name and not package.get("dev")
            }
    if path.name.startswith(("requirements", "constraints")):
        return {re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()} - {""}
    if path.name == "yarn.lock":
        return {entry.strip() for entry in text.split("\n\n")}
    return {text}
