"""The envelope of Amazon Bedrock's InvokeModel API, whose bodies have each model family's own format."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from errorbar.providers.http_errors import UNTYPED_JSON_DECODER
from errorbar.records.exchange import Usage

_METRICS_KEY = "amazon-bedrock-invocationMetrics"
_COUNT_HEADERS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}
"""The response header for each field of a stream's metrics."""


def unwrap_chunks(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the model's own events, which a stream carries in base64."""
    return [
        UNTYPED_JSON_DECODER.decode(base64.b64decode(event["chunk"]["bytes"]))
        if "chunk" in event
        else {"type": "error", **event}
        for event in events
    ]


def read_usage(headers: Mapping[str, str], events: list[dict[str, Any]]) -> Usage | None:
    """Return the token counts that Bedrock adds to any model's response, in `headers` or the last event."""
    metrics = (events[-1].get(_METRICS_KEY) if events else None) or {
        name: headers[header] for name, header in _COUNT_HEADERS.items() if header in headers
    }
    if "inputTokenCount" not in metrics:
        return None
    input_tokens, output_tokens, read, written = (int(metrics.get(name) or 0) for name in _COUNT_HEADERS)
    counts = {
        "input_tokens": input_tokens + read + written,
        "output_tokens": output_tokens,
        "cached_tokens": read or None,
        "cache_write_tokens": written or None,
    }
    return msgspec.convert(counts, Usage)
