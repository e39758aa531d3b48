"""Run the documented walkthroughs command by command."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.documentation import find_code_blocks
from support.team import PASSWORD

GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]


def split_command_lines(text):
    return [shlex.split(line, comments=True) for line in text.splitlines()]


def normalize_numbers(text):
    return re.sub(r"\([0-9a-f]{7}\)|[\d.]*\d", "0", text)


def test_getting_started_commands_match_documented_output_and_exit_codes(project, monkeypatch):
    results = []
    for language, text in find_code_blocks("docs/getting-started.md", "sh", "text"):
        if language == "text":
            assert normalize_numbers(text) in normalize_numbers(results[-1].out)
            continue
        for program, *arguments in split_command_lines(text):
            if program == "errorbar":
                results.append(project.run_cli(*arguments))
            elif program == "cd":
                monkeypatch.chdir(*arguments)
                with Path("errorbar.yaml").open("a") as suite:
                    suite.write("seed: 1\n")
            else:
                subprocess.run([*(GIT if program == "git" else [program]), *arguments], check=True)
    assert [result.code for result in results] == [0, 0, 0, 1, 0, 0]


def test_documented_server_setup_gates_second_clone(project, monkeypatch):
    (_, server_commands), (_, client_commands), *_ = find_code_blocks("docs/server.md", "sh")
    install, add_user, add_key, serve = split_command_lines(server_commands)
    (export, *variables), pin, record, gate = split_command_lines(client_commands)
    assert (install[:2], export) == (["pip", "install"], "export")

    monkeypatch.setattr("sys.stdin", io.StringIO(PASSWORD))
    assert project.run_cli(*add_user[1:]).code == 0
    key = project.run_cli(*add_key[1:]).out.strip()
    command = [sys.executable, "-m", *serve, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            for variable, value in zip(variables, (server.stdout.readline().strip(), key), strict=True):
                monkeypatch.setenv(variable.partition("=")[0], value)
            project.run_cli("init", "first")
            monkeypatch.chdir("first")
            for step in ("init -b main", "add .", "commit -m Evals", "clone . ../second"):
                subprocess.run([*GIT, *step.split()], check=True, capture_output=True)
            assert [project.run_cli(*pin[1:]).code, project.run_cli(*record[1:], "--seed", 1).code] == [0, 0]
            monkeypatch.chdir("../second")
            gated = project.run_json(*gate[1:], "--seed", 2, "--share")
            assert gated.comparison["verdict"] == "pass"
            shared = f"server:{gated.id}"
            for arguments in (["report", shared], ["show", shared], ["diff", "server:baseline", shared]):
                url = os.environ.pop("ERRORBAR_SERVER")
                assert project.run_cli(*arguments, "--server", url).code == 0
        finally:
            server.terminate()
