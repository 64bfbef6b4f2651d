"""Splits a pasted command into words, and runs and expands nothing. `shlex` knows neither `$'…'` nor heredocs."""

import codecs
import re
from typing import NamedTuple

# A command continues after the line-continuation character of sh, cmd or PowerShell. It also continues if the next line
# starts with an option, since that character is easily lost in pasting.
_GAP = re.compile(r"(?:[^\S\n]|#.*|[\\^`][ \t]*\n\s*(?:> )?|\n\s*(?=--?[A-Za-z]))*+")
_HEREDOC = re.compile(r"""<<-?[ \t]*\\?(['"]?)([\w-]{1,64})\1""")
# `here` is PowerShell's here-string, and `windows` is JSON whose quotes are doubled or follow a backtick.
_PIECE = re.compile(
    r"""(?P<cat>"?\$\(\s*cat\s*(?=<<))
    | @(?P<mark>['"])[ \t]*+\n(?P<here>.*?)(?:\n(?P=mark)@|\Z)
    | (?<![^\s=])"(?P<windows>\{\s*+(?:""|`")(?:[^"`]++|""|`.)*+)"
    | \$'(?P<ansi>(?:[^'\\]++|\\.)*+)'
    | '(?P<single>(?:[^']++|'')*+)'
    | "(?P<double>(?:[^"\\]++|\\.)*+)"
    | \\(?![ \t]*\n)(?P<escaped>.)
    | (?P<bare>(?:[^\s'"\\;|&<$^`)]|\$\([^()\n]*+\)|\$(?!')|[\^`](?![ \t]*\n))++)""",
    re.VERBOSE | re.DOTALL,
)
_CAT_END = re.compile(r'\s*\)"?')
_ANSI_ESCAPE = re.compile(
    r"""(?:\\x[0-9a-fA-F]{2}|\\[0-3][0-7]{2})+|\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[abfnrtv\\'"])"""
)


class ShellCommand(NamedTuple):
    """`end` lies past the heredoc, if there is one. `is_open` says that a quote was never closed."""

    words: list[str]
    stdin: str | None
    words_end: int
    end: int
    is_open: bool = False


def read_command(text: str, at: int) -> ShellCommand:
    words, stdin, heredoc = [], None, None
    while True:
        at = _skip(_GAP, text, at)
        if text.startswith("<<<", at):
            stdin, at = read_word(text, _skip(_GAP, text, at + 3))
        elif opening := _HEREDOC.match(text, at):
            heredoc, at = opening, opening.end()
        elif (word := read_word(text, at))[1] > at:
            words.append(word[0])
            at = word[1]
        else:
            break
    if text.startswith(("'", '"', "$'"), at):
        return ShellCommand(words, stdin, len(text), len(text), is_open=True)
    stdin, end = _heredoc(text, heredoc, at) if heredoc else (stdin, at)
    return ShellCommand(words, stdin, at, end)


def read_word(text: str, at: int) -> tuple[str, int]:
    word = ""
    while piece := _PIECE.match(text, at):
        at = piece.end()
        if piece["cat"] and (opening := _HEREDOC.match(text, at)):
            body, at = _heredoc(text, opening, opening.end())
            word, at = word + body, _skip(_CAT_END, text, at)
        elif piece["ansi"]:
            # Browsers spell an emoji as two halves, which the trip through UTF-16 joins.
            halves = _ANSI_ESCAPE.sub(_ansi_character, piece["ansi"])
            word += halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        elif piece["windows"]:
            word += re.sub(r'["`](.)', r"\1", piece["windows"])
        elif piece["double"]:
            word += re.sub(r'\\([$`"\\])|\\\n', r"\1", piece["double"])
        elif piece["single"]:
            # In PowerShell, '' inside single quotes is an apostrophe. In sh it does nothing, so nobody writes it there.
            word += piece["single"].replace("''", "'")
        else:
            word += piece["here"] or piece["escaped"] or piece["bare"] or ""
    return word, at


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _heredoc(text: str, opening: re.Match[str], at: int) -> tuple[str, int]:
    found = re.compile(rf".*\n((?s:.*?))(?:^[ \t]*{opening[2]}\b|\Z)", re.MULTILINE).match(text, at)
    if not found:
        return "", len(text)
    is_literal = opening[1] or "\\" in opening[0]
    return found[1] if is_literal else re.sub(r"\\([$`\\])|\\\n", r"\1", found[1]), found.end()


def _ansi_character(escape: re.Match[str]) -> str:
    text = codecs.decode(escape[0], "unicode_escape")
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        # The shell reads `\xe9` as a byte of UTF-8, but Firefox uses it for the character U+00E9.
        return text
