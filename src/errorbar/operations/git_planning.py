"""Forecast a run against git from the history of its merge base, without calling any provider."""

from collections.abc import Sequence

from msgspec.structs import replace

from errorbar.analysis import build_snapshot, create_sampling_plan, usage
from errorbar.analysis.paired_forecast import PairedForecaster
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations import git_gate
from errorbar.operations.measured_usage import read_measured_usage
from errorbar.operations.preparation import RunContext
from errorbar.operations.run_lifecycle import create_gated_run
from errorbar.operations.running import estimate_cost
from errorbar.operations.sources import open_baseline
from errorbar.records.forecast import Forecast, VariantForecast
from errorbar.records.run import Run
from errorbar.records.snapshot import FAILED, PASSED, CaseOutcomes, Snapshot
from errorbar.store import get_baseline_path, read_run
from errorbar.suite import LoadedSuite

_DEFAULT_RATE = 0.8
# Fewer replicates for a larger suite, so that planning takes seconds.
_MAX_SIMULATED_CASES = 60_000
_MIN_REPLICATES, _MAX_REPLICATES = 10, 120


def forecast_git_run(run_context: RunContext, rate: float | None, replicates: int | None) -> Forecast:
    """Forecast `run_context`. The pass rates are `rate`, or come from the history or from stored results."""
    suite = run_context.suite
    if suite.gate.strict:
        raise InputError("a strict gate has no noise to plan for. 'errorbar validate' counts its calls.")
    with git_gate.open_git_base(run_context) as base:
        run = create_gated_run(run_context, base)
        git_gate.attach_history(run, suite, RunMonitor(), allow_calls=False)
        create_sampling_plan(run)
        paired_suite = git_gate.add_base_variants(suite, base)
    git = run.header.git
    assert git is not None
    accepted_ids = git.accepted_ids
    if not (indices := [index for index, case in enumerate(run.cases) if case.id not in accepted_ids]):
        raise InputError("every case is accepted, so the gate has nothing to test.")
    variant_count = len(git.base_names)
    replicates = replicates or max(
        _MIN_REPLICATES, min(_MAX_REPLICATES, _MAX_SIMULATED_CASES // (len(indices) * variant_count))
    )
    forecaster = PairedForecaster(suite.gate, suite.repeat, suite.target_delta, replicates, variant_count)
    latest_run = _read_latest_run(run_context)
    measured = read_measured_usage(suite, run_context.state_directory)
    variants, sources = [], []
    for name, base_name in git.base_names.items():
        history = _list_history(run, name, indices)
        source, observed = _select_rates(name, history, rate, suite, latest_run)
        forecast = forecaster.forecast_from_history(name, history, observed)
        trial_cost = _estimate_trial_cost(paired_suite, (name, base_name), latest_run)
        forecast = _scale_budgets(forecast, trial_cost, measured[name].model_calls if name in measured else 1)
        pools = run.history.variants[name].replay_pools
        variants.append(replace(forecast, replayable_cases=sum(map(bool, pools))))
        sources.append(source)
    return Forecast(
        source=f"{' and '.join(dict.fromkeys(sources))}, against {git.label} ({git.commit[:7]})",
        replicates=replicates,
        variants=variants,
        git_commit=git.commit,
    )


def _read_latest_run(run_context: RunContext) -> Run | None:
    runs = run_context.state_directory.iter_runs(run_context.suite.name, on_unreadable=lambda _: None)
    return next((read_run(path) for path, _, end in runs if end and end.verdict != "error"), None)


def _list_history(run: Run, name: str, indices: Sequence[int]) -> list[CaseOutcomes]:
    totals = run.history.variants[name].base
    return [
        CaseOutcomes(
            id=run.cases[index].id,
            marks=PASSED * totals[index].pass_count
            + FAILED * (totals[index].trial_count - totals[index].pass_count),
        )
        for index in indices
    ]


def _select_rates(
    name: str, history: list[CaseOutcomes], rate: float | None, suite: LoadedSuite, latest_run: Run | None
) -> tuple[str, Sequence[CaseOutcomes] | float]:
    """Return the best evidence on the pass rates of the variant `name`, after a description of it."""
    if rate is not None:
        return "an assumed rate", float(rate)
    if any(case.graded for case in history):
        return "the base's history", history
    snapshots: list[Snapshot] = [build_snapshot(latest_run)] if latest_run else []
    if (baseline_path := get_baseline_path(suite.path)).exists():
        snapshots.insert(0, open_baseline(baseline_path))
    for snapshot in snapshots:
        stored = {case.id: case for item in snapshot.variants if item.name == name for case in item.cases}
        observed = [stored.get(case.id, case) for case in history]
        if any(case.graded for case in observed):
            return snapshot.title, observed
    return f"an assumed rate of {_DEFAULT_RATE:.0%}", _DEFAULT_RATE


def _estimate_trial_cost(suite: LoadedSuite, names: tuple[str, str], latest_run: Run | None) -> float | None:
    """Return the USD cost of a trial with its judges, as `latest_run` measured it or else from prices."""
    if latest_run and names[0] in latest_run.trials and (results := latest_run.count_results(names[0])):
        provider_cost, judge = usage.compute_cost_per_trial(results), usage.sum_judge_usage(results)
        if provider_cost is not None and judge.cost_usd is not None and not judge.replayed:
            return provider_cost + judge.cost_usd / results.total()
    judge_calls = sum(check.max_calls for case in suite.cases for check in case.judges)
    variants = tuple(variant for variant in suite.variants if variant.name in names)
    calls = {
        item.name: sum(1 + len(item.get_follow_up_turns(case)) for case in suite.cases) for item in variants
    }
    round_cost = estimate_cost(
        replace(suite, variants=variants), calls, dict.fromkeys(names, judge_calls), {}
    )
    return None if round_cost is None else round_cost / (len(names) * len(suite.cases))


def _scale_budgets(
    forecast: VariantForecast, trial_cost: float | None, calls_per_trial: float
) -> VariantForecast:
    """Convert the simulated trial counts of `forecast` to model calls and their cost."""
    budgets = [
        replace(
            budget,
            calls=budget.calls * calls_per_trial,
            calls_p90=budget.calls_p90 * calls_per_trial,
            cost_usd=None if trial_cost is None else budget.calls * trial_cost,
        )
        for budget in forecast.budgets
    ]
    return replace(forecast, budgets=budgets)
