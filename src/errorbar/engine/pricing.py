"""Compute the cost of a response or a captured call from its token counts."""

import functools
import importlib.util
from collections.abc import Iterable
from urllib.parse import urlsplit

from msgspec.structs import replace
lazy import genai_prices

from errorbar.engine.attribution import get_called_config, is_app_config
from errorbar.providers.base import TokenPrice
from errorbar.records.exchange import Response, Usage
from errorbar.records.trace import ModelCall, sum_calls
from errorbar.suite import ConfiguredSystem

_TOKENS_PER_PRICE_UNIT = 1_000_000
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
# Anthropic bills a cache write at these multiples of the input price. Other vendors have no common ratio.
_CLAUDE_WRITE_RATIO, _CLAUDE_WRITE_1H_RATIO = 1.25, 2.0


class CostCalculator:
    """Computes a system's cost from its configured `price`, its reported cost or a price list."""

    def __init__(self, system: ConfiguredSystem) -> None:
        self._price = system.provider.price
        config = get_called_config(system.config)
        self._model, self._base_url = config.get("model"), str(config.get("base_url") or "")
        is_wrapped_model = config is not system.config and not is_app_config(config)
        self._has_list_price = self._price is None and (system.provider.is_model or is_wrapped_model)

    def compute_response_cost(self, response: Response) -> float | None:
        """Return the cost of `response` in dollars, or `None` if it is unknown."""
        if response.cost_usd is not None and self._price is None:
            return response.cost_usd
        return self.compute_usage_cost(response.usage) if self._price or self._has_list_price else None

    def compute_usage_cost(self, usage: Usage | None) -> float | None:
        usage, price = usage or Usage(), self._price
        cached_tokens = usage.cached_tokens or 0
        if price is None:
            return (
                compute_list_cost(usage, str(self._model), self._base_url) if self._has_list_price else None
            )
        if (price.input and usage.input_tokens is None) or (price.output and usage.output_tokens is None):
            return None
        written, written_1h = _count_cache_writes(usage)
        write_price, write_1h_price = self._get_cache_write_prices(price)
        uncached_cost = max((usage.input_tokens or 0) - cached_tokens - written, 0) * price.input
        write_cost = (written - written_1h) * write_price + written_1h * write_1h_price
        read_cost = cached_tokens * (price.input if price.cached_input is None else price.cached_input)
        return (
            price.call
            + (uncached_cost + write_cost + read_cost + (usage.output_tokens or 0) * price.output)
            / _TOKENS_PER_PRICE_UNIT
        )

    def _get_cache_write_prices(self, price: TokenPrice) -> tuple[float, float]:
        """Return the prices of a cache write with the default TTL and with a TTL of one hour."""
        is_claude = "claude" in str(self._model).lower()
        write_price, write_1h_price = price.cache_write, price.cache_write_1h
        if write_price is None:
            write_price = price.input * _CLAUDE_WRITE_RATIO if is_claude else price.input
        if write_1h_price is None:
            write_1h_price = price.input * _CLAUDE_WRITE_1H_RATIO if is_claude else write_price
        return write_price, write_1h_price

    def price_calls(self, calls: Iterable[ModelCall]) -> tuple[ModelCall, ...]:
        """Return the captured `calls` with their costs. `price.call` is per attempt, so it is left out."""
        return tuple(replace(call, cost_usd=self._compute_call_cost(call)) for call in calls)

    def estimate_calls_cost(self, calls: Iterable[ModelCall]) -> float | None:
        """Return the cost of the live `calls`, estimating unknown tokens, or `None` without a price."""
        live_calls = (
            replace(call, usage=call.estimated_usage or call.usage) for call in calls if not call.replayed
        )
        return sum_calls(self.price_calls(live_calls)).cost_usd

    def _compute_call_cost(self, call: ModelCall) -> float | None:
        if self._price:
            cost_usd = self.compute_usage_cost(call.usage)
            return None if cost_usd is None else cost_usd - self._price.call
        return compute_call_list_cost(call)


def compute_call_list_cost(call: ModelCall) -> float | None:
    """Return the cost that the response of `call` reports, or else its list price."""
    if call.cost_usd is None and call.usage and call.model:
        return compute_list_cost(call.usage, call.model, call.endpoint)
    return call.cost_usd


def compute_list_cost(usage: Usage, model: str, url: str) -> float | None:
    """Return the list price of `usage` for `model` at `url`, or `None` if it has none."""
    if usage.input_tokens is None or usage.output_tokens is None or not _has_list_price(model, url):
        return None
    written, written_1h = _count_cache_writes(usage)
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens or 0,
        cache_write_tokens=written,
        cache_write_1h_tokens=written_1h,
    )
    try:
        return float(genai_prices.calc_price(tokens, model, provider_api_url=url).total_price)
    except ValueError:
        return None  # The response's token counts are inconsistent.


@functools.lru_cache(maxsize=256)
def _has_list_price(model: str, url: str) -> bool:
    # List prices do not apply to a local model, whatever its name.
    if urlsplit(url).hostname in _LOOPBACK_HOSTS or importlib.util.find_spec("genai_prices") is None:
        return False
    try:
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_api_url=url)
    except LookupError:
        return False
    return True


def _count_cache_writes(usage: Usage) -> tuple[int, int]:
    """Return the count of tokens written to the prompt cache, and of those with a TTL of one hour."""
    written_1h = usage.cache_write_1h_tokens or 0
    return max(usage.cache_write_tokens or 0, written_1h), written_1h
