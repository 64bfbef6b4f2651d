"""A rehearsal of a real model's conversations. `scripts/bench rehearsal` takes all of them."""

import pytest
from support import ROOT


def test_every_planted_change_is_found_and_no_harmless_one_and_no_tool_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import rehearsal

    if not rehearsal.FOLDER.is_dir():
        pytest.skip("the conversations are not part of the project")
    with rehearsal.stored(slice(1)) as airline:
        found = {label: set(rehearsal.judged(airline, label)) for label in rehearsal.CHANGES}
    assert (found, airline.ran) == ({label: {True} for label in rehearsal.CHANGES}, 0)
