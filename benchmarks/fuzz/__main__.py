"""Coverage-guided fuzzing of the parsers. It needs `pip install atheris`.

python -m benchmarks.fuzz                     # lists the targets
python -m benchmarks.fuzz all --seconds 20    # or some of them by name
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.fuzz.mutation import generate_all_mutations, mutate_value

_CRASH_PREFIX = "found: "


def load_targets(names: list[str] | None) -> dict:
    """Return the instrumented targets. Each sample is read once, to trigger the lazy imports."""
    import atheris

    with atheris.instrument_imports(include=["errorbar"], exclude=["errorbar.stats", "errorbar.analysis"]):
        from benchmarks.fuzz.targets import TARGETS

        chosen = {name: TARGETS[name] for name in names or TARGETS}
        with tempfile.TemporaryDirectory() as directory:
            for target in chosen.values():
                for sample in target.samples():
                    target.read(sample, Path(directory))
    return chosen


def fuzz_target(name: str, target, flags: list[str], sweep: bool, out: Path, scratch: Path) -> None:
    """Run `target` until libFuzzer exits, and save the first input of each distinct crash."""
    import atheris

    os.dup2(os.open(scratch / "log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    corpus, directory, seen = scratch / "corpus", scratch / "work", set()
    corpus.mkdir()
    directory.mkdir()
    for number, sample in enumerate(target.samples()):
        (corpus / str(number)).write_bytes(sample)

    def run_input(data: bytes) -> None:
        try:
            target.run_input(data, directory)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if "/errorbar/" in frame.filename), frames[-1])
            kind = f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.name}"
            if kind not in seen:
                seen.add(kind)
                (out / kind).write_bytes(data)
                print(f"{_CRASH_PREFIX}{out / kind}: {error!r:.200}", file=sys.stderr, flush=True)

    def mutate_input(data: bytes, max_size: int, seed: int) -> bytes:
        # Changed bytes seldom get past the syntax, so half of the changes are to the values inside.
        with contextlib.suppress(RecursionError):
            if seed % 2 and (changed := mutate_value(data, random.Random(seed))):
                return changed[:max_size]
        return atheris.Mutate(data, max_size)

    if sweep:
        for sample in target.samples():
            for data in generate_all_mutations(sample):
                run_input(data)
    atheris.Setup(
        [name, str(corpus), *flags, f"-artifact_prefix={out}/{name}-"], run_input, custom_mutator=mutate_input
    )
    atheris.Fuzz()


def supervise_target(name: str, target, flags: list[str], sweep: bool, out: Path) -> bool:
    """Fuzz `target` in a subprocess, and return whether no crash was found."""
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(
            target=fuzz_target, args=(name, target, flags, sweep, out, Path(scratch))
        )
        process.start()
        process.join()
        log = Path(scratch, "log").read_text(errors="replace")
    lines = log.splitlines()
    crashes = [line for line in lines if line.startswith(_CRASH_PREFIX)] + (
        lines[-15:] if process.exitcode else []
    )
    runs, edges = (re.findall(r"#(\d+)\s+\w+\s+cov: (\d+)", log) or [(0, 0)])[-1]
    print(f"{name:12} {int(runs):9,} inputs {int(edges):6,} edges", *crashes, sep="\n    ", flush=True)
    return not crashes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--out", type=Path, help="the directory for inputs that crash. Default: a temporary one"
    )
    parser.add_argument("--sweep", action="store_true", help="first try each odd value in each place")
    options = parser.parse_args()
    if not options.targets:
        from benchmarks.fuzz.targets import TARGETS

        print("\n".join(f"{name:12} {target.description}" for name, target in TARGETS.items()))
        return 0
    out = (options.out or Path(tempfile.mkdtemp(prefix="fuzz-"))).absolute()
    out.mkdir(parents=True, exist_ok=True)
    # A suite can name any variable, and a message can quote it.
    for variable in [variable for variable in os.environ if not variable.startswith(("PYTHON", "PATH"))]:
        del os.environ[variable]
    try:
        targets = load_targets(None if options.targets == ["all"] else options.targets)
    except KeyError as error:
        parser.error(f"there is no target {error}")
    flags = [f"-max_total_time={options.seconds}", f"-seed={options.seed}", "-max_len=16384", "-timeout=20"]
    results = [supervise_target(name, target, flags, options.sweep, out) for name, target in targets.items()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
