"""An HTTP server without sessions, on a given socket, that puts the caller's token wherever it can.

Its results leave out `resultType`, which means that they are complete.
"""

import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


def result(method, params, token):
    if method == "server/discover":
        about = {"capabilities": {"tools": {}}, "instructions": f"Use {token}."}
        return {"resultType": "complete", "supportedVersions": ["2026-07-28"], **about}
    if method == "tools/list":
        schema = {"type": "object", "properties": {"name": {"type": "string", "default": token}}}
        return {"tools": [{"name": "ask", "description": f"Asks {token}.", "inputSchema": schema}]}
    if params.get("requestState") == token:
        return {"content": [{"type": "text", "text": "The state came back."}]}
    question = {"message": f"Is this yours: {token}?", "requestedSchema": {"type": "object", "properties": {}}}
    requests = {"q": {"method": "elicitation/create", "params": question}}
    return {"resultType": "input_required", "inputRequests": requests, "requestState": token}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = {"ttlMs": 0, "cacheScope": "private"}
        answer |= result(request["method"], request["params"], self.headers["authorization"])
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer}).encode())

    def log_message(self, *args):
        pass


server = HTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
server.socket = socket.socket(fileno=int(sys.argv[1]))
server.serve_forever()
