import json
import sys
import types
from dataclasses import dataclass, make_dataclass
from typing import NamedTuple

import pydantic
import pytest
from providers.harness import build_provider, call_provider, capture_provider_error
from support.server import make_anthropic_response, make_chat_response

import errorbar

RESPONSE_FIELDS = {"output": "Sorry", "retrieved": ["Refunds take 30 days"], "trace_id": "abc"}
TESTS = [{"id": "a", "vars": {"input": "q"}, "assert": [{"type": "icontains", "value": "30 days"}]}]


class TicketModel(pydantic.BaseModel):
    queue: str


@dataclass
class TicketBatch:
    tickets: list
    scores: dict


class ResponseTuple(NamedTuple):
    output: str
    trace_id: str


def make_sdk_object(module, name, /, **fields):
    return make_dataclass(name, fields, module=module)(**fields)


@pytest.fixture
def make_provider(tmp_path, monkeypatch):
    def make_python_provider(result):
        monkeypatch.setitem(sys.modules, "prepared", types.SimpleNamespace(result=result))
        (tmp_path / "bot.py").write_text(
            "import sys\ndef answer(_):\n    return sys.modules['prepared'].result\n"
        )
        return build_provider("python", tmp_path, function="bot.py:answer")

    return make_python_provider


@pytest.mark.parametrize(
    "provider",
    [
        "python:bot.py:answer",
        {"type": "exec", "command": ["echo", json.dumps(RESPONSE_FIELDS)], "output": "json"},
    ],
)
def test_output_is_graded_and_extra_keys_are_metadata(project, provider):
    project.write("bot.py", f"def answer(request):\n    return {RESPONSE_FIELDS}\n")
    project.write_suite(providers=[provider], tests=TESTS)
    project.run_cli("run", "--out", "report.html")
    (trial,) = project.read_trials("a")
    assert (trial["outcome"], trial["output"], trial["metadata"]) == ("fail", "Sorry", {"trace_id": "abc"})
    assert 'metadata    {"trace_id":"abc"}' in project.run_cli("show", "latest", "a").out
    assert "<summary>Metadata" in (project.directory / "report.html").read_text()


def test_python_api_grades_only_the_output(project):
    report = errorbar.run(errorbar.Suite(providers=[lambda request: RESPONSE_FIELDS], tests=TESTS))
    assert [(row["output"], row["passed"]) for row in report.trial_rows()] == [("Sorry", False)]


@pytest.mark.parametrize(
    ("result", "output", "metadata"),
    [
        ({"output": "a", "metadata": {"x": 1}, "turn": 2, 3: None}, "a", {"x": 1, "turn": 2, "3": None}),
        (
            {"output": "a", "metadata": "note", "client": object()},
            "a",
            {"metadata": "note", "client": "<object>"},
        ),
        ({"output": "a", "choices": ["a"], "usage": {"input_tokens": 1}}, "a", {"choices": ["a"]}),
        ({"tool_calls": ["find"], "trace_id": "abc"}, "", {"trace_id": "abc"}),
        (ResponseTuple("a", "abc"), "a", {"trace_id": "abc"}),
        (make_sdk_object("app", "Result", output="a", trace_id="abc", _state=1), "a", {"trace_id": "abc"}),
        (
            make_sdk_object("pydantic_ai.run", "AgentRunResult", output=TicketModel(queue="b"), _state=1),
            '{"queue":"b"}',
            {},
        ),
        (make_sdk_object("agents.result", "RunResult", input="q", new_items=[], final_output="a"), "a", {}),
        (TicketModel(queue="b"), '{"queue":"b"}', {}),
        (TicketBatch([TicketModel(queue="b")], {}), '{"tickets":[{"queue":"b"}],"scores":{}}', {}),
        (make_sdk_object("agents.triage", "Decision", queue="b"), '{"queue":"b"}', {}),
        ({"scores": {"a": 1}, "winner": "a"}, '{"scores":{"a":1},"winner":"a"}', {}),
        ({"output": {"output": "a", "step": 1}}, '{"output":"a","step":1}', {}),
    ],
)
def test_returned_value_is_split_into_output_and_metadata(make_provider, result, output, metadata):
    response = call_provider(make_provider(result))
    assert (response.output, response.metadata) == (output, metadata)


MESSAGE = make_sdk_object("langchain_core.messages.ai", "AIMessage", content="a")


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (make_sdk_object("openai.types.responses", "Response", output=[]), ".output_text"),
        (make_sdk_object("llama_index.core", "Response", response="a", source_nodes=[]), ".response"),
        (MESSAGE, "langchain_core.AIMessage"),
        ({"output": MESSAGE}, "langchain_core.AIMessage"),
        ({"messages": [MESSAGE]}, "langchain_core.AIMessage"),
        (TicketBatch([MESSAGE], {}), "langchain_core.AIMessage"),
        (make_chat_response("a").body, "choices[0].message.content"),
        ({"output": make_anthropic_response("a").body}, "whole API response"),
        ({"object": "response", "status": "completed", "output": []}, "whole API response"),
        ({"answer": "Sorry", "retrieved": ["30 days"]}, "no 'output' key"),
    ],
)
def test_sdk_state_is_rejected(make_provider, result, expected):
    error = capture_provider_error(call_provider, make_provider(result))
    assert error.fault == "crash"
    assert expected in str(error)


def test_pydantic_model_of_an_unlisted_installed_package_is_rejected(make_provider, monkeypatch):
    module = types.SimpleNamespace(__file__="/venv/site-packages/new_sdk.py")
    monkeypatch.setitem(sys.modules, "new_sdk", module)
    result = pydantic.create_model("Reply", __module__="new_sdk", prompt=(str, "q"))()
    assert "new_sdk.Reply is an SDK object" in str(
        capture_provider_error(call_provider, make_provider(result))
    )
