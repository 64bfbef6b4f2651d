"""The lists of runs and conversations, and the figures, as one caller may see them."""

from dataclasses import dataclass, replace

from toolbound._audit import Masker, moment
from toolbound._core.text import shorten, to_json
from toolbound._core.values import Json
from toolbound._runtime import By, Scope, Selection, Store, Summary
from toolbound.service._access import Access
from toolbound.service._reading import Reading
from toolbound.service._throttle import CallerThrottle
from toolbound.service._views import conversation_for

# A search that cannot use an index scans at most this many runs per transaction, and per request.
_WINDOW, _MOST_SEARCHED = 1000, 20_000
_FEWEST_AT_ONCE = 10
_LONGEST_EXCERPT = 300
# A run with a higher number can have begun earlier by another machine's clock.
_SKEW_SECONDS = 600


def listed(run: Summary, access: Access) -> Json:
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
        "unsettled": run.unsettled,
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

    async def stats(self, by: By, wanted: Selection, access: Access) -> list[Json]:
        if not (selection := access.narrowed(wanted)):
            return []
        tenant = ... if selection.any_tenant and selection.tenant is None else selection.tenant
        async with self.reading.throttle.of(access):
            return await self.store.stats(by, Scope(tenant=tenant, caller=selection.caller, since=selection.since))


@dataclass
class Listing:
    """Builds one page of runs. Use it inside the caller's lane, and only with a selection that the caller may see."""

    store: Store
    throttle: CallerThrottle
    access: Access
    with_prompts: bool
    _prompts_read: int = 0

    async def page(self, selection: Selection, limit: int) -> Json:
        if selection.reason and not selection.phases:
            # Only stopped runs have a reason. Adding the phase lets the query use an index.
            selection = replace(selection, phases=["stopped"])
        if selection.words or selection.tool or selection.since or selection.until:
            return await self._search(selection, limit)
        found = await self.store.summaries(limit + 1, selection)
        runs = await self._listed(found[:limit])
        return {"runs": list(runs.values()), "next": found[limit - 1].number if len(found) > limit else None}

    async def _search(self, selection: Selection, limit: int) -> Json:
        """Search window by window. A page may be short or empty and still have a next page.

        A window counts only the runs that the caller may see, so the paging reveals nothing about other callers.
        """
        indexed = replace(selection, words=None, tool=None, since=None, until=None, reason=None)
        before, runs = selection.before, dict[int, Json]()
        for _ in range(_MOST_SEARCHED // _WINDOW):
            edge = await self.store.summaries(1, replace(indexed, before=before), skip=_WINDOW - 1)
            after = edge[0].number - 1 if edge else None
            runs |= await self._matches(replace(selection, before=before, after=after), limit + 1 - len(runs))
            if len(runs) > limit:
                return {"runs": list(runs.values())[:limit], "next": list(runs)[limit - 1]}
            before = edge[0].number if edge and edge[0].created > (selection.since or 0) - _SKEW_SECONDS else None
            if before is None or self._prompts_read >= _WINDOW:
                break
        return {"runs": list(runs.values()), "next": before}

    async def _matches(self, window: Selection, enough: int) -> dict[int, Json]:
        words, runs = window.words, dict[int, Json]()
        # The journal searches its entries as stored, so escape the words as JSON.
        window = replace(window, words=words and to_json(words)[1:-1])
        at_once = max(enough, _FEWEST_AT_ONCE)
        while len(runs) < enough and (found := await self.store.summaries(at_once, window)):
            runs |= await self._listed(found, words)
            if len(found) < at_once:
                break
            window = replace(window, before=found[-1].number)
        return runs

    async def _listed(self, found: list[Summary], words: str | None = None) -> dict[int, Json]:
        runs = {run.number: listed(run, self.access) for run in found}
        if not self.with_prompts and not words:
            return runs
        prompts, shown = await self._prompts(found), {}
        for number, run in runs.items():
            # Match only the masked text that the caller may read. Otherwise repeated searches could reveal a secret.
            readable = [prompts.get(number, ""), run["id"], run["conversation"], run["caller"] or ""]
            if number in prompts and (not words or any(words.lower() in text.lower() for text in readable)):
                shown[number] = run | {"prompt": shorten(prompts[number], _LONGEST_EXCERPT)}
        return shown

    async def _prompts(self, runs: list[Summary]) -> dict[int, str]:
        """The runs' prompts. Those of other callers are masked."""
        self._prompts_read += len(runs)
        others = [run for run in runs if not self.access.owns(run.identity)]
        prompts, secrets = await self.store.prompts(runs, to_mask=others)

        def masked() -> dict[int, str]:
            return {
                number: Masker(secrets=secrets[number]).text(prompts[number]) for number in prompts.keys() & secrets
            }

        return prompts | await self.throttle.compute(masked) if others else prompts
