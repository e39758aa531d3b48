import asyncio
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.project import make_scripts

import errorbar
from errorbar import InputError, Suite

pytestmark = pytest.mark.usefixtures("project")

CONTAINS_YES = {"assert": [{"type": "contains", "value": "yes"}]}


def build_suite(provider, case_count=3, **keys):
    tests = ({"id": f"c{n}", "vars": {"n": n}} for n in range(case_count))
    return Suite(**{"suite": "s", "providers": [provider], "defaults": CONTAINS_YES, "tests": tests} | keys)


def answer_noisily(request):
    return "yes" if (request.vars["n"] + request.trial) % 3 else "no"


def test_package_import_loads_no_submodules():
    code = "import sys, errorbar; print([m for m in sys.modules if m.startswith(('errorbar.', 'msgspec'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert all(getattr(errorbar, name) for name in errorbar.__all__)


def test_library_report_matches_cli_report(project):
    project.write_scripted_suite({"a": "PF", "b": "P"})
    report = errorbar.run(repeat=2)
    assert str(report) == project.run_cli("report", "latest").out
    assert report._repr_markdown_() == project.run_cli("report", "latest", "--format", "md").out


def test_run_keywords_override_suite_keywords_which_override_file(project):
    project.write_scripted_suite({"a": "P"}, repeat=5, gate={"alpha": 0.1, "error_budget": 0.2})
    suite = Suite("errorbar.yaml", repeat=2, gate={"alpha": 0.01})
    report = errorbar.run(suite)
    assert (report.variants[0].trials, report.gate.alpha, report.gate.error_budget) == (2, 0.01, 0.2)
    assert errorbar.run(suite, repeat=3, use=lambda _: "no").variants[0].failed == 3


def test_closures_with_identical_code_are_distinct_within_and_between_runs():
    def build_check(event):
        return lambda answer: event.is_set()

    on, off = threading.Event(), threading.Event()
    on.set()
    for events, passes in ([(on, off), [1, 0]], [(off, on), [0, 1]]):
        tests = [{"id": f"c{n}", "assert": [build_check(event)]} for n, event in enumerate(events)]
        report = errorbar.run(Suite(providers=lambda _: "x", tests=tests))
        assert [row["passes"] for row in report.case_rows()] == passes


def test_failed_report_raises_from_require_pass_and_bool():
    report = errorbar.run(build_suite(answer_noisily))
    assert not report.passed
    with pytest.raises(AssertionError, match="1 of 3 trials failed"):
        report.require_pass()
    with pytest.raises(TypeError, match="require_pass"):
        bool(report)


def test_python_suite_supports_record_plan_gate_and_diff():
    passing_suite = build_suite(lambda _: "yes", 8)
    assert "s.baseline.json" in str(errorbar.record_baseline(passing_suite))
    assert "baseline" in str(errorbar.plan(passing_suite, replicates=5))
    before = errorbar.run(passing_suite, against="baseline").require_pass()
    after = errorbar.run(Suite(passing_suite, providers=[lambda _: "no"]), against="baseline")
    assert after.verdict == errorbar.diff(before, after).verdict == "regression"
    assert errorbar.diff("baseline", "latest", suite=passing_suite).verdict == "regression"
    assert errorbar.rank(before, after).ranking


def test_recording_with_errors_raises_and_writes_no_baseline():
    with pytest.raises(errorbar.VerdictError, match="ZeroDivisionError"):
        errorbar.record_baseline(build_suite(lambda _: 1 / 0))
    assert not Path("s.baseline.json").exists()


def test_run_works_inside_event_loop_and_run_async_uses_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def answer(request):
            return "yes" if asyncio.get_running_loop() is loop else "no"

        suite = build_suite(answer)
        return errorbar.run(suite).variants[0].trials, (await errorbar.run_async(suite)).passed

    assert asyncio.run(main()) == (3, True)


def test_cancelled_run_is_resumed_without_repeating_a_trial():
    calls = []

    async def main():
        reached, release = asyncio.Event(), asyncio.Event()

        async def answer(request):
            calls.append(request.vars["n"])
            if request.vars["n"] == 1:
                reached.set()
                await release.wait()
            return "yes"

        suite = build_suite(answer, concurrency=1)
        task = asyncio.create_task(errorbar.run_async(suite))
        await reached.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert errorbar.report(pd.DataFrame(errorbar.report().trial_rows())).verdict == "error"
        release.set()
        return await errorbar.run_async(suite, resume=True)

    assert asyncio.run(main()).passed
    assert calls == [0, 1, 1, 2]


def test_sigint_raises_keyboard_interrupt_and_run_is_resumable():
    release = threading.Event()

    def answer(request):
        if request.vars["n"] == 1 and not release.is_set():
            signal.raise_signal(signal.SIGINT)
            release.wait(30)
        return "yes"

    suite = build_suite(answer, concurrency=1)
    with pytest.raises(KeyboardInterrupt):
        errorbar.run(suite)
    release.set()
    stopped = errorbar.report().run.id
    assert errorbar.run(suite, resume=True).require_pass().run.id == stopped


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("rows", ["trial_rows", "case_rows"])
def test_data_frame_rows_round_trip_to_same_counts_and_verdict(project, frame, rows):
    project.write_scripted_suite(make_scripts(4, "PFP") | {"ok": "P", "broke": "EPF"})
    report = errorbar.run(repeat=3)
    imported = errorbar.report(frame(getattr(report, rows)()))
    expected, actual = (
        (v.name, v.passed, v.failed, v.errored, v.pass_rate) for v in report.variants + imported.variants
    )
    assert (expected, report.verdict) == (actual, imported.verdict)


def test_rows_include_outputs_and_exclude_gate_reruns_by_default():
    errorbar.record_baseline(build_suite(lambda _: "yes", 8))
    report = errorbar.run(
        build_suite(lambda request: "yes" if request.vars["n"] else "no", 8), against="baseline"
    )
    assert [row["output"] for row in report.trial_rows()] == ["no"] + ["yes"] * 7
    assert sum(row["trials"] for row in report.case_rows()) == 8
    assert len(report.trial_rows(reruns=True)) == report.variants[0].trials > 8


def test_numpy_and_path_values_convert_to_suite_file_values(project):
    project.write("more.csv", "id,x\nfile,1\n")
    values = {"x": (np.int64(1), np.float32(0.1), np.bool_(True), np.array(["a"]), Path("b"))}
    suite = build_suite(lambda _: "yes", tests=({"id": np.int64(7), "vars": values}, Path("more.csv")))
    first, second = errorbar.run(suite, repeat=np.int64(1), filters=()).trial_rows()
    assert (first["case"], first["vars"], second["case"]) == ("7", {"x": [1, 0.1, True, ["a"], "b"]}, "file")


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"tests": [{"vars": {"x": np.nan}}]}, {}, r"tests\[0\]\['vars'\]\['x'\]: found nan"),
        ({"tests": [{"vars": {"function": len}}]}, {}, "only data is allowed"),
        ({"tests": [{"vars": {"x": object()}}]}, {}, "found a"),
        ({"providers": [lambda: "yes"]}, {}, "exactly one argument"),
        ({"repeats": 2}, {}, "Did you mean 'repeat'"),
        ({}, {"repeats": 2}, "Did you mean 'repeat'"),
        ({}, {"repeat": 0}, "repeat: "),
        ({}, {"repeat": True}, "repeat: "),
        ({}, {"min_pass_rate": float("nan")}, "min_pass_rate: found nan"),
        ({}, {"against": "baseline"}, "no baseline"),
    ],
)
def test_invalid_suite_key_or_keyword_raises_input_error(keys, options, message):
    with pytest.raises(InputError, match=message):
        errorbar.run(build_suite(answer_noisily, **keys), **options)


def test_suite_with_overrides_resolves_paths_from_its_file_directory(project):
    project.write("bot.py", "def answer(request): return 'no'")
    project.write("evals/bot.py", "def answer(request): return 'yes'")
    project.write("evals/errorbar.yaml", {"providers": ["python:bot.py:answer"], "tests": [CONTAINS_YES]})
    assert errorbar.run(Suite("evals", repeat=2)).passed
