"""The recorded model calls of a trial, and the record of what a head trial replayed from them."""

from typing import Literal

from msgspec import Struct

from errorbar.records.exchange import Response
from errorbar.records.trial_history import TrialScore


class RecordedResponse(Struct, frozen=True, omit_defaults=True):
    status: int
    headers: dict[str, str]
    body: bytes
    """Without any content encoding."""
    latency_ms: float
    """The time from the request to the last byte of `body`."""
    arrivals: tuple[tuple[int, float], ...] = ()
    """For a stream: lengths of `body` that had arrived before its end, each with its milliseconds."""
    is_partial: bool = False
    """Whether the app closed the response before its end, so that `body` is only a prefix."""


class RecordedCall(Struct, frozen=True):
    key: str
    """A digest of everything in the request that can affect the response."""
    request: str
    """The request as text, without credentials. It serves only to describe a miss."""
    response: RecordedResponse


class TrialRecording(Struct, frozen=True, kw_only=True):
    """The responses that one trial received, for another trial of the same case to replay."""

    calls: tuple[RecordedCall, ...]
    """The successful model calls and the errors that preceded one, in the order of their requests."""
    judge_responses: tuple[tuple[str, Response], ...]
    """Each with the digest of its request."""
    answer_digest: str
    recorded_s: float
    """The Unix time of the oldest response."""


class ReplayMiss(Struct, frozen=True):
    """Excerpts of two requests around their first difference."""

    base: str
    head: str


class TrialReplay(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a head trial replayed from its source, which is a trial of the base."""

    source: Literal["base", "history"]
    source_index: int
    """The index of the base trial in this run, or of the trial in the case's replay pool."""
    source_grade: TrialScore | None = None
    """For a source in the history: its grade under this run's checks."""
    calls: int = 0
    """The model calls that were replayed."""
    live_calls: int = 0
    is_identical: bool = False
    """Whether every model call was replayed, and the answer and its grade equal those of the source."""
    miss: ReplayMiss | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the trial has responses from an earlier run, so that it cannot support a regression."""
        return self.source == "history" and self.calls > 0
