import gc
import os
import shutil
import signal
import socket
import socketserver
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import count

import httpcore2
import pytest
import typer.testing
from hypothesis import HealthCheck, settings
from manual_clock import ManualClock
from support import Harness

# No test may reach the real API, nor pick up the credentials or the proxy of whoever runs it.
for name in list(os.environ):
    if name.upper().startswith(("ANTHROPIC_", "AWS_")) or name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        del os.environ[name]
os.environ["ANTHROPIC_BASE_URL"] = "http://127.0.0.1:9"
for name in ("TOOLBOUND_JOURNAL", "TOOLBOUND_WEBHOOK", "TOOLBOUND_WEBHOOK_SECRET"):
    os.environ.pop(name, None)
os.environ["TOOLBOUND_LEASE_SECONDS"] = "4"
_home = tempfile.TemporaryDirectory()
os.environ["HOME"] = os.environ["XDG_CONFIG_HOME"] = _home.name

# A shell starts a background job with SIGINT ignored. Children would inherit that, and sit out the tests' Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Many images set this, and each process that a test starts would then compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# As in pyproject.toml, for a pytest that a test starts: these plugins come with other packages, and are slow to import.
os.environ["PYTEST_ADDOPTS"] = "-p no:langsmith_plugin -p no:schemathesis"

# No test needs the system's certificates, which are slow to load for each client.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = _home.name


def _ssl_context(*, _trust_env=True, real=httpcore2.default_ssl_context, once=cache(httpcore2.default_ssl_context)):  # noqa: B008
    return real() if _trust_env else once(_trust_env=False)


def _shut_down_at_once(server):
    """Wakes the server's thread, which would otherwise sleep out its poll interval at the end of each test."""
    server._BaseServer__shutdown_request = True
    with suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)
    server._BaseServer__is_shut_down.wait()


httpcore2.default_ssl_context = _ssl_context
socketserver.TCPServer.shutdown = _shut_down_at_once
# Each invocation would build all the commands from their signatures again.
typer.testing._get_command = cache(typer.testing._get_command)
gc.set_threshold(20_000)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("toolbound._model.failures._FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr("toolbound._tools.executor._FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def clock(monkeypatch):
    return ManualClock(monkeypatch)


@pytest.fixture(params=["sync-json", "sync-stream", "async-json", "async-stream"])
def every(request):
    """A harness for each way of running an agent."""
    with Harness(request.param) as harness:
        yield harness


@pytest.fixture(params=["sync-json", "async-stream"])
def both(request):
    """A harness for each agent class."""
    with Harness(request.param) as harness:
        yield harness


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="Run tests/cluster, and the journal's tests on PostgreSQL.")


def pytest_configure(config):
    """Keeps the tests' files in memory if there is room, where no commit waits. Pass --basetemp to see them later."""
    if config.option.basetemp or config.getoption("cluster") or not os.access("/dev/shm", os.W_OK):
        return
    if shutil.disk_usage("/dev/shm").free > 2**31:
        folder = tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True)
        config.option.basetemp = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """The quick tests wait for a fifth of their time, which one more worker than cores makes use of."""
    return (yield) + (config.getoption("markexpr") == "not slow")


def pytest_ignore_collect(collection_path, config):
    # To deselect the tests of a slow file would still import it, and the frameworks that it tries.
    if config.getoption("markexpr") == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None
    return (collection_path.name == "cluster" and not config.getoption("cluster")) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(count)
    for item in items:
        if (one_in := item.get_closest_marker("one_in")) and next(cases[item.function]) % one_in.args[0]:
            item.add_marker("slow")
    if config.getoption("cluster"):
        items[:] = [item for item in items if "journal" in item.fixturenames or item.path.parent.name == "cluster"]


def pytest_collection_finish():
    """Spares each later collection of garbage a walk through all the modules and tests."""
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    from servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def journal(request, tmp_path):
    if request.config.getoption("cluster"):
        server = request.getfixturevalue("postgres")
        server.drop_idle_connections()
        return server.new_journal()
    return str(tmp_path / "runs.db")


@pytest.fixture
def one():
    with Harness("sync-json") as harness:
        yield harness
