"""The REST API. Each docstring is the endpoint's description in the OpenAPI file."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace
from sqlalchemy import select

from errorbar import operations
from errorbar.errors import InputError
from errorbar.records.report import Report
from errorbar.records.server_api import (
    ApiKeyIdentity,
    BaselineCriteria,
    CacheEntries,
    CacheLookupRequest,
    HealthResponse,
    HistoryKey,
    HistoryManifest,
    HistoryManifestUpload,
    HistoryOutputKeys,
    HistoryOutputLookup,
    HistoryOutputs,
    HistoryRun,
    HistoryRunList,
    Pin,
    PinList,
    PinRequest,
    RunId,
    RunList,
    SharedRun,
    SuiteOrBranchName,
    UploadResponse,
)
from errorbar.server.storage.accounts import ApiPrincipal
from errorbar.server.storage.runs import (
    build_older_runs_condition,
    decompress_upload,
    match_runs,
    validate_upload,
)
from errorbar.server.web.app_state import AppState
from errorbar.server.web.endpoints import (
    ENDPOINTS,
    CreatedResponse,
    JsonFileResponse,
    RunFileResponse,
    UploadBody,
    build_openapi_document,
    register_endpoint,
)
from errorbar.version import VERSION

__all__ = ["ENDPOINTS"]


class RunQuery(Struct, forbid_unknown_fields=True):
    suite: SuiteOrBranchName | None = None
    branch: SuiteOrBranchName | None = None
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    before: Annotated[RunId | None, Meta(description="The `next` cursor of the previous page.")] = None


class SuiteQuery(Struct, forbid_unknown_fields=True):
    suite: SuiteOrBranchName


class BaselineQuery(SuiteQuery):
    splits: Annotated[
        str, Meta(description="The splits of the run to be gated, sorted and comma-separated.")
    ] = ""
    stand_in: Annotated[bool | None, Meta(description="Whether that run has --use or --outputs.")] = None
    other_judge: Annotated[bool, Meta(description="Whether it has --grader, --embedder or --metric.")] = False


class SystemQuery(Struct, forbid_unknown_fields=True):
    system: HistoryKey


class ComparisonQuery(Struct, forbid_unknown_fields=True):
    comparison: HistoryKey


@register_endpoint("GET", "/health", None, HealthResponse, operation_id="health")
def get_health(state: AppState) -> HealthResponse:
    """Check that the server can use its database and its data directory. The status is 503 if it cannot."""
    state.storage.database.fetch_one(select(1))
    with state.storage.file_cache.create_temp_directory():
        return HealthResponse("ok", VERSION)


@register_endpoint("GET", "/openapi.json", None, dict[str, Any], operation_id="openapi")
def get_openapi_document(state: AppState) -> dict[str, Any]:
    """Get this OpenAPI document."""
    return build_openapi_document(ENDPOINTS)


@register_endpoint("GET", "/me", "read", ApiKeyIdentity, operation_id="identify")
def get_identity(state: AppState, principal: ApiPrincipal) -> ApiKeyIdentity:
    """Get the API key's owner, project and scope."""
    return ApiKeyIdentity(principal.user.name, principal.project.name, principal.scope)


@register_endpoint("GET", "/runs", "read", RunList, query=RunQuery)
def list_runs(state: AppState, principal: ApiPrincipal, query: RunQuery) -> RunList:
    """List the project's runs, newest first."""
    repository, condition = (
        state.storage.run_repository,
        match_runs(principal.project, query.suite, query.branch),
    )
    if query.before:
        condition &= build_older_runs_condition(repository.get(principal.project, query.before))
    stored_runs = repository.list_newest(condition, query.limit + 1)
    runs = [run.build_listing(principal.project) for run in stored_runs[: query.limit]]
    return RunList(runs, runs[-1].id if len(stored_runs) > query.limit else None)


@register_endpoint("POST", "/runs", "write", UploadResponse, body=UploadBody)
def upload_run(
    state: AppState, principal: ApiPrincipal, body: UploadBody
) -> CreatedResponse | UploadResponse:
    """Store a run file, which may have `Content-Encoding: gzip`. The status is 200 if it already exists."""
    storage, project, file = state.storage, principal.project, body.file
    if body.encoding == "gzip":
        decompress_upload(body.file, file := body.file.with_name("inflated"))
    elif body.encoding != "identity":
        raise InputError(f"The Content-Encoding must be gzip or absent, not {body.encoding!r}.")
    upload = validate_upload(file)
    existing_run = storage.run_repository.find(project, upload.header.id)
    previous = storage.pins.find_followed_baseline(project, upload.header)
    is_new = storage.run_repository.add(project, upload, principal.user.name, pending=previous is not None)
    if existing_run and is_new:
        storage.file_cache.evict_run(existing_run)
    storage.file_cache.store_upload(upload)
    stored = storage.run_repository.get(project, upload.header.id)
    del upload
    response = storage.pins.review_upload(project, stored, previous)
    state.get_catalog(project).build_indexes(stored.header.id)
    return CreatedResponse(response) if is_new else response


@register_endpoint("GET", "/runs/{run}", "read", SharedRun)
def get_run(state: AppState, principal: ApiPrincipal, run: str) -> SharedRun:
    """Get a run's verdict, trial counts and git metadata."""
    return state.storage.run_repository.get(principal.project, run).build_listing(principal.project)


@register_endpoint("GET", "/runs/{run}/file", "read", RunFileResponse)
def get_run_file(state: AppState, principal: ApiPrincipal, run: str) -> RunFileResponse:
    """Download the run file as it was uploaded."""
    return RunFileResponse(
        state.storage.file_cache.get_run_file(state.storage.run_repository.get(principal.project, run))
    )


@register_endpoint("GET", "/runs/{run}/report", "read", dict[str, Any])
def get_report(state: AppState, principal: ApiPrincipal, run: str) -> Report:
    """Get the run's report, in the format of `--format json`."""
    report = operations.report_results(get_run_file(state, principal, run).file)
    return replace(report, run=replace(report.run, path=None))


@register_endpoint("GET", "/baselines", "read", PinList)
def list_baselines(state: AppState, principal: ApiPrincipal) -> PinList:
    """List the pinned baseline of each of the project's suites."""
    return PinList(state.storage.pins.list_pins(principal.project))


@register_endpoint("GET", "/baseline", "read", Pin, query=SuiteQuery)
def get_baseline(state: AppState, principal: ApiPrincipal, query: SuiteQuery) -> Pin:
    """Get a suite's pinned baseline."""
    return state.storage.pins.get(principal.project, query.suite)


@register_endpoint("PUT", "/baseline", "write", Pin, query=SuiteQuery, body=PinRequest)
def pin_baseline(state: AppState, principal: ApiPrincipal, query: SuiteQuery, body: PinRequest) -> Pin:
    """Pin a run, or follow a branch. A significant drop or fewer trials is a 409 without `accept`."""
    return state.storage.pins.put(principal.project, query.suite, body, principal.user.name)


@register_endpoint("DELETE", "/baseline", "write", query=SuiteQuery)
def unpin_baseline(state: AppState, principal: ApiPrincipal, query: SuiteQuery) -> None:
    """Remove a suite's pin. Its runs are kept."""
    state.storage.pins.remove(principal.project, query.suite)


@register_endpoint("GET", "/baseline/file", "read", JsonFileResponse, query=BaselineQuery)
def get_baseline_file(state: AppState, principal: ApiPrincipal, query: BaselineQuery) -> JsonFileResponse:
    """Download the suite's baseline, in the format that `errorbar baseline record` writes."""
    kind, pins = BaselineCriteria(query.splits, bool(query.stand_in), query.other_judge), state.storage.pins
    is_kind_unspecified = kind == BaselineCriteria() and query.stand_in is None
    return JsonFileResponse(
        pins.get_baseline_file(
            pins.get_baseline_pool(principal.project, query.suite, None if is_kind_unspecified else kind)
        )
    )


@register_endpoint(
    "POST", "/cache/lookup", "read", CacheEntries, body=CacheLookupRequest, operation_id="look_up_replies"
)
def look_up_responses(state: AppState, principal: ApiPrincipal, body: CacheLookupRequest) -> CacheEntries:
    """Get the cached responses for the given keys."""
    return CacheEntries(state.storage.response_cache.get_many(principal.project, body.keys))


@register_endpoint("POST", "/cache", "write", body=CacheEntries)
def fill_cache(state: AppState, principal: ApiPrincipal, body: CacheEntries) -> None:
    """Add responses to the cache, replacing any with the same keys."""
    state.storage.response_cache.put_many(principal.project, body.replies)


@register_endpoint("GET", "/history/manifest", "read", HistoryManifest, query=SystemQuery)
def get_history_manifest(state: AppState, principal: ApiPrincipal, query: SystemQuery) -> HistoryManifest:
    """Get the trial history of a system, without its outputs."""
    return HistoryManifest(state.storage.trial_history.get_manifest(principal.project, query.system))


@register_endpoint(
    "PUT", "/history/manifest", "trusted", HistoryOutputKeys, query=SystemQuery, body=HistoryManifestUpload
)
def put_history_manifest(
    state: AppState, principal: ApiPrincipal, query: SystemQuery, body: HistoryManifestUpload
) -> HistoryOutputKeys:
    """Replace the trial history of a system, and get the keys of its outputs that the server lacks."""
    history = state.storage.trial_history
    return HistoryOutputKeys(
        history.put_manifest(principal.project, query.system, body.content, body.output_keys)
    )


@register_endpoint("POST", "/history/outputs/lookup", "read", HistoryOutputs, body=HistoryOutputLookup)
def look_up_history_outputs(
    state: AppState, principal: ApiPrincipal, body: HistoryOutputLookup
) -> HistoryOutputs:
    """Get the outputs of the trial history for the given keys."""
    return HistoryOutputs(state.storage.trial_history.get_outputs(principal.project, body.keys))


@register_endpoint("POST", "/history/outputs", "trusted", body=HistoryOutputs)
def put_history_outputs(state: AppState, principal: ApiPrincipal, body: HistoryOutputs) -> None:
    """Add outputs to the trial history, replacing any with the same keys."""
    state.storage.trial_history.put_outputs(principal.project, body.outputs)


@register_endpoint("GET", "/history/runs", "read", HistoryRunList, query=ComparisonQuery)
def list_history_runs(state: AppState, principal: ApiPrincipal, query: ComparisonQuery) -> HistoryRunList:
    """List the earlier runs of a base and a head, oldest first. A trusted key gets trusted runs only."""
    contents = state.storage.trial_history.list_runs(
        principal.project, query.comparison, trusted_only=principal.scope == "trusted"
    )
    return HistoryRunList(list(map(HistoryRun, contents)))


@register_endpoint("POST", "/history/runs", "write", query=ComparisonQuery, body=HistoryRun)
def add_history_run(
    state: AppState, principal: ApiPrincipal, query: ComparisonQuery, body: HistoryRun
) -> None:
    """Append a run to the earlier runs of a base and a head."""
    state.storage.trial_history.add_run(
        principal.project, query.comparison, body.content, is_trusted=principal.scope == "trusted"
    )
