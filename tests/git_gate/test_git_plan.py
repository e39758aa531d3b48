"""`plan --against git:REF`."""

import numpy as np
import pytest
from support.project import make_scripts

import errorbar
from errorbar.stats.gate import TrialTotals
from errorbar.stats.gate.forecast_simulation import create_posterior_sampler

ARGUMENTS = ("plan", "--against", "git:main", "--replicates", 8)


def test_forecast_follows_the_history_and_makes_no_call(repository, project):
    repository.create_main(make_scripts(20, "P"))
    assumed = project.run_json(*ARGUMENTS).json
    assert assumed["variants"][0]["assumed"]
    assert assumed["variants"][0]["budgets"][0]["calls"] >= 40
    assert repository.pop_calls() == []

    repository.run_gate("--repeat", 10)
    repository.pop_calls()
    forecast = errorbar.plan(against="git:main", replicates=8)
    assert "history" in project.run_cli(*ARGUMENTS).out
    assert (repository.pop_calls(), forecast.git_commit) == ([], repository.run_git("rev-parse", "main"))
    budget, actual = forecast.variants[0].budgets[0], repository.run_gate().json["git"]
    assert budget.calls == pytest.approx(len(repository.pop_calls()), rel=0.1)
    assert budget.cost_usd == pytest.approx(actual["cost_usd"], rel=0.1)


@pytest.mark.parametrize("arguments", [("--cases", 5, "--rate", 0.5), ("--max-calls", 15)])
def test_invalid_options_are_input_errors(repository, project, arguments):
    repository.create_main(make_scripts(10, "P"))
    project.run_expecting_input_error(*ARGUMENTS, *arguments)


def test_posterior_rates_have_the_variance_that_observed_rates_understate():
    rng = np.random.default_rng(0)
    rates = rng.beta(2, 1, 4000)
    passes = rng.binomial(3, rates).astype(float)
    sampled = create_posterior_sampler(TrialTotals(np.full(len(rates), 3), passes, passes))(rng)
    # For Beta(2, 1), the mean is 2/3 and E[p(1 - p)] is 1/6. Observed rates give 1/9.
    assert (sampled.mean(), (sampled * (1 - sampled)).mean()) == pytest.approx((2 / 3, 1 / 6), abs=0.015)
