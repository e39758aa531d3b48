"""The database's tables. A change here needs a migration."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_key",
        "fk": "%(table_name)s_%(column_0_name)s_link",
        "uq": "%(table_name)s_%(column_0_N_name)s_unique",
    }
)


def _define_required_column(name: str, column_type: Any, *constraints: Any, **settings: Any) -> Column[Any]:
    return Column(name, column_type, *constraints, nullable=False, **settings)


def _define_foreign_key(name: str, target: str, **settings: Any) -> Column[Any]:
    return _define_required_column(name, Integer, ForeignKey(target, ondelete="CASCADE"), **settings)


# Timestamps are Unix seconds.
users = Table(
    "users",
    metadata,
    _define_required_column("id", Integer, primary_key=True),
    _define_required_column("name", Text, unique=True),
    _define_required_column("role", Text),
    _define_required_column("password_hash", Text),
    _define_required_column("disabled", Boolean),
)
sessions = Table(
    "sessions",
    metadata,
    _define_required_column("token_hash", Text, primary_key=True),
    _define_foreign_key("user_id", "users.id"),
    _define_required_column("expires", BigInteger),
)
attempts = Table(
    "attempts",
    metadata,
    _define_required_column("name", Text),
    _define_required_column("address", Text),
    _define_required_column("at", BigInteger),
    Index("attempts_by_time", "at"),
)
projects = Table(
    "projects",
    metadata,
    _define_required_column("id", Integer, primary_key=True),
    _define_required_column("name", Text, unique=True),
)
keys = Table(
    "api_keys",
    metadata,
    _define_required_column("id", Integer, primary_key=True),
    _define_required_column("key_hash", Text, unique=True),
    _define_foreign_key("user_id", "users.id"),
    _define_foreign_key("project_id", "projects.id"),
    _define_required_column("name", Text),
    _define_required_column("ending", Text),
    _define_required_column("scope", Text),
    _define_required_column("made", BigInteger),
    _define_required_column("revoked", Boolean),
)
runs = Table(
    "runs",
    metadata,
    _define_required_column("number", Integer, primary_key=True),
    _define_foreign_key("project_id", "projects.id"),
    _define_required_column("id", Text),
    _define_required_column("sha256", Text),
    _define_required_column("size", BigInteger),
    _define_required_column("shared", BigInteger),
    _define_required_column("shared_by", Text),
    # The remaining columns are denormalized from the run file, so that listings need not read it.
    _define_required_column("suite", Text),
    _define_required_column("branch", Text),
    _define_required_column("started", BigInteger),
    _define_required_column("searched", Text),
    _define_required_column("header", LargeBinary),
    _define_required_column("ending", LargeBinary),
    _define_required_column("source", LargeBinary),
    _define_required_column("base_runs", Text),
    _define_required_column("trials", BigInteger),
    _define_required_column("standing", Text),
    _define_required_column("splits", Text),
    _define_required_column("stand_in", Boolean),
    _define_required_column("other_judge", Boolean),
    UniqueConstraint("project_id", "id"),
    Index("runs_by_time", "project_id", "started", "id"),
    Index("runs_by_branch", "project_id", "suite", "branch", "started", "id"),
)
chunks = Table(
    "run_chunks",
    metadata,
    _define_foreign_key("run_number", "runs.number", primary_key=True),
    _define_required_column("position", Integer, primary_key=True),
    _define_required_column("deflated", LargeBinary),
)
pins = Table(
    "pins",
    metadata,
    _define_foreign_key("project_id", "projects.id", primary_key=True),
    _define_required_column("suite", Text, primary_key=True),
    Column("run", Text),
    Column("branch", Text),
    _define_required_column("pinned", BigInteger),
    _define_required_column("pinned_by", Text),
)
cached_responses = Table(
    "replies",
    metadata,
    _define_foreign_key("project_id", "projects.id", primary_key=True),
    _define_required_column("key", Text, primary_key=True),
    _define_required_column("reply", LargeBinary),
    _define_required_column("written", BigInteger),
    Index("replies_by_time", "written"),
)
history_entries = Table(
    "history_entries",
    metadata,
    _define_required_column("id", Integer, primary_key=True),
    _define_foreign_key("project_id", "projects.id"),
    _define_required_column("kind", Text),
    _define_required_column("key", Text),
    _define_required_column("written", BigInteger),
    _define_required_column("size", Integer),
    _define_required_column("content", LargeBinary),
    # With any other first column, PostgreSQL scans a project's entries while its statistics are stale.
    Index("history_entries_by_key", "key", "project_id", "kind", "size"),
)
