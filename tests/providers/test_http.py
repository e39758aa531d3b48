from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from providers.harness import (
    build_provider,
    capture_provider_error,
    get_cache_key,
    get_response,
    get_sent_request,
    make_request,
)
from support.server import MockResponse

from errorbar.records.exchange import Response, Usage

URL = "http://127.0.0.1/ask"
SPECIAL_CHARACTERS = 'a "b"\n{{ 7*7 }} {# /?&=#%41+é'
RESPONSE_BODY = {
    "data": {"choices": [{"text": "a"}, {"text": "b"}]},
    "n": 0,
    "ok": False,
    "a.b": {"c": []},
    "none": None,
}


def test_templates_are_rendered_inside_parsed_body():
    body = {
        "q": "Q: {{ q }}",
        "items": "{{ items }}",
        "chat": "{{ messages }}",
        "at": ["{{trial}}", "{{seed}}"],
    }
    request = get_sent_request(
        "http",
        MockResponse(),
        make_request(vars={"q": SPECIAL_CHARACTERS, "items": [1, False]}, trial=2),
        body=body,
    )
    chat = [{"role": "user", "content": "hi"}]
    assert request.json == {
        "q": f"Q: {SPECIAL_CHARACTERS}",
        "items": [1, False],
        "chat": chat,
        "at": [2, None],
    }
    assert request.headers["content-type"] == "application/json"


def test_default_body_is_serialized_request():
    body = get_sent_request("http", MockResponse(), make_request(vars={"a": 1})).json
    assert (body["prompt"], body["vars"], body["trial"]) == ("hi", {"a": 1}, 0)


def test_values_are_escaped_in_url_and_query():
    settings = {"method": "GET", "query": {"q": "{{ prompt }}", "tag": ["a", True], "seed": "{{ seed }}"}}
    request = get_sent_request(
        "http",
        MockResponse(),
        make_request(SPECIAL_CHARACTERS),
        path="/é/{{ prompt }}/x?first={{ prompt }}",
        **settings,
    )
    url = urlsplit(request.path)
    assert [unquote(part) for part in url.path.split("/")] == ["", "é", SPECIAL_CHARACTERS, "x"]
    assert parse_qs(url.query) == {
        "first": [SPECIAL_CHARACTERS],
        "q": [SPECIAL_CHARACTERS],
        "tag": ["a", "true"],
    }
    assert (request.method, request.body) == ("GET", b"")


def test_body_supports_text_form_and_json_value():
    def send_body(template, kind=None):
        headers = {"Content-Type": f"application/{kind}"} if kind else {}
        return get_sent_request(
            "http", MockResponse(), make_request(SPECIAL_CHARACTERS), body=template, headers=headers
        )

    assert send_body("Q: {{ prompt }}").body.decode() == f"Q: {SPECIAL_CHARACTERS}"
    assert parse_qs(send_body({"q": "{{ prompt }}"}, "x-www-form-urlencoded").body.decode()) == {
        "q": [SPECIAL_CHARACTERS]
    }
    assert send_body("{{ prompt }}", "json").json == SPECIAL_CHARACTERS
    assert send_body('{"fixed": 1}', "json").json == {"fixed": 1}
    assert send_body("{{ messages }}").json == [{"role": "user", "content": SPECIAL_CHARACTERS}]


@pytest.mark.parametrize(
    ("settings", "prompt", "expected_message"),
    [
        ({"headers": {"X-Q": "{{ prompt }}"}}, "a\r\nX-Admin: 1", "newline"),
        ({"headers": {"bad name": "x"}}, "", "header name"),
        ({"url": URL + "/{{ prompt }}"}, "..", "cannot be"),
        ({"url": "http://{{ prompt }}/ask"}, "", "after the host"),
        ({"url": "ftp://127.0.0.1"}, "", "must be a URL"),
        ({"body": {"q": "{{ promt }}"}}, "", "Did you mean 'prompt'"),
        ({"body": '{"q": "{{ prompt }}"}'}, "", "as a mapping"),
        ({"body": "{{ trial }} {{ prompt }}", "headers": {"Content-Type": "text/json"}}, "", "as a mapping"),
        ({"output": "a..b"}, "", "not a path"),
        ({"output": "a[x]"}, "", "not a path"),
    ],
)
def test_invalid_request_is_rejected_before_any_call(settings, prompt, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        build_provider("http", **{"url": URL} | settings).prepare(make_request(prompt))


@pytest.mark.parametrize(
    ("path", "output"),
    [
        ("data.choices[0].text", "a"),
        ("$.data.choices[-1].text", "b"),
        ("data.choices.1.text", "b"),
        ("n", "0"),
        ("ok", "false"),
        ('["a.b"]', '{"c":[]}'),
    ],
)
def test_output_path_selects_answer(path, output):
    assert get_response("http", MockResponse(body=RESPONSE_BODY), output=path) == Response(output)


@pytest.mark.parametrize("path", ["answer", "data.choices[2]", "data.choices[0].text[0]", "none", "none.x"])
def test_missing_output_error_includes_response_body(path):
    error = capture_provider_error(get_response, "http", MockResponse(body=RESPONSE_BODY), output=path)
    assert error.fault == "bad_reply"
    assert '"choices"' in str(error)


def test_whole_body_is_output_without_output_path():
    assert get_response("http", MockResponse(body='{"ok": false}\n')).output == '{"ok": false}\n'
    assert (
        capture_provider_error(get_response, "http", MockResponse(body="<html>"), output="a").fault
        == "bad_reply"
    )


def test_absent_usage_model_and_reasoning_are_none():
    paths = {
        "output": "a",
        "model": "m",
        "reasoning": "r",
        "usage": {"input_tokens": "i", "output_tokens": "o"},
    }
    full = MockResponse(body={"a": "x", "m": "mock", "r": "hm", "i": 0, "o": "many"})
    assert get_response("http", full, **paths) == Response("x", "hm", Usage(input_tokens=0), "mock")
    assert get_response("http", MockResponse(body={"a": "x"}), **paths) == Response("x")


def test_credential_change_keeps_cache_key():
    def make_provider(key):
        settings = {
            "headers": {"Authorization": f"Bearer {key}"},
            "query": {"token": key},
            "body": {"apiKey": key},
        }
        return build_provider("http", url=f"{URL}?api_key={key}", **settings)

    assert get_cache_key(make_provider("old")) == get_cache_key(make_provider("new"))
    assert make_provider("old").credentials() == ["old"] * 4


@pytest.mark.parametrize(
    "settings",
    [
        {"url": URL + "2"},
        {"method": "PUT"},
        {"query": {"a": 1}},
        {"headers": {"X-Variant": "b"}},
        {"body": {"key": "b"}},
        {"output": "a"},
    ],
)
def test_request_settings_change_cache_key(settings):
    defaults = {"url": URL, "body": {"key": "a"}}
    assert get_cache_key(build_provider("http", **defaults | settings)) != get_cache_key(
        build_provider("http", **defaults)
    )


def test_templated_authorization_header_is_in_cache_key():
    provider = build_provider("http", url=URL, body={}, headers={"Authorization": "Bearer {{ user }}"})
    assert provider.prepare(make_request(vars={"user": "a"})) != provider.prepare(
        make_request(vars={"user": "b"})
    )
