"""Fills in a path, so that no argument can lead to another route."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from toolbound._core.errors import DefinitionError
from toolbound._tools.validation import InvalidInput
from toolbound.openapi._inputs import PLACEHOLDER

# Starlette and others decode a path before they route it, so encoding these is not enough.
_LEAVES_A_SEGMENT = re.compile(r"[/\\\x00-\x1f\x7f]")
_IS_NO_NAME = re.compile(r"\s*\.{0,2}\s*(;.*)?").fullmatch


class PathTemplate:
    def __init__(self, path: str) -> None:
        # Documents tell two operations of one path apart by a fragment, which is never sent.
        self.path = path.partition("#")[0]
        shape = PLACEHOLDER.sub("*", self.path.casefold().replace("[", "[[]").replace("*", "[*]"))
        self.globs = shape.rstrip("/").split("/")
        self.are_fixed = [not PLACEHOLDER.search(segment) for segment in self.path.rstrip("/").split("/")]
        self.fixed = len(PLACEHOLDER.sub("", self.path).replace("/", ""))

    def require_sendable(self) -> None:
        if not self.path.startswith("/") or "?" in self.path or {".", ".."} & set(unquote(self.path).split("/")):
            raise DefinitionError("Its path must start with `/`, and have no `?`, `.` or `..`.")

    def filled(self, values: dict[str, str], others: Iterable["PathTemplate"]) -> str:
        """`values` are encoded already. `others` are all the paths that have this operation's method."""
        parts = PLACEHOLDER.split(self.path)
        path = "".join(values[part] if n % 2 else quote(part, safe="/%:@!$&'()*+,;=") for n, part in enumerate(parts))
        segments = unquote(path).casefold().rstrip("/").split("/")
        if values and any(other.takes(segments, self) for other in others):
            raise InvalidInput([((), "with these values, the path is that of another operation")])
        return path

    def takes(self, segments: list[str], meant: "PathTemplate") -> bool:
        """Whether a server may prefer this route, as it does `/orders/export` to `/orders/{id}`."""
        if len(segments) != len(self.globs) or self.globs == meant.globs:
            return False
        # Some routers count the fixed characters, and others take the route whose first placeholder comes later.
        is_preferred = self.fixed >= meant.fixed or self.are_fixed > meant.are_fixed
        return is_preferred and all(map(fnmatchcase, segments, self.globs))


def encoded(key: str, text: str, *, has_slashes: bool) -> str:
    segments = text.split("/") if has_slashes else [text]
    # A proxy in between may decode it once more.
    if any(_LEAVES_A_SEGMENT.search(each) or _IS_NO_NAME(each) for each in map(unquote, segments)):
        what = "each of its parts" if has_slashes else "it"
        raise InvalidInput([((key,), f"{what} must be a name with no slash or control character, and not `.` or `..`")])
    return "/".join(quote(each, safe="") for each in segments)
