"""Reads what a person hands in for a call: a result, or an edited input."""

import json

from toolbound._audit.edits import unmasked
from toolbound._core.errors import DefinitionError
from toolbound._core.text import parse_json, to_json, whole_characters
from toolbound._core.values import Json
from toolbound.cli._files import read_bytes
from toolbound.history._files.forms import MAX_BYTES
from toolbound.history._files.syntax import Unreadable


def given_text(name: str, argument: str) -> str:
    """The argument, or standard input for `-`."""
    try:
        text = _standard_input() if argument == "-" else argument
    except Unreadable as error:
        raise DefinitionError(f"{name} cannot be read: {error}.") from None
    if whole_characters(text) != text or "\0" in text:
        raise DefinitionError(f"{name} is not UTF-8. Set the terminal to UTF-8, or save the file as UTF-8.")
    # Refuse an empty value. It can be given only once, and usually comes from a shell command that failed.
    if not text.strip():
        raise DefinitionError(f"{name} is empty.")
    return text


def _standard_input() -> str:
    if len(data := read_bytes("-")) > MAX_BYTES:
        raise Unreadable("it is too large")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise Unreadable("it is not UTF-8. Save the file as UTF-8") from None


def json_object(name: str, text: str) -> Json:
    try:
        given = parse_json(text)
        to_json(given)
    except ValueError as error:
        hint = " It has curly quotes or full-width punctuation." if set(text) & set("“”‘’，：｛｝") else ""
        raise DefinitionError(f"{name} is not JSON: {error}.{hint}") from None
    if not isinstance(given, dict):
        raise DefinitionError(f'{name} must be a JSON object, such as {{"qty": 3}}.')
    return given


def edited_input(text: str, real: Json, shown: Json) -> Json:
    return unmasked(json_object("The input", text), real, shown)
