"""A fake of GitHub's pull request comment API, under a GitHub Enterprise path prefix."""

from urllib.parse import parse_qsl, urlsplit

from action.fake_runner import TOKEN
from support.server import MockResponse

API_PREFIX = "/api/v3"
BOT = {"login": "github-actions[bot]", "type": "Bot"}

_ISSUES = f"{API_PREFIX}/repos/acme/bot/issues"
_FORBIDDEN = MockResponse(403, {"message": "Resource not accessible by integration"})


def build_user(login):
    return {"login": login, "type": "User"}


class FakeGitHubApi:
    def __init__(self):
        self.comments = []
        self.user = BOT
        self.read_only = False

    @property
    def bodies(self):
        return [comment["body"] for comment in self.comments]

    def add_comment(self, user, body):
        self.comments.append({"id": 1000 + len(self.comments), "user": user, "body": body})
        return self.comments[-1]

    def __call__(self, request):
        url = urlsplit(request.path)
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return MockResponse(401, {"message": "Bad credentials"})
        if self.read_only and request.method != "GET":
            return _FORBIDDEN
        route = request.method, url.path
        if route == ("GET", f"{API_PREFIX}/user"):
            return _FORBIDDEN if self.user is BOT else MockResponse(body=self.user)
        if route == ("GET", f"{_ISSUES}/7/comments"):
            return self._get_comments_page(url.path, dict(parse_qsl(url.query)))
        if route == ("POST", f"{_ISSUES}/7/comments"):
            return MockResponse(201, self.add_comment(self.user, request.json["body"]))
        for comment in self.comments:
            if route == ("PATCH", f"{_ISSUES}/comments/{comment['id']}"):
                comment["body"] = request.json["body"]
                return MockResponse(body=comment)
        return MockResponse(404, {"message": "Not Found"})

    def _get_comments_page(self, path, query):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        links = {"prev": page - 1} if page > 1 else {}
        if page * size < len(self.comments):
            links["next"] = page + 1
        header = ", ".join(f'<{path}?per_page={size}&page={n}>; rel="{rel}"' for rel, n in links.items())
        comments = self.comments[(page - 1) * size : page * size]
        return MockResponse(body=comments, headers={"Link": header} if header else {})
