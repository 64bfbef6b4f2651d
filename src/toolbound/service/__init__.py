"""An agent over HTTP, with the same guarantees, for backends in any language."""

from toolbound.service._app import create_app

__all__ = ["create_app"]
