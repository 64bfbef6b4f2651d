"""Prints how often search finds the right tool on each of BFCL's sets. `scripts/measure-search` says how to get them.

A set's catalogue is every tool that any of its questions offers, and the query is the user's words as they are.
"""

import json
import sys
import time
from statistics import mean
from typing import Any
from zipfile import ZipFile

from toolbound._core.values import Json
from toolbound._tools.index import Index, kinds

SETS = (
    *("multiple", "simple_python", "simple_java", "simple_javascript", "parallel", "parallel_multiple"),
    *("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
)

# A question, and the tools that answer it.
Case = tuple[str, set[str]]


def read(wheel: ZipFile, name: str) -> tuple[dict[str, Json], list[Case]]:
    def rows(folder: str) -> list[Any]:
        return [json.loads(line) for line in wheel.read(f"bfcl_eval/{folder}/BFCL_v4_{name}.json").splitlines()]

    tools: dict[str, Json] = {}
    cases = []
    for row, answer in zip(rows("data"), rows("data/possible_answer"), strict=True):
        # Of several tools with one name, the first stands for all.
        for each in row["function"]:
            tools.setdefault(each["name"], each | {"input_schema": each["parameters"]})
        question = " ".join(message["content"] for message in row["question"][0] if message["role"] == "user")
        cases.append((question, {tool for call in answer["ground_truth"] for tool in call}))
    return tools, cases


def found(tools: dict[str, Json], cases: list[Case], most: int) -> float:
    """The share of a question's tools that are among the first `most`, on average."""
    index = Index(list(tools.values()))
    return mean(len(right.intersection(index.search(query, tools, most))) / len(right) for query, right in cases)


def main(path: str) -> None:
    with ZipFile(path) as wheel:
        sets = {name: read(wheel, name) for name in SETS}
    print(f"{'set':24}{'tools':>7}{'questions':>11}{'first':>7}{'in five':>9}")
    for name, (tools, cases) in sets.items():
        print(f"{name:24}{len(tools):7}{len(cases):11}{found(tools, cases, 1):7.3f}{found(tools, cases, 5):9.3f}")

    every = [tool for tools, _ in sets.values() for tool in tools.values()][:2000]
    many = {f"{tool['name']}_{n}": tool | {"name": f"{tool['name']}_{n}"} for n, tool in enumerate(every)}
    definitions = list(many.values())
    index = Index(definitions)
    print(f"\n{len(many):,} tools")
    for what, work in (
        ("the first search, which builds the index", lambda: index.search("weather in Paris", many)),
        ("a later search", lambda: index.search("convert dollars to euros", many)),
        ("saying what kinds there are", lambda: kinds(definitions)),
    ):
        began = time.process_time()
        work()
        print(f"{(time.process_time() - began) * 1000:7.1f} ms of CPU for {what}")


if __name__ == "__main__":
    main(sys.argv[1])
