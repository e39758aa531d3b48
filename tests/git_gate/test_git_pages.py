"""A run against git in the viewer and on the team server, and `git:` in the pytest plugin."""

import subprocess
import sys

import pytest
from support.project import make_scripts
from support.team import ApiClient, BrowserSession, TeamServer
from support.viewer import ViewerProcess


@pytest.fixture
def run_id(repository):
    scripts = make_scripts(5, "P")
    repository.create_main(scripts)
    repository.write_system(scripts | {"c0": "F"})
    return repository.run_gate().id


def test_viewer_shows_the_outputs_of_both_sides(project, run_id):
    with project.spawn("view", "--port", 0) as process:
        try:
            page = ViewerProcess(process).get(f"/runs/{run_id}/compare")
        finally:
            process.terminate()
    assert page.status == 200
    assert all(text in page.source for text in ("wrong", "indeed", "scripts.json"))


def test_shared_run_keeps_its_verdict_and_both_outputs(project, run_id, tmp_path_factory, monkeypatch):
    with TeamServer(tmp_path_factory.mktemp("server") / "data") as server:
        key = server.create_key("app")
        monkeypatch.setenv("ERRORBAR_SERVER", server.url)
        monkeypatch.setenv("ERRORBAR_API_KEY", key)
        assert project.run_cli("share").code == 0
        report = ApiClient(server, key)("GET", f"/runs/{run_id}/report").json
        page = BrowserSession(server, server.ensure_user("admin").name).get(
            f"/projects/app/runs/{run_id}/compare"
        )
    assert (report["verdict"], report["git"]["ref"]) == ("regression", "main")
    assert all(text in page.source for text in ("wrong", "indeed"))


def test_pytest_plugin_rejects_a_git_ref_outside_a_repository(project):
    project.write(
        "test_app.py", "import pytest\n\n@pytest.mark.errorbar\ndef test_app():\n    open('ran', 'w')\n"
    )
    command = [sys.executable, "-m", "pytest", "--errorbar-against", "git:main"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "not in a usable git repository" in process.stderr
    assert not (project.directory / "ran").exists()
