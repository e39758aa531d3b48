"""A suite in its own directory, a CLI runner, and an independent reader of run files."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

# The relay starts only with a fast endpoint and an idle core, so tests force it.
FORCE_RELAY_PRELUDE = "from errorbar.providers import http_client as relay; relay._is_busy = lambda *_: True"

_TOTALS = ("trials", "passed", "failed", "errored", "missing", "reruns", "pass_rate", "per_case")


class FaultEnvironment:
    def __init__(self, directory, endpoint, cases, *, judged=False, prelude="", **provider):
        """`prelude` is Python that runs before the command line does."""
        self.directory, self.endpoint, self.prelude = Path(directory), endpoint, prelude
        self.directory.mkdir(parents=True)
        model = {"type": "openai", "base_url": endpoint.url, "api_key": "${MOCK_KEY}"}
        check = {"type": "llm-rubric", "value": "Agrees"} if judged else {"type": "contains", "value": "yes"}
        suite = {
            "suite": "faults",
            "providers": [model | {"id": "m", "model": "mock"} | provider],
            "prompts": ["{{ q }}"],
            "defaults": {"assert": [check]},
            "tests": [{"id": f"c{n}", "vars": {"q": f"c{n}"}} for n in range(cases)],
        } | ({"grader": model | {"model": "judge"}} if judged else {})
        (self.directory / "errorbar.yaml").write_text(json.dumps(suite))

    def start_cli(self, *arguments, key="first-attempt", prelude="", stdout=subprocess.PIPE):
        code = f"{self.prelude}\n{prelude}\nfrom errorbar import cli; cli.main()"
        return subprocess.Popen(
            [sys.executable, "-B", "-c", code, *map(str, arguments)],
            cwd=self.directory,
            env={"PATH": os.environ["PATH"], "MOCK_KEY": key},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_cli(self, *arguments, **keywords):
        return wait_for_process(self.start_cli(*arguments, **keywords))

    def run(self, *flags, **keywords):
        return self.run_cli("run", "--format", "json", *flags, **keywords)

    def list_run_files(self):
        return sorted(self.directory.glob(".errorbar/runs/*.jsonl"))

    def read_trial_lines(self):
        """Return the complete trial lines of the newest run, in order."""
        files = self.list_run_files()
        lines = map(json.loads, files[-1].read_bytes().split(b"\n")[:-1] if files else [])
        return [line for line in lines if line["kind"] == "trial"]

    def list_processes(self):
        """Return the processes whose working directory is the suite directory."""
        actual = psutil.process_iter(["cwd"])
        return [process for process in actual if process.info["cwd"] == str(self.directory.resolve())]


def wait_for_process(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def get_only_variant(completed):
    assert completed.stdout, completed.stderr
    (variant,) = json.loads(completed.stdout)["variants"]
    return variant


def extract_totals(completed, spending=True):
    """Return the report fields that must be invariant under fault injection."""
    variant, report = get_only_variant(completed), json.loads(completed.stdout)
    for case in variant["per_case"]:
        # These quote an answer, and no two answers are the same.
        case["reason"] = None
    names = _TOTALS + (("provider", "judge") if spending else ())
    actual = {name: variant[name] for name in names}
    return actual | {"exit": completed.returncode, "verdict": report["verdict"], "summary": report["summary"]}


def assert_same_totals(actual, expected):
    differing = {name: (actual[name], expected[name]) for name in expected if actual[name] != expected[name]}
    assert not differing, str(differing)[:1500]


def wait_until(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextlib.contextmanager
def annotate_failure(label):
    """Add `label` as a note to an `AssertionError` raised in the block."""
    try:
        yield
    except AssertionError as error:
        error.add_note(label)
        raise
