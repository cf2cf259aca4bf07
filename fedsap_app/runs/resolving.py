"""Turning settings into a form that means the same from any folder."""

from pathlib import Path

from fedsap_app.config.loading import override
from fedsap_app.config.schema import Settings
from fedsap_app.data.sources.classes import beside
from fedsap_app.data.sources.listings import SIDECAR, label_files
from fedsap_app.data.sources.opening import absolute_source


def resolve(settings: Settings) -> Settings:
    data = settings.data
    source = absolute_source(data.source)
    paths: dict[str, object] = {"data.source": source}
    root = Path(source).parent if Path(source).is_file() else Path(source)
    if data.labels and not SIDECAR.fullmatch(data.labels):
        files = label_files(data.labels, root)
        inside = (path.relative_to(root) if path.is_relative_to(root) else path for path in files)
        paths["data.labels"] = ",".join(map(str, inside))
    paths["data.corrections"] = [beside(n, root, "data.corrections") for n in data.corrections]
    if len(data.class_names) == 1:
        paths["data.class-names"] = [beside(data.class_names[0], root, "data.class-names")]
    if settings.model.weights:
        paths["model.weights"] = str(Path(settings.model.weights).expanduser().absolute())
    return override(settings, paths)
