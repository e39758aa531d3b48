"""The cloud providers with the vendors' real libraries. `test_clouds.py` runs this file off the network."""

import datetime
import json
import os
import re
import subprocess
import sys

import boto3
import openai
import psutil
import pytest
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from botocore.config import Config
from botocore.exceptions import ClientError
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai
from providers.cloud_mock import TOKEN_PREFIX, CloudMock
from providers.harness import build_provider, call_provider, capture_provider_error, make_request
from support.git_project import GitProject
from support.server import MockResponse, MockServer

SETTINGS = {
    "gemini": {"type": "gemini", "model": "my-model"},
    "vertex": {"type": "vertex", "model": "my-model", "project": "my-project", "location": "us-east1"},
    "bedrock": {"type": "bedrock", "model": "arn:aws:bedrock:us-east-1:1:inference-profile/my-model-v1:0"},
    "azure": {"type": "openai", "model": "my-model", "azure": "v1", "use_default_credentials": True},
}
TOKEN_CLOUDS = ["vertex", "bedrock", "azure"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
TOOL = {"name": "weather", "description": "The weather."}
SAMPLING = {"temperature": 0.5, "top_p": 0.9}
CHECKS = {"assert": [{"type": "contains", "value": "yes"}]}
# These describe the client or the connection.
CLIENT_HEADER = re.compile(
    r"user-agent|accept(-encoding)?|connection|content-length|x-goog-api-client|amz-sdk-.*|x-stainless-.*"
)


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*encoding).decode()


@pytest.fixture(autouse=True)
def cloud(monkeypatch, tmp_path_factory, private_key):
    """Point every library at the mock, with fake credentials and no metadata lookup."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.skip("these tests run only in a network namespace that has only loopback")
    with MockServer(mock := CloudMock()) as server:
        account = {"type": "service_account", "client_email": "a@example.com", "private_key": private_key}
        account_path = tmp_path_factory.mktemp("account") / "account.json"
        account |= {"token_uri": f"{server.url}/token", "project_id": "a"}
        account_path.write_text(json.dumps(account))
        variables = {
            "NO_GCE_CHECK": "true",
            "GOOGLE_CLOUD_QUOTA_PROJECT": "billing",
            "GOOGLE_APPLICATION_CREDENTIALS": str(account_path),
            "GOOGLE_GEMINI_BASE_URL": server.url,
            "GOOGLE_VERTEX_BASE_URL": server.url,
            "GEMINI_API_KEY": "fake-gemini-api-key",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.url}/token",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "fake-container-token",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{server.url}/token",
            "IDENTITY_HEADER": "fake-identity-header",
            "AZURE_OPENAI_ENDPOINT": server.url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        mock.url = server.url
        yield mock


def create_provider(name, **settings):
    settings = SETTINGS[name] | settings
    return build_provider(settings.pop("type"), environ=os.environ, **settings)


def write_suite(project, name, case_count=3, provider=(), **keys):
    tests = [{"id": f"q{index}", "vars": {"q": f"q{index}"}} for index in range(case_count)]
    suite = {"prompts": ["Be kind. {{ q }}"], "defaults": CHECKS, "tests": tests}
    project.write_suite(providers=[SETTINGS[name] | {"id": "m", **dict(provider)}], **suite | keys)


def create_google_client(name):
    vertex = {"vertexai": True, "project": "my-project", "location": "us-east1"} if name == "vertex" else {}
    return genai.Client(**vertex, http_options={"retry_options": {"attempts": 1}})


def create_bedrock_client():
    return boto3.Session().client("bedrock-runtime", config=Config(retries={"total_max_attempts": 1}))


def converse_with_google(name, cloud):
    config = SAMPLING | {"max_output_tokens": 50, "thinking_config": {"thinking_level": "low"}}
    config |= {
        "system_instruction": "Be brief.",
        "tools": [{"function_declarations": [TOOL | {"parameters_json_schema": SCHEMA}]}],
    }
    with create_google_client(name) as client:
        chat = client.chats.create(model="my-model", config=config)
        calls = chat.send_message("Hi ☂").function_calls
        create_result = genai.types.Part.from_function_response
        chat.send_message([create_result(name=call.name, response={"output": "rain"}) for call in calls])
        chat.send_message("Thanks")


def converse_with_bedrock(name, cloud):
    client, messages = create_bedrock_client(), []

    def send_blocks(blocks):
        messages.append({"role": "user", "content": blocks})
        response = client.converse(
            modelId=SETTINGS[name]["model"],
            messages=messages,
            system=[{"text": "Be brief."}],
            inferenceConfig={"temperature": 0.5, "topP": 0.9, "maxTokens": 50},
            outputConfig={"effort": "low"},
            toolConfig={"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
        )
        messages.append(response["output"]["message"])
        return [block["toolUse"]["toolUseId"] for block in messages[-1]["content"] if "toolUse" in block]

    ids = send_blocks([{"text": "Hi ☂"}])
    send_blocks([{"toolResult": {"toolUseId": call_id, "content": [{"text": "rain"}]}} for call_id in ids])
    send_blocks([{"text": "Thanks"}])


def converse_with_azure(name, cloud):
    scope = "https://cognitiveservices.azure.com/.default"
    token_provider = get_bearer_token_provider(DefaultAzureCredential(), scope)
    client = openai.OpenAI(base_url=f"{cloud.url}/openai/v1", api_key=token_provider)
    messages = [{"role": "system", "content": "Be brief."}]

    def send_messages(*added):
        messages.extend(added)
        response = client.chat.completions.create(
            model="my-model",
            messages=messages,
            max_completion_tokens=50,
            reasoning_effort="low",
            tools=[{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            **SAMPLING,
        )
        messages.append(response.choices[0].message)
        return messages[-1].tool_calls

    calls = send_messages({"role": "user", "content": "Hi ☂"})
    send_messages(*({"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls))
    send_messages({"role": "user", "content": "Thanks"})


def pop_requests(cloud):
    """Return each model request without what differs between equal ones: tokens, times and signatures."""
    requests, cloud.model_requests = cloud.model_requests, []
    return [
        (
            request.path,
            {
                name.lower(): re.sub(r"[0-9a-f]{64}|[0-9]{8}(T[0-9]{6})?", "", value)
                for name, value in request.headers.items()
                if not CLIENT_HEADER.fullmatch(name.lower())
            },
            request.json,
        )
        for request in requests
    ]


@pytest.mark.parametrize("name", SETTINGS)
def test_conversation_with_tools_sends_the_requests_of_the_sdk(project, cloud, name):
    {"bedrock": converse_with_bedrock, "azure": converse_with_azure}.get(name, converse_with_google)(
        name, cloud
    )
    expected = pop_requests(cloud)
    write_suite(
        project,
        name,
        provider=SAMPLING | {"max_tokens": 50, "reasoning_effort": "low"},
        prompts=[{"messages": [{"role": "system", "content": "Be brief."}]}],
        tools=[TOOL | {"parameters": SCHEMA, "result": "rain"}],
        tests=[{"id": "q", "turns": [{"user": "Hi ☂"}, {"user": "Thanks"}]}],
    )
    result = project.run()
    assert (result.code, len(expected)) == (0, 3), result
    assert pop_requests(cloud) == expected
    [trial] = project.read_trials("q")
    assert trial["usage"] == {"input_tokens": 30, "output_tokens": 15}


@pytest.mark.parametrize("name", ["gemini", "vertex"])
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_google_text_request_equals_that_of_the_sdk(cloud, name, schema):
    config = schema and {"seed": 7, "response_mime_type": "application/json", "response_json_schema": schema}
    with create_google_client(name) as client:
        client.models.generate_content(model="my-model", contents="hi", config=config)
    call_provider(create_provider(name), make_request(reply_schema=schema, seed=schema and 7))
    expected, actual = pop_requests(cloud)
    assert actual == expected


def test_bedrock_schema_request_and_signature_equal_those_of_the_sdk(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "fake-access-key-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-secret-access-key")
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime.datetime(2030, 1, 1))
    call_provider(create_provider("bedrock"), make_request(reply_schema=SCHEMA))
    [actual] = cloud.model_requests

    def use_same_bytes(params, **_):
        assert json.loads(params["body"]) == actual.json
        params["body"] = actual.body

    client = create_bedrock_client()
    client.meta.events.register("before-call", use_same_bytes)
    structure = {"jsonSchema": {"name": "reply", "schema": json.dumps(SCHEMA, separators=(",", ":"))}}
    client.converse(
        modelId=SETTINGS["bedrock"]["model"],
        messages=[{"role": "user", "content": [{"text": "hi"}]}],
        outputConfig={"textFormat": {"type": "json_schema", "structure": structure}},
    )
    assert cloud.model_requests[1].headers["authorization"] == actual.headers["authorization"]


@pytest.mark.parametrize("name", ["gemini", "vertex", "bedrock"])
@pytest.mark.parametrize(
    ("status", "google_code", "aws_code", "fault"),
    [
        (400, "INVALID_ARGUMENT", "ValidationException", "rejected"),
        (403, "PERMISSION_DENIED", "AccessDeniedException", "blocked"),
        (404, "NOT_FOUND", "ResourceNotFoundException", "blocked"),
        (429, "RESOURCE_EXHAUSTED", "ThrottlingException", "rate_limit"),
        (503, "UNAVAILABLE", "ServiceUnavailableException", "unavailable"),
    ],
)
def test_error_has_the_message_and_code_that_the_sdk_reads(cloud, name, status, google_code, aws_code, fault):
    if name == "bedrock":
        headers = {"x-amzn-ErrorType": f"{aws_code}:http://internal.example/", "x-amzn-RequestId": "r1"}
        cloud.model_response = lambda _: MockResponse(status, {"Message": "It failed."}, headers)
        with pytest.raises(ClientError) as caught:
            create_bedrock_client().converse(modelId="my-model")
        expected = "{Message} [{Code}] (request id r1)".format(**caught.value.response["Error"])
    else:
        body = {"error": {"code": status, "message": "It failed.", "status": google_code}}
        cloud.model_response = lambda _: MockResponse(status, body)
        with create_google_client(name) as client, pytest.raises(genai.errors.APIError) as caught:
            client.models.generate_content(model="my-model", contents="hi")
        expected = f"{caught.value.message} [{caught.value.status}]"
    error = capture_provider_error(call_provider, create_provider(name))
    assert (str(error), error.fault, error.retry) == (f"HTTP {status}: {expected}", fault, status > 404)


@pytest.mark.parametrize("name", SETTINGS)
def test_target_and_judge_are_cached_without_credentials(project, cloud, name):
    checks = {"assert": [{"type": "llm-rubric", "value": "It agrees."}]}
    write_suite(project, name, grader=SETTINGS[name], defaults=checks)
    first = project.run()
    assert (first.code, first.variant["errored"], len(pop_requests(cloud))) == (0, 0, 6), first
    # The target and the judge get one token each, however many calls they make at once.
    assert len(cloud.issued_tokens) <= 2
    cloud.issued_tokens.clear()
    assert (project.run().code, cloud.model_requests, cloud.issued_tokens) == (0, [], [])


@pytest.mark.parametrize("name", TOKEN_CLOUDS)
def test_token_that_is_about_to_expire_is_refreshed(project, cloud, name):
    cloud.token_lifetime_s = 20
    write_suite(project, name, provider={"concurrency": 1})
    assert project.run().code == 0
    tokens = {
        request.headers["x-amz-security-token"] or request.headers["authorization"]
        for request in cloud.model_requests
    }
    assert len(tokens) == 3


@pytest.mark.parametrize("name", TOKEN_CLOUDS)
def test_token_that_an_error_quotes_is_not_stored(project, cloud, name):
    cloud.model_response = lambda request: MockResponse(400, {"message": f"Bad {cloud.issued_tokens[-1]}"})
    write_suite(project, name)
    result = project.run()
    stored = project.read_stored_bytes().decode(errors="replace") + result.out + result.err
    assert ("Bad [secret]" in stored, TOKEN_PREFIX in stored) == (True, False)


@pytest.mark.parametrize("name", ["vertex", "azure"])
def test_rejected_credentials_stop_the_provider(project, cloud, name):
    cloud.token_response = MockResponse(400, {"error": "invalid_grant", "error_description": "Revoked."})
    write_suite(project, name)
    result = project.run()
    assert (result.code, result.variant["errored"], cloud.model_requests) == (3, 3, [])
    assert "could not get credentials" in result.err


@pytest.mark.parametrize("name", ["vertex", "bedrock"])
def test_host_that_the_suite_names_gets_credentials_only_on_request(project, cloud, name):
    write_suite(project, name, provider={"base_url": cloud.url})
    assert (project.run().code, cloud.issued_tokens) == (0, [])
    assert not any(request.headers["authorization"] for request in cloud.model_requests)
    write_suite(project, name, provider={"base_url": cloud.url, "use_default_credentials": True})
    assert project.run("--no-cache").code == 0
    assert cloud.model_requests[-1].headers["authorization"]


@pytest.mark.parametrize("name", ["vertex", "bedrock"])
def test_git_gate_replays_unchanged_calls_and_finds_a_regression(project, cloud, name, tmp_path_factory):
    repository = GitProject(project, tmp_path_factory.mktemp("external"))
    write_suite(project, name, 12)
    repository.run_git("init", "-b", "main")
    repository.commit()
    repository.run_git("checkout", "-b", "change")
    write_suite(project, name, 12, prompts=["Be nice. {{ q }}"])
    assert repository.run_gate().json["verdict"] == "pass"
    repository.merge_into_main()
    pop_requests(cloud)
    write_suite(project, name, 12, prompts=["Be nice. {{ q | trim }}"])
    assert (repository.run_gate().json["verdict"], cloud.model_requests) == ("pass", [])
    write_suite(project, name, 12, prompts=["Be rude. {{ q }}"])
    assert repository.run_gate().json["verdict"] == "regression"
    assert TOKEN_PREFIX.encode() not in project.read_stored_bytes()


def test_no_vendor_library_is_imported_before_a_call(project):
    write_suite(project, "vertex", grader=SETTINGS["bedrock"])
    command = [sys.executable, "-X", "importtime", "-m", "errorbar", "run", "--cache-only"]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "errorbar.providers.cloud_credentials" in imports
    assert not re.search(r"\| +(botocore|google\.auth|azure\.identity)", imports)
