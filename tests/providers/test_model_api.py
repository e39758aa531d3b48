"""Which host receives which API key, and which settings the cache key includes."""

import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    get_response,
    get_sent_request,
    make_request,
)
from support.server import MockResponse, MockServer, make_anthropic_response, make_chat_response

KEYS = {"OPENAI_API_KEY": "ambient", "ANTHROPIC_API_KEY": "ambient", "AZURE_OPENAI_API_KEY": "ambient"}


@pytest.mark.parametrize(
    ("kind", "settings", "mock_response"),
    [
        ("openai", {}, make_chat_response("x")),
        ("openai", {"azure": "v1"}, make_chat_response("x")),
        ("anthropic", {}, make_anthropic_response("x")),
    ],
)
def test_suite_base_url_receives_no_environment_credentials(kind, settings, mock_response):
    environ = KEYS | {"OPENAI_ORG_ID": "ambient", f"{kind.upper()}_CUSTOM_HEADERS": "X-Gateway: ambient"}
    assert "ambient" not in str(get_sent_request(kind, mock_response, environ=environ, **settings).headers)


def test_http_401_hint_names_unsent_environment_key():
    error = capture_provider_error(get_response, "openai", MockResponse(401), environ=KEYS)
    assert error.fault == "blocked"
    assert "api_key: ${OPENAI_API_KEY}" in str(error)
    assert "api_key" not in str(
        capture_provider_error(get_response, "openai", MockResponse(401), api_key="wrong")
    )


def test_environment_base_url_receives_environment_key_and_headers():
    with MockServer(lambda _: make_chat_response("x")) as server:
        extra = {"OPENAI_BASE_URL": server.url, "OPENAI_ORG_ID": "org", "OPENAI_CUSTOM_HEADERS": "A: 1\nB: 2"}
        provider = build_provider("openai", environ=KEYS | extra, headers={"b": "3"})
        call_provider(provider)
    headers = server.requests[0].headers
    assert (headers["authorization"], headers["openai-organization"]) == ("Bearer ambient", "org")
    assert (headers["a"], headers.get_all("b")) == ("1", ["3"])
    assert (provider.resolved(), provider.credentials()) == ({"base_url": server.url}, ["ambient"])


def test_trailing_newline_is_stripped_from_api_key():
    assert (
        get_sent_request("openai", make_chat_response("x"), api_key="key\n").headers["authorization"]
        == "Bearer key"
    )


@pytest.mark.parametrize(
    ("kind", "url"), [("openai", "https://api.openai.com/v1"), ("anthropic", "https://api.anthropic.com")]
)
def test_api_key_is_required_only_for_calls_to_vendor_url(kind, url):
    provider = build_provider(kind)
    assert provider.resolved()["base_url"] == url
    assert provider.prepare(make_request())
    with pytest.raises(ValueError, match=f"Set {kind.upper()}_API_KEY"):
        provider.require_credentials()
    build_provider(kind, environ=KEYS, base_url=url).require_credentials()
    build_provider(kind, headers={"Authorization": "Bearer k"}).require_credentials()
    build_provider(kind, base_url="http://127.0.0.1").require_credentials()


@pytest.mark.parametrize("url", ["http://api.openai.com/v1", "https://api.openai.com.invalid/v1"])
def test_url_similar_to_vendor_url_receives_no_key(url):
    assert build_provider("openai", environ=KEYS, base_url=url).credentials() == []


def test_url_credentials_are_sent_and_excluded_from_resolved_config():
    with MockServer(lambda _: make_chat_response("x")) as server:
        provider = build_provider(
            "openai", base_url=server.url.replace("//", "//me:p%40ss@") + "/v1?key=abc&a=1"
        )
        call_provider(provider)
    assert server.requests[0].path == "/v1/chat/completions?key=abc&a=1"
    assert server.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    assert provider.resolved() == {"base_url": f"{server.url}/v1?a=1"}
    assert {"abc", "p@ss"} <= set(provider.credentials())


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "b"},
        {"temperature": 0.9},
        {"max_tokens": 5},
        {"params": {"top_k": 1}},
        {"base_url": "http://127.0.0.1"},
        {"environ": {"OPENAI_BASE_URL": "http://127.0.0.1", "ANTHROPIC_BASE_URL": "http://127.0.0.1"}},
        {"headers": {"X-Prompt-Key": "b"}},
        {"headers": {"anthropic-version": "2023-06-01"}},
        {"split_thinking": False},
    ],
)
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_request_settings_change_cache_key(kind, settings):
    assert build_provider(kind, **settings).prepare(make_request()) != build_provider(kind).prepare(
        make_request()
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"environ": KEYS},
        {"api_key": "k"},
        {"api_key": "k", "auth_header": "X-Gateway"},
        {"headers": {"Ocp-Apim-Subscription-Key": "k"}},
        {"timeout_s": 5},
    ],
)
def test_credential_or_timeout_change_keeps_cache_key(settings):
    assert get_cache_key(build_provider("openai", **settings)) == get_cache_key(build_provider("openai"))
