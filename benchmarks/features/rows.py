"""The benchmark registry, and the seeded generator of benchmark inputs."""

import csv
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SYLLABLES = [
    "re",
    "fun",
    "der",
    "ship",
    "ac",
    "count",
    "pol",
    "i",
    "cy",
    "or",
    "ta",
    "vé",
    "mo",
    "ling",
    "un",
]
_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(_SYLLABLES, k=_rng.randint(1, 3))) for _ in range(3000)]


class InputBuilder(NamedTuple):
    """A writer of benchmark inputs of `size` items into `directory`, for the mock server at `url`."""

    directory: Path
    size: int
    url: str
    rng: random.Random

    def generate_words(self, about):
        return " ".join(self.rng.choices(_WORDS, k=self.rng.randint(about // 2, about * 3 // 2)))

    def generate_pass_rates(self):
        """Return a pass probability per case. Most are near 0 or 1, as in real suites."""
        return [self.rng.betavariate(0.6, 0.2) for _ in range(self.size)]

    def write(self, name, content):
        """Write `content` to the file `name` as text, CSV, JSON Lines or JSON, and return `name`."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            if isinstance(content, str):
                file.write(content)
            elif path.suffix == ".csv":
                records = iter(content)
                first = next(records)
                table = csv.DictWriter(file, list(first))
                table.writeheader()
                table.writerow(first)
                table.writerows(records)
            elif path.suffix == ".jsonl":
                file.writelines(json.dumps(record) + "\n" for record in content)
            else:
                json.dump(content, file, indent=2)
        return name

    def run_setup_command(self, *arguments):
        """Run an errorbar command that the timed command depends on."""
        completed = subprocess.run(
            build_command(*arguments), cwd=self.directory, capture_output=True, text=True
        )
        if completed.returncode not in (0, 1):
            raise RuntimeError(completed.stdout + completed.stderr)


class FeatureBenchmark(NamedTuple):
    small: int
    unit: str
    build: Callable[[InputBuilder], list[str]]
    """Writes the inputs and returns the command to time."""


BENCHMARKS: dict[str, FeatureBenchmark] = {}


def register_benchmark(name, small, unit, *settings):
    """Register the decorated function, which receives an `InputBuilder` and `settings`."""

    def register_builder(build):
        BENCHMARKS[name] = FeatureBenchmark(small, unit, lambda inputs: build(inputs, *settings))
        return build

    return register_builder


def build_command(*arguments):
    return [sys.executable, "-m", "errorbar", *map(str, arguments)]
