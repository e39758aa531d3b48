"""Read the spans of OTLP JSON files, each with its events and log records."""

import base64
import codecs
import importlib.util
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
lazy from google.protobuf import json_format
lazy from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
lazy from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
lazy from opentelemetry.proto.trace.v1.trace_pb2 import Status, TracesData

from errorbar.errors import InputError, format_install_hint
from errorbar.importers.base import parse_json
from errorbar.parsing.location import NOT_UTF8_MESSAGE, SourceLocation, format_path, guard_file_read
from errorbar.parsing.otlp_detection import open_decompressed
from errorbar.truncation import truncate_text

MAX_TOTAL_MB = 1024
MAX_DOCUMENT_MB = 256
MAX_SPANS = 1_000_000

_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8
_CHUNK_BYTES = 2**20
_SIGNAL_KEYS = {f"resource{signal}" for signal in ("spans", "logs", "metrics", "profiles")}


class SpanEvent(Struct, gc=False):
    """An event of a span, or a log record that refers to the span."""

    name: str
    time_ns: int
    attributes: dict[str, Any]
    body: Any = None


class Span(Struct, gc=False):
    id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    error: str | None
    """The status message, which may be empty, if the status is an error."""
    events: list[SpanEvent]


def read_spans(paths: Sequence[Path]) -> dict[str, dict[str, Span]]:
    """Return the spans in `paths` by trace id and span id. A repeated span or log record counts once."""
    if not (importlib.util.find_spec("opentelemetry") and importlib.util.find_spec("opentelemetry.proto")):
        raise InputError(f"reading traces needs opentelemetry-proto. {format_install_hint('traces')}")
    _check_total_size(paths)
    collector = _SpanCollector()
    for path in paths:
        for location, document in _iter_documents(path):
            collector.add_document(document, location)
    return collector.attach_logs()


def _check_total_size(paths: Sequence[Path]) -> None:
    """Raise `InputError` if a file is unreadable, or the decompressed files exceed `MAX_TOTAL_MB`."""
    remaining_bytes = MAX_TOTAL_MB * 2**20
    for path in paths:
        with guard_file_read(path, None), open_decompressed(path) as file:
            try:
                while remaining_bytes >= 0 and (chunk := file.read(_CHUNK_BYTES)):
                    remaining_bytes -= len(chunk)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(f"{format_path(path)}: cannot decompress the file: {error}.") from None
        if remaining_bytes < 0:
            raise InputError(
                f"{format_path(path)}: the traces are over the limit of {MAX_TOTAL_MB:,} MB, uncompressed. "
                "Export a shorter period or a sample."
            )


def _iter_documents(path: Path) -> Iterator[tuple[SourceLocation, Any]]:
    """Yield each line of JSON Lines, each item of a JSON array, or the file's one document."""
    max_bytes = MAX_DOCUMENT_MB * 2**20
    with guard_file_read(path, None), open_decompressed(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(max_bytes + 1), b""), start=1):
            location, line = SourceLocation(path, line_number), line.removeprefix(codecs.BOM_UTF8)
            if not (text := line.strip()):
                continue
            if not (text.startswith(b"{") and text.endswith(b"}")) and len(line) <= max_bytes:
                line += file.read(max_bytes + 1 - len(line))
            if len(line) > max_bytes:
                raise location.make_error(
                    f"the JSON document is over the limit of {MAX_DOCUMENT_MB} MB. Export JSON Lines."
                )
            if not text.startswith((b"{", b"[")):
                raise location.make_error(
                    NOT_UTF8_MESSAGE if text.startswith(codecs.BOM_UTF16) else "expected OTLP JSON."
                )
            document = parse_json(line, path, line_number)
            for item in document if isinstance(document, list) else [document]:
                yield location, item


class _SpanCollector:
    def __init__(self) -> None:
        self._spans: dict[str, dict[str, Span]] = defaultdict(dict)
        self._logs: dict[tuple[str, str], dict[bytes, SpanEvent]] = defaultdict(dict)
        self._record_count = 0

    def add_document(self, document: Any, location: SourceLocation) -> None:
        keys = {key.replace("_", "").lower() for key in document} if isinstance(document, dict) else {""}
        if keys and not keys & _SIGNAL_KEYS:
            raise location.make_error("expected OTLP JSON, which is an object with 'resourceSpans'.")
        try:
            if "resourcespans" in keys:
                self._add_spans(document)
            if "resourcelogs" in keys:
                self._add_logs(json_format.ParseDict(document, LogsData(), ignore_unknown_fields=True))
        except (json_format.ParseError, ValueError, TypeError, OverflowError) as error:
            cause = truncate_text(str(error), 300).rstrip(".")
            raise location.make_error(f"not valid OTLP JSON: {cause}.") from None
        if self._record_count > MAX_SPANS:
            raise location.make_error(
                f"the traces are over the limit of {MAX_SPANS:,} spans and log records. "
                "Export a shorter period or a sample."
            )

    def _add_spans(self, document: dict[str, Any]) -> None:
        string_attributes = iter(_pop_string_attributes(document))
        data = json_format.ParseDict(document, TracesData(), ignore_unknown_fields=True)
        for resource in data.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self._record_count += 1
                trace_id = _format_id(span.trace_id, _TRACE_ID_BYTES)
                span_id = _format_id(span.span_id, _SPAN_ID_BYTES)
                if not trace_id or not span_id:
                    raise ValueError(f"the span {span.name!r} has no traceId or no spanId")
                self._spans[trace_id][span_id] = Span(
                    span_id,
                    _format_id(span.parent_span_id, _SPAN_ID_BYTES),
                    span.name,
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    next(string_attributes, {}) | _convert_attributes(span.attributes),
                    span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
                    [
                        SpanEvent(event.name, event.time_unix_nano, _convert_attributes(event.attributes))
                        for event in span.events
                    ],
                )

    def _add_logs(self, data: LogsData) -> None:
        for resource in data.resource_logs:
            for record in (record for scope in resource.scope_logs for record in scope.log_records):
                attributes = _convert_attributes(record.attributes)
                name = record.event_name or str(attributes.get("event.name"))
                if name.startswith("gen_ai."):
                    self._record_count += 1
                    key = (
                        _format_id(record.trace_id, _TRACE_ID_BYTES),
                        _format_id(record.span_id, _SPAN_ID_BYTES),
                    )
                    time_ns = record.time_unix_nano or record.observed_time_unix_nano
                    event = SpanEvent(name, time_ns, attributes, _convert_value(record.body))
                    self._logs[key][record.SerializeToString()] = event

    def attach_logs(self) -> dict[str, dict[str, Span]]:
        for (trace_id, span_id), events in self._logs.items():
            if span := self._spans.get(trace_id, {}).get(span_id):
                span.events += sorted(events.values(), key=lambda event: event.time_ns)
        return self._spans


def _pop_string_attributes(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove and return each span's string attributes, on which `ParseDict` would spend most of its time.

    A document in any other shape is left unchanged, for `ParseDict` to read or reject.
    """
    try:
        spans = [
            span
            for resource in document["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        ]
        attribute_lists = [list(span.get("attributes", ())) for span in spans]
    except KeyError, TypeError, AttributeError:
        return []
    string_attributes: list[dict[str, Any]] = []
    for span, attributes in zip(spans, attribute_lists, strict=True):
        span["attributes"] = []
        string_attributes.append({})
        for attribute in attributes:
            try:
                key, text = attribute["key"], attribute["value"]["stringValue"]
            except KeyError, TypeError:
                key = text = None
            if type(key) is str and type(text) is str:
                string_attributes[-1][key] = text
            else:
                span["attributes"].append(attribute)
    return string_attributes


def _format_id(value: bytes, size: int) -> str:
    """Return an id of `size` bytes in hexadecimal, or an empty string if it is unset.

    OTLP JSON writes ids in hexadecimal, which protobuf decodes as Base64 to half as many bytes again.
    """
    if len(value) == size * 3 // 2:
        value = bytes.fromhex(base64.b64encode(value).decode())
    elif len(value) not in (0, size):
        raise ValueError(f"an id does not have {2 * size} hexadecimal digits")
    return value.hex() if any(value) else ""


def _convert_attributes(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {attribute.key: _convert_value(attribute.value) for attribute in attributes}


def _convert_value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return list(map(_convert_value, value.array_value.values))
        case "kvlist_value":
            return _convert_attributes(value.kvlist_value.values)
        case "bytes_value" | None:
            return None
        case _:
            return getattr(value, kind)
