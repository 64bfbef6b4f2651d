"""Finds where the values of a write came from, for `trust`.

A value has a source if it stands whole in the user's own words, or in a trusted result that the model did not lead to
it. A lookup of the value is such a lead, and so is a lookup of what that one returned.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from toolbound._core import wording
from toolbound._core.blocks import WEB_RESULTS, as_blocks, blocks_in
from toolbound._core.state import State
from toolbound._core.text import parse_container, text_of
from toolbound._core.transcript import brought_by
from toolbound._core.values import Json
from toolbound._tools.redaction import texts_in
from toolbound._tools.spec import Arguments
from toolbound.history._repairs.doubts import is_from_outside, stands_for_lost

SOURCES = ("user", "result", "approver", "default")

# These scripts put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_LETTER = f"[^\\W{_UNSPACED}]"
_JOINS = r"[-./@+\\]"
# "No." and the number of an item in a list are no part of what follows them.
_STARTS = rf"(?<!{_LETTER})(?<!{_LETTER}{_JOINS})(?i:no\.|\d\d?\.(?=\D))?"
_ENDS = rf"(?!{_LETTER})(?!{_JOINS}{_LETTER})"
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
# The word at a cut may be only a part of what stood there.
_AT_A_CUT = re.compile(r"[\w./@+-]{0,200}(?:\n|… )\[[Cc]ut:[^\]]*\]\n?[\w./@+-]*")
# A shorter input, such as a page number, stands in many a result by chance.
_SHORTEST_LEAD = 3


class _Text:
    """Something that the model has read. `given` is the input of the call that it is the result of.

    A "lost" text stands for messages that we cannot see, such as those behind a summary.
    """

    def __init__(
        self,
        origin: Literal["user", "result", "write", "failure", "untrusted", "lost"],
        content: object = "",
        tool: str | None = None,
        given: object = None,
    ) -> None:
        self.origin, self.tool, self._content = origin, tool, content
        self.given = [value for _, value in _leaves("", given or {}) if not isinstance(value, bool | None)]

    @cached_property
    def _read(self) -> tuple[str, bool]:
        """The text in both widths, and whether it is a record, whose values are each on a line."""
        texts = [self._content] if isinstance(self._content, str) else list(_readable(self._content))
        records = [parse_container(text) if self.tool else None for text in texts]
        lines = (
            line
            for text, record in zip(texts, records, strict=True)
            for line in ([text] if record is None else (str(value) for _, value in _leaves("", record, ())))
        )
        text = "\n".join(lines)
        text = _AT_A_CUT.sub(" ", text) if "ut:" in text else text
        narrow = unicodedata.normalize("NFKC", text)
        return text if narrow == text else f"{text}\n{narrow}", all(each is not None for each in records)

    def has(self, value: object) -> bool:
        text, is_record = self._read
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
            return False
        if not isinstance(value, str) or _NUMBER.fullmatch(value):
            return _has_number(text, f"{Decimal(str(value)):f}")
        if self.origin == "user":
            text, value = text.lower(), value.lower()
        if value not in text:
            return False
        # In Chinese prose we cannot tell where a name ends. In a record we can, and one character is never enough.
        starts, ends = (r"(?<!\w)", r"(?!\w)") if is_record or len(value) == 1 else ("", "")
        starts = starts if re.match(f"[{_UNSPACED}]", value) else _STARTS
        ends = ends if re.match(f"[{_UNSPACED}]", value[-1]) else _ENDS
        # A slash joins the parts of a path, but it also separates ids that look alike.
        alike = re.sub(r"\d+", r"\\d+", re.escape(value))
        return bool(re.search(f"{starts}(?:{alike}/)*{re.escape(value)}(?:/{alike})*{ends}", text))


def _readable(content: object) -> Iterator[str]:
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") != "image":
            yield text_of([block]) or "\n".join(texts_in(block))


def _has_number(text: str, number: str) -> bool:
    """With or without commas and trailing zeros, but not as a part of a longer number or of a time."""
    whole, _, fraction = number.partition(".")
    if whole[-3:] not in text:
        return False
    decimals = rf"\.{fraction.rstrip('0')}0*" if fraction.strip("0") else r"(?:\.0+)?"
    grouped = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", whole)
    alone = rf"(?!(?<=\d,)\d{{3}}(?!\d)){grouped}(?!,\d{{3}}(?!\d))"
    spelled = alone if grouped == whole else f"(?:{whole}|{alone})"
    return bool(re.search(rf"(?<![-.])(?<!\d:){_STARTS}{spelled}{decimals}{_ENDS}(?!:\d)", text))


def _leaves(path: str, value: Any, fields: Iterable[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Each value with its path. With `fields`, a key that is not among them is a value too."""
    if isinstance(value, Mapping) and value:
        for place, (key, item) in enumerate(value.items()):
            is_value = fields is not None and key not in fields
            inner = f"{path}[{place}]" if is_value else f"{path}.{key}"
            yield from [(inner, key)] * is_value
            yield from _leaves(inner, item, fields)
    elif isinstance(value, list) and value:
        for place, item in enumerate(value):
            yield from _leaves(f"{path}[{place}]", item, fields)
    elif path:
        yield path, value


def _bare(value: object) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(value)).casefold())


def _resembles(given: object, value: object) -> bool:
    """Whether an input holds the value in any spelling, or most of it, or its number."""
    part, whole = _bare(given), _bare(value)
    if not (part and whole):
        return str(value) in str(given)
    digits = re.sub(r"\D", "", whole).lstrip("0")
    is_its_number = len(digits) > 1 and re.sub(r"\D", "", part).lstrip("0") == digits
    holds_it = whole in (re.findall(r"\d+", str(given)) if whole.isdigit() else part)
    return holds_it or (part in whole and 2 * len(part) > len(whole)) or is_its_number


def _origin(value: object, texts: list[_Text]) -> tuple[str, str | None]:
    if any(text.origin == "user" and text.has(value) for text in texts):
        return "user", None
    sound: list[_Text] = []
    led: list[_Text] = []
    has_lost = False

    def leads(given: object) -> bool:
        is_telling = len(_bare(given)) >= _SHORTEST_LEAD
        may_lead = _resembles(given, value) or (is_telling and (has_lost or any(text.has(given) for text in led)))
        return may_lead and not any(text.has(given) for text in sound)

    for text in texts:
        has_lost |= text.origin == "lost"
        if text.origin == "user":
            sound.append(text)
        elif text.origin in ("result", "write", "failure"):
            is_in_pieces = len(text.given) > 1 and leads("".join(map(str, text.given)))
            if any(map(leads, text.given)) or (is_in_pieces and not has_lost):
                led.append(text)
                if text.origin == "write" and any(_resembles(given, value) for given in text.given):
                    # The model has stored the value, so any later result may only give it back.
                    break
            elif text.origin == "failure":
                continue
            elif text.has(value):
                return "result", text.tool
            else:
                sound.append(text)
    named = next((text for text in texts if text.origin == "untrusted" and text.has(value)), None)
    return ("untrusted", named.tool) if named else ("unknown", None)


def _read_by(top: State, wholes: Mapping[str, object]) -> Iterator[_Text]:
    """All that the models of a run, and of the runs before it, have read, in order."""
    runs = [run for each in top.ancestry() for run in each.family]
    children = {run.call_id: run for run in runs if run.is_sub_agent}
    # Only a name that has never been an untrusted tool's or a sub-agent's is trusted.
    toolsets = {id(run.settings.known_tools): run.settings.known_tools for run in runs}
    facts = [each for tools in toolsets.values() for each in tools.items()]
    untrusted = {name for name, each in facts if each.untrusted}
    delegates = {name for name, each in facts if each.delegates}
    writes = {name for name, each in facts if each.is_write}
    trusted = {name for name, _ in facts} - untrusted - delegates

    def result(call: Json, content: object, is_ok: bool) -> Iterator[_Text]:
        name, content = call["name"], wholes.get(call["id"], content)
        if name in untrusted or text_of(content).startswith(wording.UNTRUSTED_NOTE):
            yield _Text("untrusted", content, name)
        elif name in trusted:
            yield _Text(("write" if name in writes else "result") if is_ok else "failure", content, name, call["input"])

    def of(run: State) -> Iterator[_Text]:
        calls: dict[str, Json] = {}
        for message in run.whole_transcript():
            is_users, is_outside = message["role"] == "user" and not run.is_sub_agent, is_from_outside(message)
            for block in as_blocks(message["content"]):
                if block["type"] == "tool_use":
                    calls[block["id"]] = block
                    if block["name"] in delegates:
                        child = children.pop(block["id"], None)
                        yield from of(child) if child else [_Text("lost")]
                elif block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"])):
                    yield from result(call, block.get("content"), not block.get("is_error"))
                elif block["type"] in WEB_RESULTS:
                    yield _Text("untrusted", [block], block["type"].removesuffix("_tool_result"))
                elif is_users and block["type"] == "text" and not block["text"].startswith(wording.NOTE):
                    yield _Text("untrusted" if is_outside else "user", block["text"])
        for done in (each for each in run.calls.of_last_reply if each.outcome != "pending"):
            yield from result(run.calls.asked[done.id], done.result, done.outcome == "ok")

    # A history that came with untrusted content may have been trimmed anywhere.
    first = top.ancestry()[0]
    if first.started.doubts.untrusted or any(map(stands_for_lost, blocks_in(brought_by(first.started)))):
        yield _Text("lost")
    yield from of(top)


def sources_of(
    top: State, names: Iterable[str], arguments: Arguments, schema: Json, wholes: Mapping[str, object]
) -> tuple[Json, ...]:
    """The origin of each value of these arguments. `wholes` stand in for cut results, by their calls' ids.

    What `read_result` gives is no source, since a query can make up any value.
    """
    texts, fields, found = list(_read_by(top, wholes)), set(_fields(schema)), []
    typed = set(_typed_by_approvers(top, fields))
    for name in names:
        sent, got = arguments.sent.get(name), arguments.for_guards.get(name)
        if name not in arguments.sent or sent == schema["properties"][name].get("default", ...):
            found.append({"argument": name, "origin": "default", "tool": None})
            continue
        for path, value in _leaves(name, got if isinstance(got, Decimal) else sent, fields):
            origin, tool = ("approver", None) if _exact(value) in typed else _origin(value, texts)
            found.append({"argument": path, "origin": origin, "tool": tool})
    return tuple(found)


def _typed_by_approvers(top: State, fields: set[str]) -> Iterator[object]:
    for call in (call for run in top.ancestry() for _, call in run.every_call() if call.asked is not None):
        by_model = {_exact(value) for _, value in _leaves("", call.asked, fields)}
        yield from {_exact(value) for _, value in _leaves("", call.input, fields)} - by_model


def _exact(value: object) -> object:
    return Decimal(str(value)) if _NUMBER.fullmatch(str(value)) else str(value)


def _fields(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema["properties"] if isinstance(schema.get("properties"), dict) else ()
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _fields(part)
