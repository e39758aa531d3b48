import gzip
import json
from compression import zstd

import pytest
from capture import vendor_mock

from errorbar.providers.capture.content_encoding import decompress_body
from errorbar.providers.capture.wire_formats import parse_request, parse_response
from errorbar.records.exchange import ToolCall, Usage
from errorbar.records.replay import RecordedResponse
from errorbar.records.trace import (
    MAX_TRACE_CHARACTERS,
    ModelCall,
    TraceMessage,
    collect_tool_calls,
    compact_trace,
    expand_trace,
    sum_calls,
)

MESSAGES = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def parse_exchange(path, request, body, headers=None):
    call = parse_request(f"https://host.example{path}", json.dumps(request).encode())
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return parse_response(call, RecordedResponse(200, headers or {}, content, 0))[0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat.postMessage", MESSAGES),
        ("/v1/messages/count_tokens", MESSAGES),
        ("/channels/1/messages", {"content": "Hi"}),
        ("/surveys/1/responses", {"input": "yes"}),
        ("/v1/chat/completions", [MESSAGES]),
    ],
)
def test_other_requests_are_not_model_calls(path, body):
    assert parse_request(f"https://host.example{path}", json.dumps(body).encode()) is None


def test_request_with_malformed_messages_is_still_a_call():
    body = json.dumps(MESSAGES | {"messages": [{"role": 5}]}).encode()
    call = parse_request("https://host.example/v1/chat/completions", body)
    assert (call.model, call.messages) == ("m", ())


def test_embedding_call_has_only_input_tokens():
    call = parse_exchange(
        "/v1/embeddings", {"model": "m", "input": ["a", "b"]}, {"usage": {"prompt_tokens": 4}}
    )
    assert call.usage == Usage(input_tokens=4, output_tokens=0)
    assert [message.content for message in call.messages] == ["a", "b"]


def test_bedrock_usage_of_any_model_is_read_from_headers():
    headers = {"x-amzn-bedrock-input-token-count": "5", "x-amzn-bedrock-output-token-count": "2"}
    call = parse_exchange("/model/meta.llama%3A0/invoke", {"prompt": "Hi"}, {"generation": "Yes"}, headers)
    assert (call.model, call.output, call.usage) == (
        "meta.llama:0",
        "Yes",
        Usage(input_tokens=5, output_tokens=2),
    )


def test_tool_that_the_vendor_runs_is_a_tool_call():
    search = {"type": "web_search_call", "id": "w", "action": {"query": "Oslo"}}
    call = parse_exchange("/v1/responses", {"model": "m", "input": "Hi"}, {"output": [search]})
    assert call.tool_calls == (ToolCall("web_search", {"query": "Oslo"}, "w"),)


def test_streamed_tool_calls_with_one_index_are_not_merged():
    deltas = [{"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    events = [{"choices": [{"delta": {"tool_calls": [delta]}}]} for delta in deltas]
    call = parse_exchange("/v1/chat/completions", MESSAGES, b"".join(vendor_mock.encode_sse(events)))
    assert call.tool_calls == (ToolCall("a", {}, "a"), ToolCall("b", {}, "b"))


def test_unfinished_anthropic_stream_has_unknown_output_tokens():
    _, chunks = vendor_mock.build_anthropic("Hello there", None, (50, 20))
    call = parse_exchange("/v1/messages", MESSAGES, b"".join(chunks[:3]))
    assert (call.output, call.usage.input_tokens, call.usage.output_tokens) == ("Hello", 50, None)
    assert sum_calls([call]).usage.output_tokens is None


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_compressed_body_is_decoded(encoding, compress):
    assert decompress_body(compress(b"text"), encoding) == b"text"


@pytest.mark.parametrize("call_id", ["call_0", None])
def test_results_are_matched_when_ids_repeat_or_are_missing(call_id):
    trace, messages = [], ()
    for result in ("first", "second"):
        call = ToolCall("poll", {}, call_id)
        trace.append(ModelCall(messages=messages, tool_calls=(call,)))
        messages += (
            TraceMessage("assistant", tool_calls=(call,)),
            TraceMessage("tool", result, tool_call_id=call_id or "poll"),
        )
    trace.append(ModelCall(messages=messages))
    assert [call.result for call in collect_tool_calls(trace)] == ["first", "second"]


def test_compact_trace_expands_to_the_original_with_a_sliding_window():
    messages = [TraceMessage("user", str(index)) for index in range(8)]
    trace = tuple(
        ModelCall(messages=(messages[0], *messages[index : index + 3]), parameters={"n": index // 2})
        for index in range(1, 6)
    )
    assert expand_trace(compact_trace(trace)) == trace


def test_stored_trace_is_bounded():
    trace = [ModelCall(messages=(TraceMessage("user", f"{index} " * 60_000),)) for index in range(50)]
    compacted = compact_trace(trace)
    assert len(compacted) == 50
    assert compacted[0].messages[0].content.endswith("[truncated]")
    assert len(str(compacted)) < 1.05 * MAX_TRACE_CHARACTERS
