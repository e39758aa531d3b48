"""The settings and wire formats of the cloud providers, with API keys and no vendor library."""

import json

import msgspec
import pytest
from providers.cloud_mock import make_bedrock_response, make_gemini_response
from providers.harness import (
    build_provider,
    capture_provider_error,
    get_cache_key,
    get_response,
    get_sent_request,
    make_request,
)
from support.server import MockResponse

from errorbar.engine.pricing import compute_list_cost
from errorbar.records.exchange import Message, ToolCall, Usage

BEDROCK = {"model": "m", "region": "us-east-1"}
VERTEX_PATH = "v1beta1/projects/p/locations/{}/publishers/google/models/m:generateContent"


@pytest.mark.parametrize(
    ("kind", "settings", "url"),
    [
        ("gemini", {"model": "models/m"}, "generativelanguage.googleapis.com/v1/models/m:generateContent"),
        ("gemini", {"base_url": "https://a.example/v1beta/"}, "a.example/v1beta/models/m:generateContent"),
        ("vertex", {"project": "p"}, f"aiplatform.googleapis.com/{VERTEX_PATH.format('global')}"),
        (
            "vertex",
            {"project": "p", "location": "eu"},
            f"aiplatform.eu.rep.googleapis.com/{VERTEX_PATH.format('eu')}",
        ),
        (
            "vertex",
            {"api_key": "fake"},
            "aiplatform.googleapis.com/v1beta1/publishers/google/models/m:generateContent",
        ),
        ("bedrock", BEDROCK, "bedrock-runtime.us-east-1.amazonaws.com/model/m/converse"),
    ],
)
def test_url_is_in_the_cache_key(kind, settings, url):
    prepared, _ = get_cache_key(build_provider(kind, **{"model": "m"} | settings))
    assert json.loads(prepared.partition(b"\n")[0])[0] == f"https://{url}"


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("vertex", {}, "set project"),
        ("vertex", {"project": "p", "location": "a.example/"}, "location must be"),
        ("bedrock", {}, "set region"),
        ("bedrock", {"region": "s3"}, "region must be"),
        ("bedrock", BEDROCK | {"api_key": "k", "use_default_credentials": True}, "cannot be combined"),
        ("gemini", {"use_default_credentials": True}, "is for Vertex"),
        ("gemini", {"params": {"generationConfig": {"candidateCount": 2}}}, "exactly one"),
    ],
)
def test_invalid_setting_is_rejected(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        build_provider(kind, **{"model": "m"} | settings)


def test_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"\[bedrock\]"):
        build_provider("bedrock", **BEDROCK).require_credentials()
    build_provider("bedrock", environ={"AWS_BEARER_TOKEN_BEDROCK": "fake"}, **BEDROCK).require_credentials()


def test_source_of_credentials_is_not_in_the_fingerprint():
    plain = build_provider("bedrock", **BEDROCK)
    other = build_provider("bedrock", profile="ci", use_default_credentials=True, **BEDROCK)
    assert (msgspec.to_builtins(other), get_cache_key(other)) == (
        msgspec.to_builtins(plain),
        get_cache_key(plain),
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemini", {"model": "gemini-2.5-flash"}),
        ("vertex", {"model": "gemini-2.5-flash", "project": "p", "location": "us-east1"}),
        ("bedrock", BEDROCK | {"model": "us.anthropic.claude-sonnet-4-5-20250929-v1:0"}),
    ],
)
def test_model_has_a_list_price(kind, settings):
    url = build_provider(kind, **settings).resolved()["base_url"]
    assert compute_list_cost(Usage(input_tokens=10, output_tokens=5), settings["model"], url) > 0


@pytest.mark.parametrize(
    ("kind", "mock_response", "stop"),
    [
        ("gemini", make_gemini_response(finish_reason="MAX_TOKENS"), "length"),
        ("gemini", make_gemini_response(finish_reason="MODEL_ARMOR"), "refusal"),
        ("gemini", make_gemini_response(finish_reason="MALFORMED_FUNCTION_CALL"), "other"),
        ("gemini", MockResponse(body={"promptFeedback": {"blockReason": "SAFETY"}}), "refusal"),
        ("bedrock", make_bedrock_response({"text": "a"}, stop_reason="max_tokens"), "length"),
        ("bedrock", make_bedrock_response(stop_reason="guardrail_intervened"), "refusal"),
    ],
)
def test_abnormal_stop_is_reported(kind, mock_response, stop):
    settings = BEDROCK if kind == "bedrock" else {"model": "m"}
    assert get_response(kind, mock_response, **settings).stop == stop


def test_bedrock_roles_alternate_and_no_block_is_blank():
    messages = (
        Message("user", "a"),
        Message("assistant", " "),
        Message("user", "b"),
        Message("assistant", "", (ToolCall("f", "not JSON", result="r"),)),
        Message("user", "c"),
    )
    request = get_sent_request("bedrock", make_bedrock_response(), make_request(messages=messages), **BEDROCK)
    assert [
        (message["role"], [next(iter(block)) for block in message["content"]])
        for message in request.json["messages"]
    ] == [("user", ["text", "text"]), ("assistant", ["toolUse"]), ("user", ["toolResult", "text"])]


@pytest.mark.parametrize(
    ("delay", "wait_s"), [("34s", 34), ("0.5s", 0.5), ("0s", None), ("nans", None), (3, None)]
)
@pytest.mark.parametrize("kind", ["gemini", "openai"])
def test_retry_delay_of_google_is_the_wait(kind, delay, wait_s):
    details = [None, {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
    body = {"error": {"code": 429, "message": "Quota exceeded", "details": details}}
    mock_response = MockResponse(429, [body] if kind == "openai" else body)
    error = capture_provider_error(get_response, kind, mock_response, model="m")
    assert (error.fault, error.retry, error.wait_s) == ("rate_limit", True, wait_s)
