"""Flower's entry point on the server."""

from fedsap_app.engines.server_app import app

__all__ = ["app"]
