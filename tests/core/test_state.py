import copy
import pickle

import pytest
from entries import CRASH, asks, decides, gets, says, started, starts, state_after
from support import assistant, user

from toolbound import Failure
from toolbound._core.entries import BackedUp, Ended, Held, Noted
from toolbound._core.errors import IllegalEntry
from toolbound._core.transcript import Transcript, as_opening

HELD = [asks("write"), Held("write", "approval_required")]
WAITING = [*HELD, Ended("waiting")]
FAILED = Ended("stopped", "api_error", Failure("overloaded_error", "Busy."))


@pytest.mark.parametrize(
    ("before", "entry", "objection"),
    [
        ([], started(), "has started already"),
        ([says(), Ended("answered")], CRASH, "has ended as answered"),
        ([Ended("stopped", "cancelled")], says(), "has ended as cancelled"),
        ([FAILED], says(), "it is stopped"),
        ([asks("read")], says(), "a call has no result"),
        ([asks("read")], Noted("Hm."), "a call has no result"),
        ([asks("read")], Ended("stopped", "deadline"), "a call has no result"),
        ([asks("read")], Ended("waiting"), "no call is held"),
        ([asks("read"), gets("read")], Ended("answered"), "no answer"),
        ([asks("read")], gets("other"), "call other is not open"),
        ([asks("read", "write"), gets("read")], gets("read"), "call read is not open"),
        (HELD, starts(), "not approved"),
        ([*HELD, decides(approved=False)], starts(), "not approved"),
        ([*WAITING, decides()], starts(), "it is waiting"),
        ([*HELD, decides(), BackedUp()], starts(), "not approved"),
        ([asks("write"), starts()], starts(), "started already"),
    ],
)
def test_an_entry_that_cannot_follow_is_refused_and_changes_nothing(before, entry, objection):
    state = state_after(*before)
    with pytest.raises(IllegalEntry, match=f"{type(entry).__name__} cannot follow in run r: .*{objection}"):
        state.apply(entry)
    assert state.entries[1:] == before


@pytest.mark.parametrize(
    ("entries", "name", "status"),
    [
        ([], "running", "running"),
        (WAITING, "waiting", "waiting"),
        ([*WAITING, decides()], "decided", "running"),
        ([*WAITING, decides(), BackedUp()], "waiting", "waiting"),
        ([FAILED], "stopped", "stopped"),
        ([says(), Ended("answered")], "answered", "answered"),
    ],
)
def test_how_a_run_stands(entries, name, status):
    phase = state_after(*entries).phase
    assert (phase.name, phase.status) == (name, status)


EARLIER = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.mark.parametrize(
    ("history", "parts"),
    [
        (EARLIER, [(0, 4)]),
        ([*EARLIER, user("e")], [(0, 4), user("e")]),
        ([user("mended"), *EARLIER[1:]], [user("mended"), (1, 4)]),
        ([*EARLIER[:1], *EARLIER[2:]], [(0, 1), (2, 4)]),
    ],
)
def test_a_history_stores_only_what_the_run_before_lacks(history, parts):
    whole = [*history, user("Next.")]
    assert as_opening(whole, EARLIER) == [*parts, user("Next.")]
    assert Transcript(as_opening(whole, EARLIER), []).following(list(EARLIER)) == whole


def test_the_end_of_a_long_conversation_can_be_copied_and_pickled():
    state = None
    for number in range(2000):
        state = state_after(says(), Ended("answered"), number=number, parent=state)
    assert len(pickle.loads(pickle.dumps(state)).ancestry()) == len(copy.deepcopy(state).ancestry()) == 2000
