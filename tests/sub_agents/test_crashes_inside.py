"""A process that is killed at any step of a sub-agent's work."""

import signal
from collections import Counter
from itertools import count

import pytest
from crashing import finish, notes, once_free, patience_for, start
from nesting import make_agent, model, work
from support import assert_continuable

from toolbound.testing import FakeClaude


def calls_of(run):
    return [*run.calls, *(call for child in run.children.values() for call in calls_of(child))]


@pytest.mark.slow
def test_it_resumes_inside_the_child_and_doubles_nothing(journal, tmp_path):
    outcomes, crashed = Counter(), []
    with FakeClaude(then=model) as fake:
        for stop_at in count():
            (process := start(work, fake.url, journal, tmp_path / f"{stop_at}", f"r{stop_at}", stop_at)).join()
            if process.exitcode != -signal.SIGKILL:
                break
            crashed.append(f"{stop_at}")
        for name in crashed:
            with make_agent(fake.url, journal, tmp_path / name) as agent:
                run = once_free(lambda: finish(agent, f"r{name}"), patience_for(journal))  # noqa: B023
            assert_continuable(run)
            effects, calls = Counter(id for (id,) in notes(tmp_path / name, "effect")), calls_of(run)
            assert run.text == "Done." and len(calls) == len({call.id for call in calls}) <= 5
            for call in (call for call in calls if call.name in ("write", "pay")):
                assert effects[call.id] in {"ok": [1], "unknown": [0, 1]}[call.outcome], (name, call)
                outcomes[call.outcome] += 1
        # Each of the three runs asks twice, and no reply that was stored is asked for again.
        assert process.exitcode == 0 and fake.rejections == [] and len(fake.requests) <= 6 * (len(crashed) + 1)
    assert len(crashed) > 20 and outcomes["unknown"] == 4
