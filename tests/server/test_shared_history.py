"""The gate against git shares its trial history through the team server."""

import shutil
import socket
import zlib

import pytest
from sqlalchemy import select, update
from support.git_project import GitProject
from support.server import MockServer, make_chat_response
from support.team import BrowserSession

from errorbar.server.storage import trial_history
from errorbar.server.storage.tables import history_entries

SCRIPTS = {f"c{index}": "P" for index in range(40)}


@pytest.fixture
def git_project(project, tmp_path_factory):
    git_project = GitProject(project, tmp_path_factory.mktemp("external"))
    git_project.create_main(SCRIPTS)
    return git_project


@pytest.fixture
def run_job(server, api, git_project, monkeypatch):
    """Return a function that runs the gate as a CI job does: with a new key, and no local history."""

    def run_job(scope, *arguments, keep_local_history=False):
        if not keep_local_history:
            shutil.rmtree(".errorbar", ignore_errors=True)
        monkeypatch.setenv("ERRORBAR_API_KEY", server.create_key(api.project, scope))
        return git_project.run_gate(*arguments)

    return run_job


def count_history_trials(result):
    return result.json["git"]["bases"][0]["history_trials"]


def list_entries(server, api, *kinds):
    project_id = server.data.projects.get_or_create(api.project).id
    columns = history_entries.c
    query = select(history_entries).where(columns.project_id == project_id, columns.kind.in_(kinds))
    return server.data.database.fetch_all(query.order_by(columns.id))


def test_trials_of_main_screen_a_pull_request_and_are_regraded_there(git_project, run_job, project):
    assert count_history_trials(run_job("trusted", "--repeat", 3)) == 0
    git_project.write_suite(SCRIPTS, defaults={"assert": [{"type": "contains", "value": "indeed"}]})
    project.write("notes.txt", "a change")
    result = run_job("read")
    assert (result.code, count_history_trials(result)) == (0, 6 * len(SCRIPTS))
    assert result.json["git"]["bases"][0]["provider"]["calls"] == 0

    git_project.commit()
    push_result = run_job("trusted")
    assert push_result.code == 0
    git_project.run_git("branch", "-f", "main", "HEAD")
    assert (
        count_history_trials(run_job("read")) == 6 * len(SCRIPTS) + push_result.variant["provider"]["calls"]
    )


def test_pull_request_replays_the_model_calls_of_main(project, git_project, run_job):
    with MockServer(lambda request: make_chat_response("yes")) as model:
        project.write_model_suite(model, 40)
        git_project.merge_into_main()
        assert run_job("trusted").code == 0
        model.requests.clear()
        assert (run_job("write").code, len(model.requests)) == (0, 0)


def test_pull_request_writes_no_trials(server, api, run_job, monkeypatch):
    assert run_job("write").code == 0
    monkeypatch.setenv("GITHUB_RUN_ID", "1")
    monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request")
    assert "This pull request has a trusted key" in run_job("trusted").err
    assert list_entries(server, api, "manifest", "output") == []


def test_trusted_build_does_not_upload_local_trials_of_other_builds(server, api, run_job):
    run_job("write", "--repeat", 5)
    assert count_history_trials(run_job("trusted", "--repeat", 1, keep_local_history=True)) == 0
    assert len(list_entries(server, api, "output")) == 2 * len(SCRIPTS)


def test_rerun_on_another_machine_is_pooled_with_the_red_build(git_project, run_job):
    def count_earlier_runs(scope):
        result = run_job(scope)
        assert result.code == 1
        return result.json["git"]["bases"][0]["earlier_runs"]

    git_project.write_system(SCRIPTS | {"c3": "F"})
    assert [count_earlier_runs(scope) for scope in ("write", "read", "write", "trusted")] == [0, 1, 1, 0]


def test_corrupt_entries_are_ignored(server, git_project, run_job):
    git_project.write_system(SCRIPTS | {"c3": "F"})
    run_job("trusted")
    out_of_range_run = b'["a", {"is_regression": true, "drop": 0, "variance": 1, "broken_cases": [40]}]'
    with server.data.database.begin_write() as connection:
        connection.execute(update(history_entries).values(content=out_of_range_run))
    result = run_job("read")
    assert (result.code, count_history_trials(result)) == (1, 0)


def test_unreachable_server_changes_no_verdict(git_project, monkeypatch):
    monkeypatch.setenv("ERRORBAR_API_KEY", "errorbar_" + "0" * 48)
    git_project.write_system(SCRIPTS | {"c3": "F"})
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ERRORBAR_SERVER", f"http://127.0.0.1:{unlistened_socket.getsockname()[1]}")
        result = git_project.run_gate()
    assert result.code == 1
    assert "Continuing without the shared trial history: cannot reach" in result.err


def test_outputs_are_compressed_and_hold_no_secret(server, api, project, git_project, run_job):
    project.write(
        "bot.py",
        "import os\n"
        "def answer(request):\n"
        "    is_leak = request.vars['key'] == 'c0'\n"
        "    return 'yes ' + (os.environ['ERRORBAR_API_KEY'] if is_leak else 'x' * 9000)\n",
    )
    git_project.merge_into_main()
    run_job("trusted", "--repeat", 1)
    contents = [entry.content for entry in list_entries(server, api, "output")]
    assert len(contents) == 2 * (len(SCRIPTS) - 1)
    assert max(map(len, contents)) < 1000
    assert not any(b"errorbar_" in zlib.decompress(content[4:]) for content in contents)


@pytest.mark.parametrize("quota", [(3, 1000), (1000, 30)])
def test_quota_evicts_outputs_that_no_recent_manifest_refers_to(server, api, monkeypatch, quota):
    monkeypatch.setitem(trial_history._QUOTAS, "output", trial_history._Quota(*quota))
    history, project = server.data.trial_history, server.data.projects.get_or_create(api.project)
    now = trial_history.get_unix_time()
    history.put_outputs(project, dict.fromkeys("abc", bytes(10)))
    monkeypatch.setattr(trial_history, "get_unix_time", lambda: now + 86_400)
    assert history.put_manifest(project, "system", b"", ["a", "d", "e"]) == ["d", "e"]
    history.put_outputs(project, dict.fromkeys("de", bytes(10)))
    assert history.get_outputs(project, list("abcde")).keys() == set("ade")

    monkeypatch.setattr(trial_history, "get_unix_time", lambda: now + 32 * 86_400)
    history.drop_expired()
    assert list_entries(server, api, "manifest", "output") == []


def test_history_belongs_to_one_project_and_an_admin_can_clear_it(server, api):
    history = server.data.trial_history
    project, other_project = map(server.data.projects.get_or_create, (api.project, f"{api.project}-other"))
    history.put_manifest(other_project, "system", b"other", [])
    assert api("GET", "/history/manifest?system=system").json == {"content": None}
    history.put_manifest(project, "system", b"own", [])
    admin = BrowserSession(server, server.ensure_user("admin").name)
    assert "The trial history has 1 system." in admin.get(f"{api.pages}/").text
    admin.post(f"{api.pages}/clear-trial-history")
    assert [history.get_manifest(item, "system") for item in (project, other_project)] == [None, b"other"]
