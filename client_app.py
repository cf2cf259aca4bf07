"""Flower's entry point on a node."""

from fedsap_app.federation.client import app

__all__ = ["app"]
