"""An upload as whole numbers that add across sites, and their total as the pooled upload."""

import zlib

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors, under
from fedsap_app.prototypes.pooled import Pooled, Pooling

FIXED_POINT = 2**30
RUNNING = f"{Pooled.LATEST_MEAN.value}/"


def summands(upload: Tensors, pooling: Pooling, size: int) -> Tensors:
    """Each tensor times its weight, under `KIND/values/`, and the weights as `KIND/weight`."""
    terms = {}
    for name, tensor in upload.items():
        kind = pooling(name)
        weight = _weight(kind, upload, size)
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        terms[f"{kind.value}/values/{name}"], terms[f"{kind.value}/weight"] = wide * weight, weight
    return terms


def _weight(kind: Pooled, upload: Tensors, size: int) -> Tensor:
    if kind is Pooled.MEAN_BY_COUNT:
        return upload["counts"][:, None]
    if kind is Pooled.LATEST_MEAN:
        return (upload["counts"][:, None] > 0).long()
    return torch.tensor(size if kind is Pooled.MEAN_BY_SIZE else 1)


def to_fixed_point(terms: Tensors, sites: int) -> Tensors:
    """Raises OverflowError unless the total of that many `sites` is sure to fit in 64 bits."""
    fixed = {}
    for name, term in terms.items():
        scaled = (term * FIXED_POINT).round() if term.is_floating_point() else term
        if scaled.numel() and not scaled.abs().max() < 2**62 / sites:
            raise OverflowError(name.split("/", 2)[-1])
        fixed[name] = scaled.long()
    return fixed


def flatten(fixed: Tensors) -> Tensor:
    """The last entry is the same at every site, so a total shows whether its masks cancelled."""
    return torch.cat([*(fixed[name].flatten() for name in sorted(fixed)), _witness(fixed)])


def unflatten(total: Tensor, like: Tensors, sites: int) -> Tensors | None:
    """None unless this is the sum of that many sites' `flatten`."""
    if total[-1] != sites * _witness(like):
        return None
    parts = total[:-1].split([like[name].numel() for name in sorted(like)])
    return {
        name: part.view(like[name].shape) for name, part in zip(sorted(like), parts, strict=True)
    }


def _witness(terms: Tensors) -> Tensor:
    layout = repr([(name, tuple(terms[name].shape)) for name in sorted(terms)])
    return torch.tensor([zlib.crc32(layout.encode())])


def pooled_upload(total: Tensors, template: Tensors, pooling: Pooling) -> Tensors:
    """What one site would upload if it stood for all of them."""
    upload = {}
    for name, like in template.items():
        kind = pooling(name)
        value = total[f"{kind.value}/values/{name}"].double()
        value = value / FIXED_POINT if like.is_floating_point() else value
        if kind is not Pooled.SUM:
            value = value / total[f"{kind.value}/weight"].clamp(min=1)
        upload[name] = (value if like.is_floating_point() else value.round()).to(like.dtype)
    if running := under(RUNNING, total):  # A class counts as held while its holders sit out.
        upload["counts"] = upload["counts"].maximum(running["weight"].flatten())
    return upload
