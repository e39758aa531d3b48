"""Distinguish credentials, which are excluded from the cache key, from settings that affect an answer."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MIN_CREDENTIAL_LENGTH = 12
"""A shorter API key is a placeholder for a local server, such as "ollama", and may be a word in an answer."""

# Deliberately narrow: a false negative costs a cache miss, but a false positive hides a changed setting.
_CREDENTIAL_NAME = re.compile(
    r"(^|[-_])(authorization|password|(api|client)[-_]?secret"
    r"|(api|access|secret|private|subscription|functions|auth)[-_]?key"
    r"|(api|access|auth|bearer|id|refresh|security|session|csrf)[-_]?token)$",
    re.IGNORECASE,
)
_AMBIGUOUS_CREDENTIAL_NAME = re.compile(
    r"(x-)?(key|token|secret|auth|cookie|signature|sig|jwt)", re.IGNORECASE
)
_CREDENTIAL_FIELD = re.compile(r"(?i).*headers|authentication|authorization_?token|connection_?string")
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^/?#\s]*)\S*")


@lru_cache(maxsize=1024)
def is_credential(name: str, *, in_body: bool = False) -> bool:
    """Return whether `name` identifies a secret. With `in_body`, a bare name such as `key` is data."""
    return bool(_CREDENTIAL_NAME.search(name) or (not in_body and _AMBIGUOUS_CREDENTIAL_NAME.fullmatch(name)))


def remove_credentials[T](values: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in values.items() if not is_credential(name)}


def extract_credentials(values: Mapping[str, object]) -> list[str]:
    """Return the secrets in `values` without a scheme such as `Bearer`, since servers echo only the token."""
    return [
        re.sub(r"(?i)^(bearer|basic|token) +", "", value)
        for name, value in values.items()
        if is_credential(name) and isinstance(value, str) and value
    ]


def redact_credential_fields(value: Any, name: str = "", is_secret: bool = False) -> Any:
    """Redact the credentials that a request's JSON passes on, as to an MCP server or a search index."""
    is_secret = is_secret or bool(_CREDENTIAL_FIELD.fullmatch(name))
    if isinstance(value, dict):
        return {key: redact_credential_fields(item, key, is_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_credential_fields(item, name, is_secret) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret or is_credential(name):
        return "[secret]"
    # Some services have a key in the path.
    return url[1] + url[2] if (url := _URL.fullmatch(value)) else value
