"""What a user's type checker sees."""

import subprocess
import sys

import pytest

PROGRAM = '''
from typing import TypedDict, assert_type
from toolbound import Agent, Context, Run, tool

@tool
def bare(sku: str) -> int:
    """Bare."""
    return 1

class Shop:
    @tool(effect="read", approval=lambda ctx, args: args["n"] > 1)
    async def method(self, ctx: Context[dict[str, int]], n: int) -> str:
        """Method."""
        assert_type(ctx.deps, dict[str, int])
        return ""

class Stock(TypedDict):
    n: int

assert_type(Agent("m", output=Stock).run("Hi.").output, Stock)
assert_type(Agent("m", output=list[int]).get("r").output, list[int])

async def main() -> None:
    assert_type(bare("A"), int)
    assert_type(await Shop().method(Context(), n=1), str)
    bare(1)  # type: ignore[arg-type]
    assert_type(Agent("m", [bare, Shop().method, {"type": "x"}]).run("Hi.", deps=1), Run)
    Agent("m").run("Hi.", dep=1)  # type: ignore[call-arg]
'''


@pytest.mark.slow
def test_tools_and_runs_keep_their_types(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file", "mypy.ini", "program.py"]
    # The SDK takes a minute to analyse, and none of its types is in our API.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-anthropic.*]\nfollow_imports = skip\n")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("Success"), done.stdout
