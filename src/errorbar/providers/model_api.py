"""Base classes for model APIs: URL, API key, cache key, the call, and separation of reasoning text."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from errorbar.provider_errors import ProviderError
from errorbar.providers.base import Provider
from errorbar.providers.cloud_credentials import CloudCredentials
from errorbar.providers.credentials import extract_credentials, is_credential, remove_credentials
from errorbar.providers.http_client import HttpResponse, HttpTransport
from errorbar.providers.http_errors import make_model_error
from errorbar.providers.replay_session import current_replay
from errorbar.providers.url import ParsedUrl, validate_headers
from errorbar.records.exchange import Request, Response
from errorbar.records.replay import RecordedResponse

_MIN_REDACTED_LENGTH = 8


class VendorConfig(Struct, frozen=True, kw_only=True):
    """A model vendor's default URL, and the environment variables that configure its API."""

    url: str | None
    url_variable: str
    key_headers: dict[str, str]
    """The header name for each API key variable. The first variable that is set is used."""
    key_variable: str
    """The default variable among `key_headers`."""
    domains: tuple[str, ...]
    """The host name suffixes that belong to the vendor."""
    header_variables: dict[str, str] = {}
    custom_headers_variable: str = ""
    create_credentials: Callable[[], CloudCredentials[Any]] | None = None
    prefers_default_credentials: bool = False
    """Whether `create_credentials` is used when there is no key, without `use_default_credentials`."""

    def read_headers(self, environ: Mapping[str, str]) -> dict[str, str]:
        variable_headers = {
            header: environ[name] for name, header in self.header_variables.items() if environ.get(name)
        }
        lines = (line.partition(":") for line in environ.get(self.custom_headers_variable, "").split("\n"))
        return variable_headers | {name.strip(): value.strip() for name, colon, value in lines if colon}


class ModelEndpoint(Provider, kw_only=True):
    """A model served by an HTTP API. A subclass supplies the vendor and the wire format."""

    is_model: ClassVar[bool] = True
    shorthand: ClassVar[str] = "model"
    isolation: ClassVar[str] = "separate server"
    has_model_field: ClassVar[bool] = True
    """False if the URL names the model and the body does not."""

    model: Annotated[str, Meta(min_length=1)]
    base_url: str | None = None
    api_key: Annotated[
        str | None, Meta(description="Write ${NAME}. A host named in base_url gets no key without this.")
    ] = None
    auth_header: Annotated[
        str | None, Meta(description="The header that carries the key; `authorization` sends it as Bearer.")
    ] = None
    use_default_credentials: Annotated[
        bool, Meta(description="Get tokens from google-auth, botocore or azure-identity, for any host.")
    ] = False
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    params: Annotated[dict[str, Any], Meta(description="More fields of the request body, sent as is.")] = (
        msgspec.field(default_factory=dict)
    )

    def _get_vendor(self) -> VendorConfig:
        raise NotImplementedError

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        """Return the request URL and the headers that the API requires."""
        raise NotImplementedError

    def _build_static_fields(self) -> dict[str, Any]:
        """Return the body fields that come from settings. `None` values are not sent."""
        raise NotImplementedError

    def _build_request_fields(self, request: Request) -> dict[str, Any]:
        raise NotImplementedError

    def _build_response(self, request: Request, http_response: HttpResponse) -> Response:
        raise NotImplementedError

    def _get_parsing_settings(self) -> list[object]:
        """Return the settings that affect response parsing, for the cache key."""
        return []

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        vendor = self._get_vendor()
        url = self.base_url if self.base_url is not None else environ.get(vendor.url_variable) or vendor.url
        if url is None:
            raise ValueError(f"set base_url, or {vendor.url_variable} in the environment.")
        base_url = ParsedUrl.parse(url, vendor.url_variable if self.base_url is None else "base_url")
        self._parsed_base_url = base_url.append_path("")
        self._is_vendor_host: bool = base_url.host.endswith(vendor.domains)
        # A suite may be untrusted, so API keys from the environment are not sent to a host that it names.
        self._is_trusted_host = (
            self.base_url is None or (vendor.url or "").removesuffix("/v1") == base_url.origin
        )
        auth_header = self._build_auth_header(vendor, environ)
        self._endpoint, required_headers = self._build_endpoint(self._parsed_base_url, environ)
        self._url = self._endpoint.url
        self._headers = validate_headers(
            {"content-type": "application/json", **required_headers}
            | (vendor.read_headers(environ) if self._is_trusted_host else {})
            | auth_header
            | base_url.build_basic_auth_header()
            | self.headers
        )
        self._body = self._build_static_body()
        public_headers = remove_credentials(self._headers)
        public_headers.pop(self._auth_header_name, None)
        key_parts = [self._endpoint.redacted_url, public_headers, *self._get_parsing_settings()]
        self._key_prefix = msgspec.json.encode(key_parts, order="sorted") + b"\n"
        self._transport = HttpTransport(base_url, environ)
        self._cloud_credentials = self._select_cloud_credentials(vendor)
        self.use_default_credentials = False  # A default is omitted from fingerprints.

    def _select_cloud_credentials(self, vendor: VendorConfig) -> CloudCredentials[Any] | None:
        has_key = self.api_key is not None or bool(self._key) or "authorization" in self._headers
        if self.use_default_credentials:
            if vendor.create_credentials is None:
                raise ValueError("use_default_credentials is for Vertex, Bedrock and Azure.")
            if has_key:
                raise ValueError("use_default_credentials cannot be combined with api_key or a login.")
        elif has_key or not (vendor.prefers_default_credentials and self._is_trusted_host):
            return None
        return vendor.create_credentials() if vendor.create_credentials else None

    def _build_auth_header(self, vendor: VendorConfig, environ: Mapping[str, str]) -> dict[str, str]:
        key, header = self.api_key, vendor.key_headers[vendor.key_variable]
        if key is None and self._is_trusted_host and not self.use_default_credentials:
            candidates = (
                (environ[name], default_header)
                for name, default_header in vendor.key_headers.items()
                if environ.get(name)
            )
            key, header = next(candidates, (None, header))
        self._key = (key or "").strip()
        self._auth_header_name = header = (self.auth_header or header).lower()
        if not self._key:
            return {}
        if header == "authorization" and self._parsed_base_url.login:
            raise ValueError("the URL contains a login and an API key is also set. Only one can be sent.")
        return {header: f"Bearer {self._key}" if header == "authorization" else self._key}

    def _build_static_body(self) -> dict[str, Any]:
        model = self.model if self.has_model_field else None
        return _merge_fields(omit_unset_fields(model=model, **self._build_static_fields()), self.params)

    def resolved(self) -> dict[str, Any]:
        return {"base_url": self._parsed_base_url.redacted_url}

    def credentials(self) -> list[str]:
        secrets = [self._key, *extract_credentials(self._headers), *self._parsed_base_url.get_credentials()]
        return [secret for secret in dict.fromkeys(secrets + self._transport.get_credentials()) if secret]

    def require_credentials(self) -> None:
        if self._cloud_credentials:
            self._cloud_credentials.require_library()
        if self._is_vendor_host and (hint := self._get_auth_hint()):
            raise ValueError(f"{self._parsed_base_url.host} needs a key. {hint}")

    def _get_auth_hint(self) -> str:
        """Return a hint on configuring an API key, or "" if one is already sent."""
        if self._key or self._cloud_credentials or any(map(is_credential, self._headers)):
            return ""
        vendor = self._get_vendor()
        name = vendor.key_variable
        if self.api_key is not None:
            return "No key is sent, because api_key is empty."
        if self._is_trusted_host:
            hint = f"Set {name} in the environment."
        else:
            hint = f"{name} is not sent to a host that a suite names, unless it asks with "
            hint += f"`api_key: ${{{name}}}`."
        if vendor.create_credentials:
            hint += " To use your cloud identity, set `use_default_credentials: true`."
        return hint

    def prepare(self, request: Request) -> bytes:
        return self._key_prefix + msgspec.json.encode(
            _merge_fields(self._body, self._build_request_fields(request))
        )

    def open_workspace(
        self, request: Request, prepared: bytes
    ) -> contextlib.AbstractAsyncContextManager[object]:
        credentials = self._cloud_credentials
        return self._prefetch_token(credentials) if credentials else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _prefetch_token(self, credentials: CloudCredentials[Any]) -> AsyncIterator[None]:
        """Keep a token refresh out of a trial's latency. `send` retries a transient failure."""
        try:
            async with asyncio.timeout(self.timeout_s):
                await credentials.fetch_token()
        except (ProviderError, TimeoutError) as error:
            if isinstance(error, ProviderError) and not error.retry:
                raise
        yield

    async def _post_body(self, body: bytes) -> HttpResponse:
        if not (credentials := self._cloud_credentials):
            return await self._transport.request("POST", self._url, self._headers, body)
        added = credentials.build_headers(await credentials.fetch_token(), self._url, self._headers, body)
        http_response = await self._transport.request("POST", self._url, self._headers | added, body)
        # These tokens are unknown at setup, so they are redacted here. An error may quote them.
        text = http_response.text
        for secret in extract_credentials(added):
            if len(secret) >= _MIN_REDACTED_LENGTH:
                text = text.replace(secret, "[secret]").replace(secret.replace("/", r"\/"), "[secret]")
        return replace(http_response, text=text)

    async def send(self, request: Request, prepared: bytes) -> Response:
        body, call = prepared[len(self._key_prefix) :], None
        if session := current_replay.get():
            headers = self._headers | {"timeout_s": f"{self.timeout_s:g}"}
            call = session.begin_call("POST", self._url, headers, body)
            if stored := call.response:
                await asyncio.sleep(stored.latency_ms / 1000)
                return self._build_response(
                    request, HttpResponse(stored.status, stored.headers, stored.body.decode())
                )
        started_at = time.perf_counter()
        http_response = await self._post_body(body)
        response = self._build_response(request, http_response) if http_response.status < 300 else None
        if call:
            content, latency_ms = (
                http_response.text.encode(errors="replace"),
                (time.perf_counter() - started_at) * 1000,
            )
            call.finish(
                RecordedResponse(http_response.status, dict(http_response.headers), content, latency_ms)
            )
        if response is None:
            raise make_model_error(http_response, self._get_auth_hint())
        return response

    async def close(self) -> None:
        await self._transport.close()


def omit_unset_fields(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _merge_fields(first: dict[str, Any], second: dict[str, Any], key_prefix: str = "") -> dict[str, Any]:
    """Merge `first` and `second` recursively. Raise `ValueError` if both set the same key."""
    merged = first | second
    if len(merged) == len(first) + len(second):
        return merged
    for name in sorted(first.keys() & second.keys()):
        if not (isinstance(first[name], dict) and isinstance(second[name], dict)):
            raise ValueError(
                f"params cannot set {key_prefix + name!r} here: a setting, the prompt, "
                "the seed, the tools or a judge's structured_output already does."
            )
        merged[name] = _merge_fields(first[name], second[name], f"{key_prefix}{name}.")
    return merged


_REQUIRED_PARAM_VALUES = {"stream": False, "background": False, "n": 1}
"""Any other value of these parameters yields something other than one complete response."""


def describe_refusal(text: str | None) -> dict[str, Any]:
    """Return the metadata for a refusal. Its `text` is not an answer, so checks must not receive it."""
    return {"refusal": text} if text else {}


class ChatModelEndpoint(ModelEndpoint, kw_only=True):
    """A model endpoint that generates a response to chat messages."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    reasoning_effort: str | None = None
    structured_output: Annotated[
        bool, Meta(description="Send a judge's JSON Schema. Turn it off for a server that rejects one.")
    ] = True
    split_thinking: Annotated[
        bool, Meta(description="Move a leading <think> block from the answer to its reasoning.")
    ] = True

    def _build_settings_body(self) -> dict[str, Any]:
        """Return the body fields that come from API-specific settings. `None` values are not sent."""
        raise NotImplementedError

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        raise NotImplementedError

    def _parse_response(self, http_response: HttpResponse) -> Response:
        raise NotImplementedError

    def _build_static_fields(self) -> dict[str, Any]:
        for name, required_value in _REQUIRED_PARAM_VALUES.items():
            if self.params.get(name) not in (None, required_value):
                raise ValueError(
                    f"params cannot set {name!r}: a trial requires exactly one complete response."
                )
        return {"temperature": self.temperature, "top_p": self.top_p} | self._build_settings_body()

    def _build_request_fields(self, request: Request) -> dict[str, Any]:
        if request.embed:
            raise ValueError("a chat model cannot embed texts. Use `type: embeddings`.")
        return self._build_request_body(request, request.reply_schema if self.structured_output else None)

    def _build_response(self, request: Request, http_response: HttpResponse) -> Response:
        response = self._parse_response(http_response)
        return split_thinking(response) if self.split_thinking else response

    def _get_parsing_settings(self) -> list[object]:
        return [self.split_thinking]

    def get_limit_setting_name(self) -> str:
        return "max_tokens"


_THINK_OPEN_TAG, _THINK_CLOSE_TAG = "<think>", "</think>"
_QUOTE_PREFIXES = tuple(" \t`'\"“‘([*")  # noqa: RUF001


def split_thinking(response: Response) -> Response:
    """Return `response` with any leading `<think>` block moved from `output` to `reasoning`."""
    if "think>" not in response.output:
        return response
    before, closed, answer = response.output.lstrip().partition(_THINK_CLOSE_TAG)
    if before.startswith(_THINK_OPEN_TAG):
        # In a complete response such as "<think> is a tag", the tag is literal text.
        if not closed and response.stop == "end" and before.startswith(f"{_THINK_OPEN_TAG} "):
            return response
    elif not closed or response.reasoning or _is_literal_tag(before, answer, response):
        return response
    thinking = response.reasoning or before.removeprefix(_THINK_OPEN_TAG).strip()
    return replace(response, output=answer.lstrip(), reasoning=thinking or None)


def _is_literal_tag(before: str, after: str, response: Response) -> bool:
    """Return whether a closing tag is answer text, and not the end of a block that the prompt opened."""
    mid_sentence = before.endswith(_QUOTE_PREFIXES) and not before.rstrip(" ").endswith((".", "!", "?", "\n"))
    introduced = before.rstrip().endswith(":") if before else after.startswith(" ")
    in_code = before.count("```") % 2 == 1
    ends_answer = not after.strip() and response.stop != "length"
    return _THINK_OPEN_TAG in before or mid_sentence or introduced or in_code or ends_answer
