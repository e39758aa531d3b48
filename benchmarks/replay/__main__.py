"""Gates five changes to a two-step agent through the CLI, and prints the model calls that the mock received.

    pip install openai anthropic
    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.replay'

The history is warmed by gating and merging one commit. Each build starts from a copy of that history, and a
new history is drawn every `--builds-per-history` builds.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from errorbar.stats.gate.paired_allocation import clamp_default_tolerance, compute_reference_drop

from ..gate.profiles import DESIGN, get_design_profiles
from .endpoint import WORSE_MARKER, MockEndpoint

CASE_COUNT, TOUCHED_COUNT, CALLS_PER_TRIAL = 200, 30, 2
ALPHA = 0.05
# Each change replaces one text in the agent's source.
CHANGES = {
    "refactoring": ("search_documents", "retrieve_documents"),
    "prompt": ("Follow the refund policy.", "Apply the refund policy."),
    "worse-prompt": ("Follow the refund policy.", f"Follow the refund policy. {WORSE_MARKER}"),
    "post-processing": ('"Answer: "', '"ANSWER: "'),
    "model": ("planner-1", "planner-2"),
    "model-without-replay": ("planner-1", "planner-2"),
}


def run_git(directory: Path, *arguments: str) -> None:
    identity = ["-c", "user.name=Team", "-c", "user.email=team@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def run_gate(directory: Path, endpoint: MockEndpoint, *arguments: str) -> tuple[dict, float]:
    """Return the report, and the mock's calls as a share of running each case once."""
    environment = os.environ | {
        "OPENAI_BASE_URL": f"{endpoint.url}/v1",
        "ANTHROPIC_BASE_URL": endpoint.url,
        "OPENAI_API_KEY": "benchmark-openai-key",
        "ANTHROPIC_API_KEY": "benchmark-anthropic-key",
    }
    command = [sys.executable, "-m", "errorbar", "run", "--against", "git:main", "--format", "json"]
    first_count = endpoint.call_count
    result = subprocess.run(
        [*command, *arguments], cwd=directory, env=environment, capture_output=True, text=True, check=False
    )
    if not result.stdout:
        raise RuntimeError(f"errorbar exited {result.returncode}:\n{result.stderr}")
    return json.loads(result.stdout), (endpoint.call_count - first_count) / (CASE_COUNT * CALLS_PER_TRIAL)


def create_warm_project(directory: Path, endpoint: MockEndpoint, repeat: int | None) -> None:
    directory.mkdir()
    shutil.copy(Path(__file__).with_name("agent.py"), directory)
    (directory / ".gitignore").write_text("__pycache__/\n")
    topics = ["refunds"] * TOUCHED_COUNT + ["other"] * (CASE_COUNT - TOUCHED_COUNT)
    suite = {
        "providers": [{"id": "agent", "type": "python", "function": "agent.py:answer_question"}],
        "defaults": {"assert": [{"type": "contains", "value": "correct"}]},
        "tests": [
            {"id": f"case-{index}", "vars": {"question": f"Question {index}", "topic": topic}}
            for index, topic in enumerate(topics)
        ],
    }
    (directory / "errorbar.yaml").write_text(json.dumps(suite))
    run_git(directory, "init", "--initial-branch", "main")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--message", "Add the agent")
    (directory / "README.md").write_text("An agent.\n")
    run_gate(directory, endpoint, *(["--repeat", str(repeat)] if repeat else []))
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--message", "Add a README")


def apply_change(directory: Path, change: str) -> None:
    agent_path, suite_path = directory / "agent.py", directory / "errorbar.yaml"
    agent_path.write_text(agent_path.read_text().replace(*CHANGES[change]))
    if change == "model-without-replay":
        suite_path.write_text(json.dumps(json.loads(suite_path.read_text()) | {"base": {"replay": False}}))


def draw_pass_rates(profile: str, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the cases' pass rates, those under the worse prompt, and the suite's default tolerance."""
    rates = np.random.default_rng(seed).choice(get_design_profiles()[profile], CASE_COUNT)
    mean_variance = float((rates * (1 - rates)).mean())
    tolerance = clamp_default_tolerance(compute_reference_drop(mean_variance, CASE_COUNT, ALPHA))
    return rates, rates * (1 - tolerance * CASE_COUNT / rates[:TOUCHED_COUNT].sum()), tolerance


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--builds", type=int, default=10, help="per change")
    parser.add_argument("--builds-per-history", type=int, default=5)
    parser.add_argument("--warm-up-repeat", type=int, help="trials per case in the warm-up gate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("the SDKs run only where loopback is the only network interface. See --help.")
    return options


def main() -> None:
    options = parse_arguments()
    results = defaultdict(list)
    for history_index, first_build in enumerate(range(0, options.builds, options.builds_per_history)):
        seed = options.seed + history_index
        profile = list(DESIGN)[seed % len(DESIGN)]
        rates, worse_rates, tolerance = draw_pass_rates(profile, seed)
        with tempfile.TemporaryDirectory() as root, MockEndpoint(rates, worse_rates, seed) as endpoint:
            warm_directory, directory = Path(root, "warm"), Path(root, "build")
            create_warm_project(warm_directory, endpoint, options.warm_up_repeat)
            for _ in range(min(options.builds_per_history, options.builds - first_build)):
                for change in options.changes:
                    shutil.copytree(warm_directory, directory)
                    apply_change(directory, change)
                    report, share = run_gate(directory, endpoint)
                    shutil.rmtree(directory)
                    verdict, replayed_calls = report["verdict"], report["git"]["bases"][0]["replay"]["calls"]
                    results[change].append((share, replayed_calls, verdict))
                    print(
                        f"{profile} (tolerance {tolerance:.3f}), {change}: {share:.2f}, {verdict}",
                        file=sys.stderr,
                    )
            endpoint.shutdown()
    print("| change | builds | model calls, mean | maximum | replayed calls, mean | verdicts |")
    print("|---|---|---|---|---|---|")
    for change, rows in results.items():
        shares, replayed_counts, verdicts = zip(*rows, strict=True)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())
        cells = [
            change,
            len(rows),
            f"{fmean(shares):.2f}",
            f"{max(shares):.2f}",
            f"{fmean(replayed_counts):.0f}",
            tally,
        ]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
