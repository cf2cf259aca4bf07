import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import ModelFolder, Rule, Trust
from fedsap_app.common.errors import InputError
from fedsap_app.common.names import csv_text


def predict(
    model: ModelFolder,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders to search.")],
    rule: Rule = None,
    trust: Trust = None,
) -> None:
    """Name images. Writes CSV to standard output: path,label,confidence."""
    from fedsap_app.data.partitioning.census import skipped_note
    from fedsap_app.inference.classifier import Classifier

    classifier = Classifier(model, rule, trust=trust)
    predictions = classifier.predict(*images)
    named = [(p.path, p.label, p.confidence) for p in predictions if p.label is not None]
    notes = skipped_note([f"{p.path}: {p.problem}" for p in predictions if p.problem])
    if not named:
        raise InputError(notes[0])
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "confidence"])
    for path, label, confidence in named:
        # "./" keeps a file named like a formula both harmless and a valid path.
        text = str(path) if csv_text(str(path)) == str(path) else f"./{path}"
        writer.writerow([text, csv_text(label), f"{confidence:.4f}"])
    if not classifier.calibrated:
        notes.append("This site had no validation images, so confidence is not calibrated.")
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)
