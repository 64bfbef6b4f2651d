"""What a tool knows of the run that calls it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from toolbound._core.state import State
from toolbound._core.text import digest, shorten, whole_characters
from toolbound._core.values import Call, Caller, Json, within_tenant

Deps = TypeVar("Deps", default=Any)
_LONGEST_PROGRESS = 2000
# The attribute that holds the progress callback. It is not a field, so `asdict` and the constructor do not show it.
_REPORT = "_report"
_AFTER_UNTRUSTED, _PREPARED, _ANSWER = "_is_after_untrusted", "_prepared", "_answer"


@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """Tells a tool about the run that calls it. To receive it, give the tool a parameter of this type.

    The model cannot see or set that parameter. Hooks such as `authorize` and `approver` receive a context too.

    Attributes:
        caller: The `Caller` for whom the run acts.
        deps: What you passed as `run(deps=…)`. Write `Context[Services]` to give it a type.
        run_id: The run's id.
        call_id: The call's id.
        idempotency_key: A key that is the same for every attempt at this call, in any process, and differs for every
            other call. Pass it to a service that can ignore repeated requests.
    """

    caller: Caller | None = None
    deps: Deps = field(default=None, repr=False)  # type: ignore[assignment]
    run_id: str = ""
    call_id: str = ""
    idempotency_key: str = ""

    def progress(self, text: str) -> None:
        """Report how far the call has got. Call it from any thread, and do not await it.

        The stream and `on_event` receive a `ToolProgress`. The report is not stored, and the model does not see it.

        Args:
            text: The report, such as `"3 of 10"`. It is cut to 2,000 characters.
        """
        if report := vars(self).get(_REPORT):
            report(shorten(whole_characters(str(text)), _LONGEST_PROGRESS))

    def __getstate__(self) -> dict[str, Any]:
        # A tool may pickle its context for another process. The progress callback cannot go with it, and credentials
        # must not.
        return {key: value for key, value in vars(self).items() if key not in (_REPORT, _PREPARED)}


def context_of(state: State, deps: object, call: Call | None, report: Callable[[str], None] | None = None) -> Context:
    call_id, key = (call.id, digest(*within_tenant(state.settings.caller, state.id, call.id))) if call else ("", "")
    context = Context(caller=state.settings.caller, deps=deps, run_id=state.id, call_id=call_id, idempotency_key=key)
    vars(context)[_REPORT] = report
    return context


def note_untrusted(context: Context) -> None:
    vars(context)[_AFTER_UNTRUSTED] = True


def is_after_untrusted(context: Context) -> bool:
    """Whether the model had read untrusted content when it asked for this write."""
    return _AFTER_UNTRUSTED in vars(context)


def note_prepared(context: Context, value: object) -> None:
    vars(context)[_PREPARED] = value


def prepared(context: Context) -> Any:
    """What the tool's `prepare` has given for this call. Outside a run it is None."""
    return vars(context).get(_PREPARED)


class Answer(NamedTuple):
    """What became of a tool's `Question`."""

    resume: Any
    content: Json | None
    is_declined: bool


def allow_questions(context: Context, answer: Answer | None) -> None:
    vars(context)[_ANSWER] = answer


def can_ask(context: Context) -> bool:
    return _ANSWER in vars(context)


def answer_to_question(context: Context) -> Answer | None:
    answer: Answer | None = vars(context).get(_ANSWER)
    return answer
