"""Authentication and authorization. The route tables are explicit, so a new route must be added to them."""

import re

import pytest
from support.team import PASSWORD, ApiClient, BrowserSession

from errorbar.server.web.app import ENDPOINTS, PAGE_ROUTES

ROLES = [None, "viewer", "member", "admin"]
ROLE_ERROR = "This request requires the role"
PAGE_ROUTES_BY_ROLE = {
    None: ["GET /login", "POST /login"],
    "viewer": [
        *("GET /", "GET /keys", "POST /keys", "POST /keys/revoke", "GET /account", "POST /account"),
        *("GET /projects/{project}/", "GET /projects/{project}/history", "GET /projects/{project}/ranking"),
        *("GET /projects/{project}/runs/{run}", "GET /projects/{project}/runs/{run}/{page}"),
        *("GET /projects/{project}/runs/{run}/file", "POST /logout"),
    ],
    "member": ["POST /projects", "POST /projects/{project}/pin", "POST /projects/{project}/unpin"],
    "admin": [
        *("GET /people", "POST /people", "POST /people/change"),
        *("POST /projects/{project}/clear-cache", "POST /projects/{project}/runs/{run}/delete"),
        "POST /projects/{project}/clear-trial-history",
    ],
}
API_ROUTES = {
    None: ["GET /health", "GET /openapi.json"],
    "read": [
        *("GET /me", "GET /runs", "GET /runs/{run}", "GET /runs/{run}/file", "GET /runs/{run}/report"),
        *("GET /baselines", "GET /baseline", "GET /baseline/file", "POST /cache/lookup"),
        *("GET /history/manifest", "POST /history/outputs/lookup", "GET /history/runs"),
    ],
    "write": ["POST /runs", "POST /cache", "PUT /baseline", "DELETE /baseline", "POST /history/runs"],
    "trusted": ["PUT /history/manifest", "POST /history/outputs"],
}


def list_routes(table):
    return [
        (requirement, *route.split())
        for requirement, routes_for_requirement in table.items()
        for route in routes_for_requirement
    ]


def test_route_tables_list_every_registered_route():
    for table, routes in ((PAGE_ROUTES_BY_ROLE, PAGE_ROUTES), (API_ROUTES, ENDPOINTS)):
        listed = sorted(
            route for routes_for_requirement in table.values() for route in routes_for_requirement
        )
        assert listed == sorted(f"{route.method} {route.path}" for route in routes)


@pytest.mark.parametrize("role", ROLES)
def test_pages_enforce_required_role(server, api, build_run_file, role):
    api("POST", "/runs", build_run_file("one")), api("POST", "/runs", build_run_file("two"))
    visitor = BrowserSession(server, role and server.ensure_user(role).name)
    for requirement, method, path in sorted(
        list_routes(PAGE_ROUTES_BY_ROLE), key=lambda route: route[2] == "/logout"
    ):
        url = path.format(project=api.project, run="one", page="compare")
        if method == "GET":
            page = visitor.get(url + ("?of=one&of=two" if path.endswith("ranking") else ""))
        else:
            assert visitor.post(url, token="wrong").status == (403 if role or not requirement else 303), path
            page = visitor.post(
                url,
                suite="s",
                branch="main",
                name=server.make_unique_name("new") if path == "/projects" else "",
            )
        if ROLES.index(role) >= ROLES.index(requirement):
            assert ROLE_ERROR not in page.text, path
            assert not page.headers.get("Location", "").startswith("/login") or path == "/logout", path
            assert method == "POST" or page.status == (303 if role and path == "/login" else 200), path
        elif role:
            assert (page.status, ROLE_ERROR in page.text) == (403, True), path
        else:
            assert (page.status, page.headers["Location"][:6], page.source) == (303, "/login", ""), path
    assert api.list_run_ids() == (["two"] if role == "admin" else ["two", "one"])


def test_endpoints_enforce_api_key_scope(server, api, build_run_file):
    demoted, disabled = (server.ensure_user("member", server.make_unique_name("person")) for _ in range(2))
    keys = {
        (None, "no key"): None,
        (None, "a wrong key"): "errorbar_0000",
        (None, "a disabled member's"): server.create_key(api.project, "write", disabled),
        ("read", "a demoted member's"): server.create_key(api.project, "write", demoted),
        **{
            ("read", role): server.create_key(api.project, "read", server.ensure_user(role))
            for role in ROLES[1:]
        },
        **{
            ("write", role): server.create_key(api.project, "write", server.ensure_user(role))
            for role in ROLES[2:]
        },
        ("read", "a demoted member's trusted key"): server.create_key(api.project, "trusted", demoted),
        ("trusted", "member"): server.create_key(api.project, "trusted"),
    }
    server.data.accounts.set_role(demoted, "viewer"), server.data.accounts.set_disabled(disabled, True)
    bodies = {"/runs": build_run_file("one"), "/baseline": {"run": "one"}, "/cache": {"replies": {}}}
    bodies["/cache/lookup"] = bodies["/history/outputs/lookup"] = {"keys": []}
    bodies["/history/manifest"] = {"content": "", "output_keys": []}
    bodies |= {"/history/outputs": {"outputs": {}}, "/history/runs": {"content": ""}}
    queries = dict.fromkeys(["/baseline", "/baseline/file"], "?suite=s")
    queries |= {"/history/manifest": "?system=a", "/history/runs": "?comparison=a"}
    api("POST", "/runs", build_run_file("one"))
    cookie, scopes = BrowserSession(server, server.ensure_user("admin").name).cookie, list(API_ROUTES)
    for (scope, key_description), key in keys.items():
        api("PUT", "/baseline?suite=s", {"run": "one"})
        for requirement, method, path in list_routes(API_ROUTES):
            url = path.format(run="one") + queries.get(path, "")
            body = bodies[path] if method in ("POST", "PUT") else None
            status = ApiClient(server, key)(method, url, body, Cookie=cookie).status
            allowed = scopes.index(scope) >= scopes.index(requirement)
            assert status in ((200, 204) if allowed else (403,) if scope else (401,)), (
                key_description,
                method,
                path,
            )


def test_api_key_is_limited_to_its_project_and_rejected_by_pages(server, api, build_run_file):
    api("POST", "/runs", build_run_file("one"))
    other_api = ApiClient(server, server.create_key(server.make_unique_name("other")))
    assert other_api.list_run_ids() == []
    assert (
        other_api("GET", "/runs/one/file").status
        == other_api("PUT", "/baseline?suite=s", {"run": "one"}).status
        == 404
    )
    assert BrowserSession(server).get(f"{api.pages}/", Authorization=f"Bearer {api.key}").status == 303


def test_api_key_is_shown_once_stored_hashed_and_revocable_by_admin(server, api):
    owner = BrowserSession(server, server.ensure_user("viewer", server.make_unique_name("person")).name)
    assert owner.post("/keys", name="mine", project=api.project, scope="write").status == 403
    key = re.search(
        r"errorbar_\w{48}", owner.post("/keys", name="mine", project=api.project, scope="read").text
    )[0]
    assert ApiClient(server, key)("GET", "/me").json["scope"] == "read"
    page = owner.get("/keys")
    assert key not in page.source
    with server.data.database.begin_write() as connection:
        stored = str(
            [
                connection.exec_driver_sql(f"SELECT * FROM {name}").all()
                for name in ("api_keys", "users", "sessions")
            ]
        )
    assert "$argon2id$" in stored
    assert not [secret for secret in (key[9:], PASSWORD, owner.cookie.partition("=")[2]) if secret in stored]
    (key_id,) = [attributes["value"] for tag, attributes in page.elements if attributes.get("name") == "key"]
    assert (
        BrowserSession(server, server.ensure_user("member").name).post("/keys/revoke", key=key_id).status
        == 404
    )
    assert (
        BrowserSession(server, server.ensure_user("admin").name).post("/keys/revoke", key=key_id).status
        == 303
    )
    assert ApiClient(server, key)("GET", "/me").status == 401


def test_failed_logins_are_rate_limited_until_window_expires(server):
    name, visitor = (
        server.ensure_user("member", server.make_unique_name("person")).name,
        BrowserSession(server),
    )
    assert [visitor.post("/login", name=name, password="guess").status for _ in range(6)] == [403] * 5 + [429]
    assert visitor.post("/login", name=name.upper(), password=PASSWORD).status == 429
    assert BrowserSession(server, server.ensure_user("member").name).get("/").status == 200
    with server.data.database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE attempts SET at = at - 901")
    assert visitor.post("/login", name=name.upper(), password=PASSWORD).status == 303


def test_login_rotates_session_and_prevents_open_redirect(server):
    visitor = BrowserSession(server)
    previous_cookie = visitor.cookie
    page = visitor.post("/login", name=server.ensure_user("member").name, password=PASSWORD, next="/keys?a=1")
    assert (page.headers["Location"], visitor.cookie != previous_cookie) == ("/keys?a=1", True)
    assert re.search("HttpOnly.*SameSite=lax$", page.headers["Set-Cookie"])
    for external_url in ("//example.com", "/%5Cexample.com", "https://example.com", "/%09/example.com"):
        assert visitor.get(f"/login?next={external_url}").headers["Location"] == "/"
    assert (
        "Secure"
        in BrowserSession(server).get("/login", **{"X-Forwarded-Proto": "https"}).headers["Set-Cookie"]
    )


def test_cross_site_or_cross_session_form_is_rejected(server):
    first, second = (BrowserSession(server, server.ensure_user("member").name) for _ in range(2))
    assert first.post("/projects", name="forged", token=second.token).status == 403
    assert first.post("/projects", {"Sec-Fetch-Site": "same-site"}, name="forged").status == 403
    assert "forged" not in first.get("/").text


def test_logout_password_change_and_account_disable_invalidate_session(server):
    name, admin = server.make_unique_name("person"), BrowserSession(server, server.ensure_user("admin").name)
    assert admin.post("/people", name=name, role="member", password="short").status == 422
    assert admin.post("/people", name=name, role="member", password=PASSWORD).status == 303
    assert admin.post("/people", name=name.upper(), role="admin", password=PASSWORD).status == 409
    for end_session in (
        lambda client: client.post("/logout"),
        lambda client: client.post("/account", old=PASSWORD, password=PASSWORD),
        lambda client: admin.post("/people/change", name=name, change="disable"),
    ):
        cookie = (visitor := BrowserSession(server, name)).cookie
        assert end_session(visitor).status == 303
        assert visitor.get("/", Cookie=cookie).status == 303
    visitor.get("/login")
    assert visitor.post("/login", name=name, password=PASSWORD).status == 403


def test_last_admin_cannot_be_demoted_or_disabled(server):
    admin = BrowserSession(server, server.ensure_user("admin").name)
    assert admin.post("/people/change", name="admin", change="role", role="member").status == 409
    assert admin.post("/people/change", name="admin", change="disable").status == 409
    assert admin.get("/people").status == 200
