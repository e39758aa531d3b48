"""Connect to SQLite or PostgreSQL and migrate the schema. Dialect differences are confined to this module."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Executable, Row, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from errorbar.errors import InputError, StoreError

AnyRow = Row[*tuple[Any, ...]]

_BUSY_TIMEOUT_S = 60
_LOCK_STATEMENTS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": f"SELECT pg_advisory_xact_lock({0xE440_4BA4})"}


def get_unix_time() -> int:
    return int(time.time())


def format_timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class ServerDatabase:
    def __init__(self, data_directory: Path, url: str | None) -> None:
        self._engine = (
            _create_postgresql_engine(url)
            if url
            else _create_sqlite_engine(data_directory.absolute() / "errorbar.sqlite")
        )
        try:
            self._run_migrations()
        except BaseException:
            self.close()
            raise

    def fetch_all(self, query: Executable) -> Sequence[AnyRow]:
        with self._engine.connect() as connection:
            return connection.execute(query).all()

    def fetch_one(self, query: Executable) -> AnyRow | None:
        return next(iter(self.fetch_all(query)), None)

    @contextlib.contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Open a transaction under the global write lock, so its reads remain valid until it commits."""
        with self._engine.begin() as connection:
            connection.exec_driver_sql(_LOCK_STATEMENTS[self._engine.name])
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    def _run_migrations(self) -> None:
        config = Config()
        config.set_main_option("script_location", "errorbar.server.storage:migrations")
        try:
            with self.begin_write() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError:
            raise InputError(
                f"the database {self._engine.url} was made by a newer errorbar. Upgrade this one."
            ) from None
        except DBAPIError as error:
            display_url = self._engine.url.set(query={})
            raise StoreError(
                f"cannot use the database {display_url}: {' '.join(str(error.orig).split())}"
            ) from None


def _create_sqlite_engine(file: Path) -> Engine:
    # The file contains password hashes and all outputs. SQLite gives its other files the same mode.
    file.touch(mode=0o600)
    # A database restored from a backup has the backup's mode. Only its owner can change that.
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            Path(f"{file}{suffix}").chmod(0o600)
    settings = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
    engine = create_engine(URL.create("sqlite", database=str(file)), connect_args=settings, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def set_pragmas(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    return engine


def _create_postgresql_engine(database_url: str) -> Engine:
    try:
        url = make_url(database_url)
    except ArgumentError, ValueError:
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise InputError("--database must be a URL such as postgresql://user:password@host/name.")
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10},
        isolation_level="READ COMMITTED",
        max_overflow=40,
        pool_pre_ping=True,
        hide_parameters=True,
    )
