"""Create the initial tables."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text
from sqlalchemy import ForeignKeyConstraint as Link
from sqlalchemy import PrimaryKeyConstraint as Key
from sqlalchemy import UniqueConstraint as Unique

revision = "1"
down_revision = None


def upgrade() -> None:
    _create_table("users", ["id"], id=Integer, name=Text, role=Text, password_hash=Text, disabled=Boolean)
    _create_table("sessions", ["token_hash"], token_hash=Text, user_id=Integer, expires=BigInteger)
    _create_table("attempts", [], name=Text, address=Text, at=BigInteger)
    _create_table("projects", ["id"], id=Integer, name=Text)
    _create_table(
        "api_keys",
        ["id"],
        id=Integer,
        key_hash=Text,
        user_id=Integer,
        project_id=Integer,
        **dict.fromkeys(["name", "ending", "scope"], Text),
        made=BigInteger,
        revoked=Boolean,
    )
    _create_table(
        "runs",
        ["number"],
        number=Integer,
        project_id=Integer,
        **dict.fromkeys(
            ["id", "sha256", "shared_by", "suite", "branch", "searched", "base_runs", "splits"], Text
        ),
        standing=Text,
        **dict.fromkeys(["size", "shared", "started", "trials"], BigInteger),
        **dict.fromkeys(["stand_in", "other_judge"], Boolean),
        **dict.fromkeys(["ending", "source", "header"], LargeBinary),
    )
    _create_table(
        "run_chunks", ["run_number", "position"], run_number=Integer, position=Integer, deflated=LargeBinary
    )
    _create_table(
        "pins",
        ["project_id", "suite"],
        project_id=Integer,
        **dict.fromkeys(["suite", "run", "branch", "pinned_by"], Text),
        pinned=BigInteger,
    )
    _create_table(
        "replies", ["project_id", "key"], project_id=Integer, key=Text, written=BigInteger, reply=LargeBinary
    )
    op.create_index("attempts_by_time", "attempts", ["at"])
    op.create_index("runs_by_time", "runs", ["project_id", "started", "id"])
    op.create_index("runs_by_branch", "runs", ["project_id", "suite", "branch", "started", "id"])
    op.create_index("replies_by_time", "replies", ["written"])


_FOREIGN_KEYS = {"user_id": "users.id", "project_id": "projects.id", "run_number": "runs.number"}
_UNIQUE = {"users": ["name"], "projects": ["name"], "api_keys": ["key_hash"], "runs": ["project_id", "id"]}
_OPTIONAL = {("pins", "run"), ("pins", "branch")}


def _create_table(table: str, primary_key: list[str], /, **column_types: Any) -> None:
    parts: list[Any] = [
        Column(name, kind, nullable=(table, name) in _OPTIONAL) for name, kind in column_types.items()
    ]
    parts += [
        Link([name], [_FOREIGN_KEYS[name]], f"{table}_{name}_link", ondelete="CASCADE")
        for name in column_types
        if name in _FOREIGN_KEYS
    ]
    if primary_key:
        parts.append(Key(*primary_key, name=f"{table}_key"))
    if unique := _UNIQUE.get(table):
        parts.append(Unique(*unique, name=f"{table}_{'_'.join(unique)}_unique"))
    op.create_table(table, *parts)
