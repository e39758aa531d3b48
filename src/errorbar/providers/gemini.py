"""The providers for `generateContent` on the Gemini API and on Vertex AI."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

from msgspec import Meta

from errorbar.providers import gemini_content
from errorbar.providers.cloud_credentials import GoogleCredentials
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.model_api import ChatModelEndpoint, VendorConfig, omit_unset_fields
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import Request, Response

_GEMINI = VendorConfig(
    url="https://generativelanguage.googleapis.com",
    url_variable="GOOGLE_GEMINI_BASE_URL",
    key_headers={"GOOGLE_API_KEY": "x-goog-api-key", "GEMINI_API_KEY": "x-goog-api-key"},
    key_variable="GEMINI_API_KEY",
    domains=(".googleapis.com",),
)
_VERSION_SUFFIX = re.compile(r"/v\d\w*$")
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


class GeminiProvider(ChatModelEndpoint, kw_only=True):
    """A model served by the Gemini API."""

    has_model_field: ClassVar[bool] = False
    default_api_version: ClassVar[str] = "v1"
    parameters_key: ClassVar[str] = "parametersJsonSchema"
    """Field names are in camel case or snake case as Google's SDK sends them."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    api_version: Annotated[str, Meta(pattern=r"^v\d\w*$")] | None = None

    def _get_vendor(self) -> VendorConfig:
        return _GEMINI

    def _build_model_path(self) -> str:
        return self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        if ".." in (model_path := self._build_model_path()):
            raise ValueError(f"the model's path {model_path!r} cannot contain '..'.")
        if not _VERSION_SUFFIX.search(base_url.path):
            base_url = base_url.append_path(f"/{self.api_version or self.default_api_version}")
        elif self.api_version:
            raise ValueError("base_url ends in an API version, and api_version is also set. Remove one.")
        return base_url.append_path(f"/{quote(model_path, safe='/@:')}:generateContent"), {}

    def _build_static_fields(self) -> dict[str, Any]:
        match self.params:
            case {"generationConfig": {"candidateCount": count}} if count != 1:
                raise ValueError("params cannot set 'candidateCount': a trial requires exactly one response.")
        effort = self.reasoning_effort
        config = omit_unset_fields(
            temperature=self.temperature,
            topP=self.top_p,
            maxOutputTokens=self.max_tokens,
            thinkingConfig={"thinking_level": effort.upper()} if effort else None,
        )
        return {"generationConfig": config or None}

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        return gemini_content.build_body(request, schema, self.parameters_key)

    def _parse_response(self, http_response: HttpResponse) -> Response:
        return gemini_content.parse_response(http_response)


class VertexProvider(GeminiProvider, kw_only=True):
    """A Gemini model served by Vertex AI."""

    default_api_version: ClassVar[str] = "v1beta1"
    parameters_key: ClassVar[str] = "parameters_json_schema"

    project: Annotated[str | None, Meta(description="By default, GOOGLE_CLOUD_PROJECT.")] = None
    location: Annotated[str | None, Meta(description="By default, GOOGLE_CLOUD_LOCATION or global.")] = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        self.project = self.project or environ.get("GOOGLE_CLOUD_PROJECT") or None
        self.location = self.location or environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        # The location is a part of the host name.
        if not re.fullmatch(r"[a-z][a-z0-9-]*", self.location):
            raise ValueError(f"location must be a name such as us-central1 or global, not {self.location!r}.")
        super().setup(suite_directory, environ)

    def _get_vendor(self) -> VendorConfig:
        host = _VERTEX_HOSTS.get(str(self.location), f"{self.location}-aiplatform.googleapis.com")
        return VendorConfig(
            url=f"https://{host}",
            url_variable="GOOGLE_VERTEX_BASE_URL",
            key_headers={"VERTEX_API_KEY": "x-goog-api-key"},
            key_variable="VERTEX_API_KEY",
            domains=(".googleapis.com",),
            create_credentials=GoogleCredentials,
            prefers_default_credentials=True,
        )

    def _build_model_path(self) -> str:
        path = self.model
        if not path.startswith(("projects/", "publishers/", "models/", "endpoints/")):
            publisher, _, name = path.rpartition("/")
            path = f"publishers/{publisher or 'google'}/models/{name}"
        # An API key identifies its project.
        if path.startswith("projects/") or (self._key and not self.project):
            return path
        if not self.project:
            raise ValueError("set project, or GOOGLE_CLOUD_PROJECT in the environment.")
        return f"projects/{self.project}/locations/{self.location}/{path}"
