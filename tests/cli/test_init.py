"""The commands that `errorbar init` prints work as typed."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

FIRST_COMMIT = ["git init -b master", "git commit --allow-empty -m first"]


@pytest.mark.parametrize(
    ("setup_commands", "directory", "expected_ref"),
    [
        ([], "my evals", "main"),
        (["git init -b master"], ".", "master"),
        ([*FIRST_COMMIT, "echo '*.csv' > .gitignore", "git add .gitignore"], "evals", "master"),
        ([*FIRST_COMMIT, "git switch -c feature"], "evals", "HEAD"),
    ],
)
def test_printed_steps_pass_and_then_catch_a_break(
    project, monkeypatch, setup_commands, directory, expected_ref
):
    for index, setting in enumerate(("user.name=t", "user.email=t@example.com", "commit.gpgsign=false")):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{index}", setting.partition("=")[0])
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{index}", setting.partition("=")[2])
        monkeypatch.setenv("GIT_CONFIG_COUNT", str(index + 1))
    for command in setup_commands:
        subprocess.run(command, shell=True, check=True, capture_output=True)
    output = project.run_cli("init", directory).out
    assert ("merged into master" in output) == (expected_ref == "HEAD")

    results = []
    for line in re.findall(r"^  (.*)", output, re.MULTILINE):
        program, *arguments = shlex.split(line, comments=True)
        if program == "errorbar":
            results.append(project.run_json(*arguments, "--seed", 1))
        elif program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            subprocess.run([program, *arguments], check=True, capture_output=True)
    first, gated = results
    assert (first.code, gated.code, gated.json["git"]["ref"]) == (0, 0, expected_ref)
    assert first.variant["unstable"]

    Path("bot.py").write_text(Path("bot.py").read_text().replace("30 days", "14 days"))
    assert project.run_json(*arguments, "--seed", 2).code == 1
