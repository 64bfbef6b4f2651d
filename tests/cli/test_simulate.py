"""`toolbound simulate`, as a process."""

import json
import signal
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from support import MODEL, assistant, cli, use, user
from warm import warm_python

from toolbound.testing import call, record


@contextmanager
def simulating(path):
    command = [warm_python(), "-m", "toolbound", "simulate", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def post_in_chunks(url, *messages):
    body = json.dumps({"model": MODEL, "max_tokens": 9, "messages": messages}).encode()
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/messages", iter([body[:9], body[9:]]))
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize(("stop", "encoding"), [(signal.SIGINT, "utf-8-sig"), (signal.SIGTERM, "utf-16")])
def test_it_serves_a_script_logs_and_stops(one, tmp_path, stop, encoding):
    script = {"script": [{"status": 529}, ["Wait.", call("lookup")], {"content": "还有 7 个。"}], "then": "Again."}
    (path := tmp_path / "script.json").write_text(json.dumps(script, ensure_ascii=False), encoding)
    with simulating(path) as (process, url):
        assert one.ask(one.agent(client=one.client(url))).text == "还有 7 个。"
        assert post_in_chunks(url, user("Go."), assistant(use("toolu_1")), user("Well?"))[0] == 400
        assert post_in_chunks(url, user("Go."))[1]["content"][0]["text"] == "Again."
        process.send_signal(stop)
        output, log = process.communicate()
    assert (process.returncode, output) == (0, "")
    assert [line.split()[2] for line in log.splitlines()] == ["529", "200", "200", "400", "200"]
    assert "200 tool_use lookup" in log and "toolu_1" in log


def test_it_serves_a_recording(one, tmp_path):
    one.fake.add(call("lookup"), "7 are left.")
    with record(tmp_path / "r.json", client=one.client()) as fake:
        one.ask(one.agent(client=one.client(fake.url)))
    with simulating(tmp_path / "r.json") as (process, url):
        agent = one.agent(client=one.client(url))
        assert "differs from exchange 1" in one.ask(agent, "Stop.").error.message
        assert one.ask(agent).text == "7 are left."
        process.terminate()
        assert len(process.communicate()[1].splitlines()) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ('["a",]', "line 1 column"),
        ("[]", "has no steps"),
        ('{"steps": ["a"]}', "must hold a list of steps"),
        ('["a", 7]', "step 2: 7 is not text"),
        ('[{"content": "a", "dealy": 1}]', '"dealy" is not one of the fields'),
        ('[{"content": "a", "delay": "1"}]', '"delay" must be a number'),
        ('[{"type": "tool_use", "name": "a", "args": {}}]', '"input"'),
        ('[{"status": 200}]', "from 400 to 599"),
    ],
)
def test_a_bad_script_costs_one_line(tmp_path, text, cause):
    if text:
        (tmp_path / "s.json").write_text(text)
    done = cli("simulate", tmp_path / "s.json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr and "s.json" in done.stderr


def test_a_busy_port_costs_one_line(one, tmp_path):
    (tmp_path / "s.json").write_text('["a"]')
    port = one.fake.url.rpartition(":")[2]
    done = cli("simulate", tmp_path / "s.json", "--port", port)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"Port {port}" in done.stderr and "in use" in done.stderr
