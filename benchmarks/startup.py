"""What a new process spends on importing a library, and on getting as far as its first answer."""

import resource
import statistics
import sys

from benchmarks import contenders as c
from benchmarks.measure import command, table
from benchmarks.server import serving

IMPORTS = {
    c.OURS: "from toolbound import AsyncAgent, tool",
    c.SDK: "from anthropic import AsyncAnthropic, beta_async_tool",
    c.LANGCHAIN: "from langchain.agents import create_agent; from langchain_anthropic import ChatAnthropic",
    c.PYDANTIC: "from pydantic_ai import Agent; from pydantic_ai.models.anthropic import AnthropicModel",
}
# Entering makes a run of two rounds, and checks it.
FIRST_RUN = """
import asyncio
from benchmarks.contenders import entered

async def main():
    async with entered([{name!r}], {url!r}):
        pass

asyncio.run(main())
"""


def cpu_seconds(code: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command(sys.executable, "-c", code)()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with serving() as url:
        programs = {name: [code, FIRST_RUN.format(name=name, url=url)] for name, code in IMPORTS.items()}
        turns = [{name: list(map(cpu_seconds, codes)) for name, codes in programs.items()} for _ in range(3)]
    took = {name: [statistics.median(turn[name][n] for turn in turns) for n in (0, 1)] for name in programs}
    rows = [[name, a, a / took[c.SDK][0], b, b / took[c.SDK][1]] for name, (a, b) in took.items()]
    table(["Loop", "Import, CPU s", "Ratio", "To the first answer, CPU s", "Ratio"], rows)
