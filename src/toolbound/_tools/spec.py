"""The inside of a tool: its options, its validation, and how its function is called."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from toolbound._core.entries import InputSchema, Preview, ToolFacts
from toolbound._core.errors import DefinitionError
from toolbound._core.fingerprints import Spelling, any_call_of, fingerprints, meaning, spellings
from toolbound._core.text import digest
from toolbound._core.values import Effect, Json, names, require_number
from toolbound._threads import Hung
from toolbound._tools.caps import Cap, identities
from toolbound._tools.context import Context
from toolbound._tools.numbers import Numbers
from toolbound._tools.preview import as_shown, kept_as_shown
from toolbound._tools.signature import Parameters, TypedInput, read_docstring, unwrapped
from toolbound._tools.strict import strict_schema
from toolbound._tools.validation import InvalidInput, Validator, listed
from toolbound.history._rules.settings import is_custom, tool_faults
from toolbound.history._values import is_sendable, plain, value_faults

if TYPE_CHECKING:
    from limits import RateLimitItem

Rule = Callable[[Context, dict[str, Any]], bool | Awaitable[bool]]
Reconcile = Callable[[Context, dict[str, Any]], Any]
Visible = Callable[[Context], bool | Awaitable[bool]]


class SubAgentOptions(TypedDict, total=False):
    """The keywords of `as_tool`. From `strict` on they go to the API as they are."""

    effect: Effect
    timeout: float
    visible: Visible | None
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


class ToolOptions(SubAgentOptions, total=False):
    """The keywords of `tool` and `Tool.from_schema`."""

    name: str
    description: str
    retries: int
    retry_on: type[Exception] | tuple[type[Exception], ...]
    external: bool | Literal["caller"]
    trust: Rule | Iterable[str] | bool
    caps: Iterable[Cap]
    reconcile: Reconcile | None


@dataclass(frozen=True)
class Rules:
    """The options that stay on our side. `effect` is None if it was not declared."""

    effect: Effect | None = None
    timeout: float = 30
    retries: int = 2
    retry_on: type[Exception] | tuple[type[Exception], ...] = ()
    visible: Visible | None = None
    scopes: Iterable[str] = ()
    authorize: Rule | None = None
    rate: str | None = None
    approval: Rule | bool | None = None
    external: bool | Literal["caller"] = False
    polling: bool = False
    untrusted: bool = False
    sensitive: Iterable[str] = ()
    max_result_chars: int = 50_000
    trust: Rule | Iterable[str] | bool = False
    caps: Iterable[Cap] = ()
    reconcile: Reconcile | None = None

    def __post_init__(self) -> None:
        if self.effect not in (None, "read", "idempotent", "write"):
            raise DefinitionError(f'effect must be "read", "idempotent" or "write", not {self.effect!r}.')
        require_number("timeout", self.timeout, whole=False)
        require_number("retries", self.retries, zero=True)
        require_number("max_result_chars", self.max_result_chars)
        if not (self.visible is None or callable(self.visible)):
            raise DefinitionError("visible must be a function of (ctx).")
        if not (self.authorize is None or callable(self.authorize)):
            raise DefinitionError("authorize must be a function of (ctx, args).")
        if not (isinstance(self.approval, bool | None) or callable(self.approval)):
            raise DefinitionError("approval must be True, False, None or a function of (ctx, args).")
        if self.external not in (True, False, None, "caller"):
            raise DefinitionError(f'external must be True, False or "caller", not {self.external!r}.')
        if not (isinstance(self.trust, bool | Iterable | None) or _takes_two(self.trust)):
            raise DefinitionError("trust must be True, a list of arguments or a function of (ctx, args).")
        if not (self.reconcile is None or _takes_two(self.reconcile)):
            raise DefinitionError("reconcile must be a function of (ctx, args).")
        for option in ("caps", "reconcile"):
            if self.effect == "read" and getattr(self, option):
                raise DefinitionError(f"`{option}` is for writes, and this tool is a read.")
        kinds = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise DefinitionError("retry_on must be an exception class or a tuple of them.")


def _takes_two(function: Any) -> bool:
    """For the functions that are seldom called, so that a mistake in them does not wait for an emergency."""
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


@dataclass(frozen=True)
class Arguments:
    """A call's validated input: as JSON, as guards see it with defaults filled in, and as the function takes it."""

    sent: Json
    for_guards: dict[str, Any]
    for_function: dict[str, Any]
    # For a tool with a JSON Schema: `for_guards` before its numbers were made exact. Often it is the same object.
    as_json: Json | None = None

    def spellings(self, asked: Json) -> tuple[Spelling, ...]:
        if self.as_json is None or self.as_json is self.for_guards:
            return spellings(asked, self.sent, self.for_guards)
        # Stored runs may know a write only by its JSON.
        return (*spellings(asked, self.sent, self.as_json), ("got", meaning(self.for_guards)))


@contextmanager
def _naming(name: object) -> Iterator[None]:
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"Tool `{name}`: {error}") from None


class Spec:
    """What the guard and the executor work with. `Tool` is the part that users see."""

    # Whether it may raise `PartialFailure`.
    can_fail_partway = False
    # Whether it may raise `Question`.
    can_ask = False
    # Gets what a call needs before it can start, such as its caller's credentials. If that fails, nothing has run.
    prepare: Callable[[Context], object] | None = None
    # A sub-agent's tools, by name.
    inner: Mapping[str, "Spec"] = MappingProxyType({})

    def __init__(self, function: Callable[..., Any], definition: Json | None, options: Mapping[str, Any]) -> None:
        name = options.get("name", (definition or {}).get("name", getattr(unwrapped(function), "__name__", None)))
        with _naming(name):
            if not callable(function):
                raise DefinitionError(f"{function!r} is not a function.")
            if unknown := options.keys() - ToolOptions.__optional_keys__:
                raise DefinitionError(f"There is no option `{min(unknown)}`.")
            self.function: Callable[..., Any] = function
            self._parameters = Parameters(function)
            self.is_unbound = self._parameters.is_method

            ours = {field.name for field in fields(Rules)}
            rules = self.rules = Rules(**{key: options[key] for key in options.keys() & ours})
            self.scopes = names(rules.scopes)
            self.rate = None if rules.rate is None else parse_rate(rules.rate)

            self.typed: TypedInput | None = None
            if definition is None:
                description, notes = read_docstring(function)
                self.typed = TypedInput(self._parameters, notes)
                definition = {"name": name, "description": description, "input_schema": self.typed.schema}
            elif len(self._parameters.given) != 1:
                raise DefinitionError("Its handler must take the input as one dict, and may take a Context too.")
            sensitive = names(rules.sensitive)
            sensitive |= self.typed.aliases(sensitive) if self.typed and sensitive else set()
            self.facts = ToolFacts(
                rules.effect or "write",
                rules.polling,
                rules.untrusted,
                tuple(sorted(sensitive)),
                rules.retries,
                self.can_fail_partway,
                rules.max_result_chars if rules.external else None,
                can_view=str(definition.get("type")).startswith(("memory_", "text_editor_")),
                is_assumed=rules.effect is None and not rules.approval,
            )
            self.name: str = name
            self.definition: Json = plain({**definition, **{k: v for k, v in options.items() if k not in ours}})
            self._schema: Json = self.definition.get("input_schema", {})
            self._finish_definition()
            self._take_business_rules()

    def _take_business_rules(self) -> None:
        trust, given = self.rules.trust, self.rules.caps
        caps = list(given) if isinstance(given, Iterable) else [given] if given else []
        if not all(isinstance(cap, Cap) for cap in caps):
            raise DefinitionError('caps must be a list of `Cap`, such as [Cap(1, per="order")].')
        self.caps = list(zip(caps, identities(self.name, caps), strict=True))
        # The arguments whose values must have a source.
        self.sourced = [trust] if isinstance(trust, str) else list(trust) if isinstance(trust, Iterable) else []
        if isinstance(trust, Iterable) and not self.sourced:
            raise DefinitionError("trust lists no argument. To trust every call, pass True.")
        capped = [name for cap in caps for name in (cap.of, cap.per) if isinstance(name, str)]
        known = list(self._schema.get("properties") or ())
        for option, named in (("trust", self.sourced), ("A cap", capped)):
            for name in (name for name in named if name not in known):
                raise DefinitionError(f"{option} names {name!r}, and the arguments are: {', '.join(known) or 'none'}.")

    def _finish_definition(self) -> None:
        definition, schema = self.definition, self._schema
        if not is_custom(definition):
            # Anthropic defines this tool's input, so a schema given with it is used only for our own validation.
            definition.pop("input_schema", None)
            if not isinstance(self.name, str):
                raise DefinitionError("It needs a name. Toolsets are not supported.")
        elif not str(definition.get("description") or "").strip():
            raise DefinitionError("It has no description. Write a docstring: the model chooses tools by it.")
        _refuse_faults(definition | {"strict": False})
        self.hung = Hung()
        self.held_to = InputSchema(schema, self.typed is not None)
        self._validator = Validator(schema, typed=self.typed is not None)
        self._numbers = Numbers(schema)
        if definition.get("strict") and is_custom(definition):
            definition["input_schema"] = strict_schema(schema)
            _refuse_faults(definition)
        if definition.get("input_examples") is not None:
            self._check_examples(definition["input_examples"])

    def _check_examples(self, examples: object) -> None:
        """The API holds each to the schema that is sent, and mends nothing."""
        if not isinstance(examples, list) or not all(isinstance(example, dict) for example in examples):
            raise DefinitionError("input_examples must be a list of dicts, each the input of one call.")
        validators = [self._validator]
        # That one leaves some rules to pydantic, whose patterns may be in a dialect that we cannot read.
        with suppress(DefinitionError):
            validators.append(Validator(self.definition.get("input_schema", {}), typed=False))
        for n, example in enumerate(examples):
            for validator in validators:
                if problems := listed(validator.problems(example), "input"):
                    raise DefinitionError(f"input_examples[{n}] does not fit its schema:\n{problems}")

    @property
    def may_hand_out(self) -> bool:
        return bool(self.rules.external) or self.can_ask or any(tool.may_hand_out for tool in self.inner.values())

    @property
    def reconciles(self) -> bool:
        return bool(self.rules.reconcile) or any(tool.reconciles for tool in self.inner.values())

    @property
    def has_validators(self) -> bool:
        return bool(self.typed and self.typed.has_validators)

    def bound_to(self, instance: object) -> "Spec":
        bound = copy.copy(self)
        bound.function, bound.is_unbound = partial(self.function, instance), False
        return bound

    def for_input(self, data: Json) -> "Spec":
        """The tool as it is for one call, which may only read although the tool can write."""
        if (facts := self.facts.of(data)) is self.facts:
            return self
        narrowed = copy.copy(self)
        narrowed.facts = facts
        return narrowed

    def validate(self, data: Json) -> Arguments:
        data = self._validator.validate(data)
        if self.typed:
            converted = self.typed.convert(data)
            return Arguments(data, dict(converted), converted)
        filled = self._with_defaults(data)
        return Arguments(data, self._numbers.exact(filled), {self._parameters.given[0].name: data}, filled)

    def _with_defaults(self, data: Json) -> Json:
        properties = (self._schema.get("properties") or {}).items()
        defaults = {key: part["default"] for key, part in properties if isinstance(part, dict) and "default" in part}
        return copy.deepcopy(defaults | data)

    def require_schema(self, data: Json) -> None:
        self._validator.validate(data)

    def preview(self, arguments: Arguments) -> Preview:
        return Preview(as_shown(arguments.as_json or arguments.for_guards), self._schema_digest)

    @cached_property
    def _schema_digest(self) -> str:
        return digest(self._schema)

    def validate_as_shown(self, data: Json, shown: Preview, shown_for: Json) -> Arguments:
        """Validate the input of a call whose approver was `shown` the values for the input `shown_for`.

        A value that is made anew each time stays as it was shown. Otherwise no approval would ever cover it. After an
        edit, a default is not taken to be such a value, since it may be derived from what was edited.
        """
        arguments = self.validate(data)
        fresh = self.preview(arguments)
        if not self.typed or fresh == shown or fresh.schema != shown.schema:
            return arguments
        again = self.preview(self.validate(data)).values
        kept = kept_as_shown(
            arguments.for_function, shown.values, again, arguments.sent, keeps_defaults=data == shown_for
        )
        return Arguments(arguments.sent, dict(kept), kept)

    def fingerprints_of(self, data: Json) -> tuple[str, ...]:
        """The fingerprints of a call in a history. Validators may block, so with any, all calls of the tool match."""
        if self.has_validators:
            return (any_call_of(self.name),)
        try:
            arguments = self.validate(data)
        except InvalidInput:
            return ()
        return fingerprints(self.name, arguments.spellings(data))

    def bind(self, arguments: Arguments, context: Context) -> Callable[[], Any]:
        args, kwargs = self._parameters.bind(arguments.for_function, context)
        return partial(self.function, *args, **kwargs)


def _refuse_faults(definition: Json) -> None:
    unsendable = () if is_sendable(definition) else value_faults(definition, ("tools", 0))
    for fault in [*unsendable, *tool_faults([definition | {"defer_loading": False}])]:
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
