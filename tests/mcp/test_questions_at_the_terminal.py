"""`toolbound run --mcp` puts a server's question to its user, also without a journal."""

import json

import pytest
from support import MODEL, ROOT, cli
from warm import warm_python

from toolbound.testing import FakeClaude, call


@pytest.mark.parametrize(
    ("typed", "result"), [("y\nspam\n\n", "deleted a: spam, 7"), ("", None)], ids=["answered", "nobody is there"]
)
def test_a_question_is_asked_without_a_journal(tmp_path, typed, result):
    server = {"command": warm_python(), "args": [str(ROOT / "tests/mcp_servers/asking.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": server}}))
    with FakeClaude(call("delete", name="a"), "Well.") as fake:
        env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}
        done = cli("run", "--mcp", "mcp.json", "Delete a.", env=env, cwd=tmp_path, input=typed)
        (got,) = fake.requests[-1].results
    assert (done.returncode, (tmp_path / "done").exists(), got.get("is_error", False)) == (0, bool(result), not result)
    assert not result or result in str(got["content"])
