"""The request and response bodies of the team server's REST API."""

from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Raw, Struct

from errorbar.records.comparison import BaselineChange
from errorbar.records.listings import RunListing
from errorbar.records.settings import RunOptions

API_PREFIX = "/api/v1"
SERVER_VARIABLE, KEY_VARIABLE = "ERRORBAR_SERVER", "ERRORBAR_API_KEY"

MAX_UPLOAD_BYTES = 256 << 20
MAX_RUN_BYTES = 2 << 30
MAX_UPLOAD_TRIALS = 5_000_000
MAX_JSON_BYTES = 32 << 20
MAX_CACHE_ENTRY_BYTES = 256 << 10
MAX_CACHE_KEYS = 100
MAX_HISTORY_KEYS = 2000

AccessScope = Literal["read", "write", "trusted"]
"""Each scope includes the earlier ones. Only a trusted key writes the trials that screen other builds."""
ACCESS_SCOPES: tuple[AccessScope, ...] = get_args(AccessScope)

SuiteOrBranchName = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
"""A suite name or a branch name."""
RunId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9-]{0,63}$(?!\n)")]
CacheKey = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$", max_length=32)]
HistoryKey = Annotated[str, Meta(pattern=r"^[0-9a-z-]{1,64}$(?!\n)")]


def includes_scope(scope: AccessScope, required_scope: AccessScope) -> bool:
    return ACCESS_SCOPES.index(scope) >= ACCESS_SCOPES.index(required_scope)


class ErrorResponse(Struct, frozen=True, omit_defaults=True):
    error: str
    baseline_change: BaselineChange | None = None
    """Present if the request would change a baseline in a way that needs `accept`."""


class HealthResponse(Struct, frozen=True):
    status: Literal["ok"]
    version: str


class ApiKeyIdentity(Struct, frozen=True):
    """The user, project and scope of an API key."""

    user: str
    project: str
    scope: AccessScope


class SharedRun(RunListing, frozen=True, kw_only=True):
    shared: str
    shared_by: str
    page: str
    """The URL path of the run's page."""


class UploadResponse(Struct, frozen=True):
    run: SharedRun
    notes: list[str]
    baseline_change: BaselineChange | None = None
    """The old and new rates, if the run replaces its branch's baseline or is `pending`."""
    pending: bool = False
    """The run is a recording that replaces its branch's baseline only after an explicit accept."""


class RunList(Struct, frozen=True):
    runs: list[SharedRun]
    next: str | None
    """The `before` parameter for the next page."""


class PinRequest(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The run or the branch to pin. Exactly one is required."""

    run: RunId | None = None
    branch: SuiteOrBranchName | None = None
    accept: bool = False
    """Accept a significant drop or fewer trials. With `branch`, also accept its pending recording."""

    def __post_init__(self) -> None:
        if (self.run is None) == (self.branch is None):
            raise ValueError("name a run or a branch, but not both")


class BaselineCriteria(Struct, frozen=True):
    """The options of a run that determine which earlier runs are eligible as its baseline."""

    splits: str = ""
    """The requested splits, sorted and comma-separated."""
    stand_in: bool = False
    """Whether `--outputs` or `--use` replaced the suite's provider, so that the run does not represent it."""
    other_judge: bool = False
    """Whether a flag overrode the judge or the checks, which changes the case fingerprints."""

    @classmethod
    def from_options(cls, options: RunOptions) -> Self:
        overrides_judge = bool(options.grader or options.embedder or options.metrics)
        return cls(",".join(sorted(options.splits)), bool(options.use or options.outputs), overrides_judge)

    def accepts(self, earlier: BaselineCriteria) -> bool:
        flags_match = self.stand_in >= earlier.stand_in and self.other_judge >= earlier.other_judge
        return flags_match and self.splits == earlier.splits


class Pin(Struct, frozen=True, kw_only=True):
    """A suite's pinned baseline."""

    suite: str
    run: str | None
    branch: str | None
    pinned: str
    pinned_by: str
    runs: list[str]
    """The ids of the runs in the current baseline, newest first. Empty if the branch has no eligible run."""
    baseline_change: BaselineChange | None = None
    """In the response to a PUT: the difference from the previous baseline."""


class PinList(Struct, frozen=True):
    baselines: list[Pin]


class CacheLookupRequest(Struct, frozen=True, forbid_unknown_fields=True):
    keys: Annotated[list[CacheKey], Meta(max_length=MAX_CACHE_KEYS)]


class CacheEntries(Struct, frozen=True, forbid_unknown_fields=True):
    """Cached responses by cache key. The values are opaque to the server."""

    replies: Annotated[dict[CacheKey, Raw], Meta(max_length=MAX_CACHE_KEYS)]


class HistoryManifest(Struct, frozen=True):
    content: bytes | None
    """A system's trials and their grades, opaque to the server. Null if the system has no history."""


class HistoryManifestUpload(Struct, frozen=True, forbid_unknown_fields=True):
    content: bytes
    output_keys: Annotated[list[HistoryKey], Meta(max_length=500_000)]
    """The outputs that the manifest refers to."""


class HistoryOutputKeys(Struct, frozen=True):
    keys: list[HistoryKey]


class HistoryOutputLookup(Struct, frozen=True, forbid_unknown_fields=True):
    keys: Annotated[list[HistoryKey], Meta(max_length=MAX_HISTORY_KEYS)]


class HistoryOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    """Compressed trials by key. The values are opaque to the server."""

    outputs: Annotated[
        dict[HistoryKey, Annotated[bytes, Meta(max_length=1 << 20)]], Meta(max_length=MAX_HISTORY_KEYS)
    ]


class HistoryRun(Struct, frozen=True, forbid_unknown_fields=True):
    """The evidence from one run of a base and a head, opaque to the server."""

    content: Annotated[bytes, Meta(max_length=256 << 10)]


class HistoryRunList(Struct, frozen=True):
    runs: list[HistoryRun]
