"""Shows a run as it happens: the model's text on one stream, and everything else on another."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

from toolbound import Event, Run
from toolbound._audit.endings import explain
from toolbound._audit.masking import Masker, masked
from toolbound._audit.reasons import in_words
from toolbound._audit.timeline import overview
from toolbound._audit.verify import settlers
from toolbound._core import money
from toolbound._core.events import (
    Compacted,
    Retrying,
    RoundFinished,
    TextDelta,
    ToolFinished,
    ToolProgress,
    ToolStarted,
)
from toolbound._core.state import State
from toolbound._core.text import counted, printable, printable_json, shorten, text_of
from toolbound._core.values import Call
from toolbound._runtime import EventReader, Start
from toolbound.cli._next_steps import next_steps, open_ends
from toolbound.cli._terminal import Part, console, print_json, say

if TYPE_CHECKING:
    from rich.status import Status

OUTCOME_STYLES = {"ok": "green", "failed": "red", "unknown": "bold red"}
# When the output is not a terminal, a call prints this many progress lines, and then one line per interval.
_FREE_REPORTS, _REPORT_SECONDS = 10, 2.0


def mark_of(waiting: Call) -> Part:
    return "? ", "bold red" if "over_cap" in waiting.reasons else "bold yellow"


class Watcher(logging.Handler):
    """With `as_json`, `answers` gets each run as one line of JSON in place of the model's text.

    `is_stored` says that the runs are in a journal in which `toolbound runs` will find them.

    Attributes:
        state: The run that is being watched.
        task: The task that watches it, which Ctrl-C cancels.
    """

    def __init__(
        self, answers: TextIO, activity: TextIO, *, as_json: bool = False, verify: bool = False, is_stored: bool = False
    ) -> None:
        super().__init__(logging.INFO)
        self.state: State
        self.task: asyncio.Task[Any] | None = None
        self._as_json, self._verify, self._is_stored = as_json, verify, is_stored
        self._said_something = False
        self._answers = answers
        self._activity = activity
        self._run: Run | None = None
        self._mid_line = False
        # A file or a pipe cannot take text back, so it gets a reply only once that can no longer be withdrawn.
        self._draft: list[str] = []
        self._is_draft_whole = False
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._reports: Counter[str] = Counter()
        self._reported_at: dict[str, float] = {}
        self._notes: list[Part] = []
        self._spinner: Status | None = None
        logger = logging.getLogger("toolbound")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False

    async def watch(self, start: Start, if_waiting: Callable[[], Awaitable[None]] | None = None) -> Run:
        """Follow a run, and sum it up once. `if_waiting` may `follow` it further first."""
        self.task = asyncio.current_task()
        self._ended.clear()
        try:
            await self.follow(start)
            if if_waiting and self.state.ended.status == "waiting":
                await if_waiting()
        finally:
            # Sum up after Ctrl-C too, when it matters most to know which writes were made.
            if self._run:
                self._sum_up(self._run)
        assert self._run
        return self._run

    async def follow(self, start: Start) -> None:
        """Show a run until it ends or waits."""
        reader, self._run, self._said_something = EventReader(start), None, False
        try:
            # The run may have to wait for its turn in its conversation.
            self._spin()
            await reader.open()
            self.state = reader.job.state
            try:
                self._show_expired()
                await self._show_events(reader)
            finally:
                await reader.job.stop()
        finally:
            self._print_draft()
            self._show_notes()
            self._clear()
            if reader.has_ended and not reader.job.task.cancelled():
                self._run = reader.job.task.result()

    def ends_as(self, state: State) -> None:
        """The run has been changed in the journal, and is not followed any further."""
        self.state, self._run = state, Run(state)

    def _show_expired(self) -> None:
        """A call expires while no process works on its run, so no event tells of it."""
        for _, call in self.state.every_call():
            if call.reason == "expired" and call.id not in self._ended:
                self._finished(call)
        self._spin()

    async def _show_events(self, reader: EventReader) -> None:
        try:
            while event := await reader.next():
                self._show(event)
                self._show_notes()
        except asyncio.CancelledError:
            for call in self.state.calls.unanswered:
                if call.id in self.state.calls.writes:
                    warning = "Ctrl-C again abandons it, and its outcome is then unknown."
                    self.say((f"Waiting for {call.name} to finish. {warning}", "yellow"))
            raise

    def _show(self, event: Event) -> None:
        match event:
            case TextDelta(text) if not self._as_json:
                self._take_text(text)
            case ToolStarted(call):
                self._started.add(call.id)
                self.say(("→ ", "cyan"), *self._named(call))
                self._spin()
            case ToolProgress(call, text):
                self._progress(call, text)
            case ToolFinished(call):
                self._finished(call)
                self._spin()
            case Retrying(cause):
                self._draft.clear()
                self.say(("↻ starting this reply again: ", "yellow"), Masker(self.state).text(cause))
                self._spin()
            case Compacted(before, after, summary):
                how = "summarized" if summary else "shortened"
                self.say((f"… the history was {how}, from about {before:,} to {after:,} tokens", "dim"))
                self._spin()
            case RoundFinished(stop_reason):
                self._is_draft_whole = True
                if stop_reason in ("tool_use", "pause_turn", "compaction"):
                    self._print_draft()
                self._clear()

    def _take_text(self, text: str) -> None:
        if self._is_draft_whole:
            self._print_draft()
            self._clear()
        self._draft.append(text)
        if self._answers.isatty():
            self._print_draft()

    def _print_draft(self) -> None:
        if text := "".join(self._draft):
            self._stop_spinning()
            print(printable(text, keep="\n\t"), end="", file=self._answers, flush=True)
            self._said_something = True
            self._mid_line = not text.endswith("\n")
        self._draft.clear()
        self._is_draft_whole = False

    def _named(self, call: Call) -> list[Part]:
        shown = masked(self.state, call)
        edit = "" if shown.asked is None else f" (edited from {shorten(printable_json(shown.asked), 160)})"
        return [(call.name, "bold"), " ", shorten(printable_json(shown.input), 160), (edit, "dim")]

    def _progress(self, call: Call, text: str) -> None:
        if self._activity.isatty():
            self._spin(self._report(call, text))
            return
        self._reports[call.id] += 1
        since = time.monotonic() - self._reported_at.get(call.id, -math.inf)
        if self._reports[call.id] <= _FREE_REPORTS or since >= _REPORT_SECONDS:
            self._reported_at[call.id] = time.monotonic()
            self.say(f"… {self._report(call, text)}")

    def _report(self, call: Call, text: str) -> str:
        return f"{call.name}: {shorten(' '.join(Masker(self.state).text(text).split()), 200)}"

    def _finished(self, call: Call) -> None:
        self._started.discard(call.id)
        self._ended.add(call.id)
        name = [(call.name, "bold")] if call.attempts else self._named(call)
        style = OUTCOME_STYLES.get(call.outcome, "yellow")
        tries = f", {call.attempts} attempts" if call.attempts > 1 else ""
        took = f" ({call.seconds:.2f} s{tries})" if call.attempts else ""
        result = shorten(" ".join(text_of(masked(self.state, call).result).split()), 200)
        mark = "✓ " if call.outcome == "ok" else "✗ "
        by = settlers(self.state).get(call.id) if call.reason == "settled" else None
        outcome = f"{call.outcome}, settled by {by}" if by else call.outcome
        self.say((mark, style), *name, " ", (f"[{outcome}]", style), (f"{took} {result}", "dim"))

    def _sum_up(self, run: Run) -> None:
        for call in run.calls:
            # A call that has asked a question has started, and has no outcome to show.
            if call.id in self._started and (call.outcome != "pending" or call.id not in self.state.calls.questions):
                self._finished(call)
        totals = [
            counted(run.rounds, "round"),
            counted(len(run.calls), "call"),
            counted(run.usage.total_tokens, "token"),
            money.for_people(run.cost),
        ]
        if run.reason:
            self.say(("stopped: ", "bold yellow"), Masker(self.state).text(explain(self.state)))
        self.say((f"{run.status} · {' · '.join(totals)}", "dim"))
        for call in run.pending:
            why = "its tool has a question" if call.question else in_words(call.reasons)
            self.say(mark_of(call), *self._named(call), f" waits as {call.id}: {why}")
        for line in next_steps(self.state) if self._is_stored else ():
            self.say(line)
        masker, report = Masker(self.state), run.verify() if self._verify else None
        for check in () if report is None else report.checks:
            style = {"ok": "green", "note": "yellow", "failed": "bold red"}[check.status]
            self.say((f"  {check.status:<6} ", style), f"{check.name}: {check.message}")
        if self._as_json:
            checked = {} if report is None else {"verify": masker.text({"ok": report.ok} | asdict(report))}
            print_json(overview(self.state, masker) | open_ends(self.state) | checked, indent=None, file=self._answers)
        elif run.status == "answered" and not self._said_something:
            # No text was streamed, because the run had already ended or another process worked on it.
            print(printable(masker.text(run.text), keep="\n\t"), file=self._answers, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        """Keep the log records that the events do not cover. Each is shown after the event that it belongs to."""
        if record.exc_text:
            self._notes.append(
                (f"{vars(record).get('tool', 'A validator')} raised an exception, which the model does not see:", "red")
            )
            self._notes.extend((line, "dim") for line in record.exc_text.split("\n"))
        elif vars(record).get("event") in ("undeclared", "repeat", "adjusted", "rewritten", "repair", "deps"):
            self._notes.append((f"note: {record.getMessage().partition(': run_id=')[0]}", "dim"))

    def _show_notes(self) -> None:
        while self._notes:
            self.say(self._notes.pop(0))

    def say(self, *parts: Part) -> None:
        self._clear()
        say(*parts, file=self._activity)

    def _spin(self, text: str | None = None) -> None:
        if self._activity.isatty() and not self._spinner:
            self._spinner = console(self._activity).status("working")
            self._spinner.start()
        if self._spinner and text:
            from rich.text import Text

            # Rich would read a plain string as markup.
            self._spinner.update(Text(printable(text)))

    def _stop_spinning(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None

    def _clear(self) -> None:
        self._stop_spinning()
        if self._mid_line:
            print(file=self._answers, flush=True)
            self._mid_line = False
