"""Quote and truncate values for error messages and the reasons of grades."""

import json
from collections.abc import Sequence
from typing import Any

from errorbar.truncation import truncate_text

_MAX_LISTED = 5


def quote_text(text: str) -> str:
    return repr(truncate_text(text, 80))


def format_json_excerpt(data: Any) -> str:
    return truncate_text(json.dumps(data, ensure_ascii=False), 80)


def format_quoted_list(texts: Sequence[str]) -> str:
    joined = ", ".join(map(quote_text, texts[:_MAX_LISTED]))
    return f"{joined} and {len(texts) - _MAX_LISTED} more" if len(texts) > _MAX_LISTED else joined
