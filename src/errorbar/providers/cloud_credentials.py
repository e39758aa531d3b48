"""Short-lived credentials from google-auth, botocore and azure-identity, which cache and refresh them."""

import asyncio
import importlib.util
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar

lazy from azure.identity import DefaultAzureCredential, get_bearer_token_provider
lazy from botocore.auth import SigV4Auth
lazy from botocore.awsrequest import AWSRequest
lazy from botocore.exceptions import ConnectionError as AwsConnectionError
lazy from botocore.exceptions import HTTPClientError, NoCredentialsError
lazy from botocore.session import Session
lazy from google.auth import default as load_google_credentials
lazy from google.auth.exceptions import TransportError
lazy from google.auth.transport.requests import Request as GoogleRequest

from errorbar.errors import format_install_hint
from errorbar.provider_errors import ProviderError, format_error_excerpt


class CloudCredentials[Token]:
    """A vendor's default credential chain. Nothing is imported or read before the first call."""

    library: ClassVar[str]
    module: ClassVar[str]
    extra: ClassVar[str]

    def __init__(self) -> None:
        self._pending: Future[Token] | None = None
        self._has_succeeded = False

    def require_library(self) -> None:
        try:
            is_installed = importlib.util.find_spec(self.module) is not None
        except ModuleNotFoundError:
            is_installed = False
        if not is_installed:
            raise ValueError(f"default credentials need {self.library}. {format_install_hint(self.extra)}")

    async def fetch_token(self) -> Token:
        """Return a valid token. The library may block, so concurrent calls share one lookup in a thread."""
        if self._pending is None or self._pending.done():
            self._pending = Future()
            # A running future cannot be cancelled, so one call's timeout does not affect the others.
            self._pending.set_running_or_notify_cancel()
            threading.Thread(target=self._resolve_future, args=(self._pending,), daemon=True).start()
        return await asyncio.wrap_future(self._pending)

    def build_headers(
        self, token: Token, url: str, headers: Mapping[str, str], body: bytes
    ) -> dict[str, str]:
        """Return the headers that authenticate a POST request."""
        raise NotImplementedError

    def _load_token(self) -> Token:
        raise NotImplementedError

    def _is_transient(self, error: Exception) -> bool:
        return False

    def _resolve_future(self, future: Future[Token]) -> None:
        try:
            token = self._load_token()
        except Exception as error:
            # Credentials that have worked are configured correctly, so a failed refresh is retried.
            retry = not isinstance(error, ImportError) and (self._has_succeeded or self._is_transient(error))
            message = f"{self.library} could not get credentials: {format_error_excerpt(str(error))}"
            future.set_exception(ProviderError("unavailable" if retry else "blocked", message, retry=retry))
        else:
            self._has_succeeded = True
            future.set_result(token)


class GoogleCredentials(CloudCredentials[str]):
    library, module, extra = "google-auth", "google.auth", "vertex"
    _credentials: Any = None

    def _load_token(self) -> str:
        if self._credentials is None:
            scopes = ["https://www.googleapis.com/auth/cloud-platform"]
            self._credentials, _ = load_google_credentials(scopes=scopes)
        if not self._credentials.valid:
            self._credentials.refresh(GoogleRequest())
        return str(self._credentials.token)

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, TransportError) or getattr(error, "retryable", False)

    def build_headers(self, token: str, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        project = self._credentials.quota_project_id
        return {"authorization": f"Bearer {token}"} | ({"x-goog-user-project": project} if project else {})


class EntraCredentials(CloudCredentials[str]):
    library, module, extra = "azure-identity", "azure.identity", "azure"
    _token_provider: Callable[[], str] | None = None

    def _load_token(self) -> str:
        if self._token_provider is None:
            scope = "https://cognitiveservices.azure.com/.default"
            self._token_provider = get_bearer_token_provider(DefaultAzureCredential(), scope)
        return self._token_provider()

    def build_headers(self, token: str, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        return {"authorization": f"Bearer {token}"}


class AwsCredentials(CloudCredentials[Any]):
    library, module, extra = "botocore", "botocore", "bedrock"
    _credentials: Any = None

    def __init__(self, region: str, profile: str | None) -> None:
        super().__init__()
        self._region, self._profile = region, profile

    def _load_token(self) -> Any:
        self._credentials = self._credentials or Session(profile=self._profile).get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        return self._credentials.get_frozen_credentials()

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, AwsConnectionError | HTTPClientError)

    def build_headers(self, token: Any, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        request = AWSRequest("POST", url, dict(headers), body)
        SigV4Auth(token, "bedrock", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}
