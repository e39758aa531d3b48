"""Detect truncation from a model API's finish reason that a user's system forwards."""

from collections.abc import Mapping
from typing import Any

FINISH_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_TRUNCATION_REASONS = frozenset(
    {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
)


def find_truncation(*objects: object) -> dict[str, Any]:
    """Return `stop` and `stop_reason` fields if a mapping in `objects` reports a token limit."""
    for fields in objects:
        if isinstance(fields, Mapping):
            for reason in map(fields.get, FINISH_REASON_KEYS):
                if isinstance(reason, str) and reason.strip().lower() in _TRUNCATION_REASONS:
                    return {"stop": "length", "stop_reason": reason}
    return {}
