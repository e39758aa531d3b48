"""The commands that use, run and administer a team server."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
lazy from msgspec.structs import replace

from errorbar.cli import flags as shared
from errorbar.cli.output import print_diagnostic, write_stdout
from errorbar.errors import InputError, ServerError, format_install_hint
lazy from errorbar.operations import sharing
lazy from errorbar.operations.sharing import ShareResult, check_can_share
lazy from errorbar.records.report import EXIT_CODES, Report
lazy from errorbar.server import web
lazy from errorbar.server.storage import ServerStorage


def _set_server_url(context: click.Context, _: click.Parameter, url: str | None) -> None:
    if url is not None:
        os.environ["ERRORBAR_SERVER"] = url


server_option = click.option(
    "--server",
    metavar="URL",
    callback=_set_server_url,
    expose_value=False,
    help="The team server. Default: $ERRORBAR_SERVER. Its key is in $ERRORBAR_API_KEY.",
)
share_flags = shared.compose_decorators(
    click.option("--share", is_flag=True, help="Upload the run to the team server, and print its link."),
    server_option,
)


@click.command("share")
@click.argument("run", default="latest")
@shared.suite_option
@server_option
def share_run(run: str, suite: Path | None) -> int:
    """Upload a run to the team server, and print its link. RUN defaults to `latest`."""
    uploaded = upload_run(run, suite)
    write_stdout(f"{uploaded.link}\n")
    return 0 if uploaded.pending_branch is None else EXIT_CODES["inconclusive"]


def upload_run(run: str, suite: Path | None = None) -> ShareResult:
    result = sharing.share_run(run, suite=suite)
    print_notes(result.notes)
    return result


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print_diagnostic(note)


def validate_share_flag(share: bool) -> None:
    if share:
        check_can_share()


def share_report(report: Report) -> tuple[Report, ServerError | None]:
    """Upload the run and return `report` with its link.

    A `ServerError` is returned instead of raised, so that the caller can print the report first.
    """
    try:
        link = upload_run(report.run.path or "").link
    except ServerError as error:
        return replace(
            report, notes=[*report.notes, "The run could not be shared, so this is exit 3."]
        ), error
    click.echo(f"Shared: {link}", err=True)
    return replace(report, link=link), None


COMMANDS = (share_run,)


_SERVER_DEPENDENCIES = ("alembic", "argon2", "psycopg", "sqlalchemy", "starlette", "uvicorn")

_data_flags = shared.compose_decorators(
    click.option(
        "--data-dir",
        required=True,
        envvar="ERRORBAR_DATA_DIR",
        type=click.Path(file_okay=False, path_type=Path),
        help="The directory for the server's files. Default: $ERRORBAR_DATA_DIR.",
    ),
    click.option(
        "--database",
        metavar="URL",
        envvar="ERRORBAR_DATABASE_URL",
        help="postgresql://... Default: $ERRORBAR_DATABASE_URL, or else SQLite in the data directory.",
    ),
)


@click.command("serve")
@click.option("--port", type=click.IntRange(0, 65535), default=7360, metavar="N", help="Default: 7360.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
@_data_flags
def run_server(port: int, host: str, **data: Any) -> None:
    """Run the team server, which stores shared runs, baselines and a cache."""
    with _open_storage(**data) as team:
        if not team.accounts.list_users():
            command = f"errorbar admin add-user NAME --role admin --data-dir {data['data_dir']}"
            click.echo(f"Nobody can sign in yet. Make the first admin: {command}", err=True)
        web.serve_team_server(team, host, port, click.echo)


@click.group("admin")
def admin_group() -> None:
    """Manage a team server's accounts and keys, on the server's host."""


@admin_group.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(["admin", "member", "viewer"]),
    help="Default: admin for the first account, then member.",
)
@_data_flags
def add_user(name: str, role: str | None, **data: Any) -> None:
    """Create an account. The password is prompted for, or read from standard input."""
    with _open_storage(**data) as team:
        role = role or ("member" if team.accounts.list_users() else "admin")
        team.accounts.add(name, role, _read_password())
    write_stdout(f"Added {name}, as {role}.\n")


@admin_group.command()
@click.argument("name")
@_data_flags
def set_password(name: str, **data: Any) -> None:
    """Set an account's password, and end its sessions."""
    with _open_storage(**data) as team:
        team.accounts.set_password(team.accounts.get_by_name(name), _read_password())
    write_stdout(f"Changed the password of {name}.\n")


@admin_group.command()
@click.argument("name")
@click.option("--user", required=True, help="The account that owns the key.")
@click.option(
    "--project", required=True, help="The project that the key accesses. It is created if necessary."
)
@click.option(
    "--scope",
    type=click.Choice(["read", "write", "trusted"]),
    default="read",
    help="A trusted key also writes the trial history. Default: read.",
)
@_data_flags
def add_key(name: str, user: str, project: str, scope: str, **data: Any) -> None:
    """Create an API key, and print it. NAME describes its purpose."""
    with _open_storage(**data) as team:
        write_stdout(
            team.keys.add(team.accounts.get_by_name(user), team.projects.get_or_create(project), scope, name)
            + "\n"
        )


@contextlib.contextmanager
def _open_storage(data_dir: Path, database: str | None) -> Iterator[ServerStorage]:
    if not all(map(find_spec, _SERVER_DEPENDENCIES)):
        raise InputError(f"the team server's dependencies are missing. {format_install_hint('server')}")
    # Every file of the server contains hashes or run data.
    previous_umask = os.umask(0o077)
    try:
        with ServerStorage(data_dir, database) as team:
            yield team
    finally:
        os.umask(previous_umask)


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
    return sys.stdin.readline().rstrip("\r\n")


ADMIN_COMMANDS = (run_server, admin_group)
