"""The ServerApp, as pyproject.toml names it."""

from fedsap_app.engines.server_app import app

__all__ = ["app"]
