import pytest

from errorbar.importers.label_table import LabelTable
from errorbar.records.calibration import LabelOptions


def test_failing_case_named_total_fails_a_strict_report(project):
    project.write("t.csv", "case,passed\nq1,1\nq2,1\ntotal,0\n")
    assert project.run_cli("report", "t.csv", "--strict").code == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("case,passed\nq1,1\nq2,1\nOverall,0\n", "F"),
        ("case,passed\nq1,1\nq2,1\nmean,0\n", "F"),
        ("case,passed\nq1,1\nq2,1\ntotal,1\n", "P"),
        ("case,passed\nq1,P\nq2,F\ntotal,P\n", "P"),
        ("case,passed\nq1,1\nq2,1\ntotal,timeout\n", "E"),
        ("case,passed,error\nq1,1,\nq2,1,\ntotal,,connection reset\n", "E"),
        ("case,trial,passed\nq1,1,1\nq1,2,0\nq2,1,1\nq2,2,0\ntotal,1,0\ntotal,2,0\n", "FF"),
        ("case,trial_1,trial_2\nq1,1,1\nq2,1,1\ntotal,1,0\n", "PF"),
        ("case,passes,trials\nq1,2,2\nq2,1,2\ntotal,0,2\n", "FF"),
        ("case,score\nq1,0.5\nq2,0.7\ntotal,0\n", "F"),
    ],
)
def test_row_that_does_not_summarize_the_others_is_a_case(files, content, expected):
    assert list(files.read_outcome_codes("t.csv", content)["t"].values())[2:] == [expected]


def test_system_named_overall_is_read(files):
    assert files.read_outcome_codes("t.csv", "system,case,passed\na,q1,1\noverall,q1,0\n")["overall"] == {
        "q1": "F"
    }


@pytest.mark.parametrize(
    "content",
    [
        "case,passed\nq1,1\nq2,1\nTotal,2\n",
        "case,passed\nq1,1\nq2,0\nTotal,50%\n",
        "case,passed\nq1,1\nq2,0\nTotal,1/2\n",
        "case,a,b\nq1,1,0\nq2,1,0\nTotal,2,0\n",
        "case,passes,trials\nq1,2,2\nq2,1,2\nTotal,3,4\n",
        "case,score\nq1,0.51\nq2,0.72\nOverall,0.6\nstd,0.148\n",
    ],
)
def test_summary_row_is_excluded_with_a_note(files, content):
    run = files.read("t.csv", content)
    assert [case.id for case in run.cases] == ["q1", "q2"]
    assert any("totals or footnotes: row 4" in note for note in run.header.imported.notes)


def test_score_that_may_be_a_summary_is_rejected(files):
    message = files.read_expecting_error("t.csv", "case,score\nq1,0.5\nq2,0.7\ntotal,0.2\n")
    assert "t.csv:4: the row 'total' may be a summary or a result" in message


@pytest.mark.parametrize(
    ("last_row", "row_count"),
    [("total,pass,fail", 3), ("total,1,0", 3), ("mean,0,1", 3), ("Total,2,2", 2), ("Total,2/2,", 2)],
)
def test_last_label_row_is_excluded_only_if_it_is_a_summary(project, last_row, row_count):
    path = project.write("labels.csv", f"id,human_label,judge_label\na,1,1\nb,1,1\n{last_row}\n")
    assert len(LabelTable(path, LabelOptions()).rows) == row_count


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("system,case,passed\nalpha,q1,1\nALPHA,q2,0\n", "systems 'alpha' and 'ALPHA'"),
        ("system,case,passed\ngpt 4,q1,1\ngpt\u00a0 4,q1,0\n", "systems 'gpt 4' and"),
        ("system,case,passed\nalpha,q1,1\n\uff41lpha.,q2,0\n", "systems 'alpha' and"),
        ("system,case,passed\n\xe9,q1,1\ne\u0301,q2,0\n", r"systems '\xe9' and 'e\u0301'"),
        ("case,alpha,Alpha\nq1,1,0\nq2,0,1\n", "systems 'alpha' and 'Alpha'"),
        ("system,case,passed\na,q1,1\nb,Q1,0\n", "case ids 'q1' and 'Q1'"),
        ("case,trial,passed\nq1,1,1\nq 1,2,0\n", "case ids 'q1' and 'q 1'"),
        ("case,passed\nq1,1\nq1,1\nQ1,0\n", "case ids 'q1' and 'Q1'"),
        ("case,cluster,passed\nq1,tax,1\nq2,Tax,0\n", "clusters 'tax' and 'Tax'"),
    ],
)
def test_names_that_differ_only_by_case_or_spacing_are_rejected(files, content, names):
    assert names in files.read_expecting_error("t.csv", content)


def test_case_ids_that_each_have_all_trials_stay_distinct(files):
    run = files.read("t.csv", "input,passed\nhello,1\nHELLO,0\n")
    assert files.get_outcome_codes(run) == {"t": {"hello": "P", "HELLO": "F"}}
    assert "differ only by letter case" in run.header.imported.notes[0]


def test_two_spellings_of_a_system_across_files_are_rejected(project):
    project.write("a.csv", "system,case,passed\nalpha,q1,1\nbeta,q1,1\n")
    project.write("b.csv", "system,case,passed\nALPHA,q1,0\nbeta,q1,1\n")
    result = project.run_cli("report", "a.csv,b.csv")
    assert result.code == 2
    assert "systems 'alpha' and 'ALPHA'" in result.err
