"""The memory and CPU floor and ceiling of a command, and detection of the host's available resources."""

import asyncio
import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from errorbar.processes.cleanup import ProcessTree, read_proc_file

_POLL_INTERVAL_S = 0.05
_RSS_PATTERN = re.compile(rb"^VmRSS:\s+(\d+)", re.MULTILINE)
_PSS_PATTERN = re.compile(rb"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)

_process_counts_by_cpu: Counter[int] = Counter()
"""How many running programs are pinned to each CPU."""


class ResourceQuantity(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    memory_mb: Annotated[int, Meta(ge=1, description="In MiB.")] | None = None
    cpus: Annotated[int, Meta(ge=1)] | None = None

    def __bool__(self) -> bool:
        return bool(self.memory_mb or self.cpus)

    def __str__(self) -> str:
        parts = {"cpus": self.cpus, "memory_mb": self.memory_mb}
        return ", ".join(f"{name} {value}" for name, value in parts.items() if value) or "none"


class Resources(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The minimum and maximum resources of one trial."""

    floor: ResourceQuantity = ResourceQuantity()
    ceiling: ResourceQuantity = ResourceQuantity()

    def validate(self) -> None:
        for name in ResourceQuantity.__struct_fields__:
            minimum, maximum = getattr(self.floor, name), getattr(self.ceiling, name)
            if minimum and maximum and minimum > maximum:
                raise ValueError(f"the floor's {name} ({minimum}) is above the ceiling's ({maximum}).")
        if self.ceiling and not (sys.platform == "linux" and read_proc_file(os.getpid(), "status")):
            raise ValueError(
                "a resource ceiling can be enforced only on Linux, with /proc. "
                "Remove it, or run errorbar in a container."
            )

    def validate_host(self) -> None:
        for name, get_available in (("memory_mb", get_available_memory_mb), ("cpus", get_available_cpus)):
            if (minimum := getattr(self.floor, name)) and (available := get_available()) < minimum:
                raise ValueError(
                    f"the resource floor is {name} {minimum}, and this machine has {available:g}. "
                    "Use a larger one, or lower the floor."
                )

    def lower_ceiling_to_floor(self) -> Resources | None:
        """Return a copy whose ceiling is the floor, or `None` unless both are set."""
        if not (self.floor and self.ceiling):
            return None
        lowered = ResourceQuantity(
            memory_mb=self.floor.memory_mb or self.ceiling.memory_mb,
            cpus=self.floor.cpus or self.ceiling.cpus,
        )
        return Resources(floor=self.floor, ceiling=lowered)


@contextlib.contextmanager
def reserve_cpus(count: int | None) -> Iterator[list[int]]:
    """Reserve the `count` least used CPUs, so that trials share a CPU only when there are too few."""
    cpu_ids = []
    if count and sys.platform == "linux":
        cpu_ids = sorted(os.sched_getaffinity(0), key=_process_counts_by_cpu.__getitem__)[:count]
    _process_counts_by_cpu.update(cpu_ids)
    try:
        yield cpu_ids
    finally:
        _process_counts_by_cpu.subtract(cpu_ids)


@contextlib.contextmanager
def set_thread_affinity(cpus: list[int]) -> Iterator[None]:
    """Pin this thread to `cpus` inside the block, so that a child inherits them before it runs code."""
    if cpus and sys.platform == "linux":
        previous_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, previous_cpus)
    else:
        yield


async def enforce_memory_limit(tree: ProcessTree, memory_mb: int) -> float:
    """Kill `tree` once it uses more than `memory_mb`, and return its usage in MiB.

    An rlimit would apply to each process separately, and count virtual memory that Node and the JVM only
    reserve.
    """
    while True:
        await asyncio.sleep(_POLL_INTERVAL_S)
        rss_by_pid = {pid: _read_memory_mb(_RSS_PATTERN, pid, "status") or 0 for pid in tree.list_pids()}
        if sum(rss_by_pid.values()) <= memory_mb:
            continue
        # PSS is slower to read, but counts a shared page once and excludes mapped files.
        pss_by_pid = {pid: _read_memory_mb(_PSS_PATTERN, pid, "smaps_rollup") for pid in rss_by_pid}
        total_mb = sum(
            (_read_memory_mb(_RSS_PATTERN, pid, "status") or 0) if pss_mb is None else pss_mb
            for pid, pss_mb in pss_by_pid.items()
        )
        if total_mb > memory_mb:
            tree.kill()
            return total_mb


def _read_memory_mb(pattern: re.Pattern[bytes], pid: int, name: str) -> float | None:
    matches = pattern.findall(read_proc_file(pid, name))
    return sum(map(int, matches)) / 1024 if matches else None


def get_available_memory_mb(proc: Path = Path("/proc/self")) -> float:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _iter_cgroup_directories("memory", proc):
        limits += _read_integers(group / "memory.max") + _read_integers(group / "memory.limit_in_bytes")
    return min(limits) / 2**20


def get_available_cpus(proc: Path = Path("/proc/self")) -> float:
    limits: list[float] = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _iter_cgroup_directories("cpu", proc):
        quota_and_period = _read_integers(group / "cpu.max") or (
            _read_integers(group / "cpu.cfs_quota_us") + _read_integers(group / "cpu.cfs_period_us")
        )
        if len(quota_and_period) == 2:
            limits.append(quota_and_period[0] / quota_and_period[1])
    return min(limits)


def _iter_cgroup_directories(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the directories of this process's v1 or v2 cgroup and its ancestors, whose limits also apply."""
    paths: dict[str, Path] = {}
    for line in _read_text(proc / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys(names.split(","), Path(path))
    for line in _read_text(proc / "mountinfo").splitlines():
        fields = line.split()
        root, mount, filesystem_type, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if filesystem_type == "cgroup2" or (filesystem_type == "cgroup" and controller in options):
            group_path = paths.get("" if filesystem_type == "cgroup2" else controller, Path(root))
            relative_path = group_path.relative_to(root) if group_path.is_relative_to(root) else Path()
            yield from (mount / part for part in (relative_path, *relative_path.parents))


def _read_integers(path: Path) -> list[int]:
    """Return the integers in the file `path`, omitting `max` and -1, which mean no limit."""
    return [int(word) for word in _read_text(path).split() if word.isdecimal()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
