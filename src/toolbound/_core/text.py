"""Making text and data safe to send, to compare and to show."""

import hashlib
import json
import re
import secrets
from typing import Any, NoReturn

# Control characters, line separators, direction overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


def whole_characters(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot carry, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str, *, keep: str = "") -> str:
    """Escape the characters that could start a line or control a terminal, except those in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def printable_json(value: object, indent: int | str | None = None) -> str:
    """JSON in which Chinese stays readable and nothing can steer a terminal."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in "\n\t" else f"\\u{ord(found[0]):04x}", text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def copied(value: Any) -> Any:
    """A deep copy of a JSON value, several times faster than `copy.deepcopy`."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value


def digest(*values: object) -> str:
    """A fingerprint of JSON values that ignores the order of keys."""
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:32]


def random_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def parse_json(text: str) -> Any:
    """Parse strictly: Python's reader takes NaN and Infinity, and JSON has neither."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def parse_container(text: str) -> Any:
    """Parse text that holds a JSON list or object. Returns None for anything else."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        value = parse_json(text)
        to_json(value)
    except (ValueError, RecursionError):
        return None
    return value


def text_of(content: object) -> str:
    """The text of a message or a result. Blocks are joined with no separator, because citations split sentences."""
    if isinstance(content, str):
        return content
    texts = []
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str):
            texts.append(block["text"])
    return "".join(texts)
