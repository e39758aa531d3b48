"""URLs, API versions, token usage and cost for OpenAI-compatible APIs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import quote

from msgspec import Meta, Struct
from msgspec.structs import replace

from errorbar.providers.cloud_credentials import EntraCredentials
from errorbar.providers.model_api import VendorConfig
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import TokenCount, Usage

AzureUrlScheme = Annotated[
    Literal["classic", "v1"] | None,
    Meta(description="Azure's URL scheme. base_url is then the endpoint, and model the deployment."),
]
ApiVersion = Annotated[str | None, Meta(description="Azure's api-version.")]

_OPENAI = VendorConfig(
    url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_headers={"OPENAI_API_KEY": "authorization"},
    key_variable="OPENAI_API_KEY",
    domains=("api.openai.com", ".openai.azure.com"),
    header_variables={"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"},
    custom_headers_variable="OPENAI_CUSTOM_HEADERS",
)
_AZURE = replace(
    _OPENAI,
    url=None,
    url_variable="AZURE_OPENAI_ENDPOINT",
    key_headers={"AZURE_OPENAI_AD_TOKEN": "authorization", "AZURE_OPENAI_API_KEY": "api-key"},
    key_variable="AZURE_OPENAI_API_KEY",
    domains=(".azure.com",),
    create_credentials=EntraCredentials,
)


def select_vendor(azure: AzureUrlScheme) -> VendorConfig:
    return _AZURE if azure else _OPENAI


def resolve_api_version(
    azure: AzureUrlScheme, api_version: str | None, environ: Mapping[str, str]
) -> str | None:
    if api_version and not azure:
        raise ValueError("api_version is for Azure. Add `azure: classic` or `azure: v1`.")
    if azure == "classic" and not (api_version := api_version or environ.get("OPENAI_API_VERSION")):
        raise ValueError("azure: classic needs api_version, or OPENAI_API_VERSION in the environment.")
    return api_version


def build_endpoint_url(
    base_url: ParsedUrl, path: str, azure: AzureUrlScheme, version: str | None, deployment: str | None
) -> ParsedUrl:
    """Return the URL for `path`. `deployment` is set for an API that classic Azure serves per deployment."""
    if azure == "classic":
        path = f"/openai/deployments/{quote(deployment, safe='')}{path}" if deployment else f"/openai{path}"
    elif azure == "v1":
        path = f"/openai/v1{path}"
    if azure:
        base_url = replace(base_url, path=base_url.path.removesuffix("/openai/v1").removesuffix("/openai"))
    return base_url.append_path(path).append_query({"api-version": version} if version else {})


class TokenDetails(Struct):
    cached_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    cache_creation_tokens: TokenCount | None = None
    """LiteLLM's name for `cache_write_tokens`."""


class OpenRouterUsage(Struct):
    """The cost fields that OpenRouter adds to `usage`. Other servers may use other types for them."""

    cost: Any = None
    is_byok: Any = None
    cost_details: Any = None

    def compute_cost_usd(self) -> float | None:
        parts = [self.cost]
        if self.is_byok:
            # With the user's own upstream key, `cost` is only the router's fee.
            details = self.cost_details if isinstance(self.cost_details, dict) else {}
            parts.append(details.get("upstream_inference_cost"))
        return (
            float(sum(parts))
            if all(type(part) in (int, float) and 0 <= part < 2**53 for part in parts)
            else None
        )


def build_usage(
    input_tokens: int | None,
    output_tokens: int | None,
    input_details: TokenDetails | None,
    output_details: TokenDetails | None,
) -> Usage:
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=input_details.cached_tokens if input_details else None,
        reasoning_tokens=output_details.reasoning_tokens if output_details else None,
        cache_write_tokens=(input_details.cache_creation_tokens or input_details.cache_write_tokens)
        if input_details
        else None,
    )
