import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    get_response,
    get_sent_request,
    make_request,
)
from support.server import MockResponse, MockServer, make_chat_response, make_responses_api_response

from errorbar.records.exchange import Message, Response, Usage

SCHEMA = {"type": "object", "properties": {"reason": {}, "verdict": {}}}
USER_MESSAGES = [{"role": "user", "content": "hi"}]


def make_message_item(*parts, **fields):
    content = [{"type": "output_text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"type": "message", "content": content, **fields}


def test_chat_sends_only_configured_fields():
    request = get_sent_request("openai", make_chat_response("x"), path="/proxy/v1/")
    assert request.path == "/proxy/v1/chat/completions"
    assert request.headers["content-type"] == "application/json"
    assert request.json == {"model": "my-model", "messages": USER_MESSAGES}


def test_chat_sends_zero_values_seed_and_params():
    settings = {"temperature": 0, "top_p": 0, "reasoning_effort": "low", "params": {"stop": ["."]}}
    body = get_sent_request("openai", make_chat_response("x"), make_request(seed=0), **settings).json
    assert body == {
        "model": "my-model",
        "messages": USER_MESSAGES,
        "seed": 0,
        **settings.pop("params"),
        **settings,
    }


def test_chat_records_usage_model_and_stop():
    usage = {
        "prompt_tokens": 10,
        "completion_tokens": 5.0,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    counted = Usage(input_tokens=10, output_tokens=5, cached_tokens=4, reasoning_tokens=0)
    expected = Response("null", usage=counted, model="other", stop="end", stop_reason="stop")
    assert get_response("openai", make_chat_response("null", usage=usage, model="other")) == expected


def test_absent_usage_is_unknown():
    body = {"choices": [{"message": {"content": "x"}}], "usage": None, "error": None}
    assert get_response("openai", MockResponse(body=body)) == Response("x")


def test_reasoning_tokens_reported_only_in_total_count_as_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert get_response("openai", make_chat_response("x", usage=usage)).usage.output_tokens == 105


@pytest.mark.parametrize(
    ("mock_response", "output", "stop"),
    [
        (make_chat_response(None, finish_reason="length"), "", "length"),
        (make_chat_response(None, refusal="I cannot."), "", "refusal"),
        (make_chat_response("so", finish_reason="content_filter"), "so", "refusal"),
        (make_chat_response(None, tool_calls=[{"function": {"arguments": "{"}}]), "", "tools"),
        (make_chat_response(None, finish_reason="function_call", function_call={"name": "f"}), "", "tools"),
        (make_chat_response(None, finish_reason="length", tool_calls=[{}]), "", "length"),
        (make_chat_response("x", finish_reason="tool_calls", tool_calls=[]), "x", "end"),
        (make_chat_response("x", finish_reason="novel"), "x", "other"),
        (make_chat_response("x", finish_reason="eos"), "x", "end"),
        (make_chat_response("x", finish_reason="model_length"), "x", "length"),
        (
            make_chat_response([{"type": "thinking", "thinking": []}, {"type": "text", "text": "x"}]),
            "x",
            "end",
        ),
    ],
)
def test_chat_finish_reasons_are_normalized(mock_response, output, stop):
    response = get_response("openai", mock_response)
    assert (response.output, response.stop, response.usage.output_tokens) == (output, stop, 5)


def test_filtered_response_without_message_is_a_refusal():
    response = get_response(
        "openai", MockResponse(body={"choices": [{"finish_reason": "content_filter: RECITATION"}]})
    )
    assert (response.output, response.stop) == ("", "refusal")


@pytest.mark.parametrize("reason", ["abort", "insufficient_system_resource"])
def test_aborted_generation_is_a_retryable_error(reason):
    error = capture_provider_error(get_response, "openai", make_chat_response("Par", finish_reason=reason))
    assert (error.fault, error.retry) == ("unavailable", True)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, b"max_completion_tokens"),
        ({"azure": "v1", "base_url": "http://127.0.0.1"}, b"max_completion_tokens"),
        ({"base_url": "http://127.0.0.1/v1"}, b"max_tokens"),
        (
            {"base_url": "http://127.0.0.1/v1", "limit_name": "max_completion_tokens"},
            b"max_completion_tokens",
        ),
        ({"api": "responses"}, b"max_output_tokens"),
    ],
)
def test_token_limit_parameter_name_depends_on_endpoint(settings, name):
    assert b'"%s":7' % name in build_provider("openai", max_tokens=7, **settings).prepare(make_request())


def test_reply_schema_becomes_structured_output_with_key_order_preserved():
    request = make_request(reply_schema=SCHEMA)
    shape = {"name": "reply", "strict": True, "schema": SCHEMA}
    response_format = get_sent_request("openai", make_chat_response("x"), request).json["response_format"]
    assert response_format == {"type": "json_schema", "json_schema": shape}
    assert list(response_format["json_schema"]["schema"]) == list(SCHEMA)
    body = get_sent_request(
        "openai",
        make_responses_api_response("x"),
        request,
        api="responses",
        params={"text": {"verbosity": "low"}},
    ).json
    assert body["text"] == {"verbosity": "low", "format": {"type": "json_schema", **shape}}
    assert (
        "response_format"
        not in get_sent_request("openai", make_chat_response("x"), request, structured_output=False).json
    )


def test_responses_request_disables_store_and_omits_seed():
    messages = (Message("system", "Be brief"), Message("user", "hi"))
    request = get_sent_request(
        "openai", make_responses_api_response("x"), make_request(seed=1, messages=messages), api="responses"
    )
    assert request.path == "/responses"
    turns = [
        {"type": "message", **turn} for turn in [{"role": "system", "content": "Be brief"}, *USER_MESSAGES]
    ]
    assert request.json == {"model": "my-model", "input": turns, "store": False}


@pytest.mark.parametrize(("limit", "stop"), [(5, "length"), (6, "end")])
def test_completed_response_at_token_limit_is_truncated(limit, stop):
    assert (
        get_response("openai", make_responses_api_response("x"), api="responses", max_tokens=limit).stop
        == stop
    )


def test_responses_params_override_store_and_merge_into_reasoning():
    params = {"store": True, "reasoning": {"summary": "auto"}}
    body = get_sent_request(
        "openai", make_responses_api_response("x"), api="responses", reasoning_effort="low", params=params
    ).json
    assert (body["store"], body["reasoning"]) == (True, {"effort": "low", "summary": "auto"})


def test_responses_excludes_reasoning_and_commentary_from_output():
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "maybe Rome"}]},
        make_message_item("Let me see", phase="commentary"),
        make_message_item("Par", "is", phase="final_answer"),
    ]
    usage = {"input_tokens": 9, "output_tokens": 8, "input_tokens_details": {"cached_tokens": 3}}
    response = get_response(
        "openai", make_responses_api_response("", output=output, usage=usage), api="responses"
    )
    assert (response.output, response.reasoning, response.stop) == ("Paris", "maybe Rome\nLet me see", "end")
    assert response.usage == Usage(input_tokens=9, output_tokens=8, cached_tokens=3)


@pytest.mark.parametrize(
    ("fields", "output", "stop"),
    [
        (
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": []},
            "",
            "length",
        ),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "x", "refusal"),
        ({"status": "incomplete", "incomplete_details": {"reason": "steered"}}, "x", "other"),
        ({"status": "incomplete"}, "x", "other"),
        ({"output": [make_message_item({"type": "refusal", "refusal": "No."})]}, "", "refusal"),
        ({"output": [{"type": "function_call", "arguments": "{}"}]}, "", "tools"),
    ],
)
def test_responses_statuses_are_normalized(fields, output, stop):
    response = get_response("openai", make_responses_api_response("x", **fields), api="responses")
    assert (response.output, response.stop) == (output, stop)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"status": "failed", "error": {"code": "server_error", "message": "m"}}, "unavailable"),
        ({"status": "failed", "error": {"code": "rate_limit_exceeded", "message": "m"}}, "rate_limit"),
        ({"status": "failed", "error": {"code": "invalid_prompt", "message": "m"}}, "rejected"),
        ({"status": "failed"}, "unavailable"),
        ({"status": "in_progress"}, "bad_reply"),
        ({"status": "cancelled"}, "bad_reply"),
        ({"output": None}, "bad_reply"),
    ],
)
def test_unfinished_response_is_an_error(fields, fault):
    assert (
        capture_provider_error(
            get_response, "openai", make_responses_api_response("x", **fields), api="responses"
        ).fault
        == fault
    )


def test_completed_response_without_items_has_empty_output():
    assert get_response("openai", make_responses_api_response("x", output=[]), api="responses").output == ""


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"azure": "classic"}, "/openai/deployments/my%20model/chat/completions?api-version=2025-01-01"),
        ({"azure": "classic", "api": "responses", "api_version": "v"}, "/openai/responses?api-version=v"),
        ({"azure": "v1"}, "/openai/v1/chat/completions"),
    ],
)
def test_azure_reads_endpoint_and_key_from_environment(settings, path):
    with MockServer(
        lambda _: make_responses_api_response("x") if "api" in settings else make_chat_response("x")
    ) as server:
        environ = {
            "AZURE_OPENAI_ENDPOINT": server.url + "/",
            "AZURE_OPENAI_API_KEY": "azure-key",
            "OPENAI_API_KEY": "other-key",
            "OPENAI_API_VERSION": "2025-01-01",
        }
        call_provider(build_provider("openai", environ=environ, model="my model", **settings))
        call_provider(
            build_provider("openai", environ=environ | {"AZURE_OPENAI_AD_TOKEN": "entra"}, **settings)
        )
    by_key, by_token = server.requests
    assert (by_key.path, by_key.headers["api-key"], by_key.headers["authorization"]) == (
        path,
        "azure-key",
        None,
    )
    assert (by_token.headers["api-key"], by_token.headers["authorization"]) == (None, "Bearer entra")


def test_azure_version_from_environment_is_in_cache_key():
    settings = {"azure": "classic", "base_url": "http://127.0.0.1"}
    old, new = (build_provider("openai", environ={"OPENAI_API_VERSION": name}, **settings) for name in "ab")
    assert get_cache_key(old) != get_cache_key(new)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"params": {"stream": True}}, "'stream'"),
        ({"params": {"n": 2}}, "'n'"),
        ({"params": {"background": True}}, "'background'"),
        ({"params": {"messages": []}}, "'messages'"),
        ({"params": {"temperature": 1}, "temperature": 0}, "'temperature'"),
        ({"params": {"seed": 1}}, "'seed'"),
        ({"azure": "v1"}, "AZURE_OPENAI_ENDPOINT"),
        ({"azure": "classic", "base_url": "http://127.0.0.1"}, "api_version"),
        ({"api_version": "1"}, "for Azure"),
        ({"api": "responses", "limit_name": "max_tokens"}, "limit_name"),
        ({"base_url": "localhost:8080"}, "base_url must be a URL"),
        ({"base_url": "http://127.0.0.1:port"}, "base_url must be a URL"),
        ({"base_url": ""}, "base_url must be a URL"),
        ({"headers": {"a": "b\nc: d"}}, "newline"),
        ({"model": ""}, "model"),
    ],
)
def test_invalid_settings_are_rejected_before_any_call(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        build_provider("openai", **settings).prepare(make_request(seed=5))
