"""The operations of an HTTP API, as ordinary guarded tools."""

from toolbound.openapi._api import OpenAPI

__all__ = ["OpenAPI"]
