"""The exceptions. An expected ending of a run, such as a limit, is returned as a value and never raised."""

from collections.abc import Iterator
from contextlib import contextmanager


class ToolboundError(Exception):
    """The base class of every exception that toolbound defines."""


class NoAnswer(ToolboundError):
    """You read `run.text` or `run.output`, but the run has no final answer. The message says why."""


class DefinitionError(ToolboundError, ValueError):
    """A tool, an agent or a run is set up in a way that cannot work."""


class RunNotFound(ToolboundError, LookupError):
    """The journal holds no such run, or no such conversation."""


class RunConflict(ToolboundError):
    """The request does not fit the run's state or owner. For example, the call is already decided."""


class JournalError(ToolboundError):
    """The journal cannot be read or written."""


class ToolError(ToolboundError):
    """Raise this in a tool to tell the model why the call failed. The call is not retried.

    In a write, raise it only if nothing was changed.
    """


class TransientError(ToolError):
    """Raise this in a tool for a temporary failure.

    A read or an idempotent tool is retried. A write is not retried, and its outcome is `unknown`.
    """


class PermissionDenied(ToolError):
    """Raise this in a tool when the service behind it refuses the caller. The call is `denied`, and logs an alert."""


class QuotaExceeded(ToolError):
    """Raise this in a tool when the service behind it has no quota left.

    The call fails and logs an alert. Later calls of the tool in this run are denied.
    """


class PartialFailure(ToolError):
    """A failure that does not say whether anything was changed first. An exact repeat of the write is held."""


class Question(ToolError):
    """The tool has done nothing yet, and needs someone's answer. With nobody to ask, the call fails with the message.

    `question` has a `message`, and the `schema` of the answer or a `url` to visit. `resume` comes back with the answer.
    `has_begun` is the exception: the call is open at its destination, which may have acted.
    """

    def __init__(
        self, message: str, *, question: dict[str, object], resume: object = None, has_begun: bool = False
    ) -> None:
        super().__init__(message)
        self.has_begun = has_begun
        self.question, self.resume = {"message": "", "schema": None, "url": None} | question, resume


class IllegalEntry(ValueError):
    """An entry cannot follow those before it: the journal is corrupt, or toolbound has a bug."""


def message_of(error: BaseException) -> str:
    """`str(error)`, or "" if that raises. An exception's `__str__` is the application's code."""
    try:
        return str(error)
    except Exception:
        return ""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DefinitionError(
            f"This needs toolbound's `{extra}` extra, and {error.name or error} is missing. Install it."
        ) from None
