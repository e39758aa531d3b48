"""CLI tests of the adaptive gate."""

import json
from collections import Counter

import pytest
from support.project import make_scripts
from support.server import MockServer, make_chat_response

NOISY_CASES = {"n0": "PFPPFPPPFP" * 9, "n1": "FPPFPFFPPF" * 9, "n2": "PPPFPPPPPP" * 9}
DETERMINISTIC_CASES = make_scripts(60, "P") | make_scripts(5, "F", "hard")
SUITE = DETERMINISTIC_CASES | NOISY_CASES


def record_and_run_gate(project, base, head, *flags, depth=10, **keys):
    project.write_scripted_suite(base, **keys)
    assert project.run_cli("baseline", "record", "--repeat", depth).code == 0
    project.write_scripted_suite(head, **keys)
    project.directory.joinpath("calls.log").unlink()
    return project.run("--against", "baseline", *flags)


def count_calls_by_case(project):
    return Counter(call.split()[0] for call in project.calls)


def test_unchanged_system_passes_with_few_calls_and_reports_the_detectable_drop(project):
    result = record_and_run_gate(project, SUITE, SUITE)
    comparison = result.comparison
    assert (result.code, comparison["broken"]) == (0, [])
    assert (
        len(project.calls)
        == result.variant["provider"]["calls"]
        == result.variant["trials"]
        < 2.5 * len(SUITE)
    )
    assert 0.005 <= comparison["visible_drop"] <= comparison["tolerance"] <= 0.15
    assert f"{comparison['visible_drop'] * 100:.1f} points" in result.json["summary"]


def test_broken_case_is_rerun_until_significant_and_reported(project):
    result = record_and_run_gate(project, SUITE, SUITE | {"c7": "F"})
    (drop,) = (drop for drop in result.comparison["drops"] if drop["broken"])
    assert (result.code, drop["id"], drop["base_passed"], drop["head_passed"]) == (1, "c7", 10, 0)
    assert (drop["head_trials"], drop["reason"]) == (
        count_calls_by_case(project)["c7"],
        "expected to find 'yes'",
    )


def test_reruns_of_a_recovered_case_are_excluded_from_pass_rates(project):
    result = record_and_run_gate(
        project, make_scripts(300, "P"), make_scripts(300, "P") | {"c7": "FP"}, "--repeat", 1
    )
    variant = result.variant
    assert (result.code, variant["unstable"], variant["reruns"], variant["trials"]) == (0, ["c7"], 1, 301)
    assert [variant["pass_rate"]["estimate"], result.comparison["head_rate"]] == pytest.approx(
        [299 / 300] * 2
    )


def test_suite_drop_has_an_interval_below_zero(project):
    result = record_and_run_gate(project, make_scripts(40, "PPPPF" * 20), make_scripts(40, "FP" * 50))
    delta = result.comparison["delta"]
    assert (result.code, result.comparison["p_value"] <= 0.05) == (1, True)
    assert delta["low"] <= delta["estimate"] <= delta["high"] < 0
    assert "(90% CI −" in project.run_cli("report").out


@pytest.mark.parametrize("source", ["flag", "suite"])
def test_repeat_fixes_the_trial_count_and_failing_cases_are_still_retested(project, source):
    flags, keys = (["--repeat", 5], {}) if source == "flag" else ([], {"repeat": 5})
    result = record_and_run_gate(project, SUITE, SUITE | {"c7": "F"}, *flags, depth=5, **keys)
    calls = count_calls_by_case(project)
    assert (result.code, result.comparison["broken"], calls.pop("c7") > 5) == (1, ["c7"], True)
    assert set(calls.values()) == {5}
    assert list(result.variant["pass_hat_k"]) == list("12345")


def test_no_block_broken_passes_and_reports_the_broken_case(project):
    noisy = make_scripts(100, "PF" * 50) | {"x": "P"}
    result = record_and_run_gate(project, noisy, noisy | {"x": "F"}, "--no-block-broken")
    assert (result.code, result.comparison["broken"]) == (0, ["x"])


def test_always_failing_case_is_inconclusive_with_too_few_baseline_trials(project):
    deterministic = make_scripts(100, "P")
    result = record_and_run_gate(project, deterministic, deterministic | {"c7": "F"}, depth=1)
    assert (result.code, "c7" in result.json["summary"]) == (4, True)
    depth = int(result.json["advice"].split("baseline record --repeat ")[1])
    assert record_and_run_gate(project, deterministic, deterministic | {"c7": "F"}, depth=depth).comparison[
        "broken"
    ] == ["c7"]


@pytest.mark.parametrize("cases", [1, 3, 30])
def test_unchanged_deterministic_suite_passes_against_a_single_trial_baseline(project, cases):
    assert record_and_run_gate(project, make_scripts(cases, "P"), make_scripts(cases, "P"), depth=1).code == 0


def test_max_calls_is_enforced_and_the_required_calls_are_advised(project):
    noisy = make_scripts(26, "FP" * 200) | make_scripts(24, "PF" * 200, "d")
    result = record_and_run_gate(project, noisy, noisy, "--max-calls", 60, depth=20)
    assert (result.code, len(project.calls) <= 60) == (4, True)
    calls = int(result.json["advice"].split("--max-calls ")[1])
    assert project.run("--against", "baseline", "--max-calls", calls).code == 0
    assert "first round alone takes 50" in project.run_expecting_input_error(
        "run", "--against", "baseline", "--max-calls", 49
    )


def test_smaller_tolerance_runs_more_trials(project):
    loose = record_and_run_gate(
        project, make_scripts(50, "P"), make_scripts(50, "P"), gate={"tolerance": 0.1}
    )
    tight = project.run("--against", "baseline", "--tolerance", "1%")
    assert [(result.code, result.comparison["tolerance"]) for result in (loose, tight)] == [
        (0, 0.1),
        (0, 0.01),
    ]
    assert tight.variant["trials"] > loose.variant["trials"]


@pytest.mark.parametrize(("script", "code"), [("F", 4), ("FFP", 0), ("P", 0)])
def test_edited_case_changing_from_stable_to_failing_is_inconclusive(project, script, code):
    project.write_scripted_suite(DETERMINISTIC_CASES)
    project.run_cli("baseline", "record")
    tests = [
        {"id": key, "vars": {"key": key} | ({"new": 1} if key in ("c7", "hard0") else {})}
        for key in DETERMINISTIC_CASES
    ]
    project.write_scripted_suite(DETERMINISTIC_CASES | {"c7": script}, tests=tests)
    result = project.run("--against", "baseline")
    assert (result.code, result.comparison["edited"]) == (code, ["c7", "hard0"])


@pytest.mark.parametrize(
    ("script", "extra_keys", "flags", "code", "calls"),
    [
        ("F", {}, [], 4, 8),
        ("F", {}, ["--strict"], 4, 1),
        ("FFP", {}, [], 0, 3),
        ("F", {"expect_failure": True}, [], 0, 1),
        ("F", {}, ["--no-block-broken"], 0, 1),
    ],
)
def test_always_failing_new_case_is_inconclusive(project, script, extra_keys, flags, code, calls):
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run_cli("baseline", "record")
    tests = [{"id": key, "vars": {"key": key}} for key in [*make_scripts(20, "P"), "new"]]
    tests[-1] |= extra_keys
    project.write_scripted_suite(make_scripts(20, "P") | {"new": script}, tests=tests)
    result = project.run("--against", "baseline", *flags)
    assert (result.code, count_calls_by_case(project)["new"]) == (code, calls)
    assert project.run_cli("baseline", "record", "--update").code == 0
    assert project.run("--against", "baseline").code == 0


def test_edited_failing_case_is_inconclusive_under_strict(project):
    project.write_scripted_suite(make_scripts(5, "P"))
    project.run_cli("baseline", "record", "--repeat", 1)
    tests = [
        {"id": key, "vars": {"key": key} | ({"new": 1} if key == "c1" else {})}
        for key in make_scripts(5, "P")
    ]
    project.write_scripted_suite(make_scripts(5, "P") | {"c1": "F"}, tests=tests)
    assert project.run("--against", "baseline", "--strict").code == 4


def test_large_drop_with_too_few_repeats_is_inconclusive(project):
    result = record_and_run_gate(
        project, make_scripts(4, "PPPPF" * 2), make_scripts(4, "PF" * 50), "--repeat", 2
    )
    assert (result.code, "--repeat" in result.json["advice"]) == (4, True)


def test_undetectable_tolerance_advises_a_larger_tolerance(project):
    noisy = make_scripts(3, "PF" * 300)
    result = record_and_run_gate(project, noisy, noisy, "--tolerance", "0.5%", "--repeat", 10)
    assert (result.code, result.json["advice"].startswith("Add cases, or raise the tol")) == (4, True)


def test_added_and_removed_cases_are_listed_and_removing_most_is_inconclusive(project):
    result = record_and_run_gate(project, DETERMINISTIC_CASES, make_scripts(50, "P") | {"new": "P"})
    assert (result.code, result.comparison["added"], len(result.comparison["removed"])) == (0, ["new"], 15)
    project.write_scripted_suite(make_scripts(20, "P"))
    assert project.run("--against", "baseline").code == 4
    project.write_scripted_suite(DETERMINISTIC_CASES)
    assert project.run("--against", "baseline", "--filter", "c1").code == 0


@pytest.mark.parametrize(("head", "code"), [({"c1": "E"}, 3), ({"c1": "E", "c7": "F"}, 1)])
def test_errors_prevent_a_pass_but_not_a_significant_regression(project, head, code):
    assert record_and_run_gate(project, SUITE, SUITE | head).code == code


@pytest.mark.parametrize(("script", "code"), [("EP", 0), ("E", 3)])
def test_gate_counts_errors_within_budget_as_failures(project, script, code):
    noisy = make_scripts(100, "PF" * 50) | {"x": "P"}
    assert record_and_run_gate(project, noisy, noisy | {"x": script}, gate={"error_budget": 0.2}).code == code


def omit_latency(comparison):
    return comparison | {"metrics": [row for row in comparison["metrics"] if row["kind"] != "latency"]}


def test_resumed_gate_returns_same_verdict_without_duplicate_trials(project):
    uninterrupted = record_and_run_gate(project, SUITE, SUITE | {"c7": "F"})
    path, all_calls = project.directory / uninterrupted.json["run"]["path"], project.calls
    lines = path.read_bytes().splitlines(keepends=True)
    trials = [index for index, line in enumerate(lines) if json.loads(line)["kind"] == "trial"]
    for kept_count in (10, len(SUITE), len(trials) - 1):
        path.write_bytes(b"".join(lines[: trials[kept_count]]))
        assert project.run_json("report").json["verdict"] != "pass"
        resumed = project.run("--resume")
        assert (omit_latency(resumed.comparison), len(project.calls)) == (
            omit_latency(uninterrupted.comparison),
            len(all_calls) - kept_count,
        )


def test_variants_split_alpha_and_are_gated_separately(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, cases=20, prompts=["A {{ q }}", "B {{ q }}"])
        project.run_cli("baseline", "record")
        server.handler = lambda request: make_chat_response("no" if request.prompt == "B q3" else "yes")
        result = project.run("--against", "baseline")
    actual = [(pair["verdict"], pair["broken"], pair["confidence"]) for pair in result.json["comparisons"]]
    assert actual == [("pass", [], 0.95), ("regression", ["q3"], 0.95)]


@pytest.mark.parametrize(("mean", "code"), [(0.82, 0), (0.70, 1)])
def test_scores_are_gated_when_all_trials_pass(project, mean, code):
    def run_with_mean_score(mean, *arguments):
        project.write(
            "bot.py",
            f"import random\ndef answer(r): return {mean} + random.Random(r.seed).uniform(-0.05, 0.05)\n",
        )
        return project.run_json(*arguments)

    project.write_scripted_suite(
        make_scripts(30, "P"), defaults={"assert": [{"type": "python", "function": "c.py:mark"}]}
    )
    project.write("c.py", "def mark(answer): return float(answer.text)\n")
    run_with_mean_score(0.82, "baseline", "record", "--seed", 1)
    result = run_with_mean_score(mean, "run", "--against", "baseline", "--seed", 2)
    assert (result.code, result.comparison["score"]["head"]) == (code, pytest.approx(mean, abs=0.02))


def test_baseline_from_a_gated_run_has_only_its_planned_trials(project):
    record_and_run_gate(project, make_scripts(300, "P"), make_scripts(300, "P") | {"c7": "FP"}, "--repeat", 1)
    project.run_cli("baseline", "set", "--accept")
    cases = json.loads((project.directory / "errorbar.baseline.json").read_text())["variants"]["bot"]["cases"]
    assert cases["c7"]["trials"] == ["F"]


def test_max_calls_applies_to_fixed_repeats(project):
    project.write_scripted_suite(make_scripts(10, "P"))
    assert "first round alone takes 50" in project.run_expecting_input_error(
        "run", "--repeat", 5, "--max-calls", 20
    )


def test_diff_against_the_gated_baseline_keeps_the_gate_verdict(project):
    assert record_and_run_gate(project, SUITE, SUITE | {"c7": "F"}).code == 1
    diffed = project.run_json("diff", "baseline", "latest")
    assert (diffed.code, diffed.comparison["broken"]) == (1, ["c7"])
    other = project.run_json("diff", "baseline", "latest", "--alpha", 0.01)
    assert "own gate found a regression" in other.json["notes"][0]


def test_gate_without_graded_trials_reports_no_estimate(project):
    result = record_and_run_gate(project, make_scripts(10, "P"), make_scripts(10, "E"))
    assert (result.code, result.comparison["head_rate"], result.comparison["delta"]["estimate"]) == (
        3,
        None,
        None,
    )
