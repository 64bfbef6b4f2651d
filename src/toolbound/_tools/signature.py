"""Reads a function: its description, its input schema, and how to call it with validated input."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

import docstring_parser

from toolbound._core.errors import DefinitionError
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.context import Context
from toolbound._tools.redaction import scrub
from toolbound._tools.validation import InvalidInput, Problems
from toolbound.history._rules.schemas import subschemas

if TYPE_CHECKING:
    import pydantic

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Params):[ \t]*\n(?:[ \t]+.*(?:\n|$)|\n)*", re.MULTILINE)
_CHINESE_HEADING = re.compile(r"^参数[:：][ \t]*$", re.MULTILINE)
_CHINESE_COLON = re.compile(r"^([ \t]+[A-Za-z_]\w*(?: ?\([^)\n]*\))?)：", re.MULTILINE)


def unwrapped(function: Callable[..., Any]) -> Any:
    """The object that holds a callable's name, docstring and globals."""
    while isinstance(function := _past_decorators(function), partial):
        function = function.func
    return inspect.unwrap(function)


def _past_decorators(function: Callable[..., Any]) -> Any:
    """Follow `wraps`, but not past a `partial` or a method, which would lose what that has bound."""
    return inspect.unwrap(function, stop=lambda each: isinstance(each, partial | MethodType))


def _open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that no `partial` has bound. Those belong to the application, and the model must not see them."""
    bound = _past_decorators(function)
    if not isinstance(bound, partial):
        return list(inspect.signature(function).parameters.values())

    def stand_in() -> None: ...

    stand_in.__signature__ = inspect.Signature(_open_parameters(bound.func))  # type: ignore[attr-defined]
    after_positions = inspect.signature(partial(stand_in, *bound.args)).parameters.values()
    left = [each for each in after_positions if each.name not in bound.keywords]
    # A general runner, as in `partial(with_retries, send)`, takes the parameters of the function that it is named for.
    named_for = getattr(bound, "__wrapped__", None)
    is_general = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in left)
    if named_for and is_general and unwrapped(named_for) is not unwrapped(bound.func):
        return [each for each in _open_parameters(named_for) if each.name not in bound.keywords]
    return left


class Parameters:
    """A function's parameters, with their types resolved."""

    def __init__(self, function: Callable[..., Any]) -> None:
        target = unwrapped(function)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise DefinitionError("It is a generator. Return the result instead of yielding it.")
        self.all = _open_parameters(function)
        self.is_method = bool(self.all) and self.all[0].name == "self" and inspect.isfunction(function)
        del self.all[: self.is_method]
        self.hints = {parameter.name: _resolve(parameter, target) for parameter in self.all}
        self.given = [parameter for parameter in self.all if not _is_context(self.hints[parameter.name])]

    def bind(self, values: dict[str, Any], context: Context) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for a call. A parameter that is not in `values` gets the context."""
        args = [values.get(p.name, context) for p in self.all if p.kind is p.POSITIONAL_ONLY]
        return args, {p.name: values.get(p.name, context) for p in self.all if p.kind is not p.POSITIONAL_ONLY}


def _is_context(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    return origin is Context or (origin not in (list, dict) and any(map(_is_context, typing.get_args(hint))))


def _resolve(parameter: inspect.Parameter, target: Any) -> Any:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise DefinitionError(f"It takes `{parameter}`. Name each parameter, or use Tool.from_schema.")
    if parameter.annotation is parameter.empty:
        if parameter.name == "ctx":
            raise DefinitionError("Without a type, `ctx` would be set by the model. Annotate it: `ctx: Context`.")
        return Any
    # Resolve one parameter at a time, so that a return type imported only for type checkers causes no error.
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    module = getattr(target, "__globals__", None) or vars(sys.modules[target.__module__])
    try:
        return typing.get_type_hints(holder, module, _local_names(target), include_extras=True)["hint"]
    except NameError as error:
        raise DefinitionError(f"The type of `{parameter.name}` cannot be found at run time: {error}.") from None


def _local_names(target: Any) -> dict[str, Any]:
    """Postponed annotations may name classes that are local to the function in which the tool is defined."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        if getattr(target, "__qualname__", "").startswith(f"{frame.f_code.co_qualname}."):
            names = dict(frame.f_locals) | names
        frame = frame.f_back
    return names


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The tool's description, and each parameter's."""
    text = inspect.getdoc(unwrapped(function)) or ""
    text = _CHINESE_COLON.sub(r"\1: ", _CHINESE_HEADING.sub("Args:", text))
    notes = {p.arg_name: p.description.strip() for p in docstring_parser.parse(text).params if p.description}
    return (_ARGS_SECTION.sub("", text) if notes else text).strip(), notes


class TypedInput:
    """The schema of a function's parameters, and the conversion of JSON to their types."""

    def __init__(self, parameters: Parameters, notes: dict[str, str]) -> None:
        import pydantic

        # Fields get neutral names, since a parameter may be called `json` or `copy`, as pydantic's methods are.
        self._names = {f"p{n}": parameter.name for n, parameter in enumerate(parameters.given)}
        fields: dict[str, Any] = {}
        for field, parameter in zip(self._names, parameters.given, strict=True):
            hint = parameters.hints[parameter.name]
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = Annotated[hint, pydantic.Field(alias=parameter.name)], default
            if note := next((m for m in getattr(hint, "__metadata__", ()) if isinstance(m, str)), None):
                notes = notes | {parameter.name: note}
        try:
            self._model = pydantic.create_model("Input", **fields)
            self.schema: Json = self._model.model_json_schema()
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            cause = error.message.split(". ")[0]
            raise DefinitionError(f"A parameter has a type that JSON cannot express: {cause}.") from None
        self.has_validators = bool(
            re.search(r"'type': 'function-|'post_init'", str(self._model.__pydantic_core_schema__))
        )
        for name, part in self.schema["properties"].items():
            if name in notes:
                part.setdefault("description", notes[name])
        for _, part in list(subschemas(self.schema)):
            if isinstance(part, dict):
                part.pop("title", None)
                # pydantic would silently drop an unknown key, and the model would think that it was used.
                if "properties" in part:
                    part.setdefault("additionalProperties", False)

    def aliases(self, fields: Collection[str]) -> set[str]:
        """The names under which the model sends these fields of the nested models."""
        by_name = self._model.model_json_schema(by_alias=False).get("$defs", {})
        return {
            alias
            for key, part in self.schema.get("$defs", {}).items()
            for alias, name in zip(part.get("properties", ()), by_name[key].get("properties", ()), strict=True)
            if name in fields
        }

    def convert(self, data: Json) -> dict[str, Any]:
        import pydantic

        try:
            converted = self._model.model_validate_json(to_json(data))
            values = {name: getattr(converted, field) for field, name in self._names.items()}
            # For `Iterable`, pydantic gives an iterator, which a guard or a first attempt would use up.
            return {name: list(value) if isinstance(value, Iterator) else value for name, value in values.items()}
        except pydantic.ValidationError as error:
            raise InvalidInput(problems_of(error)) from None


def problems_of(error: "pydantic.ValidationError") -> Problems:
    # The application's own validators write some of these messages.
    return [(found["loc"], scrub(found["msg"])) for found in error.errors(include_url=False, include_input=False)]
