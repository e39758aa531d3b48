"""Times CPU-bound trials locally and on Dask workers: python -m benchmarks.cluster

The work is pure Python, half in the agent and half in a check, so threads cannot parallelize it.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cluster.environment import DaskEnvironment, get_unavailable_reason

CODE = """\
def burn(steps):
    total = 0
    for step in range(steps):
        total += step * step % 7

def answer(request):
    burn(request.vars["steps"])
    return "done"

def check(answer):
    burn(answer.vars["steps"])
    return answer.text == "done"
"""


def write_suite(directory, trials, steps):
    directory.mkdir()
    (directory / "agent.py").write_text(CODE)
    suite = {
        "providers": ["python:agent.py:answer"],
        "defaults": {"assert": [{"type": "python", "function": "agent.py:check"}]},
        "tests": [{"id": f"c{n}", "vars": {"n": n, "steps": steps}} for n in range(trials)],
    }
    (directory / "errorbar.yaml").write_text(json.dumps(suite))
    return directory, trials


def read_children_cpu_s(pid):
    """Return the CPU seconds of the terminated children of `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def time_suite(environment, suite, runs, workers):
    """Return the median wall seconds, and the median CPU seconds of the busiest process."""
    (directory, trials), samples = suite, []
    flags = ("--scheduler", environment.address, "-j", max(8, 4 * len(workers))) if workers else ()
    parents = [os.getpid(), *(worker.pid for worker in workers)]
    for _ in range(runs):
        started, before = time.perf_counter(), list(map(read_children_cpu_s, parents))
        out, err = environment.start_errorbar("run", "--format", "json", *flags, cwd=directory).communicate()
        busiest = max(
            read_children_cpu_s(pid) - previous for pid, previous in zip(parents, before, strict=True)
        )
        samples.append((time.perf_counter() - started, busiest))
        if not out or json.loads(out)["variants"][0]["passed"] != trials:
            sys.exit(f"the run did not pass every trial:\n{err}")
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument(
        "--steps", type=int, default=3_000_000, help="of the agent's loop, and of the check's"
    )
    parser.add_argument("--empty", type=int, default=2_000, help="trials with no work, to show the overhead")
    parser.add_argument("--workers", type=int, default=2, help="the most")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    options = parser.parse_args()
    if reason := get_unavailable_reason():
        sys.exit(reason)
    # Raise on SIGTERM, so that the cluster is shut down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch, DaskEnvironment(scratch) as environment:
        heavy = write_suite(Path(scratch, "heavy"), options.trials, options.steps)
        empty = write_suite(Path(scratch, "empty"), options.empty, 0)
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start\n")
        print(
            f"| where | {options.trials} CPU-bound trials | busiest process "
            f"| {options.empty:,} empty trials |"
        )
        print("|---|---|---|---|")
        environment.wait_until_ready(environment.start_scheduler())
        workers = []
        for count in range(options.workers + 1):
            if count:
                workers.append(environment.start_worker())
                environment.wait_until_ready(*workers)
            (wall, cpu), (idle, _) = (
                time_suite(environment, suite, options.runs, workers) for suite in (heavy, empty)
            )
            name = f"{count} worker{'s' if count > 1 else ''}" if count else "local"
            print(f"| {name} | {wall:.1f} s | {cpu:.1f} CPU-s | {idle:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
