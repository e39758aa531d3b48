import pytest


def test_stability_reports_disagreement_rate_and_unstable_cases(project, write_judged_suite):
    write_judged_suite({"steady": "script:P", "wavers": "script:PFPP"})
    project.run()
    result = project.run_json("judge", "stability", "--repeat", 4)
    stability = result.variant
    assert (result.code, stability["gradings"], stability["disagreement"]["estimate"]) == (0, 8, 0.25)
    assert [(case["id"], case["passed"], case["graded"]) for case in stability["unstable"]] == [
        ("wavers", 3, 4)
    ]
    assert (stability["by_check"]["llm-rubric"]["estimate"], stability["noise_share"]) == (0.25, None)
    assert "disagrees with itself" in project.run_cli("judge", "stability").out


def test_run_on_saved_outputs_reports_same_judge_stability(project, write_judged_suite):
    write_judged_suite({"a": "", "b": ""})
    project.write("saved.csv", "id,output\na,script:PF\nb,script:F\n")
    flags = ("--outputs", "saved.csv", "--repeat", 4)
    standalone = project.run_json("judge", "stability", *flags).variant
    assert project.run(*flags).variant["judge_stability"] | {"name": "saved"} == standalone
    assert "two gradings of one answer differ" in project.run_cli("run", *flags).out
    assert project.run("--outputs", "saved.csv").variant["judge_stability"] is None


def test_additional_gradings_do_not_narrow_disagreement_interval(project, write_judged_suite):
    write_judged_suite({"a": "script:P", "b": "script:F"})
    project.run()
    few, many = (
        project.run_json("judge", "stability", "--repeat", n).variant["disagreement"] for n in (2, 20)
    )
    assert few == many
    assert few["high"] > 0.5


def test_judge_variance_is_separated_from_system_variance(project, write_judged_suite):
    write_judged_suite({"system": "script:P|script:F", "judge": "script:PPFF one|script:PPFF two"})
    project.run("--repeat", 2)
    stability = project.run_json("judge", "stability", "--repeat", 4).variant
    assert (stability["answers"], stability["gradings"]) == (4, 16)
    assert (stability["judge_variance"], stability["within_case_variance"]) == pytest.approx((1 / 6, 3 / 8))
    assert stability["noise_share"] == pytest.approx(4 / 9)


def test_disagreement_excludes_answers_not_graded_by_judge(project, write_judged_suite):
    write_judged_suite(
        {"asked": "yes script:PF", "spared": "script:P"}, [{"type": "contains", "value": "yes"}]
    )
    project.run()
    stability = project.run_json("judge", "stability", "--repeat", 2).variant
    assert (stability["cases"], stability["disagreement"]["estimate"]) == (1, 1)


def test_judge_error_does_not_count_as_agreement(project, write_judged_suite):
    write_judged_suite({"a": "script:PE"})
    project.run()
    result = project.run_json("judge", "stability", "--repeat", 2)
    assert (result.code, result.variant["errored"], result.variant["disagreement"]["estimate"]) == (
        3,
        1,
        None,
    )


def test_stability_run_bypasses_cache_and_is_excluded_from_latest(project, write_judged_suite):
    write_judged_suite(
        {"a": "script:P"}, grader={"type": "python", "function": "judge.py:judge", "version": "1"}
    )
    first = project.run().id
    for _ in range(2):
        stability = project.run_json("judge", "stability", "--repeat", 3).json
    assert len((project.directory / "asked.jsonl").read_text().splitlines()) == 7
    assert project.run_json("report", "latest").id == first
    assert len(project.read_trials("a", stability["run"])) == 3


def test_stability_run_does_not_modify_holdout_ledger(project, write_judged_suite):
    write_judged_suite({"a": "script:P", "b": "script:F"}, split={"a": "dev", "b": "holdout"})
    project.run("--split", "holdout")
    before = (project.directory / "errorbar.ledger.json").read_text()
    assert project.run_json("judge", "stability").code == 0
    project.write("saved.csv", "id,output\nb,script:P\n")
    assert "candidate" in project.run_expecting_input_error(
        "judge", "stability", "--outputs", "saved.csv", "--split", "holdout"
    )
    assert (project.directory / "errorbar.ledger.json").read_text() == before


def test_stability_requires_judge_and_two_gradings(project):
    project.write_scripted_suite({"a": "P"})
    project.run()
    assert "no judge" in project.run_expecting_input_error("judge", "stability")
    assert "at least 2" in project.run_expecting_input_error("judge", "stability", "--repeat", 1)
