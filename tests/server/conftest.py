import pytest
from support.postgres import INITDB, run_postgres_cluster
from support.team import ApiClient, TeamServer


@pytest.fixture(scope="session")
def postgres():
    if not INITDB:
        pytest.skip("PostgreSQL's initdb is not installed")
    with run_postgres_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def create_database(request):
    """Return a function that creates an empty database and returns its URL, or `None` for SQLite."""
    return (
        request.getfixturevalue("postgres").create_database if request.param == "postgresql" else lambda: None
    )


@pytest.fixture(scope="session")
def server(create_database, tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("server") / "data", create_database()) as server:
        yield server


@pytest.fixture
def api(server, monkeypatch):
    """Return an API client for a new project, and point the CLI at the same project."""
    name = server.make_unique_name("project")
    api = ApiClient(server, server.create_key(name))
    api.project, api.pages = name, f"/projects/{name}"
    monkeypatch.setenv("ERRORBAR_SERVER", server.url)
    monkeypatch.setenv("ERRORBAR_API_KEY", api.key)
    return api


@pytest.fixture
def build_run_file(project):
    """Return a function that returns the content of a real run file with the given run id."""
    project.write_scripted_suite({"a": "P", "b": "PF"})
    run = project.run("--repeat", 2).json["run"]
    content = (project.directory / run["path"]).read_bytes()
    return lambda name: content.replace(run["id"].encode(), name.encode())
