"""The inside of a tool that calls one operation."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from toolbound._core.errors import ToolError
from toolbound._core.text import random_id
from toolbound._core.values import Json, names
from toolbound._tools.context import Context, prepared
from toolbound._tools.numbers import Numbers
from toolbound._tools.renamed import RenamedSpec
from toolbound._tools.spec import Arguments
from toolbound._tools.validation import InvalidInput, Validator
from toolbound.openapi._document import Operation
from toolbound.openapi._http import ApiServer, NoResponse
from toolbound.openapi._inputs import Inputs
from toolbound.openapi._outcomes import failure_of, result_of
from toolbound.openapi._paths import PathTemplate
from toolbound.openapi._request import body_fields, request_for

# A tool can also be called as a plain function.
_OUTSIDE_A_RUN: Context = Context()
# A larger response is read in a thread.
_MOST_ON_LOOP = 20_000


class ApiBackend(NamedTuple):
    """What an API's tools share. `paths` has all the document's paths for each method, allowed or not."""

    server: ApiServer
    headers: Callable[[Context], object]
    paths: Mapping[str, Sequence[PathTemplate]]


class OperationSpec(RenamedSpec):
    def __init__(
        self, operation: Operation, name: str, inputs: Inputs, backend: ApiBackend, options: Mapping[str, Any]
    ) -> None:
        path = PathTemplate(operation.path)
        legal = inputs.legal
        self._originals = {shown: key for key, shown in legal.items()}
        self._inputs, self._backend = inputs, backend
        self._request = partial(request_for, operation.method, path, backend.paths[operation.method], inputs)

        async def call(input: Json, context: Context = _OUTSIDE_A_RUN) -> str | bytes:
            return await self._call(self._restore(input), context)

        sensitive = names(options.get("sensitive"))
        sensitive |= {legal[key] for key, each in inputs.arguments.items() if sensitive & {key, each.name}}
        effect = "read" if operation.method in ("GET", "HEAD") else "write"
        definition = {"name": name, "description": _description(operation), "input_schema": inputs.schema}
        super().__init__(call, definition, {"effect": effect, **options, "sensitive": sensitive})
        self.prepare = backend.headers
        self._body_numbers = Numbers(inputs.body.rules) if inputs.body and inputs.body.rules else None

    @cached_property
    def _body_validator(self) -> Validator | None:
        body = self._inputs.body
        return Validator(body.rules, typed=False) if body and body.rules else None

    def validate(self, data: Json) -> Arguments:
        """Whatever would keep the request from being sent is found here, before anyone is asked to approve it."""
        arguments = super().validate(data)
        self._require_no_alias(arguments.sent)
        restored = self._restore(arguments.sent)
        has_body = self._request(restored).body is not None
        validator = self._body_validator if has_body else None
        if validator and (problems := list(validator.problems(body_fields(self._inputs, restored)))):
            raise InvalidInput(problems)
        filled = exact = self._restore(arguments.as_json or {})
        if arguments.for_guards is not arguments.as_json:
            exact = self._restore(arguments.for_guards) | self._exact_in_body(filled)
        return Arguments(arguments.sent, exact, arguments.for_function, filled)

    def _exact_in_body(self, data: Json) -> Json:
        """The tool's schema merges the branches of a body, so only the body's own says which type a field has."""
        if not self._body_numbers:
            return {}
        fields = self._body_numbers.exact(body_fields(self._inputs, data))
        named = self._inputs.arguments.items()
        return {key: fields[each.name or ""] for key, each in named if each.place == "body" and key in data}

    def _require_no_alias(self, sent: Json) -> None:
        """An extra field would pass unchecked under an argument's own name. Go and .NET read that in any case."""
        known = {name.casefold(): shown for shown, key in self._originals.items() for name in (shown, key)}
        for key in sent:
            if key not in self._originals and (shown := known.get(key.casefold())):
                raise InvalidInput([((key,), f"give it as {shown}")])

    async def _call(self, data: Json, context: Context) -> str | bytes:
        try:
            request = self._request(data)
        except InvalidInput as error:
            raise ToolError(str(error)) from None
        own: Any = prepared(context)
        if own is None:
            own = self._backend.headers(context)
            own = await own if inspect.isawaitable(own) else own
        is_read, headers = self.facts.effect == "read", dict(own)
        if self._inputs.key_header:
            headers[self._inputs.key_header] = context.idempotency_key or random_id("call")
        try:
            response = await self._backend.server.send(request, headers, seconds=self.rules.timeout, is_read=is_read)
        except NoResponse as error:
            raise failure_of(error, is_read=is_read) from None
        read = partial(result_of, response, own, is_read=is_read)
        return await asyncio.to_thread(read) if len(response.body or b"") > _MOST_ON_LOOP else read()


def _description(operation: Operation) -> str:
    texts = (operation.source.get(key) for key in ("summary", "description"))
    said = dict.fromkeys(text.strip() for text in texts if isinstance(text, str) and text.strip())
    route = (
        f"{operation.method} {operation.path}{' (deprecated)' if operation.source.get('deprecated') is True else ''}"
    )
    return "\n".join([*said, route])
