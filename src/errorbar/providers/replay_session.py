"""Record one trial's model calls, and answer them from another trial's for as long as they are equal.

A session sees only methods, URLs, headers and bytes, so any transport can use it, from any thread.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from hashlib import blake2b
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from msgspec.structs import replace
lazy from rapidfuzz.distance import Prefix

from errorbar.providers.credentials import MIN_CREDENTIAL_LENGTH, is_credential, redact_credential_fields
from errorbar.records.replay import RecordedCall, RecordedResponse

_MAX_REQUEST_TEXT_BYTES = 2**18
_MAX_RECORDING_BYTES = 64 * 2**20

# Any header that is not listed here is assumed to affect the response.
_IGNORED_REQUEST_HEADER = re.compile(
    r"user-agent|x-goog-api-client|x-stainless-(?!.*timeout).*|accept-encoding|connection|content-length"
    r"|cookie|date|x-amz-date|x-amz-content-sha256|x-amz-security-token|amz-sdk-.*"
    r"|(x-)?idempotency-key|x-(ms-)?(client-)?request-id|x-correlation-id"
    r"|traceparent|tracestate|baggage|sentry-trace|b3|x-b3-.*|x-datadog-.*|x-amzn-trace-id"
)
# A gateway's key can have any name, so a header or query value is stored only if it is short or one of these.
_PUBLIC_SETTING = re.compile(r"content-type|accept|host|alt|.*(beta|version|timeout|timeout_s)")
_IGNORED_RESPONSE_HEADERS = frozenset(
    {"set-cookie", "connection", "content-encoding", "content-length", "transfer-encoding"}
)
# A signature or a short-lived token differs between equal requests, and a password's digest can be guessed.
_UNCOMPARED_CREDENTIAL = re.compile(r"AWS4-|Basic |Bearer (eyJ|ya29\.)")
# Fields that refer to what the vendor stored with an earlier response, which it may have deleted since.
_VENDOR_REFERENCE = re.compile(
    rb'"(previous_response_id|previous_interaction_id|item_reference|encrypted_content)"'
    rb'|"id":\s*"(rs|msg|fc)_'
)
_STATEFUL_FIELDS = ("conversation", "background", "container", "mcp_servers")
_STATEFUL_HINT = re.compile(rb'"(conversation|background|container|mcp_servers|mcp)"')


class ReplayCall:
    """One model call. If `response` is `None`, the caller sends the request and then calls `finish`."""

    def __init__(self, session: ReplaySession, key: str, request: str, *, has_vendor_reference: bool) -> None:
        self._session, self._has_vendor_reference = session, has_vendor_reference
        self.key, self.request = key, request
        self.response: RecordedResponse | None = None
        """The response to replay. Deliver it after its latency, so that timeouts and races are preserved."""
        self.recorded: RecordedCall | None = None

    def finish(self, response: RecordedResponse, *, is_error_seen_by_app: bool = False) -> None:
        """Record a live response.

        An error is recorded only if the app handles it. A head without the base's retry must get it too.
        """
        session = self._session
        if response.status in (400, 404) and self._has_vendor_reference and session.replayed_count:
            session.has_lost_vendor_state = True
        session.recorded_bytes += len(response.body)
        is_replayable = 200 <= response.status < 300 or (is_error_seen_by_app and response.status >= 400)
        if self.key and is_replayable and session.recorded_bytes <= _MAX_RECORDING_BYTES:
            headers = {
                name.lower(): value
                for name, value in response.headers.items()
                if name.lower() not in _IGNORED_RESPONSE_HEADERS and not is_credential(name)
            }
            self.recorded = RecordedCall(self.key, self.request, replace(response, headers=headers))

    def report_overrun(self) -> None:
        """Note that the app read past the end of a replayed response that is partial."""
        self._session.has_overrun = True


class ReplaySession:
    """The model calls of one trial.

    Each call of `source` is replayed at most once, in any order, so concurrent calls match, and equal
    requests get distinct responses. After the first miss, every call is live.
    """

    def __init__(self, source: Sequence[RecordedCall] = ()) -> None:
        self._lock = threading.Lock()
        self._calls: list[ReplayCall] = []
        self.unused_calls = list(source)
        self.replayed_count = self.live_count = self.recorded_bytes = 0
        self.miss: tuple[str, str] | None = None
        """The most similar request of the source, and the first request that it did not have."""
        self.has_lost_vendor_state = False
        """Whether the vendor rejected a live request that may refer to a replayed response."""
        self.has_overrun = False

    def begin_call(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> ReplayCall:
        key, request = _identify_request(method, url, headers, body)
        has_vendor_reference = bool(self.replayed_count and _VENDOR_REFERENCE.search(body))
        call = ReplayCall(self, key, request, has_vendor_reference=has_vendor_reference)
        with self._lock:
            self._calls.append(call)
            candidates = () if self.live_count else self.unused_calls
            index = next((index for index, other in enumerate(candidates) if other.key == key), None)
            if index is not None:
                call.recorded = self.unused_calls.pop(index)
                call.response = call.recorded.response
                self.replayed_count += 1
                return call
            self.live_count += 1
            if candidates and key:
                requests = (other.request for other in candidates)
                self.miss = max(requests, key=lambda other: Prefix.similarity(other, request)), request
        return call

    def add_calls(self, calls: Sequence[RecordedCall]) -> None:
        """Append the live `calls` that a session in another process recorded for this trial."""
        for recorded in calls:
            call = ReplayCall(self, recorded.key, recorded.request, has_vendor_reference=False)
            call.recorded = recorded
            self._calls.append(call)

    def get_recorded_calls(self) -> tuple[RecordedCall, ...]:
        """Return the calls up to the last success. The app has not recovered from a later error."""
        calls = [call.recorded for call in self._calls if call.recorded]
        while calls and calls[-1].response.status >= 400:
            calls.pop()
        return tuple(calls)


current_replay: ContextVar[ReplaySession | None] = ContextVar("current_replay", default=None)


def _identify_request(method: str, url: str, headers: Mapping[str, str], body: bytes) -> tuple[str, str]:
    """Return the key and the text of a request. The key is empty if the request must not be replayed.

    The key covers API keys, because a wrong one fails a live call and a gateway's key can select the model.
    """
    digest = blake2b(digest_size=16)

    def mask_value(name: str, value: str) -> str:
        if _PUBLIC_SETTING.fullmatch(name) or (
            len(value) < MIN_CREDENTIAL_LENGTH and not is_credential(name)
        ):
            return value
        if not _UNCOMPARED_CREDENTIAL.match(value):
            digest.update(ascii(value).encode())
            if not is_credential(name):
                # Two bytes show that the values differ, and are too few to confirm a guess.
                return f"#{blake2b(ascii(value).encode(), digest_size=2).hexdigest()}"
        return "[secret]"

    parts = urlsplit(url)
    query = [
        (name, mask_value(name, value)) for name, value in parse_qsl(parts.query, keep_blank_values=True)
    ]
    parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], query=urlencode(query, safe="#[]"))
    lines = [f"{method} {parts.geturl()}"] + [
        f"{name}: {mask_value(name, value)}"
        for name, value in sorted((name.lower(), value) for name, value in headers.items())
        if not _IGNORED_REQUEST_HEADER.fullmatch(name)
    ]
    digest.update(ascii(lines).encode())
    digest.update(body)
    text = "\n".join(lines).encode(errors="replace") + b"\n" + _redact_body(body)[:_MAX_REQUEST_TEXT_BYTES]
    return "" if _changes_vendor_state(body) else digest.hexdigest(), text.decode(errors="replace")


def _redact_body(body: bytes) -> bytes:
    try:
        return msgspec.json.encode(redact_credential_fields(msgspec.json.decode(body)))
    except ValueError, RecursionError:
        return b""


def _changes_vendor_state(body: bytes) -> bool:
    """Return whether the request has an effect outside its response, which a replay would skip."""
    if not _STATEFUL_HINT.search(body):
        return False
    try:
        fields = msgspec.json.decode(body, type=dict[str, object])
    except msgspec.DecodeError, RecursionError:
        return True
    tools = fields.get("tools")
    return any(map(fields.get, _STATEFUL_FIELDS)) or any(
        tool.get("type") == "mcp" or isinstance(tool.get("container"), str)
        for tool in (tools if isinstance(tools, list) else ())
        if isinstance(tool, dict)
    )
