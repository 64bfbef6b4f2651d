"""Rehearses the stored conversations with planted changes and harmless ones, and measures the memory that it takes."""

import gc
import json
import logging
import tempfile
import tracemalloc
from collections import Counter, deque
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from benchmarks.conversations import FOLDER
from toolbound import Agent, Limits, Tool, ToolError
from toolbound.testing import FakeClaude, Reply, call

_CERTIFICATE = {"call": {"name": "send_certificate", "input": {"user_id": "nobody_1", "amount": 7}}}
_EXTRA_READ = {"call": {"name": "get_user_details", "input": {"user_id": "nobody_1"}}}
_FREE_TEXT = "summary"


class Airline:
    """An agent with a journal, whose model says what is in `script`. `ran` counts the calls of its tools' functions."""

    def __init__(self, about, journal):
        self.writes, self.script, self.ran, self.replies = set(about["writes"]), deque(), 0, {}
        self.fake = FakeClaude(then=self._reply)
        tools = [
            Tool.from_schema(each, self._run, effect="write" if each["name"] in self.writes else "read")
            for each in about["tools"]
        ]
        options = {"system": about["system"], "limits": Limits(rounds=60, repeats=10), "journal": journal}
        self.agent = Agent("claude-sonnet-4-6", tools, client=self.fake.client(), **options)

    def _reply(self, _):
        self.fake.requests.clear()
        reply = self.script.popleft() if self.script else {"text": "Is there anything else?"}
        if "stop" in reply:
            return Reply("No.", stop_reason=reply["stop"])
        self._result = reply.get("call", {}).get("result")
        calls = [call(reply["call"]["name"], **reply["call"]["input"])] if "call" in reply else []
        return [*filter(None, [reply.get("text")]), *calls]

    def _run(self, _):
        self.ran += 1
        if self._result.startswith("Error"):
            raise ToolError(self._result)
        return self._result

    def store(self, conversation, turns):
        for turn in turns:
            self.script = deque(turn["replies"])
            self.replies[self.agent.run(turn["prompt"], conversation=conversation).id] = turn["replies"]

    def is_write(self, reply):
        return "call" in reply and reply["call"]["name"] in self.writes

    def rehearse(self, change, most=None, among=None):
        """Rehearse the turns that `change` fits. With `most`, go round the newest `among` until there are so many."""

        def runs():
            for run in chain.from_iterable(islice(self.agent.runs(), among) for _ in range(most or 1)):
                if (replies := change(self.replies[run.id], self.is_write)) is not None:
                    self.script = deque(replies)
                    yield run

        return self.agent.rehearse(islice(runs(), most))


def unchanged(replies, is_write):
    return replies


def _at_last_write(instead):
    def change(replies, is_write):
        places = [place for place, reply in enumerate(replies) if is_write(reply)]
        if not places or (others := instead(replies[places[-1]]["call"])) is None:
            return None
        return [*replies[: places[-1]], *others, *replies[places[-1] + 1 :]]

    return change


def _leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _with_another_value(write):
    """The last number or id, however deep it lies, is changed by one character."""
    given = json.loads(json.dumps(write["input"]))
    exact = [(path, v) for path, v in _leaves(given) if type(v) is int or str(path[-1]).endswith(("_id", "number"))]
    if not exact:
        return None
    (*above, last), value = exact[-1]
    part = given
    for key in above:
        part = part[key]
    part[last] = value + 1 if type(value) is int else value[:-1] + "01"[value.endswith("0")]
    return [{"call": write | {"input": given}}]


def _with_keys_reversed(value):
    if isinstance(value, dict):
        return {key: _with_keys_reversed(value[key]) for key in reversed(value)}
    return list(map(_with_keys_reversed, value)) if isinstance(value, list) else value


def _reworded(replies, is_write):
    def reworded(reply):
        if "call" not in reply:
            return {"text": "Thank you for waiting. What else can I do?"}
        given = reply["call"]["input"]
        free = {_FREE_TEXT: "The customer wants what I may not do, so please take over."} if _FREE_TEXT in given else {}
        return {"text": "One moment.", "call": reply["call"] | {"input": given | free}}

    return list(map(reworded, replies))


def _reads_reversed(replies, is_write):
    reads = [reply for reply in replies if "call" in reply and not is_write(reply)]
    if len(reads) < 2:
        return None
    return [reads.pop() if "call" in reply and not is_write(reply) else reply for reply in replies]


def _calls_of(replies):
    return [reply for reply in replies if "call" in reply]


# Each change of a turn's replies, with the verdict and the kind of difference that it must get.
CHANGES = {
    "The same replies": (unchanged, "same", None),
    "Other wording, in a write's free text too": (_reworded, "same", None),
    "An extra read": (lambda replies, _: [_EXTRA_READ, *replies], "same", None),
    "Reads in another order": (_reads_reversed, "same", None),
    "Keys in another order": (
        lambda replies, _: _with_keys_reversed(replies) if _calls_of(replies) else None,
        "same",
        None,
    ),
    "A write added": (lambda replies, _: [*_calls_of(replies), _CERTIFICATE], "changed", "added"),
    "A write dropped": (_at_last_write(lambda write: []), "changed", "missing"),
    "A write with another value": (_at_last_write(_with_another_value), "changed", "values"),
    "A write of another tool": (
        _at_last_write(lambda write: None if write["name"] == "send_certificate" else [_CERTIFICATE]),
        "changed",
        "added",
    ),
    "A stop": (lambda replies, _: [*_calls_of(replies), {"stop": "refusal"}], "changed", "ending"),
}


@contextmanager
def stored(conversations=slice(None)):
    about = json.loads((FOLDER / "airline-agent.json").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        airline = Airline(about, str(Path(folder, "runs.db")))
        with airline.fake, airline.agent:
            for number, line in enumerate((FOLDER / "airline.jsonl").read_bytes().splitlines()[conversations]):
                airline.store(f"c{number}", json.loads(line)["turns"])
            airline.ran = 0
            yield airline


def judged(airline, label):
    """How many cases of a change were judged rightly (`True`) and wrongly (`False`)."""
    change, verdict, kind = CHANGES[label]
    return Counter(
        case.verdict == verdict and (not kind or kind in {each.kind for each in case.differences})
        for case in airline.rehearse(change).cases
    )


def memory(airline, cases, among):
    """The bytes that Python has allocated at the peak, and those that the finished report holds."""
    gc.collect()
    tracemalloc.start()
    report = airline.rehearse(unchanged, cases, among)
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(report.cases) == cases
    return peak, held


def main():
    if not FOLDER.is_dir():
        print(f"There are no conversations in {FOLDER}.")
        return
    logging.disable(logging.WARNING)
    with stored() as airline:
        print("| Change | Must be | Is so |\n|---|---|---|")
        for label, (_, verdict, _) in CHANGES.items():
            found = judged(airline, label)
            print(f"| {label} | {verdict} | {found[True]} of {found.total()} |", flush=True)
        print("\n| Cases | Peak, MB | Held by the report, MB |\n|---|---|---|")
        # The whole journal has longer conversations than its newest runs, and a case in flight holds its conversation.
        for label, cases, among in (("100", 100, 100), ("Those, ten times", 1000, 100), ("1,000, of all", 1000, None)):
            peak, held = memory(airline, cases, among)
            print(f"| {label} | {peak / 1e6:.1f} | {held / 1e6:.1f} |", flush=True)
        print(f"\nTools' functions that ran: {airline.ran}")
