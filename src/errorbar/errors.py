"""Exceptions that stop a command without a verdict, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """An invalid suite, data file or flag. The message gives the location and the fix."""


class StoreError(Exception):
    """A run file or the cache could not be written or read."""


class ServerError(StoreError):
    """The team server was unreachable, or rejected a run."""


def format_install_hint(extra: str) -> str:
    """Return a sentence that says how to install `extra`.

    It names a path: errorbar is not on PyPI, so its name could resolve to an unrelated package.
    """
    return f"Install the extra '{extra}': run pip install \".[{extra}]\" in a clone of errorbar."


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `name`, or lists `known_names`."""
    sorted_names = sorted(known_names)
    if close_matches := difflib.get_close_matches(name.lower(), sorted_names, n=1):
        return f"Did you mean {close_matches[0]!r}?"
    if not sorted_names:
        return "There are none."
    return f"Known: {', '.join(sorted_names[:30])}{', ...' if len(sorted_names) > 30 else ''}."
