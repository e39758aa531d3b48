"""A drop in one tag or class is a regression, although the suite's pass rate does not fall."""

from xml.etree import ElementTree

import pytest
from support.metric_project import LABEL_CHECK, get_metric

BASE = {"fraud": 30, "legit": 150, "recall": {"fraud": 0.8, "legit": 0.8}}
HEAD_RECALL = {"fraud": 0.2, "legit": 0.97}
NO_CASE_TESTS = "--no-block-broken"


def test_tag_drop_is_regression_while_majority_improves(gate):
    gate.create_base(tagged=True, **BASE)
    result = gate.compare_head(NO_CASE_TESTS, recall=HEAD_RECALL)
    assert (result.code, result.json["verdict"]) == (1, "regression")
    assert "The pass rate of tag fraud fell significantly" in result.json["summary"]
    assert get_metric(result, "tag", "fraud")["p_value"] <= 0.05
    assert get_metric(result, "tag", "legit")["verdict"] == "pass"


def test_class_drop_is_regression_with_per_class_table(gate):
    gate.create_base([LABEL_CHECK], **BASE)
    result = gate.compare_head(NO_CASE_TESTS, recall=HEAD_RECALL)
    assert result.code == 1
    assert "The recall of class fraud fell significantly" in result.json["summary"]
    fraud = result.comparison["classes"][0]
    assert fraud["base"]["recall"] == pytest.approx(0.8, abs=0.2)
    assert fraud["head"]["recall"] == pytest.approx(0.2, abs=0.2)
    text = gate.read_terminal_text()
    assert "class cases precision recall F1" in text
    assert "Macro-F1" in text


def test_unchanged_classifier_passes(gate):
    gate.create_base([LABEL_CHECK], tagged=True, **BASE | {"legit": 50})
    result = gate.compare_head(recall=BASE["recall"])
    assert result.code == 0
    assert "improved" not in result.json["summary"]


@pytest.mark.parametrize("mode", ["baseline", "git", "git with history"])
def test_small_tag_gets_more_trials_until_drop_is_significant(create_gate, mode):
    gate = create_gate(mode)
    gate.create_base(tagged=True, fraud=5, legit=60, recall=BASE["recall"])
    result = gate.compare_head(NO_CASE_TESTS, recall=HEAD_RECALL)
    assert get_metric(result, "tag", "fraud")["verdict"] == "regression"


def test_call_limit_with_suspect_tag_is_inconclusive(create_gate):
    gate = create_gate("baseline")
    gate.create_base(tagged=True, fraud=4, legit=60, recall={"fraud": 0.7, "legit": 0.7})
    result = gate.compare_head(NO_CASE_TESTS, "--max-calls", 64, recall={"fraud": 0})
    assert result.json["verdict"] == "inconclusive"
    assert "tag fraud is worse" in result.json["summary"]
    assert result.json["advice"].endswith("run --against baseline --no-block-broken --max-calls 256")


def test_improvement_is_reported(gate):
    gate.create_base(fraud=0, legit=60, recall={"legit": 0.5})
    result = gate.compare_head(recall={"legit": 0.95})
    assert result.code == 0
    assert result.json["summary"].startswith(("The pass rate improved significantly.", "The pass rate rose"))
    assert "no significant drop" not in gate.read_terminal_text()


def write_predictions(project, name, confusion):
    pairs = [pair for pair, count in confusion for _ in range(count)]
    rows = [f"c{index},{expected},{predicted}\n" for index, (expected, predicted) in enumerate(pairs)]
    project.write(name, "id,expected,predicted\n" + "".join(rows))


def test_imported_predictions_report_precision_recall_and_f1(project):
    fraud, missed, legit, flagged = ("fraud",) * 2, ("fraud", "legit"), ("legit",) * 2, ("legit", "fraud")
    write_predictions(project, "base.csv", [(fraud, 16), (missed, 4), (legit, 165), (flagged, 15)])
    write_predictions(project, "head.csv", [(fraud, 4), (missed, 16), (legit, 179), (flagged, 1)])
    result = project.run_json("diff", "base.csv", "head.csv")
    assert result.code == 1
    assert result.comparison["classes"][0] == {
        "name": "fraud",
        "cases": 20,
        "base": pytest.approx({"precision": 16 / 31, "recall": 0.8, "f1": 32 / 51}),
        "head": pytest.approx({"precision": 0.8, "recall": 0.2, "f1": 8 / 25}),
    }
    assert get_metric(result, "macro-F1")["head"] == pytest.approx(result.variant["macro_f1"]["estimate"])
    junit = ElementTree.fromstring(project.run_cli("diff", "base.csv", "head.csv", "--format", "junit").out)
    assert "80.0% → 20.0%" in junit.find(".//testcase[@name='class:fraud']/failure").get("message")
    for output_format in ("md", "html"):
        text = project.run_cli("diff", "base.csv", "head.csv", "--format", output_format).out
        assert "51.6% → 80.0%" in text


def test_pass_names_suspect_class_and_next_step(project):
    fraud, missed, legit, flagged = ("fraud",) * 2, ("fraud", "legit"), ("legit",) * 2, ("legit", "fraud")
    write_predictions(project, "base.csv", [(fraud, 7), (missed, 3), (legit, 160), (flagged, 30)])
    write_predictions(project, "head.csv", [(fraud, 3), (missed, 7), (legit, 180), (flagged, 10)])
    report = project.run_json("diff", "base.csv", "head.csv").json
    assert report["verdict"] == "pass"
    assert "The recall of class fraud may be worse: 70.0% → 30.0%." in report["summary"]
    assert "run both sides with more trials" in report["advice"]


def test_macro_f1_drop_across_small_classes_is_regression(project):
    base, head = [], []
    for name in "abcdefgh":
        base += [((name, name), 6)]
        head += [((name, name), 3), ((name, "other"), 3)]
    write_predictions(project, "base.csv", [*base, (("other",) * 2, 270), (("other", "a"), 30)])
    write_predictions(project, "head.csv", [*head, (("other",) * 2, 300)])
    result = project.run_json("diff", "base.csv", "head.csv")
    blocking = [metric["kind"] for metric in result.comparison["metrics"] if metric["verdict"] != "pass"]
    assert (result.code, blocking) == (1, ["macro-F1"])


def test_baseline_file_has_no_predicted_text(create_gate, project):
    create_gate("baseline").create_base([LABEL_CHECK], legit=3, recall={"legit": 0.5})
    text = (project.directory / "errorbar.baseline.json").read_text()
    assert "class:legit" in text
    assert "fraud" not in text
