"""Validate a command line, run it to completion, and terminate its remaining processes."""

import asyncio
import contextlib
import errno
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from msgspec import Struct

from errorbar.processes import cleanup, reaper
from errorbar.processes.resources import (
    ResourceQuantity,
    enforce_memory_limit,
    reserve_cpus,
    set_thread_affinity,
)
from errorbar.provider_errors import MAX_RESPONSE_BYTES, ProviderError, format_error_excerpt
from errorbar.records.digest import compute_source_digest
from errorbar.truncation import KEY_CHARACTERS
from errorbar.user_code import run_in_thread

_STDERR_BYTES = 2000
_LINGER_S = 0.5
"""How long a program's children may keep its stdout open after it has exited."""


class ExecutionContext(Struct, frozen=True):
    """The working directory and environment of a process."""

    working_directory: Path
    env: Mapping[str, str]


class ProcessResult(Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str
    """Only the last `_STDERR_BYTES` bytes."""

    def describe_exit(self) -> str:
        output = self.stderr.strip() or format_error_excerpt(self.stdout)
        if self.exit_code >= 0:
            return f"exited with code {self.exit_code}: {output}"
        return f"died of signal {-self.exit_code} ({signal.strsignal(-self.exit_code)}): {output}"


async def run_process(
    argv: Sequence[str], stdin: bytes, context: ExecutionContext, ceiling: ResourceQuantity
) -> ProcessResult:
    with _spawn_process(argv, stdin, context, subprocess.PIPE, ceiling.cpus) as (process, tree):
        if not ceiling.memory_mb:
            return await _collect_output(process)
        memory_task = asyncio.create_task(enforce_memory_limit(tree, ceiling.memory_mb))
        try:
            result = await _collect_output(process)
        finally:
            memory_task.cancel()
        if memory_task.done():
            raise ProviderError(
                "crash",
                f"the command was killed for using {memory_task.result():.0f} MiB, "
                f"above its ceiling of {ceiling.memory_mb} (resources.ceiling.memory_mb)",
            )
        return result


async def run_keeping_children(
    argv: Sequence[str], stdin: bytes, context: ExecutionContext, exit_stack: contextlib.ExitStack
) -> ProcessResult:
    """Run `argv`, and keep its children alive after it exits, until `exit_stack` closes.

    The result's `stderr` holds both of its output streams.
    """
    with contextlib.ExitStack() as cleanup_stack:
        # A file, because nothing would read a pipe while its children keep writing.
        with _translate_spawn_errors(argv):
            log = cleanup_stack.enter_context(tempfile.TemporaryFile("a+b"))
        process, _ = cleanup_stack.enter_context(_spawn_process(argv, stdin, context, log.fileno(), None))
        exit_code = await run_in_thread(_wait_for_exit, process)
        exit_stack.enter_context(cleanup_stack.pop_all())
    offset = max(0, os.fstat(log.fileno()).st_size - _STDERR_BYTES)
    return ProcessResult(
        exit_code, "", _decode_output(os.pread(log.fileno(), _STDERR_BYTES, offset), _STDERR_BYTES)
    )


async def _collect_output(process: subprocess.Popen[bytes]) -> ProcessResult:
    assert process.stdout
    assert process.stderr
    stdout, stderr = _PipeReader(process.stdout), _PipeReader(process.stderr, tail_bytes=_STDERR_BYTES)
    exited = run_in_thread(_wait_for_exit, process)
    try:
        await asyncio.wait([exited, stdout.ended], return_when=asyncio.FIRST_COMPLETED)
        if len(stdout.data) <= MAX_RESPONSE_BYTES:
            await exited
            await asyncio.wait([stdout.ended, stderr.ended], timeout=_LINGER_S)
        if len(stdout.data) > MAX_RESPONSE_BYTES:
            raise ProviderError("bad_reply", f"the output is larger than {MAX_RESPONSE_BYTES >> 20} MiB")
        return ProcessResult(exited.result(), stdout.get_text(), stderr.get_text())
    finally:
        exited.cancel()
        stdout.stop()
        stderr.stop()


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    if not hasattr(os, "waitid"):
        return process.wait()
    # Left unreaped, so that no other process can get its id before its group is killed.
    status = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert status
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


@contextlib.contextmanager
def _spawn_process(
    argv: Sequence[str], stdin: bytes, context: ExecutionContext, output_fd: int, cpu_count: int | None
) -> Iterator[tuple[subprocess.Popen[bytes], cleanup.ProcessTree]]:
    marker, existing_processes = secrets.token_hex(8), cleanup.get_existing_processes()
    with reserve_cpus(cpu_count) as cpu_ids:
        # Not the loop's subprocess: uvloop gives the child sockets, on which /dev/stdin cannot be opened.
        with (
            _translate_spawn_errors(argv),
            tempfile.TemporaryFile() as stdin_file,
            set_thread_affinity(cpu_ids),
        ):
            stdin_file.write(stdin)
            stdin_file.seek(0)
            process = subprocess.Popen(
                argv,
                stdin=stdin_file,
                stdout=output_fd,
                stderr=output_fd,
                cwd=context.working_directory,
                env={**context.env, cleanup.MARKER_VARIABLE: marker},
                start_new_session=True,
            )
        tree = cleanup.ProcessTree(process.pid, marker, existing_processes)
        with reaper.register_cleanup(marker, process.pid):
            try:
                yield process, tree
            finally:
                tree.kill()
                # One that runs as another user cannot be killed, and is not waited for.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LINGER_S)
                for pipe in filter(None, (process.stdout, process.stderr)):
                    pipe.close()


@contextlib.contextmanager
def _translate_spawn_errors(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot start {argv[0]}: {error.strerror}"
        if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise ProviderError("unavailable", message, retry=True) from None
        raise ProviderError("blocked", message) from None


def _decode_output(data: bytes | bytearray, tail_bytes: int | None) -> str:
    text = data.decode(errors="replace")
    return "..." + text.lstrip(KEY_CHARACTERS) if len(data) == tail_bytes else text


class _PipeReader:
    """Reads a pipe until EOF or `MAX_RESPONSE_BYTES`, keeping only the last `tail_bytes` if that is set."""

    def __init__(self, file: IO[bytes], tail_bytes: int | None = None) -> None:
        self._file = file
        self._tail_bytes = tail_bytes
        self._loop = asyncio.get_running_loop()
        self.data = bytearray()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(file.fileno(), self._read_chunk)

    def _read_chunk(self) -> None:
        chunk = os.read(self._file.fileno(), 2**20)
        self.data += chunk
        if self._tail_bytes:
            del self.data[: -self._tail_bytes]
        if not chunk or len(self.data) > MAX_RESPONSE_BYTES:
            self._loop.remove_reader(self._file.fileno())
            self.ended.set_result(None)

    def get_text(self) -> str:
        return _decode_output(self.data, self._tail_bytes)

    def stop(self) -> None:
        self._loop.remove_reader(self._file.fileno())


_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")
MAX_SOURCE_BYTES = 64 * 2**20
"""A larger file among the arguments is a model or a data set, and too slow to digest."""


class CommandLine:
    """A validated command, with its `argv` and the digest of its script.

    Raises `ValueError` if `command` cannot run from `base_directory`. Set `use_absolute_paths` to run it from
    another directory.
    """

    def __init__(
        self, command: str | list[str], base_directory: Path, env: Mapping[str, str], use_absolute_paths: bool
    ) -> None:
        self.original_argv = _split_command(command)
        self.name = self.original_argv[0]
        executable = _find_executable(self.name, base_directory, env)
        script_index, self.digest = _find_script(self.original_argv, base_directory)
        self.argv = list(self.original_argv)
        if use_absolute_paths:
            if script_index:
                self.argv[script_index] = str(base_directory / self.argv[script_index])
            self.argv[0] = executable


def _split_command(command: str | list[str]) -> list[str]:
    try:
        argv = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise ValueError(f"cannot split the command into arguments: {error}.") from None
    if not argv:
        raise ValueError("the command is empty.")
    if "\0" in "".join(argv):
        raise ValueError("the command cannot contain NUL.")
    if _PLACEHOLDER.search(" ".join(argv)):
        raise ValueError("the command is not a template. The program gets the prompt and vars on stdin.")
    if isinstance(command, str) and {"|", "||", "&&", ">", ">>", "<", "2>&1"} & set(argv):
        raise ValueError("no shell runs the command. For pipes and redirection, write [sh, -c, '...'].")
    return argv


def _find_executable(program: str, base_directory: Path, env: Mapping[str, str]) -> str:
    if "/" not in program:
        path = os.pathsep.join(str(base_directory / entry) for entry in os.get_exec_path(env))
        if executable := shutil.which(program, path=path):
            return executable
        hint = (
            f" For the file beside the suite, write ./{program}."
            if _is_file(base_directory / program)
            else ""
        )
        raise ValueError(f"there is no program {program!r} on the PATH.{hint}")
    if not _is_file(base_directory / program):
        raise ValueError(f"there is no program {base_directory / program}.")
    if not os.access(base_directory / program, os.X_OK):
        raise ValueError(f"{program} is not executable. Run chmod +x on it, or name its interpreter.")
    return str(base_directory / program)


def _find_script(argv: list[str], base_directory: Path) -> tuple[int | None, str | None]:
    """Return the index and digest of the first file in `argv`, skipping an interpreter given by its path."""
    script_index = digest = None
    for index, argument in enumerate(argv):
        path = base_directory / argument
        if _is_file(path) and os.access(path, os.R_OK):
            if path.stat().st_size > MAX_SOURCE_BYTES:
                script_index = script_index or index
                continue
            source = path.read_bytes()
            script_index, digest = script_index or index, compute_source_digest(source)
            if index or source.startswith(b"#!"):
                break
    return script_index, digest


def _is_file(path: Path) -> bool:
    # Path.is_file raises for an argument that is too long to be a name, such as an inline script.
    return os.path.isfile(path)  # noqa: PTH113
