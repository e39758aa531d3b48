import pytest
from statsmodels.stats.proportion import proportion_confint
from support.project import make_scripts

# 14, 12, 10, 4 and 10 cases with 0 to 4 passes of 4, as τ-bench (Sierra Research) found for one agent.
TAU_BENCH_SCRIPTS = {
    f"c{passes}-{n}": "P" * passes + "F" * (4 - passes)
    for passes, cases in enumerate([14, 12, 10, 4, 10])
    for n in range(cases)
}


def round_estimate(estimate):
    return [round(estimate[key], 3) for key in ("estimate", "low", "high")]


def test_repeated_run_reports_all_metrics_by_default(project):
    project.write_scripted_suite(TAU_BENCH_SCRIPTS, repeat=4)
    report = project.run().json
    (variant,) = report["variants"]
    assert (report["schema"], report["verdict"]) == ("errorbar.report.v1", "fail")
    assert [variant[key] for key in ("cases", "trials", "passed", "failed", "errored")] == [
        50,
        200,
        84,
        116,
        0,
    ]
    assert round_estimate(variant["pass_rate"]) == [0.42, 0.317, 0.530]
    assert round_estimate(variant["pass_at_k"]["2"]) == [0.567, 0.449, 0.678]
    assert round_estimate(variant["pass_hat_k"]["2"]) == [0.273, 0.172, 0.398]
    assert [round(variant["pass_hat_k"][k]["estimate"], 3) for k in "1234"] == [0.42, 0.273, 0.22, 0.2]
    assert variant["pass_hat_k"]["2"]["if_independent"] == pytest.approx(0.42**2)
    assert len(variant["unstable"]) == 26
    precision = variant["precision"]
    assert (round(precision["within_case_variance"], 3), precision["target_delta"]) == (0.147, 0.05)
    assert list(precision["case"].values())[:3] == [0.75, False, 451]
    assert list(precision["run"].values()) == [pytest.approx(0.075, abs=1e-4), False, 10, 19]
    assert "7.5 points" in precision["summary"]
    assert "19 repeats" in precision["summary"]


def test_case_report_has_an_interval_and_standard_deviation(project):
    project.write_scripted_suite({"a": "PPPF", "b": "P"}, repeat=4)
    unstable, stable = project.run().variant["per_case"]
    assert [unstable[key] for key in ("trials", "passed", "unstable", "score_mean", "score_stddev")] == [
        4,
        3,
        True,
        0.75,
        0.5,
    ]
    assert unstable["checks"] == {"contains": {"count": 4, "mean": 0.75, "stddev": 0.5, "min": 0, "max": 1}}
    wilson = proportion_confint(3, 4, method="wilson")
    assert (unstable["pass_rate"]["low"], unstable["pass_rate"]["high"]) == pytest.approx(wilson)
    assert not stable["unstable"]


def test_single_trial_run_reports_variance_as_unknown(project):
    project.write_scripted_suite(make_scripts(12, "P"))
    result = project.run()
    variant = result.variant
    assert (result.code, variant["pass_at_k"], variant["per_case"][0]["score_stddev"]) == (0, {}, None)
    assert variant["pass_rate"]["low"] == pytest.approx(proportion_confint(12, 12, method="wilson")[0])
    assert (variant["precision"]["within_case_variance"], variant["precision"]["run"]["resolution"]) == (
        None,
        None,
    )


def test_json_lists_k_up_to_ten_and_the_maximum_and_terminal_lists_a_subset(project):
    project.write_scripted_suite({"a": "PF", "b": "P"}, repeat=25)
    assert list(project.run().variant["pass_at_k"]) == [*map(str, range(1, 11)), "25"]
    labels = [word for word in project.run_cli("report").out.split() if word.startswith("pass@")]
    assert labels == ["pass@1", "pass@2", "pass@5", "pass@25"]


def test_target_delta_option_sets_the_precision_target(project):
    project.write_scripted_suite(make_scripts(5, "P"), repeat=6)
    run = project.run("--target-delta", "10%").variant["precision"]["run"]
    assert (run["resolution"], run["target_resolvable"], run["required_repeats"]) == (0.1, True, 6)


def test_pass_rates_are_reported_by_tag_and_by_check(project):
    checks = [{"type": "contains", "value": "yes"}, {"type": "contains", "value": "indeed", "name": "keen"}]
    tests = [
        {"id": key, "vars": {"key": key}, "tags": tags} for key, tags in (("a", ["x", "y"]), ("b", ["y"]))
    ]
    project.write_scripted_suite({"a": "Q", "b": "P"}, tests=tests, defaults={"assert": checks})
    variant = project.run().variant
    rates = {
        name: group["pass_rate"]["estimate"]
        for name, group in (variant["by_tag"] | variant["by_check"]).items()
    }
    assert rates == {"x": 1, "y": 0.5, "contains": 1, "keen": 0.5}


def test_check_weights_and_threshold_determine_the_trial_outcome(project):
    checks = [{"type": "contains", "value": "yes", "weight": 3}, {"type": "contains", "value": "indeed"}]
    project.write_scripted_suite({"a": "P", "b": "F"}, defaults={"assert": checks, "threshold": 0.7})
    assert [(case["passed"], case["score_mean"]) for case in project.run().variant["per_case"]] == [
        (1, 0.75),
        (0, 0),
    ]


@pytest.mark.parametrize(
    ("passes", "code", "verdict"), [(46, 0, "pass"), (40, 4, "inconclusive"), (30, 1, "fail")]
)
def test_min_pass_rate_is_compared_with_the_interval(project, passes, code, verdict):
    project.write_scripted_suite(make_scripts(passes, "P") | make_scripts(50 - passes, "F", "f"))
    result = project.run("--min-pass-rate", 0.8)
    assert (result.code, result.json["verdict"]) == (code, verdict)
    assert project.run_cli("report", "--min-pass-rate", "80%", "--allow-inconclusive").code == code % 4


def test_inconclusive_pass_rate_advises_a_case_count(project):
    project.write_scripted_suite(
        make_scripts(45, "P") | make_scripts(5, "F", "f"), gate={"min_pass_rate": 0.8}
    )
    assert "about 76 cases" in project.run().json["advice"]


@pytest.mark.parametrize(
    ("min_pass_rate", "expected_message"), [(0.9, "That takes 35 cases"), (1, "No number of cases can")]
)
def test_unreachable_min_pass_rate_is_rejected_before_any_call(project, min_pass_rate, expected_message):
    project.write_scripted_suite(make_scripts(34, "P"))
    assert expected_message in project.run_expecting_input_error("run", "--min-pass-rate", min_pass_rate)
    assert not project.calls


def test_advised_case_count_reaches_the_min_pass_rate(project):
    project.write_scripted_suite(make_scripts(35, "P"))
    assert project.run("--min-pass-rate", 0.9).code == 0


def test_errors_do_not_inflate_the_pass_rate(project):
    project.write_scripted_suite(make_scripts(6, "P") | make_scripts(4, "E", "hard"))
    result = project.run("--min-pass-rate", 0.2)
    assert (result.code, result.json["verdict"], result.variant["errored"]) == (3, "error", 4)
    assert "60.0% to 100.0%" in project.run_cli("report").out


@pytest.mark.parametrize(
    ("budget", "min_pass_rate", "verdict"),
    [(0.05, 0.5, "error"), (0.1, 0.5, "pass"), (0.1, 0.85, "error"), (0.1, None, "error")],
)
def test_verdict_counts_errors_within_budget_as_failures(project, budget, min_pass_rate, verdict):
    project.write_scripted_suite(
        make_scripts(45, "P") | make_scripts(5, "E", "e"),
        gate={"error_budget": budget, "min_pass_rate": min_pass_rate},
    )
    assert project.run().json["verdict"] == verdict


def test_errors_take_precedence_over_failures(project):
    project.write_scripted_suite({"a": "F", "b": "E"})
    assert project.run().code == 3


def test_run_without_graded_trials_has_no_pass_rate(project):
    project.write_scripted_suite(make_scripts(2, "E"), repeat=2)
    variant = project.run().variant
    assert (variant["pass_rate"]["estimate"], variant["score"]["estimate"], variant["pass_at_k"]) == (
        None,
        None,
        {},
    )
    assert [
        project.run_cli("report", "--format", output_format).code
        for output_format in ("table", "md", "junit")
    ] == [
        0,
        0,
        0,
    ]


def test_check_error_in_one_case_does_not_affect_other_cases(project):
    project.write(
        "c.py",
        "def check(answer):\n    return {'a': float('nan'), 'b': 1}.get(answer.vars['key']) or 1 / 0\n",
    )
    project.write_scripted_suite(
        {"z": "P", "a": "P", "b": "P"}, defaults={"assert": [{"type": "python", "function": "c.py:check"}]}
    )
    result = project.run("-j", 1)
    assert [(case["errored"], case["passed"]) for case in result.variant["per_case"]] == [
        (1, 0),
        (1, 0),
        (0, 1),
    ]
    assert "NaN" not in result.out


def write_suite_with_overrides(project, scripts, **overrides):
    project.write_scripted_suite(
        scripts, tests=[{"id": key, "vars": {"key": key}} | overrides.get(key, {}) for key in scripts]
    )


def test_expected_failure_is_non_blocking_and_included_in_pass_rate(project):
    write_suite_with_overrides(
        project,
        {"known": "F", "fixed": "P", "good": "P"},
        known={"expect_failure": True},
        fixed={"expect_failure": True},
    )
    result = project.run()
    assert (result.code, result.variant["pass_rate"]["estimate"]) == (0, pytest.approx(2 / 3))
    assert "passed every trial of bot: fixed" in result.json["notes"][0]
    write_suite_with_overrides(project, {"known": "E"}, known={"expect_failure": True})
    assert project.run().code == 3


@pytest.mark.parametrize(("script", "code"), [("PFPFP", 0), ("PFFFP", 1)])
@pytest.mark.parametrize("gate", [[], ["--min-pass-rate", 0.1]])
def test_must_pass_is_enforced_under_every_gate(project, script, code, gate):
    write_suite_with_overrides(project, {"key": script} | make_scripts(5, "P"), key={"must_pass": "3 of 5"})
    result = project.run(*gate)
    assert (result.code, [case["trials"] for case in result.variant["per_case"]][:2]) == (code, [5, 1])


def test_malformed_must_pass_is_rejected(project):
    write_suite_with_overrides(project, {"a": "P"}, a={"must_pass": "6/5"})
    assert "as in '3 of 5'" in project.run_expecting_input_error()


def test_class_labels_produce_confusion_matrix_and_macro_f1(project):
    pairs = ["aa"] * 20 + ["ab"] * 3 + ["ba"] * 5 + ["bb"] * 12
    tests = [{"id": n, "vars": {"input": pair[1], "expected": pair[0]}} for n, pair in enumerate(pairs)]
    project.write_echo_suite(tests=tests, defaults={"assert": [{"type": "label", "value": "{{ expected }}"}]})
    variant = project.run().variant
    assert variant["confusion"] == {"a": {"a": 20, "b": 3}, "b": {"a": 5, "b": 12}}
    assert [variant["macro_f1"]["low"], variant["macro_f1"]["high"]] == pytest.approx(
        [0.628272, 0.902975], abs=1e-6
    )
    assert "Confusion" in project.run_cli("report").out
