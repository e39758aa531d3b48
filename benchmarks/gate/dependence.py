"""Measure gate verdicts for systems with an internal cache, and for systems with retried attempts.

python -m benchmarks.gate.dependence [BUILDS]
"""

import random
import sys
from collections import Counter
from functools import partial

from errorbar.analysis import build_report, build_snapshot, create_sampling_plan, record_gate_decisions
from errorbar.records.run import RUN_FORMAT, CaseInfo, Run, RunHeader, TrialResult, VariantInfo


def simulate_run(draw_trial, case_count, baseline=None):
    header = RunHeader(
        format=RUN_FORMAT,
        id="run",
        suite="suite",
        started="",
        variants=(VariantInfo(name="app"),),
        cases=case_count,
        repeat=1 if baseline else 10,
        sampling="adaptive" if baseline else "fixed",
    )
    run = Run(header, [CaseInfo(id=f"c{index}", fingerprint=f"c{index}") for index in range(case_count)])
    run.baseline = baseline
    plan, trials = create_sampling_plan(run), run.trials["app"]
    while (planned := list(plan(run)["app"])) != list(map(len, trials)):
        for index, trial_count in enumerate(planned):
            trials[index] += [draw_trial(index) for _ in range(trial_count - len(trials[index]))]
    record_gate_decisions(run)
    return run


def create_result(passed, failed_attempts=0):
    outcome = "pass" if passed else "fail"
    return TrialResult(outcome=outcome, digest=outcome, failed_attempts=failed_attempts)


def create_cached_system(pass_rates, generator):
    return [create_result(generator.random() < rate) for rate in pass_rates].__getitem__


def create_retried_system(pass_rate, failure_rate, generator):
    return lambda _: create_result(generator.random() < pass_rate, int(generator.random() < failure_rate))


def print_verdicts(name, case_count, create_base, create_head, build_count):
    generator, verdicts = random.Random(name), Counter()
    for _ in range(build_count):
        baseline = build_snapshot(simulate_run(create_base(generator), case_count))
        run = simulate_run(create_head(generator), case_count, baseline)
        verdicts[build_report(run, run.header.gate).verdict] += 1
    cells = (f"{verdicts[verdict] / build_count:.1%}" for verdict in ("pass", "inconclusive", "regression"))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(build_count):
    print("| system | pass | inconclusive | regression |\n|---|---|---|---|")
    for name, pass_rates in {
        "50 cases at 0.8": [0.8] * 50,
        "50 cases at 0.9": [0.9] * 50,
        "50 cases at 0.98": [0.98] * 50,
        "35 cases at 1 and 15 at 0.5": [1] * 35 + [0.5] * 15,
        "44 cases at 1 and 6 at 0.5": [1] * 44 + [0.5] * 6,
    }.items():
        create_system = partial(create_cached_system, pass_rates)
        print_verdicts(f"Cached and unchanged, {name}", 50, create_system, create_system, build_count)
    for case_count, base_rate, head_rate in (
        (50, 0.01, 0.01),
        (50, 0.2, 0.2),
        (50, 0, 0.2),
        (10, 0, 0.2),
        (50, 0.05, 0.2),
    ):
        base, head = (partial(create_retried_system, 0.9, rate) for rate in (base_rate, head_rate))
        name = f"{case_count} cases at 0.9, failed attempts {base_rate:.0%} → {head_rate:.0%}"
        print_verdicts(name, case_count, base, head, build_count)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
