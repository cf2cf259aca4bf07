"""Naming images with a client's saved model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import natural_order, printable
from fedsap_app.common.tensors import moved, under
from fedsap_app.config.loading import Overrides
from fedsap_app.config.plugins import is_import_path, look_in_working_directory
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import Pixels
from fedsap_app.data.image_files import FORMAT_NAMES, UnreadableImage
from fedsap_app.data.pixels import conform, decode_and_check
from fedsap_app.data.sources.walk import Tree, walk
from fedsap_app.data.window import spelt
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.novelty import distance
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.assessment import Assessment
from fedsap_app.inference.export import export_onnx
from fedsap_app.inference.folder import COPY_AGAIN, ENCODER, TENSORS, read_card, read_tensors
from fedsap_app.inference.labelled import read_labelled
from fedsap_app.inference.prediction import Prediction
from fedsap_app.inference.training_images import IMAGES, TrainingImages
from fedsap_app.models.embedding import embed
from fedsap_app.models.front import Front
from fedsap_app.models.network import Network, as_input, build_network
from fedsap_app.models.weights import locate_weights
from fedsap_app.training.devices import choose_device
from fedsap_app.training.inputs import load_inputs

BATCH = 32


class _Pipeline(nn.Module):
    """Images in 0–1 to calibrated class probabilities and, given `centres`, their distances."""

    centres: Tensor | None = None

    def __init__(
        self, frozen: nn.Module, network: Network, rules: Rules, rule: str, temperature: float
    ) -> None:
        super().__init__()
        self.frozen, self.network, self.rules = frozen, network, rules
        self.rule, self.temperature = rule, temperature

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits = self.network(self.frozen(images))
        shares = (self.rules.scores(self.rule, features, logits) / self.temperature).softmax(1)
        return (shares,) if self.centres is None else (shares, distance(features, self.centres))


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
        network = build_network(blueprint, len(card.classes), weights)
        try:
            network.load_state_dict(under("network/", tensors))
            rules = Rules.from_tensors(under("rules/", tensors))
        except (RuntimeError, KeyError):
            raise InputError(f"{folder / TENSORS} is another run's. {COPY_AGAIN}") from None
        frozen = Front(blueprint, weights, self._device)
        pipeline = _Pipeline(frozen, network, rules, key, card.temperatures[key] or 1.0)
        pipeline.centres = tensors.get("centres")
        self.threshold = card.unknown_beyond  # None if the model cannot tell unknown images.
        self._pipeline = pipeline.to(self._device).eval()

    def predict(self, *paths: str | Path, reject: bool = False, top: int = 1) -> list[Prediction]:
        """One prediction for each image file, and for each image anywhere below a folder.

        With `reject`, an image of no known class has the label None.
        """
        if reject:
            self._check_can_reject()
        if not 1 <= top <= len(self.classes):
            raise InputError(f"Cannot list the top {top}. Give 1 to {len(self.classes)} classes.")
        files, others = _expand(paths)
        found = self._predict_files(files, top)
        named = [replace(p, label=None) if reject and p.unknown else p for p in found]
        return named + [Prediction(path, None, None, reason) for path, reason in others.items()]

    def probabilities(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Class probabilities [images, classes] for 8-bit arrays, H×W or H×W×3, of any size."""
        parts = [outputs[0] for outputs in self._run_arrays(images)]
        return np.concatenate([np.zeros((0, len(self.classes)), np.float32), *parts])

    def distances(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Each such array's distance to the nearest known class, to compare with `threshold`."""
        self._check_can_reject()
        return np.concatenate([np.zeros(0, np.float32), *(o[1] for o in self._run_arrays(images))])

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
        rows = [n for n, trained in enumerate(found.trained_on) if include_training or not trained]
        if not rows:
            raise InputError(
                f"The model trained on every image in {Path(source).absolute()}, on a copy or on "
                "its group. Give other images, or add --include-training to score them anyway."
            )
        named = list(self._predict_files([found.paths[row] for row in rows]))
        skipped = [f"{each.path}: {each.problem}" for each in named if each.problem]
        rows = [row for row, each in zip(rows, named, strict=True) if not each.problem]
        unknown = sorted({found.labels[row] for row in rows} - {*self.classes}, key=natural_order)
        classes = [*self.classes, *unknown]
        shares = torch.tensor([each.probabilities for each in named if not each.problem])
        predictions = Predictions(
            nn.functional.pad(shares, (0, len(unknown))),
            torch.tensor([classes.index(found.labels[row]) for row in rows]),
            torch.tensor([found.groups[row] for row in rows]),
        )
        trained = sum(found.trained_on)
        return Assessment.of_predictions(
            predictions,
            classes,
            rule=self.rule,
            unknown_classes=unknown,
            training_images_left_out=0 if include_training else trained,
            skipped=found.skipped + skipped,
            outside_window=[each.path for each in named if each.outside_window],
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
        export_onnx(self._pipeline, self._card, self.rule, Path(path), self._device)

    def _name(self, images: ClientImages) -> list[str]:
        """A site's own images, whose features are probably in the cache."""
        inputs, _ = load_inputs(images, self._card.blueprint, self._weights, self._device)
        pipeline = self._pipeline
        scores = pipeline.rules.scores(
            pipeline.rule, *embed(pipeline.network, inputs.to(self._device))
        )
        return [self.classes[index] for index in scores.argmax(1).tolist()]

    def _check_can_reject(self) -> None:
        if self.threshold is None:
            raise InputError(
                "This model cannot reject unknown images: an earlier version stored it, or its "
                "site had too few images to set a threshold. `fedsap resume RUN` writes it anew."
            )

    def _predict_files(self, files: list[Path], top: int = 1) -> Iterator[Prediction]:
        shape, rendering = self._card.blueprint.shape, self._card.any_rendering
        for start in range(0, len(files), BATCH):
            chunk = files[start : start + BATCH]
            pixels, outside, found = {}, {}, {}
            for path in chunk:
                try:
                    pixels[path], outside[path] = decode_and_check(path, shape, rendering)
                except UnreadableImage as error:
                    found[path] = Prediction(path, None, None, error.reason)
            outputs = self._run([*pixels.values()]) if pixels else []
            for path, shares, *distances in zip(pixels, *outputs, strict=True):
                order = np.argsort(-shares, kind="stable")[:top]
                ranking = tuple((self.classes[index], float(shares[index])) for index in order)
                far = float(distances[0]) if distances else None
                unknown = far is not None and self.threshold is not None and far > self.threshold
                found[path] = Prediction(
                    path,
                    *ranking[0],
                    None,
                    far,
                    unknown,
                    ranking,
                    outside[path],
                    tuple(shares.tolist()),
                )
            yield from (found[path] for path in chunk)

    def _run_arrays(self, images: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        shape, rendering = self._card.blueprint.shape, self._card.any_rendering
        pixels = [conform(np.asarray(image), shape, rendering) for image in images]
        return [self._run(pixels[start : start + BATCH]) for start in range(0, len(pixels), BATCH)]

    @torch.no_grad()
    def _run(self, pixels: list[Pixels]) -> list[np.ndarray]:
        images = as_input(torch.from_numpy(np.stack(pixels)).to(self._device))
        return [output.cpu().numpy() for output in self._pipeline(images)]


def _expand(paths: Iterable[str | Path]) -> tuple[list[Path], dict[Path, str]]:
    files: list[Path] = []
    others: dict[Path, str] = {}
    for path in map(Path, paths):
        if not (path.is_symlink() or path.exists()):
            raise InputError(f"There is no {path.absolute()}. Give image files or folders.")
        tree = walk(path) if path.is_dir() else Tree(path, [path])
        if not tree.images:
            raise InputError(f"{path.absolute()} holds no {FORMAT_NAMES} image.")
        files += tree.images
        others |= tree.others
    return files, others
