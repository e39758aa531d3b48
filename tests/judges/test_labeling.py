"""Tests of label export and pass rate correction. All labels are synthetic."""

import csv
import json

import pytest

from errorbar import stats

CALIBRATE = ("judge", "calibrate", "labels.csv")


def export_sample(project, *flags):
    result = project.run_cli("judge", "export", *flags)
    assert result.code == 0, result.err
    with (project.directory / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_labels(project, rows, **dialect):
    with (project.directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def add_human_labels(rows):
    return [row | {"human_label": "TRUE" if "good" in row["output"] else "FALSE"} for row in rows]


def make_lenient_judge_scripts(cases):
    """Return answers for `cases` cases, of which 50% are good and the judge passes 75%."""
    outputs = ["good script:P", "good script:P", "poor script:P", "poor script:F"]
    return {f"c{n}": outputs[n % 4] for n in range(cases)}


def test_export_is_seeded_and_includes_rubric_but_not_verdict(project, write_judged_suite):
    write_judged_suite(make_lenient_judge_scripts(30))
    project.run()
    rows = export_sample(project, "latest", "--sample", 10)
    assert list(rows[0]) == ["answer_id", "input", "output", "rubric", "human_label", "run"]
    assert (rows[0]["input"][:5], rows[0]["rubric"], rows[0]["human_label"]) == ("Ask c", "Is polite", "")
    assert (
        export_sample(project, "--sample", 20)[:10]
        == rows
        != export_sample(project, "--sample", 10, "--seed", 1)
    )


def test_export_escapes_formulas_and_truncates_long_cells(project, write_judged_suite):
    write_judged_suite({"a": '=1+1 script:P|-2 script:P| @x;"y"\nscript:P|' + "script:P " * 5000})
    project.run("--repeat", 4)
    outputs = sorted(row["output"] for row in export_sample(project))
    assert outputs[:3] == ['\' @x;"y"\nscript:P', "'-2 script:P", "'=1+1 script:P"]
    assert len(outputs[3]) < 32_767


def test_export_does_not_overwrite_labels(project, write_judged_suite):
    write_judged_suite(make_lenient_judge_scripts(4))
    project.run()
    rows = export_sample(project)
    for written in (add_human_labels(rows), [row | {"mine": "pass"} for row in rows]):
        save_labels(project, written)
        assert "may hold labels" in project.run_expecting_input_error("judge", "export")


def test_partially_labeled_spreadsheet_gives_corrected_pass_rate(project, write_judged_suite):
    write_judged_suite(make_lenient_judge_scripts(100))
    project.run()
    rows = export_sample(project, "--sample", 60)
    assert "no row has a label yet" in project.run_expecting_input_error(*CALIBRATE)
    save_labels(project, add_human_labels(rows[:40]) + rows[40:], delimiter=";")
    project.run("--filter", "c1")
    report = project.run_json(*CALIBRATE).json
    outputs = [row["output"] for row in rows[:40]]
    expected = stats.judge_corrected_rate(
        75,
        100,
        true_passes=outputs.count("good script:P"),
        false_passes=outputs.count("poor script:P"),
        true_fails=outputs.count("poor script:F"),
        false_fails=0,
    )
    (corrected_rate,) = report["corrected"]
    actual = [corrected_rate["pass_rate"][name] for name in ("estimate", "low", "high")]
    assert actual == pytest.approx([expected.estimate, expected.low, expected.high])
    assert (corrected_rate["as_judged"]["estimate"], report["unlabelled"], report["notes"]) == (0.75, 20, [])
    assert "corrected for the judge's errors" in project.run_cli(*CALIBRATE).out


def test_repeats_do_not_narrow_the_corrected_rate(project, write_judged_suite):
    def compute_corrected_rate(repeat):
        (project.directory / "labels.csv").unlink(missing_ok=True)
        project.run("--repeat", repeat)
        save_labels(project, add_human_labels(export_sample(project)))
        return project.run_json(*CALIBRATE).json["corrected"][0]["pass_rate"]

    write_judged_suite(make_lenient_judge_scripts(12))
    assert compute_corrected_rate(5) == pytest.approx(compute_corrected_rate(1))


def test_correction_preserves_failures_from_other_checks(project, write_judged_suite):
    write_judged_suite(
        make_lenient_judge_scripts(8) | {"x": "good rude", "y": "good rude"},
        [{"type": "not-contains", "value": "rude"}],
    )
    project.run()
    save_labels(project, rows := add_human_labels(export_sample(project)))
    (corrected_rate,) = project.run_json(*CALIBRATE).json["corrected"]
    assert (len(rows), corrected_rate["pass_rate"]["estimate"]) == (8, pytest.approx(0.4))


def test_labels_are_reusable_for_another_judge_on_same_answers(project, write_judged_suite):
    write_judged_suite(make_lenient_judge_scripts(8))
    project.run()
    project.run_cli("judge", "export", "--out", "l.jsonl")
    lines = (project.directory / "l.jsonl").read_text().splitlines()
    project.write("l.jsonl", add_human_labels(map(json.loads, lines)))
    project.write("strict.py", "def judge(r):\n    return {'pass': 'good script' in r.prompt}\n")
    project.run("--outputs", "latest", "--grader", "python:strict.py:judge")
    agreed = [
        project.run_json("judge", "calibrate", "l.jsonl", *run).json["agreed"]
        for run in ((), ("--run", "latest"))
    ]
    assert agreed == [6, 8]


def test_duplicate_rows_and_unknown_answer_ids_are_rejected(project, write_judged_suite):
    write_judged_suite(make_lenient_judge_scripts(4))
    project.run()
    rows = add_human_labels(export_sample(project))
    save_labels(project, rows + rows[:1])
    assert "labels.csv:6" in project.run_expecting_input_error(*CALIBRATE)
    write_judged_suite(dict.fromkeys(make_lenient_judge_scripts(4), "new script:P"))
    project.run()
    assert "has no answer" in project.run_expecting_input_error(*CALIBRATE, "--run", "latest")
