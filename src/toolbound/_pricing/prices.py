"""An agent's prices: those that it was given, and behind them the list prices."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, localcontext

from toolbound._core.errors import DefinitionError
from toolbound._core.money import ARITHMETIC, NOTHING, as_dollars, tidy
from toolbound._core.values import Limits
from toolbound._pricing import catalog
from toolbound._pricing.bill import Bill, Item, plain_name
from toolbound._pricing.catalog import TokenPrices

GivenPrices = Mapping[str, Mapping[str, Decimal | float]]

_KINDS = ("input", "output", "cache_read", "cache_write")
_EXAMPLE = '{"input": 3, "output": 15}'
_DEAREST = 100_000
_SEARCH, _BATCH, _FAST, _ONE_REGION = Decimal("0.01"), Decimal("0.5"), Decimal(2), Decimal("1.1")
# Bedrock's name for a model says whether it may run anywhere.
_BEDROCK_REGION = re.compile(r"(^|/)(?!global\.)([a-z-]+\.)?anthropic\.claude-")
# For models before 4.5, the clouds charge no extra for a regional endpoint.
_SAME_IN_A_REGION = re.compile(r"claude-(\d|[a-z]+-4(-[01])?$)")


class Prices:
    def __init__(self, given: GivenPrices | None) -> None:
        if not isinstance(given, Mapping | None):
            raise DefinitionError(f'prices must be a dict such as {{"model": {_EXAMPLE}}}, not {given!r}.')
        with localcontext(ARITHMETIC):
            self._own = {model: _rates(model, prices) for model, prices in (given or {}).items()}
        self.given = {model: dict(prices) for model, prices in (given or {}).items()}

    def ahead_of(self, other: "Prices") -> "Prices":
        """These prices, falling back to `other`. A sub-agent uses its own prices first, and then its parent's."""
        return Prices({**other.given, **self.given})

    def knows(self, model: str) -> bool:
        """Whether the model has a price. This may block while the price tables load."""
        return bool(self._own_rates(model) or catalog.list_rates(plain_name(model), 0, is_fast=False))

    def needs_catalog(self, bill: Bill) -> bool:
        return any(catalog.may_list(plain_name(item.model)) for item in bill.items if not self._covers(item))

    def _covers(self, item: Item) -> bool:
        """Whether the application gave every price that the item needs."""
        own = self._own_rates(item.model, item.asked)
        used = item.tokens
        needed = {"cache_read": used.cache_read, "cache_write": used.cache_write + used.cache_write_1h}
        return own is not None and all(kind in own for kind, count in needed.items() if count)

    def cost(self, bill: Bill, *, is_regional: bool = False) -> Decimal | None:
        """The cost of a bill, or None if a price is unknown. `is_regional` means a regional cloud endpoint."""
        total = NOTHING
        with localcontext(ARITHMETIC):
            for item in bill.items:
                if (cost := self._cost(item, is_regional)) is None:
                    return None
                total += cost
            if bill.is_batch:
                total *= _BATCH
            if bill.is_us_only:
                total *= _ONE_REGION
            return tidy(total + bill.searches * _SEARCH)

    def _cost(self, item: Item, is_regional: bool) -> Decimal | None:
        name = plain_name(item.model)
        if own := self._own_rates(item.model, item.asked):
            like = None if self._covers(item) else catalog.list_rates(name, 0, is_fast=False)
            return TokenPrices.of(**own, like=like).cost(item.tokens) * (_FAST if item.is_fast else 1)
        if not (listed := catalog.list_rates(name, item.tokens.prompt, is_fast=item.is_fast)):
            return None
        is_regional = is_regional or bool(_BEDROCK_REGION.search(item.asked or ""))
        return listed.cost(item.tokens) * (_ONE_REGION if is_regional and not _SAME_IN_A_REGION.match(name) else 1)

    def _own_rates(self, model: str, asked: str | None = None) -> dict[str, Decimal] | None:
        """The rates that the application gave for a model. We try several names, since a reply may add a date to it."""
        if not self._own:
            return None
        names = model, asked, plain_name(model)
        return next((self._own[name] for name in names if name in self._own), None)


def require_prices(prices: Prices, limits: Limits, models: Iterable[str]) -> None:
    """Refuse a limit on cost for a run that may use a model whose price is not known."""
    for model in models if limits.cost is not None else ():
        if not prices.knows(model):
            raise DefinitionError(
                f"There is a limit on cost, and the price of {model!r} is not known. Give it to the agent, in US "
                f"dollars for a million tokens: prices={{{model!r}: {_EXAMPLE}}}."
            )


def _rates(model: object, given: object) -> dict[str, Decimal]:
    where = f"prices[{model!r}]"
    if not isinstance(model, str) or not model.strip():
        raise DefinitionError(f"The keys of prices must be the names of models, not {model!r}.")
    if not isinstance(given, Mapping):
        raise DefinitionError(
            f"{where} must be a dict such as {_EXAMPLE}, not {given!r}. The keys of prices are models."
        )
    for kind in given.keys() - _KINDS:
        raise DefinitionError(f"{where} cannot hold {kind!r}. It takes {', '.join(_KINDS)}.")
    for kind in _KINDS[:2] - given.keys():
        raise DefinitionError(f"{where} needs {kind!r}, in US dollars for a million tokens.")
    amounts = {kind: as_dollars(f"{where}[{kind!r}]", amount, zero=True) for kind, amount in given.items()}
    if max(amounts.values()) > _DEAREST:
        raise DefinitionError(f"{where} must be in US dollars for a million tokens, and at most {_DEAREST:,}.")
    return amounts
