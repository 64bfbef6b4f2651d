"""What a failed request means: whether to try again, when, and whether the request itself must change."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from toolbound._clock import backoff
from toolbound._core.entries import Adjustment
from toolbound._core.values import Failure

_FIRST_BACKOFF_SECONDS = 0.5
_ABOUT_CACHING = re.compile(r"cache.control|prompt.cach|support\w* caching", re.IGNORECASE)
_NO_SUCH_THING = r"(not permitted|not support|not allow|unsupported|unknown|unrecogni[sz]ed|unexpected|不支持)"
# These 400s have no error code of their own, so we recognize them by the field that they name.
_NAMED_IN_ERROR: dict[Adjustment, tuple[str, ...]] = {
    "thinking": (
        "Invalid `signature`",
        "Invalid `data` in `redacted_thinking`",
        "blocks in the latest assistant message",
        "signature: Field required",
        "thinking.signature",
    ),
    "forcing": ("tool_choice",),
    "container": ("container", "Container"),
}

# The rejections that are about the model or the platform, and not about one request.
_LASTING: dict[Adjustment, re.Pattern[str]] = {
    "forcing": re.compile(
        r"(not support|unsupported).*(model|thinking)|(model|thinking).*(not support|may not be enabled)", re.IGNORECASE
    ),
    "cache": re.compile(
        rf"(?<![\w.])cache_control.{{0,40}}{_NO_SUCH_THING}|{_NO_SUCH_THING}.{{0,40}}(?<![\w.])(cache_control|caching)",
        re.IGNORECASE,
    ),
    # An error about a field inside a marker is about that one marker.
    "markers": re.compile(rf"\A(?!.*cache_control\.\w).*{_NO_SUCH_THING}", re.IGNORECASE | re.DOTALL),
}


@dataclass(frozen=True)
class RequestFailure:
    """`wait` is what the server asked for, if it did. With `renews_token`, the next attempt has a new access token."""

    failure: Failure
    retry: bool
    wait: float | None = None
    renews_token: bool = False

    def delay(self, attempts: int) -> float:
        return backoff(attempts, _FIRST_BACKOFF_SECONDS) if self.wait is None else self.wait

    def rejects(self, what: Adjustment) -> bool:
        if what in ("cache", "markers"):
            # Bedrock rejects caching with a 403, and some relays with a 500.
            return bool(_ABOUT_CACHING.search(self.failure.message)) and self.failure.status in (
                400,
                403,
                404,
                422,
                500,
            )
        named = any(words in self.failure.message for words in _NAMED_IN_ERROR[what])
        return named and self.failure.status in (400, 404, 422)

    def is_lasting(self, what: Adjustment) -> bool:
        return what in _LASTING and bool(_LASTING[what].search(self.failure.message))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The wait that the server asks for. A gateway may round a short one down to 0, which asks for nothing."""
    seconds = _asked_wait(headers)
    return seconds if seconds > 0 else None


def _asked_wait(headers: Mapping[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0
