from contextlib import ExitStack

import pytest
from callers import Chats
from deploying import Site


@pytest.fixture
def chats(journal):
    with ExitStack() as stack:
        yield Chats(stack, journal)


@pytest.fixture
def site(journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.1)
    with Site(journal) as site:
        yield site
        assert site.fake.rejections == []
