"""A good recording is not overwritten by accident."""

import os
import subprocess
import sys

import pytest
from support import MODEL

from toolbound import Agent
from toolbound.testing import record

TWICE = """
import pytest

@pytest.mark.claude_recording("one.json")
@pytest.mark.parametrize("n", [1, 2])
def test_it(n):
    pass
"""


def test_a_block_that_raises_records_nothing(one, tmp_path):
    one.fake.add("Half.")
    with pytest.raises(KeyError), record(tmp_path / "chat.json", client=one.client()) as recorder:
        with Agent(MODEL, client=recorder.client()) as agent:
            assert agent.run("Go.").text == "Half."
        raise KeyError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_two_tests_cannot_record_to_one_file(one, tmp_path):
    (tmp_path / "test_twice.py").write_text(TWICE)
    env = os.environ | {"ANTHROPIC_BASE_URL": one.fake.url, "ANTHROPIC_API_KEY": "dummy-key"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--record-claude"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert ("1 passed, 1 error" in done.stdout, "a file of its own" in done.stdout) == (True, True)
