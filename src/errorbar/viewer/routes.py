"""Route the viewer's URLs to pages and label updates, independent of any web framework."""

import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping
from http import HTTPStatus

from errorbar.errors import InputError, StoreError
from errorbar.operations.history import load_local_history
from errorbar.operations.judges.labeling import LabelConflictError, LabelingSession
from errorbar.operations.run_catalog import RunCatalog
from errorbar.operations.sources import StrPath
from errorbar.records.listings import RunListing
from errorbar.reports import html
from errorbar.viewer.run_pages import (
    PageNotFoundError,
    QueryParameters,
    RunPages,
    parse_history_scope,
    render_or_error_page,
)

_PREINDEXED_RUN_COUNT = 3
_FRAME = html.SiteLayout(supports_labeling=True)


class ViewerRoutes:
    def __init__(self, catalog: RunCatalog) -> None:
        self._catalog = catalog
        self.run_pages = RunPages(catalog, self._list_suite_runs, "the suite's baseline file")
        self._labeling_pages = LabelingPages(catalog.suite)

    def get(self, path: str, parameters: QueryParameters) -> tuple[HTTPStatus, str]:
        return render_or_error_page(lambda: self._render_page(path, parameters), _FRAME)

    def post(self, path: str, form: Mapping[str, str]) -> tuple[HTTPStatus, str]:
        try:
            return self._labeling_pages.handle_post(self._require_stored_run(path.split("/")[2]), form)
        except PageNotFoundError as error:
            return HTTPStatus.NOT_FOUND, html.render_notice_page("Not found", str(error))
        except (InputError, OSError) as error:
            return HTTPStatus.UNPROCESSABLE_ENTITY, html.render_notice_page("Not saved", str(error))

    def index_newest_runs(self) -> None:
        """Index the newest runs, which are the most likely to be opened."""
        for run in self._catalog.list_runs()[:_PREINDEXED_RUN_COUNT]:
            with contextlib.suppress(InputError, OSError):
                self._catalog.build_indexes(run.id)

    def accepts_post(self, path: str) -> bool:
        return re.fullmatch(r"/runs/[^/]+/label", path) is not None

    def _render_page(self, path: str, parameters: QueryParameters) -> str:
        match path.strip("/").split("/"):
            case [""]:
                query = html.PageQuery.from_parameters(dict(parameters))
                runs, search_text = self._catalog.list_runs(), query.q.strip().lower()
                matching = [run for run in runs if search_text in run.search_text]
                return html.render_run_list_page(
                    matching, bool(runs), self._catalog.named_sources, query, _FRAME
                )
            case ["ranking"]:
                return self.run_pages.render_ranking(parameters, _FRAME)
            case ["history"]:
                return self._render_history(dict(parameters))
            case ["runs", key, "label"]:
                return self._labeling_pages.render_page(self._require_stored_run(key))
            case ["runs", key, *rest] if len(rest) < 2:
                return self.run_pages.render_page(key, "".join(rest), parameters, _FRAME)
        raise PageNotFoundError(f"There is no page at the path {path!r}.")

    def _render_history(self, query: Mapping[str, str]) -> str:
        requested_scope = parse_history_scope(query)
        run_counts, history = load_local_history(self._catalog.suite, requested_scope)
        if requested_scope and history is None:
            raise PageNotFoundError(
                f"The suite {requested_scope.suite!r} has no stored run "
                f"on the branch {requested_scope.branch!r}."
            )
        return html.render_history_page(history, run_counts, _FRAME)

    def _list_suite_runs(self, suite: str) -> Iterator[RunListing]:
        return (run for run in self._catalog.list_runs() if run.suite == suite)

    def _require_stored_run(self, key: str) -> str:
        if key in self._catalog.named_sources:
            raise PageNotFoundError("Only a stored run can be labelled. Open it from the list of runs.")
        return self.run_pages.require_run(key)


class LabelingPages:
    def __init__(self, suite: StrPath | None) -> None:
        self._suite = suite
        self._token = secrets.token_urlsafe()
        self._sessions: dict[str, LabelingSession] = {}

    def render_page(self, run: str, error_message: str = "") -> str:
        return html.render_label_page(self._get_session(run).get_progress(), run, self._token, error_message)

    def handle_post(self, run: str, form: Mapping[str, str]) -> tuple[HTTPStatus, str]:
        """Apply the label update in `form`. Return `SEE_OTHER` on success, or else a page with the error."""
        if not secrets.compare_digest(form.get("token", "").encode(), self._token.encode()):
            return HTTPStatus.FORBIDDEN, html.render_notice_page(
                "Not saved",
                "The page was loaded before the viewer restarted. Go back, reload and label again.",
            )
        session, answer_id = self._get_session(run), form.get("answer", "")
        try:
            match form:
                case {"mark": "pass"}:
                    session.set_label(answer_id, "pass")
                case {"mark": "fail"}:
                    session.set_label(answer_id, "fail")
                case {"undo": label}:
                    session.undo_label(answer_id, label)
                case _:
                    return HTTPStatus.BAD_REQUEST, self.render_page(run, "A mark is pass or fail.")
        except LabelConflictError as error:
            return HTTPStatus.CONFLICT, self.render_page(run, str(error))
        except StoreError as error:
            return HTTPStatus.INTERNAL_SERVER_ERROR, self.render_page(run, str(error))
        return HTTPStatus.SEE_OTHER, ""

    def _get_session(self, run: str) -> LabelingSession:
        if run not in self._sessions:
            self._sessions[run] = LabelingSession(run, self._suite)
        return self._sessions[run]
