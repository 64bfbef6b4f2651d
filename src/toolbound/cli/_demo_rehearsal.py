"""The demo's last scene: a few runs are stored, and a changed agent is rehearsed on them."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolbound import Agent
from toolbound.cli._demo_shop import sample_tools, stand_in
from toolbound.cli._terminal import say
from toolbound.testing import FakeClaude, Request

_PROMPTS = {
    "stock": "How many DEMO-001 are in stock?",
    "small-order": "Order 2 of DEMO-001.",
    "large-order": "Order 8 of DEMO-001.",
}
_NEW_SYSTEM = "Stock is short. Order at most 5 units at a time."


def _obedient(request: Request) -> Any:
    """The stand-in, which also keeps to a limit that its system prompt sets."""
    step, limit = stand_in(request), re.search(r"at most (\d+)", str(request.get("system")))
    if limit and isinstance(step, dict) and step["name"] == "place_order":
        step["input"]["quantity"] = min(step["input"]["quantity"], int(limit[1]))
    return step


def rehearse() -> None:
    with TemporaryDirectory(prefix="toolbound-demo-") as folder, FakeClaude(then=_obedient) as fake:
        old = Agent("stand-in", sample_tools(), client=fake.client(), journal=Path(folder, "runs.db"))
        new = Agent("stand-in", sample_tools(), client=fake.client(), system=_NEW_SYSTEM)
        with old, new:
            for run_id, prompt in _PROMPTS.items():
                old.run(prompt, run_id=run_id)
                say((f"stored {run_id}: ", "dim"), prompt)
            say(("new system prompt: ", "dim"), _NEW_SYSTEM)
            for line in str(new.rehearse(old.runs())).splitlines():
                say(line)
