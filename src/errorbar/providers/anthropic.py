"""The provider for Anthropic's Messages API and compatible servers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from errorbar.providers import anthropic_messages
from errorbar.providers.base import PositiveSeconds
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.model_api import ChatModelEndpoint, VendorConfig
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import Request, Response

_API_VERSION = "2026-10-21"
_API_VERSION_WITH_SAMPLING = "2023-06-01"
"""Later versions reject temperature, top_p and top_k."""

_ANTHROPIC = VendorConfig(
    url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_headers={"ANTHROPIC_API_KEY": "x-api-key", "ANTHROPIC_AUTH_TOKEN": "authorization"},
    key_variable="ANTHROPIC_API_KEY",
    domains=("api.anthropic.com",),
    custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS",
)

_DEFAULT_MAX_TOKENS = 32_000
_HIGH_EFFORT_MAX_TOKENS = 64_000
"""The lowest maximum among Claude 3.7 and later models, apart from `_MODEL_MAX_TOKENS`."""
_MODEL_MAX_TOKENS = (
    (r"claude-(instant|v?[12]\b|3\b(?![-.]7))", 4096),
    (r"claude-(4(-1)?-opus|opus-4([-.][01])?(?![-.]\d\b))\b", 32_000),
)
"""Output limits by model name pattern. A larger `max_tokens` gets HTTP 400."""
_MIN_TIMEOUT_S = 600
_TOKENS_PER_HOUR = 128_000
"""The generation rate that Anthropic's SDK assumes for a request without streaming."""


class AnthropicProvider(ChatModelEndpoint, kw_only=True):
    """A model served by Anthropic's Messages API or a compatible server."""

    timeout_s: PositiveSeconds | None = None  # type: ignore[assignment]  # `setup` replaces None.
    max_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Thinking counts. By default 32,000, or 64,000 at high effort."),
    ] = None
    api_version: Annotated[str | None, Meta(description="The anthropic-version header.")] = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        super().setup(suite_directory, environ)
        if self.timeout_s is None:
            # A timeout that counts as a failure is a grading criterion, so it must not follow `max_tokens`.
            is_graded = "timeout" in self.count_as_failure
            generation_s = 0 if is_graded else self._body["max_tokens"] * 3600 // _TOKENS_PER_HOUR
            self.timeout_s = max(_MIN_TIMEOUT_S, generation_s)

    def _get_vendor(self) -> VendorConfig:
        return _ANTHROPIC

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        settings = {"temperature": self.temperature, "top_p": self.top_p} | self.params
        sampling = [name for name in ("temperature", "top_p", "top_k") if settings.get(name) is not None]
        version = self.api_version or (_API_VERSION_WITH_SAMPLING if sampling else _API_VERSION)
        if sampling and self._is_vendor_host and version >= _API_VERSION:
            raise ValueError(
                f"API version {version} has no {sampling[0]}. "
                f"Remove it, or set api_version to {_API_VERSION_WITH_SAMPLING}."
            )
        path = "/messages" if base_url.path.endswith("/v1") else "/v1/messages"
        return base_url.append_path(path), {"anthropic-version": version}

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"api_version": self._headers["anthropic-version"]}

    def _build_settings_body(self) -> dict[str, Any]:
        effort = {"effort": self.reasoning_effort} if self.reasoning_effort else None
        return {"max_tokens": self.max_tokens or self._choose_max_tokens(), "output_config": effort}

    def _choose_max_tokens(self) -> int:
        """Return the default `max_tokens`. It is omitted from `resolved` to keep judge fingerprints."""
        for pattern, maximum in _MODEL_MAX_TOKENS:
            if re.search(pattern, self.model.lower()):
                return maximum
        match self.params:
            case {"thinking": {"budget_tokens": int(budget_tokens)}}:
                return min(_DEFAULT_MAX_TOKENS + budget_tokens, _HIGH_EFFORT_MAX_TOKENS)
            case {"output_config": {"effort": effort}}:
                pass
            case _:
                effort = self.reasoning_effort
        return _HIGH_EFFORT_MAX_TOKENS if effort in ("high", "xhigh", "max") else _DEFAULT_MAX_TOKENS

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        return anthropic_messages.build_body(request, schema)

    def _parse_response(self, http_response: HttpResponse) -> Response:
        return anthropic_messages.parse_response(http_response)
