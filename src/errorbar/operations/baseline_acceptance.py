"""Record accepted cases again in a baseline file, and keep its other cases."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis.pooling import get_case_ids
from errorbar.analysis.replacement import has_saved_outputs
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.baseline_recording import run_recording
from errorbar.operations.baseline_writing import read_existing_baseline
from errorbar.operations.preparation import prepare_run
from errorbar.operations.sources import open_baseline
from errorbar.parsing.location import format_path
from errorbar.records.ledger import DEV
from errorbar.records.report import BaselineSummary, Report
from errorbar.records.settings import RecordingTarget, RunOptions
from errorbar.store import get_baseline_path
from errorbar.store.baselines import BASELINE_SUFFIX

_STDERR_DESCRIPTOR = 2


def list_baseline_cases(suite_path: Path) -> set[str]:
    baseline = read_existing_baseline(get_baseline_path(suite_path))
    return get_case_ids(baseline) if baseline else set()


def record_accepted_cases(
    suite_path: Path,
    case_ids: Sequence[str],
    options: RunOptions,
    monitor: RunMonitor,
    document: dict[str, Any] | None,
) -> BaselineSummary | Report | None:
    """Record `case_ids` in the suite's baseline, if it has one. Return the run's report if that fails."""
    file = get_baseline_path(suite_path)
    if not (case_ids and file.exists()):
        return None
    baseline = open_baseline(file)
    if has_saved_outputs(baseline) and options.outputs is None:
        raise InputError(
            f"{format_path(file)} was recorded with --outputs. Name the accepted outputs with it."
        )
    options = replace(options, recording=RecordingTarget("accept", file.name))
    run_context = prepare_run(suite_path, options, document=document)
    suite, named_ids = run_context.suite, set(case_ids)
    # The holdout runs only if it is requested, and a case that the baseline lacks is no reason to use it.
    if get_case_ids(baseline) & named_ids & {case.id for case in suite.other_split_cases}:
        splits = sorted({case.split or DEV for case in suite.all_cases if case.id in named_ids})
        run_context = prepare_run(suite_path, replace(options, splits=tuple(splits)), document=document)
    return run_recording(run_context, monitor, accepted_ids=case_ids)


def record_accepted_tests(root: Path, test_ids: Sequence[str]) -> bool:
    """Record `test_ids` with pytest in each baseline in `root` that has them. Return whether any does."""
    is_recorded = False
    for file in sorted(root.glob(f"*{BASELINE_SUFFIX}")):
        baseline = open_baseline(file)
        # A test function's id selects all of its parameters.
        recorded_ids = {name for test in get_case_ids(baseline) for name in (test, test.partition("[")[0])}
        selected_ids = [test for test in test_ids if test in recorded_ids]
        if selected_ids and baseline.variants[0].config == {"type": "pytest"}:
            flags = ["-q", "-p", "errorbar", "--errorbar-accept", f"--errorbar-suite={baseline.suite}"]
            command = [sys.executable, "-m", "pytest", *flags, "--", *selected_ids]
            if exit_code := subprocess.run(
                command, cwd=root, stdout=_STDERR_DESCRIPTOR, check=False
            ).returncode:
                raise InputError(f"pytest exited with code {exit_code}, so the tests were not accepted.")
            is_recorded = True
    return is_recorded
