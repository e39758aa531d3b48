import json

import pytest
from support.project import REAL_DATA, needs_real_data

pytestmark = needs_real_data


def load_expected_metrics(name):
    expected = json.loads((REAL_DATA / "expected.json").read_text())
    systems = {}
    for entry in expected.get("files", expected)[f"judges/{name}"]["figures"]:
        systems.setdefault(entry["system"], {})[entry["metric"]] = entry["recomputed"]
    assert systems
    return systems


def run_calibration(project, name, judge, *flags):
    return project.run_json("judge", "calibrate", REAL_DATA / "judges" / name, "--judge", judge, *flags).json


def test_calibration_matches_published_llmbar_metrics(project):
    for system, expected in load_expected_metrics("llmbar.csv").items():
        judge, subset = system.split(" on ")
        report = run_calibration(project, "llmbar.csv", judge, "--where", f"subset={subset}")
        position = report["position_bias"]
        actual = {
            "correct": report["agreed"],
            "correct (swapped)": position["agreed_swapped"],
            # The paper counts two missing verdicts as the same verdict.
            "same verdict in both orders": position["consistent"] + position["ungraded_in_both"],
            "cohen kappa": report["kappa"]["estimate"],
        }
        assert {name: actual[name] for name in expected} == pytest.approx(expected), system


def test_calibration_matches_published_pandalm_metrics(project):
    actual = {}
    for judge in ("gpt-3.5-turbo", "pandalm-7b"):
        report = run_calibration(project, "pandalm.csv", judge)
        actual[judge] = {"accuracy": report["agreement"]["estimate"]}
    actual["majority"] = {
        f"count of label {label}": sum(row.values()) for label, row in report["confusion"].items()
    }
    for pair in report["humans"]:
        actual[f"{pair['first']} vs {pair['second']}"] = {"cohen kappa": pair["kappa"]["estimate"]}
    for system, expected in load_expected_metrics("pandalm.csv").items():
        assert actual[system] == pytest.approx(expected), system


def test_calibration_matches_published_hanna_metrics(project):
    for judge, expected in load_expected_metrics("hanna_relevance.csv").items():
        report = run_calibration(project, "hanna_relevance.csv", judge)
        assert {name: report[name]["estimate"] for name in expected} == pytest.approx(expected), judge
        assert report["cases"] == 96
