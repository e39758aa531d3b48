import pytest
from scipy.stats import binomtest
from support.project import make_scripts


def diff_scripted_runs(project, base, head, *flags, repeat=1, **keys):
    project.write_scripted_suite(base, repeat=repeat, **keys)
    before = project.run().id
    project.write_scripted_suite(head, repeat=repeat, **keys)
    return project.run_json("diff", before, project.run().id, *flags)


def test_suite_drop_is_significant_in_the_exact_test(project):
    ties = make_scripts(35, "P", "tie")
    result = diff_scripted_runs(
        project,
        make_scripts(12, "P") | make_scripts(3, "F", "up") | ties,
        make_scripts(12, "F") | make_scripts(3, "P", "up") | ties,
    )
    comparison = result.comparison
    assert (result.code, result.json["verdict"], comparison["design"]) == (1, "regression", "paired")
    assert comparison["p_value"] == pytest.approx(binomtest(3, 15).pvalue)
    assert comparison["delta"]["low"] < comparison["delta"]["estimate"] == pytest.approx(-0.18)
    assert comparison["delta"]["high"] < 0
    assert list(comparison["mcnemar"].values())[:3] == [12, 3, pytest.approx(4.2667, abs=1e-4)]
    new = comparison["on_new_cases"]
    assert [new["delta"]["low"], new["delta"]["high"], new["p_value"]] == pytest.approx(
        [-0.331201, -0.015501, 0.030435], abs=1e-6
    )


def test_single_broken_case_is_significant_in_the_per_case_test(project):
    noise = make_scripts(10, "PF" * 5)
    result = diff_scripted_runs(project, noise | {"refund": "P"}, noise | {"refund": "F"}, repeat=10)
    assert (result.code, result.comparison["broken"], result.comparison["delta"]["high"] > 0) == (
        1,
        ["refund"],
        True,
    )


def test_cases_are_classified_by_transition(project):
    project.write_scripted_suite(
        {"down": "P", "up": "F", "bad": "F", "reworded": "P", "same": "P", "edit": "P", "gone": "P"}
    )
    base = project.run().id
    scripts = {"new": "P", "edit2": "F", "same": "P", "reworded": "Q", "bad": "F", "up": "P", "down": "F"}
    names = {"edit2": "edit", "same": "renamed"}
    project.write_scripted_suite(
        scripts, tests=[{"id": names.get(key, key), "vars": {"key": key}} for key in scripts]
    )
    comparison = project.run_json("diff", base, project.run().id).comparison
    kinds = (
        "newly_failing",
        "newly_passing",
        "still_failing",
        "output_changed",
        "edited",
        "added",
        "removed",
    )
    assert [comparison[kind] for kind in kinds] == [
        ["down"],
        ["up"],
        ["bad"],
        ["reworded"],
        ["edit"],
        ["new"],
        ["gone"],
    ]
    assert (comparison["renamed"], comparison["unproven"], comparison["cases"]) == (
        {"same": "renamed"},
        ["down"],
        5,
    )


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize(("flags", "code"), [((), 4), (("--allow-inconclusive",), 0), (("--strict",), 1)])
def test_newly_failing_case_in_a_deterministic_suite_is_inconclusive_by_default(project, repeat, flags, code):
    result = diff_scripted_runs(
        project, make_scripts(20, "P"), make_scripts(20, "P") | {"c7": "F"}, *flags, repeat=repeat
    )
    assert (result.code, result.comparison["unproven"]) == (code, ["c7"])


def test_advised_repeat_count_is_the_minimum_for_significance(project):
    sides = make_scripts(20, "P"), make_scripts(20, "P") | {"c7": "F"}
    repeats = int(diff_scripted_runs(project, *sides).json["advice"].split("--repeat ")[1].split()[0])
    broken = [
        diff_scripted_runs(project, *sides, repeat=count).comparison["broken"]
        for count in (repeats - 1, repeats)
    ]
    assert broken == [[], ["c7"]]


@pytest.mark.parametrize(
    ("base", "head", "repeat"),
    [({"x": "F"}, {"x": "P"}, 1), ({"x": "PF"}, {"x": "P"}, 2), ({"x": "P"}, {"x": "PF"}, 2)],
    ids=["flip the other way", "unstable base", "unstable head"],
)
def test_insignificant_new_failure_passes_in_a_noisy_suite(project, base, head, repeat):
    result = diff_scripted_runs(
        project, make_scripts(20, "P") | base, make_scripts(20, "P") | {"c7": "F"} | head, repeat=repeat
    )
    assert (result.code, "c7" in result.comparison["unproven"]) == (0, True)


def test_improvement_passes_and_is_reported(project):
    result = diff_scripted_runs(project, make_scripts(10, "F"), make_scripts(10, "P"))
    assert (result.code, "rose by 100.0 points" in result.json["summary"]) == (0, True)


def test_cases_failing_in_both_runs_do_not_block_gate(project):
    assert diff_scripted_runs(project, make_scripts(5, "F"), make_scripts(5, "F"), "--strict").code == 0


@pytest.mark.parametrize(("drops", "code"), [(0, 3), (3, 3), (12, 1)])
def test_errors_take_precedence_unless_a_regression_holds_with_errors_as_passes(project, drops, code):
    assert (
        diff_scripted_runs(
            project, make_scripts(20, "P"), make_scripts(20, "P") | make_scripts(drops, "F") | {"c19": "E"}
        ).code
        == code
    )


def test_drop_attributable_to_errors_is_not_regression(project):
    base = make_scripts(7, "P") | make_scripts(7, "F", "hard")
    assert diff_scripted_runs(project, base, make_scripts(7, "F") | make_scripts(7, "E", "hard")).code == 3


def test_baseline_errors_prevent_pass_verdict(project):
    assert (
        diff_scripted_runs(project, make_scripts(5, "P") | {"x": "E"}, make_scripts(5, "P") | {"x": "P"}).code
        == 3
    )


def test_errors_within_the_budget_are_counted_as_failures(project):
    base, budget = make_scripts(20, "PPF"), {"error_budget": 0.5}
    assert diff_scripted_runs(project, base, base | {"c0": "PPE"}, repeat=3, gate=budget).code == 0
    assert (
        diff_scripted_runs(
            project, base, make_scripts(20, "EEF") | make_scripts(6, "PPF"), repeat=3, gate=budget
        ).code
        == 3
    )


def test_suite_with_mostly_replaced_cases_is_inconclusive(project):
    assert (
        diff_scripted_runs(
            project, make_scripts(10, "P"), make_scripts(4, "P") | make_scripts(6, "F", "other")
        ).code
        == 4
    )


def test_runs_without_shared_cases_are_rejected(project):
    project.write_scripted_suite({"a": "P"})
    base = project.run().id
    project.write_scripted_suite({"a": "P"}, defaults={"assert": ["is-json"]})
    assert "changed in 1 case (a)" in project.run_expecting_input_error("diff", base, project.run().id)
    assert len(project.calls) == 2
    assert "changed in 1 case (a)" in project.run_expecting_input_error("run", "--against", base)
    assert not project.calls


def test_single_variants_pair_regardless_of_name_and_list_changed_settings(project):
    project.write_scripted_suite({"a": "P"}, prompts=["Be brief"])
    base = project.run().id
    project.write_scripted_suite({"a": "P"}, prompts=["Be kind"], provider={"id": "new", "retries": 9})
    comparison = project.run_json("diff", base, project.run().id).comparison
    assert (comparison["base"], comparison["head"]) == ("bot", "new")
    assert comparison["changed"] == [{"name": "prompt", "base": "Be brief", "head": "Be kind"}]


def test_reordered_prompts_pair_by_their_text(project):
    tests = [{"vars": {"n": n}, "assert": [{"type": "contains", "value": "yes"}]} for n in range(10)]
    project.write_echo_suite(prompts=["yes", "no"], tests=tests)
    project.run()
    project.write_echo_suite(prompts=["no", "yes"], tests=tests)
    assert project.run("--against", "latest", "--repeat", 1).code == 0


def test_alpha_is_split_among_variants(project):
    ties = make_scripts(9, "P", "tie") | {"up": "F"}
    sides = make_scripts(8, "P") | ties, make_scripts(8, "F") | ties | {"up": "P"}
    assert diff_scripted_runs(project, *sides).code == 1
    result = diff_scripted_runs(project, *sides, prompts=["one", "two"])
    assert (result.code, result.json["comparisons"][0]["confidence"]) == (4, 0.975)
    assert result.json["comparisons"][0]["delta"]["high"] >= 0


@pytest.mark.parametrize(("failing", "code"), [(2, 0), (5, 4)])
def test_large_insignificant_drop_is_inconclusive(project, failing, code):
    base = make_scripts(10, "P") | {"lucky": "F"}
    result = diff_scripted_runs(project, base, base | make_scripts(failing, "F") | {"lucky": "P"})
    assert (result.code, "too few trials" in result.json["summary"]) == (code, bool(code))


class TestLatestAsABaseline:
    AGAINST = ("--against", "latest", "--repeat", 1)

    @pytest.fixture
    def passing_run_id(self, project):
        project.write_scripted_suite(make_scripts(10, "P") | {"known": "F"})
        return project.run().id

    @pytest.mark.parametrize(("broken", "code"), [(10, 1), (1, 4)])
    def test_rerunning_a_failed_gate_keeps_the_baseline_and_verdict(
        self, project, passing_run_id, broken, code
    ):
        project.write_scripted_suite(make_scripts(10, "P") | make_scripts(broken, "F") | {"known": "F"})
        results = [project.run(*self.AGAINST) for _ in range(2)]
        assert [(result.code, passing_run_id in result.json["baseline"]) for result in results] == [
            (code, True)
        ] * 2

    @pytest.mark.parametrize("broken", [10, 1])
    def test_ungated_run_after_a_failed_gate_must_be_selected_by_id(self, project, passing_run_id, broken):
        project.write_scripted_suite(make_scripts(10, "P") | make_scripts(broken, "F") | {"known": "F"})
        failed_run, ungated = project.run(*self.AGAINST).id, project.run().id
        message = project.run_expecting_input_error("run", *self.AGAINST)
        assert (failed_run in message, f"--against {ungated}" in message) == (True, True)
        assert project.run("--against", ungated).code == 0
        project.run()
        assert project.run(*self.AGAINST).code == 0

    def test_baseline_recording_accepts_regression(self, project, passing_run_id):
        project.write_scripted_suite(make_scripts(10, "F") | {"known": "F"})
        assert project.run(*self.AGAINST).code == 1
        project.run_cli("baseline", "record", "--repeat", 1)
        assert project.run(*self.AGAINST).code == 0

    def test_filtered_errored_and_other_suite_runs_are_skipped(self, project, passing_run_id):
        project.run("--filter", "c1")
        project.write_scripted_suite(make_scripts(10, "E"))
        project.run()
        project.write_scripted_suite(make_scripts(10, "P"), suite="other")
        project.run()
        project.write_scripted_suite(make_scripts(10, "P") | {"known": "F"})
        assert passing_run_id in project.run(*self.AGAINST).json["baseline"]

    def test_passing_gated_run_becomes_baseline(self, project, passing_run_id):
        second = project.run(*self.AGAINST).id
        assert second in project.run(*self.AGAINST).json["baseline"]

    def test_report_is_reproducible_from_the_run_file_alone(self, project, passing_run_id):
        project.write_scripted_suite(make_scripts(10, "F"))
        result = project.run(*self.AGAINST)
        (project.directory / f".errorbar/runs/{passing_run_id}.jsonl").unlink()
        regenerated = project.run_json("report", result.json["run"]["path"])
        assert (regenerated.code, regenerated.json) == (0, result.json)


def test_missing_or_invalid_baseline_is_rejected_before_any_call(project):
    project.write_scripted_suite(make_scripts(3, "E"))
    assert "no run of 's' can be a baseline" in project.run_expecting_input_error(
        "run", "--against", "latest"
    )
    broken = project.run().id
    project.write_scripted_suite(make_scripts(3, "P"), suite="other")
    other = project.run().id
    project.write_scripted_suite(make_scripts(3, "P"))
    assert len(project.calls) == 6
    assert "cannot be a baseline" in project.run_expecting_input_error("run", "--against", broken)
    assert "is of the suite 'other'" in project.run_expecting_input_error("run", "--against", other)
    assert not project.calls


def test_fixed_case_is_not_classified_as_noise_when_both_runs_have_repeats(project):
    assert (
        diff_scripted_runs(
            project,
            make_scripts(20, "P") | {"x": "F"},
            make_scripts(20, "P") | {"c7": "F", "x": "P"},
            repeat=3,
        ).code
        == 4
    )


def test_allow_inconclusive_does_not_suppress_errors(project):
    head = make_scripts(40, "P") | make_scripts(6, "E") | {"c9": "F"}
    gate = {"error_budget": 0.2, "allow_inconclusive": True}
    assert diff_scripted_runs(project, make_scripts(40, "P"), head, gate=gate).code == 3
    assert (
        diff_scripted_runs(
            project, make_scripts(40, "P"), make_scripts(40, "P") | {"c9": "F"}, gate=gate
        ).code
        == 0
    )


def test_renaming_multiple_variants_is_inconclusive(project):
    tests = [{"vars": {"n": n}, "assert": [{"type": "contains", "value": "yes"}]} for n in range(5)]
    project.write_echo_suite(prompts=[{"id": name, "text": f"yes {name}"} for name in "abc"], tests=tests)
    base = project.run().id
    project.write_echo_suite(
        prompts=[{"id": "a", "text": "yes a"}, *({"id": name, "text": name} for name in "xz")], tests=tests
    )
    assert project.run_json("diff", base, project.run().id).code == 4


def test_drop_in_partial_credit_is_a_regression_when_all_trials_pass(project):
    project.write("c.py", "def mark(answer): return 0.9 if answer.text == 'yes' else 0.6\n")
    checks = {"assert": [{"type": "python", "function": "c.py:mark"}]}
    result = diff_scripted_runs(
        project, make_scripts(12, "PPQ"), make_scripts(12, "QQP"), repeat=9, defaults=checks
    )
    assert (result.code, result.comparison["delta"]["estimate"]) == (0, 0)
    result = diff_scripted_runs(
        project, make_scripts(12, "QQP"), make_scripts(12, "PPQ"), repeat=9, defaults=checks
    )
    assert (result.code, result.comparison["score"]["delta"]["estimate"]) == (1, pytest.approx(-0.3 * 5 / 9))


@pytest.mark.parametrize(
    "intermediate_flags",
    [["--outputs", "latest"], ["--min-pass-rate", 0.5], ["--use", "python:bot.py:answer"]],
    ids=str,
)
def test_intermediate_run_does_not_promote_regression_to_baseline(project, intermediate_flags):
    project.write_scripted_suite(make_scripts(10, "P"))
    project.run()
    project.write_scripted_suite(make_scripts(10, "F"))
    against = ("--against", "latest", "--repeat", 1)
    assert [project.run(*flags).code for flags in (against, intermediate_flags, against)] == [1, 1, 1]
