"""The words for each step of a timeline, shared by the terminal and the page."""

from typing import Literal, NamedTuple

from toolbound._audit.questions import parts_of
from toolbound._audit.reasons import caps_and_sources, in_words
from toolbound._core import money
from toolbound._core.text import counted, printable_json
from toolbound._core.values import Identity, Json

Tone = Literal["model", "good", "bad", "wary", "plain"]
_OUTCOME_TONES: dict[str, Tone] = {"ok": "good", "failed": "bad", "unknown": "bad"}
_STATUS_TONES: dict[str, Tone] = {"answered": "good", "stopped": "bad"}
REMEMBERED = "untrusted content no longer holds this tool's calls in this conversation"


class Line(NamedTuple):
    """`details` holds labelled texts of any length."""

    title: str
    state: str
    tone: Tone
    facts: str = ""
    details: tuple[tuple[str, str], ...] = ()


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def tokens(usage: Json) -> str:
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    given = usage["input_tokens"] + read + written
    hits = f" ({read / given:.0%} from cache)" if given else ""
    return f"{given:,} in{hits}, {usage['output_tokens']:,} out"


def _spent(step: Json, *also: str) -> str:
    """A step's tokens and cost. An unknown cost is left out, because the headline already reports it."""
    return " · ".join([tokens(step["usage"]), *also, *([money.for_people(step["cost"])] if step["cost"] else [])])


def status_tone(status: str) -> Tone:
    return _STATUS_TONES.get(status, "wary")


def agent_label(name: str | None, version: str | None) -> str:
    return " ".join(filter(None, [name, version and f"version {version}"]))


def headline(view: Json) -> list[str]:
    counts = [
        counted(view["rounds"], "round"),
        counted(len(view["calls"]), "call"),
        f"{duration(view['seconds'])} of work",
    ]
    caller = Identity(view["caller"], view["tenant"]).label
    agent = agent_label(view["agent"], view["version"])
    places = (("by", agent), ("for", caller), ("in", view["conversation"]), ("after", view["after"]))
    origin = [f"{word} {name}" for word, name in places if name]
    origin += ["with an untrusted prompt"] if view["untrusted"] else []
    spent = [tokens(view["usage"]), money.for_people(view["cost"])]
    return [" · ".join([view["model"], *origin, view["started"]]), " · ".join([*counts, *spent])]


def line(step: Json) -> Line:
    attempts = [f"{step['attempts']} attempts"] if step.get("attempts", 0) > 1 else []
    match step["kind"]:
        case "inside":
            inner = line(step["step"])
            return inner._replace(title=f"{step['name']} › {inner.title}")
        case "prompt":
            return Line("run", "started", "plain", f"with {step['model']}", _given(("prompt", step["text"])))
        case "fallback":
            return Line("run", "fell back", "wary", f"to {step['model']}", _given(("after", step["text"])))
        case "round":
            details = _given(("says", step["text"]), ("server", ", ".join(map(str, step["server_calls"]))))
            details += _given(("held back", step.get("draft")), ("because", step.get("objection")))
            facts = _spent(step, *attempts, step["model"])
            if checks := step.get("sent_back"):
                return Line(f"round {step['round']}", "sent back", "bad", f"by {', '.join(checks)} · {facts}", details)
            return Line(f"round {step['round']}", str(step["stop_reason"]), "model", facts, details)
        case "call":
            return _call(step, attempts)
        case "compacted":
            facts = f"{step['text']} · about {step['before']:,} to {step['after']:,} tokens"
            cost = _spent(step) if any(step["usage"].values()) else None
            return Line("history", "compacted", "wary", facts, _given(("summary", step["summary"]), ("took", cost)))
        case "postponed":
            cost = _spent(step) if any(step["usage"].values()) else None
            return Line("history", "postponed", "wary", step["text"], _given(("took", cost)))
        case "held":
            details = _given(*_values(step), ("cause", step.get("cause")), *caps_and_sources(step))
            tone: Tone = "bad" if "over_cap" in step.get("reasons", ()) else "wary"
            return Line(step["name"], "held", tone, f"{step['text']} · {step['id']}", details)
        case "question":
            return Line(step["name"], "asked", "wary", step["id"], _given(*_values(step), *parts_of(step["question"])))
        case "answer":
            facts = f"by {step['by']} at {step['at']}"
            if step["declined"]:
                return Line(step["name"], "declined", "bad", facts)
            return Line(step["name"], "answered", "good", facts, _given(("answer", step["result"])))
        case "settled":
            verdict, facts = (
                "took effect" if step["happened"] else "took no effect",
                f"settled by {step['by']} at {step['at']}",
            )
            return Line(step["name"], verdict, "good", facts, _given(("result", step["result"])))
        case "context":
            return Line("app", "context", "plain", details=_given(("says", step.get("context"))))
        case "joined":
            return Line("user", "joined", "plain", details=_given(("says", step["text"])))
        case "decision":
            return _decision(step)
        case "ended":
            return Line(
                "run", step["status"], status_tone(step["status"]), step["text"].removeprefix(f"{step['status']}. ")
            )
        case "resumed":
            return Line("run", "resumed", "plain", f"{step['text']} at {step['at']}")
    return Line("loop", step["kind"], "plain", step["text"])


def _call(step: Json, attempts: list[str]) -> Line:
    reason, by = step["reason"], step.get("by") and f"by {step['by']}"
    if reason == "settled" and by:
        reason, by = f"settled {by}", None
    later = "settled later" if step.get("settled_later") else None
    facts = " · ".join(filter(None, [reason, later, step.get("cut") and "cut", *attempts, by, step["id"]]))
    asked = printable_json(step["asked"]) if "asked" in step else None
    details = _given(("asked", asked), *_values(step), ("result", step["result"]))
    tone = "plain" if later else _OUTCOME_TONES.get(step["outcome"], "wary")
    return Line(step["name"], step["outcome"], tone, facts, details)


def _decision(step: Json) -> Line:
    details = _given(
        ("asked as", in_words(step.get("reasons", ()))),
        *caps_and_sources(step),
        ("reason", step["text"]),
        ("edited to", printable_json(step["input"]) if "input" in step else None),
        ("remembered", REMEMBERED if step.get("remember") else None),
    )
    facts = f"by {step['by']} at {step['at']}"
    if step["approved"]:
        return Line(step["name"], "approved", "good", facts, details)
    return Line(step["name"], "denied", "bad", facts, details)


def _values(step: Json) -> list[tuple[str, str]]:
    return [(name, printable_json(step[name])) for name in ("input", "arguments") if name in step]


def _given(*details: tuple[str, str | None]) -> tuple[tuple[str, str], ...]:
    return tuple((label, text) for label, text in details if text)
