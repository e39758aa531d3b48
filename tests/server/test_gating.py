"""Gating against the server's baseline, from clones with no local baseline."""

import shutil
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

import errorbar

GATE = ["run", "--repeat", 5, "--against", "server:baseline", "--format", "junit"]
GATE += ["--out", "results.xml", "--summary-md", "summary.md"]


@pytest.fixture
def enter_clone(project, monkeypatch, tmp_path_factory):
    def create_and_enter_clone():
        clone_directory = tmp_path_factory.mktemp("clone")
        subprocess.run(["git", "clone", "-q", project.directory, clone_directory], check=True)
        monkeypatch.chdir(clone_directory)
        return clone_directory

    return create_and_enter_clone


@pytest.fixture
def unreachable_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def get_pooled_run_ids(project):
    return project.run_json("baseline", "show", "--pinned").json["pin"]["runs"]


def test_server_baseline_gate_returns_expected_exit_codes_in_fresh_clone(
    project, api, enter_clone, unreachable_url, monkeypatch
):
    failing_calls, outage, calls = set(), [], {}

    def handle_request(request):
        calls[request.prompt] = call_number = calls.get(request.prompt, 0) + 1
        return (
            MockResponse(503)
            if outage
            else make_chat_response("no" if (request.prompt, call_number % 5) in failing_calls else "yes")
        )

    with MockServer(handle_request) as provider:
        project.write_model_suite(provider, 30, {"retries": 0})
        project.commit()
        assert project.run_cli("run", "--repeat", 10, "--share").code == 0
        (shared_id,) = api.list_run_ids()
        clone_directory, _ = enter_clone(), provider.requests.clear()
        assert "no baseline pinned" in project.run_expecting_input_error(*GATE)
        assert provider.requests == []

        assert project.run_cli("baseline", "pin", f"server:{shared_id}").code == 0
        assert project.run_cli(*GATE).code == 0
        assert len(provider.requests) == 150, "a gate must not replay the shared cache"
        assert "PASS" in (clone_directory / "summary.md").read_text()

        failing_calls |= {(f"q{n}", n % 5) for n in range(30)}
        assert project.run_cli(*GATE).code == 1
        assert "REGRESSION" in (clone_directory / "summary.md").read_text()

        failing_calls.clear()
        failing_calls |= {("q7", call_number) for call_number in range(5)}
        assert project.run_cli(*GATE).code == 1
        tests = ElementTree.parse(clone_directory / "results.xml").iter("testcase")
        assert "q7" in {test.get("name") for test in tests if test.find("failure") is not None}

        outage.append(True)
        assert project.run_cli(*GATE).code == 3

        provider.requests.clear()
        monkeypatch.setenv("ERRORBAR_SERVER", unreachable_url)
        result = project.run_cli(*GATE)
        assert (result.code, provider.requests) == (3, [])
        assert "cannot reach the team server" in result.err


def test_second_clone_replays_provider_and_judge_responses_from_shared_cache(
    project, api, enter_clone, monkeypatch
):
    verdict = '{"reason": "fine", "verdict": "pass"}'
    with MockServer(
        lambda request: make_chat_response(verdict if request.json["model"] == "judge" else "yes")
    ) as provider:
        grader = {"type": "openai", "model": "judge", "base_url": provider.url}
        checks = {"assert": [{"type": "llm-rubric", "value": "Agrees"}]}
        project.write_model_suite(provider, 130, grader=grader, defaults=checks)
        project.commit()

        def count_calls_in_clone(key, *flags):
            monkeypatch.setenv("ERRORBAR_API_KEY", key)
            enter_clone(), provider.requests.clear()
            assert project.run("-j", 16, *flags).code == 0
            return len(provider.requests)

        read_key = api.server.create_key(api.project, "read")
        assert count_calls_in_clone(read_key, "--filter", "q99") == 2
        assert count_calls_in_clone(api.key) == 260, "a key that reads must not have filled the cache"
        assert count_calls_in_clone(read_key) == 0
        assert project.run("--cache-only").variant["replayed"] == 130
        assert count_calls_in_clone(read_key, "--no-cache", "--filter", "q99") == 2
        assert (
            count_calls_in_clone(
                api.server.create_key(api.server.make_unique_name("other")), "--filter", "q99"
            )
            == 2
        )


def test_unreachable_server_skips_cache_and_failed_upload_exits_3(project, api, unreachable_url):
    with MockServer(lambda request: make_chat_response("yes")) as provider:
        project.write_model_suite(provider, 2)
        result = project.run("--server", unreachable_url)
        assert (result.code, "without the shared cache" in result.err) == (0, True)
        result = project.run("--share", "--server", unreachable_url)
    assert (result.code, result.json["verdict"], result.json["link"]) == (3, "pass", None)
    assert f"errorbar share {result.json['run']['path']}" in result.err
    link = project.run_cli("share", result.json["run"]["path"], "--server", api.server.url).out
    assert link == f"{api.server.url}{api.pages}/runs/{result.id}\n"
    assert project.run_cli("share").out == link
    assert api.list_run_ids() == [result.id]


def test_share_rejects_unauthorized_key_before_provider_calls(project, api, monkeypatch):
    project.write_scripted_suite({"a": "P"})
    for key, message in (
        (api.server.create_key(api.project, "read"), "write scope"),
        ("errorbar_" + "0" * 48, "revoked"),
        ("", "/keys"),
    ):
        monkeypatch.setenv("ERRORBAR_API_KEY", key)
        assert message in project.run_expecting_input_error("run", "--share")
    monkeypatch.delenv("ERRORBAR_SERVER")
    assert "no team server is named" in project.run_expecting_input_error(
        "run", "--against", "server:baseline"
    )
    assert project.calls == []


def test_client_ignores_redirects_and_exits_3_on_non_api_response(project, monkeypatch):
    project.write_scripted_suite({"a": "P"})
    monkeypatch.setenv("ERRORBAR_API_KEY", "errorbar_" + "0" * 48)
    with MockServer(lambda request: MockResponse(200, "<html>Sign in</html>")) as redirect_target:
        with MockServer(
            lambda request: MockResponse(307, "", {"Location": redirect_target.url})
        ) as redirecting_server:
            assert (
                project.run_cli(
                    "run", "--against", "server:baseline", "--server", redirecting_server.url
                ).code
                == 3
            )
        assert redirect_target.requests == []
        assert (
            project.run_cli("run", "--against", "server:baseline", "--server", redirect_target.url).code == 3
        )


def test_branch_baseline_pools_runs_of_one_system_and_resets_on_code_change(project, api):
    project.write_scripted_suite(make_scripts(5, "P"))
    project.commit()
    assert "no valid run yet" in project.run_cli("baseline", "pin", "--branch", "trunk").out
    assert "no sound run" in project.run_expecting_input_error("run", "--against", "server:baseline")

    assert project.run_cli("baseline", "record", "--share", "--out", "unused.json").code == 0
    gated = project.run("--against", "server:baseline", "--repeat", 2, "--share")
    assert "pooled with 1 more" in gated.err
    assert gated.json["link"].endswith(f"/runs/{gated.id}/compare")
    assert get_pooled_run_ids(project) == api.list_run_ids()
    (variant,) = project.run_json("baseline", "show", "--pinned").json["baseline"]["variants"]
    assert variant["fewest_trials"] == 12

    project.write("notes.txt", "The code moves on.")
    project.commit()
    low_repeat_run = project.run("--against", "server:baseline", "--share")
    assert "can only add fresh trials" in low_repeat_run.err
    assert get_pooled_run_ids(project)[0] == gated.id
    newer = project.run("--against", "server:baseline", "--repeat", 10, "--share")
    assert "pass rate 100.0% → 100.0%" in newer.err
    assert get_pooled_run_ids(project) == [newer.id, low_repeat_run.id]


def test_branch_baseline_excludes_ineligible_runs(project, api, monkeypatch):
    project.write_scripted_suite(make_scripts(5, "P"))
    project.write("other.py", "def answer(request):\n    return 'no'\n")
    project.commit()
    project.run_cli("baseline", "pin", "--branch", "trunk")
    project.run_cli("baseline", "record", "--share")
    (recording_id,) = api.list_run_ids()

    def assert_run_is_excluded(reason, *flags):
        assert reason in project.run("--share", *flags).err
        assert get_pooled_run_ids(project) == [recording_id]

    assert_run_is_excluded("only some of the cases", "--filter", "c1")
    assert_run_is_excluded("Shared:", "--use", "python:other.py:answer")
    project.write("scripts.json", make_scripts(5, "F"))
    assert_run_is_excluded("did not pass its gate", "--against", "server:baseline")
    project.write("scripts.json", make_scripts(5, "E"))
    assert_run_is_excluded("ungraded trials")
    project.write("scripts.json", make_scripts(5, "F"))
    with monkeypatch.context() as job:
        job.setenv("GITHUB_RUN_ID", "1")
        job.setenv("GITHUB_EVENT_NAME", "pull_request")
        assert_run_is_excluded("pull request")
    project.write("other.py", "# edited\n")
    assert_run_is_excluded("not committed")
    for command in (["branch", "pushed"], ["branch", "-q", "--set-upstream-to", "pushed"]):
        subprocess.run(["git", *command], check=True)
    project.commit()
    assert_run_is_excluded("not pushed")


def test_recording_after_untracked_change_is_not_pooled_with_earlier_runs(project, api):
    project.write_scripted_suite(make_scripts(12, "P"))
    project.commit()
    project.run_cli("baseline", "pin", "--branch", "trunk")
    project.run_cli("baseline", "record", "--share")
    project.write("scripts.json", make_scripts(12, "P") | make_scripts(4, "F"))
    assert project.run_cli("baseline", "record", "--accept", "--share").code == 0
    assert get_pooled_run_ids(project) == api.list_run_ids()[:1]
    assert project.run("--against", "server:baseline").code == 0


def test_uncommitted_code_does_not_populate_shared_cache(project, api):
    project.write_scripted_suite({"a": "P"}, {"version": "1"})
    project.commit()
    project.write("bot.py", "def answer(request):\n    return 'no'\n")
    assert "Reading the cache" in project.run().err
    assert api.server.data.response_cache.count(api.server.data.projects.get_by_name(api.project)) == 0


def test_pytest_and_python_suites_use_the_server_with_no_suite_file(project, api, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.write("test_it.py", "import pytest\n@pytest.mark.errorbar(repeat=5)\ndef test_it():\n    pass\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "errorbar"]
    subprocess.run(command, check=True, capture_output=True)
    assert project.run_cli("baseline", "pin", "latest").code == 0
    subprocess.run([*command, "--errorbar-against", "server:baseline"], check=True, capture_output=True)
    report = errorbar.report("latest")
    assert errorbar.share(report) == f"{api.server.url}{api.pages}/runs/{report.run.id}/compare"


def test_detached_ci_checkout_uses_branch_from_job_environment(project, api, monkeypatch):
    project.write_scripted_suite({"a": "P"})
    commit = project.commit()
    subprocess.run(["git", "checkout", "-q", "--detach"], check=True)
    for name, value in {
        "JOB_URL": "https://ci.example/7",
        "COMMIT_SHA": commit,
        "COMMIT_BRANCH": "main",
    }.items():
        monkeypatch.setenv(f"CI_{name}", value)
    origin = api("GET", f"/runs/{project.run('--share').id}").json["origin"]
    assert (origin["branch"], origin["commit"], origin["job"]) == ("main", commit, "https://ci.example/7")
    monkeypatch.setenv("CI_COMMIT_SHA", "0" * 40)
    assert "branch" not in project.run().json["run"]["origin"]


def test_pin_requires_complete_unfiltered_run_of_same_suite(project, api):
    project.write_scripted_suite({"a": "P", "b": "E"})
    project.run()
    assert "errors or never ran" in project.run_expecting_input_error("baseline", "pin", "latest")
    project.run("--filter", "a")
    assert "filtered" in project.run_expecting_input_error("baseline", "pin", "latest")
    assert "not both" in project.run_expecting_input_error("baseline", "pin")
    assert "no run" in project.run_expecting_input_error("baseline", "pin", "server:nothing")
    project.write_scripted_suite({"a": "P"})
    run = project.run().id
    assert project.run_json("baseline", "pin", "latest").json["pin"]["run"] == run
    assert "of the suite 's'" in api("PUT", "/baseline?suite=other", {"run": run}).json["error"]
    assert project.run_cli("baseline", "unpin").code == 0
    assert "no baseline pinned" in project.run_expecting_input_error("baseline", "show", "--pinned")


def test_downloaded_run_is_readable_but_not_resolved_as_latest(project, api):
    project.write_scripted_suite({"a": "P", "b": "F"})
    shared_run = project.run("--share")
    shutil.rmtree(".errorbar")
    assert project.run_json("report", f"server:{shared_run.id}").variant == shared_run.variant
    assert project.read_trials("b", f"server:{shared_run.id}")[0]["output"] == "no"
    assert "there is no run" in project.run_expecting_input_error("report", "latest")
    assert "names no run" in project.run_expecting_input_error("report", "server:../x")
    assert api.key.encode() not in project.read_stored_bytes()
