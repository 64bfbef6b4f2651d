"""Finds and shows the runs and the conversations that a caller may see."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import HTTPException

from toolbound import RunNotFound
from toolbound._audit import Masker, for_user, fragment, timeline
from toolbound._core.state import State
from toolbound._core.values import Call, Identity, Json
from toolbound._runtime import Selection, Settings, Store, Stored, Summary
from toolbound.service._access import Access
from toolbound.service._names import id_of
from toolbound.service._throttle import CallerThrottle
from toolbound.service._views import View

T = TypeVar("T")


class Reading:
    def __init__(self, store: Store, agent: Settings) -> None:
        self._store = store
        self._agent = agent
        self.throttle = CallerThrottle()

    async def find(self, run_id: str, access: Access, *, own: bool = False) -> Summary:
        """Find a run that the caller may see. Another caller's run looks exactly like one that does not exist."""
        summary = await self._store.summary(run_id)
        if not (access.owns if own else access.sees)(summary.identity):
            raise RunNotFound
        return summary

    async def read(self, run: Summary) -> Stored:
        stored = await self._store.read_alone(run.id)
        # If the run was erased in between, another caller's may have taken its id.
        if stored.summary.number != run.number:
            raise RunNotFound
        return stored

    async def view(self, state: State, access: Access, *, must_stop: bool = False, is_small: bool = False) -> Json:
        """The caller's view of a run that has just been started or changed."""

        def show() -> Json:
            return View(state, access).run(must_stop=must_stop)

        return show() if is_small else await self.throttle.compute_for(access, show)

    async def run(self, run_id: str, access: Access) -> Json:
        def show(run: Stored) -> Json:
            view = View(run.state, access)
            return view.whole(run.summary) | {"stranded": list(map(view.call, self._stranded(run.state)))}

        return await self._show(run_id, access, show)

    def _stranded(self, state: State) -> list[Call]:
        """The approved calls that keep a run of ours from going on, because their tools are gone."""
        approved = [call for run in state.family for call in run.calls.approved_to_start]
        gone = [call for call in approved if not self._agent.toolbox.tool_for(state, call.id)]
        return gone if gone and self._agent.owns(state) else []

    async def steps(self, run_id: str, access: Access) -> Json:
        return {"steps": await self._show(run_id, access, lambda run: View(run.state, access).whole_steps(run))}

    async def timeline(self, run_id: str, access: Access) -> str:
        """As HTML."""

        def page(run: Stored) -> str:
            if not access.sees_calls:
                raise HTTPException(403, "This page shows the inputs and results of tools, which are for approvers.")
            whole = timeline(run.state, run.records, Masker(run.state))
            return fragment(whole if access.is_approver else whole | {"steps": list(map(for_user, whole["steps"]))})

        return await self._show(run_id, access, page)

    async def _show(self, run_id: str, access: Access, show: Callable[[Stored], T]) -> T:
        async with self.throttle.of(access):
            stored = await self.read(await self.find(run_id, access))
            return show(stored) if stored.is_small else await self.throttle.compute(lambda: show(stored))

    # Conversations

    async def id_for(self, name: str, access: Access, whose: Selection) -> str:
        """The id of the conversation `name`.

        An approver or a reader names another caller's by its id, or by its name and caller.
        """
        if whose.caller is not None:
            return await id_of(self._store, name, Identity(whose.caller, whose.tenant or access.caller.tenant))
        own = await id_of(self._store, name, access.identity)
        return name if access.sees_others and not await self._store.caller_of(own) else own

    async def find_conversation(self, name: str, access: Access, whose: Selection) -> tuple[str, Identity]:
        conversation = await self.id_for(name, access, whose)
        if not (owner := await self._store.caller_of(conversation)) or not access.sees(owner):
            raise HTTPException(404, "There is no such conversation.")
        return conversation, owner

    async def transcript(self, name: str, limit: int, access: Access, whose: Selection, around: str | None) -> Json:
        """A page of a conversation's runs, in the order in which their prompts were sent.

        They are the last ones before `whose.before`, the first ones after `whose.after`, or those `around` a run.
        """
        conversation, owner = await self.find_conversation(name, access, whose)
        if around is not None and (middle := await self.find(around, access)).conversation != conversation:
            raise RunNotFound
        # One more on each side than a page can hold shows whether the conversation goes on there.
        edge = middle.number if around is not None else whose.before if whose.after is None else whose.after + 1
        earlier, rest = await self._store.beside(conversation, edge, limit + 1)
        if around is not None:
            first = max(0, min(len(earlier) - limit // 2, len(earlier) + len(rest) - limit))
            end = first + limit
        elif whose.after is not None:
            first, end = len(earlier), len(earlier) + limit
        else:
            first, end = max(0, len(earlier) - limit), len(earlier)
        near = [*earlier, *rest]
        found = near[first:end]

        def show(runs: list[Stored]) -> list[Json]:
            views = ((View(state, access), summary) for summary, state, _ in runs)
            return [view.whole(summary) | {"messages": list(view.messages())} for view, summary in views]

        async with self.throttle.of(access):
            runs = await self._store.load_alone([run for run in found if run.identity == owner])
            turns = await self.throttle.compute(lambda: show(runs))
        about = {"id": name if access.owns(owner) else conversation, "caller": owner.id, "tenant": owner.tenant}
        return about | {
            "runs": turns,
            "next": found[0].number if found and first > 0 else None,
            "later": found[-1].number if found and end < len(near) else None,
        }
