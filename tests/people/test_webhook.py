import base64
import hmac
import shutil

import pytest
import standardwebhooks
from receiving import SECRET, Receiver
from servers import free_port
from serving import Deployment, payer, until
from support import ROOT, cli

from toolbound import DefinitionError, ToolboundError
from toolbound.notify import Webhook
from toolbound.testing import FakeClaude, call

NOTICE = {"id": "notice_1", "request": "退款\x1b \ud800"}


@pytest.mark.parametrize("secret", [SECRET, SECRET + "\n", SECRET.removeprefix("whsec_")])
def test_a_receiver_can_verify_it(secret, caplog):
    caplog.set_level("INFO")
    with Receiver() as receiver:
        Webhook(receiver.url, secret)(NOTICE)
    ((_, headers, body),) = receiver.posts
    assert standardwebhooks.Webhook(SECRET).verify(body, headers) == NOTICE
    assert headers["webhook-id"] == "notice_1"
    assert "t0ken" not in caplog.text


@pytest.mark.parametrize("status", [307, 410, 503])
def test_only_success_counts_and_no_redirect_is_followed(status):
    with Receiver((status, {})) as receiver, pytest.raises(ToolboundError, match=f"answered {status}"):
        Webhook(receiver.url, SECRET)(NOTICE)
    assert len(receiver.posts) == 1


def test_its_address_and_secret_are_shown_nowhere():
    webhook = Webhook(f"http://127.0.0.1:{free_port()}/t0ken", SECRET)
    with pytest.raises(ToolboundError, match="not reached") as raised:
        webhook(NOTICE)
    assert "t0ken" not in f"{raised.value} {webhook!r}" and SECRET[6:] not in repr(webhook)


@pytest.mark.parametrize(
    ("url", "secret"),
    [("example.com/t0ken", SECRET), (None, SECRET), *(("http://a", bad) for bad in ("", None, "whsec_", "my t0ken!"))],
)
def test_what_cannot_work_is_refused_at_once(url, secret):
    with pytest.raises(DefinitionError) as raised:
        Webhook(url, secret)
    assert "t0ken" not in str(raised.value)


@pytest.mark.slow
def test_serve_delivers_through_a_503_and_a_kill(tmp_path, journal, monkeypatch):
    monkeypatch.setenv("TOOLBOUND_WEBHOOK_SECRET", SECRET)
    with (
        FakeClaude(then=payer) as fake,
        Receiver(*[(503, {})] * 100) as receiver,
        Deployment(tmp_path, fake.url, journal) as deployment,
    ):
        process, api = deployment.serve("--webhook", receiver.url)
        run_id = api.start("500")
        until(lambda: receiver.posts)
        process.kill(), process.wait()
        receiver.answers.clear()
        failed = len(receiver.posts)
        _, api = deployment.serve("--webhook", receiver.url)
        until(lambda: len(receiver.posts) > failed)
        last = receiver.bodies[-1]
        assert last["id"] == receiver.bodies[0]["id"]
        assert (last["caller"], last["input"]) == ("bob", {"amount": 500})
        assert last["link"] == f"{str(api.base_url).rstrip('/')}/#/runs/{run_id}"
        assert "t0ken" not in (tmp_path / "log").read_text()


def test_serve_says_what_a_webhook_lacks(tmp_path):
    (tmp_path / "app.py").write_text("from toolbound import Agent\nagent = Agent('m')")
    done = cli("serve", "app:agent", "--port", "0", "--webhook", "http://127.0.0.1:9", cwd=tmp_path)
    assert done.returncode and "TOOLBOUND_WEBHOOK_SECRET" in done.stderr


@pytest.mark.slow
def test_the_feishu_example_posts_a_signed_card_until_feishu_takes_it(tmp_path, monkeypatch):
    with (
        FakeClaude(call("refund", order="A-101", yuan=300)) as fake,
        Receiver((200, {"code": 11232, "msg": "frequency limited"})) as feishu,
    ):
        monkeypatch.setenv("FEISHU_WEBHOOK", feishu.url)
        monkeypatch.setenv("FEISHU_SECRET", "s3")
        with Deployment(tmp_path, fake.url, str(tmp_path / "runs.db")) as deployment:
            shutil.copy(ROOT / "examples" / "feishu.py", tmp_path / "app.py")
            _, api = deployment.serve("--console-url", "https://agent.example.com")
            run_id = api.start('退款 <at user_id="all"></at>')
            until(lambda: len(feishu.posts) == 2)
    message = feishu.bodies[1]
    assert base64.b64decode(message["sign"]) == hmac.digest(f"{message['timestamp']}\ns3".encode(), b"", "sha256")
    *lines, actions = message["card"]["elements"]
    assert {line["text"]["tag"] for line in lines} == {"plain_text"}
    assert [line["text"]["content"] for line in lines] == [
        "客户：bob",
        '请求：退款 <at user_id="all"></at>',
        "原因：approval_required",
        '操作：refund {"order": "A-101", "yuan": 300}',
    ]
    assert actions["actions"][0]["url"] == f"https://agent.example.com/#/runs/{run_id}"
