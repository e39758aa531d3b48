"""Convert a message's content, in any API's format, to text."""

from typing import Any

from errorbar.templates import format_as_text

_REASONING_KINDS = ("thinking", "redacted_thinking", "reasoningContent", "cachePoint")


def join_parts(content: Any) -> str:
    """Return the text of `content`, with a placeholder for each image, file or other binary part."""
    if isinstance(content, list):
        return "".join([part if isinstance(part, str) else _format_part(part) for part in content])
    return _format_part(content) if isinstance(content, dict) else format_as_text(content)


def _format_part(part: Any) -> str:
    if not isinstance(part, dict):
        return format_as_text(part)
    # Gemini and Bedrock name a part's kind with its only key.
    kind = part.get("type") or next(iter(part), "")
    if kind in _REASONING_KINDS or part.get("thought"):
        return ""
    for name in ("text", "json", "refusal"):
        if part.get(name) is not None:
            return format_as_text(part[name])
    return f"[{kind}]"
