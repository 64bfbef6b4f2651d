"""Adapts tools made with `@beta_tool` and the like. We detect them by their methods, as the SDK is slow to import."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from toolbound._core.errors import ToolError, message_of
from toolbound._core.values import Json
from toolbound._tools.context import Context
from toolbound._tools.notes import run_command

# A tool can also be called as a plain function, and then there is no caller.
_OUTSIDE_A_RUN: Context = Context()


def is_sdk_tool(item: object) -> bool:
    return callable(getattr(item, "to_dict", None)) and callable(getattr(item, "call", None))


def handler_for(item: Any) -> Callable[..., Any]:
    handler = _plain_handler(item)
    return _for_notes(handler) if str(item.to_dict().get("type")).startswith("memory_") else handler


def _for_notes(handler: Callable[[Json], Any]) -> Callable[[Json, Context], Any]:
    is_async = inspect.iscoroutinefunction(handler)

    async def store(command: Json) -> Any:
        result = await handler(command) if is_async else handler(command)
        return list(result) if isinstance(result, Iterator | tuple) else result

    async def awaited(input: Json, context: Context = _OUTSIDE_A_RUN) -> Any:
        return await run_command(store, input, context)

    def called(input: Json, context: Context = _OUTSIDE_A_RUN) -> Any:
        # Nothing in it suspends, so it runs to its end in this thread.
        try:
            awaited(input, context).send(None)
        except StopIteration as done:
            return done.value

    return awaited if is_async else called


def _plain_handler(item: Any) -> Callable[[Json], Any]:
    async def awaited(input: Json) -> Any:
        with _translating(item.name):
            return _translated(await item.call(input), item.name)

    def called(input: Json) -> Any:
        with _translating(item.name):
            return _translated(item.call(input), item.name)

    return awaited if inspect.iscoroutinefunction(item.call) else called


def _translated(result: Any, name: str) -> object:
    """Translate the errors of a generator too. An SDK tool may return one, and it raises only when it is read."""

    def blocks() -> Iterator[Any]:
        with _translating(name):
            yield from result

    return blocks() if inspect.isgenerator(result) else result


@contextmanager
def _translating(name: str) -> Iterator[None]:
    """Turn the SDK's `ToolError` and its input validation error into our `ToolError`, so that the model sees them."""
    try:
        yield
    except Exception as error:
        theirs = any(k.__name__ == "ToolError" and k.__module__.startswith("anthropic.") for k in type(error).__mro__)
        if theirs or (
            type(error) is ValueError and message_of(error).startswith(f"Invalid arguments for function {name}: ")
        ):
            raise ToolError(message_of(error)) from error
        raise
