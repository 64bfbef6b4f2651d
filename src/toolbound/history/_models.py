"""What each model refuses. A model that is not listed is assumed to refuse nothing."""

import re
from typing import NamedTuple


class Restrictions(NamedTuple):
    """`None` means that it is not known.

    Attributes:
        binds: Whether a thinking signature covers everything before its block.
        refused_thinking: The values of `thinking.type` that get a 400.
    """

    prefill: bool | None = None
    forcing: bool | None = None
    system_messages: bool | None = None
    binds: bool | None = None
    refused_thinking: tuple[str, ...] = ()


_MANUAL, _OFF, _ADAPTIVE, _BETWEEN = "enabled", "disabled", "adaptive", "between_tools"

# fmt: off
_TABLE = {
    #                                                  prefill forcing system binds  refused thinking
    "claude 2, haiku 3, haiku 3.5, sonnet 3, sonnet 3.5, sonnet 3.7, opus 3, sonnet 4, opus 4, opus 4.1, "
    "haiku 4.5, sonnet 4.5, opus 4.5":     Restrictions(True,  True,  False, False, (_ADAPTIVE, _BETWEEN)),
    "sonnet 4.6, opus 4.6":                Restrictions(False, True,  False, False, (_BETWEEN,)),
    "opus 4.7":                            Restrictions(False, True,  None,  False, (_MANUAL, _BETWEEN)),
    "opus 4.8":                            Restrictions(False, True,  True,  False, (_MANUAL, _BETWEEN)),
    "sonnet 5, opus 5":                    Restrictions(False, True,  None,  False, (_MANUAL, _BETWEEN)),
    "fable 5":                             Restrictions(False, True,  True,  False, (_MANUAL, _OFF, _BETWEEN)),
    "mythos 5":                            Restrictions(False, None,  None,  None,  (_MANUAL, _OFF, _BETWEEN)),
    "haiku 5.5":                           Restrictions(False, True,  None,  True,  (_MANUAL, _BETWEEN)),
    "sonnet 5.5":                          Restrictions(False, False, None,  True,  (_MANUAL, _OFF)),
    "opus 5.5, opus 5.6, sonnet 5.6, fable 5.1, fable 5.2, mythos 5.1, mythos 5.2":
                                           Restrictions(False, False, None,  True,  (_MANUAL, _OFF, _BETWEEN)),
}
# fmt: on
_BY_MODEL = {name: row for models, row in _TABLE.items() for name in models.split(", ")}

# claude-opus-4-5-20251101, us.anthropic.claude-opus-4-5-20251101-v1:0, claude-3-5-haiku@20241022
_VERSION = r"(?P<major>\d)(?:[-.](?P<minor>\d{1,2}))?(?!\d)"
_IDS = [
    re.compile(rf"claude-(?P<family>[a-z]+)-{_VERSION}"),
    re.compile(rf"claude-{_VERSION}-(?P<family>[a-z]+)"),
    re.compile(r"(?P<family>claude)-v?(?P<major>2)(?P<minor>)"),
]


def restrictions(model: object) -> Restrictions:
    for pattern in _IDS:
        if isinstance(model, str) and (found := pattern.search(model.lower())):
            minor = f".{found['minor']}" if found["minor"] not in (None, "", "0") else ""
            return _BY_MODEL.get(f"{found['family']} {found['major']}{minor}", Restrictions())
    return Restrictions()
