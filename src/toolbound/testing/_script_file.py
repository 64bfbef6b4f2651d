"""A script's steps as JSON, for programs that cannot write them in Python."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound.testing._script import HttpError, Reply

_NUMBER = (float, int)
_OPTIONAL_TEXT = (str, type(None))
_OPTIONAL_OBJECT = (dict, type(None))
_Kinds = dict[str, tuple[type, ...]]
_ERROR: _Kinds = {"status": (int,), "message": (str,), "retry_after": _NUMBER, "error_code": (str,), "headers": (dict,)}
_REPLY: _Kinds = {
    "content": (str, list),
    "delay": _NUMBER,
    "usage": (dict,),
    **dict.fromkeys(("id", "type", "role", "model", "cut"), (str,)),
    **dict.fromkeys(("stop_reason", "stop_sequence"), _OPTIONAL_TEXT),
    **dict.fromkeys(("stop_details", "container", "context_management"), _OPTIONAL_OBJECT),
}
_DAY = 86_400


def read_json(path: str | PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {str(error.strerror).lower()}.") from None
    except (ValueError, RecursionError) as error:
        raise DefinitionError(f"{path} is not valid JSON: {error}.") from None


def parse_script(value: Any, name: str) -> tuple[list[Reply | HttpError], Reply | HttpError | None]:
    """The steps, and the one for every request after them."""
    script = {"script": value} if isinstance(value, list) else value
    if not isinstance(script, dict) or script.keys() - {"script", "then"} or type(script.get("script", [])) is not list:
        raise DefinitionError(f'{name} must hold a list of steps, {{"script": [steps], "then": step}} or a recording.')
    steps = [parse_step(step, f"{name}, step {n}") for n, step in enumerate(script.get("script", []), 1)]
    then = None if script.get("then") is None else parse_step(script["then"], f'{name}, "then"')
    if not steps and then is None:
        raise DefinitionError(f"{name} has no steps.")
    return steps, then


def parse_step(step: Any, place: str) -> Reply | HttpError:
    try:
        match step:
            case {"type": kind} if kind != "message":
                return Reply(*_blocks(step))
            case {"status": _}:
                return _error(step)
            case {"content": _}:
                _check_fields(step, _REPLY)
                return parse_reply(step)
        return Reply(*_blocks(step))
    except ValueError as error:
        raise DefinitionError(f"{place}: {error}.") from None


def parse_reply(message: Json) -> Reply:
    fields = dict(message)
    if fields.get("cut") not in (None, "drop", "end", "error"):
        raise ValueError(f'"cut" must be "drop", "end" or "error", not {_shown(fields["cut"])}')
    return Reply(*_blocks(fields.pop("content")), **fields)


def _error(step: Json) -> HttpError:
    _check_fields(step, _ERROR)
    if not 400 <= step["status"] <= 599:
        raise ValueError(f'"status" must be from 400 to 599, not {step["status"]}')
    for name, value in step.get("headers", {}).items():
        if not isinstance(value, str) or not re.fullmatch(r"[\w-]+:[ -~]*", f"{name}:{value}", re.ASCII):
            raise ValueError(f"the header {_shown(name)} must be one line of ASCII text")
    return HttpError(**step)


def _check_fields(step: Json, kinds: _Kinds) -> None:
    for name, value in step.items():
        if name not in kinds:
            raise ValueError(f"{_shown(name)} is not one of the fields {', '.join(kinds)}")
        if type(value) not in kinds[name]:
            wanted = {str: "text", dict: "an object", int: "a whole number", float: "a number"}[kinds[name][0]]
            raise ValueError(f'"{name}" must be {wanted}, not {_shown(value)}')
        if kinds[name] is _NUMBER and not 0 <= value <= _DAY:
            raise ValueError(f'"{name}" must be from 0 to {_DAY} seconds, not {_shown(value)}')


def _blocks(content: Any) -> list[str | Json]:
    return [_block(block) for block in (content if isinstance(content, list) else [content])]


def _block(block: Any) -> str | Json:
    match block:
        case str():
            return block
        case {"type": "tool_use", "name": str()} if block.keys() <= {"type", "name", "id"}:
            return {**block, "input": {}}
        case {"type": "tool_use", "name": str(), "input": dict() | str()} | {"type": "text", "text": str()}:
            return dict(block)
        case {"type": "tool_use"}:
            raise ValueError('a tool_use block needs a "name" and an object as its "input"')
        case {"type": "text"}:
            raise ValueError('a text block needs its "text"')
        case {"type": str()}:
            return dict(block)
    raise ValueError(
        f'{_shown(block)} is not text, a block with a "type", a reply with "content" or an error with a "status"'
    )


def _shown(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 60)
