"""Inject a full disk, a corrupt cache and concurrent cache use, and expect the right verdict or an error."""

import contextlib
import itertools
import json
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.faults.endpoint import FaultyEndpoint
from benchmarks.faults.environment import (
    FaultEnvironment,
    annotate_failure,
    assert_same_totals,
    extract_totals,
    get_only_variant,
    wait_for_process,
)

CASES = 60
_DISK_FULL_ERROR = re.compile(
    r"^error: cannot (write|use the cache) .*(No space left|too large|disk)", re.MULTILINE
)
_GATE = ("--against", "baseline", "--seed", 1)


@contextlib.contextmanager
def limit_file_size(_, size):
    """Yield a Python prelude that limits every file to `size` bytes."""
    yield f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


@contextlib.contextmanager
def fill_disk(directory, size):
    """Fill the file system of `directory` until only `size` bytes are free."""
    usage, filler = shutil.disk_usage(directory), directory.parent / "ballast"
    assert usage.total <= 2**26, "this is not a small disk"
    try:
        filler.write_bytes(bytes(max(0, usage.free - size)))
        yield ""
    finally:
        filler.unlink()


class FullDiskScenario:
    """Commands run with `size` free bytes. Each method returns the kind of file whose write failed."""

    def __init__(self, directory, endpoint, limit):
        self._environment, self._limit = FaultEnvironment(directory, endpoint, CASES), limit
        self._baseline = directory / "errorbar.baseline.json"
        assert self._environment.run_cli("baseline", "record", "--seed", 0, "--no-cache").returncode == 0
        shutil.copy(self._environment.list_run_files()[-1], directory / "recording.jsonl")
        endpoint.pass_rate = 0.6
        self._expected = extract_totals(self._environment.run(*_GATE, "--no-cache"), spending=False)
        assert self._expected["verdict"] == "regression"
        self.content = self._environment.list_run_files()[-1].read_bytes()

    def run_gate(self, size, *flags):
        environment = self._environment
        shutil.rmtree(environment.directory / ".errorbar")
        completed, file = self._run_with_size_limit(size, "run", "--format", "json", *_GATE, *flags)
        if file:
            assert not completed.stdout
            before = environment.read_trial_lines()
            completed = (
                environment.run("--resume")
                if environment.list_run_files()
                else environment.run(*_GATE, *flags)
            )
            assert environment.read_trial_lines()[: len(before)] == before
        assert_same_totals(extract_totals(completed, spending=False), self._expected)
        assert (environment.directory / ".errorbar/.gitignore").read_text() == "*\n"
        return file

    def set_baseline(self, size):
        before, names = self._baseline.read_bytes(), set(self._environment.directory.iterdir())
        completed, file = self._run_with_size_limit(size, "baseline", "set", "recording.jsonl")
        assert completed.returncode in (0, 3)
        assert self._baseline.read_bytes() == before
        assert set(self._environment.directory.iterdir()) == names
        return file

    def write_report(self, size, name):
        out = self._environment.directory / name
        out.unlink(missing_ok=True)
        completed, file = self._run_with_size_limit(size, "report", "--out", name)
        assert completed.returncode == (3 if file else 0)
        assert not file or not out.exists() or not out.read_bytes(), "half a report was left"
        return file

    def _run_with_size_limit(self, size, *command):
        with self._limit(self._environment.directory, size) as prelude:
            completed = self._environment.run_cli(*command, prelude=prelude)
        if completed.returncode != 3:
            return completed, None
        error_match = _DISK_FULL_ERROR.search(completed.stderr)
        assert error_match, completed.stderr
        kinds = {"cache": "cache", ".errorbar": "run file", "baseline.json": "baseline", "": "report"}
        return completed, next(kind for word, kind in kinds.items() if word in error_match[0])


def run_full_disk_scenarios(directory, limit, rng, tries):
    """Return how often the write of each kind of file failed."""
    stopped = Counter()
    with FaultyEndpoint() as endpoint:
        disk = FullDiskScenario(directory, endpoint, limit)
        # Among the cases, in the baseline that follows them, and among the trials.
        offsets = [0, *(disk.content.index(b'{"kind":"%s"' % kind) for kind in (b"against", b"trial"))]
        offsets.append(len(disk.content))
        steps = [(disk.run_gate, 0, ())]
        for _ in range(tries):
            for low, high in itertools.pairwise(offsets):
                steps.append((disk.run_gate, rng.randrange(low, high), ("--no-cache",)))
            steps.append((disk.run_gate, rng.randrange(100_000), ()))
            steps.append((disk.set_baseline, rng.randrange(5_000), ()))
            steps.append(
                (disk.write_report, rng.randrange(5_000), (rng.choice(("r.json", "r.xml", "r.html")),))
            )
        for step, size, arguments in steps:
            with annotate_failure(f"{step.__name__} {arguments} with {size} bytes"):
                stopped[step(size, *arguments) or "none"] += 1
    return stopped


def _flip_bits(content, rng):
    changed = bytearray(content)
    for _ in range(rng.randint(1, 20)):
        changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
    return changed


def _overwrite_block(content, rng):
    start = rng.randrange(len(content))
    return content[:start] + rng.randbytes(512) + content[start + 512 :]


def _corrupt_answer(content, rng):
    index = rng.choice([match.start() for match in re.finditer(b"yes c", content)])
    return content[:index] + b"x" + content[index + 1 :]


CORRUPTIONS = {
    "truncated": lambda content, chance: content[: chance.randrange(len(content))],
    "garbage": lambda content, chance: chance.randbytes(len(content)),
    "a block overwritten": _overwrite_block,
    "bits flipped": _flip_bits,
    "one bit of an answer": _corrupt_answer,
}


def run_with_corrupt_cache(directory, rng, tries):
    """Return, per kind of corruption, the counts of rejected runs and of runs with correct totals."""
    outcomes = {name: Counter() for name in CORRUPTIONS}
    with FaultyEndpoint() as endpoint:
        environment = FaultEnvironment(directory, endpoint, CASES)
        expected = extract_totals(environment.run("--seed", 1), spending=False)
        cache = directory / ".errorbar/cache.sqlite"
        original = cache.read_bytes()
        for name in [*CORRUPTIONS] * tries:
            for path in directory.glob(".errorbar/cache.*"):
                path.unlink()
            cache.write_bytes(CORRUPTIONS[name](original, rng))
            with annotate_failure(name):
                completed = environment.run("--seed", 1)
                if refused := completed.returncode == 3:
                    assert (completed.stdout, "errorbar cache clear" in completed.stderr) == ("", True), (
                        completed.stderr
                    )
                else:
                    assert_same_totals(extract_totals(completed, spending=False), expected)
                outcomes[name]["refused" if refused else "right"] += 1
        assert environment.run_cli("cache", "clear").returncode == 0
        assert_same_totals(extract_totals(environment.run("--seed", 1), spending=False), expected)
    return outcomes


def run_with_shared_cache(directory, runs, cases):
    """Run pairs of identical runs concurrently on an empty cache, and return the entry count."""
    with FaultyEndpoint() as endpoint:
        environment, seeds = (
            FaultEnvironment(directory, endpoint, cases),
            [number // 2 for number in range(runs)],
        )
        processes = [
            environment.start_cli("run", "--format", "json", "--seed", seed, "-j", 32) for seed in seeds
        ]
        with ThreadPoolExecutor(runs) as pool:
            together = list(pool.map(wait_for_process, processes))
        assert sum(get_only_variant(completed)["provider"]["calls"] for completed in together) == len(
            endpoint.calls
        )
        for seed, completed in zip(seeds, together, strict=True):
            replayed = environment.run("--seed", seed, "--cache-only")
            assert get_only_variant(replayed)["replayed"] == cases
            assert _get_pass_counts(replayed) == _get_pass_counts(completed)
        entries = json.loads(environment.run_cli("cache", "stats", "--format", "json").stdout)["entries"]
    assert entries == len(set(seeds)) * cases
    return entries


def _get_pass_counts(completed):
    return [case["passed"] for case in get_only_variant(completed)["per_case"]]
