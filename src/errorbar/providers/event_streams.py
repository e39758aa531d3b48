"""Split a streamed response body into its JSON events. An incomplete last event is dropped."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from errorbar.providers.http_errors import UNTYPED_JSON_DECODER

_DATA_LINE = re.compile(rb"\ndata: ?(\{.*)")
_EVENTS_DECODER = msgspec.json.Decoder(list[dict[str, Any]])
_PRELUDE = struct.Struct(">III")
"""An AWS event's total length, the length of its headers, and a checksum."""
_CHECKSUM_BYTES = 4
_FIXED_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""The size of a header value by its type code. Other types have a two-byte length prefix."""


def parse_server_sent_events(body: bytes) -> list[dict[str, Any]]:
    payloads = _DATA_LINE.findall(b"\n" + body.removeprefix(b"\xef\xbb\xbf"))
    # Model APIs send each event on one line, so one call can decode them all.
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return _EVENTS_DECODER.decode(b"[%b]" % b",".join(payloads))
    events = (_decode_object(data) for _, data in iter_server_sent_events(body))
    return [event for event in events if event is not None]


def iter_server_sent_events(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the data of each event, even of a last one that no blank line follows."""
    name, data_lines = b"", []
    for line in (*body.removeprefix(b"\xef\xbb\xbf").splitlines(), b""):
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif not line and (name or data_lines):
            yield name, b"\n".join(data_lines)
            name, data_lines = b"", []


def parse_aws_events(body: bytes) -> list[dict[str, Any]]:
    """Return each event of an `application/vnd.amazon.eventstream` body as `{event type: payload}`."""
    events, offset = [], 0
    while offset + _PRELUDE.size <= len(body):
        total_bytes, header_bytes, _ = _PRELUDE.unpack_from(body, offset)
        payload_start, end = offset + _PRELUDE.size + header_bytes, offset + total_bytes
        if not payload_start + _CHECKSUM_BYTES <= end <= len(body):
            break
        headers = _parse_aws_headers(body[offset + _PRELUDE.size : payload_start])
        payload = _decode_object(body[payload_start : end - _CHECKSUM_BYTES]) or {}
        if event_type := headers.get(b":event-type"):
            events.append({event_type.decode(errors="replace"): payload})
        else:
            code = headers.get(b":exception-type") or headers.get(b":error-code", b"")
            events.append({"error": {"code": code.decode(errors="replace"), **payload}})
        offset = end
    return events


def _parse_aws_headers(block: bytes) -> dict[bytes, bytes]:
    headers, offset = {}, 0
    while offset < len(block) and (name_end := offset + 1 + block[offset]) < len(block):
        start = name_end + 1
        if (size := _FIXED_VALUE_BYTES.get(block[name_end])) is None:
            size, start = int.from_bytes(block[start : start + 2]), start + 2
        headers[block[offset + 1 : name_end]] = block[start : start + size]
        offset = start + size
    return headers


def _decode_object(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        if isinstance(value := UNTYPED_JSON_DECODER.decode(data), dict):
            return value
    return None
