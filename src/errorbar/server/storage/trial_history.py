"""The shared trial history: manifests, outputs and earlier runs, whose content is opaque to the server."""

from collections.abc import Collection, Mapping, Sequence
from itertools import batched
from typing import Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, or_, select, update

from errorbar.records.server_api import MAX_HISTORY_KEYS
from errorbar.server.storage.database import ServerDatabase, get_unix_time
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.tables import history_entries

_EntryKind = Literal["manifest", "output", "run", "trusted run"]


class _Quota(NamedTuple):
    max_count: int
    max_bytes: int


# Per project. Each kind has its own, so a key with the write scope cannot evict what a trusted key wrote.
_QUOTAS: dict[_EntryKind, _Quota] = {
    "manifest": _Quota(256, 128 << 20),
    "output": _Quota(500_000, 512 << 20),
    "run": _Quota(2000, 32 << 20),
    "trusted run": _Quota(2000, 32 << 20),
}
_RETENTION_S = 30 * 86_400
_RENEWAL_INTERVAL_S = 3600
_MAX_RUNS_PER_COMPARISON = 50

_columns = history_entries.c


class TrialHistoryRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def get_manifest(self, project: ServerProject, system: str) -> bytes | None:
        return self._get_contents(project, "manifest", [system]).get(system)

    def put_manifest(
        self, project: ServerProject, system: str, content: bytes, output_keys: Sequence[str]
    ) -> list[str]:
        """Replace the manifest, renew the outputs in `output_keys`, and return those that are not stored."""
        now, referenced_keys = get_unix_time(), set(output_keys)
        query = select(_columns.id, _columns.key, _columns.written).where(_match(project, "output"))
        rows = [row for row in self._database.fetch_all(query) if row.key in referenced_keys]
        renewed_ids = (row.id for row in rows if row.written < now - _RENEWAL_INTERVAL_S)
        with self._database.begin_write() as connection:
            _replace_entries(connection, project, "manifest", {system: content})
            for batch in batched(renewed_ids, MAX_HISTORY_KEYS, strict=False):
                connection.execute(update(history_entries).where(_columns.id.in_(batch)).values(written=now))
        stored_keys = {row.key for row in rows}
        return [key for key in output_keys if key not in stored_keys]

    def get_outputs(self, project: ServerProject, keys: Collection[str]) -> dict[str, bytes]:
        return self._get_contents(project, "output", keys)

    def put_outputs(self, project: ServerProject, outputs: Mapping[str, bytes]) -> None:
        if outputs:
            with self._database.begin_write() as connection:
                _replace_entries(connection, project, "output", outputs)

    def list_runs(self, project: ServerProject, comparison: str, *, trusted_only: bool) -> list[bytes]:
        """Return the most recent runs of `comparison`, oldest first."""
        kinds: list[_EntryKind] = ["trusted run"] if trusted_only else ["trusted run", "run"]
        query = select(_columns.content).where(_match(project, *kinds), _columns.key == comparison)
        rows = self._database.fetch_all(query.order_by(_columns.id.desc()).limit(_MAX_RUNS_PER_COMPARISON))
        return [row.content for row in reversed(rows)]

    def add_run(self, project: ServerProject, comparison: str, content: bytes, *, is_trusted: bool) -> None:
        with self._database.begin_write() as connection:
            _add_entries(connection, project, "trusted run" if is_trusted else "run", {comparison: content})

    def count_systems(self, project: ServerProject) -> int:
        return int(self._database.fetch_all(select(func.count()).where(_match(project, "manifest")))[0][0])

    def clear(self, project: ServerProject) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(history_entries).where(_columns.project_id == project.id))

    def drop_expired(self) -> None:
        with self._database.begin_write() as connection:
            connection.execute(
                delete(history_entries).where(_columns.written < get_unix_time() - _RETENTION_S)
            )

    def _get_contents(
        self, project: ServerProject, kind: _EntryKind, keys: Collection[str]
    ) -> dict[str, bytes]:
        query = select(_columns.key, _columns.content).where(_match(project, kind), _columns.key.in_(keys))
        return {row.key: row.content for row in self._database.fetch_all(query)}


def _match(project: ServerProject, *kinds: _EntryKind) -> ColumnElement[bool]:
    return (_columns.project_id == project.id) & _columns.kind.in_(kinds)


def _replace_entries(
    connection: Connection, project: ServerProject, kind: _EntryKind, contents: Mapping[str, bytes]
) -> None:
    connection.execute(delete(history_entries).where(_match(project, kind), _columns.key.in_(contents)))
    _add_entries(connection, project, kind, contents)


def _add_entries(
    connection: Connection, project: ServerProject, kind: _EntryKind, contents: Mapping[str, bytes]
) -> None:
    """Insert `contents`, then delete the least recently written entries that exceed the quota of `kind`."""
    connection.execute(
        insert(history_entries).values(project_id=project.id, kind=kind, written=get_unix_time()),
        [{"key": key, "size": len(content), "content": content} for key, content in contents.items()],
    )
    quota, condition = _QUOTAS[kind], _match(project, kind)
    count, size = connection.execute(select(func.count(), func.sum(_columns.size)).where(condition)).one()
    if count <= quota.max_count and (size or 0) <= quota.max_bytes:
        return
    newest_first = (_columns.written.desc(), _columns.id.desc())
    totals = (
        select(
            _columns.id,
            func.count().over(order_by=newest_first).label("entry_count"),
            func.sum(_columns.size).over(order_by=newest_first).label("size"),
        )
        .where(condition)
        .subquery()
    )
    excess_ids = select(totals.c.id).where(
        or_(totals.c.entry_count > quota.max_count, totals.c.size > quota.max_bytes)
    )
    connection.execute(delete(history_entries).where(_columns.id.in_(excess_ids)))
