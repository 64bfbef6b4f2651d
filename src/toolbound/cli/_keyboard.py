"""Standard input: the questions of a chat, and the answers to what a run asks."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from toolbound._core.errors import DefinitionError
from toolbound._core.text import whole_characters
from toolbound.cli._terminal import say

_YES, _NO, _EDIT = ("y", "yes", "是"), ("n", "no", "否", ""), ("e", "edit", "改")
_REMEMBER = ("r", "remember", "记住")
_NOT_UTF8 = "The text is not UTF-8. Set the terminal to UTF-8, or save the file as UTF-8."


def yes_or_no(typed: str) -> bool | None:
    word = typed.strip().lower()
    return word in _YES if word and word in (*_YES, *_NO) else None


class Keyboard:
    def __init__(self) -> None:
        self._unread: str | None = None

    def questions(self) -> Iterator[str]:
        interactive = sys.stdin.isatty()
        if interactive:
            say(("Ask a question. Ctrl-D ends the chat.", "dim"), file=sys.stderr)
        while (line := self._read("> " if interactive else "")) is not None:
            if line.strip():
                yield readable(line.removeprefix("\ufeff").strip())

    def confirm(self, question: str, *, can_remember: bool) -> Literal["yes", "no", "edit", "remember"]:
        interactive = sys.stdin.isatty()
        choices = "y/N" + (", e to edit" if interactive else "") + (", r to remember" if can_remember else "")
        line = self._read(f"{question} [{choices}] ") or ""
        answer = line.strip().lower()
        if can_remember and answer in _REMEMBER:
            return "remember"
        # In a piped chat, a line that is not yes or no is the next question.
        if answer not in (*_YES, *_NO) and not interactive:
            self._unread = line
        return "yes" if answer in _YES else "edit" if answer in _EDIT and interactive else "no"

    def line(self, prompt: str) -> str:
        """Read one line. Returns "" at the end of the input."""
        return readable((self._read(prompt) or "").removeprefix("\ufeff").strip())

    def _read(self, prompt: str) -> str | None:
        """Standard output may be a pipe that takes the answer, so the prompt goes to standard error."""
        print(prompt, end="", file=sys.stderr, flush=True)
        line, self._unread = self._unread, None
        try:
            line = input() if line is None else line
        except EOFError:
            pass
        except UnicodeDecodeError:
            raise DefinitionError(_NOT_UTF8) from None
        finally:
            if prompt and (line is None or not sys.stdin.isatty()):
                print(file=sys.stderr)
        return line


@contextmanager
def interruptible(main: asyncio.Task[Any] | None) -> Iterator[None]:
    """Make Ctrl-C raise at once. asyncio's handler only cancels `main`, which would leave `input` waiting."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # Ctrl-C was pressed a moment ago, and the event loop has not acted on it yet.
        if main and main.cancelling():
            raise KeyboardInterrupt
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def readable(question: str) -> str:
    """Raise if the text was not valid UTF-8. Python turns bytes that it cannot decode into surrogates."""
    if whole_characters(question) != question:
        raise DefinitionError(_NOT_UTF8)
    return question
