"""The choice between OpenAI's chat and Responses APIs, and the fields that depend on the host."""

import json

import msgspec
import pytest
from providers.harness import build_provider, capture_provider_error, get_response, make_request
from support.server import (
    MockResponse,
    MockServer,
    make_responses_api_response,
    make_responses_api_tool_calls,
)

from errorbar.records.exchange import Tool

REJECTION = MockResponse(
    400, {"error": {"message": "Function tools are not supported. To use them, use /v1/responses."}}
)


def build_body(request, **settings):
    return json.loads(build_provider("openai", **settings).prepare(request).partition(b"\n")[2])


@pytest.mark.parametrize(
    ("settings", "uses_responses"),
    [
        ({"model": "gpt-6.1-sol"}, True),
        ({"model": "gpt-5.6-luna", "limit_name": "max_tokens"}, True),
        ({"model": "gpt-5.4-mini", "reasoning_effort": "low"}, True),
        ({"model": "gpt-6-sol", "azure": "v1", "base_url": "https://a.openai.azure.com"}, True),
        ({"model": "gpt-35-turbo", "azure": "v1", "base_url": "https://a.openai.azure.com"}, False),
        ({"model": "gpt-5.4-mini"}, False),
        ({"model": "gpt-5.2", "reasoning_effort": "low"}, False),
        ({"model": "gpt-6-sol", "reasoning_effort": "none"}, False),
        ({"model": "gpt-6-sol", "params": {"reasoning_effort": "none"}}, False),
        ({"model": "gpt-6-sol", "api": "chat"}, False),
        ({"model": "gpt-6-sol", "base_url": "https://gateway.example/v1"}, False),
    ],
)
def test_only_tools_that_chat_rejects_go_to_responses(settings, uses_responses):
    assert ("input" in build_body(make_request(tools=(Tool(name="f"),)), **settings)) == uses_responses
    assert "messages" in build_body(make_request(), **settings)


def test_explicit_chat_api_is_not_in_the_fingerprint():
    assert msgspec.to_builtins(build_provider("openai", api="chat")) == {"model": "my-model"}


def test_rejection_of_tools_switches_to_responses_and_is_cached(project):
    def respond(request):
        if request.path != "/responses":
            return REJECTION
        if request.tool_results:
            return make_responses_api_response("yes")
        return make_responses_api_tool_calls(("f", {}))

    with MockServer(respond) as server:
        project.write_model_suite(server, 2, {"concurrency": 1}, tools=[{"name": "f", "result": "r"}])
        assert (project.run().code, project.run().code) == (0, 0)
        assert [request.path for request in server.requests] == ["/chat/completions", *["/responses"] * 4]
        project.write_model_suite(server, 1, {"api": "chat"}, tools=[{"name": "f", "result": "r"}])
        assert project.run("--no-cache").variant["errored"] == 1


@pytest.mark.parametrize(("host", "name"), [("api.mistral.ai", "random_seed"), ("a.example", "seed")])
def test_seed_has_the_name_that_the_host_takes(host, name):
    body = build_body(make_request(seed=7), base_url=f"https://{host}/v1")
    assert {key: value for key, value in body.items() if "seed" in key} == {name: 7}


def test_request_above_the_token_rate_limit_is_not_retried():
    body = {"error": {"message": "Request too large for my-model", "code": "rate_limit_exceeded"}}
    error = capture_provider_error(get_response, "openai", MockResponse(429, body))
    assert (error.fault, error.retry) == ("rejected", False)
