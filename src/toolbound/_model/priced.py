"""Puts a price on each reply as it arrives, so that the cost is recorded with it and no later price changes it."""

from toolbound._model.assembly import Emit
from toolbound._model.failures import RequestFailure
from toolbound._model.request import ModelRequest
from toolbound._model.transport import Response, Transport
from toolbound._pricing import catalog
from toolbound._pricing.bill import read_bill
from toolbound._pricing.prices import Prices
from toolbound._threads import Threads


class PricedTransport:
    """Wraps a `Transport`, and adds the cost to each response."""

    def __init__(self, transport: Transport, prices: Prices, threads: Threads, *, is_regional: bool) -> None:
        self._transport, self._prices, self._threads = transport, prices, threads
        self.max_retries = transport.max_retries
        self._is_regional = is_regional

    async def send(self, request: ModelRequest, emit: Emit | None) -> Response | RequestFailure:
        response = await self._transport.send(request, emit)
        if not isinstance(response, Response) or not (bill := read_bill(request.as_dict(), response.message)):
            return response
        if not catalog.is_loaded() and self._prices.needs_catalog(bill):
            await self._threads.run(catalog.load)
        return Response(response.message, response.request_id, self._prices.cost(bill, is_regional=self._is_regional))
