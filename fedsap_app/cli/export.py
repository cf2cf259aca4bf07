from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Classes, ModelFolder, Rule, Trust


def export(
    model: ModelFolder,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The new file to write.")],
    rule: Rule = None,
    trust: Trust = None,
    classes: Classes = "",
) -> None:
    """Write a client's model as one ONNX file."""
    from fedsap_app.inference.classifier import Classifier

    classifier = Classifier(model, rule, trust=trust, classes=classes, device="cpu")
    classifier.export_onnx(onnx)
    print(f"Wrote {onnx.absolute()}" + (f" with the rule {classifier.rule}." if rule else ""))
