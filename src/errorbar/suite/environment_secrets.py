"""Find the credentials in an environment variable, by its name and by the format of its value.

For a URL, only the secret component is returned, because its scheme and host also occur in ordinary text.
"""

import itertools
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

CREDENTIAL_WORDS = (
    "key|token|secret|password|passwd|credentials?|authorization|cookie|signature"
    "|(?<![a-z])(?:sig|pw|pat)|[-_](?:pass|pwd|auth)"
)
# In a variable's name, these need no separator before them: GHPAT and DBPASS, but not COMPAT or BYPASS.
_UNSEPARATED_WORDS = "(?<!com)(?<!ex)pat|(?:db|pg|sql|redis|smtp|ssh|ftp|admin|root|user)(?:pass|pwd?)"
CREDENTIAL_NAME = re.compile(rf"(?:{CREDENTIAL_WORDS}|{_UNSEPARATED_WORDS})(?![a-z])", re.IGNORECASE)

_OPAQUE_NAME = re.compile(r"(?:dsn|hook|jwt|passphrase|conn(?:ection)?_?str(?:ing)?)(?:_ur[li])?$", re.I)
_WEBHOOK_NAME = re.compile(r"hook|slack|discord|teams", re.IGNORECASE)
# Variables such as STOP_TOKENS have these words too, so the value must also look like a token.
_AMBIGUOUS_NAME = re.compile(
    r"(?<![a-z])(?:(?:api)?keys|tokens|secrets|passwords|creds|pass|auth|bearer|jwt|salt|sas)(?:_header)?$",
    re.I,
)

_URL = re.compile(r"://(?:(?P<login>[^/\s]*)@)?(?P<host>[^/?#\s]*)(?P<path>[^?#\s\"']*)")
_WEBHOOK_URL = re.compile(r"(?<![a-z])(?:incoming)?(?:web)?hook(?:s|b2)?(?![a-z])", re.IGNORECASE)
# In a query string, a connection string, a list of headers or JSON.
_ASSIGNMENT = re.compile(
    rf"""(?:{CREDENTIAL_WORDS}|(?<![a-z])pwd|[?&]code)(?:=|"\s*:\s*")(?:(?:Bearer|Basic)(?: |%20))?"""
    r"""([^\s"'&;,]+)""",
    re.IGNORECASE,
)
_KNOWN_FORMAT = re.compile(
    r"""(?<![\w/.-])(?:
      (?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|[sr]k_(?:live|test)_|whsec_|pypi-|AIza)[\w-]{16,}
    | (?:hf|npm|gsk|errorbar)_[A-Za-z0-9]{30,}
    | sk-(?=[\w-]*[0-9A-Z])[\w-]{20,}
    | A[KS]IA[A-Z0-9]{16}
    | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}
    )""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(.+?)-----END", re.DOTALL)
_WORD = re.compile(r"[\w+/=.~-]+", re.ASCII)

# Shorter values would match ordinary text.
_MIN_LENGTH = 12
_MIN_MIXED_LENGTH = 8
_MIN_TOKEN_LENGTH = 16


def find_secrets(name: str, value: str) -> Iterator[str]:
    """Yield each part of `value` that must be redacted."""
    yield from _KNOWN_FORMAT.findall(value)
    for body in _PRIVATE_KEY.findall(value):
        yield from filter(_is_token, re.split(r"\s|\\n", body))
    for url in _URL.finditer(value):
        yield from _find_url_secrets(name, url)
    for assigned_value in filter(_can_be_secret, _ASSIGNMENT.findall(value)):
        yield from (assigned_value, unquote(assigned_value))
    is_credential = CREDENTIAL_NAME.search(name) or (_OPAQUE_NAME.search(name) and "://" not in value)
    if is_credential and _can_be_secret(value):
        yield value
    if (is_credential or _AMBIGUOUS_NAME.search(name)) and "://" not in value:
        # The items of a list, or the token after "Bearer".
        yield from (word for word in _WORD.findall(value) if _is_token(word) and _can_be_secret(word))


def _find_url_secrets(name: str, url: re.Match[str]) -> Iterator[str]:
    user, _, password = (url["login"] or "").partition(":")
    if _can_be_secret(password):
        yield from (password, unquote(password))
    elif password and len(url["login"]) >= _MIN_MIXED_LENGTH:
        # A password such as "postgres" is a secret only in this position.
        yield f"{url['login']}@"
    if _is_token(user) or (not password and "dsn" in name.lower() and _can_be_secret(user)):
        yield user
    if _WEBHOOK_NAME.search(name) or _WEBHOOK_URL.search(url["host"] + url["path"]):
        segments = url["path"].strip("/").split("/")
        yield from filter(_is_token, segments)
        if "hook" in name.lower():
            # The shortest path suffix that can be a token. The first segment is a route.
            suffixes = ("/".join(segments[start:]) for start in range(len(segments) - 1, 0, -1))
            yield from itertools.islice(filter(_can_be_secret, suffixes), 1)


def _can_be_secret(text: str) -> bool:
    """Return whether `text` is too long to be a placeholder and is not an existing path."""
    # With a hyphen or a dot, a short value is more likely a model's name or a version.
    is_mixed = text.replace("_", "").isalnum() and _has_letter_and_digit(text)
    is_long = len(text) >= (_MIN_MIXED_LENGTH if is_mixed else _MIN_LENGTH)
    return is_long and not os.path.lexists(text)


def _is_token(text: str) -> bool:
    return len(text) >= _MIN_TOKEN_LENGTH and _has_letter_and_digit(text)


def _has_letter_and_digit(text: str) -> bool:
    return any(map(str.isalpha, text)) and any(map(str.isdigit, text))
