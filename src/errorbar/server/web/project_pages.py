"""The pages of projects, their runs and their baselines."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace
from starlette.responses import FileResponse, HTMLResponse, Response

from errorbar.analysis.replacement import UnacceptedChangeError
from errorbar.errors import InputError
from errorbar.records.server_api import PinRequest, SuiteOrBranchName
from errorbar.reports import html
from errorbar.server.storage.errors import NotFoundError
from errorbar.server.storage.response_cache import RETENTION_DAYS
from errorbar.server.web.app_state import get_error_status
from errorbar.server.web.page_routing import PageRequest, redirect_to, register_page
from errorbar.viewer.run_pages import parse_history_scope, render_or_error_page

_PROJECT_PATH = "/projects/{project}"
_RUN_PATH = _PROJECT_PATH + "/runs/{run}"


@register_page("GET", "/", "viewer")
def show_projects_page(page_request: PageRequest) -> Response:
    return page_request.render_page(
        "Projects", "projects", projects=page_request.storage.projects.list_activity()
    )


@register_page("POST", "/projects", "member")
def add_project(page_request: PageRequest) -> Response:
    return redirect_to(
        f"{page_request.storage.projects.get_or_create(page_request.get_field('name')).url_path}/"
    )


@register_page("GET", f"{_PROJECT_PATH}/", "viewer")
def show_project_page(page_request: PageRequest) -> Response:
    storage, project, query = (
        page_request.storage,
        page_request.project,
        html.PageQuery.from_parameters(page_request.request.query_params),
    )
    pins, scopes = (
        {pin.suite: pin for pin in storage.pins.list_pins(project)},
        storage.run_repository.count_by_scope(project),
    )
    suites = [(suite, pins.get(suite)) for suite in sorted({*pins, *(scope.suite for scope in scopes)})]
    intro_html = page_request.render_template(
        "project",
        project=project,
        suites=suites,
        cached_response_count=storage.response_cache.count(project),
        history_system_count=storage.trial_history.count_systems(project),
        days=RETENTION_DAYS,
    )
    runs = page_request.state.get_catalog(project).search_runs(query.q.strip())
    return HTMLResponse(
        html.render_run_list_page(
            runs, bool(scopes), {}, query, page_request.build_frame(project, intro_html)
        )
    )


@register_page("GET", f"{_PROJECT_PATH}/history", "viewer")
def show_history_page(page_request: PageRequest) -> Response:
    project, query = page_request.project, page_request.request.query_params
    scopes = page_request.storage.run_repository.count_by_scope(project)
    scope = parse_history_scope(query) or next(iter(scopes), None)
    if scope is not None and scope not in scopes:
        raise NotFoundError(f"The suite {scope.suite!r} has no run on the branch {scope.branch!r}.")
    history = page_request.state.get_catalog(project).get_history(scope, scopes[scope]) if scope else None
    return HTMLResponse(html.render_history_page(history, scopes, page_request.build_frame(project)))


@register_page("GET", f"{_PROJECT_PATH}/ranking", "viewer")
def show_ranking_page(page_request: PageRequest) -> Response:
    pages, frame = (
        page_request.state.get_catalog(project := page_request.project).pages,
        page_request.build_frame(project),
    )
    return _render_response(
        lambda: pages.render_ranking(page_request.request.query_params.multi_items(), frame), frame
    )


@register_page("GET", f"{_RUN_PATH}/file", "viewer")
def download_run_file(page_request: PageRequest) -> Response:
    file = page_request.storage.file_cache.get_run_file(
        page_request.storage.run_repository.get(page_request.project, page_request.request.path_params["run"])
    )
    return FileResponse(file, media_type="application/jsonl", filename=file.name)


@register_page("POST", f"{_RUN_PATH}/delete", "admin")
def delete_run(page_request: PageRequest) -> Response:
    run = page_request.storage.run_repository.get(
        project := page_request.project, page_request.request.path_params["run"]
    )
    page_request.storage.run_repository.remove(
        run, lambda: page_request.storage.pins.is_baseline(project, run)
    )
    page_request.storage.file_cache.evict_run(run)
    return redirect_to(f"{project.url_path}/")


@register_page("GET", _RUN_PATH, "viewer")
@register_page("GET", _RUN_PATH + "/{page}", "viewer")
def show_run_page(page_request: PageRequest) -> Response:
    project, path_parameters = page_request.project, page_request.request.path_params
    run, page = (
        page_request.storage.run_repository.get(project, path_parameters["run"]),
        path_parameters.get("page", ""),
    )
    intro_html = ""
    if not page:
        pin = page_request.storage.pins.find(project, run.header.suite)
        job_url = (
            run.header.origin.job
            if (run.header.origin.job or "").startswith(("https://", "http://"))
            else None
        )
        intro_html = page_request.render_template(
            "shared", project=project, run=run.build_listing(project), pin=pin, job=job_url
        )
    pages, frame = (
        page_request.state.get_catalog(project).pages,
        page_request.build_frame(project, intro_html),
    )
    return _render_response(
        lambda: pages.render_page(
            run.header.id, page, page_request.request.query_params.multi_items(), frame
        ),
        frame,
    )


@register_page("POST", f"{_PROJECT_PATH}/pin", "member")
def pin_baseline(page_request: PageRequest) -> Response:
    choice_fields = {
        name: value for name in ("run", "branch") if (value := page_request.get_field(name).strip())
    }
    try:
        suite, choice = (
            msgspec.convert(page_request.get_field("suite"), SuiteOrBranchName),
            msgspec.convert(choice_fields, PinRequest),
        )
    except msgspec.ValidationError:
        raise InputError("Name a suite, and a run or a branch.") from None
    project, choice = page_request.project, replace(choice, accept=page_request.get_field("accept") == "true")
    try:
        page_request.storage.pins.put(project, suite, choice, page_request.user.name)
    except UnacceptedChangeError as error:
        context = {
            "project": project,
            "suite": suite,
            "message": str(error),
            "fields": [("suite", suite), *choice_fields.items()],
        }
        return page_request.render_page(
            "Accept the baseline?", "accept_baseline", get_error_status(error), **context
        )
    return redirect_to(f"{project.url_path}/")


@register_page("POST", f"{_PROJECT_PATH}/unpin", "member")
def unpin_baseline(page_request: PageRequest) -> Response:
    page_request.storage.pins.remove(project := page_request.project, page_request.get_field("suite"))
    return redirect_to(f"{project.url_path}/")


@register_page("POST", f"{_PROJECT_PATH}/clear-cache", "admin")
def clear_cache(page_request: PageRequest) -> Response:
    page_request.storage.response_cache.clear(project := page_request.project)
    return redirect_to(f"{project.url_path}/")


@register_page("POST", f"{_PROJECT_PATH}/clear-trial-history", "admin")
def clear_trial_history(page_request: PageRequest) -> Response:
    page_request.storage.trial_history.clear(project := page_request.project)
    return redirect_to(f"{project.url_path}/")


def _render_response(render: Callable[[], str], frame: html.SiteLayout) -> Response:
    status, page = render_or_error_page(render, frame)
    return HTMLResponse(page, status)
