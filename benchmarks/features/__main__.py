"""Times each feature as a whole process, small and at ten times the size: python -m benchmarks.features"""

import argparse
import multiprocessing
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.features import (
    importers,  # noqa: F401
    running,  # noqa: F401
    stored_runs,  # noqa: F401
)
from benchmarks.features.rows import BENCHMARKS, InputBuilder
from benchmarks.timing import compile_errorbar, time_process

VERDICT_EXIT_CODES = (0, 1, 4)
"""Any other exit code means that the benchmarked command failed."""


def build_inputs(name, directory, size, url, seed):
    directory.mkdir()
    return BENCHMARKS[name].build(InputBuilder(directory, size, url, random.Random(f"{seed} {size}")))


def time_command(command, directory, rounds):
    """Return the median CPU seconds and peak MB. Every round starts from the same files."""
    samples, original = [], shutil.copytree(directory, directory.with_suffix(".original"))
    for _ in range(rounds):
        with tempfile.TemporaryFile("w+") as log_file:
            try:
                samples.append(
                    time_process(
                        command, VERDICT_EXIT_CODES, cwd=directory, stdout=log_file, stderr=log_file
                    )[1:]
                )
            except subprocess.CalledProcessError as error:
                log_file.seek(0)
                sys.exit(f"{error}\n{log_file.read()[-2000:]}")
        shutil.rmtree(directory)
        shutil.copytree(original, directory)
    shutil.rmtree(original)
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def print_row(name, builder, root, url, options):
    small, unit, _ = BENCHMARKS[name]
    measurements = []
    for size in (small, 10 * small):
        directory = root / f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)}-{size}"
        command = builder.apply(build_inputs, (name, directory, size, url, options.seed))
        measurements.append(time_command(command, directory, options.rounds))
        if options.keep:
            (directory / "command.txt").write_text("\n".join(command))
        else:
            shutil.rmtree(directory)
    (cpu, peak), (large_cpu, large_peak) = measurements
    each_ms = (large_cpu - cpu) / (9 * small) * 1000
    each = f"{each_ms:.{3 if each_ms < 0.1 else 2}f}" if each_ms > 0 else "–"
    print(
        f"| {name} | {small:,} {unit}s | {cpu:.2f} | {peak:.0f} | {large_cpu:.2f} | {large_peak:.0f} "
        f"| {each} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression for the names of rows")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other inputs")
    parser.add_argument(
        "--keep", type=Path, help="a new directory for the inputs and commands, to profile with"
    )
    options = parser.parse_args()
    names = sorted(name for name in BENCHMARKS if re.search(options.rows, name))
    if not names:
        parser.error("no row matches. They are:\n" + "\n".join(sorted(BENCHMARKS)))
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    compile_errorbar()
    print("| feature | small | CPU s | peak MB | CPU s at 10× | peak MB at 10× | ms for one more |")
    print("|---" * 7 + "|")
    endpoint = [sys.executable, "-m", "benchmarks.features.endpoint"]
    # Inputs are made in another process, because a child's peak memory starts from that of its parent.
    with (
        multiprocessing.get_context("fork").Pool(1) as builder,
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(endpoint, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = server.stdout.readline().strip()
            for name in names:
                print_row(name, builder, (options.keep or Path(scratch)).absolute(), url, options)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
