"""Editing, removing or moving cases cannot mask a regression without a reported exclusion."""

import json
import sys
from pathlib import Path

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

PASSING_CASES = make_scripts(50, "P")
WEAK_CHECK = {"assert": [{"type": "regex", "value": "."}]}
CHECK = {"assert": [{"type": "contains", "value": "yes"}]}


def write_suite(project, scripts, overrides=None):
    """Write a scripted suite. `overrides` maps a case id to extra keys, or to None to remove the case."""
    overrides = overrides or {}
    tests = [
        {"id": key, "vars": {"key": key}} | CHECK | overrides.get(key, {})
        for key in scripts
        if overrides.get(key, {}) is not None
    ]
    project.write_scripted_suite(scripts, tests=tests, defaults={})


@pytest.fixture
def project_with_baseline(project):
    write_suite(project, PASSING_CASES)
    assert project.run_cli("baseline", "record").code == 0
    return project


def convert_baseline_to_v1():
    baseline = json.loads(Path("errorbar.baseline.json").read_text())
    for source in baseline["runs"]:
        del source["format_version"]
    for variant in baseline["variants"].values():
        for name, case in variant["cases"].items():
            variant["cases"][name] = {key: case[key] for key in ("trials", "fingerprint")}
    Path("errorbar.baseline.json").write_text(json.dumps(baseline | {"format": "errorbar.baseline.v1"}))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("moved_count", [1, 45])
def test_cases_moved_to_the_holdout_are_inconclusive(project_with_baseline, moved_count, version):
    if version == 1:
        convert_baseline_to_v1()
    write_suite(
        project_with_baseline,
        PASSING_CASES | make_scripts(moved_count, "F"),
        make_scripts(moved_count, {"split": "holdout"}),
    )
    result = project_with_baseline.run("--against", "baseline")
    assert (result.code, len(result.comparison["removed"])) == (4, moved_count)
    assert "moved to the split holdout" in result.json["summary"]
    assert project_with_baseline.run_cli("diff", "baseline", "latest", "--alpha", 0.04).code == 4


def test_cases_moved_out_of_the_requested_split_are_inconclusive(project_with_baseline):
    write_suite(
        project_with_baseline, PASSING_CASES | make_scripts(5, "F"), make_scripts(5, {"split": "validation"})
    )
    assert project_with_baseline.run("--against", "baseline", "--split", "dev").code == 4


@pytest.mark.parametrize("version", [1, 2])
def test_recorded_holdout_is_not_an_exclusion(project, version):
    write_suite(project, PASSING_CASES, make_scripts(30, {"split": "holdout"}))
    assert project.run_cli("baseline", "record", "--split", "dev", "--split", "holdout").code == 0
    if version == 1:
        convert_baseline_to_v1()
    result = project.run("--against", "baseline")
    assert (result.code, result.comparison["not_compared"]) == (0, 0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (make_scripts(25, None), "25 of 50 cases were not compared (25 removed)."),
        (make_scripts(10, WEAK_CHECK), "10 of 50 cases were not compared (10 edited)."),
    ],
)
def test_verdict_line_includes_uncompared_case_count(project_with_baseline, overrides, expected):
    write_suite(project_with_baseline, PASSING_CASES, overrides)
    result = project_with_baseline.run_cli("run", "--against", "baseline")
    heading, summary, *_ = result.out.splitlines()
    assert (result.code, summary.endswith(expected)) == (0, True)
    assert heading.endswith(f"{len(overrides)} cases not compared")


@pytest.mark.parametrize("first_flags", [["--against", "baseline"], []], ids=["gated", "ungated"])
@pytest.mark.parametrize("override", [None, WEAK_CHECK], ids=["removed", "weakened"])
def test_excluding_previously_failed_cases_is_inconclusive(project_with_baseline, override, first_flags):
    broken = PASSING_CASES | make_scripts(3, "F")
    write_suite(project_with_baseline, broken)
    failed_run = project_with_baseline.run(*first_flags)
    write_suite(project_with_baseline, broken, make_scripts(3, override))
    for _ in range(2):
        result = project_with_baseline.run("--against", "baseline")
        assert (result.code, failed_run.id in result.json["summary"]) == (4, True)


@pytest.mark.parametrize("override", [None, WEAK_CHECK], ids=["removed", "weakened"])
def test_update_excluding_failing_cases_requires_accept_flag(project_with_baseline, override):
    write_suite(project_with_baseline, PASSING_CASES | make_scripts(3, "F"))
    project_with_baseline.run("--against", "baseline")
    write_suite(project_with_baseline, PASSING_CASES | make_scripts(3, "F"), make_scripts(3, override))
    assert project_with_baseline.run_cli("baseline", "record", "--update").code == 4
    assert project_with_baseline.run_cli("baseline", "record", "--update", "--accept").code == 0
    assert project_with_baseline.run("--against", "baseline").code == 0


def test_regressed_ungated_run_does_not_replace_recording_as_latest(project_with_baseline):
    write_suite(project_with_baseline, PASSING_CASES | make_scripts(10, "F"))
    ungated = project_with_baseline.run()
    assert f"--against {ungated.id}" in project_with_baseline.run_expecting_input_error(
        "run", "--against", "latest"
    )


def test_removing_fixed_cases_after_failed_gate_passes(project_with_baseline):
    write_suite(project_with_baseline, PASSING_CASES | make_scripts(3, "F"))
    assert project_with_baseline.run("--against", "baseline").code == 1
    write_suite(project_with_baseline, PASSING_CASES)
    assert project_with_baseline.run("--against", "baseline").code == 0
    write_suite(project_with_baseline, PASSING_CASES, make_scripts(3, None))
    assert project_with_baseline.run("--against", "baseline").code == 0


def test_significant_drop_among_edited_cases_is_inconclusive(project_with_baseline):
    stricter = {"assert": [*CHECK["assert"], *WEAK_CHECK["assert"]]}
    write_suite(project_with_baseline, PASSING_CASES | make_scripts(10, "FP"), make_scripts(20, stricter))
    result = project_with_baseline.run("--against", "baseline")
    assert (result.code, "On 20 edited cases" in result.json["summary"]) == (4, True)


def write_table(project, *, edited_column=None, with_ids=True):
    rows = [{"id": key, "key": key, "locale": "en", "notes": "reviewed"} for key in PASSING_CASES]
    for row in rows[:20] if edited_column else ():
        row[edited_column] = "edited"
    columns = ["id", "key", "locale", "notes"] if with_ids else ["key", "locale", "notes"]
    lines = [columns, *([row[column] for column in columns] for row in rows)]
    project.write("cases.csv", "".join(",".join(line) + "\n" for line in lines))


@pytest.mark.parametrize("with_ids", [True, False])
def test_case_identity_excludes_var_unused_by_function(project, with_ids):
    write_table(project, with_ids=with_ids)
    project.write_scripted_suite(PASSING_CASES, tests="file://cases.csv")
    project.run_cli("baseline", "record")
    write_table(project, edited_column="notes", with_ids=with_ids)
    unchanged = project.run("--against", "baseline")
    assert (unchanged.code, unchanged.comparison["cases"]) == (0, 50)
    project.write_scripted_suite(PASSING_CASES | make_scripts(20, "FP" * 20), tests="file://cases.csv")
    worse = project.run("--against", "baseline")
    assert (worse.code, worse.comparison["edited"]) == (1, [])


@pytest.mark.parametrize(
    "expression",
    [
        "request.vars['locale']",
        "request.vars.get('locale')",
        "json.dumps(request.vars)",
        "'{locale}'.format(**request.vars)",
        "f'{request.vars}'",
        "dict(request.vars)",
        "copy.deepcopy(request.vars)",
        "msgspec.json.encode(request.vars)",
    ],
)
def test_case_identity_includes_var_used_by_function(project, expression):
    write_table(project)
    project.write(
        "app.py", f"import copy, json, msgspec\ndef answer(request):\n    {expression}\n    return 'yes'\n"
    )
    project.write_suite(providers=["python:app.py:answer"], defaults=CHECK, tests="file://cases.csv")
    project.run_cli("baseline", "record", "--repeat", 2)
    write_table(project, edited_column="locale")
    assert len(project.run("--against", "baseline").comparison["edited"]) == 20


def test_case_identity_includes_var_used_by_python_check(project):
    write_table(project)
    project.write("check.py", "def grade(answer):\n    return bool(answer.vars['locale'])\n")
    checks = {"assert": [{"type": "python", "function": "check.py:grade"}]}
    project.write_scripted_suite(PASSING_CASES, tests="file://cases.csv", defaults=checks)
    project.run_cli("baseline", "record", "--repeat", 2)
    for column, edited_count in (("locale", 20), ("notes", 0)):
        write_table(project, edited_column=column)
        assert len(project.run("--against", "baseline").comparison["edited"]) == edited_count


@pytest.mark.parametrize("kind", ["model", "http"])
def test_case_identity_includes_only_template_vars(project, kind):
    write_table(project)
    with MockServer(
        lambda request: make_chat_response("yes") if kind == "model" else MockResponse(body="yes")
    ) as server:
        if kind == "model":
            project.write_model_suite(server, prompts=["{{ key }} {{ locale }}"], tests="file://cases.csv")
        else:
            provider = {"type": "http", "url": server.url, "body": {"q": "{{ key }} {{ locale }}"}}
            project.write_suite(providers=[provider], defaults=CHECK, tests="file://cases.csv")
        project.run_cli("baseline", "record", "--repeat", 2)
        for column, edited_count in (("locale", 20), ("notes", 0)):
            write_table(project, edited_column=column)
            assert len(project.run("--against", "baseline").comparison["edited"]) == edited_count


def test_case_identity_includes_all_vars_passed_to_program(project):
    provider = {"type": "exec", "command": [sys.executable, "-Sc", "print('yes')"]}
    for notes, command in (("old", ["baseline", "record", "--repeat", 1]), ("new", ["run"])):
        tests = [{"id": "a", "vars": {"input": "a", "notes": notes}}, {"id": "b", "vars": {"input": "b"}}]
        project.write_suite(providers=[provider], defaults=CHECK, tests=tests)
        project.run_cli(*command)
    assert project.run_json("diff", "baseline", "latest").comparison["edited"] == ["a"]


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_always_failing_suite_reports_zero_gate_power(project, flags):
    project.write_scripted_suite(make_scripts(50, "F"))
    assert "cannot detect a drop" in project.run_cli("baseline", "record").out
    result = project.run("--against", "baseline", *flags)
    assert (result.comparison["visible_drop"], "cannot detect a drop" in result.json["summary"]) == (
        None,
        True,
    )
    assert "cannot fall" in project.run_cli("plan").out


def test_case_ids_pair_across_letter_case(project):
    project.write("base.csv", "id,passed\n" + "".join(f"q{index},1\n" for index in range(40)))
    head_rows = (f"Q{index},0\n" if index < 15 else f"q{index},1\n" for index in range(40))
    project.write("head.csv", "id,passed\n" + "".join(head_rows))
    result = project.run_json("diff", "base.csv", "head.csv")
    assert (result.code, result.comparison["cases"]) == (1, 40)
