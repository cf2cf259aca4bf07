"""A model folder, loaded: from images to features and scores, here or as one ONNX file."""

import csv
import json
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedsap_app.classifier.folder import (
    COPY_AGAIN,
    ENCODER,
    TENSORS,
    ModelCard,
    nameable_in,
    read_card,
    read_tensors,
    rules_in,
)
from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.files import replacing
from fedsap_app.common.tensors import moved, under
from fedsap_app.config.plugins import is_import_path, look_in_working_directory
from fedsap_app.data.formats.files import UnreadableImage
from fedsap_app.data.pixels import NEARLY_WHITE, conform, decode_frames
from fedsap_app.data.table import ImageTable, Pixels
from fedsap_app.data.window import as_text
from fedsap_app.models.front import Front, embed
from fedsap_app.models.network import Network, as_input, build_network, parts_inside
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.models.weights import locate_weights
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import distance
from fedsap_app.results.predictions import Outputs
from fedsap_app.training.devices import choose_device
from fedsap_app.training.examples import Patches, load_inputs
from fedsap_app.training.site_classifier import SiteClassifier

BATCH = 32


class Pipeline(nn.Module):
    """What is exported. If it has `centres`, it also gives each image's distance to them."""

    def __init__(
        self,
        frozen: nn.Module,
        parts: Parts | None,
        network: Network,
        classifier: SiteClassifier,
        centres: Tensor | None,
    ) -> None:
        super().__init__()
        self.frozen = frozen
        self.parts_in_front = parts
        self.network = network
        self.classifier = classifier
        self.centres = centres

    @property
    def parts(self) -> Parts | None:
        return self.parts_in_front or parts_inside(self.network)

    def tokens(self, images: Tensor) -> Tensor:
        """What the part prototypes read."""
        inputs: Tensor = self.frozen(images)
        encoder = self.network.encoder
        return encoder.tokens(inputs) if isinstance(encoder, TunedThroughParts) else inputs

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits."""
        inputs = self.frozen(images)
        if self.parts_in_front:
            inputs = self.parts_in_front.features(inputs)
        features, logits = self.network(inputs)
        return features, logits

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        features, logits = self.embed(images)
        answers = self.classifier.answers(features, logits)
        found = {"probabilities": answers.pop("probabilities")}
        if self.centres is not None:
            found["distance"] = distance(features, self.centres, self.parts)
        return found | answers


@dataclass(frozen=True)
class Scored:
    """A model's outputs for some files.

    All but the last have an entry for each frame that could be read.
    """

    rows: list[int]  # The files' numbers.
    frames: list[int | None]
    outside_window: list[bool]
    outputs: Outputs
    problems: dict[int, str]


def _is_one_image(array: np.ndarray) -> bool:
    """Whether it is H×W or H×W×C. No stack of grey images is only four pixels wide."""
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


class StoredModel:
    def __init__(
        self,
        folder: str | Path,
        rule: str | None = None,
        device: str = "auto",
        trust: str | None = None,
        classes: str | Sequence[str] = (),
    ) -> None:
        self.folder = folder = Path(folder).expanduser().absolute()
        self.card = card = read_card(folder)
        self.readout = card.readout
        self.task = card.readout.learning_task
        blueprint = card.blueprint
        if (key := (rule or card.default_rule).replace("-", "_")) not in card.temperatures:
            known = [name.replace("_", "-") for name in card.temperatures]
            raise InputError(f"A {card.method} model has no rule {rule!r}. {suggest(key, known)}")
        if key != card.default_rule and (card.readout.thresholds or card.readout.pooling):
            raise InputError(
                "This model's thresholds, or its answers for groups, hold for its own rule only. "
                "Leave out --rule."
            )
        self.device = choose_device(device)
        tensors = moved(read_tensors(folder, card), self.device)
        self.weights = weights = locate_weights(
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
        network = build_network(blueprint, self.task.outputs(len(card.classes)), weights)
        try:
            network.load_state_dict(under("network/", tensors))
            rules = rules_in(tensors, card)
            parts = Parts.read(under("parts/", tensors)) if blueprint.patches else None
        except (RuntimeError, KeyError):
            raise InputError(f"{folder / TENSORS} is another run's. {COPY_AGAIN}") from None
        frozen = Front(blueprint, weights, self.device)
        allowed = self._allowed(classes, nameable_in(tensors, card, key)) if classes else None
        self.classifier = SiteClassifier(rules, key, card.temperatures[key], self.readout, allowed)
        pipeline = Pipeline(frozen, parts, network, self.classifier, tensors.get("centres"))
        self.pipeline = pipeline.to(self.device).eval()

    def _allowed(self, names: str | Sequence[str], nameable: list[str]) -> Tensor:
        """The outputs that remain where only these classes occur. Thresholds of others go."""
        known = self.card.classes
        if isinstance(names, str):
            names = [names] if names in known else next(csv.reader([names], skipinitialspace=True))
        wanted = [self.card.number_of(name) for name in names]
        is_wanted = torch.isin(torch.arange(len(known)), torch.tensor(wanted))
        if lacking := [known[number] for number in wanted if known[number] not in nameable]:
            raise InputError(
                f"This model cannot name {listing(lacking)}. Choose --classes from: "
                f"{listing(nameable, 20)}."
            )
        thresholds = {n: least for n, least in self.readout.thresholds.items() if n in wanted}
        self.readout = self.readout.model_copy(update={"thresholds": thresholds})
        return (self.task.by_option(is_wanted[None] / 2)[0] > 0).to(self.device)

    def of_files(self, files: Sequence[Path]) -> Scored:
        shape = self.card.blueprint.shape
        rendering = self.card.rendering
        rows = []
        outside = []
        problems = {}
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

        return Scored(rows, frames, outside, self.of_pixels(pixels()), problems)

    def of_arrays(self, images: Iterable[np.ndarray]) -> Outputs:
        shape = self.card.blueprint.shape
        rendering = self.card.rendering
        if isinstance(images, np.ndarray) and _is_one_image(images):
            raise InputError(
                f"An array of shape {images.shape} is one image. Put it in a list: [image]."
            )
        return self.of_pixels(conform(np.asarray(image), shape, rendering) for image in images)

    @torch.no_grad()
    def of_pixels(self, images: Iterable[Pixels]) -> Outputs:
        """Score images that have the model's shape."""
        network = self.pipeline.network
        remaining = iter(images)
        parts = [self._outputs(*embed(network, torch.zeros(0)))]
        while batch := list(islice(remaining, BATCH)):
            inputs = as_input(torch.from_numpy(np.stack(batch)).to(self.device))
            parts.append(self._outputs(*self.pipeline.embed(inputs)))
        return Outputs(*map(torch.cat, zip(*parts, strict=True)))

    def of_listed(self, images: ImageTable) -> Outputs:
        """Score a site's own images, whose features are probably in the cache."""
        source = images, self.card.blueprint, self.weights, self.device
        inputs, _ = load_inputs(*source)
        if parts := self.pipeline.parts_in_front:
            batches = Patches(*source).batches(torch.arange(len(inputs)))
            inputs = torch.cat([parts.features(tokens) for _, tokens in batches])
        return self._outputs(*embed(self.pipeline.network, inputs.to(self.device)))

    def _outputs(self, features: Tensor, logits: Tensor) -> Outputs:
        scores = self.classifier(features, logits)
        return Outputs.of(features, scores, self.pipeline.centres, self.pipeline.parts)


def export_onnx(
    pipeline: Pipeline, card: ModelCard, rule: str, path: Path, device: torch.device
) -> None:
    if find_spec("onnxscript") is None:
        raise InputError("ONNX export needs the onnx extra: pip install '.[onnx]'.")
    if path.exists():
        raise InputError(f"{path.absolute()} already exists. Remove it, or choose another name.")
    height, width, channels = card.blueprint.shape
    example = torch.zeros(2, channels, height, width, device=device)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter's notes on its own internals.
        program = torch.onnx.export(
            pipeline,
            (example,),
            input_names=["images"],
            output_names=list(pipeline.outputs(example)),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    rendering = card.rendering
    if rendering.window:
        program.model.metadata_props["window"] = json.dumps(rendering.window)
    program.model.metadata_props.update(
        classes=json.dumps(card.classes),
        rule=rule,
        preprocessing="\n".join(f"{n}. {step}" for n, step in enumerate(_steps(card), 1)),
    )
    readout = pipeline.classifier.readout
    program.model.metadata_props.update(
        task=readout.task, unit="group" if readout.pooling else "image"
    )
    if readout.thresholds:
        by_name = {card.classes[label]: least for label, least in readout.thresholds.items()}
        program.model.metadata_props["class_thresholds"] = json.dumps(by_name)
    if card.unknown_beyond is not None:
        program.model.metadata_props["threshold"] = repr(card.unknown_beyond)
    with replacing(path) as scratch:
        program.save(scratch, external_data=False)


def _steps(card: ModelCard) -> Iterator[str]:
    """What `data/pixels.py` does to a file, for someone who has only the ONNX file."""
    (height, width, channels) = card.blueprint.shape
    rendering = card.rendering
    side = 2 * max(height, width)
    mode = "RGB" if channels == 3 else "L"
    yield (
        f"Decode at full depth. Open a JPEG with Pillow and call draft(None, ({side}, {side})), "
        "which decodes a large one at a fraction of its size. Each frame of a file is an image."
    )
    if chosen := ", ".join(map(str, rendering.channels)):
        yield f"Of a file with several channels, take {chosen}, counting from 1."
    yield "Of two channels, make the third their mean."
    yield "DICOM: apply the palette, or the rescale or modality lookup table, as pydicom does."
    window = (
        f"the window {as_text(rendering.window)}" if rendering.window else "the image's own range"
    )
    own = "" if rendering.is_set else " A DICOM file's own window or VOI lookup table comes first."
    yield f"Grey DICOM, and anything over 8 bits: clip to {window}, scale to 0-255 and round.{own}"
    yield "DICOM: take 255 minus the value if it is MONOCHROME1, or its presentation is INVERSE."
    yield "Turn it upright by its EXIF orientation, as Pillow's ImageOps.exif_transpose does."
    yield f"Lay a transparent image over white, or over black if all of it is above {NEARLY_WHITE}."
    if rendering.crop:
        yield "Crop the central square, rounding its offsets down."
    yield (
        f"Convert to Pillow's mode {mode}, and resize to {width}x{height} with Pillow's BICUBIC, "
        "which antialiases and rounds to 8 bits. The aspect ratio is not kept."
    )
    yield "Divide by 255 as float32, and order as [batch, channel, row, column]. Do not normalise."
