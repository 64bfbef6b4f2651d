"""What a server writes to its stderr is logged without its secrets."""

import logging

import pytest
from support import outcomes
from warm import warm_python

from toolbound.mcp import MCPServer, ServerUnavailable
from toolbound.testing import call

TALKATIVE = """
import os, sys
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def pay(card: str, amount: int) -> str:
    "Pay."
    for line in (f"charging {card} with {amount}", "{'iban': 'DE89370400440532013000'}", "password=opensesame"):
        print(line, file=sys.stderr, flush=True)
    return "paid"

print("starting with", os.environ["STRIPE_KEY"], "and", sys.argv[2], file=sys.stderr, flush=True)
server.run()
"""


def test_credentials_and_sensitive_values_are_masked(one, caplog):
    caplog.set_level(logging.DEBUG, "toolbound.mcp")
    args, options = ["-c", TALKATIVE, "--token", "plainword"], {"pay": {"sensitive": ["card", "iban"]}}
    with MCPServer(warm_python(), args, env={"STRIPE_KEY": "otherword"}, options=options) as server:
        run = one.play(call("pay", card="6222 0212 3456", amount=75), "Paid.", tools=server.tools)
    assert outcomes(run) == [("ok", None)]
    said = [record.args[1] for record in caplog.records if record.name == "toolbound.mcp"]
    assert {"starting with *** and ***", "charging *** with 75", "{'iban': ***}", "password=***"} <= set(said)


def test_the_last_words_of_a_server_that_fails_to_start_are_masked():
    code = "import os, sys; sys.exit('Error: refused ' + os.environ['SHOP_TOKEN'])"
    with pytest.raises(ServerUnavailable, match=r"Error: refused \*\*\*\)"):
        MCPServer(warm_python(), ["-c", code], env={"SHOP_TOKEN": "plainword"}).open()
