"""The `.errorbar/` directory beside a suite, and lookup of the runs in it."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path

from errorbar.errors import InputError, StoreError
from errorbar.parsing.location import format_path
from errorbar.records.run import RunFooter, RunHeader, RunLine
from errorbar.store.run_file import RunWriter, read_header_and_footer

LATEST = "latest"


def generate_run_id(now: datetime) -> str:
    """Return a new run id. Ids sort by start time."""
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond:05x}{secrets.token_hex(1)}"


class StateDirectory:
    """The `.errorbar/` directory of a suite."""

    def __init__(self, suite_directory: Path, *, for_shards: bool = False) -> None:
        """With `for_shards`, use a separate subdirectory, so that run lookups never return a shard."""
        self.root = suite_directory / ".errorbar"
        self.cache_path = self.root / "cache.sqlite"
        self._runs_directory = self.root / ("shards" if for_shards else "runs")

    def create(self) -> None:
        try:
            self._runs_directory.mkdir(parents=True, exist_ok=True)
            # A write to a full disk can leave the file empty.
            if not (ignore := self.root / ".gitignore").exists() or not ignore.stat().st_size:
                ignore.write_text("*\n")
        except OSError as error:
            raise StoreError(f"cannot write to {format_path(self.root)}: {error.strerror}.") from None

    def get_run_path(self, run_id: str) -> Path:
        return self._runs_directory / f"{run_id}.jsonl"

    @contextlib.contextmanager
    def begin_run(self, run_id: str, initial_lines: Iterable[RunLine]) -> Iterator[RunWriter]:
        """Create a run file atomically with `initial_lines`, and yield its writer.

        A file truncated before its baseline line could not be resumed.
        """
        path = self.get_run_path(run_id)
        temp_path = path.with_suffix(".part")
        with RunWriter(temp_path) as writer:
            try:
                writer.write(initial_lines)
                writer.path = temp_path.rename(path)
            finally:
                temp_path.unlink(missing_ok=True)
            yield writer

    def iter_runs(
        self, suite: str | None = None, on_unreadable: Callable[[InputError], object] | None = None
    ) -> Iterator[tuple[Path, RunHeader, RunFooter | None]]:
        """Yield the path, header and footer (`None` if unfinished) of each run, newest first.

        A corrupt file could be the requested run, so it raises `InputError` unless `on_unreadable` is given
        to handle the error.
        """
        for path in self._list_run_paths():
            try:
                if (header_and_footer := read_header_and_footer(path)) and suite in (
                    None,
                    header_and_footer[0].suite,
                ):
                    yield path, *header_and_footer
            except FileNotFoundError:
                pass
            except InputError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)

    def find_run(self, reference: str, suite: str | None = None) -> Path:
        """Return the run file for `reference`: `latest`, a path, a run id, or a prefix or suffix of an id."""
        if reference == LATEST:
            for path, _, _ in self.iter_runs(suite):
                return path
            of_suite = f" of the suite {suite!r}" if suite else ""
            raise InputError(
                f"there is no run{of_suite} in {format_path(self.root)}. Name the suite with --suite."
            )
        if reference and Path(reference).exists():
            return Path(reference)
        matches = [
            path for path in self._list_run_paths() if reference and _matches_run_id(reference, path.stem)
        ]
        if len(matches) > 1:
            raise InputError(
                f"{reference!r} matches {len(matches)} runs. Give more of the id; see 'errorbar runs'."
            )
        if not matches:
            raise InputError(f"{reference!r} is neither a file nor a run in {format_path(self.root)}.")
        return matches[0]

    def _list_run_paths(self) -> list[Path]:
        return sorted(self._runs_directory.glob("*.jsonl"), reverse=True)


def _matches_run_id(reference: str, run_id: str) -> bool:
    return run_id.startswith(reference) or run_id.endswith(reference)
