"""Send trials from xdist workers to the controller, and the gate's further rounds to the workers.

xdist's schedulers run each test once. A worker that has finished therefore waits on a separate channel and
reruns the tests that it ran first, which keeps each test group on one worker.
"""

import contextlib
import functools
import threading
from typing import Any

lazy from errorbar.pytest_plugin.base_tests import BaseTests
lazy from errorbar.pytest_plugin.recorder import SessionRecorder
lazy from errorbar.pytest_plugin.trial_runner import TrialRound


class RecorderProxy:
    """A worker's proxy for the recorder on the xdist controller."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def add_trial(self, trial: dict[str, Any]) -> None:
        self._channel.send(("trial", trial))

    def exclude_case(self, case: str) -> None:
        self._channel.send(("excluded", case))

    def add_error(self, message: str) -> None:
        self._channel.send(("error", message))

    def get_base_tests(self) -> BaseTests:
        self._channel.send(("base", None))
        return BaseTests.deserialize(self._channel.receive())

    def invalidate_base(self, reason: str) -> None:
        self._channel.send(("invalid base", reason))

    def get_next_round(self) -> TrialRound:
        try:
            self._channel.send(("idle", None))
            return list(self._channel.receive())
        except EOFError, OSError:  # The controller has stopped.
            return []


class XdistCoordinator:
    """The controller's side of the worker channels.

    Messages arrive on execnet's threads, in order with xdist's events.
    """

    def __init__(self) -> None:
        self.collected: dict[str, Any] | None = None
        self.recorder: SessionRecorder | None = None
        self._lock = threading.RLock()
        self._busy_channels: set[Any] = set()
        self._idle_channels: set[Any] = set()
        self._channel_by_case: dict[str, Any] = {}

    def connect(self, node: Any) -> Any:
        channel = node.gateway.newchannel()
        with self._lock:
            self._busy_channels.add(channel)
        channel.setcallback(
            functools.partial(self._receive_message, channel), endmarker=("disconnected", None)
        )
        return channel

    def disconnect(self, channel: Any) -> None:
        """Remove the `channel` of a worker that has finished or crashed."""
        self._receive_message(channel, ("disconnected", None))

    def _receive_message(self, channel: Any, message: tuple[str, Any]) -> None:
        with self._lock:
            try:
                self._handle_message(channel, *message)
            except Exception as error:
                # An exception on this thread would be lost, and the workers would block forever.
                if self.recorder:
                    self.recorder.add_error(f"The run could not be recorded: {error}")
                self._send_rounds({idle: [] for idle in self._idle_channels})

    def _handle_message(self, channel: Any, kind: str, content: Any) -> None:
        if kind == "collected":
            self.collected = self.collected or content
        elif kind in ("idle", "disconnected"):
            self._busy_channels.discard(channel)
            (self._idle_channels.add if kind == "idle" else self._idle_channels.discard)(channel)
            if self._idle_channels and not self._busy_channels:
                self._dispatch_round()
        elif self.recorder and kind == "trial":
            self._channel_by_case[content["case"]] = channel
            self.recorder.add_trial(content)
        elif self.recorder and kind == "excluded":
            self.recorder.exclude_case(content)
        elif self.recorder and kind == "error":
            self.recorder.add_error(content)
        elif self.recorder and kind == "base":
            channel.send(self.recorder.get_base_tests().serialize())
        elif self.recorder and kind == "invalid base":
            self.recorder.invalidate_base(content)

    def _dispatch_round(self) -> None:
        """Send each idle worker its part of the next round, or an empty round if the gate has finished."""
        rounds_by_channel: dict[Any, TrialRound] = {}
        for case, indexes, base_indexes in self.recorder.get_next_round() if self.recorder else []:
            # Reassign the tests of a disconnected worker to an idle one.
            owner = (
                self._channel_by_case[case]
                if self._channel_by_case[case] in self._idle_channels
                else next(iter(self._idle_channels))
            )
            rounds_by_channel.setdefault(owner, []).append((case, indexes, base_indexes))
        self._send_rounds(rounds_by_channel or {idle: [] for idle in self._idle_channels})

    def _send_rounds(self, rounds_by_channel: dict[Any, TrialRound]) -> None:
        for channel, trial_round in rounds_by_channel.items():
            self._idle_channels.discard(channel)
            if trial_round:
                self._busy_channels.add(channel)
            with contextlib.suppress(OSError):
                channel.send(trial_round)
