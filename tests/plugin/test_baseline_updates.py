"""The plugin's partial recordings run only the tests that they need."""

from collections import Counter
from pathlib import Path

import pytest
from support.project import make_scripts

from errorbar.store import read_baseline

HEALTHY = make_scripts(6, "P")
GATE = ("--errorbar-against", "baseline")
NEW_TEST = """
import pytest, system

@pytest.mark.errorbar
def test_NAME():
    assert system.answer("c0", 0) == "EXPECTED"
"""


def read_marks():
    (variant,) = read_baseline(Path("pytest.baseline.json")).variants
    return {case.id.partition("::test_")[2]: case.marks for case in variant.cases}


def count_calls(session):
    return Counter(call.split()[0] for call in session.project.calls)


def write_test(session, name, expected="yes"):
    session.write(f"test_{name}.py", NEW_TEST.replace("NAME", name).replace("EXPECTED", expected))


@pytest.fixture(autouse=True)
def _record_baseline(session):
    session.write_scripted_tests(HEALTHY)
    session.write("README.md", "old")
    session.project.commit()
    assert session.run("--errorbar-record").exit_code == 0
    session.project.commit()
    assert count_calls(session).total() == 60


@pytest.mark.parametrize("is_parallel", [False, True])
def test_update_runs_only_the_added_test(session, is_parallel):
    before = Path("pytest.baseline.json").read_text()
    write_test(session, "new")
    for expected_calls in ({"c0": 10}, {}):
        result = (
            session.spawn("--errorbar-update", "-n", "1") if is_parallel else session.run("--errorbar-update")
        )
        assert (result.exit_code, count_calls(session)) == (0, expected_calls), result.output
    assert (len(read_marks()), Path("pytest.baseline.json").read_text()) == (7, before)


def test_update_keeps_unselected_tests_and_deletes_removed_ones(session):
    write_test(session, "new")
    assert (session.run("--errorbar-update", "test_new.py").exit_code, len(read_marks())) == (0, 7)
    Path("test_new.py").unlink()
    assert (session.run("--errorbar-update").exit_code, len(read_marks())) == (0, 6)


def test_update_absorbs_no_drop_of_other_tests(session):
    session.write_scripted_tests(HEALTHY | {"c1": "F", "new": "P"})
    assert session.run("--errorbar-update").exit_code == 0
    assert (count_calls(session), read_marks()["bot[c1]"]) == ({"new": 10}, "P" * 10)
    assert session.run(*GATE).exit_code == 1


def test_edited_test_that_fails_is_accepted_without_another_call(session):
    write_test(session, "new")
    session.run("--errorbar-update")
    write_test(session, "new", expected="no")
    assert (session.run("--errorbar-update").exit_code, read_marks()["new"]) == (1, "P" * 10)
    assert count_calls(session) == {"c0": 20}
    assert session.project.run_cli("baseline", "set", session.report.run.id, "--accept").code == 0
    assert (count_calls(session), len(read_marks()), read_marks()["new"]) == ({}, 7, "F" * 10)


def test_accept_records_only_the_selected_tests(session):
    session.write_scripted_tests(HEALTHY | make_scripts(4, "F"))
    assert session.run("--errorbar-accept").exit_code == pytest.ExitCode.USAGE_ERROR
    assert session.run("--errorbar-accept", "-k", "c0 or c1 or c2").exit_code == 0
    assert count_calls(session) == make_scripts(3, 10)
    assert (session.run(*GATE).exit_code, session.report.comparisons[0].broken) == (
        1,
        ["test_bot.py::test_bot[c3]"],
    )


def test_accept_command_records_the_named_test(session):
    session.write_scripted_tests(HEALTHY | {"c1": "F"})
    result = session.project.run_cli("accept", "test_bot.py::test_bot[c1]", "--reason", "intended")
    assert (result.code, count_calls(session), read_marks()["bot[c1]"]) == (0, {"c1": 10}, "F" * 10), result


def test_deepen_is_allowed_after_a_readme_commit_and_detects_drift(session):
    session.write("README.md", "new")
    session.project.commit()
    assert session.run("--errorbar-deepen").exit_code == 0
    assert (count_calls(session).total(), read_marks()["bot[c0]"]) == (60, "P" * 20)
    session.write_scripted_tests(HEALTHY | make_scripts(3, "F"))
    assert "--errorbar-deepen" in session.run(*GATE).output
    result = session.run("--errorbar-deepen")
    assert (result.exit_code, "drifted" in result.output, read_marks()["bot[c0]"]) == (1, True, "P" * 20)


def test_deepen_rejects_changed_code_before_any_call(session):
    session.write("helper.py", "")
    session.project.commit()
    assert (session.run("--errorbar-deepen").exit_code, count_calls(session)) == (
        pytest.ExitCode.USAGE_ERROR,
        {},
    )


def test_recording_with_fewer_trials_requires_accept(session):
    assert session.run("--errorbar-record", "--errorbar-repeat", "1").exit_code == 1
    assert read_marks()["bot[c0]"] == "P" * 10
