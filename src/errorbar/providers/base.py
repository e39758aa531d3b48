"""The base class of providers, and the settings that all providers share."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from errorbar.records.exchange import Request, Response

PositiveSeconds = Annotated[float, Meta(gt=0, le=86_400)]


class VersionFiles(Struct, frozen=True, forbid_unknown_fields=True):
    """The files whose content identifies the version of a system under test."""

    files: Annotated[list[str], Meta(min_length=1)]


class TokenPrice(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Prices in US dollars per million tokens, and per call."""

    input: Annotated[float, Meta(ge=0)] = 0
    output: Annotated[float, Meta(ge=0)] = 0
    cached_input: Annotated[float, Meta(ge=0)] | None = None
    cache_write: Annotated[float, Meta(ge=0)] | None = None
    cache_write_1h: Annotated[float, Meta(ge=0)] | None = None
    call: Annotated[float, Meta(ge=0)] = 0


class Provider(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """A system under test. Its fields are its settings in the suite.

    A provider makes a single attempt per call. The engine handles timeouts, retries, concurrency and caching.
    """

    is_model: ClassVar[bool] = False
    """True for a model API, which requires a prompt, is cached by default, and is retried on timeout."""
    shorthand: ClassVar[str]
    """The setting that receives VALUE in the `TYPE:VALUE` shorthand."""
    isolation: ClassVar[str] = "none"
    """A description of how a trial is isolated from errorbar and from other trials."""

    id: str | None = None
    timeout_s: PositiveSeconds = 600
    retries: Annotated[int, Meta(ge=0, le=100)] = 4
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    version: str | VersionFiles | None = None
    count_as_failure: list[Literal["timeout", "crash"]] = []
    side_effects: bool = False
    only_prompts: Annotated[list[str] | None, Meta(description="The ids of the prompts to run with.")] = None
    price: TokenPrice | None = None
    capture: Annotated[bool, Meta(description="Record the model calls that the system makes.")] = True

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        """Validate the settings and load what they reference, with no call. Raise `ValueError` if invalid."""

    def resolved(self) -> dict[str, Any]:
        """Return the values from `setup` that affect answers, such as a base URL or a source digest."""
        return {}

    def describe_harness(self) -> dict[str, Any]:
        """Return `isolation`, `resource_floor` and `resource_ceiling` as strings for the run file."""
        return {"isolation": self.isolation, "resource_floor": "none", "resource_ceiling": "none"}

    def get_notice(self) -> str | None:
        """Return one line of advice on the settings, to print before a run."""
        return None

    def may_read_any_var(self) -> bool:
        """Return whether the answer may depend on vars that neither the prompt nor a setting names."""
        return not self.is_model

    def copy_with_minimum_resources(self) -> Provider | None:
        """Return a set-up copy whose resource ceiling equals its floor, or `None` unless both are set."""
        return None

    def check_host(self) -> None:
        """Raise `ValueError` if this machine is below the resource floor. Called before uncached calls."""

    def get_judge_identity(self) -> dict[str, Any]:
        """Return the entries that override those of `resolved` in a judge's fingerprint."""
        return {}

    def credentials(self) -> list[str]:
        """Return the secrets that `setup` read, so that they can be redacted from stored files."""
        return []

    def require_credentials(self) -> None:
        """Raise `ValueError` if a required API key is missing. Cached calls do not need one."""

    def prepare(self, request: Request) -> bytes:
        """Return the cache key material: every input that affects the answer, excluding credentials.

        Equal requests give equal bytes. Raise `ValueError` if this provider cannot send `request`.
        """
        raise NotImplementedError

    def open_workspace(self, request: Request, prepared: bytes) -> AbstractAsyncContextManager[object]:
        """Return a context manager whose resources one trial's calls share. Latency excludes its time.

        `request` is the trial's first request. Entry and exit may raise `ProviderError`.
        A `send` outside of a workspace opens a temporary one.
        """
        return nullcontext()

    async def send(self, request: Request, prepared: bytes) -> Response:
        """Make one attempt, or raise `ProviderError`. Cancellation stops any work that it started."""
        raise NotImplementedError

    async def close(self) -> None:
        """Release connections. A later `send` may open them again."""

    def get_limit_setting_name(self) -> str:
        """Return the name of the setting to increase when responses are truncated."""
        return "the provider's output limit"
