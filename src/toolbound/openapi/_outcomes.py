"""What the model is told of a response, and which outcome that gives the call."""

import json
import re
from collections.abc import Mapping
from http.client import responses

from toolbound._core.errors import PermissionDenied, ToolError, TransientError
from toolbound._core.text import shorten, to_json
from toolbound._tools.headers import without_values
from toolbound._tools.redaction import mask
from toolbound.history._rules.images import image_type
from toolbound.openapi._http import MOST_BYTES, ApiResponse, NoResponse

_LONGEST_MESSAGE = 4000
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|\s+')


def failure_of(error: NoResponse, *, is_read: bool) -> ToolError:
    """`TransientError` has a read retried, and leaves a write unknown."""
    if error.has_left:
        return TransientError(f"The connection to the API broke before it answered ({error}).")
    return (TransientError if is_read else ToolError)(f"The API cannot be reached, so nothing was sent ({error}).")


def result_of(response: ApiResponse, headers: Mapping[str, str], *, is_read: bool) -> str | bytes:
    """The result of a 2xx. Any other status raises. `headers` are the application's, whose values must not show."""
    status = f"HTTP {response.status} {responses.get(response.status, '')}".strip()
    match response.status // 100:
        case 2:
            return _success(response, status, headers, is_read)
        case 4:
            raise _refusal(response, status, headers, is_read)
        case 3 if is_read:
            raise ToolError(f"The API answered {status}. It leads out of the API or without end, and is not followed.")
        case 3:
            # Even a 307 may follow a write that was made. It is the default of FastAPI's `RedirectResponse`.
            raise TransientError(f"The API answered {status}, which does not say whether the change was made.")
    raise TransientError(f"The API answered {status}.")


def _success(response: ApiResponse, status: str, headers: Mapping[str, str], is_read: bool) -> str | bytes:
    if response.body is None:
        why = f"is over {MOST_BYTES // 10**6} MB" if response.is_too_large else "broke off"
        if not is_read:
            return f"The API answered {status}, so the request succeeded. Its response {why}, and cannot be shown."
        if response.is_too_large:
            raise ToolError(f"The API's response {why}. Ask for less.")
        raise TransientError(f"The API's response {why}.")
    if image_type(response.body[:16]):
        return response.body
    if (text := _text(response)) is None:
        return f"{status}. The response is {len(response.body):,} bytes of binary data, which cannot be shown."
    if not text.strip():
        location = response.headers.get("location")
        return f"{status}. Location: {without_values(location, headers)}" if location else status
    # A 202 says that the work is still to be done.
    return (f"{status}\n" if response.status == 202 else "") + without_values(text, headers)


def _refusal(response: ApiResponse, status: str, headers: Mapping[str, str], is_read: bool) -> ToolError:
    # Mask before cutting, since half a secret would not be found.
    said = shorten(mask(without_values(_text(response) or "", headers), ()).strip(), _LONGEST_MESSAGE)
    if re.fullmatch(r"[0-9]{1,6}", wait := response.headers.get("retry-after", "")):
        status += f" (try again in {wait} s)"
    message = f"The API answered {status}: {said}" if said else f"The API answered {status}."
    if response.status in (401, 403):
        return PermissionDenied(message)
    return (TransientError if is_read and response.status in (408, 429) else ToolError)(message)


def _text(response: ApiResponse) -> str | None:
    """None if the body is binary."""
    body, kind = response.body or b"", response.headers.get("content-type", "").lower()
    errors = "replace" if response.charset or re.search("^text/|json|xml$", kind) else "strict"
    try:
        try:
            text = body.decode(response.charset or "utf-8", errors)
        except LookupError:
            text = body.decode(errors=errors)
    except ValueError:
        return None
    return None if "\0" in text else _compact(text.removeprefix("\ufeff"))


def _compact(text: str) -> str:
    """JSON without indents and needless escapes, which cost tokens and could hide a secret. Numbers stay as sent."""
    if "\\" not in text and "\n" not in text:
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _STRING_OR_SPACE.sub(lambda found: _respelt(found[1] or ""), text)


def _respelt(string: str) -> str:
    return to_json(json.loads(string)) if "\\" in string else string
