"""The JSON Lines messages between the client and a worker process."""

from typing import Self

import msgspec
from msgspec import Struct

from errorbar.provider_errors import ProviderError, ProviderErrorKind
from errorbar.records.exchange import Usage
from errorbar.records.run import TrialDetail, TrialResult
from errorbar.records.settings import RunOptions
from errorbar.store import CachedResponse


class _BaseMessage(Struct, frozen=True, tag=True):
    pass


class HandshakeMessage(_BaseMessage, frozen=True, tag="Hello"):
    """The handshake, which is a worker process's first message."""

    version: str


class LoadSuite(_BaseMessage, frozen=True):
    """Tells a worker process which suite to load, and the digests that it must match."""

    working_directory: str
    """The client's working directory. The other paths are relative to it."""
    suite: str
    options: RunOptions
    seed: int | None
    files: tuple[str, ...]
    digests: dict[str, str]
    """A digest of each input that affects the results, keyed by its name in error messages."""
    base_commit: str | None = None
    """The merge base of a run against git, which the worker exports from its own clone."""


class SuiteLoaded(_BaseMessage, frozen=True):
    error: str | None = None


class StartTrial(_BaseMessage, frozen=True):
    """Starts a trial."""

    variant: str
    case: str
    index: int
    previous_result: TrialResult | None
    """The error that this trial replaces, whose cost is carried over."""
    ungraded: TrialDetail | None


class WriteTrial(_BaseMessage, frozen=True):
    trial: TrialDetail


class TrialFinished(_BaseMessage, frozen=True):
    """Reports that a trial has finished. Its record is in the last `WriteTrial`."""

    cost_usd: float | None
    base_failure: str | None = None
    """Why no result of this worker's base process can be trusted."""


class RequestCall(_BaseMessage, frozen=True):
    """Requests a call to `suite.systems[system_index]`. Each `PermitGranted` allows one attempt."""

    system_index: int


class AcquireSlot(_BaseMessage, frozen=True):
    """Requests one of a system's concurrency slots, from a workspace's setup to its teardown."""

    system_index: int


class PermitGranted(_BaseMessage, frozen=True):
    pass


class CallCompleted(_BaseMessage, frozen=True):
    """Reports that a call has succeeded, or releases a slot."""

    usage: Usage | None = None
    cost_usd: float | None = 0.0
    model_calls: int | None = None
    rate_limited_calls: int = 0


class CallFailed(_BaseMessage, frozen=True):
    fault: ProviderErrorKind
    text: str
    retry: bool
    wait_s: float | None
    target_failed: bool
    model_calls: int | None = None
    rate_limited_calls: int = 0

    @classmethod
    def from_error(
        cls, error: ProviderError, text: str, model_calls: int | None = None, rate_limited_calls: int = 0
    ) -> Self:
        return cls(
            error.fault, text, error.retry, error.wait_s, error.target_failed, model_calls, rate_limited_calls
        )

    def to_error(self) -> ProviderError:
        return ProviderError(
            self.fault, self.text, retry=self.retry, wait_s=self.wait_s, target_failed=self.target_failed
        )


class CacheGet(_BaseMessage, frozen=True):
    key: bytes


class CacheResult(_BaseMessage, frozen=True):
    entry: CachedResponse | None


class CachePut(_BaseMessage, frozen=True):
    key: bytes
    entry: CachedResponse


ProtocolMessage = (
    HandshakeMessage
    | LoadSuite
    | SuiteLoaded
    | StartTrial
    | WriteTrial
    | TrialFinished
    | RequestCall
    | AcquireSlot
    | PermitGranted
    | CallCompleted
    | CallFailed
    | CacheGet
    | CacheResult
    | CachePut
)


class Envelope(Struct, frozen=True, array_like=True):
    message: ProtocolMessage
    trial_id: int = 0
    request_id: int = 0
    """Identifies the request, within the trial, that the message belongs to."""

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


_DECODER = msgspec.json.Decoder(Envelope)


class EnvelopeDecoder:
    """Decodes envelopes incrementally from a byte stream that may be split at any offset."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[Envelope]:
        complete_lines, separator, remainder = chunk.rpartition(b"\n")
        envelopes = []
        if separator:
            envelopes, self._buffer = _DECODER.decode_lines(self._buffer + complete_lines), bytearray()
        self._buffer += remainder
        return envelopes
