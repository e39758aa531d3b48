import os
import pty
import re
import subprocess
import sys

from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

from errorbar.cli import cli


def test_help_lists_every_command_without_truncation(project):
    listed = project.run_cli("--help").out
    assert set(re.findall(r"^  ([a-z]+)  +[A-Z]", listed, re.MULTILINE)) == set(cli.commands)
    assert "...\n" not in listed.partition("\n")[2]


def test_init_does_not_overwrite_existing_files(project):
    project.write("bot.py", "mine")
    assert "already exists" in project.run_expecting_input_error("init")
    assert [path.read_text() for path in project.directory.iterdir()] == ["mine"]


def test_validate_counts_calls_without_calling_provider(project):
    project.write_scripted_suite(make_scripts(7, "P"), prompts=["one", "two"], repeat=3)
    assert "A run would make 42 provider calls." in project.run_cli("validate").out
    assert project.run_json("validate", "--filter", "c1", "--repeat", 1).json["provider_calls"] == 2
    assert not project.calls
    assert not (project.directory / ".errorbar").exists()


def test_runs_lists_recording_with_recorded_verdict(project):
    project.write_scripted_suite({"a": "PF"})
    project.run_cli("baseline", "record")
    project.write_scripted_suite({"a": "E"})
    project.run_cli("baseline", "record")
    assert [run["verdict"] for run in project.run_json("runs").json] == ["error", "recorded"]


def test_runs_are_listed_newest_first(project):
    assert project.run_cli("runs").out == "No runs yet.\n"
    ids = []
    for script in "PFE":
        project.write_scripted_suite({"a": script})
        ids.append(project.run().id)
    listed = [line.split()[:2] for line in project.run_cli("runs").out.splitlines()[1:]]
    assert listed == [[ids[2], "error"], [ids[1], "fail"], [ids[0], "pass"]]


def test_show_prints_case_prompts_outputs_and_reasons(project):
    project.write_scripted_suite({"refund": "PFE"}, repeat=3, prompts=["About {{ key }}?"])
    project.run()
    out = project.run_cli("show", "latest", "refund").out
    for expected in (
        "About refund?",
        "trial 0  PASS",
        "trial 1  FAIL",
        "output      no",
        "expected to find 'yes'",
        "the bot broke",
    ):
        assert expected in out
    assert "Did you mean 'refund'" in project.run_expecting_input_error("show", "latest", "refnd")


def test_diff_compares_two_variants_of_one_run(project):
    tests = [{"vars": {"n": n}, "assert": [{"type": "contains", "value": "yes"}]} for n in range(10)]
    project.write_echo_suite(
        providers=[{"id": "e", "type": "python", "function": "echo.py:answer"}],
        prompts=["yes", "no"],
        tests=tests,
    )
    project.run()
    assert project.run_cli("diff", "latest#e/prompt1", "latest#e/prompt2").code == 1
    assert "Did you mean 'e/prompt" in project.run_expecting_input_error("report", "latest#e/prompt")


def test_internal_exception_exits_3(project, monkeypatch):
    project.write_scripted_suite({"a": "P"})
    monkeypatch.setattr("errorbar.operations.run_suite", lambda *arguments, **keywords: 1 / 0)
    assert project.run_cli("run").code == 3


def test_closed_stdout_pipe_does_not_change_exit_code(project):
    project.write_scripted_suite({"a": "P"})
    process = project.spawn("run")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)
    process.stderr.close()


def test_help_does_not_import_numpy_aiohttp_or_yaml():
    code = "import sys, errorbar.cli as c; c.invoke_cli(['run', '--help'])\n"
    code += "print({'numpy', 'aiohttp', 'yaml'} & set(sys.modules))"
    assert subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.endswith("set()\n")


def test_terminal_progress_shows_trial_counts_and_retry_wait(project):
    responses = [
        make_chat_response("yes"),
        make_chat_response("no"),
        MockResponse(429, {"error": {"message": "slow down"}}, {"Retry-After": "0.6"}),
    ]
    controller_fd, terminal_fd = pty.openpty()
    with MockServer(lambda request: responses.pop(0) if responses else make_chat_response("yes")) as server:
        project.write_model_suite(server, cases=3)
        command = [sys.executable, "-m", "errorbar", "run", "-j", "1"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal_fd, check=False)
    output = os.read(controller_fd, 65_536).decode()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "2/3 trials: 1 passed, 1 failed · waiting" in output
