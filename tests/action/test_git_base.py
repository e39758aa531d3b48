"""The Action fetches the base of `git:REF`, and scopes the trial history to the job's ref."""

import base64
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from action.fake_runner import TOKEN
from support.server import MockResponse, MockServer


def run_git(directory, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    result = subprocess.run(["git", *identity, *arguments], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def add_commits(directory, count):
    for number in range(count):
        run_git(directory, "commit", "--allow-empty", "-m", f"{number} of {count}")
    return run_git(directory, "rev-parse", "HEAD")


@pytest.fixture
def origin(tmp_path_factory):
    directory = tmp_path_factory.mktemp("origin")
    run_git(directory, "init", "-b", "main")
    add_commits(directory, 3)
    return directory


def check_out(
    runner, origin, commit, event_name="pull_request", ref="refs/pull/7/merge", depth=("--depth=1",)
):
    """Check out `commit` as actions/checkout does by default, with no branch and no history."""
    workspace = runner.workspace
    if not (workspace / ".git").exists():
        run_git(workspace, "init")
        run_git(workspace, "remote", "add", "origin", origin.as_uri())
    run_git(workspace, "fetch", "--no-tags", *depth, "origin", commit)
    run_git(workspace, "checkout", "--force", "--detach", commit)
    runner.variables = {"GITHUB_EVENT_NAME": event_name, "GITHUB_REF": ref, "GITHUB_SHA": commit}


def get_merge_base(runner, against):
    job = runner.run_steps(["prepare"], {}, against=against)
    assert (job.exit_code, job.commands) == (0, [])
    ref = job.context["steps.prepare.outputs.against"].removeprefix("git:")
    return run_git(runner.workspace, "merge-base", "HEAD", ref)


@pytest.mark.parametrize("ref", ["main", "origin/main", "v1", "main~1", "HEAD~25", "COMMIT"])
def test_shallow_checkout_is_deepened_to_the_merge_base(runner, origin, ref):
    fork_point = run_git(origin, "rev-parse", "HEAD")
    main_commit = add_commits(origin, 2)
    run_git(origin, "tag", "v1")
    run_git(origin, "checkout", "-b", "feature", fork_point)
    check_out(runner, origin, add_commits(origin, 25))
    assert get_merge_base(runner, "git:" + ref.replace("COMMIT", main_commit)) == fork_point


def test_base_of_a_pull_request_is_the_first_parent_of_its_merge_commit(runner, origin):
    run_git(origin, "checkout", "-b", "feature")
    add_commits(origin, 1)
    run_git(origin, "checkout", "main")
    first_parent = add_commits(origin, 2)
    run_git(origin, "checkout", "-b", "merge")
    run_git(origin, "merge", "--no-ff", "feature", "-m", "merge")
    merge_commit = run_git(origin, "rev-parse", "HEAD")
    run_git(origin, "checkout", "main")
    add_commits(origin, 4)
    check_out(runner, origin, merge_commit)
    assert get_merge_base(runner, "git:main") == first_parent


def test_complete_clone_is_not_made_shallow(runner, origin):
    fork_point = run_git(origin, "rev-parse", "HEAD")
    run_git(origin, "checkout", "-b", "feature")
    check_out(runner, origin, add_commits(origin, 1), depth=())
    assert get_merge_base(runner, "git:main") == fork_point
    assert run_git(runner.workspace, "rev-parse", "--is-shallow-repository") == "false"


def test_push_to_the_base_branch_is_compared_with_its_previous_commit(runner, origin):
    runner.event = {"before": run_git(origin, "rev-parse", "HEAD")}
    check_out(runner, origin, add_commits(origin, 2), "push", "refs/heads/main")
    assert get_merge_base(runner, "git:main") == runner.event["before"]


def test_push_is_compared_with_the_last_gated_commit_of_its_branch(runner, origin):
    def select_base(previous_commit, commit, branch="main"):
        runner.event = {"before": previous_commit}
        shutil.rmtree(runner.workspace / ".git", ignore_errors=True)
        check_out(runner, origin, commit, "push", f"refs/heads/{branch}")
        job = runner.run_steps(["prepare", "restore", "base", "save"], {}, against=f"git:{branch}")
        assert job.exit_code == 0, job.log
        ref = job.context["steps.base.outputs.against"].removeprefix("git:")
        return commits.index(run_git(runner.workspace, "merge-base", "HEAD", ref))

    commits = [add_commits(origin, 1) for _ in range(7)]
    assert select_base(commits[0], commits[1]) == 0
    # The job of commit 2 is cancelled. Then that of commit 3 runs twice, and that of commit 1 again.
    assert [select_base(commits[2], commits[3]) for _ in range(2)] == [1, 1]
    assert select_base(commits[0], commits[1]) == 0
    assert select_base(commits[3], commits[4]) == 3
    assert select_base(commits[5], commits[6], "release") == 5
    run_git(origin, "reset", "--hard", commits[2])
    assert select_base(commits[4], add_commits(origin, 2)) == 2


def test_fetch_sends_one_authorization_header_and_stores_no_token(runner, origin):
    check_out(runner, origin, add_commits(origin, 1))
    with MockServer(lambda request: MockResponse(404)) as git_server:
        runner.variables["GITHUB_SERVER_URL"] = git_server.url
        run_git(runner.workspace, "remote", "set-url", "origin", f"{git_server.url}/acme/bot")
        run_git(runner.workspace, "config", f"http.{git_server.url}/.extraheader", "Authorization: basic old")
        job = runner.run_steps(["prepare"], {}, against="git:main")
    credentials = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    assert git_server.requests[0].headers.get_all("Authorization") == [f"basic {credentials}"]
    assert [name for name, _ in job.commands] == ["warning"]
    assert credentials not in job.log + (runner.workspace / ".git/config").read_text()


def exchange_history(runner, marker):
    """Restore the history, add the file `marker` and save it. Return the restored file names."""
    context = runner.run_steps(["prepare", "restore"], {}, against="git:main").context
    directory = Path(context["steps.prepare.outputs.history-directory"])
    restored_names = {path.name for path in directory.iterdir()}
    (directory / marker).touch()
    runner.run_steps(["save"], {}, initial_context=context)
    return restored_names


def test_pull_request_reads_the_branch_history_and_writes_only_its_own(runner, origin):
    def push_to_main(marker):
        run_git(origin, "checkout", "main")
        runner.event = {"before": run_git(origin, "rev-parse", "HEAD")}
        check_out(runner, origin, add_commits(origin, 1), "push", "refs/heads/main")
        restored_names = exchange_history(runner, marker)
        run_git(origin, "checkout", "-B", "feature")
        check_out(runner, origin, add_commits(origin, 1))
        return restored_names

    assert push_to_main("main-1") == set()
    assert exchange_history(runner, "pull-7") == {"main-1"}
    assert exchange_history(runner, "pull-7-rerun") == {"main-1", "pull-7"}
    runner.variables["GITHUB_REF"] = "refs/pull/8/merge"
    assert exchange_history(runner, "pull-8") == {"main-1"}
    assert push_to_main("main-2") == {"main-1"}
    assert exchange_history(runner, "pull-7-rebased") == {"main-1", "main-2"}


@pytest.mark.parametrize(
    ("event_name", "is_job_commit", "is_saved"),
    [
        ("schedule", True, True),
        ("workflow_dispatch", False, False),
        ("pull_request_target", True, False),
        ("issue_comment", True, False),
        ("workflow_run", True, False),
    ],
)
def test_branch_history_is_saved_only_for_the_commit_of_a_trusted_event(
    runner, origin, event_name, is_job_commit, is_saved
):
    check_out(runner, origin, add_commits(origin, 1), event_name, "refs/heads/main")
    if not is_job_commit:
        runner.variables["GITHUB_SHA"] = run_git(origin, "rev-parse", "HEAD~1")
    exchange_history(runner, "marker")
    assert bool(runner.cache_entries) == is_saved


def test_baseline_gate_uses_no_cache(runner):
    job = runner.run_steps(["prepare", "restore", "save"], {})
    assert (job.exit_code, job.log, runner.cache_entries) == (0, "", [])


def test_gate_on_shallow_checkouts_uses_the_history_of_main_and_catches_a_regression(runner, origin):
    def run_gate(reply, *job_identity):
        (origin / "bot.py").write_text(f"def answer(request):\n    return {reply!r}\n")
        run_git(origin, "add", ".")
        runner.event = {"before": run_git(origin, "rev-parse", "HEAD")}
        check_out(runner, origin, add_commits(origin, 1), *job_identity)
        run_git(runner.workspace, "clean", "-ffdx")
        job = runner.run(against="git:main", comment="false")
        assert job.outputs["run-file"], job.log
        lines = map(json.loads, Path(job.outputs["run-file"]).read_text().splitlines())
        return job.outputs["verdict"], {line["variant"] for line in lines if line["kind"] == "trial"}

    suite = {
        "providers": [{"id": "bot", "type": "python", "function": "bot.py:answer"}],
        "defaults": {"assert": [{"type": "contains", "value": "yes"}]},
        "tests": [{"vars": {"input": f"q{number}"}} for number in range(60)],
    }
    (origin / "errorbar.yaml").write_text(json.dumps(suite))
    (origin / "bot.py").write_text("def answer(request):\n    return 'yes'\n")
    run_git(origin, "add", ".")
    add_commits(origin, 1)
    for reply in ("yes!", "yes!!"):
        assert run_gate(reply, "push", "refs/heads/main")[0] == "pass"
    (origin / "notes.txt").write_text("The job of this push is cancelled.")
    run_git(origin, "add", ".")
    add_commits(origin, 1)
    assert run_gate("yes!!!", "push", "refs/heads/main") == ("pass", {"bot"})
    run_git(origin, "checkout", "-b", "feature")
    assert run_gate("yes indeed") == ("pass", {"bot"})
    assert run_gate("no") == ("regression", {"bot", "bot@base"})
