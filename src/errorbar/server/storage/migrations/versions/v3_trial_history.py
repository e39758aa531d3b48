"""Create the table of the shared trial history."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKeyConstraint,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    Text,
)

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "history_entries",
        Column("id", Integer, nullable=False),
        Column("project_id", Integer, nullable=False),
        Column("kind", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("written", BigInteger, nullable=False),
        Column("size", Integer, nullable=False),
        Column("content", LargeBinary, nullable=False),
        PrimaryKeyConstraint("id", name="history_entries_key"),
        ForeignKeyConstraint(
            ["project_id"], ["projects.id"], "history_entries_project_id_link", ondelete="CASCADE"
        ),
    )
    op.create_index("history_entries_by_key", "history_entries", ["key", "project_id", "kind", "size"])
