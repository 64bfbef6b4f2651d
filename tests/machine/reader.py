"""What a model would make of a list of messages. It imports nothing of toolbound."""

import re

from machine.pairing import blocks_in

_GISTS = {"Outcome unknown": "unknown", "is waiting for": "waits", "has yet to go on": "due"}


def prompt_named(name, order=None):
    return naming(f"Please do {name}.", order)


def naming(text, *orders):
    return "".join([text, *(f" See {order}." for order in orders if order)])


def order_in(given):
    return int(given.get("order", given.get("prompt")))


def prompts_in(messages):
    """The names of the user's messages."""
    texts = (block["text"] for block in blocks_in([m for m in messages if m["role"] == "user"], "text"))
    return [found[1] for text in texts if (found := re.fullmatch(r"Please do (\w+)\.( See \d+\.)?", text))]


def results_in(messages):
    """Each result as (the call's id, its gist, its order if it is late).

    A late result follows a copy of its call, under an id that is not the model's, and a note ahead names the call.
    """
    results, named, copies = [], None, {}
    for block in blocks_in(messages, "text", "tool_use", "tool_result"):
        if block["type"] == "text":
            named = re.search(r"earlier call .*\((toolu_\d+)\)", block["text"])
        elif block["type"] == "tool_use" and named:
            copies[block["id"]], named = (named[1], order_in(block["input"])), None
        elif block["type"] == "tool_result":
            call_id, order = copies.get(block["tool_use_id"], (block["tool_use_id"], None))
            results.append((call_id, _gist(block), order))
    return results


def _gist(result):
    said = str(result["content"])
    if not result.get("is_error"):
        return "ok"
    return next((gist for words, gist in _GISTS.items() if words in said), "error")


def as_result(shown):
    """What `results_in` must give for a call that is shown like this."""
    gists = {"ok": "ok", "unknown": "unknown", "waits": "waits", "out": "waits", "due": "due"}
    return shown.id, gists.get(shown.outcome, "error"), shown.order if shown.late else None
