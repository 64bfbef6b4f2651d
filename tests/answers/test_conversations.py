"""The checks, on a real model's conversations."""

import runpy

import pytest
from support import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "conversations.py"))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not BENCHMARK["FOLDER"].is_dir(), reason="the conversations are not part of the project")
def test_they_raise_no_false_alarm_and_miss_little():
    counts, _ = BENCHMARK["measure"]()
    assert (counts["held"], counts["sent back"]) == (0, 0)
    assert counts["figures fail"] / counts["with figures"] < 0.04
    assert counts["prices caught"] / counts["prices"] > 0.9
    assert counts["stopped"] / counts["failed writes"] > 0.9
