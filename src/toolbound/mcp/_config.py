"""Reads the `mcpServers` JSON that MCP clients share."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from toolbound._core.errors import DefinitionError
from toolbound._core.values import Json
from toolbound._tools.tool import Tool
from toolbound.mcp._server import ConfiguredServer
from toolbound.mcp._targets import ServerUnavailable


class _Options(BaseModel):
    """Type-checks the options that `Tool` does not. Without this, the string "false" would count as true."""

    model_config = ConfigDict(strict=True, extra="allow")

    polling: bool = False
    untrusted: bool = False
    rate: str | None = None
    scopes: list[str] | str = []
    sensitive: list[str] | str = []


class _ServerEntry(BaseModel):
    model_config = ConfigDict(strict=True)

    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    allow: list[str] | None = None
    options: dict[str, _Options] | None = None
    prefix: str = ""
    trust_hints: bool = False
    start_timeout: float = 30


@contextmanager
def tools_from_config(path: str | os.PathLike[str]) -> Iterator[list[Tool]]:
    """The tools of every enabled server in the file. Any failure to get them is a `DefinitionError` of one line."""
    with _naming(str(path)):
        entries = _read(Path(path))
    servers = {}
    # A mistake in the last entry is reported before the first server has been started.
    for name, entry in entries.items():
        with _naming(f"{path}: server `{name}`"):
            servers[name] = _server(entry, f"{name}_" if len(entries) > 1 else "")
    with ExitStack() as stack:
        tools: list[Tool] = []
        for name, server in servers.items():
            with _naming(f"{path}: server `{name}`"):
                stack.callback(server.close)
                tools += server.open_beside(tools).tools
        yield tools


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, ServerUnavailable) as error:
        raise DefinitionError(" ".join(f"{where}: {error}".splitlines())) from None


def _read(path: Path) -> dict[str, Json]:
    try:
        config = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise DefinitionError(f"{error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise DefinitionError(f"It is not valid JSON in UTF-8: {error}.") from None
    entries = config.get("mcpServers") if isinstance(config, dict) else None
    if not isinstance(entries, dict):
        raise DefinitionError("It has no `mcpServers` object.")
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise DefinitionError(f"The server `{name}` must be an object with `command` or `url`.")
        if not isinstance(entry.get("disabled"), bool | None):
            raise DefinitionError(f"`disabled` of the server `{name}` must be true or false.")
    return {
        name: entry
        for name, entry in entries.items()
        if not entry.get("disabled") and entry.get("enabled") is not False
    }


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise DefinitionError(f"The key `{key}` appears twice in one object.")
    return dict(pairs)


def _server(entry: Json, prefix: str) -> ConfiguredServer:
    if entry.get("type") in ("sse", "ws"):
        raise DefinitionError(f"The transport `{entry['type']}` is not supported. Use stdio or streamable HTTP.")
    # Other clients keep keys of their own here, but a misspelt `allow` must not let every tool in.
    known = [*_ServerEntry.model_fields, "disabled", "enabled"]
    for key in entry:
        if key not in known and (close := get_close_matches(key.strip().lower(), known, 1, 0.8)):
            raise DefinitionError(f"There is no key `{key}`. Did you mean `{close[0]}`?")
    try:
        settings = _ServerEntry.model_validate(entry).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise DefinitionError(f"`{'.'.join(map(str, problem['loc']))}`: {cause}.") from None
    for key in settings.keys() & {"command", "args", "env", "cwd", "url", "headers"}:
        settings[key] = _expand(settings[key])
    settings.setdefault("prefix", prefix)
    return ConfiguredServer(**{key: value for key, value in settings.items() if value is not None})


def _expand(value: Any) -> Any:
    """`${NAME}` and `${NAME:-default}` keep keys out of the file."""
    if isinstance(value, dict):
        return {key: _expand(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item) for item in value]
    return value and re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", _variable, value)


def _variable(match: re.Match[str]) -> str:
    name, default = match.groups()
    if default is None and name not in os.environ:
        raise DefinitionError(f"The environment variable {name} is not set.")
    return os.environ.get(name) or default or ""
