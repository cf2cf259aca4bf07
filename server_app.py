"""Flower's entry point on the server."""

from fedsap_app.federation.server import app

__all__ = ["app"]
