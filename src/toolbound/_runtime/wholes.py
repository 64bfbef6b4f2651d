"""Finds the whole of a result that was cut: in its run, where there is no journal, or else in the journal."""

from toolbound._core.entries import Cut
from toolbound._core.state import State
from toolbound._core.text import to_json
from toolbound._journal.store import Store


async def find_whole(state: State, call_id: str, journal: Store | None) -> Cut | None:
    """For a call of this run's conversation. A sub-agent knows only its own calls."""
    for run in reversed(state.ancestry()):
        if call := run.find(call_id):
            if not (cut := run.calls_with(call_id).cuts.get(call_id)):
                # A compaction may have shortened it in the history.
                return Cut(whole=to_json(call.result)) if call.outcome == "ok" else None
            if cut.whole is not None:
                return cut
            return await journal.whole(run.position.number, call_id) if journal else None
    return await journal.whole(state.position.number, call_id) if journal and not state.is_sub_agent else None
