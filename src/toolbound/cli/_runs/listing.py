"""`toolbound runs list`."""

import sys
from contextlib import suppress
from itertools import compress
from typing import Annotated

import typer

from toolbound._audit.lines import status_tone
from toolbound._audit.timeline import moment
from toolbound._core.errors import JournalError, RunNotFound
from toolbound._core.gate import DOUBTS
from toolbound._core.text import counted
from toolbound._core.values import Call, Identity, Json
from toolbound._runtime import Selection, Store, Summary, blocking
from toolbound.cli._options import DEFAULT_JOURNAL, JournalOption, JsonOption, journal_to_look_at
from toolbound.cli._runs import filters
from toolbound.cli._terminal import STYLES, aligned, print_json, say

_HEADINGS = ["RUN", "STARTED", "STATUS", "ROUNDS", "TOKENS", "CONVERSATION", "CALLER", "AGENT", "VERSION", "NEEDS"]
_NUMBERS = ("ROUNDS", "TOKENS")


def list_runs(
    journal: JournalOption = DEFAULT_JOURNAL,
    status: filters.StatusOption = None,
    caller: filters.CallerOption = None,
    tenant: filters.TenantOption = None,
    conversation: filters.ConversationOption = None,
    agent: filters.AgentNameOption = None,
    version: filters.VersionOption = None,
    unsettled: filters.UnsettledOption = False,
    since: filters.SinceOption = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many runs to list.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List the newest runs."""
    selection = filters.selection(status, caller, tenant, conversation, agent, version, unsettled, since)
    with journal_to_look_at(journal) as store:
        runs = blocking(_listing(store, limit, selection))
    if as_json:
        print_json(runs)
    else:
        _print_table(runs)
    if agent and ":" in agent and not runs:
        say("Here --agent takes the name in Agent(name=...), not MODULE:NAME.", file=sys.stderr)


async def _listing(store: Store, limit: int, selection: Selection) -> list[Json]:
    # A call expires when its run is read, and that can change which runs are selected.
    for overdue in await store.due(before=0):
        await _held(store, overdue)
    selection = await store.with_cut_off(selection)
    found = await store.summaries(limit, selection)
    runs = [run._replace(unsettled=run.unsettled + selection.cut_off.count(run.number)) for run in found]
    return [_listed(run, await _held(store, run.id) if run.status in ("waiting", "decided") else []) for run in runs]


async def _held(store: Store, run_id: str) -> list[Call]:
    # One run that is damaged, or was erased a moment ago, must not hide the others.
    with suppress(JournalError, RunNotFound):
        return (await store.read_alone(run_id)).state.pending
    return []


def _listed(run: Summary, held: list[Call]) -> Json:
    return {
        "id": run.id,
        "conversation": run.conversation,
        "caller": run.caller,
        "tenant": run.tenant,
        "agent": run.agent,
        "version": run.version,
        "status": run.phase.status,
        "reason": run.reason,
        # An operator needs to see which of the running runs only has to be resumed.
        "decided": run.phase.name == "decided",
        "created": moment(run.created),
        "updated": moment(run.updated),
        "rounds": run.rounds,
        "tokens": run.tokens,
        "waits_for": sorted(set(map(_awaited, held))),
        "reasons": [reason for reason in DOUBTS if any(reason in call.reasons for call in held)],
        "expires": run.expires and moment(run.expires),
        "unsettled": run.unsettled,
    }


def _awaited(call: Call) -> str:
    return "answer" if call.question else "result" if call.reason == "external" else "approval"


def _needs(run: Json) -> str:
    unusual = ", ".join(reason for reason in run["reasons"] if reason != "approval_required")
    needs = [f"{need} ({unusual})" if need == "approval" and unusual else need for need in run["waits_for"]]
    waits = " and ".join(needs) + (f" by {run['expires']}" if run["expires"] else "")
    resuming = "resuming" if run["decided"] else ""
    settling = f"settling of {counted(run['unsettled'], 'write')}" if run["unsettled"] else ""
    return ", ".join(filter(None, [waits, resuming, settling])) or "-"


def _cells(run: Json) -> list[str]:
    state = f"{run['status']}: {run['reason']}" if run["reason"] else run["status"]
    counts = [str(run["rounds"]), f"{run['tokens']:,}"]
    caller = Identity(run["caller"], run["tenant"]).label or "-"
    release = [run["agent"] or "-", run["version"] or "-"]
    return [run["id"], run["created"], state, *counts, run["conversation"], caller, *release, _needs(run)]


def _print_table(runs: list[Json]) -> None:
    unused = [field.upper() for field in ("agent", "version") if not any(run[field] for run in runs)]
    shown = [heading not in unused for heading in _HEADINGS]
    cells = [list(compress(_cells(run), shown)) for run in runs]
    headings, *rows = aligned(list(compress(_HEADINGS, shown)), cells, right=_NUMBERS)
    say(("".join(headings).rstrip(), "dim"))
    for run, (name, started, state, *rest) in zip(runs, rows, strict=True):
        say(name, started, (state, STYLES[status_tone(run["status"])]), "".join(rest).rstrip())
