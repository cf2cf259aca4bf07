"""Flower's entry point on a node."""

from fedsap_app.client.app import app

__all__ = ["app"]
