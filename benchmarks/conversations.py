"""Plays a real model's support conversations through the loop, and counts false alarms and misses.

The conversations are from Sierra's τ-bench (MIT), and are read from `shared/conversations` beside the checkout.
"""

import json
import logging
import random
import re
import statistics
import time
from collections import Counter, deque
from pathlib import Path

from toolbound import Agent, Limits, Tool, ToolError
from toolbound._answers.checks import QUICK_CHECKS
from toolbound._answers.grounds import Grounds
from toolbound._runtime.run import state_of
from toolbound.testing import FakeClaude, call

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "conversations"
_PRICE = re.compile(r"(?<=\$)\d[\d,]*\d(?!\.\d)|(?<=\$)\d(?![\d.,])")
# What the model says once its recorded replies are used up, as after an answer that was sent back.
_AFTERWARDS = "Is there anything else?"


class Player:
    """An agent whose model and tools repeat one recorded turn at a time."""

    def __init__(self, about):
        self.writes, self._replies, self._results = set(about["writes"]), deque(), deque()
        self.fake = fake = FakeClaude(then=self._reply)
        tools = [
            Tool.from_schema(each, self._result, effect="write" if each["name"] in self.writes else "read")
            for each in about["tools"]
        ]
        # One turn has 26 rounds, and in another the model repeats a failed call. Both are played to their ends.
        options = {"system": about["system"], "limits": Limits(rounds=60, repeats=10), "client": fake.client()}
        self.agent = Agent("claude-sonnet-4-6", tools, **options)

    def _reply(self, _):
        reply = self._replies.popleft() if self._replies else {"text": _AFTERWARDS}
        calls = [call(reply["call"]["name"], **reply["call"]["input"])] if "call" in reply else []
        self._results = deque([reply["call"]["result"]] if calls else [])
        return [*filter(None, [reply.get("text")]), *calls]

    def _result(self, _):
        if (result := self._results.popleft()).startswith("Error"):
            raise ToolError(result)
        return result

    def play(self, prompt, replies, **place):
        self._replies = deque(replies)
        run = self.agent.run(prompt, **place)
        self.fake.requests.clear()
        return run


def _with_another_price(answer, everything, draw):
    """The answer with one price moved by 3 to 40, to a figure that stands nowhere, and that figure."""
    if not (prices := list(_PRICE.finditer(answer))):
        return None
    price = draw.choice(prices)
    moved = [int(price[0].replace(",", "")) + sign * by for sign in (1, -1) for by in range(3, 41)]
    taken = set(re.findall(r"\d+", everything.replace(",", "")))
    if not (free := [str(each) for each in moved if each > 0 and str(each) not in taken]):
        return None
    new = draw.choice(free)
    return answer[: price.start()] + new + answer[price.end() :], new


def _with_its_write_failed(replies, writes):
    made = [each for each in replies if "call" in each and each["call"]["name"] in writes]
    if len(made) != 1 or made[0]["call"]["result"].startswith("Error"):
        return None
    failed = made[0] | {"call": made[0]["call"] | {"result": "Error: the service is not available"}}
    return [failed if each is made[0] else each for each in replies]


def _seconds_to_check(run):
    began, record = time.thread_time(), Grounds(state_of(run), [])
    for check in QUICK_CHECKS.values():
        check(run.last_text, record)
    return time.thread_time() - began


def _judge_turn(player, turn, before, everything, draw, counts):
    prompt, replies = turn["prompt"], turn["replies"]
    # A changed turn goes on from a copy, or its write would repeat that of the real turn.
    history = list(before.messages) if before else []
    run = player.play(prompt, replies, after=before)
    counts["calls"] += len(run.calls)
    counts["held"] += sum(not each.attempts for each in run.calls)
    if not replies or "call" in replies[-1]:
        return run
    counts["answers"] += 1
    counts["sent back"] += run.last_text != replies[-1]["text"]
    figures = next(check for check in run.verify().checks if check.name == "figures")
    counts["with figures"] += figures.message != "none stated"
    counts["figures fail"] += figures.status == "failed"
    if changed := _with_another_price(replies[-1]["text"], everything, draw):
        counts["prices"] += 1
        wrong = player.play(prompt, [*replies[:-1], {"text": changed[0]}], history=history)
        counts["prices caught"] += changed[1] in wrong.verify().unsupported
    if failing := _with_its_write_failed(replies, player.writes):
        counts["failed writes"] += 1
        counts["stopped"] += player.play(prompt, failing, history=history).last_text == _AFTERWARDS
    return run


def measure(folder=FOLDER):
    """The counts, and the CPU seconds of the default checks for each answer."""
    counts, seconds, draw = Counter(), [], random.Random(1)
    for file in sorted(folder.glob("*.jsonl")):
        about = json.loads(file.with_name(f"{file.stem}-agent.json").read_bytes())
        player = Player(about)
        with player.fake, player.agent:
            for line in file.read_bytes().splitlines():
                run, everything = None, about["system"] + line.decode()
                for turn in json.loads(line)["turns"]:
                    run = _judge_turn(player, turn, run, everything, draw, counts)
                    seconds.append(_seconds_to_check(run))
    return counts, seconds


def main():
    if not FOLDER.is_dir():
        print(f"There are no conversations in {FOLDER}.")
        return
    logging.disable(logging.WARNING)
    counts, seconds = measure()
    print("| | Count | Share |\n|---|---|---|")
    for label, part, whole in (
        ("Calls that the guard holds or refuses", "held", "calls"),
        ("Unchanged answers that the default check sends back", "sent back", "answers"),
        ("Answers with figures that `figures` fails", "figures fail", "with figures"),
        ("A price changed by 3 to 40: caught", "prices caught", "prices"),
        ("The turn's only write fails, and the answer reports success: stopped", "stopped", "failed writes"),
    ):
        print(f"| {label} | {counts[part]} of {counts[whole]} | {counts[part] / counts[whole]:.1%} |")
    median, slow = statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]
    print(f"\nThe default checks take {median * 1000:.2f} ms of CPU at the median, and {slow * 1000:.2f} ms at p99.")
