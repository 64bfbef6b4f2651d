"""Tells people what needs them, through `Agent(notify=...)`."""

import base64
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import httpx2
import standardwebhooks

from toolbound._core.errors import DefinitionError, ToolboundError
from toolbound._core.text import printable_json

__all__ = ["Webhook"]

_SECONDS = 15
_is_posting = ContextVar("toolbound_posting", default=False)


class Webhook:
    """A `notify` that posts each notice as JSON, signed as Standard Webhooks says.

    `webhook-id` is the notice's `id`. Only a 2xx counts as delivered. No redirect is followed, and a receiver that is
    silent for 15 seconds has failed.

    Args:
        url: Where to post. It may hold a token, so it is shown nowhere.
        secret: The key that the receiver verifies with: `whsec_` and then base64.
    """

    def __init__(self, url: str, secret: str) -> None:
        self._url = _checked(url)
        self._signer = standardwebhooks.Webhook(_key(secret))
        # Making this takes thirty times as long as a post. A connection is not kept, since a fork would share it.
        self._tls = httpx2.create_ssl_context()
        logging.getLogger("httpx2").addFilter(_is_not_ours)

    def __call__(self, notice: Mapping[str, Any]) -> None:
        body, now = printable_json(dict(notice)), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": notice["id"],
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(notice["id"], now, body),
        }
        posting = _is_posting.set(True)
        try:
            # As a stream, so that the answer's body is never read.
            with httpx2.stream(
                "POST", self._url, content=body, headers=headers, timeout=_SECONDS, verify=self._tls
            ) as response:
                if not response.is_success:
                    raise ToolboundError(f"The webhook answered {response.status_code}.")
        except httpx2.HTTPError as error:
            raise ToolboundError(f"The webhook was not reached: {type(error).__name__}.") from None
        finally:
            _is_posting.reset(posting)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """httpx2 logs the address of every request."""
    return not _is_posting.get()


def _checked(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url.strip())
    except (AttributeError, httpx2.InvalidURL):
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise DefinitionError("A webhook's address must begin with https:// or http://, and name a host.")
    return parsed


def _key(secret: str) -> bytes:
    """The library skips what is not base64, which would leave a much weaker key than its owner thinks."""
    try:
        text = secret.strip().removeprefix("whsec_")
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (AttributeError, TypeError, ValueError):
        key = b""
    if not key:
        raise DefinitionError(
            "A webhook's secret must be whsec_ and then base64. Make one with: echo whsec_$(openssl rand -base64 32)"
        )
    return key
