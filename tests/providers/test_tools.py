import pytest
from msgspec.structs import replace
from providers.harness import build_provider, get_response, get_sent_request, make_request
from support.server import (
    make_anthropic_response,
    make_anthropic_tool_calls,
    make_chat_response,
    make_chat_tool_calls,
    make_responses_api_response,
    make_responses_api_tool_calls,
)

from errorbar.records.exchange import Message, Tool, ToolCall

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
EMPTY_SCHEMA = {"type": "object", "properties": {}}
TOOLS = (Tool(name="weather", description="Now", parameters=SCHEMA), Tool(name="roll"))
WEATHER_CALL = ("weather", {"city": "Oslo"})
APIS = {
    "chat": ("openai", {}, make_chat_response, make_chat_tool_calls),
    "responses": ("openai", {"api": "responses"}, make_responses_api_response, make_responses_api_tool_calls),
    "anthropic": ("anthropic", {}, make_anthropic_response, make_anthropic_tool_calls),
}
every_api = pytest.mark.parametrize("api", APIS)


def parse_response(api, mock_response, **overrides):
    kind, settings, *_ = APIS[api]
    return get_response(kind, mock_response, **settings, **overrides)


def get_request_body(api, *messages, tools=TOOLS):
    kind, settings, plain, _ = APIS[api]
    request = make_request(messages=(Message("user", "hi"), *messages), tools=tools)
    return get_sent_request(kind, plain("ok"), request, **settings).json


def get_sent_turns(api, *messages):
    return get_request_body(api, *messages)["input" if api == "responses" else "messages"][1:]


def make_assistant_message(response):
    calls = tuple(replace(call, result="rain") for call in response.tool_calls)
    return Message("assistant", response.output, calls, response.turn)


def test_tool_definitions_use_each_api_format():
    flat = [
        {"name": "weather", "description": "Now", "parameters": SCHEMA},
        {"name": "roll", "parameters": EMPTY_SCHEMA},
    ]
    assert get_request_body("chat")["tools"] == [{"type": "function", "function": tool} for tool in flat]
    assert get_request_body("responses")["tools"] == [
        {"type": "function", "strict": False} | tool for tool in flat
    ]
    assert get_request_body("anthropic")["tools"] == [
        {"name": "weather", "description": "Now", "input_schema": SCHEMA},
        {"name": "roll", "input_schema": EMPTY_SCHEMA},
    ]


@pytest.mark.parametrize(
    ("api", "ending"),
    [
        ("chat", b'true]\n{"model":"my-model","messages":[{"role":"user","content":"hi"}]}'),
        ("responses", b'"store":false,"input":[{"type":"message","role":"user","content":"hi"}]}'),
        ("anthropic", b'"max_tokens":32000,"messages":[{"role":"user","content":"hi"}]}'),
    ],
)
def test_request_without_tools_has_stable_cache_key(api, ending):
    kind, settings, *_ = APIS[api]
    assert build_provider(kind, **settings).prepare(make_request()).endswith(ending)


@every_api
def test_multiple_tool_calls_are_parsed_with_text(api):
    response = parse_response(
        api,
        APIS[api][3](WEATHER_CALL, WEATHER_CALL, ("roll", ""), ("roll", '{"a":'), ("roll", "[1]"), text="Hm"),
    )
    assert (response.output, response.stop) == ("Hm", "tools")
    assert response.tool_calls[:2] == (ToolCall(*WEATHER_CALL, "call_1"), ToolCall(*WEATHER_CALL, "call_2"))
    assert [call.arguments for call in response.tool_calls[2:]] == [{}, '{"a":', "[1]"]


def test_tool_calls_are_detected_regardless_of_finish_reason():
    assert parse_response("chat", make_chat_tool_calls(WEATHER_CALL, finish_reason="stop")).stop == "tools"
    assert (
        parse_response("anthropic", make_anthropic_tool_calls(WEATHER_CALL, stop_reason="end_turn")).stop
        == "tools"
    )
    none = parse_response("anthropic", make_anthropic_response("Hm", stop_reason="tool_use"))
    assert (none.stop, none.tool_calls, none.turn) == ("end", None, None)


def test_truncated_response_keeps_tool_calls_and_length_stop():
    for response in (
        parse_response("chat", make_chat_tool_calls(WEATHER_CALL, finish_reason="length")),
        parse_response("responses", make_responses_api_tool_calls(WEATHER_CALL), max_tokens=5),
        parse_response("anthropic", make_anthropic_tool_calls(WEATHER_CALL, stop_reason="max_tokens")),
    ):
        assert (response.stop, len(response.tool_calls)) == ("length", 1)


def test_chat_turn_is_resent_unchanged():
    mock_response = make_chat_tool_calls(
        WEATHER_CALL, reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}]
    )
    message = mock_response.body["choices"][0]["message"]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "s"}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "rain"}
    assert get_sent_turns("chat", make_assistant_message(parse_response("chat", mock_response))) == [
        message,
        result,
    ]


def test_responses_turn_is_resent_unchanged():
    reasoning_item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    mock_response = make_responses_api_tool_calls(WEATHER_CALL, text="Hm", before=[reasoning_item])
    mock_response.body["output"][1]["phase"] = "commentary"
    result = {"type": "function_call_output", "call_id": "call_1", "output": "rain"}
    assert get_sent_turns(
        "responses", make_assistant_message(parse_response("responses", mock_response))
    ) == [
        *mock_response.body["output"],
        result,
    ]


def test_anthropic_turn_is_resent_unchanged_with_results_in_one_message():
    mock_response = make_anthropic_tool_calls(
        WEATHER_CALL, WEATHER_CALL, before=[{"type": "thinking", "thinking": "Hm", "signature": "s"}]
    )
    results = [{"type": "tool_result", "tool_use_id": f"call_{n}", "content": "rain"} for n in (1, 2)]
    assert get_sent_turns(
        "anthropic", make_assistant_message(parse_response("anthropic", mock_response))
    ) == [
        {"role": "assistant", "content": mock_response.body["content"]},
        {"role": "user", "content": results},
    ]


def test_missing_turn_is_built_from_tool_calls():
    message = Message("assistant", "Hm", (ToolCall(*WEATHER_CALL, "a"),))
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert get_sent_turns("chat", message) == [
        {
            "role": "assistant",
            "content": "Hm",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    assert get_sent_turns("responses", message) == [
        {"type": "message", "role": "assistant", "content": "Hm"},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": ""},
    ]
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    assert get_sent_turns("anthropic", message) == [
        {"role": "assistant", "content": [{"type": "text", "text": "Hm"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": ""}]},
    ]


def test_tool_calls_without_ids_get_unique_ids():
    message = make_assistant_message(
        parse_response(
            "chat", make_chat_response(None, tool_calls=[{"id": "", "function": {"name": "roll"}}] * 2)
        )
    )
    sent_turns = get_sent_turns("chat", message, message)
    call_ids = [call["id"] for turn in sent_turns for call in turn.get("tool_calls", ())]
    assert call_ids == [turn["tool_call_id"] for turn in sent_turns if turn["role"] == "tool"]
    assert len(set(call_ids)) == 4


def test_tools_in_params_conflict_with_suite_tools():
    with pytest.raises(ValueError, match="params cannot set 'tools'"):
        build_provider("openai", params={"tools": []}).prepare(make_request(tools=TOOLS))


@every_api
@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.25, "cost_details": {"upstream_inference_cost": 0.25}}, 0.25),
        ({"cost": 0}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": {"total_cost": 1}}, None),
    ],
)
def test_reported_cost_is_parsed(api, usage, cost):
    assert parse_response(api, APIS[api][2]("ok", usage=usage)).cost_usd == cost
