"""A tool: a function, what the model is told about it, and the rules under which it runs."""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, Concatenate, Generic, Self, Unpack, overload

from typing_extensions import ParamSpec, TypeVar

from toolbound._core.errors import DefinitionError
from toolbound._core.values import Json
from toolbound._tools.sdk import handler_for, is_sdk_tool
from toolbound._tools.spec import Spec, ToolOptions

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Q = ParamSpec("Q", default=...)


class Tool(Generic[P, R]):
    """A function that the model can call. Make one with `@tool` or `Tool.from_schema`.

    You can still call it like the original function. That skips validation and the guard.

    Attributes:
        name: The name by which the model calls it.
        definition: The definition that is sent to the API.
    """

    def __init__(self, spec: Spec) -> None:
        update_wrapper(self, spec.function, updated=())
        self._spec = spec
        self.name: str = spec.name
        self.definition: Json = spec.definition

    @classmethod
    def from_schema(
        cls, definition: Mapping[str, Any], handler: Callable[P, R], **options: Unpack[ToolOptions]
    ) -> "Tool[P, R]":
        """Make a tool from a hand-written definition, or from one that Anthropic defines, such as `bash_20250124`.

        `multipleOf` is exact in decimals. A `$ref` must point inside the schema, since nothing is fetched. Patterns are
        ECMA-262: the digit and word classes are ASCII, and `$` is the very end. A call is refused if its patterns take
        over a quarter of a second. Anthropic's own tools have no published schema: to validate their input, add an
        `input_schema`, which is not sent.

        Args:
            definition: The tool in the API's form, usually with `name`, `description` and `input_schema`.
            handler: The function to run. It receives the validated input as one dict, and a `Context` if it has a
                parameter of that type.
            **options: The options of `tool`.
        """
        if not isinstance(definition, Mapping):
            raise DefinitionError("Tool.from_schema takes the definition first, and then the handler.")
        return cls(Spec(handler, dict(definition), options))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._spec.function(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """`@tool` on a method gives each instance a tool of its own."""
        if instance is None or not self._spec.is_unbound:
            return self
        return update_wrapper(
            Tool(self._spec.bound_to(instance)), self._spec.function.__get__(instance, owner), updated=()
        )

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def spec_of(tool: Tool) -> Spec:
    return tool._spec  # noqa: SLF001 (the way in for the rest of toolbound)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Turn a sync or async function into a tool. Write `@tool`, or `@tool(effect="read")` to give options.

    The input schema comes from the type hints, and the description from the docstring. A definition that the API would
    reject raises `DefinitionError`.

    Args:
        function: The function, or a tool that was made with the SDK's `@beta_tool`. Methods and `functools.partial`
            work too, and the model does not see bound arguments. A docstring's `Args:` or `参数：` section describes
            the parameters.
        name: The name that the model sees. By default, the function's name.
        description: What the model is told about the tool. By default, the function's docstring.
        effect: What the tool does to the outside world. A `"read"` changes nothing, so reads run in parallel and are
            retried. A `"write"`, the default, runs alone, in the reply's order, and is never retried. An `"idempotent"`
            tool is a write that is safe to retry under the same `ctx.idempotency_key`.
        timeout: The seconds allowed for one attempt, 30 by default. After that an async tool is cancelled. A sync tool
            is abandoned, and its thread keeps running. A timeout above `Limits.seconds` logs a warning.
        retries: How many more attempts follow a timeout, a `TransientError` or an exception in `retry_on`. The default
            is 2. It does not apply to a `"write"`.
        retry_on: More exception classes to treat as temporary failures. By default, none.
        visible: A function `(ctx)` that returns whether this caller has the tool. If not, or if it raises, the model is
            not told about the tool. It is called when a run starts or resumes. By default everyone has the tool.
        scopes: The scopes that the caller needs, all of them. By default, none.
        authorize: A sync or async function `(ctx, args)` that returns whether this call may run. `args` is the
            validated input, with defaults filled in. If it raises `PermissionDenied`, the model gets the message. By
            default every call may run.
        rate: How often one caller may call the tool, such as `"10/minute"`. By default there is no limit. A call counts
            when it starts, which is after any approval. Tools with the same name and rate share a count.
        approval: When a call needs approval. `None`, the default, asks only for a write that is in doubt. `True` always
            asks. A sync or async function `(ctx, args)` asks when it returns true, and also when a write is in doubt.
            `False` never asks, except past a cap and in a run that was restored from a backup.
        trust: When this write may run without approval despite untrusted content. It waives no other reason. `True`
            means always, and a sync or async function `(ctx, args)` decides for each call. A list of arguments means
            that each of their values must stand, whole, in the user's own words or in a trusted result that was not
            looked up by that value. By default, never.
        caps: A list of `Cap`. A write that would pass one needs approval. By default, none.
        reconcile: A sync or async function `(ctx, args)` that looks a write up at its destination when its outcome is
            unknown. It returns the result if the write was made, and raises `ToolError` if it surely was not. A false
            result such as `None` or `[]`, and any other exception, such as `TransientError`, leave it unknown. It is
            asked before the model is told, but never while the tool's thread is still at work. It is asked again when
            that thread ends, the run is resumed, the next run starts, or the write would make a call wait. The service
            and the workers keep asking, with backoff.
        untrusted: Whether the results may contain text by an attacker, as a web page may. Once the model has read such
            a result, writes need approval. The default is `False`.
        sensitive: The names of fields to mask in logs and other displays, besides the usual ones such as `password`. By
            default, none. They match at any depth, in any case, and with or without `_`.
        external: If true, the function never runs, and the call waits until `agent.respond` gives its result. It needs
            a journal. Over HTTP only an operator may give the result, and with `"caller"` the run's owner may too. The
            default is `False`. Neighbouring reads are handed out together, and a write alone and at most once.
        polling: If true, getting the same result many times does not count towards `Limits.repeats`. The default is
            `False`.
        max_result_chars: Of a longer result the model gets a sample, and can query the rest with `read_result`. The
            default is 50,000. Up to 20 million characters are kept. An iterator is read for at most 250,000 items, and
            for 3 seconds or a tenth of `timeout`. Past these the model is told that the result is incomplete.
        strict: Whether to use the API's strict mode. Schema rules that this mode lacks move into the description, and
            toolbound still enforces them. The default is `False`.
        defer_loading: With the agent's `search`, `False` keeps the tool in every request. Otherwise it is sent to the
            API unchanged, and `True` needs a search tool.
        allowed_callers: Sent to the API unchanged, if given. The model's code gets each result whole, up to 8 million
            characters, and results that it awaits together must fit one request. Once it has ended, results that total
            over 250,000 characters are shortened in later requests.
        cache_control: Sent to the API unchanged, if given.
        eager_input_streaming: Sent to the API unchanged, if given.
        input_examples: Sent to the API unchanged, if given. Each must fit the schema.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        raise DefinitionError(f"Tool `{function.name}`: It is a tool already. Give all options to one `@tool`.")
    if is_sdk_tool(function):
        return Tool(Spec(handler_for(function), dict(function.to_dict()), options))  # type: ignore[attr-defined]
    return Tool(Spec(function, None, options))
