"""A call written as text, and answers that only speak of one."""

import pytest
from support import Harness

from toolbound import tool
from toolbound._core.markup import writes_call_as_text

TOOLS = ["cancel_booking", "lookup"]
INVOKE = '<invoke name="cancel_booking">\n<parameter name="code">B-52</parameter>\n</invoke>'
HERMES = '<tool_call>{"name": "lookup", "arguments": {"sku": "A"}}</tool_call>'
DSML = (
    '<|DSML|tool_calls>\n<|DSML|invoke name="lookup">\n<|DSML|parameter name="sku">A</|DSML|parameter>\n'
    "</|DSML|invoke>\n</|DSML|tool_calls>"
)
CALLS = {
    "minimax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "claude": f"<function_calls>\n{INVOKE}\n{INVOKE}\n</function_calls>",
    "bare": INVOKE,
    "with a namespace": INVOKE.replace("<", "<ns:").replace("<ns:/", "</ns:"),
    "hermes": HERMES,
    "arguments first": '<tool_call>\n{"arguments": {"sku": "A"}, "name": "lookup"}\n</tool_call>',
    "qwen": "<tool_call>\n<function=lookup>\n<parameter=sku>\nA\n</parameter>\n</function>\n</tool_call>",
    "qwen, bare": "<function=lookup>\n<parameter=sku>\nA\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>lookup\n<arg_key>sku</arg_key>\n<arg_value>A</arg_value>\n</tool_call>",
    "glm, no arguments": "<tool_call>lookup</tool_call>",
    "dsml": DSML.replace("|", "\uff5c"),
    "dsml, spaced": DSML.replace("|", " | | "),
    "deepseek": "<|tool▁calls▁begin|><|tool▁call▁begin|>lookup<|tool▁sep|>{}<|tool▁call▁end|><|tool▁calls▁end|>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.lookup:0<|tool_call_argument_begin|>{}"
    "<|tool_call_end|><|tool_calls_section_end|>",
}
each_call = pytest.mark.parametrize("markup", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize(
    "around",
    [
        "{}",
        "I'll do that now.\n\n{}\n",
        "Let me check: {}",
        "One moment {}",
        "好的。{}",
        "我来查询一下:\n{}",
        "Let me look up an example:\n{}",
        "<think>It needs a tool.</think>{}",
        "The `sku` is known.\n```\nA\n```\n{}",
        "A stray ` mark.\n\n{}",
        "{}\nIt is cancelled.",
        "Let me do it:\n{}\n\nIt is cancelled.",
        "Models write <tool_call> tags.\n{}",
    ],
)
def test_a_call_is_found(markup, around):
    assert writes_call_as_text(around.format(markup), TOOLS)


@each_call
def test_a_call_is_found_wherever_it_is_cut(markup):
    cuts = range(markup.index(">") + 1, len(markup))
    assert [cut for cut in cuts if not writes_call_as_text(f"One moment.\n{markup[:cut]}", TOOLS)] == []


@each_call
@pytest.mark.parametrize(
    "around",
    [
        "```xml\n{}\n```",
        "It sent this.\n~~~\n{}\n~~~\nThat is a bug.",
        "````\n```\n{}\n```\n````",
        "It sent this.\n```\n{}",
        "It sent `{}`",
        "The model writes {} when it wants a tool.",
        'The log says "{}".',
        "{} is how a call is written.",
        "A call looks like this:\n\n{}",
        "The syntax is:\n{}",
        "调用格式如下:\n{}",
        "我举个例子:\n{}\n这就是调用。",
        "Let me explain. A call looks like this:\n\n{}\n\nThe parser reads it.",
        "The log holds this:\n\n{}\n\nThe parser missed it.",
    ],
)
def test_a_quotation_is_an_answer(markup, around):
    assert not writes_call_as_text(around.format(markup), TOOLS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", False),
        ("1 < 2, so use lookup.", False),
        ("<tool_call> is the tag that Qwen puts around lookup.", False),
        ('It writes <invoke name="lookup"> and then the parameters.', False),
        ("Qwen wraps lookup in <tool_call></tool_call> tags.", False),
        ("The tag is <tool_call>", False),
        (f"It sent this.\n> {HERMES}", False),
        (f"It sent this.\n\n    {HERMES}", False),
        (f"It sent ``{HERMES}``", False),
        ('The BPEL step follows.\n<invoke name="ship"><target/></invoke>', False),
        (HERMES.replace("lookup", "made_up"), True),
        (f"One moment.\n{CALLS['kimi']}".replace("lookup", "made_up"), True),
        (INVOKE.replace("B-52", "```sh\nls `pwd`"), True),
        (INVOKE.replace(" name", "  name"), True),
        (HERMES.replace("<tool_call>", '<tool_call id="1">'), True),
        ('<tool_call>\n```json\n{"name": "lookup"}\n```\n</tool_call>', True),
        ('[TOOL_CALL]\n{tool => "lookup", args => {}}\n[/TOOL_CALL]', True),
        ("MiniMax may put lookup between [TOOL_CALL] and [/TOOL_CALL].", False),
        ("One moment.\n<minimax:tool_c", True),
        ('One moment.\n<invoke name="canc', True),
    ],
)
def test_the_edges(text, expected):
    assert writes_call_as_text(text, TOOLS) is expected


def test_without_tools_nothing_is_a_call():
    assert not writes_call_as_text(HERMES, [])


NAMED = [
    tool(lambda sku: 7, name="lookup_stock", description="Read.", effect="read"),
    tool(lambda query: "", name="search", description="Read.", effect="read"),
    tool(lambda thought: "", name="think", description="Think.", effect="read"),
    tool(lambda order: "", name="order_summary", description="Read.", effect="read"),
    tool(lambda language: "", name="code", description="Read.", effect="read"),
    tool(lambda city: "", name="weather", description="Read.", effect="read"),
    tool(lambda caption: "", name="table", description="Read.", effect="read"),
]


@pytest.fixture(scope="module")
def answer_to():
    with Harness("sync-json") as one:
        agent = one.agent(NAMED)
        one.fake._then = "Asked again."

        def answer_to(written):
            one.fake.add(written)
            return agent.run("Go.").text

        yield answer_to


@pytest.mark.parametrize(
    "written",
    [
        "<lookup_stock>\n<sku>A</sku>\n</lookup_stock>",
        'Let me check: <lookup_stock>{"sku": "A"}</lookup_stock>',
        '<lookup_stock sku="A"/>',
        "<lookup_stock>DEMO-001</lookup_stock>",
        "<lookup_stock></lookup_stock>",
        '<search><parameter name="query">desks</parameter></search>',
        "<search>\nquery: desks\n</search>\nThere are seven.",
        "I'll look.\n<search>oak desks</search>",
        "<think>It needs a tool.</think>\n<search><query>des",
        "Let me check.\n<weather><city>Paris</city></weather>",
        '<weather><parameter name="city">Paris</parameter></weather>',
        '<order_summary>{"order": 7}</order_summary>',
    ],
)
def test_a_call_in_a_tag_named_after_its_tool_is_no_answer(answer_to, written):
    assert answer_to(written) == "Asked again."


@pytest.mark.parametrize(
    "written",
    [
        "<think>They want the stock</think>\nThere are seven.",
        "<think>\n\n</think>\n\nThere are seven.",
        '<search><form action="/find"></form></search>',
        "<order_summary>Two desks are on their way.</order_summary>",
        "<order_summary><item>Desk</item></order_summary>",
        "There are <lookup_stock>7</lookup_stock>",
        "<lookup_stock> is the tag that it wrote.",
        "It wrote `<lookup_stock><sku>A</sku></lookup_stock>`",
        "A call looks like this:\n<lookup_stock><sku>A</sku></lookup_stock>",
        "<stock><sku>A</sku></stock>",
        "Let me know if it fails. The command is <code>git status</code>",
        "我建议运行 <code>ls -l</code>",
        'Here is the script:\n<code language="python">print(1)</code>',
        "<table><caption>Sales</caption><tr><td>1</td></tr></table>",
        "<weather><city>Paris</city><temp>20</temp></weather>",
        "<order_summary>shipped</order_summary>",
        "<order_summary><order>7</order><total>20</total></order_summary>",
    ],
)
def test_other_tags_with_such_a_name_are_an_answer(answer_to, written):
    assert answer_to(written) == written
