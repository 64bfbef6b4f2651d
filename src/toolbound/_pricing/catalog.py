"""Anthropic's list prices, from genai-prices. Its tables take about 0.1 s to load, so they load on first use.

We use only its prices. Its own calculation ignores `iterations`, `inference_geo` and `service_tier`.
"""

import operator
import time
from decimal import Decimal, localcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

from toolbound._core.money import ARITHMETIC
from toolbound._pricing.bill import Tokens

# Models that genai-prices 0.4.0 lacks, each with one that has the same prices. A later release's own entry wins.
_PRICED_AS = {
    "claude-opus-5-6": "claude-opus-5-5",
    "claude-sonnet-5-6": "claude-sonnet-5-5",
    "claude-mythos-5": "claude-fable-5",
    "claude-mythos-5-1": "claude-fable-5-1",
}
_DAY = 86_400


class TokenPrices(NamedTuple):
    """US dollars for a million of each kind of `Tokens`."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    cache_write_1h: Decimal

    @classmethod
    def of(
        cls,
        input: Decimal,
        output: Decimal,
        cache_read: Decimal | None = None,
        cache_write: Decimal | None = None,
        cache_write_1h: Decimal | None = None,
        *,
        like: "TokenPrices | None" = None,
    ) -> "TokenPrices":
        """Make rates. A missing cache price has the ratio to `input` that it has in `like`, or else the usual one."""
        if like and like.input:
            cache_read = input * like.cache_read / like.input if cache_read is None else cache_read
            cache_write = input * like.cache_write / like.input if cache_write is None else cache_write
        read = input / 10 if cache_read is None else cache_read
        write = input * Decimal("1.25") if cache_write is None else cache_write
        return cls(input, output, read, write, write * Decimal("1.6") if cache_write_1h is None else cache_write_1h)

    def cost(self, tokens: Tokens) -> Decimal:
        return Decimal(sum(map(operator.mul, self, tokens))).scaleb(-6)


def may_list(name: str) -> bool:
    """Whether the model may have a list price. The price of a model other than Claude depends on who serves it."""
    return name.startswith("claude-")


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


@cache
def load() -> None:
    """Load the price tables. This blocks."""
    _look_up("claude-opus-5-5", is_fast=False)


def list_rates(name: str, prompt_tokens: int, *, is_fast: bool) -> TokenPrices | None:
    """The list rates for a model's plain name. Some models have higher rates for the whole of a long request."""
    for fewest, rates in _listed(name, is_fast, int(time.time() // _DAY)) if may_list(name) else ():
        if prompt_tokens >= fewest:
            return rates
    return None


@lru_cache(maxsize=256)
def _listed(name: str, is_fast: bool, day: int) -> list[tuple[int, TokenPrices]]:
    """A model's rates, each with the fewest tokens of a prompt that it is for. Those for the longest come first.

    `day` is only part of the cache's key: the tables have prices that start on a date.
    """
    found = _look_up(name, is_fast=is_fast)
    if found is None and name in _PRICED_AS:
        found = _look_up(_PRICED_AS[name], is_fast=is_fast)
    prices = [getattr(found, f"{kind}_mtok", None) for kind in TokenPrices._fields]
    if None in prices[:2]:
        return []
    starts = {0, *(tier.start + 1 for price in prices for tier in getattr(price, "tiers", ()))}
    with localcontext(ARITHMETIC):
        return [(n, TokenPrices.of(*(_at_length(price, n) for price in prices))) for n in sorted(starts, reverse=True)]


def _look_up(name: str, *, is_fast: bool) -> object:
    from genai_prices import Usage, calc_price

    context = {"speed": "fast"} if is_fast else None
    try:
        found = calc_price(Usage(), name, provider_id="anthropic", price_context=context)
    except LookupError:
        return None
    # For a speed that it has no price for, the library gives the ordinary one.
    if is_fast and not any(variant.when == context for variant in found.model.price_variants or ()):
        return None
    return found.model_price


def _at_length(price: Any, prompt_tokens: int) -> Any:
    if price is None or isinstance(price, Decimal):
        return price
    return next((tier.price for tier in reversed(price.tiers) if prompt_tokens > tier.start), price.base)
