"""Times the viewer's pages on runs of 100,000 trials: python -m benchmarks.pages"""

import contextlib
import http.client
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.timing import compile_errorbar, time_errorbar
from errorbar.analysis import build_snapshot
from errorbar.importers import ReadOptions
from errorbar.operations.run_catalog import RunCatalog
from errorbar.records.exchange import CheckResult, Message
from errorbar.records.run import (
    RUN_FORMAT,
    BaselineLine,
    CaseDetail,
    RunFooter,
    RunHeader,
    TrialDetail,
    VariantInfo,
)
from errorbar.records.settings import StatisticalMethods
from errorbar.store import RunWriter, StateDirectory, read_run

PAGES = {
    "Run": "/runs/head",
    "Run, searched": "/runs/head?show=unstable&q=question+7",
    "Run, a word in every output": "/runs/head?q=answer",
    "Case": "/runs/head/case?id=case-7",
    "Compare, as gated": "/runs/gated/compare",
    "Compare, with another run": "/runs/head/compare?base=base",
    "Ranking": "/ranking?of=base&of=head",
}


def generate_run_lines(name, cases, repeat):
    rng, variants = random.Random(name), (VariantInfo(name="app"),)
    yield RunHeader(
        format=RUN_FORMAT, id=name, suite="s", started="", variants=variants, cases=cases, repeat=repeat
    )
    for case in range(cases):
        yield CaseDetail(
            id=f"case-{case}", fingerprint="f", vars={"q": f"question {case}"}, tags=(f"tag-{case % 8}",)
        )
    for case in range(cases):
        for index in range(repeat):
            outcome = "pass" if case % 3 or rng.random() < 0.7 else "fail"
            yield TrialDetail(
                variant="app",
                case=f"case-{case}",
                index=index,
                outcome=outcome,
                checks=(CheckResult("contains", outcome, float(outcome == "pass")),),
                latency_ms=rng.uniform(200, 900),
                messages=(Message("user", f"question {case}"),),
                output=" ".join(rng.choices(["an", "answer", "of", "some", "length"], k=60)),
            )


def time_page_load(port, path):
    started = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    connection.close()
    if response.status != 200:
        raise SystemExit(f"{path} answered {response.status}")
    return 1000 * (time.perf_counter() - started)


@contextlib.contextmanager
def start_viewer(directory):
    command = [sys.executable, "-m", "errorbar", "view", "--port", "0"]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as viewer:
        try:
            yield urlsplit(viewer.stdout.readline().decode().strip()).port
        finally:
            viewer.terminate()


def time_pages(directory, shape, pages=PAGES):
    """Print the load time of each page. A first load is the first request to a new process."""
    unindexed = {}
    for name, path in pages.items():
        shutil.rmtree(StateDirectory(Path(directory)).root / "index", ignore_errors=True)
        with start_viewer(directory) as port:
            unindexed[name] = time_page_load(port, path)
    with contextlib.chdir(directory):
        shelf = RunCatalog((), None, ReadOptions(), StatisticalMethods())
        for run in shelf.list_runs():
            shelf.build_indexes(run.id)
        if shelf.has_run("head"):
            shelf.compare_runs("base", "head", shelf.open_view("head"))
    for name, path in pages.items():
        loads = []
        for _ in range(3):
            with start_viewer(directory) as port:
                loads.append([time_page_load(port, path), time_page_load(port, path)])
        first, later = map(statistics.median, zip(*loads, strict=True))
        print(f"| {shape} | {name} | {unindexed[name]:,.0f} | {first:,.0f} | {later:,.0f} |", flush=True)


def time_history(runs, cases, repeat):
    end = RunFooter(finished="", complete=True, verdict="fail", passed=0, failed=0, errored=0)
    with tempfile.TemporaryDirectory() as name:
        home = StateDirectory(Path(name))
        home.create()
        for run in range(runs):
            with RunWriter(home.get_run_path(f"run-{run:04}")) as writer:
                writer.write([*generate_run_lines(f"run-{run:04}", cases, repeat), end])
        time_pages(name, f"{runs:,} runs of {cases:,} × {repeat}", {"History": "/history"})


def main():
    compile_errorbar()
    print("| cases × trials | page | no index, ms | indexed, ms | later loads, ms |\n|---|---|---|---|---|")
    files = []
    for cases, repeat in ((100, 1000), (10_000, 10), (100_000, 1)):
        with tempfile.TemporaryDirectory() as name:
            directory, shape = Path(name), f"{cases:,} × {repeat}"
            StateDirectory(directory).create()
            for run in ("base", "head"):
                with RunWriter(StateDirectory(directory).get_run_path(run)) as writer:
                    writer.write(generate_run_lines(run, cases, repeat))
            with RunWriter(StateDirectory(directory).get_run_path("gated")) as writer:
                base = build_snapshot(read_run(StateDirectory(directory).get_run_path("base")))
                writer.write([*generate_run_lines("gated", cases, repeat), BaselineLine(baseline=base)])
            time_pages(directory, shape)
            wall, _, _ = time_errorbar(directory, "report", "head", "--out", "r.html")
            files.append(f"{shape}: {(directory / 'r.html').stat().st_size / 1e6:.1f} MB in {wall:.1f} s")
    for size in ((100, 200, 5), (5, 10_000, 10)):
        time_history(*size)
    print("\n`report --format html`,", "; ".join(files))


if __name__ == "__main__":
    main()
