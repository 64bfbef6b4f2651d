"""What Hypothesis chooses from. What is listed more often is drawn more often."""

from hypothesis import strategies as st
from machine.facts import HELPER, INVALID, ORDER, WAIT
from machine.stage import Ask
from machine.world import PROCESSES, Fault


def at(action, **points):
    """A fault for each of the first few times that an operation reaches each point."""
    return [Fault(action, point, skip) for point, times in points.items() for skip in range(times)]


REFUND, WIRE, SHIP = Ask("refund"), Ask("wire"), Ask("ship")
DEATHS = at("die", before_commit=7, after_commit=7, before_effect=1, after_effect=1, request=2)
# A run that is taken up again has fewer steps left.
EARLY_DEATHS = at("die", before_commit=3, after_commit=3)
LATE_DEATHS = [death._replace(skip=death.skip + 7) for death in at("die", before_commit=7, after_commit=7)]
FAILURES = at("fail", before_commit=6, after_commit=6) + at("fill", before_commit=4)
PAUSES = at("pause", request=2, authorize=1, before_start=2, before_effect=1, after_effect=1)
OUTAGES = at("overload", request=2)
BAD_REPLIES = at("refuse", request=2) + at("cut", request=2)
OVERFLOWS = at("overflow", request=2)

# There are few different calls, so that they often meet.
asks = st.sampled_from(
    [REFUND] * 6
    + [Ask("refund", 2), Ask("refund", 1, "refuses"), Ask("refund", 1, "breaks"), Ask("charge"), Ask("browse")] * 2
    + [Ask("charge", 2), Ask("charge", 1, "refuses"), Ask("email"), Ask("email", 1, "breaks")]
    + [WIRE, Ask("wire", 1, "breaks"), Ask("note"), Ask("note", 1, "breaks")]
    + [Ask("lookup"), Ask("lookup", 2), Ask("lookup", 1, "refuses")]
    + [SHIP, SHIP, Ask("ship", 2), Ask("inspect"), WIRE, Ask("wire", 2)]
    + [each._replace(is_respelled=True) for each in (REFUND, REFUND, WIRE, SHIP)]
    + [Ask("refund", INVALID)]
    + [
        Ask("pay", ORDER),
        Ask("lookup", finds=ORDER),
        Ask("grant"),
        Ask("grant", 2),
        Ask("book", 1, "drops"),
        Ask("tip"),
    ]
)


def _scripts_of(asks):
    replies = st.tuples(asks) | st.tuples(asks, asks) | st.tuples(asks, asks, asks)
    return st.tuples(st.tuples(asks)) | st.tuples(replies) | st.tuples(replies, replies)


helpers = st.builds(Ask, st.just(HELPER), st.sampled_from([1, 2]), st.just("ok"), _scripts_of(asks))
scripts = _scripts_of(st.sampled_from([False] * 7 + [True]).flatmap(lambda delegates: helpers if delegates else asks))

fault = st.sampled_from([None] * 24 + DEATHS + FAILURES + PAUSES * 2 + OUTAGES * 4 + BAD_REPLIES + OVERFLOWS * 3)
_death, _early_death = st.sampled_from(DEATHS), st.sampled_from(EARLY_DEATHS)
# For a request and its repeats.
faults = st.one_of(st.tuples(fault), *(st.tuples(_death, *[_early_death] * more, fault) for more in (1, 3, 5, 7)))
# For an operation that is a single transaction.
brief_fault = st.sampled_from(
    [None] * 8 + at("die", before_commit=1, after_commit=1) + at("fail", before_commit=1, after_commit=1)
)

on = st.integers(0, PROCESSES - 1)
approved = st.sampled_from([True, True, True, False])
edit = st.sampled_from([None, None, None, 1, 2])
# What a history is trimmed to.
sizes = st.sampled_from([None, None, 0, 400, 10**6])
if_busy = st.sampled_from(["queue", "queue", "join", "join", "refuse"])
prompts = st.sampled_from([{}] * 5 + [{"names": ORDER}] * 2 + [{"names": ORDER, "is_untrusted": True}])
# Two short stretches add up to more than a call may wait.
stretches = st.sampled_from([WAIT * 2 // 3, WAIT * 2])
# How far back to reach. Only recent runs are picked, so that one conversation meets many events.
back = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
