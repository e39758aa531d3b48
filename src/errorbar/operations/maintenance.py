"""Import a suite, and manage its cache."""

import contextlib
from pathlib import Path

from msgspec import Struct

from errorbar.errors import InputError
from errorbar.operations.sources import StrPath, resolve_state_directory
from errorbar.parsing.location import format_path
from errorbar.store import CacheStats, SqliteResponseCache, remove_cache
from errorbar.store.trial_history import get_history_path
from errorbar.suite import SUITE_FILES
lazy from errorbar.operations.base_runtime.ignored_digests import JOURNAL_NAME
lazy from errorbar.parsing.otlp_detection import reject_otlp_file
lazy from errorbar.suite.promptfoo.yaml_export import export_native_suite


class ImportedSuite(Struct, frozen=True):
    path: Path
    variables: list[str]
    """The environment variables that replace the credentials found in the config."""


def import_suite(config: StrPath, out: StrPath | None = None) -> ImportedSuite:
    """Convert the promptfoo `config` to a suite at `out`, or beside `config`. Never overwrite a file."""
    source = Path(config).absolute()
    reject_otlp_file(source)
    target = Path(out).absolute() if out else source.with_name(SUITE_FILES[0])
    if target.suffix not in (".yaml", ".yml"):
        raise InputError(f"the suite is YAML, so {format_path(target)} must end in .yaml.")
    text, variables = export_native_suite(source, target)
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{format_path(target)} already exists. Name another file with --out.") from None
    except OSError as error:
        raise InputError(f"cannot write {format_path(target)}: {error.strerror}.") from None
    return ImportedSuite(target, variables)


def get_cache_stats(suite: StrPath | None = None) -> CacheStats:
    path = resolve_state_directory(suite)[0].cache_path
    if not path.exists():
        return CacheStats(format_path(path), 0, 0)
    with contextlib.closing(SqliteResponseCache(path)) as cache:
        return cache.get_stats()


def clear_cache(suite: StrPath | None = None) -> None:
    """Delete the response cache and the local trial history."""
    state_directory = resolve_state_directory(suite)[0]
    remove_cache(state_directory.cache_path)
    remove_cache(get_history_path(state_directory.root))
    (state_directory.root / JOURNAL_NAME).unlink(missing_ok=True)


def prune_cache(days: int, suite: StrPath | None = None) -> int:
    """Delete cached responses that have been unused for `days` days, and return their count."""
    path = resolve_state_directory(suite)[0].cache_path
    if not path.exists():
        return 0
    with contextlib.closing(SqliteResponseCache(path)) as cache:
        return cache.drop_unused(days)
