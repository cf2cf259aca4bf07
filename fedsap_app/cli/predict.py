import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Classes, ModelFolder, Rule, Trust
from fedsap_app.common.errors import InputError
from fedsap_app.common.names import csv_text, escaped


def predict(
    model: ModelFolder,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders to search.")],
    rule: Rule = None,
    trust: Trust = None,
    classes: Classes = "",
    reject: Annotated[
        bool, typer.Option("--reject", help="Leave the label empty if no known class is near.")
    ] = False,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="List the K likeliest.")] = 1,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column p_CLASS for each class.")
    ] = False,
) -> None:
    """Name images, or their groups. Prints CSV: path,label,confidence,unknown."""
    from fedsap_app.data.partitioning.census import skipped_note
    from fedsap_app.inference.classifier import Classifier
    from fedsap_app.inference.prediction import unknown_note

    classifier = Classifier(model, rule, trust=trust, classes=classes)
    predictions = classifier.predict(*images, reject=reject, top=top)
    read = [prediction for prediction in predictions if prediction.ranking]
    notes = skipped_note([f"{p.path}: {p.problem}" for p in predictions if p.problem])
    if not read:
        raise InputError(notes[0])
    writer = csv.writer(sys.stdout, lineterminator="\n")
    further = [f"{name}_{n}" for n in range(2, top + 1) for name in ("label", "confidence")]
    further += ["group", "images"] * classifier.answers_groups
    has_frames = any(each.frame for each in read)
    further += ["frame"] * has_frames
    further += [f"p_{escaped(name)}" for name in classifier.classes if probabilities]
    writer.writerow(["path", "label", "confidence", *further, "unknown"])
    for each in read:
        # "./" keeps a file named like a formula both harmless and a valid path.
        path = escaped(str(each.path))
        row = [path if csv_text(path) == path else f"./{path}"]
        for label, confidence in each.ranking:
            row += ["" if each.label is None else csv_text(escaped(label)), f"{confidence:.4f}"]
        row += [csv_text(escaped(each.group)), str(each.images)] if each.group else []
        row += [str(each.frame or "")] * has_frames
        row += [f"{share:.8g}" for share in each.probabilities if probabilities]
        writer.writerow([*row, "yes" if each.unknown else ""])
    if not reject and (unknown := sum(each.unknown for each in read)):
        notes.append(unknown_note(unknown, len(read)))
    notes += classifier.window_note([each.path for each in read if each.outside_window])
    if not classifier.calibrated:
        notes.append("This site had no validation images, so confidence is not calibrated.")
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)
