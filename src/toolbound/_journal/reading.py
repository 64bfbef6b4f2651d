"""Reads runs. The rows are fetched in a transaction, and made into states outside it."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from toolbound._core import money
from toolbound._core.entries import Started
from toolbound._core.errors import DefinitionError, JournalError, RunNotFound
from toolbound._core.phase import Phase, PhaseName
from toolbound._core.state import Position, State, fold
from toolbound._core.text import printable
from toolbound._core.values import Identity, Outcome, Reason
from toolbound._journal.database import Database, Execute, off_loop, slots
from toolbound._journal.records import Record, decode
from toolbound._journal.redactions import News, SecretsReader
from toolbound._tools.sensitive import Secrets

# The size of the conversation cache, in characters of entries, and the least that one conversation counts for.
_MOST_REMEMBERED, _LEAST_REMEMBERED = 50_000_000, 100_000
T = TypeVar("T")
# A condition of a query, and its values.
_Test = tuple[str, list[Any]]
# Rows of more characters than this are decoded in a thread, so that they do not hold up the event loop.
_MOST_DECODED_IN_PLACE = 50_000
_SMALL = 8000
_COLUMNS = (
    "r.number, r.id, r.caller, r.tenant, r.status, r.reason, r.created, r.updated, r.rounds, r.tokens, "
    "c.id, r.conversation, r.parent, r.owner, r.has_checkpoint, r.position, r.expires, r.unsettled, "
    "r.agent, r.version, r.settings_from, r.must_stop, r.nanodollars, r.unindexed, "
    "EXISTS (SELECT 1 FROM inbox i WHERE i.conversation = r.conversation AND i.reader IS NULL)"
)
_FROM = "FROM runs r JOIN conversations c ON c.number = r.conversation"
_UNFINISHED = ("queued", "running", "decided", "waiting")
# With a join instead, a planner may sort all of a conversation's runs to find its last few.
_IN_CONVERSATION = "r.conversation = (SELECT number FROM conversations WHERE id = ?)"
# These are stored, so none may change.
OUTCOME_BITS: dict[Outcome, int] = {
    "ok": 1,
    "invalid": 2,
    "denied": 4,
    "failed": 8,
    "unknown": 16,
    "not_run": 32,
    "pending": 64,
}
# For a query on `runs`: whether the run's conversation has an unread item in its inbox.
HAS_UNREAD = "EXISTS (SELECT 1 FROM inbox WHERE inbox.conversation = runs.conversation AND inbox.reader IS NULL)"
IS_UNFINISHED = "(r.status NOT IN ('answered', 'stopped') OR r.reason = 'api_error')"
_IS_LAST = "NOT EXISTS (SELECT 1 FROM runs later WHERE later.conversation = r.conversation AND later.number > r.number)"


class Summary(NamedTuple):
    """A run's row. `number` rises with each run. The counts date from when the run last ended or began to wait."""

    number: int
    id: str
    caller: str | None
    tenant: str | None
    status: PhaseName
    reason: Reason | None
    created: float
    updated: float
    rounds: int
    tokens: int
    conversation: str
    conversation_number: int
    parent: int | None
    owner: str | None
    has_checkpoint: int
    position: int
    expires: float | None
    unsettled: int
    agent: str | None
    version: str | None
    settings_from: str | None
    must_stop: int
    nanodollars: int | None
    unindexed: int
    has_unread: int

    @property
    def phase(self) -> Phase:
        return Phase(self.status, self.reason)

    @property
    def identity(self) -> Identity:
        return Identity(self.caller, self.tenant)

    @property
    def cost(self) -> Decimal | None:
        return None if self.nanodollars is None else in_dollars(self.nanodollars)


def in_dollars(nanodollars: int) -> Decimal:
    return money.tidy(Decimal(nanodollars).scaleb(-9, money.ARITHMETIC))


class Stored(NamedTuple):
    """A run as it was read, with the times of its entries."""

    summary: Summary
    state: State
    records: list[Record]

    @property
    def is_small(self) -> bool:
        """Whether masking it costs less than a change of thread."""
        return sum(each.size for each in self.records) <= _SMALL and self.state.position.secrets.is_empty


def can_be_stored(name: object) -> bool:
    """Whether a name could be in the journal. Other names must not be sent to the database, even in a query."""
    return isinstance(name, str) and printable(name) == name


def summaries(execute: Execute, where: str, values: Sequence[Any]) -> list[Summary]:
    return [Summary(*row) for row in execute(f"SELECT {_COLUMNS} {_FROM} WHERE {where}", values).fetchall()]


def numbered(execute: Execute, numbers: Collection[int]) -> list[Summary]:
    """The runs with these numbers, oldest first."""
    return summaries(execute, f"r.number IN ({slots(numbers)}) ORDER BY r.number", [*numbers]) if numbers else []


def end_of(execute: Execute, conversation: str) -> list[Summary]:
    """The run that started or moved last, if there is any."""
    return summaries(execute, f"{_IN_CONVERSATION} AND r.position > 0 ORDER BY r.position DESC LIMIT 1", [conversation])


def summary(execute: Execute, run_id: str) -> Summary:
    if not isinstance(run_id, str):
        raise DefinitionError(f"Give the run's id as text, such as run.id, not a {type(run_id).__name__}.")
    if not (found := can_be_stored(run_id) and summaries(execute, "r.id = ?", [run_id])):
        raise RunNotFound(f"There is no run {printable(run_id)} in the journal.")
    return found[0]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which runs to list. A field that is left unset does not filter.

    `caller` is an id within `tenant`. Without `tenant`, it matches only the caller that has no tenant.

    Attributes:
        any_tenant: Without `tenant`, match `caller` in every tenant instead.
        tool: A tool that the run had called by the time that it last ended or waited.
        outcome: An outcome that one of its calls had by then. With `tool`, a call of that tool.
        words: From `searching.words_in`. This leaves out only runs that cannot have them all in their prompt, their id,
            and their conversation's and caller's ids. `caller_words` does the same for the caller's id alone.
        cut_off: The numbers of more runs that count as `unsettled`.
        only_last: Of each conversation, only the newest run.
        before: With `after`, a range of numbers. `since` and `until` are a range of the times at which runs began.
    """

    phases: Sequence[PhaseName] = ()
    caller: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    unsettled: bool = False
    cut_off: tuple[int, ...] = ()
    before: int | None = None
    after: int | None = None
    any_tenant: bool = False
    reason: str | None = None
    tool: str | None = None
    since: float | None = None
    until: float | None = None
    outcome: Outcome | None = None
    words: tuple[str, ...] = ()
    caller_words: tuple[str, ...] = ()
    only_last: bool = False
    agent: str | None = None
    version: str | None = None


def latest(execute: Execute, limit: int, selection: Selection, skip: int = 0) -> list[Summary]:
    """The newest runs that match, newest first. `skip` is an offset that applies to each phase separately."""
    # Within a conversation, keep the planner off the indexes by caller. They lead through all the caller's other chats.
    unindexed = " || ''" * (selection.conversation is not None)
    wanted = {
        f"r.caller{unindexed} = ?": selection.caller,
        f"r.tenant{unindexed} = ?": selection.tenant,
        _IN_CONVERSATION: selection.conversation,
        "r.number < ?": selection.before,
        "r.number > ?": selection.after,
        "r.reason = ?": selection.reason,
        "r.agent = ?": selection.agent,
        "r.version = ?": selection.version,
        "r.created >= ?": selection.since,
        "r.created < ?": selection.until,
    }
    given = [(test, [value]) for test, value in wanted.items() if value is not None]
    given += _tests_of_calls(selection) + _tests_of_words(selection)
    values = [value for _, values in given for value in values]
    if not all(isinstance(value, int | float) or can_be_stored(value) for value in values):
        return []
    cut_off = f" OR r.number IN ({', '.join(map(str, selection.cut_off))})" if selection.cut_off else ""
    flags = {
        "r.tenant IS NULL": selection.caller is not None and selection.tenant is None and not selection.any_tenant,
        f"(r.unsettled > 0{cut_off})": selection.unsettled,
        _IS_LAST: selection.only_last,
    }
    found: list[Summary] = []
    # One query for each phase, since only then can the index also give the order.
    for by_phase in [{"r.status = ?": phase} for phase in selection.phases] or [{}]:
        where = " AND ".join([*(test for test, _ in given), *by_phase, *filter(flags.get, flags)]) or "TRUE"
        # A conversation has few unfinished runs. To save sorting them, a planner may walk through all the others.
        are_few = selection.conversation is not None and by_phase.get("r.status = ?") in _UNFINISHED
        order = f"ORDER BY r.number{' + 0' * are_few} DESC LIMIT ? OFFSET ?"
        found += summaries(execute, f"{where} {order}", [*values, *by_phase.values(), limit, skip])
    return sorted(found, reverse=True)[:limit]


def _tests_of_calls(selection: Selection) -> list[_Test]:
    wanted = {
        "t.name = ?": selection.tool,
        "(t.outcomes & ?) > 0": selection.outcome and OUTCOME_BITS[selection.outcome],
    }
    given = {test: value for test, value in wanted.items() if value is not None}
    test = f"EXISTS (SELECT 1 FROM tallies t WHERE t.run = r.number AND t.kind = 'tool' AND {' AND '.join(given)})"
    return [(test, [*given.values()])] if given else []


def _tests_of_words(selection: Selection) -> list[_Test]:
    def pattern(word: str) -> str:
        return "%" + re.sub(r"[!%_]", r"!\g<0>", printable(word)) + "%"

    in_run = "(r.unindexed > 0 OR r.words || lower(r.id || c.id || coalesce(r.caller, '')) LIKE ? ESCAPE '!')"
    in_caller = "r.words || lower(r.caller) LIKE ? ESCAPE '!'"
    tests = {in_run: selection.words, in_caller: selection.caller_words}
    return [(test, [pattern(word)]) for test, words in tests.items() for word in words]


def entry_rows(execute: Execute, number: int, first: int = 0) -> list[tuple[int, str]]:
    return execute("SELECT seq, body FROM entries WHERE run = ? AND seq >= ? ORDER BY seq", [number, first]).fetchall()


def first_entries(execute: Execute, runs: Collection[int]) -> list[tuple[int, str]]:
    query = f"SELECT run, body FROM entries WHERE seq = 0 AND run IN ({slots(runs)})"
    return execute(query, [*runs]).fetchall() if runs else []


def prompt_rows(execute: Execute, runs: Collection[int]) -> list[tuple[int, str]]:
    """Like `first_entries`, for `prompt_in` alone. Where it can, it spares reading a prompt's pictures."""
    body = "coalesce(r.caption, (SELECT body FROM entries WHERE run = r.number AND seq = 0))"
    query = f"SELECT r.number, {body} FROM runs r WHERE r.number IN ({slots(runs)})"
    return [(run, body) for run, body in execute(query, [*runs]).fetchall() if body] if runs else []


async def decoding(size: int, decode: Callable[[], T]) -> T:
    """Call a function that decodes rows of so many characters. Small rows cost less than a change of thread."""
    return decode() if size <= _MOST_DECODED_IN_PLACE else await off_loop(None, decode)


def folded(run_id: str, records: list[Record], position: Position) -> State:
    if not records or not isinstance(records[0].entry, Started):
        raise JournalError(f"The journal is corrupt: run {run_id} has lost its first entry.")
    try:
        return fold([record.entry for record in records], position)
    except (ValueError, LookupError):
        raise JournalError(f"The journal is corrupt: the entries of run {run_id} are inconsistent.") from None


def _position(run: Summary, parent: State | None, secrets: Secrets | None) -> Position:
    return Position(run.conversation, run.number, parent, run.created, secrets)


def _sources(run: Summary) -> dict[str, int]:
    """For each setting that the run's first entry leaves out, the run whose first entry has it."""
    # If this is damaged, the entry then fails to decode.
    with suppress(ValueError, AttributeError, TypeError):
        return {name: int(number) for name, number in json.loads(run.settings_from or "{}").items()}
    return {}


class Alone:
    """The rows of some runs, without those of their ancestors.

    Such a run can be shown, at a cost that does not depend on its conversation's length. It has no history, so it
    cannot be worked on.
    """

    def __init__(self, execute: Execute, runs: list[Summary]) -> None:
        self.runs = runs
        self._entries = {run.number: entry_rows(execute, run.number) for run in runs}
        self._firsts = {number: rows[0][1] for number, rows in self._entries.items() if rows}
        sources = {number for run in runs for number in _sources(run).values()}
        self._firsts.update(first_entries(execute, sources - self._firsts.keys()))
        self._parsed: dict[int, Any] = {}
        self._starts: dict[int | None, Started] = {}

    @property
    def size(self) -> int:
        later = (body for rows in self._entries.values() for _, body in rows[1:])
        return sum(map(len, [*self._firsts.values(), *later]))

    def build(self, run: Summary, secrets: Secrets | None) -> Stored:
        records = decode(run.id, self._entries[run.number], self._starts.get(run.parent) or self._settings(run))
        state = folded(run.id, records, _position(run, None, secrets))
        self._starts[run.number] = state.started
        return Stored(run, state, records)

    def _settings(self, run: Summary) -> SimpleNamespace:
        settings = SimpleNamespace()
        for name, source in _sources(run).items():
            with suppress(ValueError, LookupError, TypeError):
                if source not in self._parsed:
                    self._parsed[source] = json.loads(self._firsts[source])
                setattr(settings, name, self._parsed[source][name])
        return settings

    def readable(self) -> list[State]:
        """The runs that are not damaged."""
        states = []
        for run in self.runs:
            with suppress(JournalError):
                states.append(self.build(run, None).state)
        return states


def whole_conversation(execute: Execute, conversation: int) -> Alone:
    return Alone(execute, summaries(execute, "r.conversation = ? ORDER BY r.number", [conversation]))


@dataclass
class _Fetched:
    """The rows of the `wanted` runs and their ancestors, except the runs that are already `known`."""

    wanted: list[Summary]
    secrets: list[News]
    runs: dict[int, Summary] = field(default_factory=dict)
    entries: dict[int, list[tuple[int, str]]] = field(default_factory=dict)
    known: dict[int, State] = field(default_factory=dict)
    known_size: int = 0

    @property
    def size(self) -> int:
        return sum(len(body) for rows in self.entries.values() for _, body in rows)


class RunReader:
    """Loads runs, and caches the latest ancestor in each conversation, since a continued run never changes.

    With the cache, the next turn reads two runs instead of the whole conversation. With `from_checkpoint`, even the
    first read stops at the last compaction. That is enough to work on a run, but not to verify it.
    """

    def __init__(self, database: Database, *, from_checkpoint: bool = False) -> None:
        self._database, self._from_checkpoint = database, from_checkpoint
        # The run's creation time is cached too, because a recreated database reuses run numbers.
        self._remembered: dict[int, tuple[float, State, int]] = {}
        self._generation = database.generation
        self._secrets = SecretsReader()

    async def read(self, run_id: str) -> Stored:
        (run,) = await self.load(lambda execute: [summary(execute, run_id)])
        return run

    async def last_in(self, conversation: str) -> Stored | None:
        return next(iter(await self.load(lambda execute: end_of(execute, conversation))), None)

    def read_within(self, execute: Execute, run: Summary) -> Stored:
        """Read and decode a run inside the caller's transaction.

        This is slow, so use it only where nobody else waits.
        """
        return self._build(self._fetch(execute, [run], {}))[0]

    async def load(
        self, find: Callable[[Execute], list[Summary]], ancestors: dict[int, State] | None = None
    ) -> list[Stored]:
        """Load the runs that `find` selects, from one snapshot.

        `ancestors` is a cache of runs by number, which need not be read again. Ancestors that are read are added to it.
        """
        known = {} if ancestors is None else ancestors
        fetched = await self._database.read(lambda execute: self._fetch(execute, find(execute), known))
        return await decoding(fetched.size + _size(fetched.secrets), lambda: self._build(fetched))

    async def load_alone(self, find: Callable[[Execute], list[Summary]]) -> list[Stored]:
        """Like `load`, for runs that are only to be shown. See `Alone`."""

        def fetch(execute: Execute) -> tuple[Alone, list[News]]:
            return Alone(execute, runs := find(execute)), self._fetch_secrets(execute, runs)

        def build() -> list[Stored]:
            secrets = self._build_secrets(news)
            return [alone.build(run, secrets[run.conversation_number]) for run in alone.runs]

        alone, news = await self._database.read(fetch)
        try:
            return await decoding(alone.size + _size(news), build)
        except JournalError:
            # Whether a rewrite has dropped an open server call shows only in the history. If instead the run is
            # damaged, this says where.
            return await self.load(find)

    async def with_secrets(self, runs: list[Summary], read: Callable[[Execute], T]) -> tuple[T, dict[int, Secrets]]:
        """What `read` returns, and from the same snapshot the secrets of the runs' conversations, by their numbers."""
        found, news = await self._database.read(lambda execute: (read(execute), self._fetch_secrets(execute, runs)))
        return found, await decoding(_size(news), lambda: self._build_secrets(news))

    def _fetch_secrets(self, execute: Execute, runs: list[Summary]) -> list[News]:
        return [self._secrets.fetch(execute, number) for number in {run.conversation_number for run in runs}]

    def _build_secrets(self, news: list[News]) -> dict[int, Secrets]:
        return {each.conversation: self._secrets.build(each) for each in news}

    def _fetch(self, execute: Execute, wanted: list[Summary], known: dict[int, State]) -> _Fetched:
        fetched = _Fetched(
            wanted, self._fetch_secrets(execute, wanted), {run.number: run for run in wanted}, known=known
        )
        for run in wanted:
            fetched.entries[run.number] = entry_rows(execute, run.number)
        for run in wanted:
            if self._needs_parent(run) and run.parent not in fetched.runs and run.parent not in fetched.known:
                self._fetch_line(execute, run, fetched)
        return fetched

    def _needs_parent(self, run: Summary) -> bool:
        return run.parent is not None and not (self._from_checkpoint and run.has_checkpoint)

    def _fetch_line(self, execute: Execute, last: Summary, fetched: _Fetched) -> None:
        if self._generation != self._database.generation:
            self._remembered, self._generation = {}, self._database.generation
        created, known, size = self._remembered.get(last.conversation_number, (0.0, None, 0))
        stop = [known.position.number if known else 0, created]
        line = (
            "WITH RECURSIVE line AS "
            "(SELECT number, parent, created, has_checkpoint, position FROM runs WHERE number = ? "
            "UNION ALL SELECT p.number, p.parent, p.created, p.has_checkpoint, p.position "
            "FROM runs p JOIN line ON p.number = line.parent "
            f"WHERE p.position < line.position {'AND line.has_checkpoint = 0' * self._from_checkpoint} "
            "AND NOT (line.number = ? AND line.created = ?)) SELECT number FROM line"
        )
        for run in summaries(execute, f"r.number IN ({line})", [last.parent, *stop]):
            if known and [run.number, run.created] == stop:
                fetched.known[run.number], fetched.known_size = known, size
            else:
                fetched.runs.setdefault(run.number, run)
        lacking = fetched.runs.keys() - fetched.entries.keys()
        fetched.entries |= {number: [] for number in lacking}
        query = f"SELECT run, seq, body FROM entries WHERE run IN ({line} WHERE NOT (number = ? AND created = ?))"
        for number, seq, body in sorted(execute(query, [last.parent, *stop, *stop]).fetchall()):
            if number in lacking:
                fetched.entries[number].append((seq, body))

    def _build(self, fetched: _Fetched) -> list[Stored]:
        """The wanted runs, in their order."""
        built: dict[int, Stored] = {}
        secrets = self._build_secrets(fetched.secrets)
        for number, run in sorted(fetched.runs.items(), key=lambda item: item[1].position):
            parent = built[run.parent].state if run.parent in built else fetched.known.get(run.parent or 0)
            if self._needs_parent(run) and parent is None:
                raise JournalError(f"The journal is corrupt: run {run.id} continues a run that is lost.")
            records = decode(run.id, fetched.entries[number], parent.started if parent else None)
            position = _position(run, parent, secrets.get(run.conversation_number))
            built[number] = Stored(run, folded(run.id, records, position), records)
        # Cache only the parent. The wanted runs go to the application, which could modify their calls.
        if len(fetched.wanted) == 1 and (parent_of_wanted := built.get(fetched.wanted[0].parent or 0)):
            self._remember(parent_of_wanted, fetched.known_size + fetched.size)
        wanted = [built.pop(run.number) for run in fetched.wanted]
        fetched.known |= {number: run.state for number, run in built.items()}
        return wanted

    def _remember(self, run: Stored, size: int) -> None:
        # No next turn can follow.
        if self._database.is_read_only:
            return
        # Replaced as a whole, so that threads need no lock. The newest comes first.
        kept = {run.summary.conversation_number: (run.summary.created, run.state, size)}
        room = _MOST_REMEMBERED - size
        for conversation, remembered in self._remembered.items():
            if (room := room - max(remembered[2], _LEAST_REMEMBERED)) >= 0:
                kept.setdefault(conversation, remembered)
        self._remembered = kept

    def forget(self) -> None:
        self._remembered = {}
        self._secrets.forget()


def _size(news: list[News]) -> int:
    return sum(each.size for each in news)
