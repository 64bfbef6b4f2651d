"""Everything public is described in a docstring, and the reference page says what the docstrings say."""

import re
import runpy

import pytest
from support import ROOT

PAGE = (ROOT / "docs/reference/api.md").read_text("utf-8")
PINNED = (ROOT / "tests/public_api.txt").read_text("utf-8")
ENTRIES = dict(re.findall(r"^#{3,4} (\S+)\n(.*?)(?=^#|\Z)", PAGE, re.DOTALL | re.MULTILINE))


def test_the_page_is_what_the_docstrings_give():
    made = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["page"]()
    assert made == PAGE, "Run `scripts/docs --write`."


def describes(name, item):
    """An entry describes an argument or an attribute itself, or refers to the entry that does."""
    entry = ENTRIES.get(name, "")
    if re.search(rf"^- `\**{item}(=.*?)?`: \S", entry, re.MULTILINE):
        return True
    other = re.search(r"(?:^Like|The options of) `([\w.]+)`", entry, re.MULTILINE)
    return bool(other) and describes(other[1], item)


def undescribed(pinned):
    modules = "history|mcp|middleware|notify|openapi|service|temporal|testing"
    pattern = rf"^toolbound\.(?:(?:{modules})\.)?([\w.]+)(?:\(\S+ \**(\w+))?"
    # `AsyncAgent` refers to `Agent`. The page cannot be made if one of its own methods has no docstring.
    for name, argument in re.findall(pattern, pinned.replace(".AsyncAgent", ".Agent"), re.MULTILINE):
        if not (describes(name, argument) if argument else name in ENTRIES or describes(*name.rpartition(".")[::2])):
            yield f"{name}({argument})" if argument else name


def test_every_public_name_argument_and_attribute_is_described():
    assert list(undescribed(PINNED)) == []


@pytest.mark.parametrize("new", ["Thing", "Run.thing", "Agent.run(*, thing=…)", "history.trim(1, thing)"])
def test_a_new_name_without_a_description_is_noticed(new):
    assert len(list(undescribed(f"toolbound.{new}"))) == 1
