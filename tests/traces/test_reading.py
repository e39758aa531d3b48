import base64
import gzip
import json

import pytest
from support.otlp import (
    encode_attributes,
    format_trace_id,
    make_agent_spans,
    make_chat_attributes,
    make_chat_span,
    make_document,
    make_log_document,
    make_message,
    make_span,
)

from errorbar.importers.traces import read_traces
from errorbar.records.exchange import Passage, ToolCall, Usage

LOOKUP = ToolCall("lookup", {"order": 7}, "c1", "shipped")


@pytest.fixture
def read_trace(project):
    def read_documents(*documents):
        (trace,) = read_traces([project.write("traces.jsonl", list(documents))]).traces
        return trace

    return read_documents


def test_an_agent_trace_has_its_calls_conversation_and_answer(read_trace):
    trace = read_trace(make_document(*make_agent_spans(0)))
    assert trace.id == format_trace_id(0)
    assert [call.output for call in trace.calls] == ["Checking.", "It has shipped."]
    assert trace.calls[0].usage == Usage(input_tokens=20, output_tokens=5)
    assert [message.content for message in trace.messages] == ["Be brief.", "Where is order 7?"]
    assert (trace.response.output, trace.response.tool_calls) == ("It has shipped.", (LOOKUP,))
    assert trace.latency_ms == 5000


def test_the_layout_of_the_files_does_not_change_the_trace(project, read_trace):
    spans = make_agent_spans(0)
    expected = read_trace(make_document(*spans))
    lines = "".join(json.dumps(make_document(span)) + "\r\n\n" for span in spans[:1:-1])
    paths = [
        project.write("a.jsonl.gz", gzip.compress(lines.encode())),
        project.write("b.json", b"\xef\xbb\xbf" + json.dumps(make_document(*spans[:3]), indent=2).encode()),
        project.write("c.json", [make_document(spans[4]), {"resourceMetrics": []}, {}]),
    ]
    assert read_traces(paths).traces == [expected]


@pytest.mark.parametrize("encode", [str.upper, lambda text: base64.b64encode(bytes.fromhex(text)).decode()])
def test_ids_may_be_uppercase_or_base64(read_trace, encode):
    spans = make_agent_spans(0)
    encoded = [span | {key: encode(span[key]) for key in span if key.endswith("Id")} for span in spans]
    assert read_trace(make_document(*encoded)) == read_trace(make_document(*spans))


def test_openinference_spans(read_trace):
    call = "llm.output_messages.0.message.tool_calls.0.tool_call."
    request = {
        "openinference.span.kind": "LLM",
        "llm.model_name": "small",
        "llm.token_count.prompt": 9,
        "llm.input_messages.0.message.role": "user",
        **{
            f"llm.input_messages.0.message.contents.{index}.message_content.text": letter
            for index, letter in reversed(list(enumerate("abcdefghijkl")))
        },
        "llm.output_messages.0.message.role": "assistant",
    }
    tool_request = {
        call + "id": "c1",
        call + "function.name": "lookup",
        call + "function.arguments": '{"order": 7}',
    }
    tool = {"openinference.span.kind": "TOOL", "tool.name": "lookup", "output.value": "shipped"}
    retriever = {
        "openinference.span.kind": "RETRIEVER",
        "retrieval.documents.0.document.id": "d1",
        "retrieval.documents.0.document.content": "policy",
    }
    trace = read_trace(
        make_document(
            make_span(0, 1, request | tool_request),
            make_span(0, 2, tool, start_s=1),
            make_span(0, 3, retriever, start_s=1),
            make_span(0, 4, request | {"llm.output_messages.0.message.content": "done"}, start_s=2),
            make_span(0, 5, {"openinference.span.kind": "EMBEDDING"}, start_s=3),
        )
    )
    assert [call.usage.input_tokens for call in trace.calls] == [9, 9]
    assert trace.messages[0].content == "abcdefghijkl"
    response = trace.response
    assert (response.output, response.tool_calls, response.retrieved) == (
        "done",
        (LOOKUP,),
        (Passage("d1", "policy"),),
    )


_DETAILS = "gen_ai.client.inference.operation.details"
_CONTENT = {
    "gen_ai.input.messages": [make_message("user", "hi")],
    "gen_ai.output.messages": [make_message("assistant", "hello") | {"finish_reason": "length"}],
}
_MESSAGE_LOGS = make_log_document(
    0,
    1,
    ("gen_ai.user.message", {"content": "hi"}, {}),
    ("gen_ai.choice", {"finish_reason": "length", "message": {"content": "hello"}}, {}),
)


@pytest.mark.parametrize(
    ("events", "logs"),
    [
        ([{"name": _DETAILS, "attributes": encode_attributes(_CONTENT)}], []),
        ([], [make_log_document(0, 1, (_DETAILS, "", _CONTENT))]),
        ([], [_MESSAGE_LOGS, _MESSAGE_LOGS]),
    ],
)
def test_content_in_events_and_logs(read_trace, events, logs):
    trace = read_trace(*logs, make_document(make_span(0, 1, make_chat_attributes(None), events=events)))
    assert [message.content for message in trace.messages] == ["hi"]
    assert (trace.response.output, trace.response.stop) == ("hello", "length")


def test_a_call_that_two_instrumentations_record_counts_once(read_trace):
    outer = make_span(0, 1, make_chat_attributes("hi", "hello"))
    trace = read_trace(make_document(outer, make_span(0, 2, make_chat_attributes(None), parent=1)))
    assert [call.output for call in trace.calls] == ["hello"]


def test_a_tool_call_that_two_instrumentations_record_counts_once(read_trace):
    inner = make_span(0, 9, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "lookup"}, parent=4)
    assert read_trace(make_document(*make_agent_spans(0), inner)).response.tool_calls == (LOOKUP,)


@pytest.mark.parametrize(
    ("mime_type", "expected"),
    [("text/plain", ("why?", "Because.")), ("application/json", ("context, why?", "raw"))],
)
def test_only_the_plain_text_of_the_outermost_chain_is_the_input_and_answer(read_trace, mime_type, expected):
    chain = {"openinference.span.kind": "CHAIN"}
    texts = {
        "input.value": "why?",
        "output.value": "Because.",
        "input.mime_type": mime_type,
        "output.mime_type": mime_type,
    }
    trace = read_trace(
        make_document(
            make_span(0, 2, chain | texts, duration_s=5),
            make_chat_span(0, "context, why?", "raw", parent=2),
            make_span(0, 3, chain | {"output.value": "__end__"}, parent=2, start_s=2),
        )
    )
    assert (trace.messages[-1].content, trace.response.output) == expected


def test_a_model_call_inside_a_tool_is_not_the_answer(read_trace):
    nested = make_span(0, 9, make_chat_attributes("summarize", "internal"), parent=4, start_s=3.5)
    trace = read_trace(make_document(*make_agent_spans(0), nested))
    assert (len(trace.calls), trace.response.output) == (3, "It has shipped.")


def test_only_an_error_that_ends_the_request_is_a_failure(read_trace):
    failure = make_span(0, 2, make_chat_attributes("hi"), error="rate limit")
    assert (
        read_trace(make_document(failure, make_chat_span(0, "hi", "hello", start_s=2))).response.output
        == "hello"
    )
    assert read_trace(make_document(failure)).reason == "the app failed: rate limit"
    crash = make_span(0, 3, error="KeyError", duration_s=2)
    assert read_trace(make_document(crash, make_chat_span(0, "hi", "hello", parent=3))).failed


def test_tool_calls_are_unknown_if_a_response_is_not_recorded(read_trace):
    unrecorded = make_span(0, 2, make_chat_attributes(None))
    trace = read_trace(make_document(unrecorded, make_chat_span(0, "hi", "hello", start_s=2)))
    assert trace.response.tool_calls is None


_LINE = json.dumps(make_document(make_chat_span(0, "hi", "hello"))) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (_LINE + _LINE[:-40], "t.jsonl:2: the JSON ends unexpectedly"),
        (_LINE + '{"data": []}', "t.jsonl:2: expected OTLP JSON"),
        (_LINE.replace(format_trace_id(0), "abcd"), "32 hexadecimal digits"),
        ('{"resourceSpans": [{"scopeSpans": 3}]}', "t.jsonl:1: not valid OTLP JSON"),
        (gzip.compress(_LINE.encode())[:-20], "cannot decompress"),
        (json.dumps(make_document(make_span(0, 1))), "no span has GenAI"),
        (json.dumps(make_document(make_span(0, 1, make_chat_attributes(None)))), "content capture"),
    ],
    ids=range(7),
)
def test_invalid_files_are_input_errors(project, content, message):
    project.write_suite(defaults={"assert": [{"type": "contains", "value": "a"}]})
    project.write("t.jsonl", content)
    assert message in project.run_expecting_input_error("traces", "grade", "t.jsonl")


@pytest.mark.parametrize("limit", ["MAX_TOTAL_MB", "MAX_DOCUMENT_MB", "MAX_SPANS"])
def test_size_limits_apply_after_decompression(project, monkeypatch, limit):
    monkeypatch.setattr(f"errorbar.importers.traces.otlp.{limit}", 1)
    project.write_suite(tests=[])
    document = make_document(make_chat_span(0, "x" * 2**20, "y"), make_span(0, 2))
    project.write("t.gz", gzip.compress(json.dumps(document).encode()))
    assert "over the limit of 1 " in project.run_expecting_input_error("traces", "cases", "t.gz")


@pytest.mark.parametrize("command", ["import", "report"])
def test_other_commands_recognize_a_trace_file(project, command):
    project.write("t.jsonl", _LINE * 2)
    assert "errorbar traces grade t.jsonl" in project.run_expecting_input_error(command, "t.jsonl")
