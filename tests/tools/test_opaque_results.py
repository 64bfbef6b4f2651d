"""Objects whose fields are not sent, and whose text says nothing of them."""

import json
import subprocess

import pytest
from support import outcomes
from warm import warm_python

from toolbound import tool
from toolbound.testing import call


class Order:
    def __init__(self):
        self._total = 804613

    @property
    def total(self):
        return self._total


class Approved(Order):
    def __str__(self):
        return "Approved"


def made(one, value, effect):
    return one.play(call("give"), "Done.", tools=[tool(lambda: value, name="give", description=".", effect=effect)])


@pytest.mark.parametrize("value", [Order(), [Order(), Order()], {"orders": [Order()]}], ids=type)
def test_a_read_that_would_show_nothing_fails_and_the_log_says_why(one, caplog, value):
    assert outcomes(made(one, value, "read")) == [("failed", "exception")]
    assert ("Return a dict" in caplog.text, "804613" in str(one.requests)) == (True, False)


@pytest.mark.parametrize(
    ("value", "effect", "shown"),
    [
        (Order(), "write", "[fields not shown: <Order>]"),
        ({"id": 7, "order": Order()}, "read", '{"id":7,"order":"[fields not shown: <Order>]"}'),
        (Approved(), "read", "Approved"),
        ("<Order>", "read", "<Order>"),
        ({"orders": []}, "read", '{"orders":[]}'),
    ],
)
def test_a_write_and_a_result_that_shows_something_are_ok(one, value, effect, shown):
    (done,) = made(one, value, effect).calls
    assert (done.outcome, done.result) == ("ok", shown)


DJANGO = """
import json, django.conf
django.conf.settings.configure()
django.setup()
from django.db import models
from toolbound import Agent, tool
from toolbound.testing import FakeClaude, call

class Order(models.Model):
    margin = models.IntegerField(default=804613)
    class Meta: app_label = "shop"

class Product(models.Model):
    def __str__(self): return "Oak desk"
    class Meta: app_label = "shop"

kinds = {"get": (Order, "read"), "place": (Order, "write"), "find": (Product, "read")}
def giving(kind): return lambda: kind(pk=7)
tools = [tool(giving(kind), name=name, description=".", effect=effect) for name, (kind, effect) in kinds.items()]
with FakeClaude(*map(call, kinds), "Done.") as fake, Agent("m", tools, client=fake.client()) as agent:
    print(json.dumps([(each.outcome, each.result) for each in agent.run("Go.").calls]))
"""


@pytest.mark.slow
def test_a_django_row_without_a_text_of_its_own_is_such_an_object():
    pytest.importorskip("django")
    got, placed, found = json.loads(subprocess.check_output([warm_python(), "-c", DJANGO]))
    assert (got[0], placed, found) == ("failed", ["ok", "[fields not shown: Order object (7)]"], ["ok", "Oak desk"])
