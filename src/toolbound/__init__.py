"""Run Claude's tool calls safely in a Python backend."""

from toolbound._audit.verify import Check, Report
from toolbound._core.errors import (
    DefinitionError,
    JournalError,
    NoAnswer,
    PermissionDenied,
    QuotaExceeded,
    RunConflict,
    RunNotFound,
    ToolboundError,
    ToolError,
    TransientError,
)
from toolbound._core.events import (
    Compacted,
    Retrying,
    RoundFinished,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
    ToolProgress,
    ToolStarted,
)
from toolbound._core.values import Call, Caller, Failure, Limits, Usage
from toolbound._runtime.agents import Agent, AsyncAgent
from toolbound._runtime.rehearsal.comparing import Difference
from toolbound._runtime.rehearsal.report import Case, Rehearsal
from toolbound._runtime.run import Event, Finished, Run
from toolbound._runtime.stored import Conversation
from toolbound._runtime.streams import AsyncStream, Stream
from toolbound._tools.caps import Cap
from toolbound._tools.context import Context
from toolbound._tools.tool import Tool, tool
from toolbound.history._findings import InvalidHistory

__all__ = [
    "Agent",
    "AsyncAgent",
    "AsyncStream",
    "Call",
    "Caller",
    "Cap",
    "Case",
    "Check",
    "Compacted",
    "Context",
    "Conversation",
    "DefinitionError",
    "Difference",
    "Event",
    "Failure",
    "Finished",
    "InvalidHistory",
    "JournalError",
    "Limits",
    "NoAnswer",
    "PermissionDenied",
    "QuotaExceeded",
    "Rehearsal",
    "Report",
    "Retrying",
    "RoundFinished",
    "Run",
    "RunConflict",
    "RunNotFound",
    "Stream",
    "TextDelta",
    "ThinkingDelta",
    "Tool",
    "ToolError",
    "ToolFinished",
    "ToolProgress",
    "ToolStarted",
    "ToolboundError",
    "TransientError",
    "Usage",
    "tool",
]
