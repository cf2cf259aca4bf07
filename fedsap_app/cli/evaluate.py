import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Classes, ModelFolder, Rule, Trust
from fedsap_app.common.names import printable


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
    from fedsap_app.data.partitioning.census import skipped_note
    from fedsap_app.evaluation.warnings import without_skill
    from fedsap_app.inference.classifier import Classifier

    classifier = Classifier(model, rule, trust=trust, classes=classes)
    result = classifier.evaluate(images, split, settings or (), include_training)
    unwanted = {"outside_window", "notes", "classes_named", "validation", "all_classes"}
    unwanted |= {"named", "found", "overall"}
    print(result.model_dump_json(exclude=unwanted) if as_json else result)
    notes = [*skipped_note(result.skipped), *map(printable, result.notes)]
    notes += [f"The model {text}"] if (text := without_skill(result)) else []
    for note in notes + classifier.window_note(result.outside_window):
        print(f"Warning: {note}", file=sys.stderr)
