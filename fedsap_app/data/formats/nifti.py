"""NIfTI volumes, slice by slice."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fedsap_app.data.formats.picture import Frames, PictureMaker


def read_nifti(path: Path, maker: PictureMaker) -> Frames:
    """The slices are axial, unless the volume is thin along another axis.

    A fourth axis is one of channels, such as the sequences of an MRI study.
    """
    import nibabel

    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)
    volume: Any = nibabel.load(path)
    maker.admit(math.prod(sorted(volume.shape)[-2:]), math.prod(volume.shape))
    values = np.atleast_3d(np.asanyarray(volume.dataobj))
    values = structured_to_unstructured(values) if values.dtype.names else values
    values = nibabel.apply_orientation(values, nibabel.io_orientation(volume.affine))
    values, sizes = values.reshape(*values.shape[:3], -1), sorted(values.shape[:3])
    axis = values.shape.index(sizes[0]) if 2 * sizes[0] <= sizes[1] else 2
    # Rows run from the front or the top, and columns from the patient's right, as in DICOM.
    slices = np.moveaxis(values, axis, 0)[:, ::-1, ::-1].swapaxes(1, 2)
    return Frames(len(slices), lambda n: maker.from_array(np.ascontiguousarray(slices[n])))
