"""Finds the requests in curl commands, as people paste them from a terminal, a script or a browser."""

import re
from collections.abc import Iterator

from toolbound.history._files.captured import Captured, read_body
from toolbound.history._files.shell import ShellCommand, read_command, read_word
from toolbound.history._files.syntax import Unreadable

_CURL = r"""(?P<curl>curl(?:\.exe)?)\s++(?=[-\\^`'"$]|[\w.-]++[/:])"""
# A shell prompt or `$(` may come before the command. A quote may not, because then the text only mentions a command.
_STATEMENT = re.compile(
    rf"""^(?:[^\n"'{{]{{0,120}}[$%>(;&#❯])?[ \t]*+(?:{_CURL}|(?P<printer>echo|printf|cat)\s
    | (?:export[ ])?(?P<variable>\w++)[ ]?=[ ]?(?=[@$]?['"]|\$\(cat))""",
    re.MULTILINE | re.VERBOSE,
)
_PIPED = re.compile(rf"\s*+\|[\s\\]*+{_CURL}")
_DATA = re.compile(r"(?:--(?:data(?:-raw|-binary|-ascii)?|json)(?:=|$)|-[sSLkvifN]*d)(.*)", re.DOTALL)
_BACKSLASHES = re.compile(r'(\\+)("?)')
_URL = re.compile(r"(?:--url=)?(?:https?://|\$\{?\w+\}?/|[\w.:-]+/v1/)\S*")


def curl_requests(text: str) -> Iterator[Captured]:
    text = _as_for_sh(text)
    # What the text itself has put into `$variables` and `@files`. No other file is ever opened.
    known: dict[str, str] = {}
    at, line = 0, 1
    while found := _STATEMENT.search(text, at):
        line += text.count("\n", at, found.start())
        if found["variable"]:
            known[f"${found['variable']}"], at = read_word(text, found.end())
        else:
            command = read_command(text, found.start(found.lastgroup or 0))
            if found["printer"]:
                command = _printing(command, text, known)
            at = command.end
            if command.words[0].startswith("curl"):
                yield from _request(command, known, line)
        line += text.count("\n", found.start(), at)


def _as_for_sh(text: str) -> str:
    if re.search(r'(?:curl(?:\.exe)?|--url) \^"', text):
        # A browser's "Copy as cURL (cmd)" puts a caret before every special character. Without the carets, the quoting
        # is that of sh.
        return re.sub(r"\^(?:\n(\n)|([^\n]))", r"\1\2", text)
    if re.search(r"^[A-Z]:\\.*>| \^$", text, re.MULTILINE):
        # In cmd a backslash escapes nothing but a quote.
        return _BACKSLASHES.sub(lambda run: run[0] if run[2] else run[0] * 2, text)
    return text


def _printing(command: ShellCommand, text: str, known: dict[str, str]) -> ShellCommand:
    """Note what `echo` or `cat` writes to a file, or give it to the curl that it is piped into."""
    words = " ".join(command.words[1:])
    printed = command.stdin if command.words[0] == "cat" else words.rpartition(" >")[0] or command.words[-1]
    if piped := _PIPED.match(text, command.words_end):
        curl = read_command(text, piped.start("curl"))
        return curl._replace(stdin=printed, end=max(curl.end, command.end))
    if printed and ">" in words:
        known[f"@{words.rpartition('>')[2].strip()}"] = printed
    return command


def _request(command: ShellCommand, known: dict[str, str], line: int) -> Iterator[Captured]:
    words = command.words
    url = next(filter(_URL.fullmatch, words), "")
    pairs = zip(map(_DATA.fullmatch, words), [*words[1:], ""], strict=True)
    data = next((option[1] or following for option, following in pairs if option), None)
    if data in ("@-", "@/dev/stdin") and command.stdin:
        data = command.stdin
    # Use each stored body only once, so that a small file cannot make us parse a large body many times.
    data = data and known.pop(re.sub(r"^\$\{(\w+)\}$", r"$\1", data), data)
    if command.is_open or (data and data.lstrip().startswith("{") and not data.rstrip().endswith("}")):
        why = "its body ends early. The command is cut short, or an apostrophe in it is not escaped"
        yield Captured(url, Unreadable(why), line)
    elif data and data.startswith(("@", "$")):
        yield Captured(url, Unreadable("its body is in another file or a variable. Check that instead"), line)
    elif data:
        # Windows PowerShell needs a backslash before each quote, even between single quotes.
        is_escaped = re.match(r'\s*\{\s*\\"', data)
        yield Captured(url, read_body(_BACKSLASHES.sub(_halved, data) if is_escaped else data), line)


def _halved(run: re.Match[str]) -> str:
    return run[1][: len(run[1]) // 2] + run[2] if run[2] else run[0]
