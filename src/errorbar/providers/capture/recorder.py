"""Record the model calls of a trial, whichever transport carries them.

An interceptor calls `start_call`, and passes the response's bytes to the `PendingCall` as the app reads them.
"""

import asyncio
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from errorbar.providers.capture.content_encoding import decompress_body
from errorbar.providers.capture.pending_call import CallOwner, PendingCall
from errorbar.providers.credentials import MIN_CREDENTIAL_LENGTH, extract_credentials, is_credential
from errorbar.providers.replay_session import current_replay
from errorbar.records.trace import ModelCall, TraceMessage
lazy from errorbar.providers.capture import wire_formats

# A thread that has delivered its result may still be about to exit.
_THREAD_EXIT_TIMEOUT_S = 0.05


class Scope(Struct, frozen=True):
    """The recorder of the running code, and the threads and tasks that the trial started to reach it."""

    recorder: CallRecorder | None
    """`None` for code that is known not to be the system under test, such as a check."""
    owners: tuple[CallOwner, ...] = ()

    def add_owner(self, owner: CallOwner) -> Scope:
        """Return this scope with `owner`, and without finished tasks."""
        owners = (other for other in self.owners if isinstance(other, threading.Thread) or not other.done())
        return Scope(self.recorder, (*owners, owner))


SCOPE: ContextVar[Scope | None] = ContextVar("capture_scope", default=None)
OUTSIDE_SYSTEM = Scope(None)
CAPTURE_DISABLED = Scope(None)
"""The scope of requests that are neither recorded nor counted. It is compared by identity."""


class Recording(Struct, frozen=True, kw_only=True):
    """The result of a `CallRecorder`. It can be sent to another process."""

    trace: tuple[ModelCall, ...] = ()
    unattributed: tuple[ModelCall, ...] = ()
    """The calls of the sending process that belong to no trial."""
    may_miss_calls: bool = False
    """Whether an unattributed call may have been made for this trial."""
    may_miss_tool_calls: bool = False
    credentials: frozenset[str] = frozenset()
    """The secrets in the requests' headers and URLs, to be redacted wherever they are echoed."""

    def __add__(self, other: Recording) -> Recording:
        return Recording(
            trace=self.trace + other.trace,
            unattributed=self.unattributed + other.unattributed,
            may_miss_calls=self.may_miss_calls or other.may_miss_calls,
            may_miss_tool_calls=self.may_miss_tool_calls or other.may_miss_tool_calls,
            credentials=self.credentials | other.credentials,
        )


NO_RECORDING = Recording()


class CallRecorder:
    """Collects the model calls of one call to the system under test. Use it as a context manager.

    A thread or task that the system starts inherits the recorder. One that outlives the call, or that passes
    a result to another trial, may serve other trials too. Its calls and its descendants' are unattributed.
    """

    def __init__(self, *, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self.recording = NO_RECORDING
        """Complete after the exit. A provider that records in another process adds that `Recording`."""
        self.replay_session = current_replay.get()
        self._calls: list[PendingCall] = []
        self._texts: dict[str, str] = {}
        self._credentials: set[str] = set()

    def __enter__(self) -> Self:
        self.task = _get_current_task()
        self._token = SCOPE.set(Scope(self) if self._is_enabled else CAPTURE_DISABLED)
        self._ambiguous_counts = UNATTRIBUTED.get_ambiguous_counts()
        _open_recorders.add(self)
        UNATTRIBUTED.is_counting = True
        return self

    def __exit__(self, *_: object) -> None:
        SCOPE.reset(self._token)
        deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT_S
        for owner in {owner for pending in self._calls[:] for owner in pending.owners}:
            if isinstance(owner, threading.Thread):
                owner.join(max(0, deadline - time.monotonic()))
        with _LOCK:
            _open_recorders.remove(self)
            pending_calls, self._calls, self._texts = self._calls, [], {}
        trace = []
        for pending in pending_calls:
            if pending.has_running_owner():
                UNATTRIBUTED.add_call(pending, is_ambiguous=True)
                continue
            trace.append(pending.close())
        counts = UNATTRIBUTED.get_ambiguous_counts()
        if pending_calls or counts != self._ambiguous_counts:
            self.recording += Recording(
                trace=tuple(trace),
                may_miss_calls=counts[0] > self._ambiguous_counts[0],
                may_miss_tool_calls=counts[1] > self._ambiguous_counts[1],
                credentials=frozenset(self._credentials),
            )

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def start_call(self, url: str, headers: Mapping[str, str], body: bytes) -> PendingCall | None:
        """Start a POST request that is known to be this trial's. Return `None` if it is not a model call."""
        return _start_call(Scope(self), url, headers, body)

    def add_call(self, pending: PendingCall) -> bool:
        """Add `pending`, or return `False` if the recorder is closed."""
        # Each request repeats the conversation, which must be in memory only once.
        messages = tuple(
            replace(message, content=self._texts.setdefault(message.content, message.content))
            for message in pending.call.messages
            if isinstance(message, TraceMessage)
        )
        pending.call = replace(pending.call, messages=messages)
        with _LOCK:
            if self not in _open_recorders:
                return False
            self._calls.append(pending)
            self._credentials.update(pending.credentials)
        return True

    def release_calls(self, owner: CallOwner | None) -> None:
        """Make the calls of `owner` unattributed, or every call so far if it is `None`."""
        with _LOCK:
            shared = [pending for pending in self._calls if owner is None or owner in pending.owners]
            self._calls = [pending for pending in self._calls if pending not in shared]
        for pending in shared:
            UNATTRIBUTED.add_call(pending, is_ambiguous=True)


class _UnattributedCalls:
    """The process's model calls that no recorder has."""

    def __init__(self) -> None:
        self.is_counting = False
        """False between runs, when the calls of a notebook or a test session are not counted."""
        self._calls: list[PendingCall] = []
        self._ambiguous_counts = (0, 0)

    def add_call(self, pending: PendingCall, *, is_ambiguous: bool) -> None:
        """Add `pending`. It `is_ambiguous` if it may have been made for any of the running trials."""
        pending.detach_replay()
        with _LOCK:
            if not pending.replayed_response:
                self._calls.append(pending)
            if is_ambiguous:
                total, with_tools = self._ambiguous_counts
                self._ambiguous_counts = total + 1, with_tools + pending.declares_tools

    def get_ambiguous_counts(self) -> tuple[int, int]:
        """Return the count of ambiguous calls so far, and of those that declare tools."""
        return self._ambiguous_counts

    def take_calls(self) -> tuple[ModelCall, ...]:
        """Remove and return the finished calls. If no recorder is open, no call is left."""
        if not self._calls:
            return ()
        with _LOCK:
            taken = [pending for pending in self._calls if pending.is_finished or not _open_recorders]
            self._calls = [pending for pending in self._calls if pending not in taken]
        return tuple(
            replace(pending.close(), messages=(), parameters=None, output="", reasoning=None, tool_calls=())
            for pending in taken
        )


_LOCK = threading.Lock()
_open_recorders: set[CallRecorder] = set()
UNATTRIBUTED = _UnattributedCalls()


def get_current_recorder() -> CallRecorder | None:
    scope = SCOPE.get()
    return scope.recorder if scope else None


def record_handoff(receiver: CallRecorder | None) -> None:
    """Note that the running code passes a result to `receiver`, for which it may have made its calls."""
    scope = SCOPE.get()
    if receiver and scope and scope.recorder and scope.recorder is not receiver:
        scope.recorder.release_calls(scope.owners[-1] if scope.owners else None)


def start_call(url: str, headers: Mapping[str, str], body: bytes) -> PendingCall | None:
    """Start a POST request of the running code. Return `None` if it is not to be recorded."""
    scope = SCOPE.get()
    if scope is CAPTURE_DISABLED or not (UNATTRIBUTED.is_counting or (scope and scope.recorder)):
        return None
    # A task that was constructed directly, and not by its loop, is not yet an owner.
    if scope and scope.recorder and (task := _get_current_task()) and task is not scope.recorder.task:
        scope = scope.add_owner(task)
    return _start_call(scope, url, headers, body)


def _start_call(scope: Scope | None, url: str, headers: Mapping[str, str], body: bytes) -> PendingCall | None:
    headers = {name.lower(): value for name, value in headers.items()}
    endpoint, credentials = _split_url(url)
    try:
        body = decompress_body(body, headers.get("content-encoding", ""))
    except Exception:
        return None
    if (call := wire_formats.parse_request(endpoint, body)) is None:
        return None
    credentials += extract_credentials(headers)
    pending = PendingCall(call, [secret for secret in credentials if _is_reusable_secret(secret)])
    pending.owners = scope.owners if scope else ()
    if scope and scope.recorder and scope.recorder.add_call(pending):
        if session := scope.recorder.replay_session:
            pending.attach_replay(session.begin_call("POST", url, headers, body))
    else:
        if not UNATTRIBUTED.is_counting:
            return None
        # A function that has timed out still calls for its own trial, unless it does so through a worker.
        is_ambiguous = scope is None or bool(scope.owners)
        UNATTRIBUTED.add_call(pending, is_ambiguous=is_ambiguous)
    return pending


def _is_reusable_secret(value: str) -> bool:
    # AWS signs each request separately, and the signature grants nothing else.
    return len(value) >= MIN_CREDENTIAL_LENGTH and not value.startswith("AWS4-")


def _split_url(url: str) -> tuple[str, list[str]]:
    """Return `url` without its login and query, and the credentials in those."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    credentials = [value for name, value in parse_qsl(parts.query) if is_credential(name) or name == "code"]
    return f"{parts.scheme}://{host}{parts.path}", [unquote(login.rpartition(":")[2]), *credentials]


def _get_current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
