"""The demo's tools, on sample data, and the scripted stand-in that plays the model."""

import json
import re
import time
from collections.abc import Callable
from typing import Any, Literal

from toolbound._core.errors import ToolError, TransientError
from toolbound._core.text import text_of
from toolbound._core.values import Json
from toolbound._tools.tool import Tool, tool
from toolbound.testing import Request, call

_STOCK = {"DEMO-001": 7}
_WEATHER = {"北京": ("晴", -3), "上海": ("多云", 8), "广州": ("小雨", 17)}


def sample_tools() -> list[Tool]:
    failing = {"上海"}

    @tool(effect="read")
    def lookup_stock(sku: str) -> Json:
        """Read the stock level of one SKU, from sample data.

        Args:
            sku: The exact SKU, such as DEMO-001.
        """
        if sku not in _STOCK:
            raise ToolError(f"SKU {sku} not found")
        return {"sku": sku, "stock": _STOCK[sku], "source": "sample data"}

    @tool(effect="read")
    def get_weather(city: Literal["北京", "上海", "广州"]) -> Json:
        """查询一个城市的天气（示例数据）。"""
        time.sleep(0.2)
        if city in failing:
            failing.remove(city)
            raise TransientError("天气服务暂时不可用")
        return {"city": city, "sky": _WEATHER[city][0], "celsius": _WEATHER[city][1], "source": "示例数据"}

    @tool(effect="write", approval=lambda ctx, args: args["quantity"] > 10)
    def place_order(sku: str, quantity: int) -> str:
        """Order units of one SKU from a sample shop, which buys nothing."""
        return f"Ordered {quantity} of {sku} (sample data)"

    @tool(effect="read")
    def track_parcel(number: str) -> str:
        """Say where a parcel is, from sample data."""
        return f"{number} is in transit (sample data)"

    return [lookup_stock, get_weather, place_order, track_parcel]


def stand_in(request: Request) -> Any:
    """Picks its calls from the words of the question, and makes its answer of the results that it is sent."""
    question = text_of(request["messages"][0]["content"])
    if parcel := re.search(r"PK-\d+", question):
        return call("track_parcel", number=parcel[0])
    if "买" in question and len(request["messages"]) > 1:
        stock = json.loads(request["messages"][2]["content"][0]["content"])["stock"]
        return f"库存为 {stock}，已下单。" if request.results else f"库存为 {stock}。我还没有下单，需要现在下单吗？"
    if not request.results:
        if order := re.search(r"Order (\d+) of ([A-Z]+-\d+)", question):
            return call("place_order", sku=order[2], quantity=int(order[1]))
        cities = [call("get_weather", city=city) for city in re.findall("北京|上海|广州|东京", question)]
        return cities or [call("lookup_stock", sku=sku) for sku in re.findall(r"[A-Z]+-\d+", question)]
    calls = {block["id"]: block for block in request["messages"][1]["content"]}
    sentences = (_sentence(calls[result["tool_use_id"]], result) for result in request.results)
    return ("" if "天气" in question else " ").join(sentences)


def _sentence(asked: Json, result: Json) -> str:
    good, bad = _PHRASES[asked["name"]]
    return bad.format(result["content"], **asked["input"]) if result.get("is_error") else good(result["content"])


_PHRASES: dict[str, tuple[Callable[[str], str], str]] = {
    "lookup_stock": (lambda text: "{sku} has {stock} in stock ({source}).".format(**json.loads(text)), "{}."),
    "get_weather": (lambda text: "{city}{sky}，{celsius}°C。".format(**json.loads(text)), "{city}查不到。"),
    "place_order": (lambda text: f"{text}.", "I did not order {sku}. {}"),
}
