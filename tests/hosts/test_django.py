"""The manual's Django agent, in transactions and out of them. Django's settings are global, so it gets a process."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import json, pathlib, threading, time, django
django.setup()
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from shop.assistant import agent, lookup_stock, place_order
from shop.models import Order, Product
from toolbound import Agent, Caller, tool

opened, seen = [], {}

def note(connection, **_):
    if threading.current_thread() is not threading.main_thread():
        opened.append(connection)

connection_created.connect(note)

def left_open(agent, prompt):
    opened.clear()
    outcome = agent.run(prompt, caller=Caller("ann")).calls[0].outcome
    return outcome, len(opened), sum(each.connection is not None for each in opened)

def query(*_):
    return Product.objects.exists()

guarded = tool(lookup_stock.__wrapped__, effect="read", authorize=query, approval=query, visible=query)
hooks = {"system": lambda ctx: str(query()), "approver": query, "on_event": query}
seen["closed"] = left_open(agent, "stock")
seen["not closed"] = left_open(Agent("m", [lookup_stock]), "stock")
seen["hooks"] = left_open(Agent("m", [guarded], thread_cleanup=connections.close_all, **hooks), "stock")

(hold := pathlib.Path("hold-late")).touch()
hasty = Agent("m", [tool(place_order.__wrapped__, timeout=0.2)], journal="runs.db")
run = hasty.run("order", caller=Caller("late"))
hold.unlink()
while (outcome := hasty.get(run.id).calls[0].outcome) == "unknown":
    time.sleep(0.01)
seen["late"] = run.calls[0].outcome, outcome

connection.settings_dict["OPTIONS"].update(timeout=0.05, transaction_mode="DEFERRED")
connection.close()
with transaction.atomic():
    Product.objects.update(stock=5)
    seen["read"] = agent.run("stock").text
    seen["locked"] = agent.run("order", caller=Caller("locked")).calls[0].outcome
with transaction.atomic():
    seen["rolled back"] = agent.run("order", caller=Caller("undone")).calls[0].outcome
    transaction.set_rollback(True)
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(project):
    printed = project.launch("-c", SCRIPT, stdout=subprocess.PIPE).stdout.read()
    assert printed, project.log
    return json.loads(printed)


def test_thread_cleanup_closes_the_connection_that_read_a_lazy_result(seen):
    assert (seen["closed"], seen["not closed"]) == (["ok", 1, 0], ["ok", 1, 1])


def test_guards_and_hooks_use_the_orm_and_leave_no_connection_open(seen):
    outcome, opened, still_open = seen["hooks"]
    assert (outcome, opened >= 7, still_open) == ("ok", True, 0)


def test_a_write_that_commits_after_its_timeout_is_settled(project, seen):
    assert (seen["late"], len(project.orders("late"))) == (["unknown", "ok"], 1)


def test_inside_a_transaction_a_read_is_stale_and_a_blocked_write_is_unknown(project, seen):
    assert (seen["read"], seen["locked"], project.orders("locked")) == ('[{"sku":"DESK","stock":7}]', "unknown", [])


def test_the_callers_rollback_does_not_undo_a_write_that_is_ok(project, seen):
    assert (seen["rolled back"], len(project.orders("undone"))) == ("ok", 1)
