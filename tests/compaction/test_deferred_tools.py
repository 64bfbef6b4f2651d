import pytest
from support import MODEL, assistant, result, use, user

from toolbound._compaction.trigger import Trigger

SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
DEFERRED = [
    {"name": f"tool_{n}", "description": "word " * 800, "input_schema": {"type": "object"}, "defer_loading": True}
    for n in range(300)
]
REFERENCE = {"type": "tool_reference", "tool_name": "tool_7"}
FOUND = {"type": "tool_search_tool_search_result", "tool_references": [REFERENCE]}


@pytest.mark.parametrize(
    "finding",
    [
        [assistant(use("a")), user(result("a", [REFERENCE]))],
        [assistant({"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": FOUND})],
    ],
)
def test_a_deferred_tool_weighs_nothing_until_it_is_found(one, finding):
    state = one.play("Hello.")._state
    trigger = Trigger({"model": MODEL, "max_tokens": 1000, "tools": [SEARCH, *DEFERRED]}, state, None)
    assert trigger.head([user("Go.")]) < 50
    assert 1000 < trigger.head([user("Go."), *finding]) < 1100
