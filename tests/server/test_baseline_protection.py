"""The team server's baseline changes only through a recording, a gated pass or an explicit accept."""

import contextlib
import sqlite3

import pytest
from support.project import make_scripts
from support.team import ApiClient, BrowserSession, TeamServer

HEALTHY, BROKEN = make_scripts(12, "P"), make_scripts(12, "F")
GATE = ("--against", "server:baseline")


def get_baseline_runs(api):
    return api("GET", "/baseline?suite=s").json["runs"]


def commit_system(project, scripts):
    project.write_scripted_suite(scripts)
    project.write("revision.txt", str(len(list(project.directory.glob(".errorbar/runs/*")))))
    project.commit()


def share_recording(project, *flags):
    """Record and share a baseline without leaving a local baseline file, as in a fresh clone."""
    result = project.run_json("baseline", "record", "--share", "--out", "local.json", *flags)
    (project.directory / "local.json").unlink()
    return result


@pytest.fixture
def recording(project, api):
    commit_system(project, HEALTHY)
    project.run_cli("baseline", "pin", "--branch", "trunk")
    assert share_recording(project).code == 0
    (run_id,) = api.list_run_ids()
    return run_id


@pytest.mark.parametrize(("scripts", "repeat"), [(BROKEN, 1), (BROKEN, 10), (HEALTHY, 1)])
def test_ungated_run_does_not_change_baseline(project, api, recording, scripts, repeat):
    commit_system(project, scripts)
    assert "neither a recording nor a gated run" in project.run("--share", "--repeat", repeat).err
    assert get_baseline_runs(api) == [recording]


def test_gated_passes_with_fewer_trials_do_not_replace_the_baseline(project, api, recording):
    for flags in (["--repeat", 5], ["--strict"], [], ["--repeat", 5]):
        commit_system(project, HEALTHY)
        assert project.run(*GATE, "--share", *flags).code == 0
        assert get_baseline_runs(api) == [recording]


@pytest.mark.parametrize("repeat", [1, 10])
def test_pass_against_another_reference_does_not_change_baseline(project, api, recording, repeat):
    project.write_scripted_suite(make_scripts(12, "P") | make_scripts(6, "F"))
    reference = project.run("--repeat", 10).id
    assert project.run("--against", reference, "--repeat", repeat, "--share").code == 0
    assert get_baseline_runs(api) == [recording]


def test_insignificant_drops_do_not_accumulate(project, api, recording):
    for failing_count in (3, 6, 9, 12):
        commit_system(project, HEALTHY | make_scripts(failing_count, "PPPPPPPPFP"))
        result = project.run(*GATE, "--repeat", 10, "--share")
        if failing_count == 3:
            first_pass = result.id
            assert (result.code, get_baseline_runs(api)) == (0, [first_pass])
    assert (result.code, get_baseline_runs(api)) == (1, [first_pass])


@pytest.mark.parametrize(
    ("scripts", "repeat", "message"), [(BROKEN, 10, "100.0% → 0.0%"), (HEALTHY, 1, "trials per case 10 → 1")]
)
def test_recording_with_drop_or_fewer_trials_requires_accept(
    project, api, recording, scripts, repeat, message
):
    commit_system(project, scripts)
    result = share_recording(project, "--repeat", repeat)
    assert (result.code, message in result.err, get_baseline_runs(api)) == (4, True, [recording])
    assert project.run_cli("share").code == 4
    assert project.run_cli("baseline", "pin", "--branch", "trunk").code == 0
    assert get_baseline_runs(api) == [recording]
    accepted = project.run_cli("baseline", "pin", "--branch", "trunk", "--accept")
    assert (accepted.code, message in accepted.out, get_baseline_runs(api)) == (
        0,
        True,
        api.list_run_ids()[:1],
    )
    # Resuming appends to the run file, so the server stores the run again.
    assert project.run_cli("baseline", "record", "--resume", "--share").code == 0
    assert get_baseline_runs(api) == api.list_run_ids()[:1]


def test_pinning_run_with_drop_requires_accept(project, server, api, recording):
    commit_system(project, BROKEN)
    broken = project.run("--repeat", 10).id
    rejected = project.run_json("baseline", "pin", "latest")
    assert (rejected.code, rejected.json["baseline_change"]["variants"][0]["new_pass_rate"]) == (4, 0)
    assert api("PUT", "/baseline?suite=s", {"run": broken}).status == 409
    member = BrowserSession(server, server.ensure_user("member").name)
    page = member.post(f"{api.pages}/pin", suite="s", run=broken)
    assert (page.status, "100.0% → 0.0%" in page.text, get_baseline_runs(api)) == (409, True, [recording])
    assert member.post(f"{api.pages}/pin", suite="s", run=broken, accept="true").status == 303
    assert get_baseline_runs(api) == [broken]


def test_saved_outputs_cannot_be_pinned_over_a_live_baseline(project, api, recording):
    project.run("--outputs", "latest")
    assert "--outputs" in project.run_expecting_input_error("baseline", "pin", "latest", "--accept")


def test_runs_in_active_baseline_cannot_be_deleted(project, server, api, recording):
    commit_system(project, HEALTHY)
    share_recording(project)
    project.run(*GATE, "--share")
    admin, members = BrowserSession(server, server.ensure_user("admin").name), get_baseline_runs(api)
    assert [admin.post(f"{api.pages}/runs/{run_id}/delete").status for run_id in members] == [409, 409]
    assert admin.post(f"{api.pages}/runs/{recording}/delete").status == 303
    assert get_baseline_runs(api) == members


def test_v2_migration_excludes_ungated_runs_from_baseline(project, tmp_path_factory, monkeypatch):
    data_directory = tmp_path_factory.mktemp("server") / "data"
    with TeamServer(data_directory) as server:
        monkeypatch.setenv("ERRORBAR_SERVER", server.url)
        monkeypatch.setenv("ERRORBAR_API_KEY", key := server.create_key("bot"))
        commit_system(project, HEALTHY)
        project.run_cli("baseline", "pin", "--branch", "trunk")
        recording = share_recording(project).json["runs"][0]["run"]
        commit_system(project, HEALTHY)
        project.run(*GATE, "--repeat", 5, "--share")
        commit_system(project, HEALTHY)
        ungated = project.run("--repeat", 10, "--share").id
    with contextlib.closing(sqlite3.connect(data_directory / "errorbar.sqlite")) as database, database:
        database.execute("UPDATE runs SET standing = 'leads' WHERE id = ?", [ungated])
        database.execute("DROP TABLE history_entries")
        database.execute("UPDATE errorbar_version SET version_num = '1'")
    with TeamServer(data_directory) as server:
        assert get_baseline_runs(ApiClient(server, key)) == [recording]
