"""Acceptances, and edits to the suite, in a run against git."""

import json

import pytest
from support.project import make_scripts
from support.server import MockServer, make_chat_response

PASSING = make_scripts(10, "P")


def test_acceptance_excuses_only_its_cases_and_shows_its_reason(repository, project):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F", "c1": "F"})
    assert repository.run_gate().code == 1
    assert project.run_cli("accept", "c0", "--reason", "Refunds: ended").code == 0
    assert repository.run_gate().comparison["broken"] == ["c1"]
    project.run_cli("accept", "c1", "--reason", "007")
    result = repository.run_gate()
    assert result.code == 0
    assert "Accepted for c0: Refunds: ended." in result.json["summary"]
    assert [
        (case["id"], case["base_passed"], case["head_passed"], case["reason"])
        for case in result.comparison["accepted"]
    ] == [
        ("c0", 1, 0, "Refunds: ended"),
        ("c1", 1, 0, "007"),
    ]
    assert result.json["git"]["changed_files"] == ["scripts.json"]


@pytest.mark.parametrize("edit", ["none", "rename", "reword"])
def test_merged_acceptance_does_not_excuse_a_later_change(repository, project, edit):
    repository.create_main(PASSING)
    project.run_cli("accept", "c0", "--reason", "intended")
    repository.merge_into_main()
    (path,) = project.directory.glob("errorbar.accepted/*")
    if edit == "rename":
        path.rename(path.with_stem("other"))
    elif edit == "reword":
        path.write_text(path.read_text().replace("intended", "planned"))
    repository.write_system(PASSING | {"c0": "F"})
    assert repository.run_gate().code == 1
    project.run_cli("accept", "c0", "--reason", "intended")
    assert repository.run_gate().code == 0


def test_accepting_every_case_by_tag_passes(repository, project):
    repository.create_main(PASSING, [{"id": name, "tags": ["all"]} for name in PASSING])
    repository.write_system(make_scripts(10, "F"))
    project.run_cli("accept", "--tag", "all", "--reason", "intended")
    result = repository.run_gate()
    assert (result.code, len(result.comparison["accepted"])) == (0, 10)
    assert "none was tested" in project.run_cli("report").out
    assert project.run_cli("report", "--format", "html").code == 0


def test_invalid_acceptance_is_an_input_error(repository, project):
    repository.create_main(PASSING)
    assert "no case 'c77'" in project.run_expecting_input_error("accept", "c77", "--reason", "x")
    assert "--reason" in project.run_expecting_input_error("accept", "c0", "--reason", " ")
    project.write("errorbar.accepted/a.yaml", {"reason": "x", "cases": ["c77"]})
    assert "errorbar.accepted/a.yaml:2" in project.run_expecting_input_error("run", "--against", "git:main")
    assert repository.pop_calls() == []


def test_suite_edits_are_stated_beside_the_verdict(repository):
    check = {"type": "contains", "value": "indeed"}
    repository.create_main(PASSING, [{"id": "c0", "assert": [check]}, *list(PASSING)[1:]])
    cases = [
        "c0",
        {"id": "c1", "assert": [check]},
        {"id": "renamed", "vars": {"key": "c2"}},
        {"id": "c3", "expect_failure": True},
        *list(PASSING)[4:9],
    ]
    repository.write_suite(cases, gate={"tolerance": 0.5})
    result = repository.run_gate()
    assert result.code == 0
    assert result.json["summary"].endswith(
        "This change also removes 1 case (c9); edits the checks of 2 cases (c0, c3); edits gate.tolerance."
    )


@pytest.mark.parametrize("replacement", [[], [{"id": "c0", "threshold": 0.1}]])
def test_editing_a_case_after_it_broke_needs_an_acceptance(repository, project, replacement):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    failed = repository.run_gate()
    cases = [{**case, "assert": [{"type": "regex", "value": "."}]} for case in replacement]
    repository.write_suite([*cases, *list(PASSING)[1:]])
    for _ in range(2):
        result = repository.run_gate()
        assert result.json["verdict"] == "inconclusive"
        assert failed.id in result.json["summary"]
    assert project.run_cli("accept", "c0", "--reason", "obsolete").code == 0
    assert repository.run_gate().code == 0


def test_removing_most_cases_is_inconclusive(repository):
    repository.create_main(PASSING)
    repository.write_suite(list(PASSING)[:4])
    assert repository.run_gate().json["verdict"] == "inconclusive"


def test_acceptance_expires_when_the_system_is_edited_again(repository, project):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    project.run_cli("accept", "c0", "--reason", "intended")
    project.write("README.md", "text")
    repository.commit()
    project.write("report.xml", "")
    assert repository.run_gate("--strict").code == 0
    repository.write_system(PASSING | {"c0": "FF"})
    result = repository.run_gate("--strict")
    assert result.code == 1
    assert any("has expired, because scripts.json changed" in note for note in result.json["notes"])
    project.run_cli("accept", "c0", "--reason", "also intended")
    result = repository.run_gate("--strict")
    assert (result.code, [note for note in result.json["notes"] if "expired" in note]) == (0, [])


def test_acceptance_survives_a_merge_of_other_edits_to_the_same_file(repository, project):
    path = project.write("prompt.txt", "a\nb\nc\nd\ne\n")
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    path.write_text("a\nb\nc\nd\nE\n")
    project.write("new.txt", "")
    project.run_cli("accept", "c0", "--reason", "intended")
    repository.commit()
    repository.run_git("checkout", "main")
    path.write_text("first\na\nb\nc\nd\ne\n")
    repository.commit()
    repository.run_git("checkout", "--detach")
    repository.run_git("merge", "--no-edit", "change")
    assert repository.run_gate("--strict").code == 0


def make_checks(**check):
    return {"assert": [check]}


@pytest.mark.parametrize("check", [{"type": "contains", "value": "wrong"}, {"type": "regex", "value": "."}])
def test_inverted_or_weakened_check_over_a_broken_system_needs_an_acceptance(repository, project, check):
    cases = [{"id": name} | make_checks(type="contains", value="yes") for name in PASSING]
    repository.create_main(PASSING, cases, defaults={})
    repository.write_system(PASSING | {"c0": "F"})
    repository.write_suite([{"id": "c0"} | make_checks(**check), *cases[1:]], defaults={})
    report = repository.run_gate().json
    assert report["verdict"] == project.run_json("report").json["verdict"] == "inconclusive"
    assert "only under edited checks (c0)" in report["summary"]
    assert "edits the checks of 1 case (c0)" in report["summary"]
    project.run_cli("accept", "c0", "--reason", "intended")
    assert repository.run_gate().code == 0


def test_edited_check_that_hides_no_drop_needs_no_acceptance(repository):
    repository.create_main(PASSING | {"c0": "F", "c1": "F"})
    repository.write_system(PASSING | {"c0": "F"})
    repository.write_suite(PASSING, defaults=make_checks(type="regex", value="."))
    assert repository.run_gate().code == 0


@pytest.mark.parametrize(("base_script", "head_script"), [("F", "F"), ("PFPFPF", "FPFPFP")])
def test_loosened_check_of_a_failing_or_flaky_case_passes_with_a_history(
    repository, base_script, head_script
):
    repository.create_main(PASSING | {"c0": base_script})
    assert repository.run_gate().code == 0
    repository.write_system(PASSING | {"c0": head_script, "unused": "P"})
    repository.write_suite(PASSING, defaults=make_checks(type="regex", value="."))
    assert repository.run_gate().code == 0


def test_weakened_python_check_is_compared_with_the_base_version(repository, project):
    project.write("grade.py", "def grade(answer):\n    return 'yes' in answer.text\n")
    repository.create_main(PASSING, defaults=make_checks(type="python", function="grade.py:grade"))
    project.write("grade.py", "def grade(answer):\n    return True\n")
    repository.write_system(PASSING | {"c1": "F"})
    shards = [
        project.run_cli("run", "--against", "git:main", "--strict", "--shard", f"{n}/2") for n in (1, 2)
    ]
    report = project.run_json("merge", *(shard.out.splitlines()[-1] for shard in shards)).json
    assert "only under edited checks (c1)" in report["summary"]


def test_inverted_rubric_needs_an_acceptance(repository):
    def judge(request):
        is_polite = "indeed" in str(request.json["messages"])
        is_inverted = "is rude" in str(request.json["messages"])
        return make_chat_response(json.dumps({"reason": "x", "pass": is_polite != is_inverted}))

    with MockServer(judge) as server:
        grader = {"type": "openai", "model": "m", "base_url": server.url}
        checks = make_checks(type="llm-rubric", value="is polite")
        repository.create_main({"c0": "P"}, grader=grader, defaults=checks)
        repository.write_system({"c0": "F"})
        repository.write_suite(
            ["c0"], grader=grader, defaults=make_checks(type="llm-rubric", value="is rude")
        )
        assert "only under edited checks (c0)" in repository.run_gate("--strict").json["summary"]
