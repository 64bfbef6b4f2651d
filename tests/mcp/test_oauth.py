"""The `mcp` package's own OAuth clients, against a server on loopback."""

import asyncio

import httpx2
import pytest
from mcp.client.oauth import AuthorizationRequiredError, ClientCredentialsAuth, InMemoryOAuthStore, OAuthApp
from mcp_servers import http_server
from support import outcomes

from toolbound import Caller, PermissionDenied
from toolbound._tools.redaction import MASK
from toolbound.mcp import MCPServer
from toolbound.testing import call


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with http_server(script="protected.py") as port:
        yield f"http://127.0.0.1:{port}/mcp"


def test_each_user_signs_in_and_calls_with_their_own_token(url, both):
    oauth = OAuthApp("Desk", store=InMemoryOAuthStore(), redirect_uri="http://127.0.0.1:9/oauth/{issuer_hash}")

    async def sign_in(user):
        started = await oauth.auth(url, user_id=user).start_authorization(session_id="browser")
        callback = httpx2.get(started.url, headers={"cookie": f"user={user}"}).headers["location"]
        await oauth.finish_authorization(callback, user_id=user, session_id="browser")

    async def as_caller(ctx):
        try:
            token = await oauth.auth(url, user_id=ctx.caller.id if ctx.caller else "catalog").get_access_token()
        except AuthorizationRequiredError:
            raise PermissionDenied("Connect your account in Settings first.") from None
        return {"Authorization": f"Bearer {token}"}

    for user in ("catalog", "ana", "bo"):
        asyncio.run(sign_in(user))
    with MCPServer(url=url, headers=as_caller) as server:
        ana, bo, cy = (
            both.play(call("whoami"), "Done.", tools=server.tools, caller=Caller(user)).calls[0]
            for user in ("ana", "bo", "cy")
        )
    assert (ana.result, bo.result) == (f"ana {MASK}", f"bo {MASK}")
    assert (cy.outcome, "Connect your account" in cy.result) == ("denied", True)


def test_auth_renews_a_token_that_is_refused_and_a_write_without_one_is_failed(url, one):
    issuer = url.removesuffix("/mcp")
    auth = ClientCredentialsAuth(url, issuer=issuer, client_id="app", client_secret="dummy", scopes=[])
    with MCPServer(url=url, auth=auth, options={"whoami": {"effect": "read"}}) as server:
        calls = [
            call("revoke", note="first"),
            call("whoami"),
            call("revoke", for_good=True),
            call("revoke", for_good=False),
        ]
        run = one.play(*calls, "Done.", tools=server.tools)
    assert (outcomes(run), run.calls[1].result) == ([("ok", None)] * 3 + [("failed", "tool_error")], f"app {MASK}")
    assert "HTTP 401" in run.calls[3].result
