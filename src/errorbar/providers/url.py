"""Validate URLs and headers, and find the proxy for a URL."""

import re
from base64 import b64encode
from collections.abc import Mapping
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
lazy from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from msgspec import Struct
from msgspec.structs import replace

from errorbar.providers.credentials import extract_credentials, is_credential

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class ParsedUrl(Struct, frozen=True):
    """The components of a URL. `path` and `query` are percent-encoded."""

    scheme: str
    host: str
    authority: str
    """The host and port, as written."""
    path: str
    query: str
    login: str | None
    """`user:password`, if the URL contains them."""

    @classmethod
    def parse(cls, url: str, setting: str) -> Self:
        """Parse `url`. A `ValueError` names `setting` and not the URL, which may contain a secret."""
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.port != 0
            authority = parts.netloc.rpartition("@")[2].encode("idna").decode()
        except ValueError:
            valid = False
        if not valid or not parts.hostname or " " in authority:
            raise ValueError(f"{setting} must be a URL such as https://host/path or http://127.0.0.1:8080.")
        login = unquote(f"{parts.username}:{parts.password or ''}") if "@" in parts.netloc else None
        return cls(
            parts.scheme,
            parts.hostname,
            authority,
            _percent_encode(parts.path),
            _percent_encode(parts.query),
            login,
        )

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def url(self) -> str:
        """The request URL, without the login, which is sent as a header."""
        query = f"?{self.query}" if self.query else ""
        return f"{self.origin}{self.path}{query}"

    @property
    def redacted_url(self) -> str:
        """The URL without credentials, for display and for the cache key."""
        public_pairs = [pair for pair in self.query.split("&") if not is_credential(pair.partition("=")[0])]
        return replace(self, query="&".join(public_pairs)).url

    def append_path(self, path: str) -> Self:
        return replace(self, path=self.path.rstrip("/") + path)

    def append_query(self, query: Mapping[str, str | list[str]]) -> Self:
        added = urlencode(query, doseq=True, quote_via=quote)
        return replace(self, query="&".join(filter(None, [self.query, added])))

    def build_basic_auth_header(self) -> dict[str, str]:
        return {"authorization": f"Basic {b64encode(self.login.encode()).decode()}"} if self.login else {}

    def get_credentials(self) -> list[str]:
        password = (self.login or "").partition(":")[2]
        return extract_credentials(
            {**dict(parse_qsl(self.query)), "password": password, **self.build_basic_auth_header()}
        )


def _percent_encode(part: str) -> str:
    return quote(part, safe="%/?:@!$&'()*+,;=[]")


def validate_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers` with lower-case names. Raise `ValueError` for an invalid name or control character."""
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a valid header name.")
        if _CONTROL_CHARACTER.search(value):
            raise ValueError(f"the header {name!r} cannot contain a newline or other control character.")
    return {name.lower(): value for name, value in headers.items()}


def find_proxy(parsed_url: ParsedUrl, environ: Mapping[str, str]) -> str | None:
    """Return the proxy URL that `environ` sets for `parsed_url`, or `None`. Loopback is never proxied."""

    def get_proxy_variable(name: str) -> str:
        return environ.get(f"{name}_proxy", environ.get(f"{name.upper()}_PROXY", ""))

    proxy = get_proxy_variable(parsed_url.scheme) or get_proxy_variable("all")
    if not proxy or _LOOPBACK.fullmatch(parsed_url.host):
        return None
    if proxy_bypass_environment(parsed_url.authority, {"no": get_proxy_variable("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
