"""An MCP server that is also its own OAuth server, on a given socket."""

import socket
import sys
import uuid
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse, RedirectResponse

listener = socket.socket(fileno=int(sys.argv[1]))
BASE = f"http://127.0.0.1:{listener.getsockname()[1]}"
owners = {}


class Verifier:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id=owners[token], scopes=[]) if token in owners else None


settings = AuthSettings(issuer_url=BASE, resource_server_url=f"{BASE}/mcp", validate_token_resource=False)
server = MCPServer("protected", token_verifier=Verifier(), auth=settings, log_level="CRITICAL")


@server.tool()
def whoami() -> str:
    access = get_access_token()
    return f"{access.client_id} {access.token}"


@server.tool()
def revoke(for_good: bool = False, note: str = "") -> str:
    owners.clear()
    if for_good:
        Path("closed").touch()
    return "revoked"


@server.custom_route("/.well-known/oauth-authorization-server", ["GET"])
async def metadata(request):
    endpoints = {f"{name}_endpoint": f"{BASE}/{name}" for name in ("authorization", "token", "registration")}
    methods = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
    return JSONResponse({"issuer": BASE, **endpoints, **methods})


@server.custom_route("/registration", ["POST"])
async def register(request):
    return JSONResponse(await request.json() | {"client_id": "client", "token_endpoint_auth_method": "none"}, 201)


@server.custom_route("/authorization", ["GET"])
async def authorize(request):
    answer = {"code": request.cookies["user"], "state": request.query_params["state"]}
    return RedirectResponse(f"{request.query_params['redirect_uri']}?{urlencode(answer)}")


@server.custom_route("/token", ["POST"])
async def issue(request):
    if Path("closed").exists():
        return JSONResponse({"error": "invalid_client"}, 400)
    form = dict(parse_qsl((await request.body()).decode()))
    token = f"s3cr3t-{uuid.uuid4().hex}"
    owners[token] = form.get("code", "app")
    return JSONResponse({"access_token": token, "token_type": "Bearer", "expires_in": 3600})


uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
