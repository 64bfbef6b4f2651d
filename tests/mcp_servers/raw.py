"""A stdio server that speaks the wire format itself, so that it starts at once and can misbehave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MODE = sys.argv[1] if len(sys.argv) > 1 else ""
OBJECT = {"type": "object"}
TOOLS = json.loads(os.environ.get("TOOLS", "null")) or [
    {"name": "echo", "description": "Echo.", "inputSchema": OBJECT, "annotations": {"readOnlyHint": True}},
    {"name": "reply", "description": "Reply.", "inputSchema": OBJECT, "annotations": {"idempotentHint": True}},
    *({"name": name, "description": "Misbehave.", "inputSchema": OBJECT} for name in ("die", "hang", "ignore")),
]


def note(file, line):
    with Path(file).open("a") as lines:
        print(line, file=lines)


def call(name, arguments):
    note("calls", name)
    if name == "die":
        os._exit(1)
    if name == "hang":
        time.sleep(120)
    if name == "reply":
        return arguments
    echo = {"content": [{"type": "text", "text": json.dumps([name, arguments])}]}
    return None if name == "ignore" else {"result": echo}


def page(cursor):
    if cursor == "" and MODE == "empty-refused":
        return {"error": {"code": -32602, "message": "Invalid params"}}
    start = 2 if cursor == "" and MODE == "empty-second" else int(cursor or 0)
    following = {"empty-last": "", "empty-refused": "", "repeated": cursor}.get(MODE)
    if start + 2 < len(TOOLS) or MODE == "endless":
        following = "" if MODE == "empty-second" else str(start + 2)
    more = {} if following is None else {"nextCursor": following}
    return {"result": {"tools": TOOLS[start : start + 2], **more}}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        return page(params.get("cursor"))
    if method == "tools/call":
        return call(params["name"], params.get("arguments"))
    return {"error": {"code": -32601, "message": "Method not found"}}


note("pids", os.getpid())
if MODE == "parent":
    quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    note("pids", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], **quiet).pid)
if MODE == "broken" or Path("broken").exists():
    sys.exit("The database is missing")
if MODE == "mute":
    time.sleep(120)
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and (body := answer(request["method"], request.get("params") or {})):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
