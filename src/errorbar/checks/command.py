"""Grade with a subprocess that reads and writes JSON: the `exec` check and its protocol."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from errorbar.checks.base import CheckError, Grade, Program, TimeoutSeconds, UnitInterval
from errorbar.checks.return_values import convert_return_value, serialize_answer
from errorbar.parsing.quoting import format_json_excerpt, quote_text
from errorbar.parsing.text_values import parse_json
from errorbar.processes import process
from errorbar.processes import process as program
from errorbar.processes.resources import ResourceQuantity
from errorbar.provider_errors import ProviderError
from errorbar.records.digest import compute_source_digest
from errorbar.records.exchange import Answer
from errorbar.truncation import truncate_text

_OUTPUT_HINT = "Print true, false, a number from 0 to 1, or an object with `pass` or `score`"


class ExecCheck(Program, kw_only=True):
    """Run `command` with the answer as JSON on stdin, and read the verdict or score from its stdout."""

    kind = "exec"
    command: str | list[str]
    config: dict[str, Any] = field(default_factory=dict)
    threshold: UnitInterval = 0.5
    timeout_s: TimeoutSeconds = 60

    def setup(self, suite_directory: Path) -> None:
        self._suite_directory = suite_directory.absolute()
        self._argv = program.CommandLine(
            self.command, self._suite_directory, os.environ, use_absolute_paths=False
        ).argv
        self._display_name = truncate_text(shlex.join(self._argv), 80)
        name = self._argv[0]
        # An absolute path is assumed to name an interpreter, whose digest would differ between machines.
        is_relative_path = "/" in name and not Path(name).is_absolute()
        digests = [_compute_file_digest(self._suite_directory / argument) for argument in self._argv[1:]]
        executable_digest = (
            _compute_file_digest(
                self._suite_directory / name, scripts_only=not is_relative_path or any(digests)
            )
            if "/" in name
            else None
        )
        self._digests = list(filter(None, [executable_digest, *digests]))

    def resolved(self) -> dict[str, Any]:
        return {"code": self._digests}

    async def grade(self, answer: Answer) -> Grade:
        payload = serialize_answer(answer) | {"config": self.config}
        stdout_value = await run_json_command(
            self._argv, payload, self._suite_directory, self.timeout_s, self._display_name
        )
        try:
            return convert_return_value(stdout_value, self._display_name, self.threshold)
        except (ValueError, msgspec.ValidationError) as error:
            raise CheckError(
                f"{self._display_name} printed {format_json_excerpt(stdout_value)}: {error}. {_OUTPUT_HINT}."
            ) from None

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected {self._display_name} not to pass"


def _compute_file_digest(path: Path, scripts_only: bool = False) -> str | None:
    """Return the digest of `path`, or `None` if it is not a file or is too large to be source code."""
    try:
        status = path.stat()
        if path.is_file() and status.st_size <= program.MAX_SOURCE_BYTES:
            return _read_file_digest(path, scripts_only, (status.st_mtime_ns, status.st_size))
    except OSError:
        pass
    return None


@lru_cache(maxsize=256)
def _read_file_digest(path: Path, scripts_only: bool, file_signature: tuple[int, int]) -> str | None:
    source = path.read_bytes()
    return None if scripts_only and not source.startswith(b"#!") else compute_source_digest(source)


async def run_json_command(
    argv: Sequence[str], payload: Any, working_directory: Path, timeout_s: float, display_name: str
) -> Any:
    """Run `argv` with `payload` as JSON on stdin, and return the JSON value on its stdout.

    Raise `CheckError` on a timeout, a nonzero exit code, or stdout that is not exactly one JSON value.
    """
    stdin = msgspec.json.encode(payload) + b"\n"
    try:
        async with asyncio.timeout(timeout_s):
            result = await process.run_process(
                argv, stdin, process.ExecutionContext(working_directory, os.environ), ResourceQuantity()
            )
    except TimeoutError:
        raise CheckError(f"{display_name} ran for over {timeout_s:g} s; see `timeout_s`") from None
    except ProviderError as error:
        raise CheckError(f"{display_name}: {error}") from None
    if result.exit_code:
        hint = "" if result.stderr.strip() else ". It must exit with 0, even to report a failure"
        raise CheckError(f"{display_name} {result.describe_exit()}{hint}")
    try:
        return parse_json(result.stdout)
    except ValueError:
        raise CheckError(
            f"{display_name} printed {quote_text(result.stdout)}, and not one JSON value"
        ) from None
