"""The ledger of a conversation: which writes there were, and whether the user was told of them.

It is a set of rows, and the tree of the conversation's runs. `commit` says which rows an entry adds and removes. A
journal keeps them in a table and reads only those that it needs. Without a journal, the runs of a conversation share
one `Ledger`. It leaves a store through `export`, and enters another through `import_`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal, NamedTuple, TypeAlias

from toolbound._core.charges import Charge, Used
from toolbound._core.entries import IMPORTED, Doubts, Policy, Shown, WriteId, shown_as
from toolbound._core.fingerprints import ANY_WRITE, Spelling, any_call_of, fingerprints

# What a row says, and what its subject is:
#   "writing"    a write has started and has no result yet               its tool
#   "out"        a write was handed out and has no result yet            its tool
#   "taken"      a client has been asked to make that write              nothing
#   "unknown"    a write ended unknown                                   its tool
#   "approved"   someone knew of that, and approved another call         the tool of that call
#   "written"    a write was made, or may have been                      one of its fingerprints
#   "open"       a write waits to start                                  one of its fingerprints
#   "waiting"    a call waits, and the conversation went on              one of its fingerprints
#   "shown"      a run has seen the result of another run's write        one of its fingerprints
#   "settled"    a write that was shown as unknown was made              one of its fingerprints
#   "untrusted"  the model has read untrusted content                    nothing
#   "unread"     it will, once the other calls of that reply have ended  nothing
#   "waived"     an approver has waived untrusted content for a tool     its name
#   "tool"       a tool has written or waited here                       its name
#   "changed"    a write tool has come or gone during the conversation   its name
Kind: TypeAlias = (
    Literal["writing", "out", "taken", "unknown", "approved", "untrusted", "unread", "waived", "tool", "changed"]
    | Literal["written", "open", "waiting", "shown", "settled"]
)
# The kinds that are not looked up by a fingerprint.
FEW: tuple[Kind, ...] = ("writing", "unknown", "approved", "untrusted", "waived", "tool", "changed")
# The run and the call of a "changed" row, if its tool really has come or gone. A row that is only a guess has, in place
# of a call, the tool that it may have replaced.
_SURELY: WriteId = (0, "")


class Row(NamedTuple):
    """A row with the `run` 0 belongs to the conversation as a whole, so no answer tells of it."""

    kind: Kind
    subject: str = ""
    run: int = 0
    call_id: str = ""


class Link(NamedTuple):
    """A run in the tree.

    Attributes:
        heard: The last run whose ending the user could know of when they sent this run's prompt. It is the parent,
            unless the prompt had to wait for its turn or the run has moved.
        abandoned: No process holds the run, so none can still record the result of its write.
    """

    parent: int | None
    heard: int | None
    answered: bool = False
    abandoned: bool = False


class Lookup(NamedTuple):
    """A call as the ledger looks it up. `policy` is the top-level run's, and only a write has `spellings`."""

    run: int
    tool: str
    policy: Policy
    fingerprints: tuple[str, ...] = ()
    spellings: tuple[Spelling, ...] = ()
    charges: tuple[Charge, ...] = ()


@dataclass
class Ledger:
    """`runs` is keyed by run number. `rows` holds the run and the call of each row, by its kind and its subject.

    Caps reach beyond the conversation, so `used` is read anew for each `Lookup`. It is keyed by a charge's subject.
    """

    runs: dict[int, Link] = field(default_factory=dict)
    rows: dict[Kind, dict[str, set[WriteId]]] = field(default_factory=dict)
    used: dict[str, Used] = field(default_factory=dict)

    def add(self, rows: Iterable[Row]) -> None:
        for kind, subject, run, call_id in rows:
            self.rows.setdefault(kind, {}).setdefault(subject, set()).add((run, call_id))

    def remove(self, rows: Iterable[Row]) -> None:
        for kind, subject, run, call_id in rows:
            if left := self.rows.get(kind, {}).get(subject):
                left.discard((run, call_id))
                if not left:
                    del self.rows[kind][subject]

    def _subjects(self, kind: Kind) -> Collection[str]:
        return self.rows.get(kind, {}).keys()

    def _marked(self, kind: Kind, subjects: Iterable[str]) -> set[WriteId]:
        rows = self.rows.get(kind, {})
        return {write for subject in subjects for write in rows.get(subject, ())}

    # What the gate asks

    @property
    def has_untrusted(self) -> bool:
        return bool(self._subjects("untrusted"))

    def distrusts(self, tool: str) -> bool:
        return self.has_untrusted and tool not in self._subjects("waived")

    def names_of(self, call: Lookup) -> list[str]:
        """The call's tool, and each tool that it may have replaced: it is new here, and that one is gone."""
        if not (changes := self._marked("changed", [call.tool])):
            return [call.tool]
        former = self._subjects("tool") if _SURELY in changes else sorted(name for _, name in changes)
        present = {*call.policy.tools, *call.policy.inner_writes, call.tool}
        return [call.tool, *(name for name in former if name not in present)]

    def fingerprints_of(self, call: Lookup) -> list[str]:
        """Every fingerprint under which the ledger may know the same call."""
        if not call.spellings:
            return [*call.fingerprints]
        names = self.names_of(call)
        former = (each for name in names[1:] for each in fingerprints(name, call.spellings))
        return [*call.fingerprints, *former, *map(any_call_of, names), ANY_WRITE]

    def unknown_for(self, call: Lookup) -> set[WriteId]:
        """The writes of this call's tool whose outcome is unknown, and which nobody has approved a call after."""
        unknown = {write for name in self.names_of(call) for write in self._unknown(name)}
        return unknown - self._marked("approved", [call.tool])

    def _unknown(self, tool: str) -> set[WriteId]:
        writing = self._marked("writing", [tool])
        cut_off = {write for write in writing if write[0] not in self.runs or self.runs[write[0]].abandoned}
        return (self._marked("unknown", [tool]) | cut_off) - self._marked("approved", [tool])

    def repeated_by(self, call: Lookup) -> set[WriteId]:
        """The same writes that the user had not been told of when they sent the prompt of the call's run."""
        prints = self.fingerprints_of(call)
        if not self._marked("written", prints):
            return set()
        return self._untold(prints, self._told_by(self._heard_by(call.run)))

    def is_waiting(self, call: Lookup, *, but_in: int | None) -> bool:
        # A twin is denied without appeal. An empty input is no sign that two tools are one, and nor is a guess.
        is_new = _SURELY in self._marked("changed", [call.tool])
        may_be_renamed = is_new and any(given for _, given in call.spellings)
        prints = self.fingerprints_of(call) if may_be_renamed else call.fingerprints
        return any(run != but_in for run, _ in self._marked("waiting", prints))

    def known_to(self, run: int) -> set[int]:
        """The run, and the runs that its user could know of."""
        return {run, *self._ancestry(self._heard_by(run))}

    # Who was told

    def _heard_by(self, run: int) -> int | None:
        return self.runs[run].heard if run in self.runs else None

    def _ancestry(self, run: int | None) -> Iterator[int]:
        while run is not None and (link := self.runs.get(run)):
            yield run
            run = link.parent

    def _told_by(self, run: int | None) -> set[int]:
        """The runs that a user knows of who has seen this one end: the last to answer, and those before it."""
        return set(dropwhile(lambda number: not self.runs[number].answered, self._ancestry(run)))

    def _untold(self, prints: Collection[str], told: set[int], also_shown: Collection[str] = ()) -> set[WriteId]:
        """The writes with one of these fingerprints that none of the `told` runs has made or was shown."""
        writes = self._marked("written", prints)
        shown = {name for run, name in self._marked("shown", prints) if run in told}

        def is_shown(write: WriteId, *, made: bool) -> bool:
            name = shown_as(*write, made=made)
            return name in shown or name in also_shown

        # Of a write that was settled as made, the user may last have heard as unknown.
        settled = self._marked("settled", prints)
        not_as_made = (write for write in writes if not is_shown(write, made=True))
        return {
            write for write in not_as_made if write in settled or not (write[0] in told or is_shown(write, made=False))
        }

    # The ledger as a whole

    def overtake(self) -> None:
        """Go on without the writes that wait to start, as a new run in their journal would."""
        self.add([Row("waiting", each, *call) for each, calls in self.rows.get("open", {}).items() for call in calls])
        self.add([Row("untrusted", "", run) for run, _ in self._marked("unread", [""])])

    def standing_doubts(self) -> Doubts:
        """The doubts that hold on every branch, and that no answer ends."""
        tools = {*self._subjects("unknown"), *self._subjects("writing")}
        return Doubts(tuple(sorted(filter(self._unknown, tools))), self.has_untrusted)

    def unknown_before(self, run: int) -> list[str]:
        """The tools with an unknown write that came before this run, in its conversation or with its history."""
        tools = self.standing_doubts().unknown
        return [tool for tool in tools if any(write <= (run, IMPORTED) for write in self._unknown(tool))]

    def writers_behind(self, run: int) -> Counter[int]:
        """The runs whose messages this one's history has held, each with the number of its writes and waiting calls."""
        ancestry = set(self._ancestry(run))
        shown = {name for by, name in self._marked("shown", self._subjects("shown")) if by in ancestry}
        written = self._marked("written", self._subjects("written"))
        writes = {write for write in written if write[0] in ancestry or shown_as(*write) in shown}
        writes |= self._marked("waiting", self._subjects("waiting"))
        return Counter({**dict.fromkeys(ancestry, 0), **Counter(by for by, call_id in writes if call_id != IMPORTED)})

    def before_sequel(self, run: int) -> "Ledger | None":
        """The ledger without the runs that descend from this one, or None if there are none."""
        children: dict[int | None, list[int]] = defaultdict(list)
        for number, link in self.runs.items():
            children[link.parent].append(number)
        found = [*children[run]]
        for number in found:
            found += children[number]
        if not (sequel := set(found)):
            return None
        rest = Ledger({number: link for number, link in self.runs.items() if number not in sequel})
        for kind, subjects in self.rows.items():
            rows = (Row(kind, subject, *write) for subject, writes in subjects.items() for write in writes)
            rest.add(row for row in rows if row.run not in sequel)
        return rest

    def export(self, run: int, *, is_waiting: bool = False, shown: Iterable[Shown] = ()) -> Doubts:
        """The doubts of a run that goes on from this one, away from this ledger.

        `shown` are the writes whose results that run is given. A run that `is_waiting` cannot be a parent, so its own
        writes count only if they are among those.
        """
        writes: list[str] = []
        elsewhere = [*self._subjects("waiting")]
        # Here, a new run would overtake a run that waits at the end, and so learn of its calls.
        elsewhere += (each for each, calls in self.rows.get("open", {}).items() if any(by != run for by, _ in calls))
        if written := self._subjects("written"):
            told, names = self._told_by(run), {name for name, _ in shown}
            told_next = set(self._ancestry(run)) - ({run} if is_waiting else set())
            for each in written:
                if self._untold([each], told):
                    (elsewhere if self._untold([each], told_next, names) else writes).append(each)
        writers = tuple(sorted(self._subjects("tool"))) if writes or elsewhere else ()
        is_unread = any(by != run for by, _ in self._marked("unread", [""]))
        return self.standing_doubts() | Doubts((), is_unread, tuple(writes), tuple(elsewhere), writers)


def import_(doubts: Doubts, run: int, policy: Policy) -> Iterator[Row]:
    """The rows of a run that begins with these doubts."""
    yield from (Row("unknown", name, run, IMPORTED) for name in doubts.unknown)
    yield from (Row("written", each, run, IMPORTED) for each in doubts.writes)
    yield from (Row("written", each) for each in doubts.elsewhere)
    if doubts.untrusted:
        yield Row("untrusted", run=run)
    writers = {*doubts.unknown, *doubts.tools}
    yield from (Row("tool", name) for name in writers)
    # A history does not say which tools its agent had, so any of ours may be the one that is gone.
    if gone := writers.difference(policy.tools, policy.inner_writes):
        yield from (Row("changed", name, 0, former) for name in policy.writes for former in gone)
        yield from (Row("approved", name, run, IMPORTED) for name in doubts.cleared if name not in doubts.unknown)
