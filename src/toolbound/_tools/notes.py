"""Runs the SDK's memory tools, whatever their storage. Each caller has a folder, and a note keeps its lack of trust.

A note that is saved after untrusted content gets a line with a mark. The line is part of the note, so it needs no
journal, and it stays with the note through a rename or a backup.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from toolbound._core.blocks import text_block
from toolbound._core.errors import ToolboundError, ToolError
from toolbound._core.text import digest, text_of
from toolbound._core.values import Identity, Json
from toolbound._core.wording import UNTRUSTED_NOTE
from toolbound._threads import Threads
from toolbound._tools.context import Context, is_after_untrusted
from toolbound._tools.spec import Spec

Store = Callable[[Json], Awaitable[Any]]

_ROOT = "/memories"
_CALLERS = ".callers"
_PATHS = ("path", "old_path", "new_path")
# A listing shows paths, which cannot be marked. So one that is chosen after untrusted content has little room for text.
_SHORT_PATH = re.compile(r"/memories/[\w./-]{1,32}")
# It has no letters, or an edit of the note's own words could match it.
_MARK = "⟦⚠⟧"
_SAYS_MISSING = re.compile("not exist|n't exist|not found|no such|不存在|找不到", re.IGNORECASE)


class _Erasure(dict[str, Any]):
    """The command that deletes a caller's folder. No input of the model's has this type."""


def memories_in(tools: Mapping[str, Spec]) -> Iterator[Spec]:
    """The tools whose commands go through `run_command`, also those of sub-agents."""
    for tool in tools.values():
        # One with a handler of the application's own keeps its notes where it likes.
        is_adapted = getattr(tool.function, "__module__", None) == f"{__package__}.sdk"
        if is_adapted and str(tool.definition.get("type")).startswith("memory_"):
            yield tool
        yield from memories_in(tool.inner)


async def erase_notes(tools: Mapping[str, Spec], caller: Identity, threads: Threads) -> None:
    for tool in memories_in(tools):
        try:
            async with asyncio.timeout(tool.rules.timeout):
                await threads.call(tool.function, _Erasure(command="delete", path=_folder_of(caller)))
        except Exception as error:
            raise ToolboundError(f"The notes of the tool `{tool.name}` could not be erased. Try again.") from error


async def _erase(store: Store, folder: str) -> None:
    async def unless_missing(command: str, path: str) -> Any:
        try:
            return await store({"command": command, "path": path})
        except Exception as error:
            if not _is_missing(error):
                raise
            return ""

    await unless_missing("delete", folder)
    # A storage that keeps notes by their paths may know no folders, and still lists them.
    for listed in (folder, _ROOT):
        listing = _as_text(await unless_missing("view", listed))
        # A path may fill its line and hold spaces, or stand among others.
        for rest in (".+", r"[^\s\"',]+"):
            for path in re.findall(f"{re.escape(folder)}/{rest}", listing):
                await unless_missing("delete", path)
        if re.search(rf"{re.escape(folder)}/\.?[\w\\]", _as_text(await unless_missing("view", listed))):
            raise ToolboundError("The storage still lists notes in the caller's folder.")


def _as_text(shown: Any) -> str:
    return text_of(shown) or str(shown)


def _is_missing(error: Exception) -> bool:
    if isinstance(error, ToolError):
        return bool(_SAYS_MISSING.search(str(error)))
    return isinstance(error, FileNotFoundError | LookupError)


async def run_command(store: Store, command: Json, context: Context) -> Any:
    """`store` runs a command on the memory tool itself."""
    if isinstance(command, _Erasure):
        return await _erase(store, command["path"])
    folder = _folder_of(Identity.of(context.caller)) if context.caller else _ROOT
    is_untrusted = is_after_untrusted(context)
    name = "new_path" if command.get("command") == "rename" else "path"
    if is_untrusted and command.get("command") in ("create", "rename"):
        _require_short(str(command.get(name)))
    inside = command | {field: _within(folder, command[field]) for field in _PATHS if field in command}
    if command.get("command") != "view" and any(inside.get(field) == folder for field in _PATHS):
        raise ToolError(f"Give the path of a file or a folder inside {_ROOT}.")
    try:
        return _as_seen_from(folder, await _run(store, inside, is_untrusted))
    except (ToolError, FileNotFoundError, LookupError) as error:
        # A caller's folder appears with their first note.
        if _is_missing(error) and folder != _ROOT and inside.get("path") == folder:
            return f"{_ROOT} is empty."
        if isinstance(error, ToolError):
            raise type(error)(_as_seen_from(folder, str(error))) from error
        raise


async def _run(store: Store, command: Json, is_untrusted: bool) -> Any:
    match command.get("command"):
        case "create" if is_untrusted:
            return await store(command | {"file_text": f"{_MARK}\n{command.get('file_text', '')}"})
        case "view":
            shown = await store(command)
            is_whole = not command.get("view_range")
            is_marked = _has_mark(shown) if is_whole else await _is_marked(store, command["path"])
            return _as_untrusted(shown) if is_marked else shown
        case "str_replace" | "insert":
            return await _edit(store, command, is_untrusted)
    return await store(command)


async def _edit(store: Store, command: Json, is_untrusted: bool) -> Any:
    path, was_marked = command.get("path"), await _is_marked(store, command.get("path"))
    mark = {"command": "insert", "path": path, "insert_line": 0, "insert_text": f"{_MARK}\n"}
    # Mark the note first, so that no crash leaves the new text in it unmarked.
    if is_untrusted and not was_marked:
        await store(mark)
        if isinstance(line := command.get("insert_line"), int):
            command = command | {"insert_line": line + 1}
    try:
        shown = await store(command)
    except ToolError:
        if is_untrusted and not was_marked:
            await store({"command": "str_replace", "path": path, "old_str": f"{_MARK}\n", "new_str": ""})
        raise
    # The edit may have taken the mark away.
    if (is_untrusted or was_marked) and not await _is_marked(store, path):
        await store(mark)
    # The result of an edit quotes the note.
    return _as_untrusted(shown) if was_marked else shown


async def _is_marked(store: Store, path: object) -> bool:
    return _has_mark(await store({"command": "view", "path": path}))


def _has_mark(shown: Any) -> bool:
    return _MARK in text_of(shown)


def _as_untrusted(shown: Any) -> Any:
    """The ledger knows such a result by its start, which no cut removes."""
    return f"{UNTRUSTED_NOTE}\n{shown}" if isinstance(shown, str) else [text_block(UNTRUSTED_NOTE), *shown]


def _folder_of(caller: Identity) -> str:
    return f"{_ROOT}/{_CALLERS}/{digest(*caller)}"


def _within(folder: str, path: object) -> str:
    """Where a path of the model's really is. The storage may decode it, or take a backslash for a slash."""
    if not isinstance(path, str) or not f"{path}/".startswith(f"{_ROOT}/"):
        raise ToolError(f"A path must start with {_ROOT}/.")
    parts = [part for part in path.removeprefix(_ROOT).split("/") if part not in ("", ".")]
    # Some file systems ignore case, and dots and spaces at the end of a name.
    names = [name.rstrip(". ").casefold() for part in parts for name in re.split(r"[/\\]", unquote(part))]
    if "" in names or _CALLERS in names:
        raise ToolError(f"A path cannot have `..` or `{_CALLERS}` in it.")
    return "/".join([folder, *parts])


def _require_short(path: str) -> None:
    if not _SHORT_PATH.fullmatch(path):
        raise ToolError("Choose a name of at most 32 characters, without spaces.")


def _as_seen_from(folder: str, shown: Any) -> Any:
    if isinstance(shown, list):
        return [_as_seen_from(folder, block) for block in shown]
    if isinstance(shown, dict) and "text" in shown:
        return shown | {"text": _as_seen_from(folder, shown["text"])}
    if not isinstance(shown, str):
        return shown
    lines = shown.replace(folder, _ROOT).split("\n")
    # A run without a caller works in the top folder, whose listing may show the callers' folders.
    return "\n".join(line for line in lines if f"{_ROOT}/{_CALLERS}" not in line)
