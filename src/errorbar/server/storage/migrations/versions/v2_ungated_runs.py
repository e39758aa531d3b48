"""Exclude stored runs that are neither a recording nor gated from their branch's baseline."""

import json

from alembic import op
from sqlalchemy import Integer, LargeBinary, Text, column, select, table

revision = "2"
down_revision = "1"


def upgrade() -> None:
    runs = table("runs", column("number", Integer), column("header", LargeBinary), column("standing", Text))
    connection = op.get_bind()
    for row in connection.execute(
        select(runs.c.number, runs.c.header).where(runs.c.standing == "leads")
    ).all():
        options = json.loads(row.header).get("options", {})
        if options.get("against") is None and options.get("recording") is None:
            connection.execute(runs.update().where(runs.c.number == row.number).values(standing=""))
