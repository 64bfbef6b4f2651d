"""With a key and a token in the environment, each goes only to the host that it is for."""

import anthropic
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


@pytest.fixture
def sent_by(monkeypatch):
    """The credential that a host gets from a client of the application's, in a process that has made no other."""
    monkeypatch.setattr("anthropic.lib.credentials._auth._warn_once_seen", set())
    monkeypatch.delenv("ANTHROPIC_BASE_URL")

    def sent_by(kind=anthropic.Anthropic, **options):
        with Wire(DONE) as wire, kind(base_url=wire.url, **options) as client, Agent(MODEL, client=client) as agent:
            assert agent.run("Go.").text == "Done."
        sent = str([*wire.headers[0].values()])
        (found,) = [each for each in (KEY, TOKEN, "own-dummy") if each in sent]
        return found

    return sent_by


@pytest.mark.parametrize("kind", [anthropic.Anthropic, type("Theirs", (anthropic.Anthropic,), {})])
def test_a_client_that_found_the_key_by_itself_gives_a_vendor_the_token(sent_by, kind):
    assert sent_by(kind) == TOKEN


def test_a_relay_gets_the_key_that_it_was_given(sent_by):
    assert sent_by(api_key=KEY) == KEY
    assert (sent_by(), sent_by(api_key="own-dummy"), sent_by(auth_token=KEY)) == (TOKEN, "own-dummy", KEY)


def test_a_relay_gets_the_key_if_the_token_is_for_another_host_or_there_is_none(sent_by, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    assert sent_by() == KEY
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN")
    assert sent_by() == KEY
