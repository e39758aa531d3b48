"""Write workflow commands and outputs, escaped so that text cannot inject a command or an output."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path


def write_log(data: bytes) -> None:
    # Always stdout: the runner does not preserve the order of stdout and stderr.
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def write_annotation(level: str, message: str) -> None:
    """Write `message` as a workflow annotation. `level` is `error` or `warning`."""
    escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    write_log(f"::{level} title=errorbar::{escaped}\n".encode(errors="replace"))


@contextlib.contextmanager
def suspend_workflow_commands() -> Iterator[Callable[[bytes], None]]:
    """Disable workflow commands, and yield a log function that lets only `::add-mask::` take effect."""
    token, buffer = secrets.token_hex(16), bytearray()

    def log_lines(data: bytes) -> None:
        nonlocal token
        buffer.extend(data)
        end = buffer.rfind(b"\n") + 1
        for line in buffer[:end].splitlines(keepends=True):
            if line.lstrip().startswith(b"::add-mask::"):
                # The runner may print a used token, so generate a new one.
                previous_token, token = token, secrets.token_hex(16)
                write_log(
                    f"\n::{previous_token}::\n".encode()
                    + line.strip()
                    + f"\n::stop-commands::{token}\n".encode()
                )
            else:
                write_log(bytes(line))
        del buffer[:end]

    write_log(f"::stop-commands::{token}\n".encode())
    try:
        yield log_lines
    finally:
        log_lines(b"\n")
        write_log(f"::{token}::\n".encode())


def set_outputs(outputs: Mapping[str, object]) -> None:
    delimiter = secrets.token_hex(16)
    blocks = (
        f"{name}<<{delimiter}\n{'' if value is None else value}\n{delimiter}\n"
        for name, value in outputs.items()
    )
    _append_to_runner_file("GITHUB_OUTPUT", "".join(blocks))


def add_to_summary(markdown: str) -> None:
    _append_to_runner_file("GITHUB_STEP_SUMMARY", markdown + "\n")


def _append_to_runner_file(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)
