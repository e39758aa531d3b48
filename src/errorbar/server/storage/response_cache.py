"""The shared response cache. A key is a hash of the request, so a lookup requires the request."""

from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import delete, func, insert, select

from errorbar.errors import InputError
from errorbar.records.server_api import MAX_CACHE_ENTRY_BYTES
from errorbar.server.storage.database import ServerDatabase, get_unix_time
from errorbar.server.storage.errors import PayloadTooLargeError
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.tables import cached_responses
from errorbar.store import CachedResponse

RETENTION_DAYS = 30


class ResponseCacheRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def get_many(self, project: ServerProject, keys: Sequence[str]) -> dict[str, msgspec.Raw]:
        query = select(cached_responses).where(
            cached_responses.c.project_id == project.id, cached_responses.c.key.in_(keys)
        )
        return {row.key: msgspec.Raw(row.reply) for row in self._database.fetch_all(query)}

    def put_many(self, project: ServerProject, responses: Mapping[str, msgspec.Raw]) -> None:
        """Store `responses`, overwriting existing keys, since the model behind a model name can change."""
        for key, response in responses.items():
            if len(response) > MAX_CACHE_ENTRY_BYTES:
                raise PayloadTooLargeError(
                    f"A cached response must be at most {MAX_CACHE_ENTRY_BYTES >> 10} KiB."
                )
            try:
                msgspec.json.decode(response, type=CachedResponse)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise InputError(f"The cached response {key} is malformed: {error}.") from None
        rows = [{"key": key, "reply": bytes(response)} for key, response in responses.items()]
        if rows:
            with self._database.begin_write() as connection:
                connection.execute(
                    delete(cached_responses).where(
                        cached_responses.c.project_id == project.id, cached_responses.c.key.in_(responses)
                    )
                )
                connection.execute(
                    insert(cached_responses).values(project_id=project.id, written=get_unix_time()), rows
                )

    def count(self, project: ServerProject) -> int:
        return int(
            self._database.fetch_all(select(func.count()).where(cached_responses.c.project_id == project.id))[
                0
            ][0]
        )

    def clear(self, project: ServerProject) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(cached_responses).where(cached_responses.c.project_id == project.id))

    def drop_expired(self) -> None:
        with self._database.begin_write() as connection:
            connection.execute(
                delete(cached_responses).where(
                    cached_responses.c.written < get_unix_time() - RETENTION_DAYS * 86_400
                )
            )
