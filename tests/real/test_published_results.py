"""Importing real result files through the CLI reproduces their published metrics."""

import json

import pytest
from support.project import REAL_DATA, needs_real_data

pytestmark = needs_real_data

EXPECTED = json.loads((REAL_DATA / "expected.json").read_text()) if REAL_DATA.is_dir() else {}
RESULTS = {
    name: metadata for name, metadata in EXPECTED.items() if name.startswith(("outcomes/", "results/"))
}


def get_metric(variant, metric):
    if metric.startswith(("pass@", "pass^")) and metric[5] != "1":
        return variant["pass_at_k" if metric[4] == "@" else "pass_hat_k"][metric[5]]["estimate"]
    if "stderr" in metric or "standard error" in metric:
        # If all cases have the same rate, the source reports 0 and errorbar reports None.
        return variant["standard_error"] or 0
    return variant["pass_rate"]["estimate"]


@pytest.mark.parametrize("name", [name for name, metadata in RESULTS.items() if metadata.get("figures")])
def test_published_metrics_are_reproduced(project, name):
    result = project.run_json("report", REAL_DATA / name)
    report = result.json
    variants = {variant["name"]: variant for variant in report["variants"]}
    for published in RESULTS[name]["figures"]:
        (system,) = [published["system"]] if name.startswith("outcomes/") else variants
        percent = 100 if published["recomputed"] > 1 else 1
        assert get_metric(variants[system], published["metric"]) * percent == pytest.approx(
            published["recomputed"]
        )
    assert (result.code, report["run"]["complete"]) == (0, "lm_eval" not in name)


@pytest.mark.parametrize("name", [name for name, metadata in RESULTS.items() if "tool" in metadata])
def test_totals_reported_by_each_tool_are_reproduced(project, name):
    variants, metadata = project.run_json("report", REAL_DATA / name).json["variants"], RESULTS[name]
    totals = metadata | metadata.get("counted_from_samples", {}) | metadata.get("counted_from_cases", {})
    actual = [sum(variant[key] for variant in variants) for key in ("passed", "failed", "errored")]
    assert actual == [totals["passed"], totals["failed"], totals["errors"]]
    assert {(variant["cases"], variant["trials"]) for variant in variants} == {(20, 60)}
    for variant in variants:
        if counts := metadata.get("per_prompt", {}).get(variant["name"]):
            assert [variant["passed"], variant["failed"], variant["errored"]] == list(counts.values())
            assert variant["stated"]["value"] == variant["passed"] / 60
        if headline := metadata.get("averages_assertions"):
            assert variant["stated"]["value"] == pytest.approx(headline)
        if metrics := metadata.get("metrics"):
            assert variant["pass_rate"]["estimate"] == pytest.approx(metrics["accuracy"])
            assert variant["on_new_clusters"]["standard_error"] == pytest.approx(metrics["stderr"])


@pytest.mark.parametrize("name", [name for name in RESULTS if "_base." in name])
def test_degraded_run_from_each_tool_is_regression(project, name):
    (head,) = [other for other in RESULTS if other.startswith(name.partition("_base.")[0] + "_head.")]
    result = project.run_json("diff", REAL_DATA / name, REAL_DATA / head)
    assert result.code == 1
    assert all(
        pair["design"] == "paired" and not pair["edited"] + pair["added"]
        for pair in result.json["comparisons"]
    )


def test_top_two_swe_bench_systems_are_tied(project):
    ranking = project.run_json("rank", REAL_DATA / "outcomes/swebench_verified.csv").json["ranking"]
    first, second, *_, last = ranking["systems"]
    assert (len(ranking["pairs"]), first["quality"]["estimate"]) == (276, 0.744)
    assert (second["tied_with_best"], second["best_rank"], last["best_rank"]) == (True, 1, 24)
