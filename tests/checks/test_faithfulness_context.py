"""The `faithfulness` judge context includes tool results."""

import json

import pytest

from errorbar.records.exchange import Answer, Message, Passage, ToolCall

CALL = ToolCall("get_order", {"id": 17}, result="shipped on May 2")
SOURCE = {"tool": "get_order", "arguments": {"id": 17}, "result": "shipped on May 2"}
EARLIER_TURN = (
    Message("user", "Status?"),
    Message("assistant", "Shipped.", (CALL,)),
    Message("user", "When?"),
)


@pytest.mark.parametrize(
    ("settings", "fields", "context"),
    [
        ({}, {"tool_calls": (CALL, ToolCall("log"))}, [SOURCE]),
        ({}, {"tool_calls": (CALL,), "retrieved": (Passage("a", "policy"),)}, ["policy", SOURCE]),
        ({"context": "policy"}, {"tool_calls": (CALL,)}, ["policy", SOURCE]),
        ({}, {"messages": EARLIER_TURN}, [SOURCE]),
        ({}, {"messages": EARLIER_TURN, "tool_calls": (CALL,)}, [SOURCE]),
        ({"context": "policy", "promptfoo_compat": True}, {"tool_calls": (CALL,)}, ["policy"]),
    ],
)
def test_faithfulness_context_includes_tool_results(
    settings, fields, context, make_assertion, grade_output, make_judge
):
    ask = make_judge('{"verdict": "pass"}')
    assert (
        grade_output(
            Answer(text="May 2", **fields), make_assertion("faithfulness", **settings), ask=ask
        ).outcome
        == "pass"
    )
    prompt = ask.requests[0].prompt
    assert json.JSONDecoder().raw_decode(prompt, prompt.index("{"))[0]["context"] == context
