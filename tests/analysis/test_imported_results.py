"""Reports and comparisons of results imported from other tools."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats as oracle
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep
from support.project import make_scripts

from errorbar import operations


def write_results_table(project, name, systems, **extra):
    """Write one row per trial from `systems`, given as {system: {case: "PFE"}}.

    `extra` maps a column name to a function of the case id.
    """
    outcome_names = {"P": "pass", "F": "fail", "E": "error"}
    rows = [
        {"system": system, "case": case, "trial": trial, "passed": outcome_names[code]}
        | {key: get_value(case) for key, get_value in extra.items()}
        for system, cases in systems.items()
        for case, outcome_codes in cases.items()
        for trial, code in enumerate(outcome_codes)
    ]
    return project.write(name, rows)


def create_outcomes(pass_count, case_count, prefix="c"):
    return {f"{prefix}{n}": "P" if n < pass_count else "F" for n in range(case_count)}


MIXED = {"a": "PPF", "b": "PFF", "c": "PPP", "d": "FFF", "e": "FPP"}


def test_imported_table_matches_the_native_report_and_pairs_with_it(project):
    project.write_scripted_suite(MIXED, repeat=3)
    native = project.run()
    imported = project.run_json("report", write_results_table(project, "t.jsonl", {"bot": MIXED}))
    for key in (
        "pass_rate",
        "pass_at_k",
        "pass_hat_k",
        "precision",
        "noise",
        "by_repeat",
        "unstable",
        "passed",
    ):
        assert imported.variant[key] == native.variant[key]
    compared = project.run_json("diff", "t.jsonl", native.id)
    assert (compared.code, compared.comparison["ties"]) == (0, 5)


@pytest.mark.parametrize("library", [pd, pl])
def test_report_accepts_a_data_frame(library):
    frame = library.DataFrame(
        {"case": ["a", "a", "b", "b"], "trial": [0, 1, 0, 1], "passed": [True, False, True, True]}
    )
    (variant,) = operations.report_results(frame).variants
    assert (variant.pass_rate.estimate, variant.unstable) == (0.75, ["a"])


def test_report_has_per_repeat_means_and_variance_components(project):
    variant = project.run_json("report", write_results_table(project, "t.jsonl", {"s": MIXED})).variant
    assert variant["by_repeat"] == {
        "means": [0.6, 0.6, 0.4],
        "mean": pytest.approx(8 / 15),
        "stddev": pytest.approx(np.std([0.6, 0.6, 0.4], ddof=1)),
    }
    noise, total = variant["noise"], oracle.sem([2 / 3, 1 / 3, 1, 0, 2 / 3])
    assert noise["from_reruns"] == pytest.approx((3 * (1 / 3) / 3) ** 0.5 / 5)
    assert [np.hypot(noise["from_reruns"], noise["from_cases"]), variant["standard_error"]] == pytest.approx(
        [total] * 2
    )


def test_unordered_counts_omit_per_repeat_means_and_mcnemar(project):
    project.write("t.csv", "system,case,passes,trials\nx,a,2,3\nx,b,1,3\ny,a,1,3\ny,b,3,3\n")
    result = project.run_json("diff", "t.csv#x", "t.csv#y")
    assert (result.variant["by_repeat"], result.comparison["mcnemar"]) == (None, None)
    assert [result.comparison[key] for key in ("wins", "losses", "ties")] == [1, 1, 0]


def test_multiple_files_are_merged_as_repeats(project):
    for name, outcome_codes in (("r1", "PF"), ("r2", "PP"), ("r3", "FP")):
        write_results_table(project, f"{name}.jsonl", {name: dict(zip("ab", outcome_codes, strict=True))})
    for sources in (["r1.jsonl", "r2.jsonl", "r3.jsonl"], ["r*.jsonl"], ["r1.jsonl,r2.jsonl,r3.jsonl"]):
        variant = project.run_json("report", *sources).variant
        assert (variant["cases"], variant["by_repeat"]["means"]) == (2, [0.5, 1, 0.5])
    assert "named twice" in project.run_expecting_input_error("report", "r1.jsonl", "r*.jsonl")


def test_runs_of_different_systems_are_not_pooled_as_repeats(project):
    project.write_scripted_suite({"a": "P"}, prompts=["one"])
    first = project.run().id
    project.write_scripted_suite({"a": "P"}, prompts=["two"])
    assert "its prompt differs" in project.run_expecting_input_error("report", first, project.run().id)


def test_scores_are_parsed_and_reported_on_the_given_scale(project):
    rows = [
        {"system": system, "case": n, "score": base + n % 2}
        for system, base in (("x", 4), ("y", 2))
        for n in range(20)
    ]
    project.write("t.jsonl", rows)
    assert "--scale" in project.run_expecting_input_error("report", "t.jsonl#x")
    variant = project.run_json("report", "t.jsonl#x", "--scale", "1-5").variant
    assert (variant["score_on_scale"]["estimate"], variant["pass_at_k"]) == (4.5, {})
    result = project.run_cli("diff", "t.jsonl#x", "t.jsonl#y", "--scale", "1-5")
    assert (result.code, "Mean score  4.50 → 2.50" in result.out) == (1, True)
    assert project.run_cli("diff", "t.jsonl#x", "t.jsonl#y", "--scale", "5-1").code == 0
    assert project.run_cli("report", "t.jsonl#y", "--scale", "1-5", "--min-pass-rate", 0.7).code == 1


@pytest.mark.parametrize("repeats", [1, 3])
def test_macro_f1_interval_does_not_depend_on_the_repeat_count(project, repeats):
    pairs = ["aa"] * 20 + ["ab"] * 3 + ["ba"] * 5 + ["bb"] * 12
    rows = [
        {"case": n, "trial": t, "expected": pair[0], "predicted": pair[1]}
        for n, pair in enumerate(pairs)
        for t in range(repeats)
    ]
    macro_f1 = project.run_json("report", project.write("t.jsonl", rows)).variant["macro_f1"]
    assert [macro_f1["low"], macro_f1["high"]] == pytest.approx([0.628272, 0.902975], abs=1e-6)


class TestDesign:
    def test_different_cases_are_compared_unpaired(self, project):
        write_results_table(
            project, "t.jsonl", {"x": create_outcomes(45, 50), "y": create_outcomes(30, 60, "other")}
        )
        result = project.run_json("diff", "t.jsonl#x", "t.jsonl#y")
        comparison = result.comparison
        assert (result.code, comparison["design"], comparison["method"], comparison["mcnemar"]) == (
            1,
            "unpaired",
            "Newcombe",
            None,
        )
        assert [comparison["delta"]["low"], comparison["delta"]["high"]] == pytest.approx(
            confint_proportions_2indep(30, 60, 45, 50, method="newcomb")
        )

    def test_native_runs_with_disjoint_cases_require_the_unpaired_method(self, project):
        project.write_scripted_suite(make_scripts(20, "P"))
        base = project.run().id
        project.write_scripted_suite(make_scripts(20, "F", "other"))
        head = project.run().id
        assert "--method unpaired" in project.run_expecting_input_error("diff", base, head)
        assert project.run_cli("diff", base, head, "--method", "unpaired").code == 1

    def test_cluster_option_adds_clustered_estimates(self, project):
        sizes = {"w": (40, 50), "x": (10, 20), "y": (12, 20), "z": (9, 10)}
        cases = {
            name: outcome_codes
            for group, size in sizes.items()
            for name, outcome_codes in create_outcomes(*size, group).items()
        }
        write_results_table(
            project, "t.jsonl", {"old": dict.fromkeys(cases, "F"), "new": cases}, repo=lambda case: case[0]
        )
        assert project.run_json("report", "t.jsonl#new").variant["on_new_clusters"] is None
        result = project.run_json("diff", "t.jsonl#old", "t.jsonl#new", "--cluster", "repo")
        rate, comparison = result.variant["on_new_clusters"]["rate"], result.comparison
        assert [rate["low"], rate["high"]] == pytest.approx([0.332154, 0.901299], abs=1e-6)
        assert comparison["receipt"]["design"] == "paired, clustered"
        assert comparison["on_new_clusters"]["delta"]["low"] < comparison["on_new_cases"]["delta"]["low"]

    def test_unpaired_drop_is_inconclusive_with_few_clusters(self, project):
        base = create_outcomes(30, 30, "a") | create_outcomes(30, 30, "b") | create_outcomes(0, 30, "c")
        head = create_outcomes(30, 30, "d") | create_outcomes(0, 30, "e") | create_outcomes(0, 30, "f")
        write_results_table(project, "t.jsonl", {"x": base, "y": head}, repo=lambda case: case[0])
        assert [
            project.run_cli("diff", "t.jsonl#x", "t.jsonl#y", *flags).code
            for flags in ([], ["--cluster", "repo"])
        ] == [1, 4]

    def test_native_run_can_be_clustered_by_a_var(self, project):
        project.write_scripted_suite(
            make_scripts(4, "P"), tests=[{"id": n, "vars": {"key": f"c{n}", "doc": n // 2}} for n in range(4)]
        )
        project.run()
        assert project.run_json("report", "--cluster", "doc").variant["on_new_clusters"]["clusters"] == 2
        assert "Did you mean 'doc'" in project.run_expecting_input_error("report", "--cluster", "docs")

    @pytest.mark.parametrize(
        ("head", "flags", "expected_message"),
        [
            ("same", ["--method", "welch"], "share their cases"),
            ("other", ["--method", "sign-flip"], "share none"),
            ("same", ["--method", "mcnemar"], "one pass or fail"),
            ("other", ["--method", "newcombe"], "one pass or fail"),
            ("same", ["--interval", "wilson"], "too narrow"),
            ("same", ["--reducer", "pass^4"], "at least 4"),
            ("same", ["--reducer", "best"], "not a reducer"),
        ],
    )
    def test_inapplicable_method_is_rejected(self, project, head, flags, expected_message):
        write_results_table(
            project, "t.jsonl", {"x": MIXED, "same": MIXED, "other": make_scripts(5, "PPF", "n")}
        )
        assert expected_message in project.run_expecting_input_error(
            "diff", "t.jsonl#x", f"t.jsonl#{head}", *flags
        )

    def test_applicable_method_is_used_and_reported(self, project):
        write_results_table(project, "t.jsonl", {"x": create_outcomes(10, 30), "y": create_outcomes(18, 30)})
        result = project.run_json(
            "diff", "t.jsonl#x", "t.jsonl#y", "--method", "sign-flip", "--interval", "clopper-pearson"
        )
        assert "sign" in result.comparison["on_new_cases"]["method"]
        assert result.variant["pass_rate"]["low"] == pytest.approx(
            oracle.binomtest(18, 30).proportion_ci().low
        )

    def test_differences_by_tag_are_holm_corrected(self, project):
        groups = {"a": 18, "b": 10, "c": 10}
        head = {
            name: outcome_codes
            for tag, count in groups.items()
            for name, outcome_codes in create_outcomes(count, 20, tag).items()
        }
        base = {
            name: outcome_codes
            for tag in groups
            for name, outcome_codes in create_outcomes(10, 20, tag).items()
        }
        write_results_table(project, "t.jsonl", {"x": base, "y": head}, tags=lambda case: case[0])
        by_tag = project.run_json("diff", "t.jsonl#x", "t.jsonl#y").comparison["by_tag"]
        assert (by_tag["a"]["p_holm"], by_tag["b"]["p_holm"]) == (
            pytest.approx(3 * by_tag["a"]["p_value"]),
            1,
        )


SYSTEMS = {
    "low": create_outcomes(20, 100),
    "top": create_outcomes(80, 100),
    "near": create_outcomes(78, 100),
    "mid": create_outcomes(50, 100),
}


class TestRanking:
    def test_only_significant_differences_narrow_the_rank_range(self, project):
        result = project.run_json(
            "rank",
            write_results_table(project, "t.jsonl", SYSTEMS, cost=lambda _: 0.02, latency_ms=lambda _: 30),
        )
        ranking = result.json["ranking"]
        ranks = [
            [system[key] for key in ("name", "best_rank", "worst_rank", "tied_with_best")]
            for system in ranking["systems"]
        ]
        assert ranks == [
            ["top", 1, 2, True],
            ["near", 1, 2, True],
            ["mid", 3, 3, False],
            ["low", 4, 4, False],
        ]
        raw = [pair["p_value"] for pair in ranking["pairs"]]
        assert [pair["p_holm"] for pair in ranking["pairs"]] == pytest.approx(
            multipletests(raw, method="holm")[1]
        )
        assert [
            ranking["systems"][0][key] for key in ("cost_usd_per_trial", "median_latency_ms")
        ] == pytest.approx([0.02, 30])
        assert (
            result.code,
            "is not significantly better than near" in project.run_cli("rank", "t.jsonl").out,
        ) == (0, True)

    def test_ranking_accepts_files_and_the_variants_of_a_run(self, project):
        for name, cases in SYSTEMS.items():
            write_results_table(project, f"{name}.jsonl", {"model": cases})
        ranked = project.run_json("rank", *(f"{name}.jsonl" for name in SYSTEMS)).json["ranking"]["systems"]
        assert [system["name"] for system in ranked][::3] == ["top.jsonl#model", "low.jsonl#model"]
        tests = [{"vars": {"n": n}, "assert": [{"type": "contains", "value": "yes"}]} for n in range(20)]
        project.write_echo_suite(prompts=["no", "yes", "yes too"], tests=tests)
        assert [system["worst_rank"] for system in project.run().json["ranking"]["systems"]] == [2, 2, 3]
        assert "from 2 to" in project.run_expecting_input_error("rank", "top.jsonl")

    def test_difference_caused_by_errors_is_not_significant(self, project):
        stable, flaky = make_scripts(40, "PPFF"), make_scripts(40, "PPEE")
        (pair,) = project.run_json(
            "rank", write_results_table(project, "t.jsonl", {"steady": stable, "flaky": flaky})
        ).json["ranking"]["pairs"]
        assert (pair["first"], pair["significant"]) == ("flaky", False)

    def test_reducer_determines_the_ranking_order(self, project):
        write_results_table(
            project,
            "t.jsonl",
            {"lucky": make_scripts(30, "PPF"), "steady": make_scripts(30, "FFF") | make_scripts(15, "PPP")},
        )
        best = [
            project.run_json("rank", "t.jsonl", "--reducer", reducer).json["ranking"]["systems"][0]
            for reducer in ("mean", "pass^3")
        ]
        assert [(system["name"], system["quality"]["estimate"]) for system in best] == [
            ("lucky", pytest.approx(2 / 3)),
            ("steady", 0.5),
        ]

    def test_identical_systems_have_low_false_positive_rate(self):
        rng = np.random.default_rng(3)
        frame = pd.DataFrame(
            {
                "system": np.repeat(list("abcde"), 60),
                "case": np.tile(range(60), 5),
                "tags": np.tile(list("xyz"), 100),
            }
        )
        rankings = [
            operations.rank_results(
                [frame.assign(passed=rng.random(300) < np.tile(rng.random(60), 5))]
            ).ranking
            for _ in range(100)
        ]
        assert sum(any(pair.significant for pair in ranking.pairs) for ranking in rankings) <= 5
        assert sum(any(tag.below_best for tag in ranking.by_tag.values()) for ranking in rankings) <= 5


def test_imported_errors_prevent_a_pass_unless_within_the_error_budget(project):
    cases = make_scripts(30, "PPF")
    write_results_table(project, "t.jsonl", {"x": cases, "y": cases | {"c0": "PPE"}})
    assert [
        project.run_cli("diff", "t.jsonl#x", "t.jsonl#y", *flags).code
        for flags in ([], ["--error-budget", "5%"])
    ] == [3, 0]
    assert project.run_cli("report", "t.jsonl").code == 0


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [("", "empty"), ('{"results": {"results": [{"succ', "t.json"), ("[1, 2]", "t.json")],
)
def test_empty_truncated_or_unrecognized_file_is_an_input_error(project, content, expected_message):
    assert expected_message in project.run_expecting_input_error("report", project.write("t.json", content))


def test_systems_with_different_cases_are_ranked_on_shared_cases(project):
    systems = {
        "easy only": create_outcomes(30, 50),
        "all": create_outcomes(48, 50) | make_scripts(100, "F", "hard"),
    }
    ranked = project.run_json("rank", write_results_table(project, "t.jsonl", systems)).json["ranking"][
        "systems"
    ]
    assert [(system["name"], system["rank"], system["tied_with_best"]) for system in ranked] == [
        ("all", 1, True),
        ("easy only", 2, False),
    ]


def test_ranking_reports_tie_on_new_clusters_when_one_cluster_differs(project):
    ties = make_scripts(30, "P", "b") | make_scripts(30, "F", "c")
    write_results_table(
        project,
        "t.jsonl",
        {"x": make_scripts(30, "P", "a") | ties, "y": make_scripts(30, "F", "a") | ties},
        cluster=lambda case: case[0],
    )
    assert (
        "every other system. On new clusters, x is not significantly better than 1 system"
        in project.run_cli("rank", "t.jsonl").out
    )


def test_duplicate_file_is_rejected_as_a_repeat(project):
    for name in ("results.csv", "results (1).csv"):
        project.write(name, "case,passed\na,true\nb,false\n")
    assert "a copy is not a repeat" in project.run_expecting_input_error("report", "results*.csv")
