"""Tests of `errorbar judge calibrate`. All labels are synthetic."""

import json

import pytest
from scipy import stats as scipy_stats
from statsmodels.stats.inter_rater import cohens_kappa

CALIBRATE = ("judge", "calibrate", "labels.csv")


def write_labels(project, rows, header="human_label,judge_label"):
    project.write("labels.csv", "\n".join([header, *rows]) + "\n")


def run_calibration(project, *flags):
    return project.run_json(*CALIBRATE, *flags).json


def test_calibration_reports_agreement_kappa_and_error_rates(project):
    write_labels(project, ["Yes,PASS"] * 20 + ["TRUE,0"] * 3 + ["no,1.0"] * 5 + ["✗,failed"] * 12)
    report = run_calibration(project)
    assert (report["agreement"]["estimate"], report["verdict"]) == (0.8, None)
    assert report["kappa"]["estimate"] == pytest.approx(cohens_kappa([[20, 3], [5, 12]]).kappa)
    assert report["confusion"] == {"fail": {"fail": 12, "pass": 5}, "pass": {"fail": 3, "pass": 20}}
    assert (report["false_pass_rate"]["estimate"], report["false_fail_rate"]["estimate"]) == (5 / 17, 3 / 23)
    assert "it passed 5 of 17 answers labelled fail" in project.run_cli(*CALIBRATE).out
    assert "**Kappa:**" in project.run_cli(*CALIBRATE, "--format", "md").out


@pytest.mark.parametrize(("threshold", "code"), [("0.7", 0), ("80%", 4), ("0.9", 1)])
def test_min_agreement_is_compared_with_interval(project, threshold, code):
    write_labels(project, ["pass,pass"] * 80 + ["fail,pass"] * 20)
    assert project.run_cli(*CALIBRATE, "--min-agreement", threshold).code == code


def test_missing_verdict_counts_as_ungraded_and_as_disagreement(project):
    write_labels(project, ["pass,pass"] * 47 + ["fail,", "fail,error", "pass,I cannot say", ",pass", "?,"])
    report = run_calibration(project)
    assert (report["rows"], report["agreed"], report["ungraded"], report["unlabelled"]) == (50, 47, 3, 2)
    assert report["agreement_when_graded"]["estimate"] == 1
    assert [project.run_cli(*CALIBRATE, *gate).code for gate in ((), ("--min-agreement", 0.5))] == [0, 3]


def test_totals_row_is_skipped(project):
    write_labels(project, ["a,1,Pass.", "b,0,**fail**", "Total,1,1"], "id,human_label,judge_label")
    report = run_calibration(project)
    assert (report["rows"], report["agreed"]) == (2, 2)
    assert any("labels.csv:4" in note for note in report["notes"])


def test_invalid_human_label_is_reported_with_line_number(project):
    write_labels(project, ["pass,pass", "fail,fail", "psas,pass"])
    assert "labels.csv:4: the human_label 'psas'" in project.run_expecting_input_error(*CALIBRATE)


def test_disjoint_human_and_judge_label_sets_are_rejected(project):
    write_labels(project, ["1,A", "2,B"])
    assert "none in common" in project.run_expecting_input_error(*CALIBRATE)
    assert run_calibration(project, "--labels", "pairs")["agreed"] == 2


def test_class_labels_are_not_parsed_as_pairwise_verdicts(project):
    write_labels(project, ["A,a", "B,b", "C,c", "C,b"])
    assert run_calibration(project)["confusion"]["c"] == {"a": 0, "b": 1, "c": 1}


def test_rows_of_one_case_form_one_cluster(project):
    rows = [f"c{n},{'pass' if n % 2 else 'fail'},{'pass' if n % 5 else 'fail'}" for n in range(20)]
    write_labels(project, rows, "case,human_label,judge_label")
    once = run_calibration(project)
    write_labels(project, rows * 10, "case,human_label,judge_label")
    copied = run_calibration(project)
    for metric in ("agreement", "kappa"):
        assert copied[metric]["low"] == pytest.approx(once[metric]["low"], abs=0.04)


def test_flags_select_judge_rows_and_columns(project):
    rows = ["m,x,pass,pass,m", "m,y,pass,fail,m", "n,x,fail,pass,m"]
    write_labels(project, rows, "Judge,Subset,Gold,Judge Label,model")
    gold = ("--column", "human_label=Gold")
    assert "--column human_label=NAME" in project.run_expecting_input_error(*CALIBRATE)
    assert "--judge NAME" in project.run_expecting_input_error(*CALIBRATE, *gold)
    assert "no row has" in project.run_expecting_input_error(*CALIBRATE, *gold, "--where", "subset=z")
    report = run_calibration(project, *gold, "--judge", "m", "--where", "subset=x")
    assert (report["rows"], report["agreed"], report["judges_itself"]) == (1, 1, True)
    assert not run_calibration(project, *gold, "--judge", "n")["judges_itself"]


def test_graded_labels_give_correlations_and_are_thresholded_by_pass_at(project):
    human, judge = [1, 2, 2, 3, 4, 5, 5], [1.2, 1.1, 2.9, 3.3, 3.1, 4.8, 4.1]
    project.write(
        "l.jsonl", [{"human_label": h, "judge_label": j} for h, j in zip(human, judge, strict=True)]
    )
    command = ("judge", "calibrate", "l.jsonl")
    report = project.run_json(*command).json
    assert report["pearson"]["estimate"] == pytest.approx(scipy_stats.pearsonr(human, judge)[0])
    assert report["spearman"]["estimate"] == pytest.approx(scipy_stats.spearmanr(human, judge)[0])
    assert report["agreement"]["estimate"] is None
    assert "--pass-at" in project.run_expecting_input_error(*command, "--min-agreement", 0.5)
    assert project.run_json(*command, "--pass-at", 4).json["agreed"] == 6


def test_multiple_raters_give_pairwise_agreement_and_majority_label(project):
    write_labels(project, ["y,y,n,pass", "n,n,n,fail", "y,n,,pass"], "human1,human2,human3,judge_label")
    report = run_calibration(project)
    assert (report["agreed"], report["unlabelled"]) == (2, 1)
    assert [pair["agreement"]["estimate"] for pair in report["humans"]] == [2 / 3, 0.5, 0.5]


def test_length_bias_controls_for_human_labels(project):
    def get_length_bias(human, judge):
        rows = [f"{int(human(n))},{int(judge(n))},{'x' * (n + 1)}" for n in range(100)]
        write_labels(project, rows, "human_label,judge_label,output")
        return run_calibration(project)["length_bias"]["favours"]

    assert get_length_bias(lambda n: n % 2, lambda n: n % 2 or n > 50) == "longer"
    assert get_length_bias(lambda n: n >= 50, lambda n: (n >= 50) != (n % 5 == 2)) is None


def test_position_bias_is_computed_from_both_orders(project):
    write_labels(
        project, ["1,1,2"] * 12 + ["2,2,2"] * 7 + ["2,,"], "human_label,judge_label,judge_label_swapped"
    )
    bias = run_calibration(project)["position_bias"]
    assert (bias["favours"], bias["consistent"], bias["pairs"], bias["ungraded_in_both"]) == (
        "first",
        7,
        19,
        1,
    )


def test_pairwise_judge_must_meet_min_agreement_in_both_orders(project):
    write_labels(project, ["a,a,b"] * 50, "human_label,judge_label,judge_label_swapped")
    assert project.run_cli(*CALIBRATE, "--min-agreement", 0.8).code == 1


def test_suite_judge_is_called_without_human_label(project, write_judged_suite):
    write_judged_suite({"a": "script:P"})
    write_labels(
        project,
        ["✓,script:P {{ x }},Hi", "✗,script:P,", "✓,script:E,", ",script:F,"],
        "human_label,output,input",
    )
    result = project.run_json(*CALIBRATE)
    assert (result.code, result.json["agreed"], result.json["ungraded"], result.json["rows"]) == (3, 1, 1, 3)
    judge_prompts = "".join(map(json.loads, (project.directory / "asked.jsonl").read_text().splitlines()))
    assert all(text in judge_prompts for text in ("Is polite", "{{ x }}", "Hi"))
    assert "✓" not in judge_prompts
    assert project.run_json("runs").json == []


def test_flags_replace_suite_and_file_urls_in_cells_are_not_read(project, write_judged_suite):
    write_judged_suite({})
    (project.directory / "errorbar.yaml").unlink()
    project.write("private.txt", "not for the judge")
    write_labels(
        project, ["pass,script:P,file://private.txt", "fail,script:F,"], "human_label,output,reference"
    )
    assert "--grader" in project.run_expecting_input_error(*CALIBRATE)
    assert "--rubric" in project.run_expecting_input_error(*CALIBRATE, "--grader", "python:judge.py:judge")
    assert run_calibration(project, "--grader", "python:judge.py:judge", "--rubric", "Is true")["agreed"] == 2
    judge_prompts = (project.directory / "asked.jsonl").read_text()
    assert "Is true" in judge_prompts
    assert "not for the judge" not in judge_prompts


@pytest.mark.parametrize(
    ("choice", "favours", "agreed"),
    [
        ("'first'", "first", 5),
        ("'first' if r.prompt.index('GOOD') < r.prompt.index('POOR') else 'second'", None, 10),
    ],
)
def test_pairs_are_judged_in_both_orders(project, choice, favours, agreed):
    project.write("judge.py", f"def judge(r):\n    return {{'reason': 'r', 'verdict': {choice}}}\n")
    write_labels(project, ["a,GOOD,POOR", "B,POOR,GOOD"] * 5, "human_label,output_a,output_b")
    report = run_calibration(project, "--grader", "python:judge.py:judge")
    bias = report["position_bias"]
    assert (report["agreed"], bias["agreed_swapped"], bias["favours"]) == (agreed, agreed, favours)
