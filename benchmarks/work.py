"""What a run is asked to do, and the tool that it does it with."""

import asyncio
import re
from dataclasses import astuple, dataclass
from typing import Self

WORD = "word "


@dataclass(frozen=True)
class Plan:
    """It travels in the prompt and then in each call's id, since with threads only new messages are sent.

    Attributes:
        rounds: Replies still to come. The last is the answer.
        calls: In each other reply.
        delay_ms: Before each reply.
        words: In the answer. Streamed, each is an event.
        per_chunk: Events in one HTTP chunk.
    """

    rounds: int
    calls: int = 1
    delay_ms: int = 0
    words: int = 1
    per_chunk: int = 1

    def __str__(self) -> str:
        return "plan_" + "_".join(map(str, astuple(self)))

    @classmethod
    def last_in(cls, body: bytes) -> Self:
        start = body.rindex(b"plan_")
        return cls(*map(int, re.findall(rb"\d+", body[start : start + 60])[:5]))

    @property
    def answer(self) -> str:
        return WORD * self.words

    @property
    def reads(self) -> int:
        return (self.rounds - 1) * self.calls


class Records:
    """Counts its reads, which proves that a contender ran the tool rather than reporting an error."""

    def __init__(self, seconds: float = 0) -> None:
        self.reads = 0

        async def read_record(number: int) -> str:
            """Read one record.

            Args:
                number: The record's number.
            """
            if seconds:
                await asyncio.sleep(seconds)
            self.reads += 1
            return f"Record {number} has shipped. ".ljust(2000, "x")

        self.tool = read_record
