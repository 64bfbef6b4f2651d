"""The inside of a tool that a server lists."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from toolbound._core.errors import TransientError
from toolbound._core.values import Effect, Json, names
from toolbound._tools.context import Context
from toolbound._tools.numbers import Numbers
from toolbound._tools.renamed import RenamedSpec
from toolbound._tools.spec import Arguments
from toolbound._tools.validation import Validator
from toolbound.mcp._content import Content
from toolbound.mcp._schemas import for_api
from toolbound.mcp._sending import NotSent, SessionDoubted

if TYPE_CHECKING:
    from mcp.types import Tool as Listed

Send = Callable[[str, Json, Context], Awaitable[Content]]
# A tool can also be called as a plain function, and then nobody hears of its progress.
_OUTSIDE_A_RUN: Context = Context()


class ServerSpec(RenamedSpec):
    """An MCP tool. The model sees an adapted schema, and calls are validated against the server's own schema too."""

    can_fail_partway = can_ask = True

    def __init__(self, listed: "Listed", name: str, send: Send, options: Mapping[str, Any]) -> None:
        schema = listed.input_schema
        shown, self._originals = for_api(schema)

        async def call(input: Json, context: Context = _OUTSIDE_A_RUN) -> Content:
            try:
                return await send(listed.name, self._restore(input), context)
            except (NotSent, SessionDoubted) as error:
                # These errors are worth a retry, but only for a read: `TransientError` would make a write's outcome
                # unknown.
                if self.facts.effect == "read":
                    raise TransientError(str(error)) from None
                raise

        sensitive = names(options.get("sensitive"))
        sensitive |= {key for key, original in self._originals.items() if original in sensitive}
        description = (listed.description or "").strip() or (listed.title or "").strip() or f"The tool {listed.name}."
        if listed.name not in name and listed.name not in description:
            description += f" (The server calls it `{listed.name}`.)"
        definition = {"name": name, "description": description, "input_schema": shown}
        super().__init__(call, definition, {**options, "sensitive": sensitive})
        self._original = None if shown == schema else Validator(schema, typed=False)
        self._original_numbers = Numbers(schema)

    def validate(self, data: Json) -> Arguments:
        arguments = super().validate(data)
        if self._original is None:
            return arguments
        restored = self._original.validate(self._restore(arguments.sent))
        # The server's schema may have mended more, so go by what it made of the input.
        legal = {original: key for key, original in self._originals.items()}
        sent = {legal.get(key, key): value for key, value in restored.items()}
        filled = self._restore(self._with_defaults(sent))
        return Arguments(sent, self._original_numbers.exact(filled), {"input": restored}, filled)


def is_for_model(listed: "Listed") -> bool:
    """False for a tool that its server reserves for the buttons of its own page."""
    match listed.meta:
        case {"ui": {"visibility": list(audiences)}}:
            return "model" in audiences
    return True


def hinted_effect(listed: "Listed") -> Effect:
    hints = listed.annotations
    if hints and hints.read_only_hint:
        return "read"
    return "idempotent" if hints and hints.idempotent_hint else "write"
