"""The tools that a conversation has loaded as it went: those that a search found, and the reader of cut results."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

SEARCH_TOOL = "search_tools"
# The second is for an agent that has a tool of the first name itself.
READERS = ("read_result", "read_cut_result")
BUILT_IN = (SEARCH_TOOL, *READERS)
MOST_FOUND = 30


@dataclass(frozen=True, slots=True)
class Loaded:
    """What a conversation has loaded.

    Attributes:
        found: The tools that searches have found. The first was longest out of use, and is the next to go.
        has_cut: A result was cut.
        offered: The tools that the last request had besides the agent's lasting ones.
    """

    found: tuple[str, ...] = ()
    has_cut: bool = False
    offered: tuple[str, ...] = ()

    def adding(self, found: Iterable[str] = (), *, has_cut: bool = False) -> "Loaded":
        newest_first = dict.fromkeys(reversed([*self.found, *found]))
        return replace(self, found=tuple(reversed(newest_first))[-MOST_FOUND:], has_cut=self.has_cut or has_cut)
