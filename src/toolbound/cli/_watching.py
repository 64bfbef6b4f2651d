"""Shows a run as it happens: the model's text on one stream, and everything else on another."""

import logging
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, TextIO

from toolbound._core.events import Retrying, RoundFinished, TextDelta, ToolFinished, ToolStarted
from toolbound._core.state import State
from toolbound._core.text import printable, printable_json, shorten, text_of
from toolbound._core.values import Call, Json
from toolbound._runtime.masking import masked
from toolbound._runtime.run import Event, Run
from toolbound._runtime.streams import AsyncStream
from toolbound._tools.context import Context
from toolbound._tools.guard import DOUBTS
from toolbound.cli._terminal import Part, console, counted, say

if TYPE_CHECKING:
    from rich.status import Status

OUTCOME_STYLES = {"ok": "green", "failed": "red", "unknown": "bold red"}


class Watcher(logging.Handler):
    """`answers` is None when the model's text is not to be shown."""

    def __init__(self, answers: TextIO | None, activity: TextIO) -> None:
        super().__init__(logging.INFO)
        self._answers = answers
        self._activity = activity
        self._state: State
        self._mid_line = False
        self._started: set[str] = set()
        self._notes: list[Part] = []
        self._spinner: Status | None = None
        logger = logging.getLogger("toolbound")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False

    async def watch(self, stream: AsyncStream) -> Run:
        try:
            async with stream:
                self._state = stream._loop.state
                self._spin()
                async for event in stream:
                    self._show(event)
                    self._show_notes()
        finally:
            self._show_notes()
            self._clear()
            # Also after Ctrl-C, when it matters most to know which writes were made.
            if stream._has_ended:
                self._sum_up(stream.run)
        return stream.run

    def _show(self, event: Event) -> None:
        match event:
            case TextDelta(text) if self._answers:
                self._stop_spinning()
                print(printable(text, keep="\n\t"), end="", file=self._answers, flush=True)
                self._mid_line = not text.endswith("\n")
            case ToolStarted(call):
                self._started.add(call.id)
                self._say(("→ ", "cyan"), *self._named(call, 160))
                self._spin()
            case ToolFinished(call):
                self._finished(call)
                self._spin()
            case Retrying(cause):
                self._say(("↻ starting this reply again: ", "yellow"), cause)
                self._spin()
            case RoundFinished():
                self._clear()

    def _named(self, call: Call, width: int = sys.maxsize) -> list[Part]:
        return [(call.name, "bold"), " ", shorten(printable_json(masked(self._state, call).input), width)]

    def _finished(self, call: Call) -> None:
        self._started.discard(call.id)
        name = [(call.name, "bold")] if call.attempts else self._named(call, 160)
        style = OUTCOME_STYLES.get(call.outcome, "yellow")
        tries = f", {call.attempts} attempts" if call.attempts > 1 else ""
        took = f" ({call.seconds:.2f} s{tries})" if call.attempts else ""
        result = shorten(" ".join(text_of(masked(self._state, call).result).split()), 200)
        mark = "✓ " if call.outcome == "ok" else "✗ "
        self._say((mark, style), *name, " ", (f"[{call.outcome}]", style), (f"{took} {result}", "dim"))

    def _sum_up(self, run: Run) -> None:
        for call in run.calls:
            if call.id in self._started:
                self._finished(call)
        totals = [
            counted(run.rounds, "round"),
            counted(len(run.calls), "call"),
            counted(run.usage.total_tokens, "token"),
        ]
        if run.reason:
            self._say(("stopped: ", "bold yellow"), run._explain())
        self._say((f"{run.status} · {' · '.join(totals)}", "dim"))

    async def ask(self, context: Context, call: Call) -> bool:
        """An approver that asks at the terminal. It blocks the event loop, so that Ctrl-C reaches `input`."""
        self._say(("? ", "bold yellow"), *self._named(call))
        self._say(f"  This needs approval: {DOUBTS[str(call.reason)]}.")
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return read_line("  Run it? [y/N] ").strip().lower() in ("y", "yes", "是")
        except EOFError:
            return False
        finally:
            signal.signal(signal.SIGINT, handler)

    def emit(self, record: logging.LogRecord) -> None:
        """Of the log, keep what the events do not tell. A record comes just ahead of the event that it is about."""
        if record.exc_text:
            self._notes.append((f"{vars(record)['tool']} raised an exception, which the model does not see:", "red"))
            self._notes.extend((line, "dim") for line in record.exc_text.split("\n"))
        elif vars(record).get("event") in ("undeclared", "repeat", "adjusted", "repair"):
            self._notes.append((f"note: {record.getMessage().partition(': run_id=')[0]}", "dim"))

    def _show_notes(self) -> None:
        while self._notes:
            self._say(self._notes.pop(0))

    def _say(self, *parts: Part) -> None:
        self._clear()
        say(*parts, file=self._activity)

    def _spin(self) -> None:
        if self._activity.isatty() and not self._spinner:
            self._spinner = console(self._activity).status("working")
            self._spinner.start()

    def _stop_spinning(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None

    def _clear(self) -> None:
        self._stop_spinning()
        if self._mid_line:
            print(file=self._answers, flush=True)
            self._mid_line = False


def read_line(prompt: str) -> str:
    """Standard output may be a pipe that takes the answer, so the prompt goes to standard error."""
    print(prompt, end="", file=sys.stderr, flush=True)
    echoed = False
    try:
        line = input()
        echoed = sys.stdin.isatty()
        return line
    finally:
        if not echoed:
            print(file=sys.stderr)


def summary(run: Run) -> Json:
    return {
        "id": run.id,
        "status": run.status,
        "reason": run.reason,
        "text": run.text if run.status == "answered" else None,
        "last_text": run.last_text,
        "rounds": run.rounds,
        "usage": asdict(run.usage),
        "calls": [asdict(masked(run._state, call)) for call in run.calls],
        "error": asdict(run.error) if run.error else None,
    }
