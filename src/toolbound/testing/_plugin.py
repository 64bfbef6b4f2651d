"""The pytest plugin. Every pytest run in the environment loads it, so the SDK must stay out of its imports."""

import os
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from toolbound._core.errors import DefinitionError
from toolbound.testing._record import RecordingProxy
from toolbound.testing._recording import parse_recording
from toolbound.testing._replay import Player
from toolbound.testing._script_file import read_json
from toolbound.testing._server import FakeClaude

_FAKE = pytest.StashKey[FakeClaude]()
_PORT = pytest.StashKey[int]()
_RECORDERS = pytest.StashKey[dict[Path, str]]()
_REPORTED = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("toolbound").addoption(
        "--record-claude", action="store_true", help="Run claude_recording tests against the real API, and record them."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "claude_recording(path): fake_claude replays this file, relative to the test's.")


@pytest.fixture
def fake_claude(request: pytest.FixtureRequest) -> Iterator[FakeClaude]:
    """A FakeClaude that clients made from the environment talk to. A request that it rejects fails the test."""
    try:
        fake = _on_the_usual_port(_maker(request), request.config)
    except DefinitionError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    # Do not use the `monkeypatch` fixture: a test that undoes its own patches would then reach the real API.
    with fake, pytest.MonkeyPatch.context() as patch:
        _point_at(fake, patch)
        request.node.stash[_FAKE] = fake
        yield fake
    if report := _new_rejections(request.node):
        pytest.fail(report, pytrace=False)


@pytest.fixture(autouse=True)
def _claude_recording(request: pytest.FixtureRequest) -> None:
    """Give every marked test `fake_claude`, so that one that forgets the fixture cannot reach the real API."""
    if request.node.get_closest_marker("claude_recording"):
        request.getfixturevalue("fake_claude")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail the test if a request was rejected. In the fixture's teardown, it would show as a pass plus an error."""
    try:
        yield
    except BaseException as error:
        if isinstance(fake := item.stash.get(_FAKE, None), RecordingProxy):
            fake.spoiled = True
        if report := _new_rejections(item):
            error.add_note(report)
        raise
    if report := _new_rejections(item):
        pytest.fail(report, pytrace=False)


def _new_rejections(item: pytest.Item) -> str:
    if _FAKE not in item.stash:
        return ""
    rejections = item.stash[_FAKE].rejections
    new = rejections[item.stash.get(_REPORTED, 0) :]
    item.stash[_REPORTED] = len(rejections)
    return "\n".join(f"FakeClaude rejected a request: {message}" for message in new)


def _maker(request: pytest.FixtureRequest) -> Callable[..., FakeClaude]:
    marker = request.node.get_closest_marker("claude_recording")
    if marker is None:
        return FakeClaude
    if len(marker.args) != 1 or marker.kwargs:
        raise DefinitionError('Name one file: @pytest.mark.claude_recording("recordings/stock.json").')
    path: Path = request.path.parent / marker.args[0]
    if request.config.getoption("--record-claude"):
        first = request.config.stash.setdefault(_RECORDERS, {}).setdefault(path.resolve(), request.node.nodeid)
        if first != request.node.nodeid:
            raise DefinitionError(f"{path.name} is recorded by {first} already. Give each test a file of its own.")
        return partial(RecordingProxy, path, None)
    if not path.exists():
        raise DefinitionError(f"{path} does not exist. To record it from the real API, run pytest --record-claude.")
    return partial(FakeClaude, then=Player(parse_recording(read_json(path), str(path)), str(path)))


def _on_the_usual_port(make: Callable[..., FakeClaude], config: pytest.Config) -> FakeClaude:
    """Reuse the last test's port, because a module-level agent keeps the URL from the first test that used it."""
    try:
        fake = make(port=config.stash.get(_PORT, 0))
    except OSError:
        fake = make(port=0)
    config.stash[_PORT] = urlsplit(fake.url).port or 0
    return fake


def _point_at(fake: FakeClaude, patch: pytest.MonkeyPatch) -> None:
    for name in ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_PROFILE"):
        patch.delenv(name, raising=False)
    patch.setenv("ANTHROPIC_BASE_URL", fake.url)
    patch.setenv("ANTHROPIC_API_KEY", "fake-key")
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    for name in ("no_proxy", "NO_PROXY"):
        patch.setenv(name, "*" if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1"))))
