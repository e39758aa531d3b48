"""Run errorbar against `vendor_mock.py`, and compare its trials with the mock's log."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MOCK_SCRIPT = Path(__file__).with_name("vendor_mock.py")
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
"""A command prefix that keeps a vendor's SDK off the network."""
OFFLINE_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
AGENT_CHECKS = [
    {"type": "contains", "value": "Shipped: {{name}}"},
    {"type": "tool-call", "value": "lookup"},
]


@dataclass
class MockedRun:
    process: subprocess.CompletedProcess
    log: list[dict]
    trials: list[dict]

    @property
    def output(self):
        return " ".join((self.process.stdout + self.process.stderr).split())

    def count_mock_usage(self, label=None):
        """Return the calls, input tokens and output tokens that the mock counted for `label`, or in all."""
        tokens = [entry["tokens"] for entry in self.log if label in (None, entry["label"])]
        return len(tokens), sum(pair[0] for pair in tokens), sum(pair[1] for pair in tokens)


def get_trial_usage(trial):
    usage = trial.get("usage", {})
    return trial.get("model_calls"), usage.get("input_tokens"), usage.get("output_tokens")


def run_with_mock(directory, *arguments, prefix=(), module="errorbar", variables=None):
    log_path = directory / "mock-log.json"
    process = subprocess.run(
        [*prefix, sys.executable, MOCK_SCRIPT, log_path, sys.executable, "-m", module, *arguments],
        cwd=directory,
        env=os.environ | OFFLINE_VARIABLES | (variables or {}),
        capture_output=True,
        text=True,
        timeout=500,
    )
    run_files = sorted(directory.glob(".errorbar/runs/*.jsonl"), key=os.path.getmtime)
    lines = map(json.loads, run_files[-1].read_text().splitlines()) if run_files else ()
    trials = {
        (line["variant"], line["case"], line["index"]): line for line in lines if line["kind"] == "trial"
    }
    return MockedRun(process, json.loads(log_path.read_text()), list(trials.values()))


def write_suite(directory, function, cases, checks=AGENT_CHECKS, provider=None, **settings):
    """Write a suite whose `cases` map each label to the name of the agent that answers it."""
    suite = {
        "providers": [{"type": "python", "function": function, **(provider or {})}],
        "tests": [
            {"id": name, "vars": {"name": name, "agent": agent}, "assert": checks}
            for name, agent in cases.items()
        ],
        **settings,
    }
    (directory / "errorbar.yaml").write_text(json.dumps(suite))


def commit_directory(directory):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-b", "main"], ["add", "."], [*identity, "commit", "-m", "Add the app"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)


def find_mismatches(run):
    """Return a description of each trial of a two-step agent that differs from what the mock served."""
    mismatches = {}
    for trial in run.trials:
        label, trace = trial["case"], trial.get("trace", [])
        actual = (
            trial["outcome"],
            get_trial_usage(trial),
            [(call["name"], call["arguments"], call.get("result")) for call in trial.get("tool_calls", ())],
            [call["output"] for call in trace if not call.get("failed")],
            trace[0]["messages"][0] if trace else None,
            [call["error"] for call in trace if "error" in call and not call.get("failed")],
        )
        expected = (
            "pass",
            run.count_mock_usage(label),
            [("lookup", {"order": label}, "status=shipped")],
            ["Let me look that up.", f"Shipped: {label}"],
            {"role": "system", "content": "You track orders."},
            [],
        )
        if actual != expected:
            differences = [pair for pair in zip(actual, expected, strict=True) if pair[0] != pair[1]]
            mismatches[label] = (trial.get("reason"), differences)
    return mismatches
