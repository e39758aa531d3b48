"""Replays 30 pull requests through the CLI under each gate, and prints a table of calls and verdicts.

Each gate has its own temporary repository, and keeps `.errorbar/` for the month. A pull request is gated
once. Whatever the verdict, a planted regression is discarded and any other pull request is merged, so both
gates see the same changes. The baseline is recorded at the start, and updated before the gate of a pull
request that edits the suite. It is recorded again only if `--update` refuses. The app and the judge count
their own calls.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from .profiles import DESIGN, compute_drift_size, get_design_profiles

GATES = ("git:main", "baseline")
INITIAL_CASE_COUNT = 100
ADDED_CASE_COUNT = 4
SUITE_EDITS = ("cases", "check", "judge")
REGRESSIONS = ("broken-case", "drift", "degraded-group")
# The pull requests of one group branch from the same commit. Only `REGRESSIONS` change a pass rate.
# fmt: off
SCHEDULE = (
    ("code",), ("prompt",), ("docs",), ("cases",), ("code",), ("prompt",), ("broken-case",), ("code",),
    ("check",), ("docs",), ("prompt",), ("code",), ("cases", "prompt"), ("code",), ("drift",), ("docs",),
    ("judge",), ("code",), ("prompt",), ("cases",), ("code",), ("docs",), ("degraded-group",), ("prompt",),
    ("code",), ("cases",), ("prompt",), ("code",), ("docs",),
)
# fmt: on
VERDICTS = {0: "pass", 1: "regression", 4: "inconclusive"}


class Repository:
    """A git repository with the app and its suite."""

    def __init__(self, root: Path, seed: int) -> None:
        self.directory = root / "repository"
        self.call_log = root / "calls.log"
        self.seed = seed
        self.command_count = 0

    def run_git(self, *arguments: str) -> None:
        identity = ["-c", "user.name=Team", "-c", "user.email=team@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *identity, *arguments], cwd=self.directory, check=True, capture_output=True)

    def commit_all(self, message: str) -> None:
        self.run_git("add", "--all")
        self.run_git("commit", "--allow-empty", "--message", message)

    def run_errorbar(self, *arguments: str, exit_codes=(0,)) -> subprocess.CompletedProcess[str]:
        """Run the CLI with a new noise seed. Raise if its exit code is not in `exit_codes`."""
        self.command_count += 1
        # An environment variable would be part of the system's fingerprint, and reset the history.
        self.call_log.with_name("seed").write_text(f"{self.seed}:{self.command_count}")
        environment = os.environ | {"TEAM_MONTH_CALL_LOG": str(self.call_log)}
        command = [sys.executable, "-m", "errorbar", *arguments]
        result = subprocess.run(
            command, cwd=self.directory, env=environment, capture_output=True, text=True, check=False
        )
        if result.returncode not in exit_codes:
            raise RuntimeError(f"{arguments} exited {result.returncode}:\n{result.stdout}{result.stderr}")
        return result

    def count_calls(self) -> Counter[str]:
        return Counter(self.call_log.read_text().split())

    def read_json(self, name: str):
        return json.loads((self.directory / name).read_text())

    def write_json(self, name: str, value) -> None:
        (self.directory / name).write_text(json.dumps(value, indent=1) + "\n")

    def append_line(self, name: str, line: str) -> None:
        with (self.directory / name).open("a") as file:
            file.write(f"{line}\n")


def build_cases(start: int, count: int) -> list[dict]:
    return [{"id": f"case-{index}", "vars": {"index": index}} for index in range(start, start + count)]


def create_project(repository: Repository, pass_rates: np.ndarray) -> None:
    repository.directory.mkdir()
    repository.call_log.touch()
    shutil.copy(Path(__file__).with_name("team_month_app.py"), repository.directory / "app.py")
    repository.append_line(".gitignore", ".errorbar/\n__pycache__/")
    repository.append_line("prompt.txt", "Answer question {{ index }}.")
    repository.write_json("pass_rates.json", pass_rates.tolist())
    suite = {
        "suite": "month",
        "providers": [{"id": "app", "type": "python", "function": "app.py:answer_question"}],
        "prompts": ["file://prompt.txt"],
        "defaults": {"assert": [{"type": "contains", "value": "ANSWER_RIGHT"}]},
        "tests": build_cases(0, INITIAL_CASE_COUNT),
    }
    repository.write_json("errorbar.yaml", suite)
    repository.run_git("init", "--initial-branch", "main")
    (repository.directory / ".git/is-head").touch()
    repository.commit_all("Add the app")


def apply_change(repository: Repository, change: str, number: int) -> None:
    suite = repository.read_json("errorbar.yaml")
    pass_rates = np.array(repository.read_json("pass_rates.json"))
    active_rates = pass_rates[: len(suite["tests"])]  # A view: writes reach `pass_rates`.
    match change:
        case "code":
            repository.append_line("app.py", f"REVISION = {number}")
        case "docs":
            repository.append_line("README.md", f"Note {number}.")
        case "prompt":
            repository.append_line("prompt.txt", f"Follow style rule {number}.")
        case "cases":
            suite["tests"] += build_cases(len(suite["tests"]), ADDED_CASE_COUNT)
        case "check":
            suite["defaults"]["assert"].append({"type": "not-contains", "value": "As an AI"})
        case "judge":
            suite["grader"] = {"type": "python", "function": "app.py:judge_answer"}
            suite["defaults"]["assert"].append({"type": "llm-rubric", "value": "The answer is right."})
        case "broken-case":
            active_rates[active_rates.argmax()] = 0
        case "drift":
            active_rates *= 1 - compute_drift_size(active_rates) / active_rates.mean()
        case "degraded-group":
            active_rates[:15] *= 0.5
    repository.write_json("errorbar.yaml", suite)
    repository.write_json("pass_rates.json", pass_rates.tolist())
    repository.commit_all(f"Pull request {number}: {change}")


def update_baseline(repository: Repository) -> None:
    """Update the baseline, or record it again if `--update` refuses a changed prompt."""
    result = repository.run_errorbar("baseline", "record", "--update", exit_codes=(0, 2, 4))
    if result.returncode:
        print(f"--update exited {result.returncode}: {result.stderr}", file=sys.stderr)
    if result.returncode == 2:
        result = repository.run_errorbar("baseline", "record", exit_codes=(0, 4))
    if result.returncode == 4:
        repository.run_errorbar("baseline", "record", "--resume", "--accept")
    repository.commit_all("Update the baseline")


def replay_month(gate: str, profile: str, seed: int) -> str:
    """Return the table row of `gate`. Print each pull request's result to stderr."""
    pass_rates = np.random.default_rng(seed).choice(get_design_profiles()[profile], 2 * INITIAL_CASE_COUNT)
    outcomes = Counter()
    gate_calls = Counter()
    number = 0
    with tempfile.TemporaryDirectory() as root:
        repository = Repository(Path(root), seed)
        create_project(repository, pass_rates)
        if gate == "baseline":
            repository.run_errorbar("baseline", "record")
            repository.commit_all("Record the baseline")
        for group in SCHEDULE:
            for offset in range(1, len(group) + 1):
                repository.run_git("branch", f"pull-{number + offset}")
            for change in group:
                number += 1
                repository.run_git("switch", f"pull-{number}")
                apply_change(repository, change, number)
                if gate == "baseline" and change in SUITE_EDITS:
                    update_baseline(repository)
                calls_before = repository.count_calls()
                result = repository.run_errorbar("run", "--against", gate, exit_codes=VERDICTS)
                calls = repository.count_calls() - calls_before
                gate_calls += calls
                verdict = VERDICTS[result.returncode]
                is_regression = change in REGRESSIONS
                outcomes[is_regression, verdict] += 1
                print(f"{gate} {number} {change}: {verdict}, {dict(calls)}", file=sys.stderr)
                if verdict != ("regression" if is_regression else "pass"):
                    print(result.stdout, file=sys.stderr)
                repository.run_git("switch", "main")
                if not is_regression:
                    repository.run_git("merge", "--no-edit", f"pull-{number}")
        total_calls = repository.count_calls()
    if gate != "baseline" and not total_calls["base"]:
        raise RuntimeError("The call log has no base call, so both sides used the same noise seed.")
    recording_calls = total_calls - gate_calls
    counts = (
        total_calls["head"] + total_calls["base"],
        recording_calls["head"],
        total_calls["judge"],
        outcomes[False, "regression"],
        outcomes[True, "pass"],
        outcomes[False, "inconclusive"] + outcomes[True, "inconclusive"],
    )
    return f"| `{gate}` | " + " | ".join(f"{count:,}" for count in counts) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=DESIGN, default=next(iter(DESIGN)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gate", choices=GATES, help="Replay under this gate only.")
    options = parser.parse_args()
    gates = [options.gate] if options.gate else GATES
    with ThreadPoolExecutor() as executor:
        rows = list(executor.map(partial(replay_month, profile=options.profile, seed=options.seed), gates))
    print(
        "| against | system calls | of them, recording | judge calls"
        " | wrong: false regressions | wrong: missed regressions | inconclusive |"
    )
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
