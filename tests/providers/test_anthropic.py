import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_response,
    get_sent_request,
    make_request,
)
from support.server import MockResponse, MockServer, make_anthropic_response

from errorbar.records.exchange import Message, Usage


@pytest.mark.parametrize("path", ["", "/", "/v1"])
def test_request_has_only_required_fields(path):
    request = get_sent_request("anthropic", make_anthropic_response("x"), make_request(seed=3), path=path)
    assert (request.path, request.headers["anthropic-version"]) == ("/v1/messages", "2026-10-21")
    turns = [{"role": "user", "content": "hi"}]
    assert request.json == {"model": "my-model", "max_tokens": 32_000, "messages": turns}


def test_leading_instructions_become_the_system_prompt():
    messages = (Message("system", "A"), Message("developer", "B"), Message("user", "hi"))
    body = get_sent_request("anthropic", make_anthropic_response("x"), make_request(messages=messages)).json
    assert (body["system"], len(body["messages"])) == ("A\n\nB", 1)
    with pytest.raises(ValueError, match="user message"):
        build_provider("anthropic").prepare(make_request(messages=messages[:2]))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5}, {"params": {"top_k": 3}}])
def test_sampling_settings_are_sent_with_compatible_api_version(settings):
    request = get_sent_request("anthropic", make_anthropic_response("x"), **settings)
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert settings.get("params", settings).items() <= request.json.items()
    assert build_provider("anthropic", **settings).resolved()["api_version"] == "2023-06-01"
    with pytest.raises(ValueError, match="set api_version to 2023-06-01"):
        build_provider("anthropic", api_version="2026-10-21", **settings)


def test_effort_and_reply_schema_share_output_config():
    request = make_request(reply_schema={"type": "object"})
    config = get_sent_request(
        "anthropic", make_anthropic_response("x"), request, reasoning_effort="low"
    ).json["output_config"]
    assert config == {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}}


@pytest.mark.parametrize(
    ("environ", "settings", "expected"),
    [
        ({"ANTHROPIC_API_KEY": "k", "ANTHROPIC_AUTH_TOKEN": "t"}, {}, ("k", None)),
        ({"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": "t"}, {}, (None, "Bearer t")),
        ({"ANTHROPIC_API_KEY": "k"}, {"auth_header": "Authorization"}, (None, "Bearer k")),
    ],
)
def test_api_key_is_sent_in_one_header(environ, settings, expected):
    with MockServer(lambda _: make_anthropic_response("x")) as server:
        call_provider(
            build_provider("anthropic", environ=environ | {"ANTHROPIC_BASE_URL": server.url}, **settings)
        )
    headers = server.requests[0].headers
    assert (headers["x-api-key"], headers["authorization"]) == expected


def test_thinking_is_separated_and_cached_tokens_count_as_input():
    content = [
        {"type": "thinking", "thinking": "maybe Rome"},
        {"type": "redacted_thinking", "data": "?"},
        {"type": "text", "text": "Par"},
        {"type": "text", "text": "is"},
    ]
    usage = {
        "input_tokens": 1,
        "cache_read_input_tokens": 20,
        "cache_creation_input_tokens": 300,
        "output_tokens": 9,
        "output_tokens_details": {"thinking_tokens": 7},
    }
    response = get_response("anthropic", make_anthropic_response("", content=content, usage=usage))
    assert (response.output, response.reasoning, response.model) == ("Paris", "maybe Rome", "mock")
    assert response.usage == Usage(
        input_tokens=321, output_tokens=9, cached_tokens=20, reasoning_tokens=7, cache_write_tokens=300
    )


@pytest.mark.parametrize(
    ("fields", "output", "stop"),
    [
        ({"stop_reason": "stop_sequence"}, "x", "end"),
        ({"content": []}, "", "end"),
        ({"stop_reason": "max_tokens", "content": []}, "", "length"),
        ({"stop_reason": "model_context_window_exceeded"}, "x", "length"),
        ({"stop_reason": "refusal", "content": [], "stop_details": {"explanation": "No."}}, "", "refusal"),
        ({"stop_reason": "tool_use", "content": [{"type": "tool_use", "input": {}}]}, "", "tools"),
        ({"stop_reason": "pause_turn"}, "x", "other"),
    ],
)
def test_stop_reasons_are_normalized(fields, output, stop):
    response = get_response("anthropic", make_anthropic_response("x", **fields))
    assert (response.output, response.stop) == (output, stop)


@pytest.mark.parametrize(
    ("mock_response", "fault"),
    [
        (make_anthropic_response("{", stop_reason="schema_enforcement_failed"), "bad_reply"),
        (MockResponse(body={}), "bad_reply"),
        (
            MockResponse(body={"type": "error", "error": {"type": "overloaded_error", "message": "m"}}),
            "unavailable",
        ),
    ],
)
def test_http_200_without_answer_is_an_error(mock_response, fault):
    assert capture_provider_error(get_response, "anthropic", mock_response).fault == fault
