"""Persistent storage: run files, baselines, holdout ledgers and the response cache."""

from errorbar.store.baselines import (
    check_replaceable,
    get_baseline_path,
    is_baseline_file,
    read_baseline,
    write_baseline,
)
from errorbar.store.cache import CachedResponse, CacheStats, SqliteResponseCache, remove_cache
from errorbar.store.git_metadata import read_origin
from errorbar.store.ledger import get_ledger_path, lock_parent_directory, read_ledger, write_ledger
from errorbar.store.run_file import RunWriter, is_run_file, read_details, read_run
from errorbar.store.state_directory import LATEST, StateDirectory, generate_run_id

__all__ = [
    "LATEST",
    "CacheStats",
    "CachedResponse",
    "RunWriter",
    "SqliteResponseCache",
    "StateDirectory",
    "check_replaceable",
    "generate_run_id",
    "get_baseline_path",
    "get_ledger_path",
    "is_baseline_file",
    "is_run_file",
    "lock_parent_directory",
    "read_baseline",
    "read_details",
    "read_ledger",
    "read_origin",
    "read_run",
    "remove_cache",
    "write_baseline",
    "write_ledger",
]
