"""An `http` app that answers with server-sent events."""

import json

import pytest
from providers.harness import capture_provider_error, get_response
from support.server import MockResponse, MockServer

CHAT_PATH = "choices[0].delta.content"


def format_event(data, name=None):
    lines = (data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)).split("\n")
    return (f"event: {name}\n" if name else "") + "".join(f"data: {line}\n" for line in lines) + "\n"


def format_chunk(text=None, finish_reason=None):
    delta = {} if text is None else {"content": text}
    return format_event({"choices": [{"delta": delta, "finish_reason": finish_reason}]})


def make_stream(*events):
    """Return a response that sends one byte at a time, so that chunks split characters."""
    chunks = (bytes([byte]) for byte in "".join(events).encode())
    return MockResponse(body=chunks, headers={"Content-Type": "text/event-stream; charset=utf-8"})


TOKENS = [format_event({"type": "token", "text": text}) for text in ("yes", " ☂\n", "!")]
PLAIN = [format_event(text) for text in ("yes", " ☂\n", "!")]
STREAMS = [
    ([format_event({"text": "yes ☂\n!", "done": done}) for done in (False, True)], {"output": "text"}),
    ([": ping\n\n", *map(format_chunk, ("yes", " ☂\n!")), format_event("[DONE]")], {"output": CHAT_PATH}),
    ([format_chunk("yes"), format_chunk(" ☂\n!", "stop")], {"output": CHAT_PATH}),
    ([*TOKENS, format_event({"type": "done", "text": "yes ☂\n!"})], {"output": "text"}),
    ([*TOKENS, format_event({"type": "token", "text": "yes ☂\n!", "done": True})], {"output": "text"}),
    ([*TOKENS, "event: bye\n\n"], {"output": "text", "stream": {"end": "bye"}}),
    ([*(event.replace("\n", "\r\n") for event in PLAIN), format_event("ok", "done")], {}),
    (
        [format_event({"text": "Hm"}, "thinking"), *TOKENS, format_event({}, "end")],
        {"output": "text", "stream": {"event": "token"}},
    ),
    (
        [format_event({"text": "yes"}), format_event({"text": "yes ☂\n!", "done": True})],
        {"output": "text", "stream": {"cumulative": True}},
    ),
]


@pytest.mark.parametrize(("events", "settings"), [*STREAMS, (PLAIN, {"stream": {"end": "eof"}})])
def test_events_are_joined(events, settings):
    assert get_response("http", make_stream(*events), **settings).output == "yes ☂\n!"


@pytest.mark.parametrize(("events", "settings"), STREAMS)
def test_stream_without_its_last_event_is_an_error(events, settings):
    for cut_events in (events[:-1], [*events[:-1], events[-1][:9]], []):
        capture_provider_error(get_response, "http", make_stream(*cut_events), **settings)


@pytest.mark.parametrize(
    ("events", "settings", "message"),
    [
        ([*TOKENS, format_event("oops", "error"), format_event("[DONE]")], {"output": "text"}, "oops"),
        ([*TOKENS, format_event({"error": "oops"}), format_event("[DONE]")], {"output": "text"}, "oops"),
        ([format_chunk("yes", "error")], {"output": CHAT_PATH}, "reports an error"),
        ([format_chunk("yes", "tool_calls")], {"output": CHAT_PATH}, "no end marker"),
        ([format_chunk("yes", "stop"), format_chunk("and")], {"output": CHAT_PATH}, "no end marker"),
        ([*PLAIN, "data: an"], {"stream": {"end": "eof"}}, "cut short"),
        ([format_event("Hm", "thinking"), *PLAIN, format_event("[DONE]")], {}, "stream.event"),
        ([*TOKENS, format_event({"type": "done", "text": "no"})], {"output": "text"}, "stream.event"),
        ([*TOKENS, format_event("[DONE]")], {}, "Set output"),
        ([*TOKENS, format_event("[DONE]")], {"output": "txt"}, "no event has txt"),
        ([*TOKENS, format_event("[DONE]")], {"output": "text", "tool_calls": "x"}, "no event has x"),
    ],
)
def test_failed_or_ambiguous_stream_is_an_error(events, settings, message):
    assert message in str(capture_provider_error(get_response, "http", make_stream(*events), **settings))


def test_other_paths_are_collected_from_all_events():
    events = [
        *(format_event({"call": {"name": name}, "why": name, "tokens": 1}) for name in "fg"),
        format_chunk("yes"),
        format_chunk(finish_reason="length"),
        format_event({"tokens": 9}),
    ]
    paths = {"tool_calls": "call", "reasoning": "why", "usage": {"output_tokens": "tokens"}}
    response = get_response("http", make_stream(*events), output=CHAT_PATH, **paths)
    assert [call.name for call in response.tool_calls] == ["f", "g"]
    assert (response.reasoning, response.usage.output_tokens, response.stop) == ("fg", 9, "length")


def test_last_token_may_equal_the_first():
    events = format_chunk(""), format_chunk("1"), format_chunk("1", "stop")
    assert get_response("http", make_stream(*events), output=CHAT_PATH).output == "11"


def test_raw_body_is_graded_on_request():
    assert get_response("http", make_stream(*PLAIN), stream=False).output == "".join(PLAIN)


def test_cut_stream_whose_text_would_pass_is_an_errored_trial(project):
    def respond(request):
        return make_stream(*TOKENS, format_event("[DONE]") if request.json["prompt"] == "whole" else "")

    with MockServer(respond) as server:
        project.write_suite(
            providers=[{"type": "http", "url": server.url, "output": "text", "retries": 0}],
            defaults={"assert": [{"type": "contains", "value": "yes"}]},
            tests=[{"id": name, "vars": {"input": name}} for name in ("whole", "cut")],
        )
        assert project.run().code == 3
    assert [project.read_trials(name)[0]["outcome"] for name in ("whole", "cut")] == ["pass", "error"]
