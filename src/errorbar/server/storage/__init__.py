"""The team server's storage. The database has all the data; the files beside it can be regenerated."""

from pathlib import Path
from typing import Self

from errorbar.errors import InputError
from errorbar.server.storage.accounts import AccountRepository, ApiKeyRepository, SessionRepository
from errorbar.server.storage.database import ServerDatabase
from errorbar.server.storage.file_cache import RunFileCache
from errorbar.server.storage.pins import PinRepository
from errorbar.server.storage.projects import ProjectRepository
from errorbar.server.storage.response_cache import ResponseCacheRepository
from errorbar.server.storage.runs import RunRepository
from errorbar.server.storage.trial_history import TrialHistoryRepository

__all__ = ["ServerStorage"]


class ServerStorage:
    def __init__(self, data_directory: Path, url: str | None = None) -> None:
        """Open and migrate the database at `url`. The default is SQLite in `data_directory`."""
        try:
            data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--data-dir: cannot create {data_directory}: {error.strerror}.") from None
        self.database = database = ServerDatabase(data_directory, url)
        self.accounts, self.sessions, self.keys = (
            AccountRepository(database),
            SessionRepository(database),
            ApiKeyRepository(database),
        )
        self.projects, self.response_cache = ProjectRepository(database), ResponseCacheRepository(database)
        self.trial_history = TrialHistoryRepository(database)
        self.run_repository = RunRepository(database)
        self.file_cache = RunFileCache(data_directory.absolute() / "unpacked", self.run_repository)
        self.pins = PinRepository(database, self.run_repository, self.file_cache)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def prune_expired(self) -> None:
        """Delete expired sessions, login attempts, cached responses, history entries and cached files."""
        self.sessions.drop_expired()
        self.response_cache.drop_expired()
        self.trial_history.drop_expired()
        self.file_cache.drop_unused()
