"""Synchronize the local trial history with the team server's.

The gate reads and writes only the local history. A failed request is a notice, and never changes a verdict.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import batched, chain

import msgspec

from errorbar.errors import InputError, ServerError
from errorbar.operations.sharing import is_server_configured
from errorbar.records.server_api import MAX_HISTORY_KEYS, HistoryManifestUpload, includes_scope
from errorbar.records.snapshot import Origin
from errorbar.records.trial_history import EarlierRun
from errorbar.store.git_metadata import add_ci_metadata
from errorbar.store.trial_history import HISTORY_FORMAT, SystemTrials, TrialHistory
lazy from errorbar.remote import TeamServerClient

_READ_TIMEOUT_S = 30
_UPLOAD_BATCH_BYTES = 8 << 20


def download_history(
    history: TrialHistory,
    systems: Collection[str],
    comparison_keys: Collection[str],
    case_count: int,
    on_notice: Callable[[str], object],
) -> None:
    """Copy the server's trials of `systems`, and its earlier runs of `comparison_keys`, to `history`."""
    if not is_server_configured():
        return
    with _report_failure(on_notice, "Continuing without"), _connect(history) as shared:
        for system in systems:
            shared.download_system(system)
        for comparison_key in comparison_keys:
            shared.download_earlier_runs(comparison_key, case_count)
        on_notice(shared.describe_access())


@contextlib.contextmanager
def share_recorded_history(
    history: TrialHistory,
    systems: Collection[str],
    comparison_keys: Collection[str],
    run_id: str,
    on_notice: Callable[[str], object],
) -> Iterator[None]:
    """Upload what the block records in `history`, as far as the API key's scope allows."""
    is_synchronized = False
    if is_server_configured():
        with _report_failure(on_notice, "Added nothing to"), _connect(history) as shared:
            # An upload replaces a manifest, so it must extend the server's latest one.
            for system in systems if shared.can_write_trials else ():
                shared.download_system(system)
            is_synchronized = True
    yield
    if is_synchronized:
        with _report_failure(on_notice, "Could not update"), _connect(history) as shared:
            for comparison_key in comparison_keys if shared.can_write_runs else ():
                shared.upload_earlier_run(comparison_key, run_id)
            for system in systems if shared.can_write_trials else ():
                shared.upload_system(system)


@contextlib.contextmanager
def _report_failure(on_notice: Callable[[str], object], consequence: str) -> Iterator[None]:
    try:
        yield
    except (InputError, ServerError) as error:
        on_notice(f"{consequence} the shared trial history: {error}")


@contextlib.contextmanager
def _connect(history: TrialHistory) -> Iterator[_SharedHistory]:
    with TeamServerClient(os.environ, _READ_TIMEOUT_S) as client:
        yield _SharedHistory(client, history)


class _SharedHistory:
    """Copies entries between the local history and the server."""

    def __init__(self, client: TeamServerClient, history: TrialHistory) -> None:
        self._client, self._history, self._identity = client, history, client.get_identity()
        is_pull_request = add_ci_metadata(Origin(), os.environ).proposed
        self.can_write_runs = includes_scope(self._identity.scope, "write")
        self.can_write_trials = self._identity.scope == "trusted" and not is_pull_request

    def describe_access(self) -> str:
        verb = "Sharing" if self.can_write_trials else "Reading"
        notice = f"{verb} the trial history of {self._identity.project} at {self._client.origin}."
        if self._identity.scope == "trusted" and not self.can_write_trials:
            notice += " This pull request has a trusted key, with which its code could forge that history."
        return notice

    def download_system(self, system: str) -> None:
        content = self._client.get_history_manifest(_format_key(system))
        shared_trials = _decode_manifest(content) if content else {}
        history = self._history
        with history.begin_write():
            history.merge_grades(chain.from_iterable(shared_trials.values()))
            # Local trials may come from any build, so a build that uploads discards them.
            trials = {} if self.can_write_trials else history.read_trials(system)
            for inputs_digest, row in shared_trials.items():
                local_ids = {trial.id for trial in trials.get(inputs_digest, ())}
                # A case keeps its local trials only if they extend the server's, which drift can reset.
                if not local_ids.issuperset(trial.id for trial in row):
                    trials[inputs_digest] = row
            history.write_manifest(system, trials)
        if not shared_trials:
            return
        available_ids = _list_answer_ids(shared_trials)
        missing_ids = set(available_ids).difference(_list_answer_ids(history.read_trials(system)))
        for batch in batched(missing_ids, MAX_HISTORY_KEYS, strict=False):
            ids_by_key = {_format_key(trial_id): trial_id for trial_id in batch}
            outputs = self._client.get_history_outputs(list(ids_by_key))
            with history.begin_write():
                for key in outputs.keys() & ids_by_key.keys():
                    history.write_packed_answer(ids_by_key[key], outputs[key])
        with history.begin_write():
            history.evict_rows()

    def upload_system(self, system: str) -> None:
        if not (trials := self._history.read_trials(system)):
            return
        ids_by_key = {_format_key(trial_id): trial_id for trial_id in _list_answer_ids(trials)}
        manifest = HistoryManifestUpload(zlib.compress(msgspec.json.encode(trials)), list(ids_by_key))
        missing_keys = self._client.put_history_manifest(_format_key(system), manifest)
        batch: dict[str, bytes] = {}
        batch_bytes = 0
        for key in ids_by_key.keys() & missing_keys:
            if content := self._history.read_packed_answer(ids_by_key[key]):
                batch[key] = content
                batch_bytes += len(content)
            if len(batch) == MAX_HISTORY_KEYS or batch_bytes >= _UPLOAD_BATCH_BYTES:
                self._client.put_history_outputs(batch)
                batch, batch_bytes = {}, 0
        if batch:
            self._client.put_history_outputs(batch)

    def download_earlier_runs(self, comparison_key: str, case_count: int) -> None:
        contents = self._client.list_history_runs(_format_key(comparison_key))
        shared_runs = dict(filter(None, (_decode_earlier_run(content, case_count) for content in contents)))
        with self._history.begin_write():
            local_runs = self._history.read_earlier_runs(comparison_key)
            for run_id, run in shared_runs.items():
                if run_id not in local_runs:
                    self._history.write_earlier_run(comparison_key, run_id, run)

    def upload_earlier_run(self, comparison_key: str, run_id: str) -> None:
        """Upload the evidence of the run `run_id`, which has one entry for each measure."""
        for key, run in self._history.read_earlier_runs(comparison_key).items():
            if key.rpartition(":")[0] == run_id:
                self._client.add_history_run(_format_key(comparison_key), msgspec.json.encode((key, run)))


def _format_key(name: str | int) -> str:
    return f"{HISTORY_FORMAT}-{name}"


def _list_answer_ids(trials: SystemTrials) -> list[int]:
    return [trial.id for row in trials.values() for trial in row if trial.has_answer]


def _decode_manifest(content: bytes) -> SystemTrials:
    """Return the trials in `content`, or no trials if it is corrupt."""
    try:
        return msgspec.json.decode(zlib.decompress(content), type=SystemTrials)
    except zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return {}


def _decode_earlier_run(content: bytes, case_count: int) -> tuple[str, EarlierRun] | None:
    """Return the run id and the evidence in `content`, or `None` if it is malformed or out of range."""
    try:
        run_id, run = msgspec.json.decode(content, type=tuple[str, EarlierRun])
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None
    has_valid_cases = all(0 <= rank < case_count for rank in run.broken_cases)
    return (run_id, run) if has_valid_cases and abs(run.drop) < 2 and run.variance >= 0 else None
