"""Inject kills, storage faults and endpoint faults into the CLI, and fail on a wrong result."""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.faults import kills, storage, traffic
from benchmarks.faults.environment import FORCE_RELAY_PRELUDE


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def measure_kills(directory, options):
    print_header("run", "calls at once", "kills", "with a second process", "calls lost, mean", "most")
    for name, kind in kills.SCENARIOS.items():
        rng = random.Random(f"{options.seed} {name}")
        kill_counts = kills.kill_and_resume(
            directory / name, kind, options.kills // len(kills.SCENARIOS), rng
        )
        mean, maximum = sum(kill_counts.lost_calls) / kill_counts.kills, max(kill_counts.lost_calls)
        print_row(
            name, kind.concurrency, kill_counts.kills, kill_counts.with_second_process, f"{mean:.1f}", maximum
        )


def measure_full_disk(directory, options):
    limit = storage.fill_disk if options.small_disk else storage.limit_file_size
    with tempfile.TemporaryDirectory(dir=options.small_disk or directory) as run_directory:
        stopped = storage.run_full_disk_scenarios(
            Path(run_directory, "suite"), limit, random.Random(options.seed), tries=4
        )
    print_header("out of room at", "commands")
    for file, count in stopped.most_common():
        print_row(file, count)


def measure_cache_faults(directory, options):
    print_header("damage", "refused", "right totals")
    for name, outcome in storage.run_with_corrupt_cache(
        directory / "damaged", random.Random(options.seed), 6
    ).items():
        print_row(name, outcome["refused"], outcome["right"])
    print(f"\n6 runs at once left {storage.run_with_shared_cache(directory / 'shared', 6, 2000):,} entries.")


def measure_rate_limits(directory, _):
    print_header("limiter", "Retry-After", "reply ms", "rejections", "seconds")
    for name, burst in {"20 in each second": None, "bucket of 20": 20, "bucket of 2": 2}.items():
        for retry_after in (None, "1"):
            for delay_ms in (0, 200):
                run_directory, cap = (
                    directory / f"{burst} {retry_after} {delay_ms}",
                    traffic.ServerRateLimiter(burst, retry_after),
                )
                rejections, seconds = traffic.run_under_rate_limit(run_directory, cap, delay_ms / 1000)
                print_row(name, retry_after or "none", delay_ms, rejections, f"{seconds:.1f}")


def measure_endpoint_faults(directory, options):
    def print_counts(name, counts):
        print_row(name, counts.calls, counts.faults, counts.errored, f"{counts.seconds:.1f}")

    print_header("fault", "calls", "faults", "errors before --resume", "seconds")
    for seconds, retry_after in ((5, None), (5, "1"), (15, None)):
        name = f"only 429s for {seconds} s" + (", Retry-After: 1" if retry_after else "")
        print_counts(name, traffic.run_with_429_burst(directory / name, seconds, retry_after))
    for name in traffic.FAULTS:
        print_counts(name, traffic.run_with_faults(directory / name, [name], options.seed))
    # A 429 slows the run, and then it is over before the second process is needed.
    others = [name for name in traffic.FAULTS if name != "429"]
    counts = traffic.run_with_faults(
        directory / "all", others, options.seed, cases=5000, share=0.03, prelude=FORCE_RELAY_PRELUDE
    )
    print_counts("all but 429, second process", counts)


PARTS = {
    "kills": measure_kills,
    "disk": measure_full_disk,
    "cache": measure_cache_faults,
    "cap": measure_rate_limits,
    "traffic": measure_endpoint_faults,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--small-disk", metavar="DIRECTORY", help="fill this file system, of at most 64 MB")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(directory), options)
