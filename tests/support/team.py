"""A real team server process, with API and browser clients."""

import http.client
import itertools
import json
import subprocess
import sys
from http.cookies import SimpleCookie
from urllib.parse import urlencode, urlsplit

from support.viewer import ParsedPage

from errorbar.server.storage import ServerStorage

PASSWORD = "a long enough password"


class TeamServer:
    """An `errorbar serve` process. `data` accesses its storage directly, as `errorbar admin` does."""

    def __init__(self, data_directory, database=None):
        self.directory, self.database, self.port = data_directory, database, 0
        self.flags = ["--data-dir", str(data_directory), *(["--database", database] if database else [])]
        self._names = itertools.count()
        self.start()
        self.data = ServerStorage(data_directory, database)

    def start(self):
        command = [sys.executable, "-m", "errorbar", "serve", "--port", str(self.port), *self.flags]
        with self.directory.with_suffix(".log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout:
            self.url = self.process.stdout.readline().strip()
        assert self.url, self.log
        self.port = urlsplit(self.url).port

    @property
    def log(self):
        return self.directory.with_suffix(".log").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)
        self.data.database.close()
        assert "Traceback" not in self.log, self.log

    def make_unique_name(self, word):
        return f"{word}-{next(self._names)}"

    def ensure_user(self, role, name=None):
        """Return the account `name`, creating it if necessary.

        The default is a shared account named after `role`.
        """
        if (name := name or role) not in {user.name for user in self.data.accounts.list_users()}:
            self.data.accounts.add(name, role, PASSWORD)
        return self.data.accounts.get_by_name(name)

    def create_key(self, project, scope="write", user=None):
        return self.data.keys.add(
            user or self.ensure_user("member"), self.data.projects.get_or_create(project), scope, "test"
        )

    def request(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return ParsedPage(response.read().decode(), response.status, response.headers)
        finally:
            connection.close()


class ApiClient:
    def __init__(self, server, key):
        self.server, self.key = server, key

    def __call__(self, method, path, body=None, **headers):
        body = json.dumps(body) if isinstance(body, dict) else body
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        response = self.server.request(method, f"/api/v1{path}", body, headers)
        is_json = response.headers.get("Content-Type") == "application/json"
        response.json = json.loads(response.source) if is_json else None
        return response

    def list_run_ids(self, query=""):
        return [run["id"] for run in self("GET", f"/runs?{query}").json["runs"]]


class BrowserSession:
    """An HTTP client that retains its session cookie and the CSRF token of the last form received."""

    def __init__(self, server, name=None):
        self.server, self.cookie, self.token = server, "", ""
        self.get("/login")
        if name:
            assert self.post("/login", name=name, password=PASSWORD).status == 303
            self.get("/")

    def get(self, path, **headers):
        return self._send_request("GET", path, None, headers)

    def post(self, path, headers=(), /, **form):
        return self._send_request("POST", path, urlencode({"token": self.token} | form), dict(headers))

    def _send_request(self, method, path, body, headers):
        page = self.server.request(method, path, body, {"Cookie": self.cookie} | headers)
        for name, morsel in SimpleCookie(page.headers.get("Set-Cookie", "")).items():
            self.cookie = f"{name}={morsel.value}"
        fields = {
            attributes.get("name"): attributes.get("value")
            for tag, attributes in page.elements
            if tag == "input"
        }
        self.token = fields.get("token", self.token)
        return page
