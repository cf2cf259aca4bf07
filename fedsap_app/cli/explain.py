from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import ModelFolder, Trust
from fedsap_app.common.names import printable


def explain(
    model: ModelFolder,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder that gets a picture for each image.")
    ] = Path("explanations"),
    label: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="Explain this class instead.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Draw which parts of each image spoke for the model's answer."""
    from fedsap_app.inference.stored_model import StoredModel
    from fedsap_app.report.explanation import draw_explanation, picture_paths
    from fedsap_app.upkeep.explain import explain_with

    paths, stored = picture_paths(images, out), StoredModel(model, trust=trust)
    for image, path in zip(images, paths, strict=True):
        found = explain_with(stored, image, label)
        draw_explanation(found, path)
        print(printable(f"{image}: {found.label}, {found.verdict}. Wrote {path}"))
        for each in found.neighbours:
            print(printable(f"  Similar: {each.path} ({each.label})"))
