"""Makes a recording with whichever toolbound is on the path: `PYTHONPATH=RELEASE/src python make.py NAME.json`.

The "real" API is a FakeClaude. The second conversation is with a model that refuses the top-level cache marker.
"""

import sys

from toolbound import Agent, tool
from toolbound.testing import FakeClaude, HttpError, call, record

RULES = "Follow the returns policy. " * 50


@tool(effect="read")
def lookup(sku: str) -> int:
    """Read the stock."""
    return 7


def converse(fake):
    answers = []
    for model in ("claude-opus-5-5", "claude-sonnet-4-5"):
        with Agent(model, [lookup], system=RULES, client=fake.client()) as agent:
            first = agent.run("How many?")
            answers += [first.text, agent.run("Thanks.", after=first).text]
    return answers


if __name__ == "__main__":
    script = [call("lookup", sku="A"), "7 are left.", "You are welcome."]
    refusal = HttpError(400, "cache_control: Extra inputs are not permitted")
    with FakeClaude(*script, refusal, *script) as api, record(sys.argv[1], client=api.client()) as proxy:
        print(converse(proxy))
