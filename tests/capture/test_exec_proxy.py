"""An `exec` provider's model calls are captured through a loopback proxy that changes nothing else."""

import gzip
import json
import shutil
import socket
import sys
import threading

import pytest
from support.server import MockResponse, MockServer, make_anthropic_response, make_chat_response

from errorbar.providers.capture.proxy_policy import plan_proxy, suggest_export_command

API_KEY = "test-key-0123456789abcdef"

_CLIENT = """
import http.client, json, os, sys

BASE = os.environ.get("OPENAI_BASE_URL", "")
HEADERS = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "X-Team": "a"}
prompt = sys.stdin.read()

def send(url, body=None, headers=HEADERS):
    _, _, authority, path = url.split("/", 3)
    connection = http.client.HTTPConnection(authority, timeout=30)
    connection.request("POST" if body else "GET", "/" + path, body and json.dumps(body), headers)
    return connection.getresponse()

def ask(text, url=BASE + "/chat/completions", **fields):
    return send(url, {"model": "a", "messages": [{"role": "user", "content": text}], **fields})

def get_text(response):
    return json.load(response)["choices"][0]["message"]["content"]
"""


@pytest.fixture
def server():
    with MockServer(lambda request: make_chat_response(f"yes {request.prompt}")) as server:
        yield server


def write_app(project, server, source, case_count=1, env=(), **provider):
    project.write("app.py", _CLIENT + source)
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": API_KEY} | dict(env)
    settings = {"type": "exec", "command": [sys.executable, "-S", "app.py"], "input": "text", "retries": 0}
    project.write_suite(
        providers=[
            settings | {"env": {name: value for name, value in variables.items() if value}} | provider
        ],
        prompts=["{{ q }}"],
        defaults={"assert": [{"type": "contains", "value": "yes"}]},
        tests=[{"id": f"q{index}", "vars": {"q": f"q{index}"}} for index in range(case_count)],
    )


def run_trial(project, *arguments, **keywords):
    write_app(project, *arguments, **keywords)
    project.run("--repeat", 1)
    return project.read_trials("q0")[0]


def test_calls_are_recorded_with_the_upstream_url_and_without_the_key(project, server):
    trial = run_trial(project, server, "print(get_text(ask(get_text(ask(prompt)))), BASE)")
    assert trial["output"] == f"yes yes q0 {server.url}/v1"
    assert (trial["model_calls"], trial["usage"]["input_tokens"]) == (2, 20)
    assert {call["endpoint"] for call in trial["trace"]} == {f"{server.url}/v1/chat/completions"}
    assert API_KEY.encode() not in project.read_stored_bytes()
    captured_request = server.requests[0]
    server.requests.clear()
    assert "trace" not in run_trial(project, server, "ask(prompt)", capture=False)
    direct_request = server.requests[0]
    assert (captured_request.path, captured_request.body) == (direct_request.path, direct_request.body)
    assert sorted(captured_request.headers.items()) == sorted(direct_request.headers.items())


def test_concurrent_trials_get_their_own_calls(project, server):
    barrier = threading.Barrier(8, timeout=60)
    server.handler = lambda request: (barrier.wait(), make_chat_response(f"yes {request.prompt}"))[1]
    write_app(project, server, "print(get_text(ask(prompt)))", case_count=8, concurrency=8)
    project.run("--repeat", 1)
    for index in range(8):
        assert [call["output"] for call in project.read_trials(f"q{index}")[0]["trace"]] == [f"yes q{index}"]


def test_stream_is_not_buffered(project, server):
    acknowledged = threading.Event()

    def generate_events():
        yield b'data: {"choices": [{"index": 0, "delta": {"content": "yes"}}]}\n\n'
        assert acknowledged.wait(30)
        yield b'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'

    def respond(request):
        if request.method == "POST":
            return MockResponse(body=generate_events(), headers={"Content-Type": "text/event-stream"})
        acknowledged.set()
        return MockResponse()

    server.handler = respond
    source = "stream = ask(prompt, stream=True)\nstream.readline()\nsend(BASE + '/ack')\nstream.read()"
    [call] = run_trial(project, server, source)["trace"]
    assert (call["output"], call.get("error")) == ("yes", None)


def test_errors_redirects_and_other_requests_pass_through(project, server):
    compressed = gzip.compress(json.dumps(make_chat_response("yes").body).encode())
    responses = iter(
        [
            MockResponse(429, {"error": {"message": "slow down"}}, {"Retry-After": "7"}),
            MockResponse(307, "", {"Location": "/v2/chat/completions"}),
            MockResponse(200, compressed, {"Content-Encoding": "gzip"}),
            MockResponse(200, "listed"),
            None,
        ]
    )
    server.handler = lambda request: next(responses)
    source = """
limited, moved = ask("a"), ask("b")
print(limited.status, limited.headers["Retry-After"], moved.status)
print(ask("c", moved.headers["Location"]).read()[:2].hex(), send(BASE + "/models/a%2Fb?x=%20").read())
try:
    ask("d")
except ConnectionError:
    print("disconnected")
"""
    trial = run_trial(project, server, source)
    assert trial["output"] == "429 7 307\n1f8b b'listed'\ndisconnected"
    assert [request.path for request in server.requests[2:4]] == [
        "/v2/chat/completions",
        "/v1/models/a%2Fb?x=%20",
    ]
    assert [call.get("output") for call in trial["trace"]] == [None, None, "yes", None]


def test_only_the_running_trial_can_use_the_proxy(project, server):
    source = """
root = "/".join(BASE.split("/")[:3])
open("port", "w").write(root.rpartition(":")[2])
print(send(root + "/v1/models", headers={}).status, send(BASE.replace("errorbar-", "errorbar-0")).status)
print(get_text(ask(prompt, root + "/v1/chat/completions")))
"""
    assert run_trial(project, server, source)["output"] == "404 404\nyes q0"
    assert [request.path for request in server.requests] == ["/v1/chat/completions"]
    # Binding succeeds only if nothing listens on the port.
    socket.create_server(("127.0.0.1", int((project.directory / "port").read_text()))).close()


def test_unset_variable_stays_unset_so_that_a_dotenv_file_applies(project, server):
    project.write(".env", f"OPENAI_BASE_URL={server.url}/gateway")
    source = """
url = os.environ.setdefault(*open(".env").read().split("="))
print(get_text(ask(prompt, url + "/chat/completions")))
"""
    trial = run_trial(project, server, source, env={"OPENAI_BASE_URL": ""})
    assert (trial["output"], server.requests[0].path) == ("yes q0", "/gateway/chat/completions")


def test_validate_names_the_unset_variable_unless_capture_is_off(project, server):
    for capture in (True, False):
        write_app(project, server, "import anthropic", capture=capture)
        result = project.run_cli("validate")
        assert ("export ANTHROPIC_BASE_URL=https://api.anthropic.com" in result.err) == capture


@pytest.mark.parametrize(
    ("source", "env", "expected"),
    [
        ("import openai", {}, "export OPENAI_BASE_URL=https://api.openai.com/v1"),
        ("import openai", {"OPENAI_API_BASE": "https://gateway.test"}, None),
        ("import openai", {"HTTPS_PROXY": "http://proxy.test"}, None),
        ("import openai\nhttpx.Client(verify=False)", {}, None),
        ("import json", {}, None),
    ],
)
def test_export_is_suggested_only_if_it_would_capture_calls(project, source, env, expected):
    project.write("app.py", source)
    assert suggest_export_command(["python", "app.py"], project.directory, env) == expected


def test_totals_are_unknown_if_another_sdk_bypasses_the_proxy(project, server):
    source = "print(get_text(ask(prompt)))\nif not prompt:\n    import "
    complete, partial = (run_trial(project, server, source + name) for name in ("openai", "anthropic"))
    assert (complete["tool_calls"], complete["usage"]["input_tokens"]) == ([], 10)
    assert (partial.get("tool_calls"), partial.get("usage"), len(partial["trace"])) == (None, None, 1)


def test_websocket_is_relayed(project, server):
    def echo_once():
        with listener.accept()[0] as connection, connection.makefile("rb") as reader:
            lines = list(iter(reader.readline, b"\r\n"))
            connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            connection.sendall(lines[0].split()[1] + reader.read(4))

    source = """
import socket
_, _, authority, path = BASE.split("/", 3)
connection = socket.create_connection(authority.split(":"), 30)
connection.sendall(f"GET /{path}/realtime HTTP/1.1\\r\\nHost: a\\r\\n".encode()
    + b"Connection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
reader = connection.makefile("rb")
list(iter(reader.readline, b"\\r\\n"))
connection.sendall(b" yes")
print(reader.read().decode())
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=echo_once, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        assert (
            run_trial(project, server, source, env={"OPENAI_BASE_URL": url})["output"] == "/v1/realtime yes"
        )


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_node_fetch_is_captured(project, server):
    server.handler = lambda request: make_anthropic_response("yes")
    source = """
        const body = JSON.stringify({ model: "a", system: "Be brief.", messages: [] });
        const url = `${process.env.ANTHROPIC_BASE_URL}/v1/messages`;
        const response = await fetch(url, { method: "POST", body });
        console.log((await response.json()).content[0].text);
    """
    project.write("app.mjs", source)
    trial = run_trial(project, server, "", env={"ANTHROPIC_BASE_URL": server.url}, command="node app.mjs")
    assert trial["output"] == "yes"
    assert trial["trace"][0]["messages"] == [{"role": "system", "content": "Be brief."}]


GATEWAY = {"OPENAI_BASE_URL": "https://gateway.test/v1"}
READ_URL = "url = os.environ['OPENAI_BASE_URL']\n"


@pytest.mark.parametrize(
    ("command", "files", "env", "is_selected"),
    [
        ("python app.py", {"app.py": READ_URL}, {}, True),
        ("python app.py", {"app.py": "", "deploy.sh": "docker build ."}, {}, True),
        ("docker run -e OPENAI_BASE_URL app", {}, {}, False),
        ("sh run.sh", {"run.sh": '. "$HERE/inner.sh"', "inner.sh": "podman run app"}, {}, False),
        ("npm start", {"package.json": '{"scripts": {"start": "docker compose run app"}}'}, {}, False),
        ("python -m app.cli", {"app/cli.py": "from . import net", "app/net.py": "SigV4Auth()"}, {}, False),
        ("node app.js", {"app.js": "import './net'", "net.js": "new ProxyAgent(url)"}, {}, False),
        ("python app.py", {"app.py": "httpx.Client(cert=path)"}, {}, False),
        ("python app.py", {"app.py": READ_URL + "if url.startswith('https'): pass"}, {}, False),
        ("python app.py", {"app.py": READ_URL + "if '127.0.0.1' in url: pass"}, {}, False),
        ("python app.py", {"app.py": READ_URL + "if url == 'https://gateway.test/v1': pass"}, {}, False),
        ("python app.py", {"app.py": READ_URL + "urlsplit(url).hostname"}, {}, False),
        ("app", {}, {"HTTPS_PROXY": "http://proxy.test"}, False),
        ("app", {}, {"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": "gateway.test"}, True),
        ("app", {}, {"http_proxy": "http://proxy.test", "no_proxy": "gateway.test"}, False),
        ("app", {}, {"ALL_PROXY": "http://proxy.test", "NO_PROXY": "gateway.test,127.0.0.1"}, True),
        ("app", {}, {"NODE_TLS_REJECT_UNAUTHORIZED": "0"}, False),
        ("app", {}, {"OPENAI_BASE_URL": ""}, False),
        ("app", {}, {"OPENAI_BASE_URL": "https://gateway.test:99999"}, False),
        ("app", {}, {"OPENAI_BASE_URL": "https://user:password@gateway.test"}, False),
        ("app", {}, {"OPENAI_BASE_URL": "https://gateway.test/v1?version=1"}, False),
        ("app", {}, {"OPENAI_BASE_URL": "https://bedrock-runtime.us-east-1.amazonaws.com/openai/v1"}, False),
    ],
)
def test_variable_is_unchanged_if_the_proxy_could_change_behavior(project, command, files, env, is_selected):
    for name, content in files.items():
        project.write(name, content)
    expected = GATEWAY if is_selected else {}
    assert plan_proxy(command.split(), project.directory, GATEWAY | env).base_urls == expected
