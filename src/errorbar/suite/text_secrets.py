"""Find credentials in users' and models' text, by their format and by the words before them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from errorbar.suite.environment_secrets import find_secrets
from errorbar.suite.secrets import SecretRegistry

# Most text has none of these, and a search for substrings is much faster than the patterns.
_MARKERS = (
    *("key", "token", "secret", "pass", "pw", "credential", "auth", "cookie", "sig", "pat", "code=", "://"),
    *("bearer", "basic", "_", "sk-", "xox", "xapp-", "pypi-", "aiza", "akia", "asia", "eyj"),
)
_LABELED_SECRET = re.compile(
    r"""(?:
      (?<![a-z])(?:bearer|authorization:\ ?basic)\ (?=[\w+/=.~-]{12})
    | (?:pass(?:word|wd|phrase|code)|(?<![a-z])pwd|secret|token|(?:api|access|secret|private)[\ _-]?key)
      ["'`*]{0,3}\ {0,3}(?::|=>?|\ (?:is|was):?\ )\s{0,3}["'`*]{0,3}
    )([^\s"'`]{6,512})""",
    re.VERBOSE | re.IGNORECASE,
)
# After a label, an ordinary word such as "expired" or "case-sensitive" is not a secret.
_ORDINARY_WORD = re.compile(r"[^\W\d_]?[^\W\d_A-Z]{0,19}(?:[-/][^\W\d_A-Z]{1,19}){0,2}|\[secret\]")
_PRIVATE_KEY_BLOCK = re.compile(r"PRIVATE KEY(?: BLOCK)?-----\s*((?:[A-Za-z0-9+/=]{4,}(?:\s+|\\n|(?=-)|$))+)")


@lru_cache(maxsize=1024)
def _find_text_secrets(text: str) -> tuple[str, ...]:
    if not any(map(text.lower().__contains__, _MARKERS)):
        return ()
    labeled_values = (value.rstrip(".,;:)]}?*") for value in _LABELED_SECRET.findall(text))
    return (
        *find_secrets("", text),
        *(body.strip() for body in _PRIVATE_KEY_BLOCK.findall(text)),
        *(value for value in labeled_values if not _ORDINARY_WORD.fullmatch(value.rstrip("!"))),
    )


def _iter_secrets(value: Any) -> Iterator[str]:
    stack = [value]
    while stack:
        match item := stack.pop():
            case str():
                yield from _find_text_secrets(item)
            case tuple() | list():
                stack += item
            case dict():
                # A key such as `password` labels its value.
                stack += [
                    f"{key}: {entry}" if isinstance(entry, str) else entry for key, entry in item.items()
                ]
            case Struct():
                stack += filter(None, astuple(item))


def collect_text_secrets(value: Any) -> SecretRegistry | None:
    """Return a registry of the credentials in the strings of `value`, or `None` if it has none."""
    if not (secrets := set(_iter_secrets(value))):
        return None
    registry = SecretRegistry({})
    registry.add(secrets)
    return registry
