"""Read an app's answer from its server-sent events. A stream without an end marker is an error."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from errorbar.provider_errors import ProviderError, format_error_excerpt
from errorbar.providers.event_streams import iter_server_sent_events
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import UNTYPED_JSON_DECODER
from errorbar.providers.json_path import JsonPath
from errorbar.providers.truncation import FINISH_REASON_KEYS
from errorbar.templates import format_as_text

_END_NAMES = frozenset(
    {"done", "end", "finish", "complete", "completed", "message_stop", "message_end", "response.completed"}
)
_ERROR_NAMES = frozenset({"error", "abort", "response.failed"})
_ABORTED_REASONS = frozenset({"error", "abort", "aborted"})
_TOOL_REASONS = frozenset({"tool_calls", "tool-calls", "tool_use", "function_call"})
"""After these finish reasons, an agent continues."""


class StreamSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How to read server-sent events."""

    event: Annotated[str | None, Meta(description="The name of the events that hold the answer.")] = None
    end: Annotated[
        str | None, Meta(description="The name or data of the last event, or `eof` if there is none.")
    ] = None
    cumulative: Annotated[bool, Meta(description="Each event holds the whole answer so far.")] = False


class _Event(Struct, frozen=True):
    name: str
    """The `event` field, or else the `type` or `event` key of JSON data."""
    text: str
    data: Any
    """`text` as JSON, or `None`."""


class AppStream:
    """The events of one response. Raises `ProviderError` if they report an error."""

    def __init__(
        self, http_response: HttpResponse, settings: StreamSettings, output: JsonPath | None
    ) -> None:
        self._http_response, self._settings, self._output_path = http_response, settings, output
        self._events = [
            _parse_event(name.decode(), data.decode())
            for name, data in iter_server_sent_events(http_response.text.encode())
        ]
        self.documents = [event.data for event in self._events]
        self.objects: list[Any] = []
        """The JSON values along the output path of every event. They may hold a finish reason."""
        self._finish_reasons: list[set[str]] = []
        for event in self._events:
            objects = output.find_prefix(event.data) if output else [event.data]
            reasons = _collect_finish_reasons(objects)
            has_error = isinstance(event.data, dict) and event.data.get("error")
            if has_error or event.name.lower() in _ERROR_NAMES or reasons & _ABORTED_REASONS:
                message = f"the stream reports an error: {format_error_excerpt(event.text)}"
                raise ProviderError("crash", message, retry=True)
            self.objects += objects
            self._finish_reasons.append(reasons)

    def _is_end_marker(self, event: _Event, finish_reasons: set[str]) -> bool:
        if self._settings.end:
            return self._settings.end in (event.name, event.text.strip()) and self._settings.end != "eof"
        return (
            event.text.strip() == "[DONE]"
            or event.name.lower() in _END_NAMES
            or (isinstance(event.data, dict) and event.data.get("done") is True)
            or bool(finish_reasons - _TOOL_REASONS)
        )

    def find_values(self, path: JsonPath) -> list[Any]:
        """Return the value at `path` in each event that has it, including null."""
        values = []
        for event in self._events:
            with contextlib.suppress(LookupError):
                values.append(path.find(event.data))
        return values

    def join_text(self, values: list[Any]) -> str:
        texts = [format_as_text(value) for value in values if value not in (None, "")]
        return "".join(texts[-1:] if self._settings.cumulative else texts)

    def join_lists(self, values: list[Any]) -> list[Any]:
        lists = [value if isinstance(value, list) else [value] for value in values if value]
        return [item for items in (lists[-1:] if self._settings.cumulative else lists) for item in items]

    def read_output(self) -> str | None:
        """Return the answer, or `None` if no event has one. Raise `ValueError` if it is ambiguous."""
        names: dict[str, None] = {}
        parts: list[Any] = []
        has_ended = has_output = False
        for event, reasons in zip(self._events, self._finish_reasons, strict=True):
            is_end = self._is_end_marker(event, reasons)
            part = self._read_part(event, is_end)
            has_ended = is_end or (has_ended and part in (None, ""))
            # The last event may repeat the answer. With a finish reason, it may also repeat a single token.
            min_part_count = 2 if reasons and event.name in names else 1
            is_summary = is_end and len(parts) >= min_part_count and part == self.join_text(parts)
            has_output = has_output or part is not None
            if part not in (None, "") and not is_summary:
                parts.append(part)
                names[event.name] = None
        self._require_end(has_ended)
        if len(names) > 1:
            listed_names = format_error_excerpt(", ".join(names))
            raise ValueError(
                f"several kinds of event have text ({listed_names}). Select one with stream.event"
            )
        return self.join_text(parts) if has_output else None

    def _read_part(self, event: _Event, is_end: bool) -> Any:
        if self._settings.event not in (None, event.name):
            return None
        if self._output_path:
            with contextlib.suppress(LookupError):
                return self._output_path.find(event.data)
            return None
        if is_end and not self._settings.event == event.name == self._settings.end:
            return None
        if event.data and isinstance(event.data, dict) and not self._settings.event:
            raise ValueError("the events hold JSON objects. Set output to the path of the text in one event")
        return event.text

    def _require_end(self, has_ended: bool) -> None:
        problem = "the stream has no end marker, so it was cut short. If the app has another, set stream.end"
        if self._settings.end == "eof":
            headers, text = self._http_response.headers, self._http_response.text
            # Without framing, a dropped connection is indistinguishable from the end of the body.
            is_framed = (
                "content-length" in headers or "chunked" in headers.get("transfer-encoding", "").lower()
            )
            has_ended = is_framed and text.endswith(("\n\n", "\r\r", "\n\r\n"))
            problem = "the stream may be cut short: `end: eof` needs a whole last event in a chunked response"
        if not has_ended:
            last_text = format_error_excerpt(self._events[-1].text if self._events else "")
            raise ProviderError("crash", f"{problem}. Its last event: {last_text}", retry=True)


def _parse_event(name: str, text: str) -> _Event:
    try:
        data = UNTYPED_JSON_DECODER.decode(text)
    except msgspec.DecodeError, RecursionError:
        data = None
    if name in ("", "message") and isinstance(data, dict):
        name = next((data[key] for key in ("type", "event") if isinstance(data.get(key), str)), name)
    return _Event(name or "message", text, data)


def _collect_finish_reasons(objects: list[Any]) -> set[str]:
    return {
        reason.lower()
        for fields in objects
        if isinstance(fields, Mapping)
        for reason in map(fields.get, FINISH_REASON_KEYS)
        if reason and isinstance(reason, str)
    }
