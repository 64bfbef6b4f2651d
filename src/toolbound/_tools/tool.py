"""A tool: a function, what the model is told about it, and the rules under which it runs."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Self, TypedDict, Unpack, overload

from typing_extensions import ParamSpec, TypeVar

from toolbound._core.entries import InputSchema, ToolFacts
from toolbound._core.errors import DefinitionError
from toolbound._core.values import Effect, Json, names, require_number
from toolbound._tools.context import Context
from toolbound._tools.sdk import handler_for, is_sdk_tool
from toolbound._tools.signature import Parameters, TypedInput, read_docstring, unwrapped
from toolbound._tools.strict import strict_schema
from toolbound._tools.validation import Validator
from toolbound.history._settings import is_custom, tool_faults
from toolbound.history._values import plain, value_faults

if TYPE_CHECKING:
    from limits import RateLimitItem

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Q = ParamSpec("Q", default=...)
Rule = Callable[[Context, dict[str, Any]], bool | Awaitable[bool]]


class ToolOptions(TypedDict, total=False):
    """The keywords of `tool` and `Tool.from_schema`. From `strict` on they go to the API as they are."""

    name: str
    description: str
    effect: Effect
    timeout: float
    retries: int
    retry_on: type[Exception] | tuple[type[Exception], ...]
    scopes: Iterable[str]
    authorize: Rule | None
    rate: str | None
    approval: Rule | bool | None
    polling: bool
    untrusted: bool
    sensitive: Iterable[str]
    max_result_chars: int
    strict: bool
    defer_loading: bool
    allowed_callers: list[str]
    cache_control: Json
    eager_input_streaming: bool
    input_examples: list[Json]


@dataclass(frozen=True)
class Rules:
    """The options that stay on our side. `effect` is None if it was not declared."""

    effect: Effect | None = None
    timeout: float = 30
    retries: int = 2
    retry_on: type[Exception] | tuple[type[Exception], ...] = ()
    scopes: Iterable[str] = ()
    authorize: Rule | None = None
    rate: str | None = None
    approval: Rule | bool | None = None
    polling: bool = False
    untrusted: bool = False
    sensitive: Iterable[str] = ()
    max_result_chars: int = 50_000

    def __post_init__(self) -> None:
        if self.effect not in (None, "read", "idempotent", "write"):
            raise DefinitionError(f'effect must be "read", "idempotent" or "write", not {self.effect!r}.')
        require_number("timeout", self.timeout, whole=False)
        require_number("retries", self.retries, zero=True)
        require_number("max_result_chars", self.max_result_chars)
        if not (self.authorize is None or callable(self.authorize)):
            raise DefinitionError("authorize must be a function of (ctx, args).")
        if not (isinstance(self.approval, bool | None) or callable(self.approval)):
            raise DefinitionError("approval must be True, False, None or a function of (ctx, args).")
        kinds = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise DefinitionError("retry_on must be an exception class or a tuple of them.")


@dataclass(frozen=True)
class Arguments:
    """A call's validated input: as JSON, as guards see it with defaults filled in, and as the function takes it."""

    sent: Json
    for_guards: dict[str, Any]
    for_function: dict[str, Any]


@contextmanager
def _naming(name: object) -> Iterator[None]:
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"Tool `{name}`: {error}") from None


class Tool(Generic[P, R]):
    """Made by `@tool` or `Tool.from_schema`. Calling it calls the function directly, with no guard.

    Attributes:
        name: What the model calls it.
        definition: What the API is sent.
    """

    def __init__(self, function: Callable[P, R], definition: Json | None, options: Mapping[str, Any]) -> None:
        name = options.get("name", (definition or {}).get("name", getattr(unwrapped(function), "__name__", None)))
        with _naming(name):
            if not callable(function):
                raise DefinitionError(f"{function!r} is not a function.")
            if unknown := options.keys() - ToolOptions.__optional_keys__:
                raise DefinitionError(f"There is no option `{min(unknown)}`.")
            update_wrapper(self, function, updated=())
            self._function: Callable[..., Any] = function
            self._parameters = Parameters(function)
            self._is_unbound = self._parameters.is_method

            ours = {field.name for field in fields(Rules)}
            rules = self._rules = Rules(**{key: options[key] for key in options.keys() & ours})
            self._scopes = names(rules.scopes)
            self._rate = None if rules.rate is None else parse_rate(rules.rate)

            self._typed: TypedInput | None = None
            if definition is None:
                description, notes = read_docstring(function)
                self._typed = TypedInput(self._parameters, notes)
                definition = {"name": name, "description": description, "input_schema": self._typed.schema}
            elif len(self._parameters.given) != 1:
                raise DefinitionError("Its handler must take the input as one dict, and may take a Context too.")
            sensitive = names(rules.sensitive)
            sensitive |= self._typed.aliases(sensitive) if self._typed and sensitive else set()
            self._facts = ToolFacts(
                rules.effect or "write", rules.polling, rules.untrusted, tuple(sorted(sensitive)), rules.retries
            )
            self.name: str = name
            self.definition: Json = plain({**definition, **{k: v for k, v in options.items() if k not in ours}})
            self._schema: Json = self.definition.get("input_schema", {})
            self._finish_definition()

    def _finish_definition(self) -> None:
        definition, schema = self.definition, self._schema
        if not is_custom(definition):
            # Anthropic defines this tool's input. A schema given with it is for our validation alone.
            definition.pop("input_schema", None)
            if not isinstance(self.name, str):
                raise DefinitionError("It needs a name. Toolsets are not supported.")
        elif not str(definition.get("description") or "").strip():
            raise DefinitionError("It has no description. Write a docstring: the model chooses tools by it.")
        _refuse_faults(definition | {"strict": False})
        self._held_to = InputSchema(schema, self._typed is not None)
        self._validator = Validator(schema, typed=self._typed is not None)
        if definition.get("strict") and is_custom(definition):
            definition["input_schema"] = strict_schema(schema)
            _refuse_faults(definition)

    @classmethod
    def from_schema(
        cls, definition: Mapping[str, Any], handler: Callable[P, R], **options: Unpack[ToolOptions]
    ) -> "Tool[P, R]":
        """A tool with a hand-written definition, or one that Anthropic defines, such as `bash_20250124`.

        `handler` gets the validated input as one dict, and a `Context` if it has a parameter for one.
        """
        if not isinstance(definition, Mapping):
            raise DefinitionError("Tool.from_schema takes the definition first, and then the handler.")
        return cls(handler, dict(definition), options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._function(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """`@tool` on a method gives each instance a tool of its own."""
        if instance is None or not self._is_unbound:
            return self
        bound = copy.copy(self)
        update_wrapper(bound, self._function.__get__(instance, owner), updated=())
        bound._function, bound._is_unbound = partial(self._function, instance), False
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def _validate(self, data: Json) -> Arguments:
        data = self._validator.validate(data)
        if self._typed:
            converted = self._typed.convert(data)
            return Arguments(data, dict(converted), converted)
        properties = (self._schema.get("properties") or {}).items()
        defaults = {key: part["default"] for key, part in properties if isinstance(part, dict) and "default" in part}
        return Arguments(data, copy.deepcopy(defaults | data), {self._parameters.given[0].name: data})

    def _bind(self, arguments: Arguments, context: Context) -> Callable[[], Any]:
        args, kwargs = self._parameters.bind(arguments.for_function, context)
        return partial(self._function, *args, **kwargs)


def _refuse_faults(definition: Json) -> None:
    for fault in [*value_faults(definition, ("tools", 0)), *tool_faults([definition | {"defer_loading": False}])]:
        if fault.code == "foreign_format":
            raise DefinitionError(f"{fault.cause} Give it `name`, `description` and `input_schema`.")
        raise DefinitionError(fault.finding().message)


def parse_rate(rate: str) -> "RateLimitItem":
    import limits

    try:
        (item,) = limits.parse_many(rate)
    except ValueError:
        raise DefinitionError(f'rate must look like "10/minute", not {rate!r}.') from None
    return item


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function. Its schema comes from the type hints, and its description from the docstring.

    It also gives options to a tool that was made with the SDK's `@beta_tool`.

    Args:
        effect: `"read"` runs in parallel and is retried. `"idempotent"` is a write that is safe to repeat
            under `ctx.idempotency_key`. `"write"`, the default, is never retried.
        timeout: Seconds for one attempt, 30 by default.
        retries: Further attempts after a timeout, a `TransientError` or one of `retry_on`; 2 by default.
        scopes: The caller needs all of them.
        authorize: `(ctx, args)`, true if the call may run.
        rate: Calls per caller, such as `"10/minute"`.
        approval: `True`, `(ctx, args)`, `None` for when in doubt, or `False` for never.
        polling: The same result again and again is not a loop.
        untrusted: Its results may hold an attacker's words, so later writes need approval.
        sensitive: Names of fields to mask in logs.
        max_result_chars: Longer results are cut, with a note; 50,000 by default.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        raise DefinitionError(f"Tool `{function.name}`: It is a tool already. Give all options to one `@tool`.")
    if is_sdk_tool(function):
        return Tool(handler_for(function), dict(function.to_dict()), options)  # type: ignore[attr-defined]
    return Tool(function, None, options)
