"""Run the errorbar CLI as a subprocess."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workflow

# As with the `errorbar` script, -P prevents a user's `click.py` from shadowing a library.
_ERRORBAR_COMMAND = (sys.executable, "-P", "-m", "errorbar")
_POLL_INTERVAL_S = 0.02


class RenderError(Exception):
    """`errorbar report` failed. The message is its stderr."""


def render_report(run_file: Path, output_format: str) -> bytes:
    result = subprocess.run(
        [*_ERRORBAR_COMMAND, "report", str(run_file), f"--format={output_format}"], capture_output=True
    )
    if result.returncode:
        raise RenderError(result.stderr.decode(errors="replace"))
    return result.stdout


def run_errorbar(*arguments: str) -> tuple[int, str]:
    """Run errorbar and stream its output to the log. Return its shell-style exit code and the output."""
    command = [*_ERRORBAR_COMMAND, *arguments]
    # Use a file, since a background process that user code starts would keep a pipe open.
    with (
        tempfile.NamedTemporaryFile("ab") as output_file,
        Path(output_file.name).open("rb") as output_reader,
        workflow.suspend_workflow_commands() as log,
    ):
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output_file, stderr=output_file)
        # The runner signals only the step's first process when a job is cancelled.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda received, _: process.send_signal(received))
        while process.poll() is None:
            log(output_reader.read())
            time.sleep(_POLL_INTERVAL_S)
        log(output_reader.read())
        output_reader.seek(0)
        code = process.returncode
        return code if code >= 0 else 128 - code, output_reader.read().decode(errors="replace")
