"""The tools of the fault scenarios, and a record of what they did."""

import asyncio
from datetime import date
from typing import Any

PASSWORD = "hunter2-secret"
ORDERED = "Order 7731 is placed."
VALUES = {
    "big": "x" * 5_000_000,
    "surrogate": "a\ud83db",
    "nan": float("nan"),
    "date": date(2026, 1, 2),
    "bytes": b"\xff\x00ab",
    "dict": {"qty": 2},
    "none": None,
}
RAW_SCHEMA = {
    "type": "object",
    "properties": {"qty": {"type": "integer", "minimum": 1}},
    "required": ["qty"],
    "additionalProperties": False,
}


class Shop:
    def __init__(self) -> None:
        self.orders: list[dict[str, Any]] = []
        self.reading = self.most_at_once = 0
        self.hanging = asyncio.Event()

        async def place_order(qty: int, note: str = "") -> str:
            """Place an order."""
            self.orders.append({"qty": qty} | ({"note": note} if note else {}))
            if note == "hang":
                await asyncio.Event().wait()
            return ORDERED

        async def raw_order(**fields: Any) -> str:
            """Place an order. Its schema is written by hand."""
            self.orders.append(fields)
            return ORDERED

        async def look_up(key: str) -> Any:
            """Read a value."""
            if key == "raise":
                raise RuntimeError(f"Cannot reach postgres://shop:{PASSWORD}@db")
            if key == "hang":
                self.hanging.set()
                await asyncio.Event().wait()
            if key.startswith("slow"):
                self.reading += 1
                self.most_at_once = max(self.most_at_once, self.reading)
                await asyncio.sleep(0.3)
                self.reading -= 1
            return VALUES.get(key, "In stock.")

        self.place_order, self.raw_order, self.look_up = place_order, raw_order, look_up
