"""The text generation and embedding providers for OpenAI, Azure OpenAI and compatible servers."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from errorbar.provider_errors import ProviderError
from errorbar.providers import openai_chat, openai_responses, openai_service
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import decode_response, make_bad_response_error, make_model_error
from errorbar.providers.model_api import ChatModelEndpoint, ModelEndpoint, VendorConfig
from errorbar.providers.openai_service import OpenRouterUsage
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import Request, Response, TokenCount, Usage

_GPT_VERSION = re.compile(r"gpt-([0-9])(?:\.([0-9]+))?(?![0-9])(?!.*chat)")
_RESPONSES_PATH = "/v1/responses"
"""OpenAI has no error code for tools that the chat API rejects, but its message names this path."""


class OpenAIProvider(ChatModelEndpoint, kw_only=True):
    """A model served by the Chat Completions or Responses API of OpenAI, Azure or a compatible server."""

    api: Annotated[
        Literal["chat", "responses"] | None,
        Meta(description="By default chat, or responses for tools that the model rejects on chat."),
    ] = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    limit_name: Annotated[
        Literal["max_tokens", "max_completion_tokens"] | None,
        Meta(description="The name under which the chat API is sent max_tokens."),
    ] = None
    azure: openai_service.AzureUrlScheme = None
    api_version: openai_service.ApiVersion = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        alternative = replace(self, api="responses", limit_name=None) if self.api is None else None
        if self.api == "chat":
            self.api = None  # Fingerprints omit `api: chat`, as they do every default.
        super().setup(suite_directory, environ)
        self._responses_provider: OpenAIProvider | None = None
        self._has_rejected_tools = False
        if alternative:
            # Settings that are valid only for the chat API leave no alternative.
            with contextlib.suppress(ValueError):
                alternative.setup(suite_directory, environ)
                alternative._transport = self._transport
                alternative._cloud_credentials = self._cloud_credentials
                self._responses_provider = alternative

    def _is_known_to_reject_tools(self) -> bool:
        """Return whether OpenAI's chat API rejects tools for this model. A gateway may accept them."""
        if not (self._is_vendor_host and (match := _GPT_VERSION.match(self.model))):
            return False
        version, effort = (int(match[1]), int(match[2] or 0)), self._body.get("reasoning_effort")
        # From 5.6, reasoning is on by default.
        return effort != "none" and version >= ((5, 4) if effort else (5, 6))

    def _select_provider(self, request: Request) -> OpenAIProvider:
        """Return the provider whose format `request` is prepared in. It depends on no earlier call."""
        # The Responses API's turn is a list of items, and the chat API's is one message.
        if (request.tools and self._responses_provider) and (
            self._is_known_to_reject_tools() or any(isinstance(part.turn, list) for part in request.messages)
        ):
            return self._responses_provider
        return self

    def prepare(self, request: Request) -> bytes:
        provider = self._select_provider(request)
        return super().prepare(request) if provider is self else provider.prepare(request)

    async def send(self, request: Request, prepared: bytes) -> Response:
        if (provider := self._select_provider(request)) is not self:
            return await provider.send(request, prepared)
        alternative = self._responses_provider
        if not (request.tools and alternative) or any(message.turn for message in request.messages):
            return await super().send(request, prepared)
        if not self._has_rejected_tools:
            try:
                return await super().send(request, prepared)
            except ProviderError as error:
                if error.fault != "rejected" or _RESPONSES_PATH not in str(error):
                    raise
                self._has_rejected_tools = True
        return await alternative.send(request, alternative.prepare(request))

    def _get_vendor(self) -> VendorConfig:
        return openai_service.select_vendor(self.azure)

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        path, deployment = (
            ("/responses", None) if self.api == "responses" else ("/chat/completions", self.model)
        )
        self._version = openai_service.resolve_api_version(self.azure, self.api_version, environ)
        return openai_service.build_endpoint_url(base_url, path, self.azure, self._version, deployment), {}

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | ({"api_version": self._version} if self._version else {})

    def _build_settings_body(self) -> dict[str, Any]:
        if self.api != "responses":
            # OpenAI's reasoning models reject the old name, and Ollama ignores the new one.
            default_name = "max_completion_tokens" if self._is_vendor_host or self.azure else "max_tokens"
            return {
                self.limit_name or default_name: self.max_tokens,
                "reasoning_effort": self.reasoning_effort,
            }
        if self.limit_name:
            raise ValueError(
                "limit_name is for `api: chat`. The Responses API always uses max_output_tokens."
            )
        return {
            "max_output_tokens": self.max_tokens,
            "reasoning": {"effort": self.reasoning_effort} if self.reasoning_effort else None,
            # By default, the server stores every prompt and response.
            "store": None if "store" in self.params else False,
        }

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        response_format = None if schema is None else {"name": "reply", "strict": True, "schema": schema}
        if self.api != "responses":
            fields = openai_chat.build_body(request, response_format)
            if "seed" in fields and self._parsed_base_url.host.endswith(".mistral.ai"):
                fields["random_seed"] = fields.pop("seed")
            return fields
        fields = openai_responses.build_body(request, response_format)
        if self._is_vendor_host and self._body["store"] is False:
            fields["input"] = openai_responses.drop_stored_references(fields["input"])
        return fields

    def _parse_response(self, http_response: HttpResponse) -> Response:
        if self.api != "responses":
            return openai_chat.parse_response(http_response)
        # llama.cpp reports a response as completed even if it was truncated.
        return openai_responses.parse_response(
            http_response, None if self._is_vendor_host else self.max_tokens
        )


class _EmbeddingUsage(OpenRouterUsage):
    prompt_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None


class _Embedding(Struct):
    embedding: list[float]
    index: int | None = None


class _EmbeddingsResponse(Struct):
    data: list[_Embedding] | None = None
    model: str | None = None
    usage: _EmbeddingUsage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_EmbeddingsResponse)


class EmbeddingsProvider(ModelEndpoint, kw_only=True):
    """An embedding model served by OpenAI, Azure or a compatible server."""

    dimensions: Annotated[int, Meta(ge=1)] | None = None
    azure: openai_service.AzureUrlScheme = None
    api_version: openai_service.ApiVersion = None

    def _get_vendor(self) -> VendorConfig:
        return openai_service.select_vendor(self.azure)

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        self._version = openai_service.resolve_api_version(self.azure, self.api_version, environ)
        return openai_service.build_endpoint_url(
            base_url, "/embeddings", self.azure, self._version, self.model
        ), {}

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | ({"api_version": self._version} if self._version else {})

    def _build_static_fields(self) -> dict[str, Any]:
        if self.params.get("encoding_format", "float") != "float":
            raise ValueError("params cannot set 'encoding_format': vectors are read as lists of numbers.")
        return {"dimensions": self.dimensions}

    def _build_request_fields(self, request: Request) -> dict[str, Any]:
        if not request.embed:
            raise ValueError("an `embeddings` provider embeds texts for checks, and cannot answer a prompt.")
        return {"input": request.embed}

    def _build_response(self, request: Request, http_response: HttpResponse) -> Response:
        result = decode_response(http_response, _DECODER)
        if result.error:
            raise make_model_error(http_response, error=result.error)
        items = result.data or []
        if len(items) != len(request.embed):
            raise make_bad_response_error(
                http_response, f"the response has {len(items)} vectors for {len(request.embed)} texts"
            )
        if any(item.index is not None for item in items):
            # Servers built on protocol buffers omit an index of 0.
            items.sort(key=lambda item: item.index or 0)
            if [item.index or 0 for item in items] != list(range(len(items))):
                raise make_bad_response_error(http_response, "the vectors' indexes do not match the texts")
        vectors = [item.embedding for item in items]
        if not vectors[0] or len(set(map(len, vectors))) > 1:
            raise make_bad_response_error(http_response, "the vectors are empty or differ in length")
        usage = result.usage or _EmbeddingUsage()
        tokens = usage.total_tokens if usage.prompt_tokens is None else usage.prompt_tokens
        return Response(
            msgspec.json.encode(vectors).decode(),
            usage=None if tokens is None else Usage(input_tokens=tokens, output_tokens=0),
            model=result.model,
            cost_usd=usage.compute_cost_usd(),
        )
