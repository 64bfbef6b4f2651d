"""The client that the MCP conformance suite runs: an agent with a journal, whose scripted model calls the tools."""

import json
import os
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp, RegisteredClient, ServerSettings

from toolbound import Agent
from toolbound.mcp import MCPServer
from toolbound.testing import FakeClaude, call

SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True}
# The suite expects this client id. Nothing is fetched from it.
METADATA_URL = "https://conformance-test.local/client-metadata.json"


def loopback(url):
    if urlsplit(str(url)).hostname not in ("localhost", "127.0.0.1"):
        raise ValueError(f"{url} is not on loopback.")
    return url


async def stay_on_loopback(request):
    loopback(request.url)


def http_client():
    return httpx2.AsyncClient(trust_env=False, event_hooks={"request": [stay_on_loopback]})


async def consent(auth, challenge):
    """Stands in for the user's browser."""
    started = await auth.start_authorization(challenge)
    async with http_client() as browser:
        await auth.finish_authorization((await browser.get(started.url)).headers["location"])


def oauth(url, given):
    client = None
    if "client_id" in given:
        client = RegisteredClient(**{key: given[key] for key in ("issuer", "client_id", "client_secret")})
    app = OAuthApp(
        "toolbound",
        store=InMemoryOAuthStore(),
        redirect_uri="http://127.0.0.1:9/oauth/{issuer_hash}",
        authorization_handler=consent,
        client_metadata_url=METADATA_URL,
        # Without this, `mcp` offers a metadata document only to a server that supports `iss`, and the suite's does not.
        server_settings={url: ServerSettings(client=client, allow_fixed_redirect_uri=True)},
        http_client_factory=http_client,
    )
    return app.auth(url, user_id="user")


def required(schema):
    return {name: SAMPLES.get(schema["properties"][name].get("type")) for name in schema.get("required", ())}


def main(url, scenario, given):
    def call_each(request):
        if asked := given.get("toolCalls"):
            return [call(each["name"], **each["arguments"]) for each in asked]
        return [call(tool["name"], **required(tool["input_schema"])) for tool in request.get("tools", ())] or "None."

    auth = oauth(url, given) if scenario.startswith("auth/") else None
    with (
        MCPServer(url=url, auth=auth) as server,
        FakeClaude(call_each, "Done.") as fake,
        tempfile.TemporaryDirectory() as folder,
    ):
        agent = Agent("claude-opus-5-5", server.tools, client=fake.client(), journal=Path(folder, "runs.db"))
        run = agent.run("Call each tool.")
        while run.pending:
            for waiting in run.pending:
                agent.respond(run.id, waiting.id, required(waiting.question["schema"]), by="user")
            run = agent.resume(run.id)
        agent.close()
    for made in run.calls:
        print(made.name, made.outcome, made.result)


if __name__ == "__main__":
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    main(loopback(sys.argv[1]), os.environ["MCP_CONFORMANCE_SCENARIO"], context)
