"""Turning settings into a form that means the same from any folder."""

from pathlib import Path

from fedsap_app.config.loading import override
from fedsap_app.config.schema import Settings
from fedsap_app.data.sources.opening import absolute_source


def resolve(settings: Settings) -> Settings:
    paths = {"data.source": absolute_source(settings.data.source)}
    if settings.model.weights:
        paths["model.weights"] = str(Path(settings.model.weights).expanduser().absolute())
    return override(settings, paths)
