"""How check, repair and trim scale, and how quickly the command starts."""

import json
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import command, interleaved, table
from toolbound.history import check, repair, trim

RESULTS = {"English": "Order 1234 has shipped. " * 85, "Chinese": "订单已经发货了。" * 85}


def history(size: int, result: str, *, broken: bool = False) -> list[dict[str, Any]]:
    """A prompt, and then calls with 2 KB results. Broken, each message has a fault or several."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": "" if broken else "Check my orders."}]
    for n in range(size // 2 - 1):
        call = {"type": "tool_use", "id": f"toolu_{n:024}", "name": "get_order", "input": {"order_id": str(n)}}
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        asked, answered = [call], [answer]
        if broken:
            call["id"] = answer["tool_use_id"] = "call.0"
            asked.insert(0, {"type": "text", "text": ""})
            answered = [[{"type": "text", "text": "Wait."}, answer], [answer, answer], [answer | {"tool_use_id": "x"}]][
                n % 3
            ]
        messages += [{"role": "assistant", "content": asked}, {"role": "user", "content": answered}]
    # As if read from a file, with no strings shared.
    return json.loads(json.dumps(messages))


def peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def against_json() -> None:
    rows = []
    for language, result in RESULTS.items():
        for size in (10_000, 100_000):
            messages = history(size, result)
            assert check(messages) == []
            text = json.dumps(messages, ensure_ascii=False)
            took = interleaved({"loads": partial(json.loads, text), "check": partial(check, messages)}, 7)
            rows.append(
                [language, f"{size:,}", took["loads"] * 1e3, took["check"] * 1e3, took["check"] / took["loads"]]
            )
    table(["Results", "Messages", "`json.loads`, ms", "`check`, ms", "Ratio"], rows)


def scaling() -> None:
    rows = []
    for broken in (False, True):
        small, large = (history(size, RESULTS["English"], broken=broken) for size in (10_000, 100_000))
        assert repair(small).remaining == []
        for name, function in {"check": check, "repair": repair, "trim": partial(trim, max_tokens=100_000)}.items():
            jobs = {"small": partial(function, small), "large": partial(function, large)}
            took = interleaved(jobs, 3)
            growth = [took["large"] / took["small"], peak_bytes(jobs["large"]) / peak_bytes(jobs["small"])]
            rows.append([f"`{name}`", "all broken" if broken else "valid", took["large"], *growth])
    table(["Function", "Messages", "Seconds for 100,000", "Time, over 10,000's", "Memory, over 10,000's"], rows)


def start_up() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "request.json")
        tools = [{"name": "get_order", "input_schema": {"type": "object"}}]
        file.write_text(
            json.dumps({"model": "m", "max_tokens": 9, "tools": tools, "messages": history(10, "Shipped.")})
        )
        ours = command(Path(sys.executable).with_name("toolbound"), "check", file)
        took = interleaved({"ours": ours, "sdk": command(sys.executable, "-c", "import anthropic")}, 9)
    table(["`toolbound check`, s", "`import anthropic`, s", "Ratio"], [[*took.values(), took["ours"] / took["sdk"]]])


def main() -> None:
    against_json()
    scaling()
    start_up()
