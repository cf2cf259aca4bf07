"""Choosing where to compute."""

import torch

from fedsap_app.common.errors import InputError, suggest


def choose_device(wanted: str) -> torch.device:
    """`auto` takes CUDA where there is one. A site may also name one GPU, as in `cuda:1`."""
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = wanted.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {wanted!r}. {suggest(wanted, ['auto', 'cpu', 'cuda'])}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={wanted}, but PyTorch sees no such GPU here. Set device=auto or, under "
            "`flwr run`, give clients a GPU share with client-resources-num-gpus."
        )
    return torch.device(wanted)


def seed_torch(seed: int, device: torch.device) -> None:
    # torch.manual_seed also queues work for every backend that is not in use, on each call.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
