import genai_prices
import pytest
from support.server import (
    MockServer,
    make_anthropic_response,
    make_chat_response,
    make_responses_api_response,
)

from errorbar.records.exchange import Usage

DETAILS = {"cached_tokens": 200, "cache_write_tokens": 700}
CHAT = make_chat_response(
    "yes", usage={"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": DETAILS}
)
RESPONSES = make_responses_api_response(
    "yes", usage={"input_tokens": 1000, "output_tokens": 10, "input_tokens_details": DETAILS}
)
ANTHROPIC = make_anthropic_response(
    "yes",
    usage={
        "input_tokens": 100,
        "output_tokens": 10,
        "cache_read_input_tokens": 200,
        "cache_creation_input_tokens": 700,
        "cache_creation": {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 300},
    },
)


def get_cost(project, mock_response, provider):
    with MockServer(lambda _: mock_response) as server:
        project.write_model_suite(server, provider=provider)
        project.run()
    return project.read_trials("q0")[0]["cost_usd"]


@pytest.mark.parametrize(
    ("mock_response", "provider", "write_prices", "write_cost"),
    [
        (CHAT, {}, {"cache_write": 5}, 700 * 5),
        (CHAT, {}, {"cache_write": 0}, 0),
        (CHAT, {}, {}, 700 * 4),
        (CHAT, {"model": "anthropic/claude-opus-5"}, {}, 700 * 5),
        (RESPONSES, {"api": "responses"}, {"cache_write": 6}, 700 * 6),
        (ANTHROPIC, {"type": "anthropic", "model": "claude-opus-5"}, {}, 400 * 5 + 300 * 8),
        (ANTHROPIC, {"type": "anthropic"}, {"cache_write": 6, "cache_write_1h": 9}, 400 * 6 + 300 * 9),
    ],
)
def test_suite_price_covers_cache_writes(project, mock_response, provider, write_prices, write_cost):
    price = {"input": 4, "output": 20, "cached_input": 1} | write_prices
    expected = (100 * 4 + 200 * 1 + write_cost + 10 * 20) / 1e6
    assert get_cost(project, mock_response, provider | {"price": price}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mock_response", "provider", "flavor"),
    [
        (ANTHROPIC, {"type": "anthropic", "model": "claude-sonnet-4-5"}, "default"),
        (CHAT, {"type": "openai", "model": "gpt-5.6"}, "chat"),
        (RESPONSES, {"type": "openai", "model": "gpt-5.6", "api": "responses"}, "responses"),
    ],
)
def test_list_price_matches_genai_prices(project, monkeypatch, mock_response, provider, flavor):
    body = mock_response.body | {"model": provider["model"]}
    expected = genai_prices.extract_usage(body, provider_id=provider["type"], api_flavor=flavor).calc_price()
    calc_price = genai_prices.calc_price
    monkeypatch.setattr("errorbar.engine.pricing._LOOPBACK_HOSTS", ())
    monkeypatch.setattr(
        genai_prices,
        "calc_price",
        lambda usage, model, **_: calc_price(usage, model, provider_id=provider["type"]),
    )
    assert get_cost(project, mock_response, provider) == pytest.approx(float(expected.total_price))


def test_sum_of_cache_writes_is_unknown_if_any_count_is_unknown():
    written = Usage(input_tokens=5, cache_write_tokens=3, cache_write_1h_tokens=1)
    assert written + written == Usage(input_tokens=10, cache_write_tokens=6, cache_write_1h_tokens=2)
    assert written + Usage(input_tokens=5) == Usage(input_tokens=10)
