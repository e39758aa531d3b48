"""The server's admin commands, startup and database migrations."""

import io
import socket
import stat

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from support.team import PASSWORD, ApiClient, BrowserSession, TeamServer

from errorbar.server.storage import ServerStorage
from errorbar.server.storage.tables import metadata


def test_admin_commands_create_first_account_and_api_key(project, create_database, monkeypatch):
    with TeamServer(project.directory / "data", create_database()) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert "Make the first admin" in server.log
        assert ApiClient(server, None)("GET", "/health").json["status"] == "ok"
        assert "no account yet" in BrowserSession(server).get("/login").text

        monkeypatch.setattr("sys.stdin", io.StringIO(f"short\n{PASSWORD * 2}\r\n{PASSWORD}\n"))
        assert "12 to 200" in project.run_expecting_input_error("admin", "add-user", "first", *server.flags)
        assert project.run_cli("admin", "add-user", "First", *server.flags).out == "Added First, as admin.\n"
        assert project.run_cli("admin", "set-password", "first", *server.flags).code == 0
        assert BrowserSession(server, "first").get("/people").status == 200
        key = project.run_cli(
            "admin", "add-key", "CI", "--user", "first", "--project", "bot", *server.flags
        ).out
        assert ApiClient(server, key.strip())("GET", "/me").json == {
            "user": "first",
            "project": "bot",
            "scope": "read",
        }
        assert stat.S_IMODE(server.directory.stat().st_mode) == 0o700


def test_migrations_match_metadata_and_newer_schema_is_rejected(project, create_database):
    url = create_database()
    with ServerStorage(project.directory, url) as team, team.database.begin_write() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "errorbar_version"})
        assert compare_metadata(context, metadata) == []
        connection.exec_driver_sql("UPDATE errorbar_version SET version_num = '999'")
    flags = ["--database", url] if url else []
    assert "newer errorbar" in project.run_expecting_input_error("serve", "--data-dir", ".", *flags)


def test_startup_errors_report_cause_without_database_password(project):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "cannot listen" in project.run_expecting_input_error(
            "serve", "--data-dir", "a", "--port", occupied_socket.getsockname()[1]
        )
    assert "must be a URL" in project.run_expecting_input_error(
        "serve", "--data-dir", "a", "--database", "mysql://x/y"
    )
    result = project.run_cli(
        "serve", "--data-dir", "a", "--database", f"postgres://u:hunter2@/x?host={project.directory}"
    )
    assert (result.code, "hunter2" in result.err, "Traceback" in result.err) == (3, False, False)
    project.write("b/errorbar.sqlite", "not a database, but long enough to be read as one" * 9)
    assert "cannot use the database" in project.run_cli("serve", "--data-dir", "b").err


@pytest.mark.parametrize("create_database", ["postgresql"], indirect=True)
def test_database_outage_exits_3_and_server_recovers(project, postgres, api):
    project.write_scripted_suite({"a": "P"})
    postgres.stop()
    try:
        assert api("GET", "/health").status == 503
        assert project.run_cli("run", "--against", "server:baseline").code == 3
    finally:
        postgres.start()
    assert api("GET", "/health").status == 200
