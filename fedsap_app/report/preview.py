"""A few images of each site and class, as the model will see them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing
from fedsap_app.config.registry import traits_of
from fedsap_app.config.schema import Settings
from fedsap_app.data.loading import decode_rows
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.table import NO_LABEL
from fedsap_app.models.planning import plan_model
from fedsap_app.models.weights import locate_weights
from fedsap_app.report.lettering import drawing, shown

MOST_CLIENTS, MOST_CLASSES, PER_CELL = 8, 30, 3
INCHES, MARK = 0.8, "FedSAP preview"


def draw_preview(partition: Partition, settings: Settings, path: Path) -> None:
    check_picture_name(path)
    dataset, clients, name = (
        partition.images,
        partition.names[:MOST_CLIENTS],
        settings.model.name[0],
    )
    names = dict(enumerate(dataset.classes.values())) | {NO_LABEL: "(no label)"}
    held = np.unique(dataset.labels[np.isin(partition.owners, range(len(clients)))])
    native = partition.images.native_shape
    weights = locate_weights(name, settings.model.weights)
    shape = plan_model(
        settings.model, settings.data, traits_of(settings.method), name, weights, native
    ).shape
    labels, per_cell = held[:MOST_CLASSES], PER_CELL * (2 if len(clients) < 3 else 1)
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
