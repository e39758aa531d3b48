import pytest
from action.fake_github_api import build_user
from support.server import MockResponse


@pytest.fixture
def publish_report(project, runner):
    """Return a function that runs the steps after a gate step whose Markdown report is `text`."""

    def publish_report(text, exit_code=0, **inputs):
        outputs = {"markdown-file": str(project.write("summary.md", text)), "exit-code": str(exit_code)}
        return runner.run_steps(["comment", "verdict"], outputs, **inputs)

    return publish_report


def list_report_lines(api):
    return [body.splitlines()[1] for body in api.bodies]


def test_comment_includes_commit_and_workflow_run_link(publish_report, api):
    publish_report("first")
    assert "4f2a91c" in api.bodies[0]
    assert "(https://git.example/acme/bot/actions/runs/42)" in api.bodies[0]


def test_each_suite_and_comment_key_has_separate_comment(publish_report, api):
    publish_report("first", suite="evals/a.yaml")
    publish_report("other suite", suite="evals/b.yaml")
    publish_report("other key", suite="evals/a.yaml", comment_key="--> `x`\n# y")
    publish_report("second", working_directory="evals", suite="./a.yaml")
    assert list_report_lines(api) == ["second", "other suite", "other key"]
    assert "`--> 'x' # y`" in api.bodies[2]


def test_existing_comment_is_found_through_pagination(publish_report, api):
    for _ in range(230):
        api.add_comment(build_user("ann"), "a\nremark")
    publish_report("first")
    publish_report("second")
    assert list_report_lines(api) == ["remark"] * 230 + ["second"]


@pytest.mark.parametrize("owner", [None, "ci-user"])
def test_comment_with_marker_by_another_user_is_not_edited(publish_report, api, owner):
    api.user = build_user(owner) if owner else api.user
    publish_report("copied")
    api.comments[0]["user"] = build_user("ann")
    api.add_comment(None, api.bodies[0])
    publish_report("first")
    publish_report("second")
    assert list_report_lines(api) == ["copied", "copied", "second"]


@pytest.mark.parametrize("exit_code", [0, 1])
def test_read_only_token_warns_and_keeps_exit_code(publish_report, api, exit_code):
    api.read_only = True
    job = publish_report("first", exit_code)
    ((level, text),) = job.commands
    assert (job.exit_code, level) == (exit_code, "warning")
    assert "pull-requests: write" in text


@pytest.mark.parametrize(
    "mock_response", [MockResponse(502, "Bad Gateway"), MockResponse(200, "<html>"), None]
)
def test_api_outage_warns_and_posts_no_duplicate_comment(publish_report, server, mock_response):
    server.handler = lambda request: mock_response
    job = publish_report("first")
    assert (job.exit_code, [level for level, _ in job.commands]) == (0, ["warning"])
    assert [request.method for request in server.requests] == ["GET"]


def test_api_is_not_called_outside_a_pull_request(publish_report, runner, server):
    runner.event = {"ref": "refs/heads/main"}
    assert publish_report("first").commands == server.requests == []


def test_comment_false_disables_api_calls(publish_report, server):
    assert publish_report("first", 4, comment="false").exit_code == 4
    assert server.requests == []
