"""`toolbound rehearse`, as a process of its own against a stand-in for the API."""

import json
import os
import pty
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from samples import restore
from support import MODEL, cli, sql
from upgrading import raw
from warm import warm_python

from toolbound import Caller, Limits, TransientError, tool
from toolbound.testing import HttpError, call

APP = '''
from toolbound import Agent, tool

@tool(effect="read")
def stock(sku: str) -> int:
    """Read the stock."""
    print("stock ran")
    return 7

@tool
def order(qty: int) -> str:
    """Order."""
    raise SystemExit("A write ran.")

@tool(approval=True)
def refund(amount: int) -> str:
    """Refund."""
    raise SystemExit("A write ran.")

def deps(caller):
    if caller.id == "gone":
        raise LookupError("No such customer.")

agent = Agent({model!r}, [stock, order, refund], journal={journal!r})
named = Agent({model!r}, [stock, order, refund], journal={journal!r}, name="desk")
bare = Agent({model!r}, [stock], journal={journal!r})
'''
KEY = "dummy-key-4711"


@tool
def order(qty: int) -> str:
    """Order."""
    if qty == 99:
        raise TransientError("No answer came.")
    return "ordered"


@tool(approval=True)
def refund(amount: int) -> str:
    """Refund."""
    return "refunded"


def as_told(request):
    """The prompt names a tool and its number."""
    if request.results:
        return "That is all."
    content = request["messages"][-1]["content"]
    name, number = (content if isinstance(content, str) else content[0]["text"]).split()
    return call(name, **{"qty" if name == "order" else "amount": int(number)})


@pytest.fixture
def stage(one, journal, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(model=MODEL, journal=journal))

    class Stage:
        env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": one.fake.url}  # noqa: RUF012
        model = staticmethod(as_told)

        def store(self, *prompts, name=None, **options):
            self.agent = one.agent([order, refund], journal=journal, name=name)
            for prompt in prompts:
                self.agent.run(prompt, run_id=prompt.replace(" ", "-"), **options)
            self.sent = len(one.requests)

        def __call__(self, *args, target="app:agent", env=None):
            return cli("rehearse", target, *args, env=self.env if env is None else env, cwd=tmp_path)

        def start(self, *args, **streams):
            command = [warm_python(), "-m", "toolbound", "rehearse", "app:agent", *args]
            streams |= {"stdout": subprocess.PIPE, "encoding": "utf-8"}
            return subprocess.Popen(command, env=os.environ | self.env, cwd=tmp_path, **streams)

    stage = Stage()
    one.fake.add(*[lambda request: stage.model(request)] * 200)
    return stage


def verdicts(done):
    return {case["run_id"]: case["verdict"] for case in json.loads(done.stdout)["cases"]}


def test_it_says_what_it_sends_and_exits_with_0_if_all_is_the_same(stage, one):
    stage.store("order 1", "order 2", "refund 3")
    rows, url = sql(stage.agent, "SELECT * FROM entries"), one.fake.url.replace("//", "//ann:hunter22@")
    done = stage("--tries", 2, "--base-url", url, "--model", "claude-opus-4-6")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "3 cases: 3 same, 0 changed, 0 unsure")
    assert done.stderr.splitlines()[:2] == [
        "Rehearsing 3 cases, 2 tries each.",
        f"Their unmasked prompts, histories and results go to claude-opus-4-6 at {one.fake.url.removeprefix('http://')}.",
    ]
    assert {request["model"] for request in one.requests[stage.sent :]} == {"claude-opus-4-6"}
    assert (KEY in done.stderr, "hunter22" in done.stderr) == (False, False)
    assert sql(stage.agent, "SELECT * FROM entries") == rows


def test_a_changed_write_exits_with_1_and_is_in_the_json_and_on_a_private_page(stage, tmp_path):
    stage.store("order 1", "order 2")
    stage.model = lambda request: "That is all." if request.results else call("order", qty=1)
    (page := tmp_path / "report.html").write_text("An earlier report.")
    page.chmod(0o644)
    done = stage("--json", "--html", page)
    assert (done.returncode, verdicts(done)) == (1, {"order-2": "changed", "order-1": "same"})
    (difference,) = json.loads(done.stdout)["cases"][0]["differences"]
    assert (difference["old"], difference["new"], difference["fields"]) == ({"qty": 2}, {"qty": 1}, ["qty"])
    assert (page.stat().st_mode & 0o777, "order-2" in page.read_text()) == (0o600, True)


def test_which_runs_are_cases(stage):
    stage.store("order 1", "order 2", caller=Caller("ann"))
    stage.store("order 3", name="desk")
    stage.store("order 4", name="other")
    stage.store("refund 5", "refund 6")
    stage.agent.approve("refund-6", stage.agent.get("refund-6").pending[0].id, by="ops")
    assert list(verdicts(stage("--json"))) == ["refund-5", "order-2", "order-1"]
    assert list(verdicts(stage("--json", "--caller", "ann", "--since", "1d", "--limit", 1))) == ["order-2"]
    assert list(verdicts(stage("--json", target="app:named"))) == ["order-3"]
    assert list(verdicts(stage("--json", "--agent", "other"))) == ["order-4"]
    none = stage("--status", "running", env={})
    assert (none.returncode, "No ended or waiting run matches" in none.stderr) == (4, True)


def test_a_sample_can_be_taken_again(stage):
    stage.store(*(f"order {number}" for number in range(12)))
    first = stage("--json", "--sample", 3)
    seed = json.loads(first.stdout)["seed"]
    assert f"3 cases (a sample of 12, with --seed {seed})" in first.stderr
    assert list(verdicts(stage("--json", "--sample", 3, "--seed", seed))) == list(verdicts(first))
    assert len({tuple(verdicts(stage("--json", "--sample", 3, "--seed", seed))) for seed in (1, 2)}) == 2


def test_cases_are_played_at_once(stage):
    stage.store("order 1", "order 2", "order 3")
    all_there = threading.Barrier(3, timeout=60)
    stage.model = lambda request: (all_there.wait(), as_told(request))[1]
    assert stage("--at-once", 3).returncode == 0


def test_a_limit_on_cost_ends_it_early(stage):
    stage.store("order 1", "order 2", "order 3")
    done = stage("--json", "--max-cost", "0.000001", "--at-once", 1)
    assert (done.returncode, verdicts(done)) == (4, {"order-3": "same"})
    assert "reached its limit" in json.loads(done.stdout)["stopped"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--max-cost", 1, "--model", "home-made"], "the price of 'home-made' is not known"),
        (["--html", "nowhere/report.html"], "cannot be written"),
        (["--html", "app.py"], "is not an HTML file"),
        (["--html", "."], "is a directory"),
        (["--journal", "missing.db"], "There is no journal"),
        (["--deps", "app:nothing"], "no function named nothing"),
        (["--seed", 1], "--seed goes with --sample"),
        (["cases"], "There is no case file or folder"),
        (["app.py", "--caller", "ann"], "do not go with case files"),
    ],
)
def test_misuse_is_refused_before_anything_is_spent(stage, one, tmp_path, flags, complaint):
    stage.store("order 1")
    done = stage(*flags)
    assert (done.returncode, complaint in done.stderr, len(one.requests)) == (2, True, stage.sent), done.stderr
    assert not (tmp_path / "missing.db").exists()


def test_a_module_that_exits_as_it_is_loaded_does_not_pass(stage, tmp_path):
    (tmp_path / "app.py").write_text("raise SystemExit(0)")
    done = stage()
    assert (done.returncode, "sys.exit(0)" in done.stderr) == (2, True)


def test_an_outage_is_no_regression_and_keeps_what_is_done(stage, tmp_path):
    stage.store("order 1", "order 2")
    stage.model = lambda request: HttpError(401) if "order 1" in str(request) else as_told(request)
    done = stage("--json", "--html", "report.html")
    assert (done.returncode, verdicts(done)) == (4, {"order-2": "same", "order-1": "unsure"})
    assert json.loads(done.stdout)["cases"][1]["error"]["type"] == "authentication_error"
    assert "order-2" in (tmp_path / "report.html").read_text()


def test_deps_that_cannot_be_made_keep_what_is_done(stage):
    stage.store("order 1", caller=Caller("gone"))
    stage.store("order 2", caller=Caller("ann"))
    done = stage("--json", "--deps", "app:deps", "--at-once", 1)
    assert (done.returncode, verdicts(done), "No such customer." in done.stderr) == (4, {"order-2": "same"}, True)


def test_a_damaged_run_does_not_hide_the_others(stage):
    stage.store("order 1", "order 2")
    sql(stage.agent, "DELETE FROM entries WHERE run = (SELECT number FROM runs WHERE id = 'order-2')")
    done = stage("--json")
    assert (done.returncode, verdicts(done)) == (4, {"order-1": "same"})
    assert "1 run could not be read, such as order-2" in json.loads(done.stdout)["stopped"]


@pytest.mark.parametrize("live", [False, True])
def test_a_read_runs_only_if_asked_for_and_prints_beside_the_json(stage, live):
    stage.store("order 1")
    replies = iter([call("stock", sku="A"), call("order", qty=1), "That is all."])
    stage.model = lambda request: next(replies)
    done = stage("--json", *["--live-reads"] * live)
    assert (verdicts(done), "stock ran" in done.stderr, "really run" in done.stderr) == (
        {"order-1": "same"},
        live,
        live,
    )


def test_ctrl_c_keeps_the_cases_that_are_done(stage, tmp_path):
    stage.store("order 1", "order 2")
    asked, over = threading.Event(), threading.Event()

    def hang(request):
        if "order 1" in str(request):
            asked.set()
            over.wait(60)
        return as_told(request)

    stage.model = hang
    with stage.start("--json", "--at-once", "1", "--html", "report.html", stdin=subprocess.DEVNULL) as process:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    over.set()
    assert (process.returncode, report["stopped"], report["totals"]["same"]) == (130, "it was interrupted.", 1)
    assert (len(report["cases"]), "order-2" in (tmp_path / "report.html").read_text()) == (1, True)


@pytest.mark.parametrize(("typed", "status"), [("", 4), ("y", 0), (None, 0)])
def test_a_terminal_is_asked_first_and_shows_progress(stage, one, typed, status):
    stage.store("order 1")
    stage.env = stage.env | {"TERM": "xterm"}
    screen, device = pty.openpty()
    with stage.start(*["--yes"] * (typed is None), stdin=device, stderr=device) as process:
        os.close(device)
        shown = b""
        # Reading fails once the process has ended.
        with suppress(OSError):
            while data := os.read(screen, 65536):
                if (shown := shown + data).endswith(b"Go on? [y/N] "):
                    assert len(one.requests) == stage.sent
                    os.write(screen, f"{typed}\n".encode())
    os.close(screen)
    assert (process.returncode, b"Go on?" in shown) == (status, typed is not None)
    assert (b"1/1" in shown, len(one.requests) > stage.sent) == (not status, not status)


def test_what_is_stranded_is_of_the_whole_journal_and_needs_no_key(stage, one, monkeypatch):
    stage.store("refund 1", "order 99", "order 2")
    stage.store("refund 3", name="other")
    with monkeypatch.context() as earlier:
        then = time.time() - 7200
        earlier.setattr(time, "time", lambda: then)
        stage.store("refund 4", limits=Limits(wait=3600))
    alone = stage("--stranded", target="app:bare", env={})
    lines = alone.stdout.splitlines()
    assert (alone.returncode, [line.split(":")[0] for line in lines]) == (1, ["refund-1", "order-99"])
    assert (stage("--stranded", env={}).returncode, len(one.requests)) == (0, stage.sent)
    for flags in (["--status", "waiting"], ["--caller", "nobody"]):
        done = stage("--json", *flags, target="app:bare")
        assert (done.returncode, json.loads(done.stdout)["stranded"]) == (1, lines)
    # The overdue call has not been expired.
    assert sql(stage.agent, "SELECT status FROM runs WHERE id = 'refund-4'") == [("waiting",)]


def test_the_runs_of_the_agent_that_is_named_can_be_stranded(stage):
    stage.store("refund 1", name="earlier")
    done = stage("--stranded", "--agent", "earlier", target="app:bare", env={})
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "refund-1")


def test_case_files_need_no_journal(stage, one, journal, tmp_path):
    stage.store("order 1", "order 2")
    (tmp_path / "cases/deep").mkdir(parents=True)
    for run, file in {"order-1": "cases/a.json", "order-2": "cases/deep/b.json"}.items():
        assert cli("runs", "export", run, "--output", file, "--journal", journal, cwd=tmp_path).returncode == 0
    (tmp_path / "app.py").write_text(APP.format(model=MODEL, journal="missing.db"))
    done = stage("cases", "cases/a.json", "--json")
    assert (done.returncode, [case["verdict"] for case in json.loads(done.stdout)["cases"]]) == (0, ["same"] * 2)
    (tmp_path / "cases/z.json").write_text("{")
    sent, broken = len(one.requests), stage("cases")
    assert (broken.returncode, "z.json" in broken.stderr, len(one.requests)) == (2, True, sent)
    case = json.loads((tmp_path / "cases/a.json").read_text())
    case["expect"]["writes"] = [{"tool": "refnud", "input": {}}]
    (tmp_path / "cases/z.json").write_text(json.dumps(case))
    misspelt = stage("cases")
    assert (misspelt.returncode, "`refnud`" in misspelt.stderr, len(one.requests)) == (2, True, sent)


def contents(journal):
    if "://" not in journal:
        return {path.name: path.read_bytes() for path in Path(journal).parent.glob("runs.db*")}
    query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    # A row that was written again, even as it was, has another `xmin`.
    return {name: sorted(raw(journal, f"SELECT xmin::text, t::text FROM {name} t")) for (name,) in raw(journal, query)}


@pytest.mark.parametrize("sample", ["format-1-varied", "format-2-varied"])
def test_a_journal_of_an_older_release_is_rehearsed_and_left_as_it_is(stage, journal, tmp_path, sample):
    then = restore(sample, journal)
    before, stage.model = contents(journal), lambda request: "That is all."
    (scratch := tmp_path / "scratch").mkdir()
    env = stage.env | {"TMPDIR": str(scratch)}
    report = json.loads(stage("--json", target="app:bare", env=env).stdout)
    listed = json.loads(cli("runs", "list", "--json", "--limit", 1000, "--journal", journal, env=env).stdout)
    assert {run["id"] for run in listed} == set(then.get("runs", then))
    assert {case["run_id"] for case in report["cases"]} == {run["id"] for run in listed if run["status"] != "running"}
    assert (report["stopped"], report["totals"]["failed"], bool(report["stranded"])) == (None, 0, True)
    assert cli("runs", "show", listed[0]["id"], "--journal", journal, env=env).returncode == 0
    assert (contents(journal), list(scratch.iterdir())) == (before, [])


@pytest.mark.parametrize("line", ["list(agent.runs())", "agent.run('order 1')", "agent.forget(caller='ann')"])
def test_loading_the_agent_cannot_change_the_journal(stage, journal, tmp_path, line):
    restore("format-2-varied", journal)
    before = contents(journal)
    with (tmp_path / "app.py").open("a") as file:
        file.write(line)
    done = stage()
    assert (done.returncode, "open only for reading" in done.stderr, contents(journal)) == (2, True, before)


def test_a_journal_that_nobody_has_open_is_left_as_it_is(stage, journal):
    stage.store("order 1", "refund 2")
    stage.agent.close()
    before = contents(journal)
    assert (stage().returncode, contents(journal)) == (0, before)


def test_a_service_goes_on_writing_meanwhile(stage, journal):
    stage.store("order 1", "order 2")

    def busy(request):
        if "order 2" in str(request) and not request.results:
            stage.agent.run("order 7", run_id="meanwhile")
        return as_told(request)

    stage.model = busy
    done = stage("--json", "--at-once", 1)
    assert (done.returncode, list(verdicts(done))) == (0, ["order-2", "order-1"])
    assert stage.agent.get("meanwhile").status == "answered"
