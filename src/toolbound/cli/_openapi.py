"""`--openapi`, and the flags that go with it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from toolbound._core.errors import DefinitionError
from toolbound._tools.tool import Tool
from toolbound.cli._loading import load_function

OpenapiOption = Annotated[Path | None, typer.Option(metavar="FILE", help="An OpenAPI 3 document, in JSON or YAML.")]
OpenapiUrlOption = Annotated[str | None, typer.Option(metavar="URL", help="The base URL of that API.")]
OpenapiAllowOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ID", help="An operation to take, or a pattern such as '*'. May be repeated."),
]
OpenapiHeaderOption = Annotated[
    list[str] | None,
    typer.Option(metavar="'NAME: VALUE'", help="A header for that API, where ${NAME} is a variable. May be repeated."),
]
OpenapiAuthOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="A function of (ctx) that returns each caller's headers.")
]


@dataclass(frozen=True)
class OpenapiFlags:
    file: Path | None = None
    url: str | None = None
    allow: list[str] | None = None
    header: list[str] | None = None
    auth: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def tools(self) -> list[Tool]:
        if not self:
            return []
        if not (self.file and self.url and self.allow):
            raise DefinitionError(
                "Give --openapi FILE, --openapi-url URL and --openapi-allow ID together. '*' allows every operation."
            )
        if self.header and self.auth:
            raise DefinitionError(
                "Give --openapi-header or --openapi-auth, not both. The function can return them all."
            )

        from toolbound.openapi import OpenAPI

        headers = load_function(self.auth) if self.auth else dict(map(_header, self.header or ()))
        return OpenAPI(self.file, base_url=self.url, allow=self.allow, headers=headers).tools


def _header(given: str) -> tuple[str, str]:
    """Variables keep a key out of the list of processes. The messages never quote the value."""
    name, colon, value = given.partition(":")
    if not colon:
        raise DefinitionError("--openapi-header takes a name and a value, as in 'Authorization: Bearer ${TOKEN}'.")
    return name.strip(), re.sub(r"\$\{(\w+)\}", _variable, value)


def _variable(found: re.Match[str]) -> str:
    if found[1] not in os.environ:
        raise DefinitionError(f"The environment variable {found[1]} is not set.")
    return os.environ[found[1]]
