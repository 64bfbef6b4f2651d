"""The headers of one session, and the masking of their values in whatever the server sends back."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from toolbound._tools.headers import without_values

# The loggers that quote what a server has sent.
_QUOTING = ("client", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher", "httpcore2.http11")
# Masking a word under one of these keys would break a schema.
_STRUCTURE = ("name", "type", "format", "required", "$ref")

_in_use: ContextVar["Credentials"] = ContextVar("toolbound_mcp_credentials")


class Credentials:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self._later: deque[Mapping[str, str]] = deque(maxlen=8)

    def learn(self, headers: Mapping[str, str]) -> None:
        """Mask these too. They were sent in place of the session's own, as after a token's renewal."""
        if headers != self.headers and headers not in self._later:
            self._later.append(headers)

    def mask(self, text: str) -> str:
        for headers in (self.headers, *self._later):
            text = without_values(text, headers)
        return text

    def mask_within(self, value: Any) -> Any:
        """A copy of a tool's definition or a question, with its texts masked."""
        if isinstance(value, dict):
            return {
                key: part if key in _STRUCTURE and not isinstance(part, dict) else self.mask_within(part)
                for key, part in value.items()
            }
        if isinstance(value, list):
            return [self.mask_within(part) for part in value]
        return self.mask(value) if isinstance(value, str) else value

    @contextmanager
    def masking_logs(self) -> Iterator[None]:
        """Mask what the libraries log for this task and those that it starts. Their other users are not affected."""
        for name in _QUOTING:
            logging.getLogger(name).addFilter(_mask_record)
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


def _mask_record(record: logging.LogRecord) -> bool:
    if credentials := _in_use.get(None):
        # A parser's error quotes a piece of its input, and a piece of a token would not be recognized.
        cause = f" ({type(record.exc_info[1]).__name__})" if record.exc_info else ""
        record.msg = credentials.mask(record.getMessage()) + cause
        record.args = record.exc_info = None
    return True
