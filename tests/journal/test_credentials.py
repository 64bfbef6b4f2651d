"""A credential in a run's `params` reaches its server, and never the journal."""

import pytest
from support import sql

from toolbound import DefinitionError
from toolbound.testing import HttpError

MAIL = {"type": "url", "url": "https://mail.example.com/mcp", "name": "mail"}
FILES = {"type": "url", "url": "https://files.example.com/mcp", "name": "files"}


def params(*servers):
    return {"mcp_servers": list(servers), "betas": ["mcp-client-2025-11-20"]}


def signed(server, token):
    return server | {"authorization_token": token}


@pytest.mark.parametrize(
    "given",
    [
        params(signed(MAIL, "hunter2hunter2")),
        params(MAIL | {"url": "https://mail.example.com/mcp?key=hunter2hunter2"}),
        params(MAIL | {"url": "https://ann:hunter2hunter2@mail.example.com/mcp"}),
        {"gateway": {"api_key": "hunter2hunter2"}},
        {"gateway": {"headers": {"X-Auth": "hunter2hunter2"}}},
        params(MAIL | {"url": "https://mail.example.com/s/hunter2hunter2/mcp"}),
        params(MAIL | {"url": "https://mail.example.com/mcp?auth=hunter2hunter2"}),
        {"api_keys": ["hunter2hunter2"], "gateway": "Bearer hunter2hunter2"},
        {"upstream": "sk-ant-hunter2hunter2"},
    ],
)
def test_it_is_sent_and_not_stored(one, journal, given):
    agent = one.agent(journal=journal)
    one.fake.add(HttpError(404), "Hello.")
    # A retry of the request brings the credential again.
    assert [agent.run("Hi.", params=given, run_id="r").status for _ in range(2)] == ["stopped", "answered"]
    assert ["hunter2hunter2" in str(dict(request)) for request in one.fake.requests] == [True, True]
    assert "hunter2" not in str(sql(agent, "SELECT body FROM entries"))


def test_a_resumed_run_takes_it_from_its_agent(one, journal):
    one.fake.add(HttpError(404), "Hello.")
    run = one.agent(journal=journal).run(
        "Hi.", params=params(signed(MAIL, "old"), FILES) | {"metadata": {"user_id": "u"}}
    )
    agent = one.agent(journal=journal, params=params(signed(FILES, "files"), signed(MAIL, "mail")))
    assert agent.resume(run.id).text == "Hello."
    sent = one.fake.requests[-1]
    assert (sent["mcp_servers"], sent["metadata"]) == ([signed(MAIL, "mail"), FILES], {"user_id": "u"})


@pytest.mark.parametrize("own", [{}, params(MAIL), params(signed(FILES | {"name": "mail"}, "for another host"))])
def test_a_resumed_run_says_what_it_lacks_and_is_left_as_it_was(one, journal, own):
    one.fake.add(HttpError(404))
    run = one.agent(journal=journal).run("Hi.", params=params(signed(MAIL, "old")))
    agent = one.agent(journal=journal, params=own)
    with pytest.raises(DefinitionError, match=r"params\.mcp_servers\[0\]\.authorization_token"):
        agent.resume(run.id)
    assert (agent.get(run.id).reason, len(one.fake.requests)) == ("api_error", 1)


def test_other_params_need_no_agent(one, journal):
    schema = {"type": "object", "properties": {"token": {"type": "string"}}, "additionalProperties": False}
    given = params(MAIL) | {
        "stop_sequences": ["***"],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    }
    agent = one.agent(journal=journal)
    one.fake.add(HttpError(404), "{}")
    agent.resume(agent.run("Hi.", params=given).id)
    assert dict(one.fake.requests[1]) == dict(one.fake.requests[0])
