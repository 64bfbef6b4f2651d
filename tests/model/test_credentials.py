"""With a key and a token in the environment, each goes only to the host that it is for."""

import pytest
from support import MODEL, cli
from wire import DONE, Wire

from toolbound import Agent
from toolbound._model.clients import from_environment
from toolbound.testing import record

KEY, TOKEN = "sk-ant-dummy", "vendor-dummy"


@pytest.fixture(autouse=True)
def both_set(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", TOKEN)


@pytest.fixture
def vendor():
    with Wire(DONE) as wire:
        yield wire
    (headers,) = wire.headers
    assert (headers["authorization"], KEY in str(headers)) == (f"Bearer {TOKEN}", False)


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (None, KEY),
        ("https://api.anthropic.com/", KEY),
        ("https://API.anthropic.com:443", KEY),
        ("https://api.anthropic.com.vendor.test", TOKEN),
        ("https://api.anthropic.com@vendor.test", TOKEN),
        ("https://vendor.test/api.anthropic.com", TOKEN),
        ("https://notanthropic.com", TOKEN),
    ],
)
def test_the_host_chooses_the_credential(monkeypatch, url, sent):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    # The client is only made. Nothing is sent.
    made = from_environment(url)
    assert {getattr(made, name, None) for name in ("key", "api_key", "auth_token")} == {sent, None}


@pytest.mark.parametrize("client", ["None", "anthropic.Anthropic()"])
def test_the_flag_for_a_base_url_takes_the_token(vendor, tmp_path, client):
    source = f"import anthropic, toolbound\nbot = toolbound.Agent({MODEL!r}, client={client})"
    (tmp_path / "app.py").write_text(source)
    assert cli("run", "--agent", "app:bot", "--base-url", vendor.url, "Go.", cwd=tmp_path).stdout == "Done.\n"


def test_a_recording_is_made_with_the_token(vendor, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", vendor.url)
    with record(tmp_path / "chat.json") as fake, Agent(MODEL, client=fake.client()) as agent:
        assert agent.run("Go.").text == "Done."
