import json

import pytest
from providers.harness import build_provider, make_request
from support.server import (
    MockServer,
    make_anthropic_response,
    make_chat_response,
    make_responses_api_response,
)

from errorbar.records.exchange import Message

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
THINKING = {"type": "thinking", "thinking": "hm", "signature": "signed"}
TEXT = {"type": "text", "text": "yes"}


def make_item(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def get_repeated_turn(project, mock_response, **provider):
    """Return the assistant turn that the second request resends, which must be the same from the cache."""
    with MockServer(lambda _: mock_response) as server:
        for question in ("two", "edited"):
            tests = [{"id": "a", "vars": {"q": "one"}, "turns": [{"user": question}]}]
            project.write_model_suite(server, provider=provider, tests=tests)
            project.run()
    fresh, cached = (
        (request.json.get("messages") or request.json["input"])[1:-1] for request in server.requests[1:]
    )
    assert fresh == cached
    return fresh


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning_content": "hm"},
        {"reasoning_content": ""},
        {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.encrypted", "data": "opaque"}]},
        {"extra_content": {"google": {"thought_signature": "signed"}}},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, TEXT]},
    ],
)
def test_chat_resends_only_received_reasoning_fields(project, fields):
    mock_response = make_chat_response("yes", annotations=[], tool_calls=[], refusal=None, **fields)
    assert get_repeated_turn(project, mock_response) == [{"role": "assistant", "content": "yes"} | fields]


def test_chat_resends_refusal_as_content(project):
    assert get_repeated_turn(project, make_chat_response(None, refusal="No.")) == [
        {"role": "assistant", "content": "No."}
    ]


@pytest.mark.parametrize(
    "items",
    [
        [REASONING, make_item("yes", id="msg_1")],
        [make_item("Checking.", phase="commentary"), make_item("yes", phase="final_answer")],
    ],
)
@pytest.mark.parametrize("trailing", [[], [REASONING]])
def test_responses_resends_reasoning_items_and_phases(project, items, trailing):
    assert (
        get_repeated_turn(project, make_responses_api_response("", output=items + trailing), api="responses")
        == items
    )


def test_unstored_item_references_are_not_sent_to_openai():
    turn = [REASONING | {"encrypted_content": None}, make_item("yes", id="msg_1", phase="final_answer")]
    request = make_request(messages=(Message("assistant", "yes", turn=turn),))
    for params, expected in [({}, [make_item("yes", phase="final_answer")]), ({"store": True}, turn)]:
        body = build_provider("openai", api="responses", params=params).prepare(request).partition(b"\n")[2]
        assert json.loads(body)["input"] == expected


@pytest.mark.parametrize(
    ("content", "stop_reason", "expected"),
    [
        ([TEXT], "end_turn", "yes"),
        ([THINKING, TEXT], "end_turn", [THINKING, TEXT]),
        (
            [{"type": "redacted_thinking", "data": "x"}, TEXT],
            "end_turn",
            [{"type": "redacted_thinking", "data": "x"}, TEXT],
        ),
        ([THINKING, TEXT | {"text": "\n"}, TEXT, THINKING], "max_tokens", [THINKING, TEXT]),
        ([THINKING], "max_tokens", None),
        ([], "refusal", None),
    ],
)
def test_anthropic_resends_thinking_and_omits_empty_message(project, content, stop_reason, expected):
    turn = get_repeated_turn(
        project, make_anthropic_response("", content=content, stop_reason=stop_reason), type="anthropic"
    )
    assert turn == ([{"role": "assistant", "content": expected}] if expected else [])
