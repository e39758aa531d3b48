"""Alembic migration scripts. A released migration never changes."""
