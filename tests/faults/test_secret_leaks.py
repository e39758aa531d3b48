"""A secret that a server echoes, in any common encoding, must not appear in any output."""

import base64
import gzip
import html
import json
import re
from urllib.parse import quote

import pytest
from support.server import MockResponse, MockServer, make_chat_response, make_chat_tool_calls
from support.team import TeamServer
from support.viewer import ViewerProcess

SECRET = "Zq8wk4Tn/Vb7mx2Rp+Hd5yc9Lf/Gs3ju6Ne="
ENCODINGS = {
    "plain": SECRET,
    "php-json": SECRET.replace("/", "\\/"),
    "dotnet-json": SECRET.replace("+", "\\u002B"),
    "gson": SECRET.replace("=", "\\u003d"),
    "json-in-json": json.dumps(SECRET.replace("/", "\\/")),
    "url-path": quote(SECRET),
    "url-lower": re.sub("%..", lambda match: match[0].lower(), quote(SECRET, safe="")),
    "url-in-url": quote(quote(SECRET, safe="")),
    "go-html": SECRET.replace("+", "&#43;"),
    "owasp-html": SECRET.replace("/", "&#x2F;").replace("=", "&#x3D;"),
    **{f"base64-{n}": base64.b64encode(f"{'u' * n}:{SECRET}".encode()).decode() for n in range(3)},
}
# Encoders do not change letters or digits. The middle of each Base64 form depends only on the secret.
SECRET_FRAGMENTS = [
    *re.findall(r"\w{8}", SECRET),
    *(form[12:24] for name, form in ENCODINGS.items() if "base64" in name),
]

LEAK_LOCATIONS = {
    "output": lambda text: make_chat_response(f"yes {text}"),
    "failing-output": lambda text: make_chat_response(f"{text} no"),
    "reasoning": lambda text: make_chat_response("yes", reasoning=text),
    "model": lambda text: make_chat_response("yes", model=text),
    "finish-reason": lambda text: make_chat_response("yes", finish_reason=text),
    "tool-argument": lambda text: make_chat_tool_calls(("look", {"q": text}), text="yes"),
    "tool-argument-name": lambda text: make_chat_tool_calls(("look", {text: 1}), text="yes"),
    "tool-name": lambda text: make_chat_tool_calls((text, {}), text="yes"),
    "error-message": lambda text: MockResponse(400, {"error": {"message": f"bad {text}"}}),
    "error-code": lambda text: MockResponse(400, {"error": {"message": "bad", "code": text}}),
    "error-page": lambda text: MockResponse(400, f"<p>bad {text}</p>"),
    "error-cut-short": lambda text: MockResponse(400, "x " * 235 + text + " y" * 50),
    "not-json": lambda text: MockResponse(200, text),
    "request-id": lambda text: MockResponse(400, "bad", {"X-Request-Id": text}),
    "retried": lambda text: MockResponse(503, text, {"Retry-After": "0.001"}),
}


def find_leaks(content):
    text = html.unescape(content.decode(errors="replace"))
    return sorted(
        {
            match[0]
            for fragment in SECRET_FRAGMENTS
            for match in re.finditer(f".{{0,40}}{re.escape(fragment)}", text)
        }
    )


def read_all_files(directory):
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return b"\n".join(
        gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content for content in contents
    )


@pytest.fixture
def echo_project(project, monkeypatch):
    """Yield a project with a case for each encoding and location, and a judge that echoes the secret."""
    monkeypatch.setenv("PLANTED", SECRET)
    names = [f"{location} {encoding}" for location in LEAK_LOCATIONS for encoding in ENCODINGS]

    def handle_request(request):
        assert SECRET in request.headers["Authorization"]
        if request.json["model"] == "judge":
            return make_chat_response(json.dumps({"reason": " ".join(ENCODINGS.values()), "verdict": "pass"}))
        location, encoding = request.prompt.split()
        return LEAK_LOCATIONS[location](ENCODINGS[encoding])

    with MockServer(handle_request) as server:
        key_settings = {"api_key": "${PLANTED}", "retries": 1}
        checks = [{"type": "equals", "value": "yes"}, {"type": "icontains", "value": "z"}]
        tests = [{"id": name, "vars": {"q": name}, "assert": checks} for name in names]
        tests[0]["assert"] = [{"type": "llm-rubric", "value": "ok"}]
        grader = {"type": "openai", "model": "judge", "base_url": server.url} | key_settings
        project.write_model_suite(
            server, provider=key_settings, tests=tests, grader=grader, gate={"error_budget": 0.9}
        )
        yield project


def test_encoded_secrets_are_absent_from_files_reports_and_logs(echo_project):
    commands = [
        ["run", "--summary-md", "summary.md"],
        *(["report", "--format", form] for form in ("table", "json", "md", "junit", "html")),
        ["show", "latest", "output php-json"],
        ["judge", "export", "--out", "sample.csv"],
        ["baseline", "set"],
        *(["run", "--shard", f"{n}/2"] for n in (1, 2)),
        ["merge", ".errorbar/shards"],
    ]
    results = [echo_project.run_cli(*command) for command in commands]
    assert [result.err for result in results if result.code == 2] == []
    with echo_project.spawn("view", "--port", 0) as process:
        try:
            page = ViewerProcess(process).get(f"/runs/{echo_project.run_json('report').id}")
        finally:
            process.terminate()
    assert (page.status, find_leaks(page.source.encode())) == (200, [])
    assert any(echo_project.directory.glob(".errorbar/index/*"))
    assert find_leaks("".join(result.out + result.err for result in results).encode()) == []
    assert find_leaks(written := read_all_files(echo_project.directory)) == []
    assert written.count(b"[secret]") > len(ENCODINGS) * len(LEAK_LOCATIONS)


def test_encoded_secrets_are_not_uploaded_to_team_server(echo_project, tmp_path_factory, monkeypatch):
    with TeamServer(tmp_path_factory.mktemp("team") / "data") as team:
        monkeypatch.setenv("ERRORBAR_SERVER", team.url)
        monkeypatch.setenv("ERRORBAR_API_KEY", team.create_key("shop"))
        echo_project.commit()
        result = echo_project.run_cli("run", "--share")
        assert "Sharing the cache" in result.err
    assert find_leaks(stored := read_all_files(team.directory.parent)) == []
    assert b"[secret]" in stored


@pytest.mark.parametrize("form", ENCODINGS)
def test_redirect_notice_contains_no_secret(project, form):
    with MockServer(
        lambda request: MockResponse(302, "", {"Location": f"/login/{ENCODINGS[form]}"})
    ) as server:
        project.write_model_suite(server, provider={"api_key": SECRET})
        result = project.run_cli("run")
    assert "Stopped calling" in result.err
    assert find_leaks((result.out + result.err).encode() + project.read_stored_bytes()) == []
