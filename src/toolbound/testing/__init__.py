"""Test an agent without the network or a key."""

from toolbound.testing._record import record
from toolbound.testing._replay import replay
from toolbound.testing._script import HttpError, Reply, Request, call
from toolbound.testing._server import FakeClaude

__all__ = ["FakeClaude", "HttpError", "Reply", "Request", "call", "record", "replay"]
