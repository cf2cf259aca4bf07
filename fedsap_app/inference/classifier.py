"""Naming images with a client's saved model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import printable
from fedsap_app.common.tensors import moved, under
from fedsap_app.config.loading import Overrides
from fedsap_app.config.plugins import is_import_path, look_in_working_directory
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import Pixels
from fedsap_app.data.formats.files import UnreadableImage
from fedsap_app.data.pixels import conform, decode_frames
from fedsap_app.data.sources.tables import SEVERAL
from fedsap_app.data.window import spelt
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.assessment import Assessment
from fedsap_app.inference.export import export_onnx
from fedsap_app.inference.finding import find_images
from fedsap_app.inference.folder import COPY_AGAIN, ENCODER, TENSORS, read_card, read_tensors
from fedsap_app.inference.labelled import read_labelled
from fedsap_app.inference.pipeline import Answering, Pipeline
from fedsap_app.inference.prediction import Prediction
from fedsap_app.inference.training_images import IMAGES, TrainingImages
from fedsap_app.models.embedding import embed
from fedsap_app.models.front import Front
from fedsap_app.models.network import as_input, build_network
from fedsap_app.models.weights import locate_weights
from fedsap_app.training.devices import choose_device
from fedsap_app.training.inputs import load_inputs

BATCH = 32


@dataclass(frozen=True)
class _Scored:
    """Of some files. All but the last have an entry for each frame that could be read."""

    rows: list[int]  # The files' numbers.
    frames: list[int | None]
    outside_window: list[bool]
    scores: Tensor
    distances: Tensor | None
    problems: dict[int, str]


class Classifier:
    """The classifier in `RUN/clients/ID`, which is the one that the run's figures describe.

    `rule` takes another of a paper's rules instead: `head`, `prototype` or `all-classes`. `trust`
    repeats the import path of a user's own architecture, which is called only if it is given.
    """

    def __init__(
        self,
        folder: str | Path,
        rule: str | None = None,
        device: str = "auto",
        trust: str | None = None,
    ) -> None:
        self._folder = folder = Path(folder).expanduser().absolute()
        self._card = card = read_card(folder)
        self.classes = list(card.classes)
        self.rule = (rule or card.default_rule).replace("_", "-")
        key = self.rule.replace("-", "_")
        if key not in card.temperatures:
            known = [name.replace("_", "-") for name in card.temperatures]
            raise InputError(f"A {card.method} model has no rule {rule!r}. {suggest(key, known)}")
        self.calibrated = card.temperatures[key] is not None
        self._readout, self._task = card.readout, card.readout.learning_task
        if key != card.default_rule and (card.readout.thresholds or card.readout.pooling):
            raise InputError(
                "This model's thresholds, or its answers for groups, hold for its own rule only. "
                "Leave out --rule."
            )
        # The probability from which a class is named, where a target has set one.
        self.class_thresholds = {self.classes[n]: p for n, p in card.readout.thresholds.items()}
        self.answers_groups = card.readout.pooling is not None
        self._device = choose_device(device)
        tensors = moved(read_tensors(folder, card), self._device)
        blueprint = card.blueprint
        self._weights = weights = locate_weights(
            blueprint.name, folder / ENCODER if blueprint.weights_digest else None
        )
        if weights and weights.digest != blueprint.weights_digest:
            raise InputError(f"{weights.tensors} has changed. Copy the model folder again.")
        if is_import_path(blueprint.name) and blueprint.name != trust:
            # Otherwise a model folder from elsewhere could name any function to be called.
            raise InputError(
                f"This model is built by calling {blueprint.name}. If you trust that, add "
                f"--trust {blueprint.name} (in Python, trust=...)."
            )
        if trust:
            look_in_working_directory(trust)
        network = build_network(blueprint, self._task.outputs(len(card.classes)), weights)
        try:
            network.load_state_dict(under("network/", tensors))
            rules = Rules.from_tensors(under("rules/", tensors))
        except (RuntimeError, KeyError):
            raise InputError(f"{folder / TENSORS} is another run's. {COPY_AGAIN}") from None
        frozen = Front(blueprint, weights, self._device)
        pipeline = Pipeline(frozen, network, rules, key, card.temperatures[key] or 1.0)
        pipeline.centres = tensors.get("centres")
        self.threshold = card.unknown_beyond  # None if the model cannot tell unknown images.
        self._pipeline = pipeline.to(self._device).eval()

    def predict(self, *paths: str | Path, reject: bool = False, top: int = 1) -> list[Prediction]:
        """One prediction for each image file, and for each image anywhere below a folder.

        With `reject`, an image of no known class has the label None. A model that
        `answers_groups` gives one for each group, and also takes a table that names the groups.
        """
        if reject:
            self._check_can_reject()
        if top > 1 and not self._task.is_exclusive:
            raise InputError("A model with several labels has no top few. Use --probabilities.")
        if not 1 <= top <= len(self.classes):
            raise InputError(f"Cannot list the top {top}. Give 1 to {len(self.classes)} classes.")
        column, channels = self._readout.group_column, self._card.any_rendering.channels
        found = find_images(paths, self.answers_groups, column, channels)
        scored, names = self._score_files(found.files), found.groups or [""] * len(found.files)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        groups = torch.tensor([numbers[names[row]] for row in scored.rows])
        shares, deciding, places = self._readout.answers(scored.scores, groups)
        named = {
            (n, 0): Prediction(found.files[n], None, None, why)
            for n, why in scored.problems.items()
        }
        each = shares, self._readout.calls(shares), deciding.tolist(), places.bincount().tolist()
        for probabilities, calls, image, size in zip(*each, strict=True):
            row, ranking = scored.rows[image], self._ranking(probabilities, calls)[:top]
            far = None if scored.distances is None else float(scored.distances[image])
            unknown = far is not None and self.threshold is not None and far > self.threshold
            is_rejected = reject and unknown
            named[row, image] = Prediction(
                found.files[row],
                label=None if is_rejected else ranking[0][0],
                confidence=ranking[0][1],
                distance=far,
                unknown=unknown,
                ranking=ranking,
                outside_window=scored.outside_window[image],
                probabilities=tuple(probabilities.tolist()),
                labels=() if is_rejected else tuple(compress(self.classes, calls)),
                group=names[row] or None,
                images=size,
                frame=scored.frames[image],
            )
        others = [Prediction(path, None, None, reason) for path, reason in found.others.items()]
        return [named[row] for row in sorted(named)] + others

    def probabilities(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Class probabilities [images, classes] for 8-bit arrays, H×W or H×W×3, of any size.

        A model that `answers_groups` takes them as one group, and gives one row.
        """
        scores = self._run_arrays(images)[0]
        return self._readout.answers(scores, torch.zeros(len(scores))).probabilities.numpy()

    def distances(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Each such array's distance to the nearest known class, to compare with `threshold`."""
        self._check_can_reject()
        return self._run_arrays(images)[1].numpy()

    def evaluate(
        self,
        source: str | Path,
        split: str | None = None,
        overrides: Overrides = (),
        include_training: bool = False,
    ) -> Assessment:
        """Score a labelled folder or a table: all of it, or one of its splits.

        `overrides` say how to read it, as for a run: `data.labels`, `data.columns.*` and so on.
        The images that the model trained on, their copies and the rest of their groups are left
        out unless `include_training` is set. Raises `InputError` if no image is left.
        """
        seen = TrainingImages.of(self._folder, self._card)
        found = read_labelled(self._card, Path(source), split, overrides, seen)
        rows = np.flatnonzero(include_training | ~found.trained_on)
        if not len(rows):
            raise InputError(
                f"The model trained on every image in {Path(source).absolute()}, on a copy or on "
                "its group. Give other images, or add --include-training to score them anyway."
            )
        scored = self._score_files([found.paths[row] for row in rows])
        skipped = [f"{found.paths[rows[n]]}: {why}" for n, why in scored.problems.items()]
        rows, trained = rows[scored.rows], int(found.trained_on.sum())
        targets, groups, units = (
            torch.from_numpy(each[rows]).long()
            for each in (found.targets, found.groups, found.units)
        )
        classes, known = found.classes, len(self.classes)
        is_there = (self._task.marks(targets, len(classes)) == 1).any(0)
        unknown = list(compress(classes[known:], is_there[known:]))
        if not self._task.is_exclusive:
            classes, targets = self.classes, targets[:, :known]
        predictions = Predictions.of(self._readout, scored.scores, targets, groups, units)
        shares = F.pad(predictions.probabilities, (0, len(classes) - known))
        return Assessment.of_predictions(
            replace(predictions, probabilities=shares),
            classes,
            rule=self.rule,
            unknown_classes=unknown,
            training_images_left_out=0 if include_training else trained,
            skipped=found.skipped + skipped,
            outside_window=[found.paths[row] for row in compress(rows, scored.outside_window)],
            notes=(*found.notes, *self._about_training(seen, trained, include_training)),
        )

    def _about_training(self, seen: TrainingImages | None, count: int, included: bool) -> list[str]:
        if seen is None:
            return [f"The model's {IMAGES} is not here, so any training images were scored too."]
        what = f"{count} images that the model trained on, or their copies or groups"
        if included:
            return [f"These figures are flattered by {what}."] * bool(count)
        return [f"Left out {what}. --include-training scores them too."] * bool(count)

    def window_note(self, outside: Sequence[Path]) -> list[str]:
        """What to tell the user about these images, which are outside the window."""
        white, rendering = self._card.white_level, self._card.rendering
        window = rendering.window if rendering else (0, white) if white else None
        cause = (
            f"lie outside this model's window, {spelt(window)}, or fill almost none of it"
            if window
            else "have a depth that this model was not trained on"
        )
        note = (
            f"{len(outside)} images {cause}, so their labels may be wrong: "
            f"{listing(map(str, outside), 3)}. Convert them to the training images' scale."
        )
        return [printable(note)] if outside else []

    def export_onnx(self, path: str | Path) -> None:
        """Write one ONNX file with the class names and the preprocessing in its metadata."""
        export_onnx(
            Answering(self._pipeline, self._readout).eval(),
            self._card,
            self.rule,
            Path(path),
            self._device,
        )

    def _scores_of(self, images: ClientImages) -> Tensor:
        """For a site's own images, whose features are probably in the cache."""
        inputs, _ = load_inputs(images, self._card.blueprint, self._weights, self._device)
        return self._pipeline.scores(*embed(self._pipeline.network, inputs.to(self._device))).cpu()

    def _ranking(self, shares: Tensor, calls: Tensor) -> tuple[tuple[str, float], ...]:
        if not self._task.is_exclusive:
            sure = float(torch.where(calls, shares, 1 - shares).min())
            return ((SEVERAL.join(compress(self.classes, calls)), sure),)
        order = shares.masked_fill(calls, 2).argsort(descending=True, stable=True).tolist()
        return tuple(zip((self.classes[n] for n in order), shares[order].tolist(), strict=True))

    def _check_can_reject(self) -> None:
        if self.threshold is None:
            raise InputError(
                "This model cannot reject unknown images: an earlier version stored it, or its "
                "site had too few images to set a threshold. `fedsap resume RUN` writes it anew."
            )

    def _score_files(self, files: list[Path]) -> _Scored:
        shape, rendering = self._card.blueprint.shape, self._card.any_rendering
        rows, outside, problems = [], [], {}
        frames: list[int | None] = []

        def pixels() -> Iterable[Pixels]:
            for row, path in enumerate(files):
                try:
                    decoded = decode_frames(path, shape, rendering)
                except UnreadableImage as error:
                    problems[row] = error.reason
                    continue
                # A volume's empty first slices say nothing about its scale.
                outside.extend([all(misses for _, misses in decoded)] * len(decoded))
                rows.extend([row] * len(decoded))
                frames.extend(range(1, len(decoded) + 1) if len(decoded) > 1 else [None])
                yield from (image for image, _ in decoded)

        scores, *distances = self._run(pixels())
        return _Scored(rows, frames, outside, scores, next(iter(distances), None), problems)

    def _run_arrays(self, images: Iterable[np.ndarray]) -> list[Tensor]:
        shape, rendering = self._card.blueprint.shape, self._card.any_rendering
        return self._run(conform(np.asarray(image), shape, rendering) for image in images)

    @torch.no_grad()
    def _run(self, images: Iterable[Pixels]) -> list[Tensor]:
        """The pipeline's outputs, on the CPU."""
        parts, remaining = [], iter(images)
        while batch := list(islice(remaining, BATCH)):
            outputs = self._pipeline(as_input(torch.from_numpy(np.stack(batch)).to(self._device)))
            parts.append([output.cpu() for output in outputs])
        nothing = [torch.zeros(0, self._task.outputs(len(self.classes))), torch.zeros(0)]
        return [torch.cat(column) for column in zip(*parts, strict=True)] or nothing
