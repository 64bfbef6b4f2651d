"""Detects a tool call that a model wrote as markup in its text, and ignores answers that only discuss such markup.

An endpoint passes the markup on when its parser misses it. Every pattern here is bounded or possessive, so the
time is linear.
"""

import re
from collections.abc import Collection, Iterable

from toolbound._core.text import parse_container
from toolbound._core.values import Json

# DeepSeek's "|" delimiters may be single or double, narrow or full-width, and may have spaces.
_VENDOR = r"(?:[|\uff5c ]{0,6}DSML[|\uff5c ]{0,6}|\w{1,20}:)"
_WRAPPER = r"(?:function_calls?|tool_calls?|tool_use|calls)"
_TOKEN = r"<[|\uff5c]tool[_▁]calls?[_▁](?:section_)?{}[|\uff5c]>"
# A tag counts only if a call's body follows it, or nothing does.
_OPENING = (
    rf"(?:<{_VENDOR}?{_WRAPPER}>|{_TOKEN.format('begin')}|\[TOOL_CALL\])"
    r"(?=\s*+(?:[<{\[]|```json|[\w.:-]*+\s*+(?:[<{(]|\Z)))"
    rf"|<{_VENDOR}?(?:(?:invoke|function|tool_call|tool_use)\s++(?:name|id)|function)="
    r"[^<>\n]{0,200}+(?=>\s*+(?:[<{]|\Z)|\Z)"
    r"|<(?:minimax:|[|\uff5c]{1,2}(?:DSML|tool))[^<>\n]{0,40}+\Z"
)
_NEXT = re.compile(
    r"(?P<fence>`{3,}+|~{3,}+)|``[^\n]+?``|`(?:[^`\n]|\n(?!\n))*+`|^[ ]{0,3}>[^\n]*+"
    rf"|(?P<opening>{_OPENING})"
    r"|<(?P<tag>[\w-]{1,128}+)(?P<attributes>(?:\s[^<>]{0,2000}+|/)?)>",
    re.MULTILINE,
)
_CLOSING = re.compile(
    rf"(?:</{_VENDOR}?(?:{_WRAPPER}|invoke|function)>|{_TOKEN.format('end')}|\[/TOOL_CALL\])(?!\s*+<)"
)
_IS_A_VENDORS = re.compile(rf"<(?:{_VENDOR}|[|\uff5c])")
_WORD = re.compile(r"[\w-]+", re.ASCII)
_NOTHING_MORE = re.compile(r"\s*+\Z")
_SENTENCE_GOES_ON = re.compile(r"[ \t]*+[^\sA-Z]")
_SENTENCE_ENDED = re.compile(r"(?:\A|\n|[.!?:>…。\uff01\uff1f\uff1a])[ \t]*+\Z")
_INDENTED_CODE = re.compile(r"\n\n(?: {4}|\t)[ \t]*+\Z")
_INTRODUCES = re.compile(r"[:\uff1a]\s*+\Z")
_ANNOUNCES_AN_EXAMPLE = re.compile(
    r"(?:\b(?:for example|an example|e\.g\.|looks? like|like this|such as|(?:example|format|syntax|markup)(?: is)?:)"
    r"|例如|示例|例子|比如|(?:格式|语法|写法)(?:如下|是|为))[^.!?。]*+\Z",
    re.IGNORECASE,
)
_ANNOUNCES_A_CALL = re.compile(
    r"\b(?:let me|let's|I.ll|I will|I.m going|I need|calling|checking|looking up|fetching|searching)\b"
    r"(?! (?:show|explain|illustrate|give))"
    r"|我(?!.{0,3}(?:举|解释|说明|演示))",
    re.IGNORECASE,
)
_FIRST_ARGUMENT = re.compile(r"""\s*+(?:<(?:param\w*+(?: name)?=["']?)?([\w-]++)|\{?\s*+"?([\w-]++)"?\s*+[:=])""")
_BARE_VALUE = re.compile(r"\s*+[^<\n]{0,200}+(?<![.!?。\uff01\uff1f])\s*+")
_CHILD = re.compile(r"<([\w-]++)")
_STARTS_WITH_A_VERB = re.compile(
    r"(?i:search|lookup|fetch)\Z|(?i:get|look|lookup|search|find|list|fetch|read|check|query|run|execute|create|add"
    r"|set|write|update|edit|delete|remove|cancel|send|book|place|refund|pay|transfer)[_A-Z-]"
)
_ANNOUNCES_A_LOOK = re.compile(
    r"\b(?:let me|I.ll|I will|I.m going to|I need to) (?:\w++ )?(?:check|look|search|fetch|call|query)\b"
    r"|(?:让我|我来|我先)[^。\n]{0,4}(?:查|搜|调用)",
    re.IGNORECASE,
)
_NEARBY = 200


def writes_call_as_text(text: str, tools: Collection[str], definitions: Iterable[Json] = ()) -> bool:
    """Whether `text` holds a call that was meant to run.

    `tools` are the names that the model was offered, and `definitions` are those that the request had.
    """
    if not tools or ("<" not in text and "[TOOL_CALL]" not in text):
        return False
    names, at, may_close = set(tools), 0, True
    schemas, unclosed = {each.get("name"): each.get("input_schema") or {} for each in definitions}, set[str]()
    while found := _NEXT.search(text, at):
        at = found.end()
        if fence := found["fence"]:
            end = text.find(fence, at)
            at = len(text) if end < 0 else end + len(fence)
        elif found["opening"]:
            closing = _CLOSING.search(text, at) if may_close else None
            may_close = closing is not None
            if _is_meant(text, found.start(), closing.end() if closing else None, names):
                return True
            at = closing.end() if closing else at
        elif (name := found["tag"]) in names:
            end = -1 if name in unclosed else at if found[0].endswith("/>") else text.find(f"</{name}>", at)
            if end < 0:
                unclosed.add(name)
            if _is_named_call(found, end, schemas.get(name, {}).get("properties") or ()):
                return True
            at = max(at, end)
    return False


def _is_named_call(tag: re.Match[str], end: int, parameters: Collection[str]) -> bool:
    """Whether a tag with a tool's name is a call. Its body runs to `end`, which is negative if it is cut off.

    An answer's own markup may have a tool's name and even its fields, as `<order id="7">` does. So this takes a name
    that only an action would have, or another sign.
    """
    text, name, start, attributes = tag.string, tag["tag"], tag.start(), tag["attributes"].strip()
    body = text[tag.end() : end if end >= 0 else tag.end() + _NEARBY]
    after = None if end < 0 else end if tag[0].endswith("/>") else end + len(f"</{name}>")
    before, first = text[max(0, start - _NEARBY) : start], _FIRST_ARGUMENT.match(attributes or body)
    has_sign: object = _STARTS_WITH_A_VERB.match(name)
    if first and (first[1] or first[2]) in parameters:
        has_more = (attributes and body.strip()) or any(child not in parameters for child in _CHILD.findall(body))
        is_likely = "_" in name or _ANNOUNCES_A_LOOK.search(before)
        has_sign = has_sign or body.lstrip().startswith("<parameter") or (is_likely and not has_more)
    elif after is None or not (_NOTHING_MORE.match(text, after) and _BARE_VALUE.fullmatch(body)):
        return False
    else:
        has_sign = has_sign and _SENTENCE_ENDED.search(before)
    return bool(has_sign) and _is_meant(text, start, after, {name})


def is_json_call(text: str, tools: Collection[str]) -> bool:
    """Whether `text` is nothing but calls of these tools, as bare JSON."""
    parsed = parse_container(text.strip()) if '"name"' in text else None
    calls = parsed if isinstance(parsed, list) else [parsed]
    return bool(calls) and all(_is_call(call, tools) for call in calls)


def _is_call(value: object, tools: Collection[str]) -> bool:
    if not isinstance(value, dict):
        return False
    match [(key, item) for key, item in sorted(value.items()) if key not in ("id", "type")]:
        case [("function", inner)] if isinstance(inner, dict) and "function" not in inner:
            return _is_call(inner, tools)
        case [("arguments" | "input", given), ("name", str(name))] | [("name", str(name)), ("parameters", given)]:
            given = parse_container(given) if isinstance(given, str) else given
            # With a schema as its parameters, it is the tool's definition.
            return name in tools and isinstance(given, dict) and "properties" not in given
    return False


def _is_meant(text: str, start: int, end: int | None, names: set[str]) -> bool:
    """Whether the markup at `start` is a real call and not an example. `end` is None if the markup is cut off."""
    before, markup = text[max(0, start - _NEARBY) : start], text[start : end or start + _NEARBY]
    is_announced = bool(_ANNOUNCES_A_CALL.search(before.rstrip().rpartition("\n")[2]))
    if not is_announced and (_INDENTED_CODE.search(before) or _ANNOUNCES_AN_EXAMPLE.search(before)):
        return False
    stands_apart = bool(_SENTENCE_ENDED.search(before))
    is_offered = not names.isdisjoint(_WORD.findall(markup))
    if end is None:
        return stands_apart or (is_offered and is_announced)
    if _NOTHING_MORE.match(text, end):
        # The model may invent a tool name. Then we go by other signs: it wrote nothing else, it announced a call, or it
        # used a vendor's markup.
        return (
            is_offered or not before.strip() or (stands_apart and (is_announced or bool(_IS_A_VENDORS.match(markup))))
        )
    # Text after a call is usually a result that the model made up, unless the markup was introduced as an example.
    is_shown = not is_announced and _INTRODUCES.search(before)
    return is_offered and stands_apart and not is_shown and not _SENTENCE_GOES_ON.match(text, end)
