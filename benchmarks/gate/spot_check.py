"""Test the gate end to end through the CLI, on one profile: python -m benchmarks.gate.spot_check

Each replicate records a baseline and gates three builds on it, as separate processes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gate.profiles import compute_drift_size, get_design_profiles
from errorbar.stats.gate import apply_drift, create_broken_case_sampler

BOT = """\
import json, random

RATES = json.load(open("rates.json"))

async def answer(request):
    return "yes" if random.Random(request.seed).random() < RATES[request.vars["n"]] else "no"
"""


def run_errorbar(directory, rates, seed, *arguments):
    (directory / "rates.json").write_text(json.dumps(rates.tolist()))
    command = [sys.executable, "-m", "errorbar", *arguments, "--seed", str(seed), "--format", "json"]
    completed = subprocess.run(command, cwd=directory, capture_output=True, check=False)
    return completed.returncode, json.loads(completed.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=100)
    parser.add_argument("--profile", default="HumanEval+ Qwen3 14B")
    options = parser.parse_args()
    rates, rng = get_design_profiles()[options.profile], np.random.default_rng(0)
    suite = {
        "providers": ["python:bot.py:answer"],
        "defaults": {"assert": [{"type": "equals", "value": "yes"}]},
        "tests": [{"id": n, "vars": {"n": n}} for n in range(len(rates))],
    }
    results = {"unchanged": [], "drift": [], "one broken": []}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "bot.py").write_text(BOT)
        (directory / "errorbar.yaml").write_text(json.dumps(suite))
        seeds = iter(range(4 * options.replicates))
        for _ in range(options.replicates):
            run_errorbar(directory, rates, next(seeds), "baseline", "record")
            heads = (
                rates,
                apply_drift(rates, compute_drift_size(rates)),
                create_broken_case_sampler(rates)(rng),
            )
            for samples, head in zip(results.values(), heads, strict=True):
                code, report = run_errorbar(directory, head, next(seeds), "run", "--against", "baseline")
                samples.append((code, report["variants"][0]["provider"]["calls"] / len(rates)))
    print("| build | exit 0 | exit 1 | exit 4 | calls a case |\n|---|---|---|---|---|")
    for build, samples in results.items():
        codes, calls = zip(*samples, strict=True)
        print(f"| {build} | {codes.count(0)} | {codes.count(1)} | {codes.count(4)} | {np.mean(calls):.2f} |")


if __name__ == "__main__":
    main()
