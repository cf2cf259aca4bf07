"""Writing a classifier as one ONNX file."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing
from fedsap_app.data.window import Rendering, spelt
from fedsap_app.inference.folder import ModelCard
from fedsap_app.inference.pipeline import Answering


def export_onnx(
    pipeline: Answering, card: ModelCard, rule: str, path: Path, device: torch.device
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
    rendering = card.rendering or Rendering()
    first = "Crop the central square. " if rendering.crop else ""
    if rendering.window:
        program.model.metadata_props["window"] = json.dumps(rendering.window)
        first += f"If deeper than 8 bits, clip to {spelt(rendering.window)} and scale to 0-255. "
    program.model.metadata_props.update(
        classes=json.dumps(card.classes),
        rule=rule,
        preprocessing=(
            f"{first}Convert to {'RGB' if channels == 3 else 'greyscale'}, "
            f"resize to {width}x{height} "
            f"(bicubic{'' if rendering.crop else ', no crop'}), divide by 255, and order as "
            "[batch, channel, row, column]."
        ),
    )
    readout = pipeline.readout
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
