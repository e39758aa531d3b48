"""Connect to the `--scheduler` cluster, and verify that its workers have the client's code and settings."""

import asyncio
import contextlib
import hashlib
import importlib.util
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis.formatting import format_count
from errorbar.engine import RunMonitor
from errorbar.errors import InputError, format_install_hint
from errorbar.operations.git_gate import add_base_variants
from errorbar.operations.preparation import RunContext
from errorbar.operations.resuming import get_identifying_settings
from errorbar.provider_errors import replace_surrogates
from errorbar.records.digest import compute_digest, compute_source_digest, encode_canonical_json
from errorbar.store.baselines import BASELINE_SUFFIX
from errorbar.store.ledger import LEDGER_SUFFIX
from errorbar.suite import LoadedSuite
from errorbar.user_code import CALLABLE_REGISTRY
from errorbar.version import VERSION
lazy from errorbar.engine.cluster.dispatch import ClusterSession
lazy from errorbar.engine.cluster.protocol import LoadSuite
lazy from errorbar.engine.cluster.worker_pool import WorkerPool
lazy from errorbar.engine.schedule import create_loop_runner
lazy from errorbar.operations.base_system import BaseSystem


@contextlib.contextmanager
def connect_cluster(
    run_context: RunContext, base: BaseSystem | None, monitor: RunMonitor
) -> Iterator[ClusterSession | None]:
    """Yield the connected cluster, or `None` for a local run.

    Raise `InputError` if there are no workers, or if a worker's fingerprint differs from the client's.
    """
    if (address := run_context.options.scheduler) is None:
        yield None
        return
    if importlib.util.find_spec("distributed") is None:
        raise InputError(f"--scheduler needs Dask. {format_install_hint('cluster')}")
    worker_pool = WorkerPool(
        address,
        "errorbar.operations.worker_main",
        compute_exact_version(),
        _build_load_request(run_context, base),
        monitor.on_notice,
    )
    monitor.on_notice(f"Waiting for the workers of {address}.")
    with create_loop_runner() as loop:
        try:
            loop.run(_wait_for_workers(worker_pool, monitor))
            worker_count, concurrency = len(worker_pool.ready_workers), run_context.suite.concurrency
            notice = f"Running on {format_count(worker_count, 'worker')}."
            if concurrency < worker_count:
                notice += f" Only {concurrency} trials run at once; raise -j to use them all."
            monitor.on_notice(notice)
            yield ClusterSession(worker_pool, loop)
        finally:
            loop.run(worker_pool.stop())


async def _wait_for_workers(worker_pool: WorkerPool, monitor: RunMonitor) -> None:
    """Wait for workers to connect. An interrupt cancels the wait with `CancelledError`."""
    join_task = asyncio.create_task(worker_pool.connect())
    monitor.cancel = lambda: join_task.get_loop().call_soon_threadsafe(join_task.cancel)
    try:
        if monitor.interrupted:
            join_task.cancel()
        await join_task
    finally:
        monitor.cancel = None


def _build_load_request(run_context: RunContext, base: BaseSystem | None) -> LoadSuite:
    suite, options = run_context.suite, run_context.options
    if not suite.path.is_file():
        raise InputError("--scheduler: workers load the suite from its file, and this suite has none.")
    if (callables := CALLABLE_REGISTRY.get()) and callables.by_reference:
        raise InputError(
            "scheduler: a function that is passed as an object is not sent to a worker. "
            "Put it in a file, and name it there or in `use`, as in 'python:app.py:answer'."
        )
    for spec in filter(None, (*options.use, options.grader, options.embedder)):
        if suite.secrets.redact_text(spec) != spec:
            raise InputError(
                f"--scheduler: {suite.secrets.redact_text(spec)} holds a secret, "
                "and none is sent to a worker. "
                "Write it as ${NAME}, in single quotes, and set NAME on the workers."
            )
    files = list_code_files(suite.path)
    return LoadSuite(
        working_directory=str(Path.cwd()),
        suite=os.path.relpath(suite.path),
        options=replace(
            options,
            scheduler=None,
            shard=None,
            outputs=options.outputs and os.path.relpath(suite.path.parent / options.outputs),
        ),
        seed=suite.seed,
        files=files,
        digests=compute_worker_fingerprint(add_base_variants(suite, base), files),
        base_commit=base.commit if base else None,
    )


_SOURCE_SUFFIXES = (".py", ".js", ".cjs", ".mjs", ".ts", ".sh", ".rb", ".j2", ".jinja")
_IGNORED_DIRECTORIES = ("node_modules", "__pycache__", "site-packages")
_MAX_TEXT_BYTES = 2**24


def compute_exact_version() -> str:
    """Return the version with a source digest, since two checkouts can share a version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{VERSION} ({compute_source_digest(b''.join(map(Path.read_bytes, sources)))[:8]})"


def list_code_files(suite: Path) -> tuple[str, ...]:
    """List git-tracked files and untracked source files beside `suite`, relative to the working directory."""
    suite_directory = suite.parent.resolve()
    files = _list_git_files(suite_directory, "--recurse-submodules", "--", ":/")
    if suite_directory / suite.name in files:
        files += [
            file
            for file in _list_git_files(suite_directory, "--others", "--exclude-standard")
            if file.suffix in _SOURCE_SUFFIXES
        ]
    else:
        files += _walk_source_files(suite_directory)
    generated_suffixes = (BASELINE_SUFFIX, LEDGER_SUFFIX)
    # Container images often omit .gitignore, .github and similar paths, which no system reads.
    files = [file for file in files if "/.git" not in f"/{os.path.relpath(file)}"]
    return tuple(
        sorted(
            {
                replace_surrogates(os.path.relpath(file))
                for file in files
                if not file.name.endswith(generated_suffixes)
            }
        )
    )


def _list_git_files(directory: Path, *arguments: str) -> list[Path]:
    try:
        names = subprocess.check_output(
            ["git", "ls-files", "-z", *arguments], cwd=directory, stderr=subprocess.DEVNULL
        )
    except OSError, subprocess.SubprocessError:
        return []
    return [directory / os.fsdecode(name) for name in names.split(b"\0") if name]


def _walk_source_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [
            name
            for name in subdirectories
            if name[0] != "."
            and name not in _IGNORED_DIRECTORIES
            and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, name) for name in names if name.endswith(_SOURCE_SUFFIXES))


def compute_worker_fingerprint(suite: LoadedSuite, files: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file and suite setting that must match between the client and its workers."""
    components: dict[str, Any] = {
        "the cases": [(case.id, case.fingerprint) for case in suite.all_cases],
        "the gate": suite.gate,
        "the providers": [system.id for system in suite.systems],
    }
    settings = {
        variant.name: get_identifying_settings(variant.info.config) | variant.info.harness
        for variant in suite.variants
    }
    settings |= {f"the {role}": judge.config | judge.harness for role, judge in suite.judges.items()}
    components |= {
        f"{key!r} of {name}": value for name, config in settings.items() for key, value in config.items()
    }
    components |= {f"the price of {system.id}": system.provider.price for system in suite.systems}
    return {name: _hash_file(Path(name)) for name in files} | {
        name: compute_digest(encode_canonical_json(value)) for name, value in components.items()
    }


def _hash_file(file: Path) -> str:
    with contextlib.suppress(OSError):
        if file.stat().st_size <= _MAX_TEXT_BYTES:
            return compute_source_digest(file.read_bytes())
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    return "missing"
