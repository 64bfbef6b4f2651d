"""The service as a fuzzer sees it."""

import subprocess
import sys
from pathlib import Path

import pytest
from serving import CALLERS, in_thread
from support import MODEL, use

from toolbound import AsyncAgent, tool
from toolbound.service import create_app
from toolbound.testing import FakeClaude

EVIL = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


def model(request):
    if len(request["messages"]) == 1:
        return [use("f", "fetch"), use("a", "pay", note=EVIL), use("b", "pay", note="second")]
    return f"Done. {EVIL}"


@pytest.fixture
def fake():
    with FakeClaude(then=model) as server:
        yield server


@pytest.fixture
def url(fake, journal):
    fetch = tool(lambda: EVIL, name="fetch", description="Fetch.", effect="read")
    pay = tool(lambda note: "paid", name="pay", description="Pay.", approval=True)
    agent = AsyncAgent(MODEL, [fetch, pay], client=fake.async_client(), journal=journal)
    with in_thread(create_app(agent, authenticate=CALLERS.get, rate="100000/minute")) as address:
        yield address


def test_schemathesis_finds_no_server_error(url, fake, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--seed", "1"]
    command += ["--header", "Authorization: Bearer bob", "--checks", "not_a_server_error", "--max-examples", "40"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    # It has started runs. The list of runs cannot show that, since it may have erased them all again.
    assert fake.requests
