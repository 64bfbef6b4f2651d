"""Each example runs as a script, with the client that the environment gives it."""

import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing

import httpx2
import pytest
from support import ROOT
from warm import warm_python

from toolbound.testing import FakeClaude, Reply, call


@pytest.fixture
def fake(monkeypatch):
    with FakeClaude() as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        yield fake
    assert fake.rejections == []


def command(name, *args):
    return [warm_python(), str(ROOT / "examples" / name), *args]


def example(folder, *args):
    # The script runs in another folder, where a relative path would mean something else.
    paths = [str(ROOT / path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(command(*args), cwd=folder, env=env, capture_output=True, encoding="utf-8", timeout=150)


@pytest.mark.slow
def test_the_sql_assistant_can_only_read_and_within_bounds(fake, tmp_path):
    path = tmp_path / "my shop#1.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE sales (units); INSERT INTO sales VALUES (3), (4);")
    before = path.read_bytes()
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT "
    reads = ["SELECT sql FROM sqlite_master", "SELECT sum(units) AS total FROM sales", endless + "i FROM n"]
    refused = {
        "DELETE FROM sales": "not authorized",
        "PRAGMA user_version = 9": "not authorized",
        "ATTACH 'other.db' AS other": "not authorized",
        "VACUUM INTO 'copy.db'": "authoriz",
        "SELECT 1; DROP TABLE sales": "one statement",
        "SELECT zeroblob(1e9)": "too big",
        endless + "count(*) FROM n": "took over 2 seconds",
    }
    fake.add([call("query", sql=sql) for sql in [*reads, *refused]], "7 were sold.")
    assert example(tmp_path, "sql_assistant.py", path.name, "How many?").stdout == "7 were sold.\n"
    results = fake.requests[1].results
    schema, total, many = (json.loads(result["content"]) for result in results[:3])
    assert schema["rows"] == [["CREATE TABLE sales (units)"]]
    assert total == {"columns": ["total"], "rows": [[7]], "truncated": False}
    assert (len(many["rows"]), many["truncated"]) == (100, True)
    for result, cause in zip(results[3:], refused.values(), strict=True):
        assert result["is_error"] and cause in result["content"]
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(("decision", "quantities"), [("approve", [(2,), (50,)]), ("deny", [(2,)])])
@pytest.mark.slow
def test_a_large_order_waits_for_another_process(fake, tmp_path, decision, quantities):
    def ordered():
        with closing(sqlite3.connect(tmp_path / "orders.db")) as db:
            return db.execute("SELECT quantity FROM orders ORDER BY rowid").fetchall()

    fake.add(call("place_order", sku="A", quantity=2), call("place_order", sku="B", quantity=50), "Done.")
    ids = example(tmp_path, "orders.py", "ask", "Order 2 A and 50 B.").stdout.split()[-2:]
    assert ordered() == [(2,)]
    assert example(tmp_path, "orders.py", decision, *ids).stdout == "Done.\n"
    assert fake.requests[-1].results[0].get("is_error", False) == (decision == "deny")
    again = example(tmp_path, "orders.py", "approve", *ids)
    assert (again.returncode, "Traceback" in again.stderr, ordered()) == (1, False, quantities)


def refunded(folder):
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        return dict(db.execute("SELECT id, refunded FROM orders WHERE refunded > 0"))


@pytest.mark.slow
def test_a_refund_waits_while_the_support_chat_goes_on_and_is_edited(fake, tmp_path):
    def chat(*args):
        return example(tmp_path, "support_chat.py", *args)

    fake.add(call("refund", order_id="A-1007", amount=500), call("lookup_order", order_id="A-1008"), "键盘到武汉了。")
    notice, how, answer = chat("say", "订单 A-1007 退 500 元。").stdout.splitlines()
    assert notice == "【通知主管】小王 申请 refund {'order_id': 'A-1007', 'amount': 500}，原因：approval_required"
    assert "已提交主管审批" in answer
    assert chat("say", "A-1008 到哪了？").stdout == "助手：键盘到武汉了。\n"
    assert json.loads(fake.requests[-1].results[0]["content"])["item"] == "机械键盘"
    ids = how.split()[-2:]
    assert ("still waits" in chat("approve", *ids, "0").stderr, refunded(tmp_path)) == (True, {})
    fake.add("已为您退款 300 元。")
    assert chat("approve", *ids, "300").stdout == "助手：已为您退款 300 元。\n"
    sent = json.dumps(fake.requests[-1]["messages"], ensure_ascii=False)
    assert sent.index("键盘到武汉了。") < sent.index("订单 A-1007 已退款 300 元。")
    again = chat("approve", *ids)
    assert (again.returncode, "Traceback" in again.stderr, refunded(tmp_path)) == (1, False, {"A-1007": 300})


def test_the_support_chat_refunds_only_what_is_approved_and_was_paid(fake, tmp_path):
    refunds = call("refund", order_id="A-1009", amount=90), call("refund", order_id="A-1007", amount=500)
    fake.add(*refunds, "抱歉，没能退款。")
    notice, how, _ = example(tmp_path, "support_chat.py", "say", "A-1009 和 A-1007 都退掉。").stdout.splitlines()
    assert "A-1007" in notice and "超过了可退余额" in fake.requests[-1].results[0]["content"]
    too_much = example(tmp_path, "support_chat.py", "approve", *how.split()[-2:], "501")
    assert "not_authorized" in too_much.stdout and notice in too_much.stdout
    done = example(tmp_path, "support_chat.py", "deny", *how.split()[-2:], "已过退货期")
    assert (done.stdout, refunded(tmp_path)) == ("助手：抱歉，没能退款。\n", {})
    assert "已过退货期" in fake.requests[-1].results[0]["content"]


def test_fastapi_streams_a_run_and_takes_back_a_broken_round(fake):
    broken = Reply("This sentence never reaches its end, alas.", cut="error")
    fake.add(["Checking. ", call("lookup_stock", sku="DEMO-001")], broken, lambda r: f"{r.results[0]['content']} left.")
    with subprocess.Popen(command("fastapi_stream.py", "0"), stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            response = httpx2.post(f"{url}/chat", json={"prompt": "How many?"}, timeout=150)
            assert httpx2.post(f"{url}/chat", json={"prompt": " "}, timeout=150).status_code == 422
        finally:
            server.kill()
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [(name, json.loads(data)) for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", response.text)]
    rounds, draft = [], ""
    for name, data in events:
        if name in ("round", "retry"):
            rounds.append((name, draft))
            draft = ""
        draft += data.get("text", "")
    assert [name for name, text in rounds if text] == ["round", "retry", "round"]
    assert "".join(text for name, text in rounds if name == "round") == "Checking. 7 left."
    assert ("tool", {"name": "lookup_stock", "outcome": "ok"}) in events
    assert events[-1] == ("done", {"status": "answered", "reason": None})
