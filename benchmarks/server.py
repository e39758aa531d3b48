"""Times the team server with 5,000 runs: python -m benchmarks.server [--database URL]"""

import argparse
import contextlib
import gzip
import http.client
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from benchmarks.pages import generate_run_lines
from benchmarks.timing import compile_errorbar
from errorbar.records.run import RunFooter
from errorbar.records.settings import RunOptions
from errorbar.records.snapshot import Origin
from errorbar.server.storage import ServerStorage

PASSWORD = "only for the benchmark"
PROJECT_PATH = "/projects/bot"
PAGES = {
    "Projects": "/",
    "Runs and baselines": f"{PROJECT_PATH}/",
    "Runs, the last page": f"{PROJECT_PATH}/?page=999",
    "Runs, searched": f"{PROJECT_PATH}/?q=feature-7",
    "History of 100 runs": f"{PROJECT_PATH}/history?suite=suite-0&branch=main",
    "Run, 200 × 5": f"{PROJECT_PATH}/runs/run-0040",
    "Compare with the baseline, 200 × 5": f"{PROJECT_PATH}/runs/run-0041/compare",
    "Run, 10,000 × 10": f"{PROJECT_PATH}/runs/large",
    "Case, 10,000 × 10": f"{PROJECT_PATH}/runs/large/case?id=case-7",
    "Compare with the baseline, 10,000 × 10": f"{PROJECT_PATH}/runs/large/compare",
    "`/api/v1/runs`": "/api/v1/runs",
    "`server:baseline`, 20 runs pooled": "/api/v1/baseline/file?suite=suite-0",
}


def create_run_file(name, number, suite, cases, repeat, branch):
    header, *rest = generate_run_lines(name, cases, repeat)
    started = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number)).isoformat()
    origin = Origin(commit=f"{number:040x}", branch=branch, code="same")
    end = RunFooter(finished=started, complete=True, verdict="pass", passed=0, failed=0, errored=0)
    header = replace(
        header, suite=suite, started=started, origin=origin, options=RunOptions(against="server:baseline")
    )
    return gzip.compress(msgspec.json.Encoder().encode_lines([header, *rest, end]), 1)


@contextlib.contextmanager
def start_server(flags, headers):
    """Start the server, and yield a function that sends one request and returns its milliseconds."""
    command = [sys.executable, "-m", "errorbar", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        port = urlsplit(server.stdout.readline().strip()).port

        def time_request(method, path, body=None, **more):
            started = time.perf_counter()
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(method, path, body, headers | more)
                response = connection.getresponse()
                text = response.read()
            if response.status not in (200, 201):
                raise SystemExit(f"{path} answered {response.status}: {text[:300]}")
            return 1000 * (time.perf_counter() - started)

        try:
            time_request("GET", "/api/v1/health")
            yield time_request
        finally:
            server.terminate()


def upload_runs(request, runs):
    """Upload `runs` runs of five suites, half on main and half on 50 other branches."""

    def upload_run(*shape):
        return request("POST", "/api/v1/runs", create_run_file(*shape), **{"Content-Encoding": "gzip"})

    small = [
        upload_run(
            f"run-{n:04}", n, f"suite-{n // 2 % 5}", 200, 5, f"feature-{n // 2 % 50}" if n % 2 else "main"
        )
        for n in range(runs)
    ]
    for suite in ("large", *(f"suite-{n}" for n in range(5))):
        request("PUT", f"/api/v1/baseline?suite={suite}", b'{"branch": "main"}')
    upload_run("large-base", runs, "large", 10_000, 10, "main")
    large = upload_run("large", runs + 1, "large", 10_000, 10, "feature")
    print(f"An upload: {statistics.median(small):.0f} ms for 200 × 5, and {large:,.0f} ms for 10,000 × 10.\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--database", help="an empty PostgreSQL database")
    parser.add_argument("--runs", type=int, default=5000)
    options = parser.parse_args()
    compile_errorbar()
    with tempfile.TemporaryDirectory() as directory:
        with ServerStorage(Path(directory), options.database) as team:
            team.accounts.add("bench", "admin", PASSWORD)
            key = team.keys.add(
                team.accounts.get_by_name("bench"), team.projects.get_or_create("bot"), "write", "bench"
            )
            session = team.sessions.sign_in("bench", PASSWORD, "")
        flags = ["--data-dir", directory, *(["--database", options.database] if options.database else [])]
        headers = {"Authorization": f"Bearer {key}", "Cookie": f"errorbar_session={session}"}
        with start_server(flags, headers) as request:
            upload_runs(request, options.runs)
        print("| page | first load after a restart, ms | later loads, ms |\n|---|---|---|")
        for name, path in PAGES.items():
            with start_server(flags, headers) as request:
                first, *later = (request("GET", path) for _ in range(6))
            print(f"| {name} | {first:,.0f} | {statistics.median(later):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
