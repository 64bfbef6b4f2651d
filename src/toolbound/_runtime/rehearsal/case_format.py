"""The fields of a case file, in the order in which they are written. Users keep these files for ever.

Importing this loads pydantic.
"""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from toolbound._core.values import Json, Outcome, Reason
from toolbound.history._files.syntax import Unreadable, parse
from toolbound.history._values import plain

Ending = Literal["answered", "waiting", "running", Reason]
TextOrBlocks = str | list[Json]
_MOST_PROBLEMS = 5


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ExpectedWrite(_Part):
    """`result` is for a write that the run did not make."""

    tool: str
    input: Json
    result: str = "Done."


class Expected(_Part):
    writes: list[ExpectedWrite]
    ending: Ending
    may_fail_checks: list[str] = []


class RecordedCall(_Part):
    tool: str
    input: Json
    is_write: bool = False
    edit: Json | None = None
    outcome: Outcome = "ok"
    reason: str | None = None
    result: str | list[Any] = ""
    defaults: Json = {}


class Recording(_Part):
    """What happened at the time."""

    model: str = ""
    ending: Ending = "answered"
    text: str = ""
    rounds: int = 0
    approvals: int = 0
    cost: Decimal | None = None
    is_screened: bool = False
    calls: list[RecordedCall] = []
    earlier_reads: list[RecordedCall] = []


class Who(_Part):
    id: str
    scopes: list[str] = []
    tenant: str | None = None


class GuardState(_Part):
    """The reasons to doubt a write when the turn began.

    Attributes:
        untrusted_content: The model had read some. `waived_for` are the tools that an approver had exempted.
        untrusted_history: It came with a history from elsewhere, which may have been trimmed.
        unknown_writes: The tools with a write of unknown outcome.
        untold_writes: The fingerprints of the writes that the user had not been told of. `writers` are their tools.
    """

    untrusted_prompt: bool = False
    untrusted_content: bool = False
    untrusted_history: bool = False
    waived_for: list[str] = []
    unknown_writes: list[str] = []
    untold_writes: list[str] = []
    writers: list[str] = []
    restored: bool = False


class LoadedTools(_Part):
    found: list[str] = []
    offered: list[str] = []
    has_cut: bool = False


class CaseMessage(_Part):
    role: str
    content: TextOrBlocks


class CaseFile(_Part):
    format: Literal[1]
    run: str
    expect: Expected
    prompt: TextOrBlocks
    caller: Who | None = None
    context: str | None = None
    guard: GuardState = GuardState()
    recorded: Recording = Recording()
    system: TextOrBlocks | None = None
    loaded: LoadedTools = LoadedTools()
    history: list[CaseMessage] = []


def parse_case(data: bytes) -> CaseFile:
    """Raises `Unreadable`, with the place and the cause."""
    try:
        values = parse(data.decode(json.detect_encoding(data)))[1]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line} is not UTF-8. If it is GBK or the like, save it as UTF-8") from None
    match values:
        case [{"format": int(number)}] if number > 1:
            raise Unreadable(f"it has format {number}, which only a newer toolbound can read")
        case [dict(fields)] if fields.keys() & {"expect", "prompt"}:
            try:
                return CaseFile.model_validate(plain(fields))
            except ValidationError as error:
                raise Unreadable("; ".join(list(dict.fromkeys(_problems(error)))[:_MOST_PROBLEMS])) from None
    raise Unreadable("it is not a case file, which is one JSON object as `toolbound runs export` writes it")


def _problems(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        place, model, why = "", _model_in(CaseFile), problem["msg"][0].lower() + problem["msg"][1:]
        for step in problem["loc"]:
            if isinstance(step, int):
                place += f"[{step}]"
                continue
            if not model:
                # pydantic names each branch of a union, and ours are all of this kind.
                why = "it must be text or a list of blocks"
                break
            place += f".{step}"
            if step not in model.model_fields:
                why = f"there is no such key{hint(step, model.model_fields)}"
                break
            model = _model_in(model.model_fields[step].annotation)
        plainer = {"missing": "it is missing", "model_type": "it must be an object"}
        yield f"{place[1:]}: {plainer.get(problem['type'], why)}"


def _model_in(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def hint(name: str, names: Iterable[str]) -> str:
    return "".join(f" (did you mean `{near}`?)" for near in get_close_matches(name, list(names), 1))
