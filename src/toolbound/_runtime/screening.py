"""Passes text from outside through the application's `screen`, before it is stored or sent."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from toolbound._core import wording
from toolbound._core.errors import DefinitionError, PermissionDenied
from toolbound._core.text import whole_characters
from toolbound._runtime import log
from toolbound._runtime.settings import HOOK_SECONDS
from toolbound._threads import Threads
from toolbound._tools.context import Context

# The fields of a content block that hold text, or more blocks. A source's `data` does if the source is text.
_READABLE = ("text", "content", "title", "context")


@dataclass(frozen=True)
class Screen:
    """`functions` are a sub-agent's own, and then those of the agents above it."""

    functions: Sequence[Callable[..., Any]]
    threads: Threads
    context: Context

    async def prompt(self, content: Any) -> Any:
        """Raises `PermissionDenied` if the screen refuses it."""
        try:
            return await self._content(content)
        except PermissionDenied:
            raise
        except Exception as error:
            log.log_screen_failure(self.context.run_id, error)
            raise DefinitionError("The prompt was not sent, since `screen` failed. The log says why.") from error

    async def result(self, content: Any) -> Any:
        """It never raises, since a write has happened whatever becomes of its result."""
        try:
            return await self._content(content)
        except PermissionDenied:
            pass
        except Exception as error:
            log.log_screen_failure(self.context.run_id, error)
        return wording.WITHHELD

    async def _content(self, value: Any) -> Any:
        if isinstance(value, str):
            return await self._text(value) if value else value
        if isinstance(value, list):
            return [await self._content(item) for item in value]
        if not isinstance(value, dict):
            return value
        fields = (*_READABLE, "data") if value.get("type") == "text" else (*_READABLE, "source")
        return value | {field: await self._content(value[field]) for field in fields if field in value}

    async def _text(self, text: str) -> str:
        for function in self.functions:
            text = await asyncio.wait_for(self.threads.call(function, self.context, text), HOOK_SECONDS)
            if not isinstance(text, str):
                raise TypeError(f"screen must return the text to use, and returned a {type(text).__name__}.")
        return whole_characters(text)
