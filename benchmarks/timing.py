"""Measure the time and peak memory of one command's process tree."""

import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import errorbar


def compile_errorbar():
    """Compile the package to bytecode, as an install does."""
    compileall.compile_dir(Path(errorbar.__file__).parent, quiet=1)


def sample_peak_memory(process, ended):
    """Return the peak total RSS of `process` and its children. `getrusage` reports only the largest."""
    maximum = 0
    while not ended.wait(0.25):
        with contextlib.suppress(psutil.Error):
            maximum = max(
                maximum, sum(item.memory_info().rss for item in [process, *process.children(recursive=True)])
            )
    return maximum


def time_process(command, exits=(0,), **popen_options):
    """Run `command`, and return the wall seconds, CPU seconds and peak MB of its process tree."""
    started = time.perf_counter()
    process = subprocess.Popen(command, **popen_options)
    ended = threading.Event()
    with ThreadPoolExecutor(1) as watcher:
        tree_peak = watcher.submit(sample_peak_memory, psutil.Process(process.pid), ended)
        try:
            _, status, usage = os.wait4(process.pid, 0)
            wall_s = time.perf_counter() - started
        finally:
            ended.set()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in exits:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak = max(usage.ru_maxrss * (1 if sys.platform == "darwin" else 2**10), tree_peak.result())
    return wall_s, usage.ru_utime + usage.ru_stime, peak / 2**20


def time_errorbar(directory, *arguments):
    command = [sys.executable, "-m", "errorbar", *arguments]
    return time_process(command, (0, 1), cwd=directory, stdout=subprocess.DEVNULL)


def print_timing_row(name, rounds, directory, *arguments):
    samples = [time_errorbar(directory, *arguments) for _ in range(rounds)]
    wall, cpu, peak = map(statistics.median, zip(*samples, strict=True))
    print(f"| {name} | {wall:.2f} | {cpu:.2f} | {peak:.0f} |", flush=True)
