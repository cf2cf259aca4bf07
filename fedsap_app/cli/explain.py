from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import ModelFolder, Trust
from fedsap_app.common.names import printable


def explain(
    model: ModelFolder,
    image: Annotated[Path, typer.Argument(help="An image file.")],
    out: Annotated[Path, typer.Option(metavar="FILE.png", help="The drawing.")] = Path(
        "explanation.png"
    ),
    label: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="Explain this class instead.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Draw which parts of an image spoke for the model's answer."""
    from fedsap_app.report.explanation import draw_explanation
    from fedsap_app.report.preview import check_picture_name
    from fedsap_app.upkeep import explain as explaining

    check_picture_name(out)
    found = explaining.explain(model, image, label, trust=trust)
    draw_explanation(found, out)
    print(printable(f"{found.label}, with a probability of {found.confidence:.0%}. Wrote {out}"))
    for each in found.neighbours:
        print(printable(f"Similar: {each.path} ({each.label})"))
