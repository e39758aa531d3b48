"""Run the migrations inside the transaction that `ServerDatabase` has opened."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    version_table="errorbar_version",
    transactional_ddl=True,
)
context.run_migrations()
