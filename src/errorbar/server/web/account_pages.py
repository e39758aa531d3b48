"""The pages for login, API keys and accounts."""

import re
from http import HTTPStatus

from starlette.responses import Response

from errorbar.errors import InputError
from errorbar.server.storage.accounts import MIN_PASSWORD_LENGTH, ROLES, generate_token
from errorbar.server.storage.errors import ForbiddenError
from errorbar.server.web.app_state import get_error_status
from errorbar.server.web.page_routing import PageRequest, redirect_to, register_page

# This prevents open redirects: browsers strip tabs and newlines, and treat //host and /\host as hosts.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@register_page("GET", "/login", None)
def show_login_page(page_request: PageRequest) -> Response:
    next_path = _sanitize_redirect_path(page_request.request.query_params.get("next", ""))
    return (
        redirect_to(next_path) if page_request.session_user else _render_login_page(page_request, next_path)
    )


@register_page("POST", "/login", None)
def sign_in(page_request: PageRequest) -> Response:
    next_path = _sanitize_redirect_path(page_request.get_field("next"))
    try:
        token = page_request.storage.sessions.sign_in(
            page_request.get_field("name"), page_request.get_field("password"), page_request.client_address
        )
    except InputError as error:
        return _render_login_page(page_request, next_path, str(error), get_error_status(error))
    return page_request.set_session_cookie(redirect_to(next_path), token)


@register_page("POST", "/logout", "viewer")
def sign_out(page_request: PageRequest) -> Response:
    page_request.storage.sessions.sign_out(page_request.token)
    return page_request.set_session_cookie(redirect_to("/login"), generate_token())


@register_page("GET", "/keys", "viewer")
def show_keys_page(page_request: PageRequest) -> Response:
    return _render_keys_page(page_request, None)


@register_page("POST", "/keys", "viewer")
def add_key(page_request: PageRequest) -> Response:
    project = page_request.storage.projects.get_by_name(page_request.get_field("project"))
    return _render_keys_page(
        page_request,
        page_request.storage.keys.add(
            page_request.user, project, page_request.get_field("scope"), page_request.get_field("name")
        ),
    )


@register_page("POST", "/keys/revoke", "viewer")
def revoke_key(page_request: PageRequest) -> Response:
    page_request.storage.keys.revoke(page_request.user, page_request.get_field("key"))
    return redirect_to("/keys")


@register_page("GET", "/account", "viewer")
def show_account_page(page_request: PageRequest) -> Response:
    return page_request.render_page("Your account", "account", min_password_length=MIN_PASSWORD_LENGTH)


@register_page("POST", "/account", "viewer")
def change_password(page_request: PageRequest) -> Response:
    try:
        page_request.storage.sessions.verify_credentials(
            page_request.user.name, page_request.get_field("old"), page_request.client_address
        )
    except ForbiddenError:
        raise ForbiddenError("The current password is wrong.") from None
    page_request.storage.accounts.set_password(page_request.user, page_request.get_field("password"))
    return redirect_to("/login")


@register_page("GET", "/people", "admin")
def show_users_page(page_request: PageRequest) -> Response:
    users = page_request.storage.accounts.list_users()
    return page_request.render_page(
        "People", "people", people=users, roles=ROLES, min_password_length=MIN_PASSWORD_LENGTH
    )


@register_page("POST", "/people", "admin")
def add_user(page_request: PageRequest) -> Response:
    page_request.storage.accounts.add(
        page_request.get_field("name"), page_request.get_field("role"), page_request.get_field("password")
    )
    return redirect_to("/people")


@register_page("POST", "/people/change", "admin")
def update_user(page_request: PageRequest) -> Response:
    accounts = page_request.storage.accounts
    user = accounts.get_by_name(page_request.get_field("name"))
    match page_request.get_field("change"):
        case "role":
            accounts.set_role(user, page_request.get_field("role"))
        case "password":
            accounts.set_password(user, page_request.get_field("password"))
        case "disable" | "enable" as change:
            accounts.set_disabled(user, change == "disable")
        case _:
            raise InputError("The field 'change' must be role, password, disable or enable.")
    return redirect_to("/" if user.id == page_request.user.id else "/people")


def _sanitize_redirect_path(path: str) -> str:
    return path if _LOCAL_PATH.fullmatch(path) else "/"


def _render_login_page(
    page_request: PageRequest, next_path: str, error_message: str = "", status: int = HTTPStatus.OK
) -> Response:
    context = {"next": next_path, "error_message": error_message, "name": page_request.get_field("name")}
    has_no_accounts = not page_request.storage.accounts.list_users()
    return page_request.set_session_cookie(
        page_request.render_page("Sign in", "login", status, empty=has_no_accounts, **context),
        page_request.token,
    )


def _render_keys_page(page_request: PageRequest, new_key: str | None) -> Response:
    projects = [activity.project.name for activity in page_request.storage.projects.list_activity()]
    origin = str(page_request.request.base_url).rstrip("/")
    keys = page_request.storage.keys.list_visible_keys(page_request.user)
    return page_request.render_page(
        "Keys", "keys", keys=keys, projects=projects, new_key=new_key, origin=origin
    )
