"""What a notice says. It leaves our process, so all of it is masked."""

from urllib.parse import quote

from toolbound._audit import Masker, behind_reasons, call_view, moment
from toolbound._core.entries import Joined
from toolbound._core.state import State
from toolbound._core.text import copied, shorten, text_of
from toolbound._core.values import Identity, Json
from toolbound._journal.notices import NoticeRow

_LONGEST_REQUEST = 2000


def notice_view(notice: NoticeRow, state: State, console_url: str | None) -> Json | None:
    """The notice as `notify` gets it, or None if nobody is needed any more."""
    masker, caller = Masker(state), Identity.of(state.settings.caller)
    said = [
        state.transcript.prompt["content"],
        *(entry.content for entry in state.entries if isinstance(entry, Joined)),
    ]
    shown: Json = {
        "id": notice.id,
        "type": notice.type,
        "timestamp": moment(notice.created),
        "run_id": state.id,
        "conversation": state.position.conversation,
        "agent": state.started.agent,
        "caller": caller.id,
        "tenant": caller.tenant,
        "request": "\n".join(
            shorten(masker.text(text_of(each)), max(_LONGEST_REQUEST // len(said), 20)) for each in said
        ),
        "link": f"{(console_url or '').rstrip('/')}/#/runs/{quote(state.id, safe='', errors='replace')}",
        "call_id": None,
        "tool": None,
        "input": None,
    }
    if notice.type == "run.stopped":
        error = state.ended.error
        return shown | {"reasons": ["api_error"], "error": error and masker.text(error.message)}
    calls = state.pending if notice.type == "call.waiting" else state.unsettled
    if not (call := next((call for call in calls if call.id == notice.call_id), None)):
        return None
    call = masker.call(state, call)
    view, until = call_view(call), state.calls_with(call.id).until.get(call.id)
    shown |= {
        "call_id": call.id,
        "tool": call.name,
        "input": call.input,
        "reasons": list(call.reasons or [call.reason]),
    }
    shown |= {name: view[name] for name in ("arguments", "cause", "question") if name in view} | behind_reasons(call)
    if notice.type == "call.waiting":
        shown["expires"] = until and moment(until)
    result: Json = copied(shown)
    return result
