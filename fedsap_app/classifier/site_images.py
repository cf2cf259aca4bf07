"""The images that a stored model's site had, with the features that its run left in the cache."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.classifier.folder import read_card
from fedsap_app.classifier.history import ModelHistory
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.data.pixels import Shape, decode_rows
from fedsap_app.data.sources.opening import restore_arrays
from fedsap_app.data.table import ImageTable, Pixels, file_and_frame
from fedsap_app.results.folder import IMAGES, RunFolder
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.predictions import Outputs


@dataclass(frozen=True)
class SiteImages:
    model: StoredModel
    state: Path  # The site's folder for that run.
    images: ImageTable

    @classmethod
    def of(cls, model: StoredModel) -> "SiteImages | None":
        """Find a model's images, or return None if it was copied away from its run."""
        above = model.folder.resolve().parent.parent
        card = model.card
        run = RunFolder(above)
        if is_simulated := run.config.exists():
            progress = run.progress()
            if not (progress and card.site in progress.members):
                return None
            state = run.client_state(list(progress.members).index(card.site))
        elif numbered := ModelHistory(above).at(model.folder):
            state = above / numbered.experiment
        else:
            state = model.folder.resolve().parent
        if not (state / IMAGES).is_file():
            return None
        images = read_images(state / IMAGES)
        if images.store and is_simulated:
            restore_arrays(images, run.settings().data)
        return cls(model, state, images)

    @property
    def is_latest_of_its_run(self) -> bool:
        """Whether no later model came from the same run, as one does when a run is extended."""
        latest = self.state / "model"
        return not latest.exists() or read_card(latest).checksums == self.model.card.checksums

    def outputs(self, rows: Sequence[int]) -> Outputs:
        with self._own_cache():
            return self.model.of_listed(self.images.subset(rows))

    def pixels(self, row: int, shape: Shape) -> Pixels | None:
        """Decode one image, or return None if its file has changed or gone."""
        with suppress(InputError):
            pixels: Pixels = decode_rows(self.images, [row], shape)[0]
            return pixels
        return None

    def targets(self) -> Tensor:
        """Return the images' targets by the model's classes."""
        keys = self.model.card.keys_of(self.images.classes)
        return torch.from_numpy(self.images.targets(keys))

    def name(self, row: int) -> str:
        frame = file_and_frame(self.images.refs[row])[1]
        return str(self.images.origins[row]) + ("" if frame is None else f", frame {frame + 1}")

    @contextmanager
    def _own_cache(self) -> Iterator[None]:
        """Use the cache that `start.sh` keeps in a site's state folder."""
        cache = self.state.parent / "cache"
        given = os.environ.get("FEDSAP_CACHE")
        if given or not cache.is_dir():
            yield
            return
        os.environ["FEDSAP_CACHE"] = str(cache)
        try:
            yield
        finally:
            del os.environ["FEDSAP_CACHE"]


def labels_text(model: StoredModel, marks: Tensor) -> str:
    """Write one image's or group's `marks` [classes] as a table would have them."""
    return (
        "|".join(n for n, mark in zip(model.card.classes, marks, strict=True) if mark == 1)
        or "none"
    )


def nearest(queries: Tensor, features: Tensor, count: int, barred: Tensor | None = None) -> Tensor:
    """Return the `count` rows of `features` nearest to each query, apart from those `barred`."""
    cosines = F.normalize(queries, dim=1) @ F.normalize(features, dim=1).T
    cosines = cosines if barred is None else cosines.masked_fill(barred, -2)
    return cosines.topk(min(count, len(features))).indices
