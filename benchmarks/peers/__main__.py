"""Times errorbar beside promptfoo, Inspect, pydantic-evals and a bare client: python -m benchmarks.peers

Every side asks one loopback mock the same questions and applies the same two checks. A side that makes
other calls, or counts other passes, than the workload holds stops the benchmark.
"""

import argparse
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.mock import get_call_count, start_mock_server
from benchmarks.overhead import write_cases
from benchmarks.peers.tools import TOOLS, ErrorbarTool, count_expected_passes, generate_questions
from benchmarks.timing import time_process

TIME_BUDGET_S = 60
"""A side stops repeating a workload once it has spent this long on it."""


class Workload(NamedTuple):
    cases: int
    concurrency: int = 64
    delay_ms: int = 0
    cached: bool = False

    def __str__(self):
        slow = f" at {self.delay_ms} ms, concurrency {self.concurrency}" if self.delay_ms else ""
        return f"{self.cases:,} cases{slow}{', all cached' if self.cached else ''}"


WORKLOADS = {
    "small": Workload(10),
    "large": Workload(10_000),
    "cached": Workload(10_000, cached=True),
    "slow": Workload(2_000, concurrency=256, delay_ms=200),
}


def run_workload(name, tool, directory, url, workload, calls):
    """Return the wall seconds, CPU seconds and peak MB of a run that must make `calls` calls."""
    write_cases(directory, generate_questions(workload.cases))
    command, before, log = (
        tool.prepare_command(directory, url, workload),
        get_call_count(url),
        directory / "printed.txt",
    )
    with log.open("w") as file:
        try:
            measurements = time_process(
                command,
                tool.exit_codes,
                cwd=directory,
                env=tool.build_environment(directory),
                stdout=file,
                stderr=file,
            )
        except subprocess.CalledProcessError as error:
            raise SystemExit(f"{name} exited {error.returncode}:\n{log.read_text()[-3000:]}") from None
    actual = get_call_count(url) - before, tool.count_passes(directory, log.read_text())
    if actual != (expected := (calls, count_expected_passes(workload.cases))):
        raise SystemExit(f"{name}, {workload}: (calls, passes) is {actual}, not {expected}.")
    return measurements


def warm_up(name, tool, root, url):
    """Run a small workload, to compile the tool's bytecode and initialize its home directory."""
    (root / name / "home").mkdir(parents=True)
    run_workload(name, tool, root / name, url, Workload(3), 3)


def time_tool(name, tool, root, url, workload, rounds):
    samples = []
    while len(samples) < rounds and sum(wall for wall, _, _ in samples) < TIME_BUDGET_S:
        if not samples or not workload.cached:
            directory = Path(tempfile.mkdtemp(dir=root))
            shutil.copytree(root / name / "home", directory / "home", symlinks=True)
            if workload.cached:
                run_workload(name, tool, directory, url, workload, workload.cases)
        samples.append(
            run_workload(name, tool, directory, url, workload, 0 if workload.cached else workload.cases)
        )
    return [*map(statistics.median, zip(*samples, strict=True)), len(samples)]


def format_ratios(workload, tools, measurements):
    """Yield errorbar's speed relative to the fastest peer, promptfoo's cache and the bare client."""
    peers = sorted(
        (name for name in measurements if tools[name].is_peer), key=lambda name: measurements[name][0]
    )
    references = dict.fromkeys(
        peers[:1] + [name for name in peers if name == "promptfoo" and workload.cached]
    )
    for name, (wall, _, peak, _) in measurements.items():
        if isinstance(tools[name], ErrorbarTool):
            parts = [
                f"{measurements[reference][0] / wall:.1f}× as fast as {reference} "
                f"in {peak / measurements[reference][2]:.0%} of its memory"
                for reference in references
            ]
            if "bare" in measurements:
                parts.append(f"{wall / measurements['bare'][0]:.2f}× the bare client's time")
            if parts:
                yield f"- {workload}: {name}, {', and '.join(parts)}"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    located = {"type": lambda path: Path(path).absolute(), "metavar": "PATH"}
    parser.add_argument("--promptfoo", **located, help="its executable; node must be on the path")
    parser.add_argument("--peers-python", **located, help="a python with inspect-ai, pydantic-evals, openai")
    parser.add_argument("--sides", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--max-cases", type=int, default=sys.maxsize, help="shrink the larger workloads")
    parser.add_argument("--rounds", type=int, default=5, help=f"fewer for a side past {TIME_BUDGET_S} s")
    options = parser.parse_args()
    tools = {}
    for name in options.sides:
        kind = TOOLS[name]
        location = kind.location_option and getattr(options, kind.location_option)
        if kind.location_option and not (location and location.is_file()):
            parser.error(
                f"{name} needs --{kind.location_option.replace('_', '-')}, or leave it out with --sides."
            )
        if kind.is_peer and [interface for _, interface in socket.if_nameindex()] != ["lo"]:
            parser.error(
                f"{name} runs only where loopback is the only network interface. Start the benchmark in "
                "`unshare -rn`, after `ip link set lo up`."
            )
        tools[name] = kind(location)
    if options.rounds < 1 or options.max_cases < 1:
        parser.error("--rounds and --max-cases must be at least 1.")
    return options, tools


def main():
    options, tools = parse_arguments()
    actual = []
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        with start_mock_server() as url:
            for name, tool in tools.items():
                warm_up(name, tool, root, url)
        print("| workload | side | wall s | CPU s | peak MB | rounds |\n|---|---|---|---|---|---|")
        for complete in map(WORKLOADS.get, options.workloads):
            workload, measurements = complete._replace(cases=min(complete.cases, options.max_cases)), {}
            with start_mock_server(workload.delay_ms) as url:
                for name, tool in tools.items():
                    if tool.has_cache or not workload.cached:
                        measurements[name] = time_tool(name, tool, root, url, workload, options.rounds)
                        cells = "{:.2f} | {:.2f} | {:.0f} | {}".format(*measurements[name])
                        print(f"| {workload} | {name} | {cells} |", flush=True)
            actual += format_ratios(workload, tools, measurements)
    print("", *actual, sep="\n")


if __name__ == "__main__":
    main()
