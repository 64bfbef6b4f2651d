"""Figures over many runs. Each run keeps tallies: as a whole, and for each model, tool and failed check."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from types import EllipsisType
from typing import Any, Literal, TypeAlias

from toolbound._core import money
from toolbound._core.entries import Replied, Rewritten
from toolbound._core.phase import Phase
from toolbound._core.state import State
from toolbound._core.text import printable, shorten
from toolbound._core.values import COUNTS, Call, Json, Usage, credible
from toolbound._journal.database import Database, Execute, slots
from toolbound._journal.reading import OUTCOME_BITS, can_be_stored, in_dollars

Kind: TypeAlias = Literal["run", "model", "tool", "check"]
# Calls of tools that do not exist share this name, because the model could make up any number of names.
NO_SUCH_TOOL = "(no such tool)"
_LONGEST_NAME = 200


@dataclass
class Tally:
    """Figures for a run, a model, a tool or a check.

    `seconds` holds the run's working time, the time of each of the model's replies, or the time of each call.
    `outcomes` has a bit for each outcome among a tool's calls.
    """

    rounds: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal | None = money.NOTHING
    calls: int = 0
    failures: int = 0
    unsettled: int = 0
    sent_back: int = 0
    outcomes: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def nanodollars(self) -> int | None:
        return None if self.cost is None or self.cost > _DEAREST else round(self.cost.scaleb(9, money.ARITHMETIC))

    def spend(self, entry: Replied | Rewritten) -> None:
        self.rounds += isinstance(entry, Replied)
        self.usage += credible(entry.usage)
        self.cost = money.total([self.cost, entry.cost])

    def count(self, call: Call, *, is_write: bool) -> None:
        self.calls += 1
        self.failures += _has_failed(call)
        self.unsettled += is_write and call.outcome == "unknown"


def _has_failed(call: Call) -> bool:
    """A call that the guard denied has not. One that the tool itself denied has, as when its token has expired."""
    return call.outcome in ("invalid", "failed", "unknown") or call.reason == "permission_denied"


Tallies: TypeAlias = dict[tuple[Kind, str], Tally]


def tally(state: State, worked: float) -> Tallies:
    """The figures of a run. A run with no reply yet is counted under the model that it asked."""
    whole = Tally(sum(run.replies.rounds for run in state.family), state.usage, state.cost, seconds=[worked])
    tallies: Tallies = defaultdict(Tally, {("run", ""): whole})
    for run in state.family:
        _add_run(tallies, run)
    if len(tallies) == 1:
        tallies["model", _name(state.settings.policy.model)] = Tally()
    return dict(tallies)


def _add_run(tallies: Tallies, run: State) -> None:
    whole, calls = tallies["run", ""], run.calls
    for entry in run.entries:
        if not (isinstance(entry, Replied) or (isinstance(entry, Rewritten) and (entry.model or entry.cost != 0))):
            continue
        model = tallies["model", _name(entry.model or run.settings.policy.model)]
        model.spend(entry)
        if isinstance(entry, Rewritten):
            continue
        model.seconds.append(entry.seconds)
        if entry.objection:
            for each in (whole, model, *(tallies["check", _name(name)] for name in set(entry.objection.checks))):
                each.sent_back += 1
        for call in (calls[block["id"]] for block in entry.content if block["type"] == "tool_use"):
            exists = call.name in run.settings.known_tools and call.id not in run.settings.hidden_calls
            tool = tallies["tool", call.name if exists else NO_SUCH_TOOL]
            for each in (whole, model, tool):
                each.count(call, is_write=call.id in calls.writes)
            tool.outcomes |= OUTCOME_BITS[call.outcome]
            # Nobody timed a call whose result came from outside, or whose process died.
            if call.seconds:
                tool.seconds.append(call.seconds)


def _name(model: str) -> str:
    """Make a model's name safe to store. It comes from the endpoint, so it could be any text."""
    return shorten(printable(model), _LONGEST_NAME)


By: TypeAlias = Literal["day", "caller", "tenant", "agent", "version", "model", "tool", "check"]

_SUMS = ["rounds", "calls", "failures", "unsettled", "sent_back", *COUNTS, "nanodollars"]
_COLUMNS = ["run", "kind", "name", *_SUMS, "outcomes", "microseconds"]
_INSERT, _ROW = f"INSERT INTO tallies ({', '.join(_COLUMNS)}) VALUES ", f"({slots(_COLUMNS)})"
_tokens_of = attrgetter(*COUNTS)
# The same id in two tenants is two callers, and likewise for a version of two agents.
_WITHIN = {"caller": "tenant", "version": "agent"}
_DAY = 86_400
# The number of runs to count in one transaction. Live runs can use the journal between transactions.
_WINDOW = 2000
# A run that cost more US dollars than this had false counts, and could overflow the sums. Its cost is not known.
_DEAREST = 10**6


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which runs to count. For `tenant`, `...` means all, and None means no tenant.

    `since` and `until` are Unix times. A day begins at midnight in `zone`.
    """

    tenant: str | EllipsisType | None = ...
    caller: str | None = None
    since: float | None = None
    until: float | None = None
    zone: tzinfo = UTC


def keep(execute: Execute, run: int, tallies: Tallies) -> None:
    """Replace a run's tallies."""
    execute("DELETE FROM tallies WHERE run = ?", [run])
    values = [*chain.from_iterable((run, *key, *_as_row(tally)) for key, tally in tallies.items())]
    execute(_INSERT + ", ".join([_ROW] * len(tallies)), values)


def _as_row(tally: Tally) -> list[object]:
    """A tally as a row. Costs and times become integers, the only type that SQLite adds exactly."""
    times = " ".join(str(round(seconds * 1e6)) for seconds in tally.seconds)
    counts = tally.rounds, tally.calls, tally.failures, tally.unsettled, tally.sent_back
    return [*counts, *_tokens_of(tally.usage), tally.nanodollars, tally.outcomes, times]


async def fetch(database: Database, by: By, scope: Scope) -> list[Any]:
    """One row for each group, status and reason. `figures` adds them up."""
    span = "SELECT (SELECT min(number) FROM runs), (SELECT max(number) FROM runs)"
    first, last = await database.read(lambda execute: execute(span, []).fetchone())
    rows: list[Any] = []
    for start in range(first, last + 1, _WINDOW) if first is not None else ():
        rows += await database.read(_fetch_window, database, by, scope, start)
    return rows


def _fetch_window(execute: Execute, database: Database, by: By, scope: Scope, start: int) -> list[Any]:
    wanted = {
        "r.tenant =": scope.tenant,
        "r.caller =": scope.caller,
        "r.created >=": scope.since,
        "r.created <": scope.until,
    }
    given = {test: value for test, value in wanted.items() if value not in (None, ...)}
    if any(isinstance(value, str) and not can_be_stored(value) for value in given.values()):
        return []
    tests = [*(f"{test} ?" for test in given), "r.tenant IS NULL" if scope.tenant is None else "TRUE"]
    window = [start, start + _WINDOW - 1]
    where, values = f"r.number BETWEEN ? AND ? AND {' AND '.join(tests)}", [*window, *given.values()]
    day = database.round_down.format(f"r.created / {_DAY}")
    if by == "day" and scope.zone is not UTC:
        if not (days := execute(f"SELECT DISTINCT {day} FROM runs r WHERE {where}", values).fetchall()):
            return []
        day = _local_day([int(each) for (each,) in days], scope.zone)
    keys = {"day": day, "caller": "r.caller", "tenant": "r.tenant", "agent": "r.agent", "version": "r.version"}
    key, within = keys.get(by, "t.name"), _WITHIN.get(by)
    # A run has no tallies until it first ends or waits. The LEFT JOIN still counts it.
    join, kind = ("JOIN", by) if by in ("model", "tool", "check") else ("LEFT JOIN", "run")
    sums = ", ".join(f"sum(t.{name})" for name in _SUMS)
    query = (
        f"SELECT {key}, {f'r.{within}' if within else key}, r.status, r.reason, count(*), "
        f"count(t.run), count(t.nanodollars), {database.join_texts}(t.microseconds, ' '), {sums} "
        f"FROM runs r {join} tallies t ON t.run = r.number AND t.kind = ? AND t.run BETWEEN ? AND ? "
        f"WHERE {where} GROUP BY 1, 2, 3, 4"
    )
    return execute(query, [kind, *window, *values]).fetchall()


def _local_day(utc_days: list[int], zone: tzinfo) -> str:
    """SQL for the day in `zone` of a run that began on one of these days. SQLite knows no zones, and offsets change."""

    def end_of(day: int) -> int:
        return round(datetime.combine(_date(day + 1), time(), zone).timestamp())

    days = sorted({day + shift for day in utc_days for shift in (-1, 0, 1)})
    return f"CASE {' '.join(f'WHEN r.created < {end_of(day)} THEN {day}' for day in days)} END"


def _date(day: int) -> date:
    return date(1970, 1, 1) + timedelta(days=day)


class _Group:
    def __init__(self) -> None:
        self.endings: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.unpriced = 0
        self.times: list[int] = []


def figures(by: By, rows: Sequence[Any]) -> list[Json]:
    """One JSON object for each group, in the order of their names."""
    groups: dict[tuple[Any, Any], _Group] = defaultdict(_Group)
    for key, within, phase, reason, runs, tallied, priced, times, *sums in rows:
        group, status = groups[within, key], Phase(phase).status
        group.endings[reason or status] += runs
        group.counts.update({name: int(found or 0) for name, found in zip(_SUMS, sums, strict=True)})
        # A finished or waiting run lacks tallies only if it was already damaged when the journal was upgraded.
        group.unpriced += (tallied if status == "running" else runs) - priced
        # The time of a run that has not ended is not yet known.
        if by in ("model", "tool") or status in ("answered", "stopped"):
            group.times += map(int, (times or "").split())
    in_order = sorted(groups, key=lambda names: [(name is not None, name) for name in names])
    return [_named(by, *names) | _figures(groups[names], has_tokens=by not in ("tool", "check")) for names in in_order]


def _named(by: By, within: Any, key: Any) -> Json:
    if by == "day":
        return {by: _date(int(key)).isoformat()}
    return {by: key} | ({_WITHIN[by]: within} if by in _WITHIN else {})


def _figures(group: _Group, *, has_tokens: bool) -> Json:
    counts, times = group.counts, sorted(group.times)
    usage = Usage(*(counts[name] for name in COUNTS))
    known = money.for_json(in_dollars(counts["nanodollars"]))
    spent = {
        "rounds": counts["rounds"],
        "tokens": usage.total_tokens,
        "usage": {name: counts[name] for name in COUNTS},
        "cache_hit_rate": _share(usage.cache_read_input_tokens, usage.total_tokens - usage.output_tokens),
        "cost": None if group.unpriced else known,
        "known_cost": known,
        "unpriced_runs": group.unpriced,
    }
    return {
        "runs": group.endings.total(),
        "endings": dict(sorted(group.endings.items(), key=lambda ending: (-ending[1], ending[0]))),
        **(spent if has_tokens else {}),
        "calls": counts["calls"],
        "failed_calls": counts["failures"],
        "failure_rate": _share(counts["failures"], counts["calls"]),
        "p50_seconds": _percentile(times, 50),
        "p95_seconds": _percentile(times, 95),
        "unsettled": counts["unsettled"],
        "sent_back": counts["sent_back"],
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _percentile(microseconds: list[int], rank: int) -> float | None:
    """A percentile by the nearest-rank method, so the result is a time that was really measured."""
    return microseconds[math.ceil(len(microseconds) * rank / 100) - 1] / 1e6 if microseconds else None
