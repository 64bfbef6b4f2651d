"""The small immutable values that cross the public API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

from toolbound._core.errors import DefinitionError
from toolbound._core.money import as_dollars

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Json]
Effect: TypeAlias = Literal["read", "idempotent", "write"]
Outcome: TypeAlias = Literal["ok", "invalid", "denied", "failed", "unknown", "not_run", "pending"]
Status: TypeAlias = Literal["answered", "stopped", "waiting", "running"]
Reason: TypeAlias = Literal[
    "max_rounds",
    "unverified",
    "deadline",
    "budget",
    "repeating",
    "truncated",
    "refused",
    "empty",
    "tool_required",
    "tool_failed",
    "api_error",
    "protocol",
    "cancelled",
]

_LONGEST_WAIT = 100 * 365 * 86_400
_MOST_TOKENS = 10**9


def names(value: Iterable[str] | None) -> frozenset[str]:
    """A set of names. A lone string is one name, not its letters."""
    return frozenset([value] if isinstance(value, str) else value or ())


def require_number(name: str, value: object, *, whole: bool = True, zero: bool = False) -> None:
    """Refuse a setting that is not a positive number."""
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not is_number or not (value > 0 or (zero and value == 0)):  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise DefinitionError(f"{name} must be {kind} {'from' if zero else 'above'} 0, not {value!r}.")


@dataclass(frozen=True, init=False)
class Caller:
    """The user for whom a run acts. Your application authenticates the user, and toolbound trusts it.

    Attributes:
        id: The user's id, as printable text.
        scopes: The user's permissions. A tool's `scopes` are checked against them.
        tenant: The customer or organization that the user belongs to. The same id in two tenants is two callers.
    """

    id: str
    scopes: frozenset[str]
    tenant: str | None = None

    def __init__(self, id: str, scopes: Iterable[str] = (), tenant: str | None = None) -> None:
        if not isinstance(id, str) or not id or not id.isprintable():
            raise DefinitionError(f"A caller's id must be printable text, not {id!r}.")
        if tenant is not None and (not isinstance(tenant, str) or not tenant or not tenant.isprintable()):
            raise DefinitionError(f"A caller's tenant must be printable text, not {tenant!r}.")
        object.__setattr__(self, "id", id)
        object.__setattr__(self, "tenant", tenant)
        object.__setattr__(self, "scopes", names(scopes))
        if not all(isinstance(scope, str) and scope.isprintable() for scope in self.scopes):
            raise DefinitionError(f"A caller's scopes must be printable text, not {scopes!r}.")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of one run. A run that reaches a limit stops with a `reason`, and does not raise.

    Attributes:
        rounds: The most replies from the model. The calls in the last reply are not run, because the model could not
            read their results. The run stops as `max_rounds`. A reply that only brings the next calls of the model's
            code is in `run.rounds`, but does not count here. A run may have 500 such replies, or `rounds` if that is
            more, and 1,000 calls from code, or `rounds * calls_per_round`. Past either it stops as `max_rounds` too.
        seconds: The most working time. Waiting for an approval does not count. The run stops as `deadline`. A write
            that is still running then is `unknown`, and continues until its own timeout.
        tokens: The most input, cached and output tokens in total, checked after each reply. The run stops as `budget`.
        cost: The most US dollars, checked after each reply and kept as a `Decimal`. The model needs a known price. The
            run stops as `budget`.
        repeats: The most rounds in which the same call may give the same result. The model is warned from the second
            time, and past the limit the run stops as `repeating`. A successful write resets the count. A tool with
            `polling=True` is exempt, and so are the calls of the model's code.
        calls_per_round: The most calls in one reply. Further calls are not run. Of the calls that the reply's code
            makes, only writes and sub-agents count.
        parallel: The most reads that run at the same time.
        context: The number of tokens in a request above which the history is compacted. `None` means near the model's
            context window.
        wait: The most seconds that a call may wait for an approval or an external result. Then the call expires. `None`
            waits for ever.
        wrap_up: Whether to use the last round to ask for a closing message, with `tool_choice: none`. The run still
            stops as `max_rounds`, and the message is in `run.last_text`.
    """

    rounds: int = 20
    seconds: float = 900
    tokens: int | None = None
    repeats: int = 2
    calls_per_round: int = 64
    parallel: int = 8
    wrap_up: bool = False
    context: int | None = None
    wait: float | None = None
    cost: Decimal | float | None = None

    def __post_init__(self) -> None:
        for name in ("rounds", "repeats", "calls_per_round", "parallel"):
            require_number(f"Limits.{name}", getattr(self, name))
        require_number("Limits.seconds", self.seconds, whole=False)
        if self.seconds == float("inf"):
            raise DefinitionError("Limits.seconds must be finite: every run has a deadline.")
        if self.wait is not None:
            require_number("Limits.wait", self.wait, whole=False)
            if self.wait > _LONGEST_WAIT:
                raise DefinitionError("Limits.wait must be under 100 years. None waits for ever.")
        for name in ("tokens", "context"):
            if getattr(self, name) is not None:
                require_number(f"Limits.{name}", getattr(self, name))
        if self.cost is not None:
            object.__setattr__(self, "cost", as_dollars("Limits.cost", self.cost, zero=False))


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, under the API's names. You can add two with `+`.

    Attributes:
        input_tokens: Input tokens that were neither read from the cache nor written to it.
        output_tokens: Tokens that the model wrote.
        cache_creation_input_tokens: Input tokens that were written to the cache.
        cache_read_input_tokens: Input tokens that were read from the cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """The sum of the four counts."""
        cached = self.cache_creation_input_tokens + self.cache_read_input_tokens
        return self.input_tokens + cached + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_creation_input_tokens + other.cache_creation_input_tokens,
            self.cache_read_input_tokens + other.cache_read_input_tokens,
        )


COUNTS = tuple(field.name for field in fields(Usage))
_counts_of = attrgetter(*COUNTS)


def is_count(value: object) -> bool:
    """Whether this could be a count from one reply. A gateway may send anything, such as an unsigned -1."""
    return type(value) is int and 0 <= value <= _MOST_TOKENS


def _usage_of(counts: Iterable[Any]) -> Usage:
    return Usage(*[count if is_count(count) else 0 for count in counts])


def credible(usage: Usage) -> Usage:
    """One entry's usage, with 0 for a count that cannot be true. Earlier releases stored such counts."""
    counts = _counts_of(usage)
    return usage if min(counts) >= 0 and max(counts) <= _MOST_TOKENS else _usage_of(counts)


def read_usage(usage: Mapping[str, object]) -> Usage:
    total = _usage_of(map(usage.get, COUNTS))
    # The API leaves a compaction's tokens out of the reply's own counts.
    iterations = usage.get("iterations")
    for part in iterations if isinstance(iterations, list) else ():
        if isinstance(part, dict) and part.get("type") == "compaction":
            total += _usage_of(map(part.get, COUNTS))
    return total


@dataclass(frozen=True, slots=True)
class Call:
    """One request by the model to use a tool, and what came of it.

    Attributes:
        id: The call's id. Pass it to `approve`, `deny`, `respond` or `settle`.
        name: The tool's name.
        input: The input as the model sent it, or as an approver edited it.
        outcome: `"ok"`; `"failed"` if the tool ran and failed; `"unknown"` if a write may or may not have happened;
            `"invalid"` if the tool's name or input was wrong; `"denied"` if the call was not allowed; `"not_run"` if it
            was skipped; or `"pending"` if it has no outcome yet.
        reason: A stable code that says why the outcome is not `"ok"`, or why the call waits. A call that ran has
            `tool_error`, `permission_denied`, `quota_exceeded`, `transient`, `timeout`, `deadline`, `interrupted`,
            `exception` or `settled`. An invalid one has `unknown_tool`, `invalid_input`, `invalid_json` or
            `duplicate_id`. One that was not run has `truncated`, `unfinished`, `too_many_calls`, `earlier_failed`,
            `earlier_denied`, `earlier_unknown`, `superseded`, `hung`, `tool_required`, `tool_choice_none`, or the
            reason why the run stopped. The guide to the guard lists the reasons to deny a call or make it wait.
        result: The content that the model was given.
        attempts: How many times the function was started.
        seconds: How long the call took.
        asked: The input that the model sent, if an approver edited it.
        arguments: For a call that needs approval, every value that its function will get, as JSON: the input, with
            defaults filled in and validators applied. Show these to the approver.
        cause: Why the call waits again after an approval, such as an edit that `authorize` refused.
        reasons: Every reason why the call waits, the most serious first. An approval covers these, and no later one.
        caps: For a call that waits, a dict for each `Cap` of its tool: its `limit`, `of`, `per` and `window`, what is
            `used`, this call's `amount`, whether it `is_passed`, and the newest `runs` that used it, each with its
            `id` and `amount`. Amounts are text. The runs may be those of the tenant's other callers.
        sources: For a call that waits after untrusted content, a dict for each value that its tool's `trust` lists:
            the `argument`, its `origin`, and the `tool` whose result has it. The origins `"user"`, `"result"`,
            `"approver"` and `"default"` count as sources, and `"untrusted"` and `"unknown"` do not.
        question: If the call waits because its MCP server has asked something: the `message`, and the `schema` of the
            answer or a `url` to visit. Give the answer with `respond`.
        cut: Whether the model got only a part of the result. `Run.full_result` has the whole.
    """

    id: str
    name: str
    input: Json
    outcome: Outcome = "pending"
    reason: str | None = None
    result: Content | None = None
    attempts: int = 0
    seconds: float = 0.0
    asked: Json | None = None
    arguments: Json | None = field(default=None, compare=False)
    cause: str | None = None
    reasons: tuple[str, ...] = field(default=(), compare=False)
    caps: tuple[Json, ...] = field(default=(), compare=False, repr=False)
    sources: tuple[Json, ...] = field(default=(), compare=False, repr=False)
    cut: bool = field(default=False, compare=False)
    question: Json | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Failure:
    """The details of the error that stopped a run. It is a value in `run.error`, not an exception.

    Attributes:
        type: The API's `error.type`, or one of toolbound's codes, such as `"connection_error"`. `setup_error` means
            that the caller's prompt, context or forced tool was missing, `check_error` that a function in `check`
            failed, and `worker_error` that no process could continue the run.
        message: What went wrong.
        status: The HTTP status, if there was a response.
        request_id: The API's id for the request, if it sent one.
        attempts: How many times the request was sent, if a failed request stopped the run.
    """

    type: str
    message: str
    status: int | None = None
    request_id: str | None = None
    attempts: int = field(default=0, compare=False, repr=False)

    def __str__(self) -> str:
        status = f"{self.status} " if self.status else ""
        request = f" (request {self.request_id})" if self.request_id else ""
        return f"{status}{self.type}: {self.message}{request}"


class Identity(NamedTuple):
    """A caller without its scopes, which can change. A run that has no caller has neither an id nor a tenant."""

    id: str | None = None
    tenant: str | None = None

    @classmethod
    def of(cls, caller: Caller | None) -> "Identity":
        return cls(caller.id, caller.tenant) if caller else cls()

    @property
    def label(self) -> str | None:
        """A name for display. Two identities can have the same label, so never compare labels."""
        return f"{self.id} of {self.tenant}" if self.tenant else self.id


def within_tenant(caller: Caller | None, *parts: str) -> tuple[str, ...]:
    """Add the caller's tenant to the parts of a key. Without a tenant the key is unchanged, so old keys still match."""
    return (*parts, caller.tenant) if caller and caller.tenant else parts
