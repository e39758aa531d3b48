"""Reproduce published metrics through the CLI."""

import csv
import json
from collections import defaultdict

import pytest
from scipy.stats import binomtest
from support.project import REAL_DATA, needs_real_data

pytestmark = needs_real_data

MODELS = {"6b_finetuning": 286, "6b_verification": 515, "175b_finetuning": 458, "175b_verification": 742}


def test_gsm8k_pass_counts_and_comparison_match_published_results(project):
    with (REAL_DATA / "outputs/gsm8k_model_solutions.jsonl").open() as file:
        problems = [json.loads(line) for line in file]
    cases = [
        {"id": n, "question": row["question"], "answer": row["ground_truth"].rpartition("A:")[2]}
        for n, row in enumerate(problems)
    ]
    project.write("cases.jsonl", cases)
    answers = [
        {"id": n, "variant": model, "output": row[model]["solution"]}
        for n, row in enumerate(problems)
        for model in MODELS
    ]
    project.write("answers.jsonl", answers)
    check = {"type": "number", "value": "{{ answer }}", "pattern": "A: *(.*)"}
    project.write_suite(tests="file://cases.jsonl", defaults={"assert": [check]})

    variants = project.run("--outputs", "answers.jsonl").json["variants"]
    assert {variant["name"]: variant["passed"] for variant in variants} == MODELS

    pairs = [(row["6b_verification"]["is_correct"], row["175b_finetuning"]["is_correct"]) for row in problems]
    regressions, fixes = pairs.count((True, False)), pairs.count((False, True))
    result = project.run_json("diff", "latest#6b_verification", "latest#175b_finetuning")
    comparison = result.comparison
    assert (result.code, len(comparison["newly_failing"]), len(comparison["newly_passing"])) == (
        1,
        regressions,
        fixes,
    )
    assert comparison["delta"]["estimate"] == pytest.approx((458 - 515) / 1319)
    assert comparison["p_value"] == pytest.approx(binomtest(fixes, fixes + regressions).pvalue)
    assert project.run_cli("diff", "latest#175b_finetuning", "latest#6b_verification").code == 0


def test_replayed_tau_bench_outcomes_match_published_pass_hat_k(project):
    scripts = defaultdict(str)
    with (REAL_DATA / "outcomes/taubench_airline.csv").open() as file:
        for row in sorted(csv.DictReader(file), key=lambda row: int(row["trial"])):
            scripts[row["case"]] += "P" if row["passed"] == "1" else "F"
    project.write_scripted_suite(dict(scripts), repeat=4)
    rates = project.run().variant["pass_hat_k"]
    assert [round(rates[k]["estimate"], 3) for k in "1234"] == [0.420, 0.273, 0.220, 0.200]
