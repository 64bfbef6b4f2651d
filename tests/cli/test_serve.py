"""`toolbound serve` as a real process."""

import signal
import threading

import pytest
from serving import Api, Deployment, payer, until
from support import cli

from toolbound.testing import FakeClaude, Reply


@pytest.fixture
def fake():
    with FakeClaude(then=payer) as server:
        yield server


@pytest.fixture
def deployment(tmp_path, fake, journal):
    with Deployment(tmp_path, fake.url, journal) as made:
        yield made


@pytest.mark.slow
def test_it_makes_a_token_and_picks_its_runs_up_after_a_kill(deployment):
    first = deployment.launch("serve", "--port", 0)
    url, token = deployment.ready(first), deployment.ready(first)
    api = Api(url, token)
    assert url.startswith("http://127.0.0.1:")
    deployment.hold()
    waiting = api.rest(api.start("500"))
    assert api.decide(waiting["id"], waiting["pending"][0]["id"]).status_code == 200
    until(deployment.writes)
    first.kill()

    second = deployment.launch("serve", "--port", 0)
    run = Api(deployment.ready(second), deployment.ready(second)).rest(waiting["id"])
    assert (run["status"], run["calls"][0]["outcome"], len(deployment.writes())) == ("answered", "unknown", 1)


@pytest.mark.slow
def test_sigterm_drains_and_hands_back_what_does_not_end_in_time(deployment, fake):
    arrived = threading.Event()
    process, api = deployment.serve("--drain-seconds", 3)
    fake.add(lambda request: arrived.set() or Reply("Late.", delay=600))
    slow = api.start("1")
    arrived.wait()
    deployment.hold()
    writing = api.start("2")
    until(deployment.writes)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(Exception, match=r"refused|disconnected|reset"):
        until(lambda: api.get("/health").status_code != 200)
    deployment.hold(False)
    assert process.wait() == 0

    _, api = deployment.serve()
    assert [api.rest(run_id)["text"] for run_id in (writing, slow)] == ["paid", "paid"]
    assert [run_id for run_id, _ in deployment.writes()] == [writing, slow]


@pytest.mark.parametrize(
    ("tokens", "says"),
    [
        ("{", "cannot be read"),
        ("{}", "holds no tokens"),
        ('{"hunter22": {"scope": []}}', "Entry 1"),
        ('{"": {"id": "a"}}', "Token 1"),
        ('{"hunter22": {"id": "a", "tennant": "x"}}', "a field other than"),
        ('{"hunter22": {"id": "a", "tenant": ""}}', '"tenant" must be'),
        ('{"t": {"id": "a"}, "hunter22": {"id": "a", "tenant": 42}}', "Entry 2"),
        ('{"t": {"id": ["hunter22"]}}', '"id" must be'),
        ('{"hunter22": {"id": "a", "tenant": "x"}, "hunter22": {"id": "a", "tenant": "y"}}', "given twice"),
        ('{"hunter22": {"id": "a", "tenant": "x", "tenant": null}}', "given twice"),
    ],
)
def test_a_bad_token_file_gets_one_line(deployment, tokens, says):
    (deployment.folder / "tokens.json").write_text(tokens)
    done = cli("serve", "app:agent", "--tokens", "tokens.json", cwd=deployment.folder)
    assert (done.returncode, len(done.stderr.splitlines()), says in done.stderr, "hunter22" in done.stderr) == (
        2,
        1,
        True,
        False,
    )
