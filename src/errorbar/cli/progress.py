"""Display a run's progress on stderr, and shut down gracefully on Ctrl-C."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import click

from errorbar.cli.output import EXIT_INTERRUPTED
from errorbar.escaping import escape_commands
from errorbar.operations import RunMonitor
from errorbar.reports import format_single_line

_REDRAW_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ProgressDisplay(RunMonitor):
    """A status line that is redrawn on a terminal, or written to a log every `_LOG_INTERVAL_S` seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()
        self._retry_wait = (0.0, "")
        self._wait_logged_at = -_LOG_INTERVAL_S
        self._finished = threading.Event()
        self._refresh_thread = threading.Thread(target=self._run_refresh_loop, daemon=True)
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Restore the signal handlers and stop the refresh thread when the context exits."""
        with self._cleanup:
            yield

    def on_run_start(self, run_id: str) -> None:
        # A baseline update can have several runs.
        if self._refresh_thread.is_alive():
            return
        for signal_number in _STOP_SIGNALS:
            # Keep SIGHUP ignored if `nohup` ignored it.
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                self._cleanup.callback(
                    signal.signal, signal_number, signal.signal(signal_number, self._handle_signal)
                )
        self._refresh_thread.start()
        self._cleanup.callback(self._stop_refresh_thread)

    def on_retry_wait(self, provider: str, wait_s: float, cause: str) -> None:
        now = time.monotonic()
        self._retry_wait = max(self._retry_wait, (now + wait_s, f"{provider}: {cause}"))
        if not self._is_terminal and now - self._wait_logged_at >= _LOG_INTERVAL_S:
            self._wait_logged_at = now
            self.on_notice(f"Waiting {wait_s:.1f} s to retry {provider}: {cause}")

    def on_notice(self, message: str) -> None:
        self._write_stderr(format_single_line(message, 500) + "\n")

    def _handle_signal(self, *_: object) -> None:
        if self.interrupted:
            os._exit(EXIT_INTERRUPTED)
        self.interrupt()
        # Bypass sys.stderr, whose lock the interrupted code may hold.
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping. Finished trials are saved. Press Ctrl-C again to quit at once.\n")

    def _run_refresh_loop(self) -> None:
        while not self._finished.wait(_REDRAW_INTERVAL_S if self._is_terminal else _LOG_INTERVAL_S):
            if self._is_terminal:
                self._write_stderr(
                    format_single_line(self._format_status(), (os.get_terminal_size(2).columns or 80) - 1)
                )
            else:
                self.on_notice(self._format_status())

    def _stop_refresh_thread(self) -> None:
        self._finished.set()
        self._refresh_thread.join()
        self._write_stderr("")

    def _format_status(self) -> str:
        status = f"{self.completed_count:,}/{self.planned_count:,} trials: "
        status += f"{self.passed:,} passed, {self.failed:,} failed"
        if self.errored:
            status += f", {self.errored:,} errored"
        if self.replayed:
            status += f", {self.replayed:,} replayed"
        retry_at, cause = self._retry_wait
        remaining_s = retry_at - time.monotonic()
        return f"{status} · waiting {remaining_s:.0f} s to retry {cause}" if remaining_s > 0 else status

    def _write_stderr(self, text: str) -> None:
        text = escape_commands(text)
        with contextlib.suppress(OSError):
            click.echo(f"\r\x1b[K{text}" if self._is_terminal else text, err=True, nl=False)
