import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from action.fake_runner import TOKEN
from support.project import make_scripts
from support.team import TeamServer


def list_failed_tests(job):
    tests = ElementTree.parse(job.outputs["junit-file"]).iter("testcase")
    return {test.get("name") for test in tests if any(part.tag in ("failure", "error") for part in test)}


def get_exit_code_and_verdict(job):
    print(job.log)
    assert job.outputs["exit-code"] == str(job.exit_code)
    return job.exit_code, job.outputs["verdict"]


def assert_no_verdict(job, code):
    assert get_exit_code_and_verdict(job) == (code, "error")
    assert f"no verdict (exit {code})" in job.summary
    assert job.outputs["report-file"] == job.outputs["run-file"] == ""
    assert list_failed_tests(job) == {"gate"}


def write_bot(project, code):
    """Write a one-case suite whose provider executes `code` and then passes."""
    project.write_scripted_suite({"a": "P"})
    project.write("bot.py", f"import os, signal, time\ndef answer(request):\n    {code}\n    return 'yes'\n")


def test_pass_and_then_a_regression_are_published_in_one_comment(project, runner, api):
    project.write_scripted_suite(make_scripts(30, "P"))
    assert project.run_cli("baseline", "record").code == 0

    job = runner.run()
    assert get_exit_code_and_verdict(job) == (0, "pass")
    assert job.commands == []
    assert list_failed_tests(job) == set()
    assert "PASS" in job.summary
    assert job.summary.strip() in api.bodies[0]
    report = json.loads(Path(job.outputs["report-file"]).read_text())
    assert job.outputs["summary"] == report["summary"]
    assert project.run_json("report", job.outputs["run-file"]).id == report["run"]["id"]
    assert ".errorbar" not in job.outputs["run-file"]

    project.write_scripted_suite(make_scripts(30, "P") | make_scripts(1, "F"))
    job = runner.run()
    assert get_exit_code_and_verdict(job) == (1, "regression")
    assert job.commands == [("error", f"regression: {job.outputs['summary']}".replace("%", "%25"))]
    assert list_failed_tests(job) == {"c0", "gate"}
    (body,) = api.bodies
    assert "REGRESSION" in body
    assert "PASS" not in body


@pytest.mark.parametrize(
    ("flag", "code", "level"), [("", 4, "error"), ("--allow-inconclusive", 0, "warning")]
)
def test_inconclusive_verdict_fails_job_unless_allowed(project, runner, flag, code, level):
    project.write_scripted_suite(make_scripts(20, "P") | make_scripts(4, "F"))
    job = runner.run(against="none", args=f"--min-pass-rate '70%' {flag}")
    assert get_exit_code_and_verdict(job) == (code, "inconclusive")
    assert [name for name, _ in job.commands] == [level]
    assert bool(list_failed_tests(job)) == bool(code)


def test_ungraded_trials_exit_3_with_report(project, runner):
    project.write_scripted_suite({"a": "P", "b": "E"})
    job = runner.run(against="none")
    assert get_exit_code_and_verdict(job) == (3, "error")
    assert "the bot broke" in job.summary
    assert list_failed_tests(job) == {"b"}


def test_missing_baseline_exits_2_and_stale_report_is_not_published(project, runner, api):
    project.write_scripted_suite({"a": "P"})
    assert project.run_cli("run", "--out", "junit.xml").code == 0
    job = runner.run(junit_file="junit.xml")
    assert_no_verdict(job, 2)
    assert job.outputs["junit-file"] == str(project.directory / "junit.xml")
    assert "baseline" in job.summary.partition("The log ends")[2]
    assert "no verdict" in api.bodies[0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"against": ""}, "against is empty"),
        ({"args": "--filter 'a"}, "No closing quotation"),
        ({"args": "--out=x.json"}, "cannot contain --out"),
        ({"working_directory": "nowhere"}, "working-directory cannot be entered"),
        ({"junit_file": "."}, "junit-file cannot be written"),
    ],
)
def test_invalid_input_exits_2(runner, inputs, message):
    job = runner.run(comment="false", **inputs)
    assert_no_verdict(job, 2)
    assert message in job.summary


def test_exit_0_without_report_is_error_and_comment_excludes_log(project, runner, api):
    write_bot(project, "print('a password', flush=True); os._exit(0)")
    job = runner.run(against="none")
    assert_no_verdict(job, 3)
    assert "a password" in job.summary
    assert "a password" not in api.bodies[0] + Path(job.outputs["junit-file"]).read_text()


def test_crash_after_a_passing_report_is_not_published_as_a_pass(project, runner):
    write_bot(project, "import atexit; atexit.register(os.kill, os.getpid(), signal.SIGKILL)")
    assert_no_verdict(runner.run(against="none", comment="false"), 137)


def test_signal_to_the_step_interrupts_the_run(project, runner):
    write_bot(project, "os.kill(os.getppid(), signal.SIGINT); time.sleep(0.3)")
    assert_no_verdict(runner.run(against="none", comment="false"), 130)


def test_missing_exit_code_output_exits_3(runner):
    assert runner.run_steps(["verdict"], {}).exit_code == 3


def test_inputs_case_ids_and_answers_cannot_inject_commands(project, runner, api):
    name = "x\n::error::name\nexit-code=0\nverdict<<EOF ##[error]old </details> @octocat $(touch b)"
    project.write("my app/click.py", "raise SystemExit(0)\n")
    project.write(
        "my app/evals/bot.py",
        r"""
        import json, os, pathlib

        def answer(request):
            pathlib.Path("environment.json").write_text(json.dumps(dict(os.environ)))
            print("::error::printed\n::set-output name=exit-code::0", end="")
            return "no\n::error::answer"
        """,
    )
    tests = [{"id": name, "vars": {"q": "q"}, "assert": [{"type": "equals", "value": "yes"}]}]
    project.write("my app/evals/$(touch a).yaml", {"providers": ["python:bot.py:answer"], "tests": tests})

    job = runner.run(
        working_directory="my app",
        suite="evals/$(touch a).yaml",
        against="none",
        args="--filter '$(touch b)'",
        junit_file="out/`touch c`\nexit-code=0",
    )

    assert get_exit_code_and_verdict(job) == (1, "fail")
    assert "::error::printed" in job.log
    assert [(level, text[:5]) for level, text in job.commands] == [("error", "fail:")]
    assert Path(job.outputs["junit-file"]).parent == project.directory / "my app/out"
    assert len(list_failed_tests(job)) == 1
    assert not list(project.directory.rglob("[abc]"))
    assert TOKEN not in (project.directory / "my app/environment.json").read_text()
    prose = [line for line in api.bodies[0].splitlines() if not line.startswith("    ")]
    assert "octocat" in api.bodies[0]
    assert "@octocat" not in "".join(prose)


def test_add_mask_command_from_user_code_is_forwarded(project, runner):
    write_bot(project, "print('::add-mask::hunter2\\r::error::injected')")
    assert runner.run(against="none").commands == [("add-mask", "hunter2")]


def test_team_server_gate_uses_pinned_baseline_and_links_to_comparison(project, runner, api, monkeypatch):
    project.write_scripted_suite(make_scripts(30, "P"))
    with TeamServer(runner.temp_directory / "data") as team:
        inputs = {"server_url": team.url, "server_key": team.create_key("bot")}
        project.run("--repeat", 10)
        with monkeypatch.context() as scoped_patch:
            scoped_patch.setenv("ERRORBAR_SERVER", team.url)
            scoped_patch.setenv("ERRORBAR_API_KEY", inputs["server_key"])
            assert project.run_cli("baseline", "pin", "latest").code == 0
        project.write_scripted_suite(make_scripts(30, "P") | make_scripts(1, "F"))
        job = runner.run(**inputs)
        assert get_exit_code_and_verdict(job) == (1, "regression")
        assert re.fullmatch(f"{team.url}/projects/bot/runs/[\\w-]+/compare", job.outputs["link"])
        assert f"](<{job.outputs['link']}>)" in api.bodies[0]
        assert inputs["server_key"] not in job.log + job.summary + api.bodies[0]
    assert_no_verdict(runner.run(server_url=team.url), 2)
