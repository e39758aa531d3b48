from pathlib import Path

import pytest
from providers.harness import build_provider, get_sent_request
from support.server import MockServer, make_anthropic_response


@pytest.mark.parametrize(
    ("settings", "max_tokens", "timeout_s"),
    [
        ({"model": "claude-opus-5-5"}, 32_000, 900),
        ({"model": "gateway-alias", "reasoning_effort": "low"}, 32_000, 900),
        ({"model": "claude-opus-4-5-20251101", "reasoning_effort": "high"}, 64_000, 1800),
        ({"model": "claude-fable-5", "params": {"output_config": {"effort": "max"}}}, 64_000, 1800),
        (
            {"model": "claude-3-7-sonnet-latest", "params": {"thinking": {"budget_tokens": 8000}}},
            40_000,
            1125,
        ),
        ({"model": "claude-sonnet-4-5", "params": {"thinking": {"budget_tokens": 50_000}}}, 64_000, 1800),
        ({"model": "claude-opus-4-1-20250805", "params": {"thinking": {"budget_tokens": 8000}}}, 32_000, 900),
        ({"model": "claude-opus-4-20250514", "params": {"thinking": {"budget_tokens": 8000}}}, 32_000, 900),
        ({"model": "anthropic.claude-3-5-sonnet-20240620-v1:0"}, 4096, 600),
        ({"model": "claude-3-haiku-20240307"}, 4096, 600),
        ({"max_tokens": 100, "reasoning_effort": "max"}, 100, 600),
        ({"timeout_s": 600}, 32_000, 600),
        ({"count_as_failure": ["timeout"]}, 32_000, 600),
    ],
)
def test_default_max_tokens_and_timeout_follow_model_and_effort(settings, max_tokens, timeout_s):
    assert (
        get_sent_request("anthropic", make_anthropic_response("a"), **settings).json["max_tokens"]
        == max_tokens
    )
    assert build_provider("anthropic", Path(), **settings).timeout_s == timeout_s


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"max_tokens": 4096}, {"max_tokens": 4096}),
        ({"count_as_failure": ["timeout"]}, {"count_as_failure": ["timeout"], "timeout_s": 600}),
    ],
)
def test_default_max_tokens_is_excluded_from_baseline_config(project, settings, expected):
    with MockServer(lambda _: make_anthropic_response("yes")) as server:
        project.write_model_suite(server, provider={"type": "anthropic"} | settings)
        config = project.run().variant["config"]
    assert {
        name: config[name] for name in config.keys() & {"max_tokens", "timeout_s", "count_as_failure"}
    } == expected
