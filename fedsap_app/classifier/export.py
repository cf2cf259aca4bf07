"""Writing a classifier as one ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from fedsap_app.classifier.folder import ModelCard
from fedsap_app.classifier.stored_model import Pipeline
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing
from fedsap_app.data.pixels import NEARLY_WHITE
from fedsap_app.data.window import as_text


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
    (height, width, channels), rendering = card.blueprint.shape, card.rendering
    side, mode = 2 * max(height, width), "RGB" if channels == 3 else "L"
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
