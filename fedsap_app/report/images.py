"""Figures that show images: some of each site and class, confident mistakes, and explanations."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from fedsap_app.classifier.explain import NEIGHBOURS, Explanation
from fedsap_app.classifier.folder import read_card
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing
from fedsap_app.common.names import folder_name
from fedsap_app.config.plugins import is_import_path
from fedsap_app.config.registry import traits_of
from fedsap_app.config.schema import Settings
from fedsap_app.data.partitions import Partition
from fedsap_app.data.pixels import decode_rows
from fedsap_app.data.sources.opening import restore_arrays
from fedsap_app.data.table import NO_LABEL, TEST, ImageTable, Pixels
from fedsap_app.models.network import plan_model
from fedsap_app.models.weights import locate_weights
from fedsap_app.report.chart import Chart, drawing, shown
from fedsap_app.results.folder import IMAGES, RunFolder
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.predictions import Predictions

MOST_CLIENTS, MOST_CLASSES, PER_CELL = 8, 30, 3
INCHES, MARK = 0.8, "FedSAP preview"
SHOWN, PER_ROW = 24, 6


def draw_preview(partition: Partition, settings: Settings, path: Path) -> None:
    check_picture_name(path)
    dataset = partition.images
    clients = partition.names[:MOST_CLIENTS]
    name = settings.model.name[0]
    names = dict(enumerate(dataset.classes.values())) | {NO_LABEL: "(no label)"}
    held = np.unique(dataset.labels[np.isin(partition.owners, range(len(clients)))])
    native = partition.images.native_shape
    weights = locate_weights(name, settings.model.weights)
    shape = plan_model(
        settings.model, settings.data, traits_of(settings.method), name, weights, native
    ).shape
    labels = held[:MOST_CLASSES]
    per_cell = PER_CELL * (2 if len(clients) < 3 else 1)
    title = f"As {name} sees them, at {shape[1]} × {shape[0]} pixels"
    if len(clients) < len(partition.names) or len(labels) < len(held):
        title += f": the first {len(labels)} classes at the first {len(clients)} clients"
    with drawing(), replacing(path) as scratch:
        figure = Figure(((per_cell + 0.3) * len(clients) * INCHES + 2, len(labels) * INCHES + 1))
        axes = figure.add_subplot(aspect="equal", ylim=(len(labels), 0))
        for client in range(len(clients)):
            for row, label in enumerate(labels):
                rows = np.flatnonzero((partition.owners == client) & (dataset.labels == label))
                images = partition.table_of(rows[:per_cell])
                for n in range(len(images)):
                    left = client * (per_cell + 0.3) + n
                    pixels = np.broadcast_to(decode_rows(images, [n], shape)[0], (*shape[:2], 3))
                    axes.imshow(pixels, extent=(left, left + 0.95, row + 0.95, row))
        middles = np.arange(len(clients)) * (per_cell + 0.3) + per_cell / 2
        axes.set(xlim=(0, middles[-1] + per_cell / 2), ylim=(len(labels), 0))
        axes.set_xticks(middles, map(shown, clients))
        axes.set_yticks(np.arange(len(labels)) + 0.5, [shown(names[label]) for label in labels])
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set(visible=False)
        axes.set_title(title, pad=10)
        figure.savefig(
            scratch, format="png", dpi=140, bbox_inches="tight", metadata={"Software": MARK}
        )


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"{path} must end in .png.")
    with suppress(OSError), Image.open(path, formats=["PNG"]) as earlier:
        if earlier.info.get("Software") == MARK:
            return
    if path.exists():
        raise InputError(
            f"{path} exists, and is no earlier preview or explanation. Choose another name."
        )


def _mistakes(
    site: str, images: ImageTable, pixels: Pixels, model: StoredModel, classes: dict[str, str]
) -> Iterator[tuple[float, dict[str, str], Pixels]]:
    """Find a site's most confident mistakes. A group is shown by the image that decided."""
    scores = model.of_pixels(pixels).scores
    names = list(classes.values())
    targets = torch.from_numpy(images.targets(list(classes)))
    units = torch.tensor(images.units)
    table = Predictions.of(model.readout, scores, targets, units, units)
    deciding = model.readout.answers(scores, units).deciding
    outputs = table.task.output_names(names)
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
        classifier = StoredModel(model)
        pixels = decode_rows(images, rows, read_card(model).blueprint.shape)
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


def picture_paths(images: Sequence[Path], folder: Path) -> list[Path]:
    """Choose where each image's picture goes. Images with the same name are numbered."""
    if folder.is_file():
        raise InputError(f"--out {folder} is a file. Give a folder for the pictures.")
    seen = Counter[str]()
    paths = []
    for image in images:
        if not image.is_file():
            raise InputError(f"{image} is not a file. Give one or more image files.")
        stem = image.stem.casefold()
        seen[stem] += 1
        number = f"-{seen[stem]}" if seen[stem] > 1 else ""
        paths.append(folder / f"{image.stem}-explained{number}.png")
        if paths[-1].exists():
            check_picture_name(paths[-1])
    return paths


def draw_explanation(found: Explanation, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drawing(), replacing(path) as scratch:
        figure = Figure(figsize=(9, 7.4 if found.neighbours else 4.9), layout="constrained")
        parts: Any = figure.subfigures(2, height_ratios=(2, 1.1)) if found.neighbours else [figure]
        top, *below = parts
        plain, marked = top.subplots(1, 2)
        frame = f", frame {found.frame}" if found.frame else ""
        plain.imshow(found.pixels)
        plain.set_title(shown(found.path.name, 40) + frame)
        side = len(found.pixels)
        strongest = max(float(np.abs(found.evidence).max()), 1e-6)
        colours = mpl.colormaps["bwr"](np.where(found.evidence > 0, 1.0, 0.0))
        colours[..., 3] = 0.7 * (found.evidence / strongest) ** 2  # Weak evidence is mostly noise.
        marked.imshow(found.pixels.mean(2), cmap="gray", vmin=0, vmax=255)
        marked.imshow(colours, extent=(-0.5, side - 0.5, side - 0.5, -0.5))
        marked.set_title(
            f"{shown(found.label, 30)}: {found.verdict}\nRed speaks for it, and blue against"
        )
        for part in below:
            part.suptitle("The most similar training images")
            for axes, each in zip(part.subplots(1, NEIGHBOURS), found.neighbours, strict=False):
                axes.imshow(np.broadcast_to(each.pixels, (*each.pixels.shape[:2], 3)))
                axes.set_title(
                    f"{shown(each.label, 24)}\n{shown(Path(each.path).name, 24)}", size=8
                )
        for axes in figure.get_axes():
            axes.set_axis_off()
        scratch.touch(0o600)
        figure.savefig(
            scratch, format="png", dpi=120, bbox_inches="tight", metadata={"Software": MARK}
        )
