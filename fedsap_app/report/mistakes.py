"""The test images that a simulation's models got wrong with most confidence."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import folder_name
from fedsap_app.config.plugins import is_import_path
from fedsap_app.data.loading import decode_rows
from fedsap_app.data.sources.opening import restore_arrays
from fedsap_app.data.table import TEST, ImageTable, Pixels
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.inference.folder import read_card
from fedsap_app.inference.stored_model import StoredModel
from fedsap_app.migrations.images import read_images
from fedsap_app.report.chart import Chart
from fedsap_app.report.lettering import shown
from fedsap_app.runs.folder import IMAGES, RunFolder

SHOWN, PER_ROW = 24, 6


def _mistakes(
    site: str, images: ImageTable, pixels: Pixels, model: StoredModel, classes: dict[str, str]
) -> Iterator[tuple[float, dict[str, str], Pixels]]:
    """A group is shown by the image that decided."""
    scores, names = model.of_pixels(pixels).scores, list(classes.values())
    targets, units = torch.from_numpy(images.targets(list(classes))), torch.tensor(images.units)
    table = Predictions.of(model.readout, scores, targets, units, units)
    deciding, outputs = (
        model.readout.answers(scores, units).deciding,
        table.task.output_names(names),
    )
    for wrong in (~table.right).nonzero().flatten():
        row = deciding[table.decisions.rows[wrong]]
        said = {"label": outputs[table.truth[wrong]], "said": outputs[table.named[wrong]]}
        named = {"site": site, "image": str(images.origins[row])} | said
        yield float(table.confidence[wrong]), named, pixels[int(row)].copy()


def mistakes_chart(run: RunFolder) -> Chart:
    chart = Chart(
        "mistakes",
        "The most confident mistakes",
        "Test images, with the site, their label and what its model said. Many turn out to be "
        "wrong labels. This page now holds images: keep it private.",
    )
    progress = run.progress()
    found: list[tuple[float, dict[str, str], Pixels]] = []
    if not (progress and progress.is_simulated):
        raise InputError("--mistakes needs a simulation: real sites' images never leave them.")
    if any(is_import_path(member.blueprint.name) for member in progress.members.values()):
        raise InputError("--mistakes runs built-in models only. Use `fedsap predict --trust`.")
    for number, site in enumerate(progress.members):
        model = run.path / "clients" / folder_name(site)
        images = read_images(run.client_state(number) / IMAGES)
        if not (rows := images.rows_in(TEST).tolist()):
            continue
        restore_arrays(images, run.settings().data)
        classifier, pixels = (
            StoredModel(model),
            decode_rows(images, rows, read_card(model).blueprint.shape),
        )
        tested = images.subset(rows)
        found += _mistakes(site, tested, pixels, classifier, progress.classes)
    found = sorted(found, key=lambda mistake: -mistake[0])[:SHOWN]
    panels = chart.panels(max(len(found), PER_ROW), PER_ROW, height=2.0) if found else []
    for axes in panels:
        axes.set_axis_off()
    for axes, (confidence, named, image) in zip(panels, found, strict=False):
        axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)))
        lines = [named["site"], Path(named["image"]).name, named["label"], f"said {named['said']}"]
        axes.set_title(
            "\n".join([*(shown(line, 24) for line in lines), f"{confidence:.0%}"]), size=7
        )
        chart.numbers.append({**named, "confidence": confidence})
    return chart
