import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_response,
    make_request,
)
from support.server import MockResponse

from errorbar.providers.response_parsing import parse_response_fields
from errorbar.records.exchange import Passage, Response, ToolCall

OPENAI_TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}
PARSED_TOOL_CALLS = (ToolCall("find", {"q": 1}, "a", "it"),)
ANTHROPIC_TOOL_USE = {"type": "tool_use", "id": "a", "name": "find", "input": {"q": 1}}


@pytest.mark.parametrize("key", ["tool_calls", "trajectory"])
@pytest.mark.parametrize(
    "steps",
    [
        [{"name": "find", "arguments": {"q": 1}, "id": "a", "result": "it", "took_ms": 3}],
        [OPENAI_TOOL_CALL | {"result": "it"}],
        [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": None, "tool_calls": [OPENAI_TOOL_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "it"}]},
            {"role": "assistant", "content": "done"},
        ],
        [
            {"role": "assistant", "content": [{"type": "text", "text": "Hm"}, ANTHROPIC_TOOL_USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "it"}]},
        ],
        [
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "id": "fc", "call_id": "a"} | OPENAI_TOOL_CALL["function"],
            {"type": "function_call_output", "call_id": "a", "output": "it"},
        ],
    ],
)
def test_tool_calls_are_parsed_from_each_format(key, steps):
    assert parse_response_fields({key: steps}) == Response("", tool_calls=PARSED_TOOL_CALLS)


def test_tool_results_match_by_id_and_duplicate_calls_stay_separate():
    results = [{"role": "tool", "tool_call_id": name, "content": {"of": name}} for name in "ba"]
    calls = parse_response_fields(
        {"trajectory": [OPENAI_TOOL_CALL, OPENAI_TOOL_CALL | {"id": "b"}, *results, "roll", "roll"]}
    ).tool_calls
    assert [call.result for call in calls] == ['{"of":"a"}', '{"of":"b"}', None, None]


def test_retrieved_strings_are_texts_and_numbers_are_ids():
    raw_response = {"output": "a", "retrieved": ["text", 0, 2.0, {"id": 7, "text": "b", "score": 1}]}
    assert parse_response_fields(raw_response).retrieved == (
        Passage(text="text"),
        Passage("0"),
        Passage("2"),
        Passage("7", "b"),
    )
    assert parse_response_fields(raw_response | {"retrieved": []}).retrieved == ()
    assert parse_response_fields(raw_response | {"retrieved": None}).retrieved is None


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"tool_calls": {"name": "find"}}, "must be a list"),
        ({"tool_calls": [{"tool": "find"}]}, "needs a 'name'"),
        ({"tool_calls": [{"name": "find", "params": {}}]}, "unknown key 'params'"),
        ({"tool_calls": [], "trajectory": []}, "not both"),
        ({"trajectory": [{"role": "model", "parts": []}]}, "neither"),
        ({"trajectory": [{"role": "assistant", "content": [{"type": "tool-call"}]}]}, "unknown type"),
        ({"trajectory": [{"role": "tool", "content": "it"}]}, "answers no call"),
        ({"retrieved": "text"}, "must be a list"),
        ({"retrieved": {1, 2}}, "best first"),
        ({"retrieved": [{"content": "a"}]}, "'id' or 'text'"),
        ({"retrieved": [True]}, "'id' or 'text'"),
        ({"scores": {"a": float("nan")}}, "finite"),
        ({"scores": {"a": 10**400}}, "finite"),
        ({"scores": {"a": "1"}}, "finite"),
        ({"scores": [1]}, "names to numbers"),
        ({"cost_usd": -1}, "negative"),
    ],
)
def test_invalid_response_fields_are_rejected(fields, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_response_fields({"output": "a"} | fields)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("{'scores': {'a': 0}, 'cost_usd': 0}", Response("", scores={"a": 0}, cost_usd=0)),
        ("{'output': None, 'tool_calls': []}", Response("", tool_calls=())),
        ("{'scores': {'a': 0}, 'team': 1}", Response('{"scores":{"a":0},"team":1}')),
        (
            "Response('a', tool_calls=(ToolCall('find', {'q': 1}, 'a', 'it'),), retrieved=(Passage('1'),))",
            Response("a", tool_calls=PARSED_TOOL_CALLS, retrieved=(Passage("1"),)),
        ),
    ],
)
def test_function_can_return_structured_response_fields(tmp_path, value, expected):
    (tmp_path / "bot.py").write_text(f"from errorbar.records.exchange import *\nanswer = lambda _: {value}")
    assert call_provider(build_provider("python", tmp_path, function="bot.py:answer")) == expected


def test_http_paths_select_structured_response_fields():
    raw_response = MockResponse(
        body={
            "text": None,
            "steps": [OPENAI_TOOL_CALL | {"result": "it"}],
            "docs": [3],
            "m": {"f1": 1},
            "usd": 2,
        }
    )
    paths = {"output": "text", "tool_calls": "steps", "retrieved": "docs", "cost_usd": "usd"}
    expected = Response(
        "", tool_calls=PARSED_TOOL_CALLS, retrieved=(Passage("3"),), scores={"f1": 1}, cost_usd=2
    )
    assert get_response("http", raw_response, **paths, scores="m") == expected
    assert get_response("http", raw_response, **paths, scores={"f1": "m.f1", "absent": "m.x"}) == expected


def test_missing_tool_calls_path_is_an_error_unless_optional():
    raw_response = MockResponse(body={"text": "a", "steps": [OPENAI_TOOL_CALL]})
    assert (
        capture_provider_error(get_response, "http", raw_response, output="text", tool_calls="step").fault
        == "bad_reply"
    )
    assert get_response("http", raw_response, output="text", tool_calls="step?") == Response(
        "a", tool_calls=()
    )


def test_response_paths_are_in_cache_key_only_when_set():
    plain = build_provider("http", url="http://127.0.0.1/").prepare(make_request())
    assert plain.endswith(b'"seed":null,"reply_schema":null},[],[null,null,null,{}]]')
    assert build_provider("http", url="http://127.0.0.1/", retrieved="docs").prepare(make_request()) != plain
