"""What each model refuses, and how much it takes. A model that is not listed is assumed to refuse nothing."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple


class Restrictions(NamedTuple):
    """`None` means that it is not known.

    Attributes:
        binds: Whether a thinking signature covers everything before its block.
        lacks: The values of `thinking.type`, and the other features, that get a 400.
    """

    prefill: bool | None = None
    forcing: bool | None = None
    system_messages: bool | None = None
    binds: bool | None = None
    lacks: tuple[str, ...] = ()


# fmt: off
_TABLE = {
    #                          prefill forcing system binds  lacks
    "haiku 3":                (True,   True,   False, False, "adaptive between_tools output_format citations"),
    "haiku 3.5, sonnet 4":    (True,   True,   False, False, "adaptive between_tools output_format"),
    "claude 2, sonnet 3, sonnet 3.5, sonnet 3.7, opus 3, opus 4, opus 4.1, haiku 4.5, sonnet 4.5, opus 4.5":
                              (True,   True,   False, False, "adaptive between_tools"),
    "sonnet 4.6":             (False,  True,   False, False, "between_tools"),
    "opus 4.6":               (False,  True,   False, False, "between_tools xhigh"),
    "opus 4.7, sonnet 5, opus 5":
                              (False,  True,   None,  False, "enabled between_tools"),
    "opus 4.8":               (False,  True,   True,  False, "enabled between_tools"),
    "fable 5":                (False,  True,   True,  False, "enabled disabled between_tools"),
    "mythos 5":               (False,  None,   None,  None,  "enabled disabled between_tools"),
    "haiku 5.5":              (False,  True,   None,  True,  "enabled between_tools"),
    "sonnet 5.5":             (False,  False,  None,  True,  "enabled disabled"),
    "opus 5.5, opus 5.6, sonnet 5.6, fable 5.1, fable 5.2, mythos 5.1, mythos 5.2":
                              (False,  False,  None,  True,  "enabled disabled between_tools"),
}
# fmt: on
_BY_MODEL = {
    name: Restrictions(*row[:4], tuple(row[4].split())) for names, row in _TABLE.items() for name in names.split(", ")
}

# claude-opus-4-5-20251101, us.anthropic.claude-opus-4-5-20251101-v1:0, claude-3-5-haiku@20241022
_VERSION = r"(?P<major>\d)(?:[-.](?P<minor>\d{1,2}))?(?!\d)"
_IDS = [
    re.compile(rf"claude-(?P<family>[a-z]+)-{_VERSION}"),
    re.compile(rf"claude-{_VERSION}-(?P<family>[a-z]+)"),
    re.compile(r"(?P<family>claude)-v?(?P<major>2)(?P<minor>)"),
]
_CLAUDE = re.compile("claude|anthropic|opus|sonnet|haiku|fable|mythos", re.IGNORECASE)


def restrictions(model: object) -> Restrictions:
    return _BY_MODEL.get(_name(model)) or Restrictions()


def window_of(model: object) -> int | None:
    """The most tokens in a request, if the model is listed."""
    if (name := _name(model)) not in _BY_MODEL:
        return None
    return 1_000_000 if float(name.split()[1]) >= 4.6 else 200_000


def knows_references(model: object) -> bool:
    """Whether it can load a deferred tool. A Claude model that is too new to be listed can."""
    return not is_foreign(model) and float((_name(model) or "new 9").split()[1]) >= 4.5


def is_foreign(model: object) -> bool:
    """Whether the name says that the model is not Claude."""
    return isinstance(model, str) and not _CLAUDE.search(model)


def judged_as(model: str, adjustments: Collection[str]) -> str:
    """The model name to check a request against.

    Other models may be served under Claude's names. An endpoint that wants unsigned thinking is not really Claude.
    """
    return "stand-in" if "unsigned" in adjustments and not is_foreign(model) else model


def _name(model: object) -> str:
    return _family_and_version(model) if isinstance(model, str) else ""


@lru_cache(maxsize=64)
def _family_and_version(model: str) -> str:
    for pattern in _IDS:
        if found := pattern.search(model.lower()):
            minor = f".{found['minor']}" if found["minor"] not in (None, "", "0") else ""
            return f"{found['family']} {found['major']}{minor}"
    return ""
