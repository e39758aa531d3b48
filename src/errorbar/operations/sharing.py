"""Upload runs to the team server, and pin its baselines."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from errorbar.analysis import summarize_baseline
from errorbar.errors import InputError, ServerError
from errorbar.operations.sources import (
    SERVER_BASELINE,
    SERVER_PREFIX,
    StrPath,
    create_server_client,
    fetch_baseline,
    resolve_state_directory,
)
from errorbar.parsing.location import format_path
from errorbar.records.comparison import BaselineChange
from errorbar.records.report import BaselineSummary
from errorbar.records.server_api import KEY_VARIABLE, SERVER_VARIABLE, Pin, PinRequest
from errorbar.records.snapshot import Origin
from errorbar.store import LATEST, StateDirectory, is_run_file, read_baseline
from errorbar.store.run_file import read_header_and_footer
from errorbar.suite import LoadedSuite, find_suite, has_suite, read_suite_name
lazy from errorbar.remote import SharedCache, TeamServerClient

_CACHE_TIMEOUT_S = 10


class ShareResult(Struct, frozen=True):
    run: str
    link: str
    notes: list[str]
    baseline_change: BaselineChange | None
    pending_branch: str | None
    """The followed branch whose baseline this recording replaces only after an explicit accept."""


class PinnedBaseline(Struct, frozen=True):
    pin: Pin
    baseline: BaselineSummary | None
    """`None` until a followed branch has an eligible run."""


def share_run(run: StrPath = LATEST, *, suite: StrPath | None = None) -> ShareResult:
    """Upload a stored run. The upload is idempotent. Raise `ServerError` if the server rejects it."""
    state_directory, name = resolve_state_directory(suite)
    return _upload_run_file(state_directory.find_run(os.fspath(run), name))


def _upload_run_file(path: Path) -> ShareResult:
    if not is_run_file(path):
        raise InputError(f"{format_path(path)} is not an errorbar run, and only those can be shared.")
    header, end = read_header_and_footer(path) or (None, None)
    if header is None or end is None:
        raise InputError(f"the run {path.stem} is still running, or was killed. Finish it with --resume.")
    with create_server_client() as client:
        try:
            uploaded = client.upload_run(path)
        except (InputError, ServerError) as error:
            raise ServerError(
                f"the run was not shared: {error} It is kept, so try again with: "
                f"errorbar share {format_path(path)}"
            ) from None
        page = uploaded.run.page + ("/compare" if header.options.against is not None else "")
        pending_branch = header.origin.branch if uploaded.pending else None
        return ShareResult(
            header.id, client.origin + page, uploaded.notes, uploaded.baseline_change, pending_branch
        )


def check_can_share() -> None:
    """Check the key's write scope before any paid call. Ignore an outage, which may end before upload."""
    with create_server_client() as client, contextlib.suppress(ServerError):
        if client.get_identity().scope == "read":
            raise InputError("--share needs a key with the write scope, and this one can only read.")


def pin_baseline(
    run: StrPath | None = None,
    *,
    branch: str | None = None,
    suite: StrPath | None = None,
    accept: bool = False,
) -> PinnedBaseline:
    """Set the suite's `server:baseline` to `run`, uploading it if necessary, or to follow `branch`.

    Unless `accept` is set, a significant drop or fewer trials raises `UnacceptedChangeError`.
    """
    (state_directory, name), reference = _resolve_suite(suite), None if run is None else os.fspath(run)
    if (reference is None) == (branch is None):
        raise InputError("name a run to pin, such as latest, or a --branch to follow, but not both.")
    if reference is not None:
        on_server = reference.startswith(SERVER_PREFIX)
        reference = (
            reference.removeprefix(SERVER_PREFIX)
            if on_server
            else _upload_run_file(state_directory.find_run(reference, name)).run
        )
    try:
        choice = convert({"run": reference, "branch": branch, "accept": accept}, PinRequest)
    except ValidationError:
        raise InputError(f"{reference or branch!r} is not the name of a run or a branch.") from None
    with create_server_client() as client:
        return _load_pinned_baseline(client.pin_baseline(name, choice), state_directory)


def get_pinned_baseline(suite: StrPath | None = None) -> PinnedBaseline:
    state_directory, name = _resolve_suite(suite)
    with create_server_client() as client:
        return _load_pinned_baseline(client.get_pin(name), state_directory)


def unpin_baseline(suite: StrPath | None = None) -> str:
    """Remove the suite's pin from the server and return the suite name. Its runs are kept."""
    _, name = _resolve_suite(suite)
    with create_server_client() as client:
        client.unpin_baseline(name)
    return name


def _resolve_suite(suite: StrPath | None) -> tuple[StateDirectory, str]:
    """Return the state directory and suite name. Without a suite file, use the suite of the newest run."""
    if (directory := Path(suite or ".")).is_dir() and not has_suite(directory):
        for _, header, _ in StateDirectory(directory).iter_runs():
            return StateDirectory(directory), header.suite
    path = find_suite(suite)
    return StateDirectory(path.parent), read_suite_name(path)


def _load_pinned_baseline(pin: Pin, state_directory: StateDirectory) -> PinnedBaseline:
    if not pin.runs:
        return PinnedBaseline(pin, None)
    baseline = read_baseline(fetch_baseline(state_directory, pin.suite, None))
    summary = summarize_baseline(baseline, SERVER_BASELINE)
    return PinnedBaseline(pin, replace(summary, baseline_change=pin.baseline_change))


def is_server_configured() -> bool:
    return all(os.environ.get(name, "").strip() for name in (SERVER_VARIABLE, KEY_VARIABLE))


@contextlib.contextmanager
def open_shared_cache(
    suite: LoadedSuite, origin: Origin, on_notice: Callable[[str], None]
) -> Iterator[SharedCache | None]:
    """Yield the team server's response cache, or `None` unless the environment sets a server and a key."""
    if not is_server_configured():
        yield None
        return
    # An uncommitted edit can change a function's responses without changing its version.
    has_uncommitted_code = origin.dirty and any(
        system.cacheable and not system.provider.is_model for system in suite.systems
    )
    with (
        TeamServerClient(os.environ, _CACHE_TIMEOUT_S) as client,
        SharedCache(client, on_notice, allow_writes=not has_uncommitted_code) as cache,
    ):
        yield cache
