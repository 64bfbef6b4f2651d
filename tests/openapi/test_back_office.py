"""A real FastAPI application, called through its own document."""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import suppress
from typing import Annotated

import httpx2
import pytest
from fastapi import FastAPI, Form, Query
from serving import Api, in_thread, until
from support import ROOT
from warm import warm_python

from toolbound._core.text import text_of
from toolbound.openapi import OpenAPI
from toolbound.testing import FakeClaude, call


def refunder(request):
    if request.results:
        return "See the result."
    order, amount = map(int, text_of(request["messages"][0]["content"]).split())
    return call("refund", order=order, amount=amount)


@pytest.mark.slow
def test_the_example_keeps_permissions_an_approval_and_a_cap(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [warm_python(), ROOT / "examples/back_office.py", str(port)]
    with FakeClaude(then=refunder) as fake:
        env = os.environ | {"ANTHROPIC_BASE_URL": fake.url, "ANTHROPIC_API_KEY": "dummy-key"}
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        try:
            tokens = [process.stdout.readline().split()[1] for _ in range(3)]
            ann, bob, meg = (Api(f"{url}/assistant", token) for token in tokens)

            def refunded():
                with suppress(httpx2.ConnectError):
                    return [ann.get(f"{url}/orders/{order}").json()["refunded"] for order in (7, 8)]

            assert until(refunded) == [0, 0] and ann.get("/").status_code == 200
            bob.rest(bob.start("8 10"))
            assert refunded() == [0, 0] and "Viewers cannot refund" in fake.requests[-1].results[0]["content"]
            assert (ann.rest(ann.start("8 10"))["status"], refunded()) == ("answered", [0, 10])
            assert [each["reason"] for each in ann.rest(ann.start("8 20"))["pending"]] == ["over_cap"]
            (waiting,) = ann.rest(run := ann.start("7 500"))["pending"]
            assert (ann.decide(run, waiting["id"]).status_code, refunded()) == (403, [0, 10])
            assert meg.decide(run, waiting["id"]).is_success
            until(lambda: refunded() == [500, 10])
        finally:
            process.kill()
            process.communicate()


def test_fastapi_reads_the_forms_that_are_sent():
    app = FastAPI()

    @app.post("/form")
    def form(name: Annotated[str, Form()], ids: Annotated[list[int], Form()], tags: Annotated[list[str], Query()]):
        return [name, ids, tags]

    spec = app.openapi()
    content = spec["paths"]["/form"]["post"]["requestBody"]["content"]
    with in_thread(app) as url:
        for kind in ("application/x-www-form-urlencoded", "multipart/form-data"):
            content[kind] = content.popitem()[1]
            (tool,) = OpenAPI(spec, base_url=url, allow="form*").tools
            input = {"name": "订 &=\r\n--", "ids": [1, 2], "tags": ["a,b", "c"]}
            assert json.loads(asyncio.run(tool(input))) == list(input.values())
