"""The lists of runs and conversations, and the figures, as one caller may see them."""

from dataclasses import dataclass, replace
from datetime import tzinfo

from toolbound._audit import Masker, moment
from toolbound._core import money
from toolbound._core.searching import has_all
from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound._runtime import By, Scope, Selection, Store, Summary
from toolbound.service._access import Access
from toolbound.service._reading import Reading
from toolbound.service._throttle import CallerThrottle
from toolbound.service._views import conversation_for

# A search that cannot use an index scans at most this many runs per transaction, and per request.
_WINDOW, _MOST_SEARCHED = 1000, 20_000
# It also ends after this many characters of prompts that are too long for their rows. Each counts for at least a
# thousandth of that.
_MOST_READ = 20_000_000
_AT_ONCE = 25
_LONGEST_EXCERPT = 300
# A run with a higher number can have begun earlier by another machine's clock.
_SKEW_SECONDS = 600


def listed(run: Summary, access: Access) -> Json:
    is_running = run.phase.status == "running"
    return {
        "id": run.id,
        "conversation": conversation_for(run.conversation, run.identity, access),
        "status": run.phase.status,
        "reason": run.reason,
        "caller": run.caller,
        "tenant": run.tenant,
        "agent": run.agent,
        "version": run.version,
        "created": moment(run.created),
        "updated": moment(run.updated),
        "queued": run.phase.name == "queued",
        "cancelling": bool(run.must_stop) and is_running,
        "unsettled": run.unsettled,
        # Its row has only what a running run had cost by its last pause.
        "cost": None if is_running else money.for_json(run.cost),
    }


@dataclass(frozen=True)
class Lists:
    store: Store
    reading: Reading

    async def runs(self, wanted: Selection, limit: int, access: Access, *, with_prompts: bool) -> Json:
        if wanted.conversation is not None:
            wanted = replace(wanted, conversation=await self.reading.id_for(wanted.conversation, access, wanted))
        if not (selection := access.narrowed(wanted)):
            return {"runs": [], "next": None}
        async with self.reading.throttle.of(access):
            return await Listing(self.store, self.reading.throttle, access, with_prompts).page(selection, limit)

    async def conversations(self, whose: Selection, limit: int, access: Access) -> Json:
        page = await self.runs(replace(whose, only_last=True), limit, access, with_prompts=True)
        found = [
            {"id": run["conversation"], "caller": run["caller"], "tenant": run["tenant"], "last_run": run}
            for run in page["runs"]
        ]
        return {"conversations": found, "next": page["next"]}

    async def stats(self, by: By, wanted: Selection, zone: tzinfo, access: Access) -> Json:
        if not (whose := access.narrowed(wanted)):
            return {"by": by, "rows": [], "oldest_notice": None}
        tenant = ... if whose.any_tenant and whose.tenant is None else whose.tenant
        scope = Scope(tenant=tenant, caller=whose.caller, since=whose.since, until=whose.until, zone=zone)
        async with self.reading.throttle.of(access):
            rows = await self.store.stats(by, scope)
            oldest = await self.store.oldest_notice(whose) if access.sees_others else None
        return {"by": by, "rows": rows, "oldest_notice": oldest and moment(oldest)}


@dataclass
class Listing:
    """Builds one page of runs. Use it inside the caller's lane, and only with a selection that the caller may see."""

    store: Store
    throttle: CallerThrottle
    access: Access
    with_prompts: bool
    _characters_read: int = 0
    _false_matches: int = 0

    async def page(self, selection: Selection, limit: int) -> Json:
        if selection.reason and not selection.phases:
            # Only stopped runs have a reason. Adding the phase lets the query use an index.
            selection = replace(selection, phases=["stopped"])
        indexed = replace(selection, words=(), caller_words=(), tool=None, outcome=None, since=None, until=None)
        if selection != indexed:
            return await self._search(selection, replace(indexed, reason=None), limit)
        found = await self.store.summaries(limit + 1, selection)
        runs = await self._listed(found[:limit], selection)
        return {"runs": list(runs.values()), "next": found[limit - 1].number if len(found) > limit else None}

    async def _search(self, selection: Selection, indexed: Selection, limit: int) -> Json:
        """Search window by window. A page may be short or empty and still have a next page.

        A window counts only the runs that the caller may see, so the paging reveals nothing about other callers.
        """
        before, runs = selection.before, dict[int, Json]()
        if before is None and selection.until:
            before = await self._skip_to(selection.until, indexed)
        for _ in range(_MOST_SEARCHED // _WINDOW):
            edge = await self.store.summaries(1, replace(indexed, before=before), skip=_WINDOW - 1)
            after = edge[0].number - 1 if edge else None
            gave_up_at = await self._add_matches(runs, replace(selection, before=before, after=after), limit + 1)
            if len(runs) > limit:
                return {"runs": list(runs.values())[:limit], "next": list(runs)[limit - 1]}
            has_more = edge and edge[0].created > (selection.since or 0) - _SKEW_SECONDS
            before = gave_up_at or (edge[0].number if has_more else None)
            if gave_up_at or before is None or self._false_matches >= _WINDOW:
                break
        return {"runs": list(runs.values()), "next": before}

    async def _skip_to(self, until: float, indexed: Selection) -> int | None:
        """A number from which on every run began too late. Runs are numbered in order, so bisection needs no index."""
        newest = await self.store.summaries(1, indexed)
        low, high = 0, newest[0].number + 1 if newest else 0
        while high - low > _WINDOW:
            middle = (low + high) // 2
            found = await self.store.summaries(1, replace(indexed, before=middle + 1))
            if found and found[0].created > until + _SKEW_SECONDS:
                high = found[0].number
            else:
                low = middle
        return high or None

    async def _add_matches(self, runs: dict[int, Json], window: Selection, enough: int) -> int | None:
        """Add a window's matches until there are `enough`. If too much has been read, return the last run's number."""
        while len(runs) < enough and (found := await self.store.summaries(_AT_ONCE, window)):
            last = self._last_to_read(found) if window.words else None
            found = [run for run in found if run.number >= (last or 0)]
            runs |= await self._listed(found, window)
            self._false_matches += sum(run.number not in runs and not run.unindexed for run in found)
            if last or len(found) < _AT_ONCE:
                return last
            window = replace(window, before=found[-1].number)
        return None

    def _last_to_read(self, runs: list[Summary]) -> int | None:
        """Only a long prompt ends a page, since it is read whatever the words are. Another could betray a secret."""
        for run in runs:
            self._characters_read += run.unindexed and max(run.unindexed, _MOST_READ // 1000)
            if self._characters_read >= _MOST_READ:
                return run.number
        return None

    async def _listed(self, found: list[Summary], wanted: Selection) -> dict[int, Json]:
        found = [run for run in found if has_all(wanted.caller_words, run.caller or "")]
        runs = {run.number: listed(run, self.access) for run in found}
        if not self.with_prompts and not wanted.words:
            return runs
        prompts = await self._prompts(found)

        def matches() -> dict[int, Json]:
            # Match only the masked text that the caller may read. Otherwise repeated searches could reveal a secret.
            return {
                number: run | {"prompt": shorten(prompts[number], _LONGEST_EXCERPT)}
                for number, run in runs.items()
                if number in prompts
                and has_all(wanted.words, prompts[number], run["id"], run["conversation"], run["caller"] or "")
            }

        return await self.throttle.compute(matches) if wanted.words else matches()

    async def _prompts(self, runs: list[Summary]) -> dict[int, str]:
        """The runs' prompts. Those of other callers are masked."""
        others = [run for run in runs if not self.access.owns(run.identity)]
        prompts, secrets = await self.store.prompts(runs, to_mask=others)

        def masked() -> dict[int, str]:
            return {
                number: Masker(secrets=secrets[number]).text(prompts[number]) for number in prompts.keys() & secrets
            }

        return prompts | await self.throttle.compute(masked) if others else prompts
