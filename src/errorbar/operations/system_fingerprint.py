"""Identify a system under test by its configuration and its code."""

from collections.abc import Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from errorbar.engine.attribution import is_app_config
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.snapshot import Origin, Snapshot, SourceRun
from errorbar.store import read_origin
from errorbar.store.git_metadata import may_read_documents, read_commit_origin
from errorbar.suite import ConfiguredSystem, LoadedSuite, Variant

JUDGE_ROLES = ("grader", "embedder")

SystemMatch = Literal["same", "unverified", "changed"]
"""With "unverified", the settings are the same and the code is unknown, as outside git."""


def compute_system_key(config: Mapping[str, Any], code: str | None = None) -> str:
    # Neither the judge nor the name of a file of saved answers is part of the system.
    system_config = {name: value for name, value in config.items() if name not in (*JUDGE_ROLES, "outputs")}
    return compute_digest(encode_canonical_json([system_config, code]))


def compute_system_keys(suite: LoadedSuite) -> dict[str, str]:
    """Return the system key of each variant, by variant name."""
    code = read_suite_git_metadata(suite).code if any(map(_runs_unversioned_code, suite.variants)) else None
    return {
        variant.name: compute_system_key(
            variant.info.config, code if _runs_unversioned_code(variant) else None
        )
        for variant in suite.variants
    }


def find_baseline_variants(baseline: Snapshot, suite: LoadedSuite) -> list[str]:
    """Return the names of the suite's variants that are known to match a system in `baseline`."""
    configs = {compute_system_key(variant.config) for variant in baseline.variants}
    matching_variants = [
        variant for variant in suite.variants if compute_system_key(variant.info.config) in configs
    ]
    if not any(map(_runs_unversioned_code, matching_variants)):
        return [variant.name for variant in matching_variants]
    # Outside git, the configuration is all that can be known.
    is_same_code = has_same_code(
        baseline.sources[0].origin, read_suite_git_metadata(suite), suite.path.parent
    )
    return [
        variant.name for variant in matching_variants if is_same_code or not _runs_unversioned_code(variant)
    ]


def has_code_changed(suite: LoadedSuite, since: Origin) -> bool:
    """Return whether an unversioned function, command or endpoint has different code than at `since`."""
    return any(map(_runs_unversioned_code, suite.variants)) and since.code not in (
        None,
        read_suite_git_metadata(suite).code,
    )


def read_suite_git_metadata(suite: LoadedSuite) -> Origin:
    """Read the git metadata. The code digest excludes suite and case files, which count as configuration."""
    return read_origin(suite.path.parent, list_suite_files(suite))


def list_suite_files(suite: LoadedSuite) -> list[Path]:
    sources = {suite.path, *(case.location.source for case in suite.all_cases)}
    return [path for path in sources if isinstance(path, Path)]


def match_system(source: SourceRun, baseline: Snapshot, current: Snapshot, directory: Path) -> SystemMatch:
    """Return whether `source`, a run of `baseline`, tested the same system as the run of `current`."""
    if not has_same_settings(source, current, baseline):
        return "changed"
    configs = [variant.config for variant in current.variants]
    return match_code(configs, source.origin, current.sources[0].origin, directory)


def match_code(
    configs: Iterable[Mapping[str, Any]], old: Origin, new: Origin, directory: Path
) -> SystemMatch:
    """Return whether the variants with `configs` run the same code at `old` and at `new`."""
    if not any(runs_code(config) and "version" not in config for config in configs):
        return "same"
    if old.code is None or new.code is None:
        return "unverified"
    return "same" if has_same_code(old, new, directory) else "changed"


def runs_code(config: Mapping[str, Any]) -> bool:
    """Return whether the answers of the variant with `config` may depend on files in the repository."""
    return is_app_config(config) or "tools" in config or config.get("type") == "promptfoo-prompt"


def has_same_settings(source: SourceRun, snapshot: Snapshot, other: Snapshot) -> bool:
    """Return whether `source` had the settings of `snapshot`, with its judges, those of `other`, or none."""
    candidates: list[dict[str, Any]] = [get_judges(snapshot), get_judges(other), {}]
    return any(source.system == compute_settings_digest(snapshot, judges) for judges in candidates)


def get_judges(snapshot: Snapshot) -> dict[str, Any]:
    return {role: config for role, config in snapshot.variants[0].config.items() if role in JUDGE_ROLES}


def replace_judges(config: Mapping[str, Any], judges: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in JUDGE_ROLES} | dict(judges)


def compute_settings_digest(snapshot: Snapshot, judges: Mapping[str, Any]) -> str:
    """Return the `SourceRun.system` of a run that has the variants of `snapshot` and `judges`."""
    configs = {variant.name: replace_judges(variant.config, judges) for variant in snapshot.variants}
    return compute_digest(encode_canonical_json(configs))


def has_same_code(old: Origin, new: Origin, directory: Path) -> bool:
    """Return whether `old` and `new` differ at most in project documents that no source file names."""
    if old.code == new.code:
        return True
    origins: list[Origin | None] = [old, new]
    # Version 1 has no digest without documents, so the commits are compared.
    if not old.code_without_documents and old.commit and new.commit and not (old.dirty or new.dirty):
        origins += [read_commit_origin(directory, commit) for commit in (old.commit, new.commit)]
    digests = [origin and (origin.code_without_documents or origin.code) for origin in origins]
    is_equal = any(first and first == second for first, second in batched(digests, 2, strict=True))
    return is_equal and not may_read_documents(directory)


def _runs_unversioned_code(variant: Variant) -> bool:
    source = variant.source
    return (
        isinstance(source, ConfiguredSystem)
        and not source.provider.is_model
        and source.provider.version is None
    )
