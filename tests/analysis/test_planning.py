import pytest
from support.project import make_scripts

FEW_REPLICATES = ("--replicates", 20)


def test_plan_requires_only_rate_and_case_count(project):
    result = project.run_json("plan", "--rate", 0.5, "--cases", 100, *FEW_REPLICATES)
    forecast = result.variant
    assert (forecast["assumed"], forecast["within_case_variance"]) == (True, 0.25)
    # At this variance, 1,570 trials per side detect 5 points with 80% power.
    assert (forecast["repeats_needed"], forecast["cases_needed"], forecast["at_repeats"]) == (16, 314, 5)
    assert forecast["visible_drop"] == pytest.approx(2.4865 * (0.25 * 0.3 / 100) ** 0.5, rel=1e-3)
    budgets = forecast["budgets"]
    assert [budget["name"] for budget in budgets] == ["pull request", "nightly", "release"]
    assert budgets[0]["calls"] < budgets[1]["calls"] < budgets[2]["calls"]
    assert budgets[0]["visible_drop"] > budgets[1]["visible_drop"] > budgets[2]["visible_drop"]


def test_plan_from_a_baseline_lists_the_noisiest_cases_without_provider_calls(project):
    project.write_scripted_suite(make_scripts(30, "P") | make_scripts(4, "PF" * 5, "coin") | {"rare": "FP"})
    project.run_cli("baseline", "record")
    assert len(project.calls) == 350
    forecast = project.run_json("plan", *FEW_REPLICATES).variant
    assert [case["id"] for case in forecast["noisiest"]] == [*make_scripts(4, "", "coin"), "rare"]
    assert forecast["visible_drop_without_noisiest"] < forecast["visible_drop"]
    assert forecast["narrowing_by_cases"] > forecast["narrowing_by_repeats"]
    assert forecast["budgets"][0]["catches_broken_case"] == 1
    assert "pull request  adaptive" in project.run_cli("plan", "errorbar.baseline.json", *FEW_REPLICATES).out
    assert not project.calls


def test_plan_from_a_single_trial_run_assumes_the_maximum_variance(project):
    project.write_scripted_suite(make_scripts(8, "P") | make_scripts(2, "F", "f"))
    project.run()
    forecast = project.run_json("plan", *FEW_REPLICATES).variant
    assert (forecast["assumed"], forecast["within_case_variance"]) == (True, pytest.approx(0.16))


@pytest.mark.parametrize("rate", [0, 1])
def test_plan_accepts_rates_of_zero_and_one(project, rate):
    assert project.run_cli("plan", "--rate", rate, "--cases", 1, *FEW_REPLICATES).code == 0


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([], "no baseline or run"),
        (["--cases", 5], "--cases needs --rate"),
        (["--rate", 0.5], "--rate needs --cases"),
        (["--rate", 0.5, "--cases", 9, "--max-calls", 3], "first round"),
    ],
)
def test_plan_rejects_missing_or_inconsistent_options(project, flags, expected_message):
    assert expected_message in project.run_expecting_input_error("plan", *flags)
