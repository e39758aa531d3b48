"""Which requests a replay session treats as equal."""

import json

import pytest

from errorbar.providers.replay_session import ReplaySession
from errorbar.records.replay import RecordedResponse

URL, BODY = "https://models.example/v1/chat/completions", b'{"model":"a"}'
HEADERS = {"authorization": "Bearer first-key"}


def record_calls(*bodies, url=URL, headers=HEADERS):
    """Return a recording in which the response to each body is its index."""
    session = ReplaySession()
    calls = [session.begin_call("POST", url, headers, body) for body in bodies]
    for index, call in reversed(list(enumerate(calls))):
        call.finish(RecordedResponse(200, {"Set-Cookie": "session=1"}, str(index).encode(), 1))
    return session.get_recorded_calls()


def replay_calls(recording, *bodies, url=URL, headers=HEADERS):
    session = ReplaySession(recording)
    responses = [session.begin_call("POST", url, headers, body).response for body in bodies]
    return [response and int(response.body) for response in responses]


@pytest.mark.parametrize(
    ("name", "base_value", "head_value", "is_replayed"),
    [
        ("x-stainless-retry-count", "0", "1", True),
        ("user-agent", "sdk/1", "sdk/2", True),
        ("traceparent", "00-a", "00-b", True),
        ("authorization", "AWS4-HMAC-SHA256 Signature=a", "AWS4-HMAC-SHA256 Signature=b", True),
        ("authorization", "Bearer eyJa", "Bearer eyJb", True),
        ("authorization", "Bearer eyJa", "Bearer wrong", False),
        ("x-api-key", "first", "second", False),
        ("anthropic-beta", "a", "b", False),
        ("x-stainless-read-timeout", "600", "1", False),
        ("x-unknown", "a", "b", False),
    ],
)
def test_header_is_compared_unless_it_cannot_affect_the_response(name, base_value, head_value, is_replayed):
    recording = record_calls(BODY, headers={name: base_value})
    assert replay_calls(recording, BODY, headers={name.upper(): head_value}) == [0 if is_replayed else None]


@pytest.mark.parametrize("url", [URL.replace("models", "other"), URL + "?api-version=2", URL + "?key=other"])
def test_other_url_is_a_miss(url):
    assert replay_calls(record_calls(BODY), BODY, url=url) == [None]


def test_equal_requests_get_their_responses_in_request_order():
    assert replay_calls(record_calls(b"a", b"b", b"a"), b"b", b"a", b"a", b"a") == [1, 0, 2, None]


def test_every_call_after_a_miss_is_live():
    assert replay_calls(record_calls(b"a", b"b"), b"c", b"b") == [None, None]


@pytest.mark.parametrize(
    ("body", "is_replayed"),
    [
        (b'{"background":true}', False),
        (b'{"tools":[{"type":"mcp"}]}', False),
        (b'{"mcp_servers":[{}]}', False),
        (b'{"tools":[{"type":"code_interpreter","container":"cntr_1"}]}', False),
        (b'{"background":false,"input":"conversation"}', True),
    ],
)
def test_request_that_changes_the_state_of_the_vendor_is_live(body, is_replayed):
    assert replay_calls(record_calls(body), body) == [0 if is_replayed else None]


def test_recording_has_no_credential():
    url = "https://user:url-leak@models.example/v1?key=query-leak&tenant=long-tenant-leak"
    headers = {"authorization": "Bearer key-leak", "helicone-auth": "Bearer gateway-leak"}
    body = {
        "data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": "search-leak"}}}],
        "messages": [{"content": [{"image_url": {"url": "https://files.example/a.png?sig=image-leak"}}]}],
    }
    text = repr(record_calls(json.dumps(body).encode(), url=url, headers=headers))
    assert "data_sources" in text
    assert "leak" not in text
    assert "session=1" not in text


def test_error_is_recorded_only_if_the_app_saw_it_and_recovered():
    session = ReplaySession()
    for status, is_seen in ((429, False), (503, True), (200, True), (500, True)):
        call = session.begin_call("POST", URL, HEADERS, BODY)
        call.finish(RecordedResponse(status, {}, b"", 1), is_error_seen_by_app=is_seen)
    assert [call.response.status for call in session.get_recorded_calls()] == [503, 200]
