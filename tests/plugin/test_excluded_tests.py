"""Skipping or removing regressed tests does not pass the gate."""

import subprocess
import sys

import pytest

MODULE = """
import pytest

def get_result(number):
    return {result}

@pytest.mark.errorbar
@pytest.mark.parametrize(
    "number",
    [pytest.param(n, marks=[pytest.mark.skip] if n < {skip_count} else []) for n in range({start}, 10)]
)
def test_number(number):
    assert get_result(number)
"""


def run_session(project, flag, result="True", skip_count=0, start=0):
    project.write("test_app.py", MODULE.format(result=result, skip_count=skip_count, start=start))
    command = [sys.executable, "-B", "-m", "pytest", "-q", flag]
    return subprocess.run(command, cwd=project.directory, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("result", "exclusion"),
    [("number >= 2", {"skip_count": 2}), ("1 / (number >= 2)", {"start": 2})],
    ids=["failed-then-skipped", "crashed-then-removed"],
)
def test_excluding_regressed_tests_is_inconclusive(project, result, exclusion):
    gate = "--errorbar-against=baseline"
    assert run_session(project, "--errorbar-record").returncode == 0
    assert run_session(project, gate, result).returncode == 1
    session = run_session(project, gate, result, **exclusion)
    assert (session.returncode, "2 cases got worse in the run" in session.stdout) == (1, True)
    assert project.run_json("report").json["verdict"] == "inconclusive"
