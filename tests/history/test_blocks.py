"""What repair makes of documents, stray fields, mixed results, references and server ids."""

import base64

import anthropic
import pytest
from sources import ON, PAGE, cited, encoded, hit, quoting, reference
from support import FOUND, IMAGE, MODEL, PNG, SEARCHING, assistant, result, text, use, user

from toolbound import tool
from toolbound.history import check, repair
from toolbound.testing import call

HI, PDF = user("Hi."), b"%PDF-1.7\n%%EOF\n"
PDF64 = base64.b64encode(PDF).decode()


def mended(*messages, tools=("lookup",)):
    declared = [{"name": name, "input_schema": {"type": "object"}} for name in tools]
    repaired = repair({"model": MODEL, "max_tokens": 9, "tools": declared, "messages": list(messages)})
    assert (repaired.remaining, repair(repaired.value).changes) == ([], [])
    return repaired.value["messages"]


def mended_result(*blocks, **options):
    return mended(HI, assistant(use("a")), user(result("a", list(blocks))), **options)[2]


def plain(words, label="text/plain"):
    return {"type": "document", "source": {"type": "text", "media_type": label, "data": words}}


DOCUMENTS = {
    "a PDF": (encoded(PDF), encoded(PDF)),
    "a PDF with a late header": (encoded(b"\n" * 500 + PDF),) * 2,
    "a PDF under another label": (encoded(PDF, "application/octet-stream"), encoded(PDF)),
    "a PDF as a data URL": (encoded(f"data:application/pdf;base64,{PDF64}"), encoded(PDF)),
    "a PDF as a text source": (plain(PDF64, "application/pdf"), encoded(PDF)),
    "Markdown": (plain("# 库存", "text/markdown"), plain("# 库存")),
    "text that was never encoded": (encoded("Two lamps, please.", "text/plain"), plain("Two lamps, please.")),
    "a login page": (encoded(b"<title>Sign in</title>"), plain("<title>Sign in</title>")),
    "an image": (encoded(PNG), IMAGE),
    **{
        f"CSV in {encoding}": (encoded("货号,库存\r\n".encode(encoding), "text/csv"), plain("货号,库存\r\n"))
        for encoding in ("utf-8", "utf-8-sig", "utf-16")
    },
}


@pytest.mark.parametrize(("given", "sent"), DOCUMENTS.values(), ids=DOCUMENTS)
def test_a_document_is_sent_as_what_it_is(given, sent):
    assert (mended(user(given)), mended_result(given)) == ([user(sent)], user(result("a", [sent])))


@pytest.mark.parametrize("data", [b"PK\x03\x04\0\0", b"", "not base64!", "Größe".encode("latin-1")])
def test_a_document_that_cannot_be_read_leaves_a_note(data):
    note = (
        "[The document `lease`, labelled `application/pdf`, was removed: the API cannot read it, "
        "since it is not a PDF, an image or text saved as UTF-8.]"
    )
    assert mended(user(encoded(data, title="lease"), "When?")) == [user(note, "When?")]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (text("Open.", id="lc_1", mood="calm"), [text("Open.", mood="calm")]),
        (text("Open.", content="Open.", name=None), [text("Open.")]),
        (IMAGE | {"title": "The floor plan"}, [IMAGE, text("The floor plan")]),
        ({"type": "tool_reference", "name": "lookup"}, [reference("lookup")]),
    ],
)
def test_a_stray_field_goes_and_what_it_said_stays(given, sent):
    assert mended_result(given) == user(result("a", sent))


def test_a_field_under_another_kinds_name_is_renamed():
    called = {"type": "tool_use", "tool_use_id": "a", "tool_name": "lookup", "input": {}}
    answered = {"type": "tool_result", "id": "a", "text": "done"}
    assert mended(HI, assistant(called), user(answered)) == [HI, assistant(use("a")), user(result("a"))]


def test_text_beside_search_results_becomes_one():
    made = hit("More.", source="tool", title="Tool output", citations=ON)
    assert mended_result(hit("A"), text("More.")) == user(result("a", [hit("A"), made]))


def test_search_results_beside_an_image_become_text():
    first, second = mended_result(hit("A"), IMAGE)["content"][0]["content"]
    assert ("kb://A" in first["text"], second) == (True, IMAGE)


def test_the_loop_sends_no_mixture(one):
    search = tool(lambda: [text("1 hit:"), hit("A")], name="search", description="Search.", effect="read")
    one.play(call("search"), "Done.", tools=[search])
    assert [block["type"] for block in one.requests[1].results[0]["content"]] == ["search_result"] * 2


def test_a_tool_that_mixes_references_with_text_fails_and_the_run_goes_on(one):
    find = tool(lambda: [text("Found:"), reference("find")], name="find", description="Find.", effect="read")
    run = one.play(call("find"), "Done.", tools=[find])
    assert (run.text, run.calls[0].outcome) == ("Done.", "failed")


def test_a_reference_to_a_missing_tool_goes_and_no_text_joins_the_others():
    assert mended_result(reference("gone"), reference("lookup")) == user(result("a", [reference("lookup")]))
    assert mended_result(reference("gone")) == user(result("a", [text("[The tool `gone` is no longer available.]")]))


def test_text_beside_references_moves_behind_the_result():
    expected = user(result("a", [reference("lookup")]), "[Tool output from call `a`:]", "Found one.")
    assert mended_result(text("Found one."), reference("lookup")) == expected


def test_the_servers_tool_search_loses_only_the_missing_tool():
    def searched(*names):
        found = {"type": "tool_search_tool_search_result", "tool_references": [reference(name) for name in names]}
        return [HI, assistant(SEARCHING, FOUND | {"type": "tool_search_tool_result", "content": found}), HI]

    assert mended(*searched("gone", "lookup")) == searched("lookup")


def test_a_server_call_is_renamed_with_all_that_points_to_it_and_clashes_with_nothing():
    def history(call_id):
        from_code = use("a") | {"caller": {"type": "code_execution_20260120", "tool_id": call_id}}
        asked = assistant(SEARCHING, FOUND, SEARCHING | {"id": call_id}, from_code)
        return [HI, asked, user(result("a")), assistant(FOUND | {"tool_use_id": call_id}, "Done."), HI]

    assert mended(*history("1")) == history("srvtoolu_1_3")


def test_another_endpoints_reply_goes_back_to_it_as_it_came(both):
    reply = [SEARCHING | {"id": "call_1"}, FOUND | {"tool_use_id": "call_1"}, cited(quoting(PAGE))]
    reply.append(use("t1") | {"signature": "sealed"})
    both.fake.add(reply, "Done.", "Again.")
    agent = both.agent(model="glm-5")
    first = both.wait(agent.run("Go."))
    assert both.wait(agent.run("And?", history=first.messages)).text == "Again."
    assert [request["messages"][1]["content"] for request in both.requests[1:]] == [reply, reply]
    assert {finding.code for finding in check(first.messages, model=MODEL) if finding.severity == "error"} == {
        "server_call_id",
        "citation_orphan",
        "misplaced_field",
    }


def test_the_fake_server_takes_back_only_the_odd_ids_that_it_wrote(one):
    reply = [SEARCHING | {"id": "s1"}, FOUND | {"tool_use_id": "s1"}, use("t1")]
    one.fake.add(reply, "Done.")
    assert one.agent().run("Go.").text == "Done."
    foreign = assistant(SEARCHING | {"id": "s2"}, FOUND | {"tool_use_id": "s2"})
    with pytest.raises(anthropic.BadRequestError, match="srvtoolu_"):
        one.client().messages.create(model=MODEL, max_tokens=9, messages=[HI, foreign, HI])


def test_text_in_another_encoding_is_not_guessed_at_and_the_note_names_the_cause():
    (message,) = mended(user(encoded("货号,库存\r\n".encode("gbk"), "text/csv")))
    assert "saved as UTF-8" in message["content"][0]["text"]
