"""Declare pages and forms, and authorize requests for them."""

import hmac
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, urlencode

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from errorbar.errors import InputError
from errorbar.reports import html
from errorbar.server.storage.accounts import SESSION_LIFETIME_S, Role, UserAccount, generate_token
from errorbar.server.storage.errors import ForbiddenError
from errorbar.server.storage.projects import ServerProject
from errorbar.server.web.app_state import get_app_state, get_error_status, reject_nul_characters

_COOKIE = "errorbar_session"
_MAX_FORM_BYTES = 8192


class PageRequest:
    """A browser request with its session. Before login, the cookie only keys the login form's CSRF token."""

    def __init__(self, request: Request, form: Mapping[str, str]) -> None:
        self.request, self._form = request, form
        self.state = get_app_state(request)
        self.storage = self.state.storage
        self.token = request.cookies.get(_COOKIE) or generate_token()
        self.session_user = self.storage.sessions.find_user(self.token)

    @property
    def user(self) -> UserAccount:
        assert self.session_user
        return self.session_user

    @property
    def project(self) -> ServerProject:
        return self.storage.projects.get_by_name(self.request.path_params["project"])

    @property
    def client_address(self) -> str:
        return self.request.client.host if self.request.client else ""

    @property
    def form_token(self) -> str:
        """The CSRF token, derived from the session cookie."""
        return hmac.new(self.token.encode(), b"form", "sha256").hexdigest()

    def get_field(self, name: str) -> str:
        return self._form.get(name, "")

    def render_template(self, template: str, /, **context: Any) -> str:
        return html.render_html_template(
            f"team/{template}", user=self.session_user, token=self.form_token, **context
        )

    def build_frame(self, project: ServerProject | None = None, intro_html: str = "") -> html.SiteLayout:
        menu = (
            self.render_template("menu", project=project, current_path=self.request.scope["path"])
            if self.session_user
            else ""
        )
        return html.SiteLayout(
            url_prefix=project.url_path if project else "", menu_html=menu, intro_html=intro_html
        )

    def render_page(
        self, title: str, template: str, /, status: int = HTTPStatus.OK, **context: Any
    ) -> Response:
        document = html.render_html_document(
            title, {template: self.render_template(template, **context)}, layout=self.build_frame()
        )
        return HTMLResponse(document, status)

    def set_session_cookie(self, response: Response, token: str) -> Response:
        secure = self.request.scope["scheme"] == "https"
        response.set_cookie(_COOKIE, token, SESSION_LIFETIME_S, secure=secure, httponly=True, samesite="lax")
        return response


class PageRoute(Struct, frozen=True):
    method: str
    path: str
    required_role: Role | None
    function: Callable[[PageRequest], Response]

    def build_route(self) -> Route:
        return Route(self.path, self._handle_request, methods=[self.method], max_body_size=_MAX_FORM_BYTES)

    async def _handle_request(self, request: Request) -> Response:
        form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        return await run_in_threadpool(self._authorize_and_dispatch, request, form)

    def _authorize_and_dispatch(self, request: Request, form: Mapping[str, str]) -> Response:
        page_request = PageRequest(request, form)
        if self.required_role and page_request.session_user is None:
            current_url = request.scope["raw_path"].decode("latin-1")
            if request.query_params:
                current_url += f"?{request.query_params}"
            if self.method == "GET" and current_url != "/":
                return redirect_to(f"/login?{urlencode({'next': current_url})}")
            return redirect_to("/login")
        try:
            if self.method == "POST":
                _check_csrf_token(page_request)
            if self.required_role and not page_request.user.has_role(self.required_role):
                raise ForbiddenError(
                    f"This request requires the role {self.required_role}, "
                    f"but your account has the role {page_request.user.role}."
                )
            reject_nul_characters(request, form.values())
            return self.function(page_request)
        except InputError as error:
            title = "Not done" if self.method == "POST" else "This cannot be shown"
            return HTMLResponse(
                html.render_notice_page(title, str(error), page_request.build_frame()),
                get_error_status(error),
            )


PAGE_ROUTES: list[PageRoute] = []


def register_page[F: Callable[[PageRequest], Response]](
    method: str, path: str, required_role: Role | None
) -> Callable[[F], F]:
    def add_route(function: F) -> F:
        PAGE_ROUTES.append(PageRoute(method, path, required_role, function))
        return function

    return add_route


def redirect_to(url: str) -> Response:
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)


def _check_csrf_token(page_request: PageRequest) -> None:
    # A sibling host or port can set the cookie and so derive its token. Sec-Fetch-Site detects that.
    is_same_origin = page_request.request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    if not is_same_origin or not hmac.compare_digest(
        page_request.get_field("token").encode(), page_request.form_token.encode()
    ):
        raise ForbiddenError("The form has expired, or is from another site. Reload its page, and try again.")
