"""Progress counts, callbacks and cancellation for a run."""

from collections.abc import Callable

from errorbar.records.run import TrialResult


class RunMonitor:
    """A run's progress, which the engine updates. Another thread may read it and call `interrupt`."""

    def __init__(self) -> None:
        self.planned_count = 0
        self.passed = 0
        self.failed = 0
        self.errored = 0
        self.replayed = 0
        self.interrupted = False
        self.cancel: Callable[[], object] | None = None

    @property
    def completed_count(self) -> int:
        return self.passed + self.failed + self.errored

    def record_trial(self, trial: TrialResult) -> None:
        if trial.outcome == "pass":
            self.passed += 1
        elif trial.outcome == "fail":
            self.failed += 1
        else:
            self.errored += 1
        self.replayed += trial.replayed

    def interrupt(self) -> None:
        """Cancel the calls in flight and start no more. The run stays resumable."""
        self.interrupted = True
        if self.cancel:
            self.cancel()

    def on_run_start(self, run_id: str) -> None:
        """Handle the start of the run `run_id`, after its file is written and before any call."""

    def on_retry_wait(self, provider: str, wait_s: float, cause: str) -> None:
        """Handle a call to `provider` that failed with `cause` and will be retried after `wait_s`."""

    def on_notice(self, message: str) -> None:
        """Handle a `message` that the user should see before the report."""
