"""The pytest plugin, in a pytest of its own."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, THOUGHT

from toolbound.testing import FakeClaude, call

APPLICATION = '''
import asyncio, os, sys, pytest
from toolbound import Agent, AsyncAgent, tool
from toolbound.testing import call

@tool(effect="read")
def lookup(sku: str) -> int:
    """Read the stock."""
    return 7

agent = Agent("claude-opus-5-5", [lookup])
'''
SCRIPTED = """
@pytest.mark.parametrize("answer", ["One.", "Two."])
def test_shared_agent(fake_claude, answer):
    fake_claude.add(call("lookup", sku="A"), answer)
    assert agent.run("Go.").text == answer
    assert fake_claude.requests[0].headers["authorization"] == "Bearer fake-key"
    assert "outer" not in str(fake_claude.requests[0].headers)

def test_async_agent(fake_claude):
    fake_claude.add("Hello.")
    assert asyncio.run(AsyncAgent("claude-opus-5-5").run("Go.")).text == "Hello."

def test_unnoticed_rejection(fake_claude):
    assert agent.run("Go.").status == "stopped"

def test_expected_rejection(fake_claude):
    agent.run("Go.")
    assert fake_claude.rejections.pop()

def test_environment_is_restored():
    assert os.environ["ANTHROPIC_API_KEY"] == "outer-key" and os.environ["no_proxy"] == "inner.test"
"""
RECORDED = """
@pytest.mark.claude_recording("recordings/stock.json")
def test_stock():
    assert agent.run(os.environ.get("PROMPT", "How many?")).text == "7 are left."
"""


def run_pytest(folder, source, *args, **env):
    (folder / "test_application.py").write_text(source)
    # Without autoloading, `-p` is the only way in, whether or not the entry point is installed.
    command = [sys.executable, "-m", "pytest", "-p", "toolbound.testing._plugin", "--strict-markers", folder, *args]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ANTHROPIC_API_KEY": "outer-key"} | env
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=env, timeout=150).stdout


def test_the_fixture_serves_default_clients_and_fails_on_a_rejection(tmp_path):
    with FakeClaude() as proxy:
        env = {"HTTP_PROXY": proxy.url, "no_proxy": "inner.test", "ANTHROPIC_AUTH_TOKEN": "outer-token"}
        output = run_pytest(tmp_path, APPLICATION + SCRIPTED, **env)
    assert "1 failed, 5 passed in" in output, output
    assert "::test_unnoticed_rejection" in output and "FakeClaude rejected a request: " in output


@pytest.mark.slow
def test_recording_happens_only_when_asked_for(tmp_path):
    with FakeClaude([THOUGHT, call("lookup", sku="A")], "7 are left.") as real:

        def run(*args, **env):
            return run_pytest(tmp_path, APPLICATION + RECORDED, *args, ANTHROPIC_BASE_URL=real.url, **env)

        assert "run pytest --record-claude" in run()
        assert real.requests == []
        assert "1 passed in" in run("--record-claude")
        assert "1 passed in" in run()
        changed = run(PROMPT="How few?")
    assert "1 failed in" in changed and '+messages.0.content: "How few?"' in changed, changed
    assert [request.headers["authorization"] for request in real.requests] == ["Bearer outer-key"] * 2


@pytest.mark.slow
def test_the_manuals_tests_pass(tmp_path):
    page = (ROOT / "docs" / "guides/testing.md").read_text("utf-8").partition("Outside pytest")[0]
    source = "\n".join(re.findall(r"^```py\w*\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    with FakeClaude(call("lookup_stock", sku="DEMO-001"), "7 are left.") as real:
        output = run_pytest(tmp_path, source, "--record-claude", ANTHROPIC_BASE_URL=real.url)
    assert "3 passed in" in output, output


def test_nothing_heavy_is_imported_at_the_start(tmp_path):
    heavy = {"anthropic", "httpx2", "jsonschema_rs", "pydantic", "rich", "typer"}
    output = run_pytest(tmp_path, f"import sys\ndef test_it(): assert not {heavy} & sys.modules.keys()")
    assert "1 passed in" in output, output
