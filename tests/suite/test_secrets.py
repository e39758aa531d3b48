import pytest
from support.server import MockResponse, MockServer, make_chat_response

SECRET = "zq8-planted-Value/77+x-0123456789"


def collect_all_output(project, *flags):
    results = [
        project.run_cli("run", "--format", output_format, *flags)
        for output_format in ("table", "json", "md", "junit")
    ]
    results += [project.run_cli("show", "latest", "q0"), project.run_cli("validate", *flags)]
    return "".join(result.out + result.err for result in results).encode() + project.read_stored_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": "${PLANTED}"},
        {"api_key": SECRET},
        {"headers": {"Authorization": "Bearer ${PLANTED}"}},
        {"headers": {"X-Team": "${PLANTED}"}},
        {"params": {"access_token": "${PLANTED}"}},
    ],
)
@pytest.mark.parametrize(
    "response",
    [
        MockResponse(400, {"error": {"message": f"bad {SECRET}"}}),
        MockResponse(401, {"error": {"message": f"bad {SECRET}"}}),
        MockResponse(503, f"bad {SECRET}"),
        make_chat_response(f"yes {SECRET}", reasoning=SECRET, model=SECRET),
    ],
    ids=["rejected", "blocked", "retried", "answered"],
)
@pytest.mark.usefixtures("short_retry_delays")
def test_secret_echoed_by_server_is_redacted_in_storage_and_output(project, monkeypatch, settings, response):
    monkeypatch.setenv("PLANTED", SECRET)
    with MockServer(lambda request: response) as server:
        project.write_model_suite(server, provider=settings | {"retries": 1})
        output = collect_all_output(project)
    assert SECRET in f"{server.requests[0].headers}{server.requests[0].body}"
    assert SECRET[:12].encode() not in output
    assert b"[secret]" in output


@pytest.mark.parametrize("padding", range(20, 130, 15))
def test_truncated_secret_in_reason_is_redacted(project, padding):
    with MockServer(lambda request: make_chat_response("x" * padding + SECRET + "y" * 200)) as server:
        project.write_model_suite(
            server, provider={"api_key": SECRET}, defaults={"assert": [{"type": "equals", "value": "a"}]}
        )
        project.run()
    assert SECRET[:12].encode() not in project.read_stored_bytes()


def test_api_key_in_user_code_exception_is_redacted(project, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    project.write("bot.py", "import os\ndef answer(r): raise ValueError(os.environ['VENDOR_API_KEY'])\n")
    project.write_suite(providers=["python:bot.py:answer"], tests=[{"id": "q0", "assert": ["is-json"]}])
    assert SECRET[:12].encode() not in collect_all_output(project)


def test_checks_receive_unredacted_answer_in_every_run(project):
    with MockServer(lambda request: make_chat_response(f"it is {SECRET}")) as server:
        checks = {"assert": [{"type": "not-contains", "value": "planted"}]}
        project.write_model_suite(server, provider={"api_key": SECRET}, defaults=checks)
        assert [project.run().code, project.run().code] == [1, 1]


def test_non_secret_environment_setting_is_recorded_in_config(project, monkeypatch):
    monkeypatch.setenv("MODEL", "model-seven")
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(
            server, provider={"model": "${MODEL}", "temperature": "${HEAT:-0.5}", "params": {"user": "$${X}"}}
        )
        config = project.run().variant["config"]
    assert (config["model"], config["temperature"], config["params"]) == (
        "model-seven",
        0.5,
        {"user": "${X}"},
    )


def test_api_key_is_required_only_for_provider_calls(project, monkeypatch):
    monkeypatch.setenv("PLANTED", SECRET)
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, provider={"api_key": "${PLANTED}"})
        project.run()
        monkeypatch.delenv("PLANTED")
        assert [
            project.run_cli(*command).code for command in (["validate"], ["run", "--cache-only"], ["run"])
        ] == [0, 0, 2]


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DATABASE_URL", "postgres://u:hunter2hunter2@db/x", "hunter2hunter2"),
        ("AWS_SECRET_ACCESS_KEY", "/starts/like/a/path", "starts/like"),
        ("DB_PASS", 'with"quote\\and-slash', "and-slash"),
        ("GH_PAT", SECRET, SECRET),
    ],
)
def test_environment_secrets_are_detected_by_variable_name(project, monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    project.write(
        "bot.py", f"import json, os\ndef answer(r): raise ValueError(json.dumps(os.environ['{name}']))\n"
    )
    project.write_suite(providers=["python:bot.py:answer"], tests=[{"id": "q0", "assert": ["is-json"]}])
    assert secret.encode() not in collect_all_output(project)


@pytest.mark.parametrize(
    "settings",
    [
        {"command": "echo 1", "env": {"LOGIN": "${ODD_NAME}"}},
        {"command": "true ${ODD_NAME}"},
        {"command": f"true --api-key {SECRET}"},
        {"command": ["true", "--token", SECRET]},
    ],
)
def test_secrets_in_command_arguments_and_env_are_not_stored(project, monkeypatch, settings):
    monkeypatch.setenv("ODD_NAME", SECRET)
    project.write_suite(providers=[{"type": "exec"} | settings], tests=[{"id": "q0", "assert": ["is-json"]}])
    assert SECRET[:12].encode() not in collect_all_output(project)


def test_redacted_answer_is_never_regraded(project, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    project.write("bot.py", f"def answer(r): return '{SECRET}'\n")
    project.write(
        "c.py", "def check(answer):\n    open('ready').close()\n    return 'planted' not in answer.text\n"
    )
    project.write_suite(
        providers=["python:bot.py:answer"], tests=[{"assert": [{"type": "python", "function": "c.py:check"}]}]
    )
    assert project.run().code == 3
    project.write("ready", "")
    assert [project.run("--resume").code, project.run("--outputs", "latest").code] == [3, 3]
