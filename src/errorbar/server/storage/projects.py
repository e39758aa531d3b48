"""Projects, each of which holds the runs, baselines and response cache of one repository."""

import re

from msgspec import Struct
from sqlalchemy import func, insert, select

from errorbar.errors import InputError
from errorbar.server.storage.database import ServerDatabase, format_timestamp
from errorbar.server.storage.errors import NotFoundError
from errorbar.server.storage.tables import projects, runs

_PROJECT_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


class ServerProject(Struct, frozen=True):
    id: int
    name: str

    @property
    def url_path(self) -> str:
        return f"/projects/{self.name}"


class ProjectActivity(Struct, frozen=True):
    project: ServerProject
    runs: int
    newest: str | None


class ProjectRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def list_activity(self) -> list[ProjectActivity]:
        query = select(projects, func.count(runs.c.started), func.max(runs.c.started)).outerjoin(runs)
        rows = self._database.fetch_all(query.group_by(*projects.c).order_by(projects.c.name))
        return [
            ProjectActivity(
                ServerProject(project_id, name), run_count, format_timestamp(newest) if run_count else None
            )
            for project_id, name, run_count, newest in rows
        ]

    def get_by_name(self, name: str) -> ServerProject:
        if row := self._database.fetch_one(select(projects).where(projects.c.name == name)):
            return ServerProject(*row)
        raise NotFoundError(f"There is no project {name!r}.")

    def get_or_create(self, name: str) -> ServerProject:
        """Return the project `name`, creating it if it does not exist."""
        if not _PROJECT_NAME_PATTERN.fullmatch(name := name.strip().lower()):
            raise InputError(
                "A project's name must be up to 64 letters, digits and . _ -, such as support-bot."
            )
        with self._database.begin_write() as connection:
            if not connection.scalar(select(projects.c.id).where(projects.c.name == name)):
                connection.execute(insert(projects).values(name=name))
        return self.get_by_name(name)
