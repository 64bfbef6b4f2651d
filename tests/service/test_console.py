"""The console's files, as they are served. What they do in a browser is tested in tests/cluster."""

import ast
import re
import threading
from typing import Annotated
from urllib.parse import quote

import pytest
from pydantic import AfterValidator
from serving import CALLERS, Api, in_thread, until
from starlette.applications import Starlette
from support import MODEL, ROOT, make_client, use

from toolbound import Agent, AsyncAgent, TransientError, tool
from toolbound._core.gate import DOUBTS
from toolbound._core.values import Outcome, Reason, Status
from toolbound.service import create_app
from toolbound.testing import FakeClaude

FOLDER = ROOT / "src" / "toolbound" / "service" / "console"
SCRIPTS = {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.js")}
TEXT = r'"(?:[^"\\]|\\.)*"'


@pytest.fixture
def url(tmp_path):
    with FakeClaude(then="<b>Done.</b>") as fake:
        agent = AsyncAgent(MODEL, client=fake.async_client(), journal=tmp_path / "runs.db")
        with in_thread(create_app(agent, authenticate=CALLERS.get)) as address:
            yield address


def test_a_stranger_gets_every_file_and_none_names_another_host(url):
    stranger = Api(url, "nobody")
    page = stranger.get("/")
    wanted, found = set(re.findall(r'"console/([^"]+)"', page.text)), {}
    while wanted - found.keys():
        response = stranger.get(f"/console/{(name := min(wanted - found.keys()))}")
        found[name] = response.raise_for_status().text.replace("http://www.w3.org/2000/svg", "")
        assert response.headers["content-type"].startswith("text/javascript") == name.endswith(".js")
        wanted |= set(re.findall(r'from "\./([^"]+)"', response.text))
    assert found.keys() == {path.name for path in FOLDER.iterdir()} - {"index.html"}
    assert not re.search("https?:|innerHTML|outerHTML|insertAdjacentHTML", "".join([page.text, *found.values()]))
    policy = page.headers["content-security-policy"]
    assert "unsafe" not in policy
    assert {"default-src 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'"} < {
        *policy.split("; ")
    }
    for name in ("index.html", "missing.js", "..%2F_console.py", "%2E%2E"):
        assert stranger.get(f"/console/{name}").status_code == 404


def test_a_browser_is_sent_a_file_again_only_if_it_has_changed(url):
    stranger = Api(url, "nobody")
    tags = [stranger.get(f"/console/{name}").headers["etag"] for name in ("main.js", "dom.js")]
    assert [stranger.get("/console/main.js", headers={"If-None-Match": tag}).status_code for tag in tags] == [304, 200]


def test_the_released_timeline_is_still_served(url):
    ann = Api(url, "ann")
    run_id = ann.rest(ann.start())["id"]
    assert "&lt;b&gt;Done.&lt;/b&gt;" in ann.get(f"/v1/runs/{run_id}/timeline").text


def test_each_text_has_its_chinese_and_each_translation_is_used():
    pairs = re.findall(rf"^  ({TEXT}|\w+):\s+({TEXT}),$", SCRIPTS["chinese.js"], re.MULTILINE)
    chinese = {ast.literal_eval(key) if key[0] == '"' else key: text for key, text in pairs}
    used = {ast.literal_eval(text) for text in re.findall(rf"\bt\(\s*({TEXT})", "".join(SCRIPTS.values()))}
    assert (len(used) > 150, len(chinese)) == (True, len(pairs))
    assert used - chinese.keys() == set()
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert [text for text in chinese.keys() - used if f'"{text}"' not in source] == []
    for english, text in chinese.items():
        assert sorted(re.findall(r"\{\w+}", english)) == sorted(re.findall(r"\{\w+}", text))


def test_each_code_has_its_words():
    for table, codes in {
        "DOUBTS": {*DOUBTS, "external"},
        "OUTCOMES": {*Outcome.__args__},
        "STATUSES": {*Status.__args__},
        "STOPS": {*Reason.__args__},
    }.items():
        body = re.search(rf"const {table} = {{(.*?)^}};", SCRIPTS["words.js"], re.DOTALL | re.MULTILINE)[1]
        assert set(re.findall(r"^  (\w+):", body, re.MULTILINE)) == codes


def test_each_refusal_that_is_known_by_its_words_is_one_that_the_service_gives(journal):
    def checked(amount):
        return 100 // amount

    @tool(approval=True, sensitive=["card"])
    def refund(amount: Annotated[int, AfterValidator(checked)], card: str) -> str:
        """Refund."""
        return "refunded"

    @tool
    def pay() -> str:
        """Pay."""
        raise TransientError("The bank hung up.")

    may_answer = threading.Event()
    tools = [refund, tool(lambda: "done", name="gone", description="Gone.", approval=True)]
    asked = use("r", "refund", amount=5, card="4111222233334444")
    with FakeClaude(then="Done.") as fake:
        for run_id, call, options in [
            ("gone", use("r", "gone"), {}),
            ("refund", asked, {}),
            ("screened", asked, {"name": "another", "screen": lambda ctx, text: text}),
        ]:
            fake.add(call)
            with Agent(MODEL, tools, client=make_client(fake.url, False), journal=journal, **options) as library:
                library.run("Go.", run_id=run_id)
        agent = AsyncAgent(MODEL, [refund, pay], client=fake.async_client(), journal=journal)
        with in_thread(create_app(agent, authenticate=CALLERS.get)) as url, Api(url, "ops") as api:
            fake.add(use("p", "pay"), lambda request: may_answer.wait() and "Unsure.")
            path = f"/v1/runs/{Api(url, 'ann').start()}"
            try:
                until(lambda: api.get(path).json()["unsettled"])
                too_early = api.post(f"{path}/settlements", json={"call_id": "p", "happened": True})
            finally:
                may_answer.set()
            refusals = {
                "The run is still at work": too_early,
                "Its tool is gone": api.decide("gone", "r"),
                "The tool could not check": api.decide("refund", "r", input={"amount": 0, "card": "***"}),
                "A field that you changed": api.decide("refund", "r", input={"amount": 5, "card": "***4"}),
                "This run belongs to another agent": api.decide("screened", "r", False, reason="No."),
            }
    known = re.findall(r'\[\s*/(.+)/,\s+t\("(.+)"\)', SCRIPTS["refusals.js"])
    assert len(known) == len(refusals)
    for start, response in refusals.items():
        said = [text[: len(start)] for words, text in known if re.search(words, response.json()["detail"])]
        assert said == [start]


@pytest.mark.parametrize("prefix", ["", "/ops"])
def test_a_run_with_a_slash_in_its_id_is_not_taken_for_another(journal, prefix):
    tools, outer = [tool(lambda: "done", name="refund", description="Refund.", approval=True)], Starlette()
    ids = ["工单", "工单/steps", "工单%2Fsteps"]
    with FakeClaude(then="Done.") as fake:
        with Agent(MODEL, tools, client=make_client(fake.url, False), journal=journal) as library:
            for run_id in ids:
                fake.add(use("r", "refund"))
                library.run("Refund.", run_id=run_id)
        agent = AsyncAgent(MODEL, tools, client=fake.async_client(), journal=journal)
        outer.mount(prefix, create_app(agent, authenticate=CALLERS.get))
        with in_thread(outer) as url, Api(url + prefix, "ops") as api:
            assert "steps" in api.get("/v1/runs/工单/steps").json()
            assert api.decide("工单%2fsteps", "r").status_code == 200
            runs = [api.rest(quote(run_id, safe="")) for run_id in ids]
    assert [(run["id"], run["status"]) for run in runs] == list(
        zip(ids, ["waiting", "answered", "waiting"], strict=True)
    )
