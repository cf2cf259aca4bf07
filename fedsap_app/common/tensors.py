"""Named tensors, and their files."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import check_format, write_atomically

Tensors = dict[str, Tensor]
FORMAT = 1
CPU = torch.device("cpu")


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    """Copies from a GPU are queued together and waited for once."""
    copies = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
    if device == CPU:
        for source in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(source).synchronize()
    return copies


def all_finite(tensors: Tensors) -> bool:
    # A sum is NaN or infinite whenever a term is, and costs far less than a mask.
    return all(bool(tensor.sum().isfinite()) for tensor in tensors.values())


def save_tensors(path: Path, tensors: Tensors, durable: bool = True, **metadata: str) -> None:
    packed = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in moved(tensors, CPU).items()
    }
    write_atomically(path, save(packed, {"format": str(FORMAT), **metadata}), durable)


def load_tensors(path: Path) -> Tensors:
    try:
        with safe_open(path, "pt") as file:
            check_format(path, (file.metadata() or {}).get("format"), str(FORMAT))
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
