"""Run both sides of a suite in a git repository through the engine."""

import asyncio
import contextlib
import subprocess

from msgspec.structs import replace

from errorbar.engine import RunMonitor
from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.schedule import close_providers
from errorbar.engine.trials import TrialRunner
from errorbar.operations.base_system import open_base_system
from errorbar.records.settings import RunOptions
from errorbar.suite import load_suite


def run_git(directory, *arguments):
    settings = [
        "user.name=t",
        "user.email=t@example.com",
        "commit.gpgsign=false",
        "protocol.file.allow=always",
    ]
    command = ["git", *(part for setting in settings for part in ("-c", setting)), *map(str, arguments)]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(directory):
    run_git(directory, "init", "-b", "main")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "--allow-empty", "-m", "next")
    return run_git(directory, "rev-parse", "HEAD")


@contextlib.contextmanager
def open_base(path, ref="main", document=None, **options):
    """Yield the suite with both sides' variants, and the base."""
    suite = load_suite(path, RunOptions(**options), document=document)
    with open_base_system(suite, ref, RunOptions(**options), document=document) as base:
        yield replace(suite, variants=suite.variants + base.variants), base


def run_trials(suite, cache=None):
    """Return one trial of each variant on each case, as lists by variant name."""

    async def run_all():
        policy = CachePolicy(suite, RunOptions(cache="on"), cache)
        runner = TrialRunner(suite, policy, RunMonitor(), lambda trial: None, {})
        try:
            return {
                variant.name: [(await runner.run(variant, case, 0))[0] for case in suite.cases]
                for variant in suite.variants
            }
        finally:
            await close_providers(suite)

    return asyncio.run(run_all())


def collect_outputs(path, **keywords):
    """Return the outputs of each variant, or the reason where a trial has none."""
    with open_base(path, **keywords) as (suite, base):
        trials = run_trials(suite)
        base.raise_if_invalid()
    return {name: [trial.output or trial.reason for trial in items] for name, items in trials.items()}


if __name__ == "__main__":
    import json
    import pathlib

    print(json.dumps(collect_outputs(pathlib.Path("errorbar.yaml").absolute())))
