"""Truncate text for messages, reasons and reports."""

import string

KEY_CHARACTERS = string.ascii_letters + string.digits + "-_.+/=" + "\\%&#;"
"""Stripped where a message is truncated, as part of an echoed key, escaped or not, would evade redaction."""


def truncate_text(text: str, limit: int, marker: str = "...") -> str:
    """Return the first `limit` characters of `text`, followed by `marker` if any were removed."""
    return text if len(text) <= limit else text[:limit] + marker


def truncate_line(text: str, limit: int) -> str:
    """Return `text` on one line of at most `limit` characters, with runs of whitespace collapsed."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else truncate_text(line, limit - 1, "…")


def excerpt_text(text: str, start: int, limit: int) -> str:
    """Return `limit` characters from index `start`, with an ellipsis at each end that was cut."""
    return ("…" if start else "") + truncate_text(text[start:], limit, "…")
