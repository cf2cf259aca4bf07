"""The commands that use a site's model: predict, evaluate, review, explain, drift and export."""

import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsap_app.cli.arguments import Classes, ModelFolder, Rule, Trust
from fedsap_app.common.errors import InputError
from fedsap_app.common.names import csv_text, escaped, printable

if TYPE_CHECKING:
    from fedsap_app.classifier.classifier import Prediction

CHANGED = 3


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
    from fedsap_app.classifier.classifier import Classifier, unknown_note
    from fedsap_app.data.census import skipped_note

    classifier = Classifier(model, rule, trust=trust, classes=classes)
    predictions = classifier.predict(*images, reject=reject, top=top)
    read = [prediction for prediction in predictions if prediction.ranking]
    notes = skipped_note([f"{p.path}: {p.problem}" for p in predictions if p.problem])
    if not read:
        raise InputError(notes[0])
    rows = [_prediction_row(each, classifier.classes if probabilities else []) for each in read]
    if not any(each.frame for each in read):
        for row in rows:
            del row["frame"]
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    if not reject and (unknown := sum(each.unknown for each in read)):
        notes.append(unknown_note(unknown, len(read)))
    notes += classifier.window_note([each.path for each in read if each.outside_window])
    if not classifier.calibrated:
        notes.append("This site had no validation images, so confidence is not calibrated.")
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)


def _prediction_row(prediction: "Prediction", classes: Sequence[str]) -> dict[str, str]:
    """One line of `predict`'s CSV, with a probability for each of `classes`."""
    path = escaped(str(prediction.path))
    # "./" keeps a file named like a formula both harmless and a valid path.
    row = {"path": path if csv_text(path) == path else f"./{path}"}
    for rank, (label, confidence) in enumerate(prediction.ranking, 1):
        suffix = "" if rank == 1 else f"_{rank}"
        row[f"label{suffix}"] = "" if prediction.label is None else csv_text(escaped(label))
        row[f"confidence{suffix}"] = f"{confidence:.4f}"
    if prediction.group:
        row["group"] = csv_text(escaped(prediction.group))
        row["images"] = str(prediction.images)
    row["frame"] = str(prediction.frame or "")
    for name, share in zip(classes, prediction.probabilities, strict=False):
        row[f"p_{escaped(name)}"] = f"{share:.8g}"
    row["unknown"] = "yes" if prediction.unknown else ""
    return row


def evaluate(
    model: ModelFolder,
    images: Annotated[Path, typer.Argument(help="A class/image folder, or a table.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[data.KEY=VALUE]...", help="How to read it, as for a run."),
    ] = None,
    rule: Rule = None,
    trust: Trust = None,
    classes: Classes = "",
    split: Annotated[str | None, typer.Option(help="Only this split: train, val or test.")] = None,
    include_training: Annotated[
        bool, typer.Option("--include-training", help="Also score the images that it trained on.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON instead.")] = False,
) -> None:
    """Score a client's model on labelled images."""
    from fedsap_app.classifier.classifier import Classifier
    from fedsap_app.data.census import skipped_note
    from fedsap_app.results.warnings import without_skill

    classifier = Classifier(model, rule, trust=trust, classes=classes)
    result = classifier.evaluate(images, split, settings or (), include_training)
    unwanted = {"outside_window", "notes", "classes_named", "validation", "all_classes"}
    unwanted |= {"named", "found", "overall"}
    print(result.model_dump_json(exclude=unwanted) if as_json else result)
    notes = [*skipped_note(result.skipped), *map(printable, result.notes)]
    notes += [f"The model {text}"] if (text := without_skill(result)) else []
    for note in notes + classifier.window_note(result.outside_window):
        print(f"Warning: {note}", file=sys.stderr)


def review(
    model: ModelFolder,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the pictures instead.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Rank a site's labels by how likely they are wrong. Writes CSV to standard output."""
    from fedsap_app.classifier.review import check_target, site_of, suspects, write_page
    from fedsap_app.classifier.stored_model import StoredModel

    if html:
        check_target(html)
    site = site_of(StoredModel(model, trust=trust))
    found = suspects(site)
    if html:
        for note in write_page(site, found, html):
            print(printable(f"Warning: {note}"), file=sys.stderr)
        print(printable(f"Wrote {html}. It holds the site's images, so keep it as private."))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["path", "label", "suggested", "score"])
        for each in found:
            texts = (csv_text(escaped(text)) for text in (each.path, each.label, each.suggested))
            writer.writerow([*texts, f"{each.doubt:.3f}"])
    doubted = sum(each.suggested != each.label for each in found)
    print(f"For {doubted} of {len(found)} labels, another looks likelier.", file=sys.stderr)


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
    from fedsap_app.classifier.explain import explain_with
    from fedsap_app.classifier.stored_model import StoredModel
    from fedsap_app.report.images import draw_explanation, picture_paths

    paths = picture_paths(images, out)
    stored = StoredModel(model, trust=trust)
    for image, path in zip(images, paths, strict=True):
        found = explain_with(stored, image, label)
        draw_explanation(found, path)
        print(printable(f"{image}: {found.label}, {found.verdict}. Wrote {path}"))
        for each in found.neighbours:
            print(printable(f"  Similar: {each.path} ({each.label})"))


def drift(
    model: ModelFolder,
    images: Annotated[Path, typer.Argument(help="A folder of new images. They need no labels.")],
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Compare with these, not the held-out ones."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    trust: Trust = None,
) -> None:
    """Say whether new images differ from the held-out ones. If so, exit with status 3."""
    from fedsap_app.classifier import drift as drifting

    found = drifting.drift(model, images, reference, trust=trust)
    if as_json:
        print(json.dumps(found.as_dict(), indent=2))
    else:
        print("\n".join(map(printable, str(found).split("\n"))))
    for note in found.notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    if found.changes:
        raise typer.Exit(CHANGED)


def export(
    model: ModelFolder,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The new file to write.")],
    rule: Rule = None,
    trust: Trust = None,
    classes: Classes = "",
) -> None:
    """Write a client's model as one ONNX file."""
    from fedsap_app.classifier.classifier import Classifier

    classifier = Classifier(model, rule, trust=trust, classes=classes, device="cpu")
    classifier.export_onnx(onnx)
    print(f"Wrote {onnx.absolute()}" + (f" with the rule {classifier.rule}." if rule else ""))
