"""Substitute `${NAME}` from the environment, and redact credentials, even escaped, from stored data."""

import base64
import html
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from errorbar.parsing.location import SourceLocation
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.suite.environment_secrets import CREDENTIAL_NAME, CREDENTIAL_WORDS, find_secrets

REDACTED = "[secret]"

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_CREDENTIAL_SETTING = re.compile(rf"(?:{CREDENTIAL_WORDS})$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_PARAMETER = re.compile(r"""(?:[?&](?=[\w-]+=)|(?<!\S)--)([\w-]+)[= ]["']?([^&#\s"']+)""")
# Azure Functions names its key `code`. A short value is a setting, such as a country code.
_FUNCTION_KEY = r"[A-Za-z0-9_+/=%-]{20,}"
_CODE_PARAMETER = re.compile(rf"[?&]code=({_FUNCTION_KEY})")

# Shorter values are placeholders such as "none", and would match ordinary words.
_MIN_DECLARED_LENGTH = 6
_MIN_FRAGMENT_LENGTH = 12


class SecretRegistry:
    """The credentials in a suite's settings and in the environment, and the methods that redact them."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._values: list[str] = []
        self._encoded_affixes: set[bytes] = set()
        self._escapable_affixes: set[str] = set()
        self._unset_names: set[str] = set()
        self.unset_errors: list[Exception] = []
        """Errors for referenced credentials that are unset. They are raised only if a call is needed."""
        self._scanned_names: set[str] = set()
        self._scanned_count = 0
        self._scan_environment()

    def _scan_environment(self) -> None:
        """Add the secrets of new variables: users' code may load a .env file at any time."""
        if len(self._environ) == self._scanned_count:
            return
        names = set(self._environ)
        new_names = names - self._scanned_names
        self.add(secret for name in new_names for secret in find_secrets(name, self._environ.get(name, "")))
        self._scanned_names, self._scanned_count = names, len(names)

    def add(self, values: Iterable[str]) -> None:
        new_values = {value.strip() for value in values if len(value.strip()) >= _MIN_DECLARED_LENGTH}
        if not new_values:
            return
        # Include the encodings used in URLs, JSON, exception messages and Basic authentication.
        encodings = {
            encoded
            for value in new_values
            for encoded in (
                value,
                quote(value, safe="", errors="replace"),
                json.dumps(value)[1:-1],
                repr(value)[1:-1],
                *iter_base64_fragments(value),
            )
        }
        self._values = sorted(encodings.union(self._values), key=len, reverse=True)
        affixes = {affix for value in self._values for affix in _get_affixes(value)}
        self._escapable_affixes = set(filter(can_be_escaped, affixes))
        self._encoded_affixes = {
            encode_canonical_json(affix.encode(errors="replace").decode())[1:-1] for affix in affixes
        }

    def resolve_variables(self, value: Any, location: SourceLocation) -> Any:
        """Substitute `${NAME}` and `${NAME:-default}` in `value`, and register the credentials in it.

        `$${NAME}` is an escape for the literal text `${NAME}`.
        """
        if isinstance(value, dict):
            return {key: self.resolve_variables(item, location.get_child(key)) for key, item in value.items()}
        if isinstance(value, list):
            items = [
                self.resolve_variables(item, location.get_child(index)) for index, item in enumerate(value)
            ]
            self._add_embedded_secrets(" ".join(item for item in items if isinstance(item, str)))
            return items
        if not isinstance(value, str):
            return value
        if "${" in value:
            value = _VARIABLE.sub(lambda match: self._look_up_variable(match, location), value)
        if _is_credential_setting(location) and "{{" not in value:
            self.add([value, value.rpartition(" ")[2]])
        if location.path[-2:] == ("query", "code") and re.fullmatch(_FUNCTION_KEY, value):
            self.add([value])
        self._add_embedded_secrets(value)
        return value

    def mask_variables(self, value: Any) -> Any:
        """Return `value` with a digest appended to each `${NAME}`, or `REDACTED` if it is a credential.

        The digest makes a change of the variable detectable without storing its value.
        """

        def mask_variable(match: re.Match[str]) -> str:
            resolved = self._environ.get(match[2])
            if not match[1] and match[2] in self._unset_names:
                return REDACTED
            if match[1] or not resolved:
                return match[0][len(match[1]) :]
            return (
                REDACTED
                if resolved in self._values
                else f"${{{match[2]}}}#{compute_digest(os.fsencode(resolved))[:8]}"
            )

        return _map_strings(value, lambda text: _VARIABLE.sub(mask_variable, text))

    def _add_embedded_secrets(self, text: str) -> None:
        self.add(_URL_PASSWORD.findall(text))
        self.add(encoded for key in _CODE_PARAMETER.findall(text) for encoded in (key, unquote(key)))
        self.add(value for name, value in _PARAMETER.findall(text) if _CREDENTIAL_SETTING.search(name))

    def _look_up_variable(self, match: re.Match[str], location: SourceLocation) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        is_secret = (
            CREDENTIAL_NAME.search(name) or _is_credential_setting(location) or "headers" in location.path
        )
        value = self._environ.get(name) or default
        if value is None:
            error = location.make_error(f"the environment variable {name} is not set.")
            if not is_secret:
                raise error
            self.unset_errors.append(error)
            self._unset_names.add(name)
            return REDACTED
        if is_secret:
            self.add([value])
        return value

    def may_contain_secret(self, record: Any) -> bool:
        """Return whether any string in `record` contains the prefix or the suffix of a secret."""
        self._scan_environment()
        if not self._encoded_affixes:
            return False
        content = msgspec.json.encode(record)
        return any(map(content.__contains__, self._encoded_affixes)) or (
            bool(self._escapable_affixes)
            and any(map(unescape_text(content.decode()).__contains__, self._escapable_affixes))
        )

    def redact_text(self, text: str) -> str:
        self._scan_environment()
        decoded = unescape_text(text) if self._values else text
        for value in self._values:
            if value in text or value in decoded:
                text = replace_escaped(text, value, REDACTED)
        return text

    def redact_excerpt(self, text: str) -> str:
        """Redact secrets and their prefixes and suffixes from `text`, which may be truncated."""
        text = self.redact_text(text)
        decoded = unescape_text(text)
        for value in self._values:
            for length in range(len(value) - 1, _MIN_FRAGMENT_LENGTH - 1, -1):
                if not any(affix in text or affix in decoded for affix in _get_affixes(value)):
                    break
                for part in (value[:length], value[-length:]):
                    if part in text or part in decoded:
                        text = replace_escaped(text, part, REDACTED)
                        decoded = unescape_text(text)
        return text

    def redact_data(self, value: Any) -> Any:
        """Redact every string and every long key in the parsed data `value`."""
        return _map_strings(value, self.redact_text, self._redact_key)

    def _redact_key(self, key: Any) -> Any:
        # A short key is a field name, which could equal a placeholder credential.
        return self.redact_text(key) if isinstance(key, str) and len(key) >= _MIN_FRAGMENT_LENGTH else key


def _get_affixes(value: str) -> tuple[str, str]:
    return value[:_MIN_FRAGMENT_LENGTH], value[-_MIN_FRAGMENT_LENGTH:]


def _map_strings(
    value: Any, transform: Callable[[str], str], transform_key: Callable[[Any], Any] = lambda key: key
) -> Any:
    if isinstance(value, dict):
        return {
            transform_key(key): _map_strings(item, transform, transform_key) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform, transform_key) for item in value]
    return transform(str(value)) if isinstance(value, str) else value


def _is_credential_setting(location: SourceLocation) -> bool:
    return bool(location.path and _CREDENTIAL_SETTING.search(str(location.path[-1])))


# JSON within JSON doubles the backslashes, and a URL within a URL escapes the percent sign.
_ESCAPES = r"""\\{1,8}u00([0-7][0-9a-f])|%(?:25)?([0-7][0-9a-f])|\\{1,8}([/"'])|&#?\w{2,7};"""
_ESCAPE = re.compile(_ESCAPES, re.IGNORECASE | re.ASCII)
_CHARACTER = re.compile(rf"{_ESCAPES}|.", re.IGNORECASE | re.ASCII | re.DOTALL)
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_-]*")


def can_be_escaped(text: str) -> bool:
    return not _NEVER_ESCAPED.fullmatch(text)


def unescape_text(text: str) -> str:
    return _ESCAPE.sub(_decode_escape, text)


def replace_escaped(text: str, old: str, new: str) -> str:
    """Replace `old` with `new` in `text`, also where characters of `old` are escaped.

    Other escapes in `text` are preserved.
    """
    text = text.replace(old, new)
    if not can_be_escaped(old) or old not in unescape_text(text):
        return text
    source_parts, decoded = [], []
    for match in _CHARACTER.finditer(text):
        decoded.append(character := match[0] if len(match[0]) == 1 else _decode_escape(match))
        source_parts += [match[0], *[""] * (len(character) - 1)]
    for match in re.finditer(re.escape(old), "".join(decoded)):
        source_parts[match.start() : match.end()] = [new, *[""] * (len(old) - 1)]
    return "".join(source_parts)


def iter_base64_fragments(text: str) -> Iterator[str]:
    """Yield the substring that any Base64 encoding of `text` contains, for each alphabet and byte offset."""
    content = text.encode(errors="replace")
    for offset in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + content)[
                (0, 2, 3)[offset] : (offset + len(content)) * 4 // 3
            ].decode()


def _decode_escape(match: re.Match[str]) -> str:
    code = match[1] or match[2]
    return chr(int(code, 16)) if code else match[3] or html.unescape(match[0]) or match[0]
