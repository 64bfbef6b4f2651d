"""`toolbound runs stats`."""

import time
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from toolbound._audit.lines import duration
from toolbound._core import money
from toolbound._core.values import Identity, Json
from toolbound._runtime import Scope, blocking
from toolbound.cli._options import DEFAULT_JOURNAL, JournalOption, JsonOption, journal_to_look_at, seconds_in
from toolbound.cli._terminal import aligned, print_json, say

By = StrEnum("By", ["day", "caller", "tenant", "agent", "version", "model", "tool", "check"])


def stats(
    journal: JournalOption = DEFAULT_JOURNAL,
    by: Annotated[By, typer.Option(help="What to group the runs by. Days are in UTC.")] = By["day"],
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only runs that started within this time, such as 7d or 12h.")
    ] = None,
    caller: Annotated[str | None, typer.Option(metavar="ID", help="Only this caller's runs.")] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this tenant's runs. Needed if --caller has a tenant.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Add up the runs: endings, tokens, cost, calls, failures and times.

    A run counts once for each model that replied in it, and for each tool that it called.
    A sub-agent counts in its parent's run. A run at work counts as of its last wait or resumption.

    A call has failed if it is invalid, failed or unknown, or its tool raised PermissionDenied.
    A denial by the guard is no failure.

    P50 and P95 are by nearest rank, of the working time of a run, a model's reply or a tool's call.
    """
    began = None if since is None else time.time() - seconds_in("--since", since)
    scope = Scope(tenant=... if tenant is None and caller is None else tenant, caller=caller, since=began)
    grouping: Any = by.value
    with journal_to_look_at(journal) as store:
        groups = blocking(store.stats(grouping, scope))
    if as_json:
        print_json(groups)
    else:
        _print_table(grouping, groups)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _cost(group: Json) -> str:
    if group["cost"] is None and group["known_cost"] == "0":
        return "unknown"
    return money.for_people(group["known_cost"]) + ("+?" if group["cost"] is None else "")


_NUMBERS: dict[str, Callable[[Json], str]] = {
    "RUNS": lambda group: f"{group['runs']:,}",
    "TOKENS": lambda group: f"{group['tokens']:,}",
    "CACHED": lambda group: _percent(group["cache_hit_rate"]),
    "COST": _cost,
    "CALLS": lambda group: f"{group['calls']:,}",
    "FAILED": lambda group: _percent(group["failure_rate"]),
    "P50": lambda group: _time(group["p50_seconds"]),
    "P95": lambda group: _time(group["p95_seconds"]),
    "UNSETTLED": lambda group: f"{group['unsettled']:,}",
    "SENT BACK": lambda group: f"{group['sent_back']:,}",
}


def _name(by: str, group: Json) -> str | None:
    if by == "caller":
        return Identity(group[by], group["tenant"]).label
    name: str | None = group[by]
    return f"{group['agent']} {name or '-'}" if by == "version" and group["agent"] else name


def _print_table(by: str, groups: list[Json]) -> None:
    numbers = [heading for heading in _NUMBERS if by != "tool" or heading not in ("TOKENS", "CACHED", "COST")]
    if by == "check":
        numbers = ["RUNS", "SENT BACK"]
    elif not any(group["sent_back"] for group in groups):
        numbers.remove("SENT BACK")

    def cells(group: Json) -> list[str]:
        endings = ", ".join(f"{count:,} {ending}" for ending, count in group["endings"].items())
        return [_name(by, group) or "-", *(_NUMBERS[heading](group) for heading in numbers), endings]

    headings, *rows = aligned([by.upper(), *numbers, "ENDINGS"], list(map(cells, groups)), right=numbers)
    say(("".join(headings).rstrip(), "dim"))
    for row in rows:
        say("".join(row).rstrip())
