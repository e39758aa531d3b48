"""The provider for Amazon Bedrock's Converse API."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

from msgspec import Meta

from errorbar.providers import bedrock_converse
from errorbar.providers.cloud_credentials import AwsCredentials
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.model_api import ChatModelEndpoint, VendorConfig, omit_unset_fields
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import Request, Response


class BedrockProvider(ChatModelEndpoint, kw_only=True):
    """A model served by Amazon Bedrock. `model` is a model id, an inference profile or an ARN."""

    has_model_field: ClassVar[bool] = False

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    region: Annotated[str | None, Meta(description="By default, AWS_REGION or AWS_DEFAULT_REGION.")] = None
    profile: Annotated[str | None, Meta(description="The AWS profile that holds the credentials.")] = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        region = self.region = self.region or environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION")
        if not region:
            raise ValueError("set region, or AWS_REGION in the environment.")
        # The region is a part of the host name.
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", region):
            raise ValueError(f"region must be a name such as us-east-1, not {region!r}.")
        self._vendor = VendorConfig(
            url=environ.get("AWS_ENDPOINT_URL") or f"https://bedrock-runtime.{region}.amazonaws.com",
            url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            key_headers={"AWS_BEARER_TOKEN_BEDROCK": "authorization"},
            key_variable="AWS_BEARER_TOKEN_BEDROCK",
            domains=(".amazonaws.com", ".api.aws"),
            create_credentials=partial(AwsCredentials, region, self.profile),
            prefers_default_credentials=True,
        )
        super().setup(suite_directory, environ)
        self.profile = None  # A default is omitted from fingerprints.

    def _get_vendor(self) -> VendorConfig:
        return self._vendor

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        return base_url.append_path(f"/model/{quote(self.model, safe='')}/converse"), {}

    def _build_static_fields(self) -> dict[str, Any]:
        config = omit_unset_fields(maxTokens=self.max_tokens, temperature=self.temperature, topP=self.top_p)
        effort = {"effort": self.reasoning_effort} if self.reasoning_effort else None
        return {"inferenceConfig": config or None, "outputConfig": effort}

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        return bedrock_converse.build_body(request, schema)

    def _parse_response(self, http_response: HttpResponse) -> Response:
        return bedrock_converse.parse_response(http_response)
