"""Choosing where to compute."""

import warnings
from functools import cache

import torch

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.machine import cuda_remedy, describe_gpu


def choose_device(wanted: str) -> torch.device:
    """Return the device that a setting names.

    `auto` takes CUDA where it works. A site may also name one GPU, as in `cuda:1`.
    """
    if wanted == "auto":
        works = torch.cuda.is_available() and _kernel_error(0) is None
        wanted = "cuda" if works else "cpu"
    kind, _, index = wanted.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {wanted!r}. {suggest(wanted, ['auto', 'cpu', 'cuda'])}")
    if kind == "cuda" and (problem := gpu_problem(int(index or 0))):
        raise InputError(f"device={wanted}, but {problem}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={wanted}, but PyTorch sees no such GPU here. Set device=auto or, under "
            "`flwr run`, give clients a GPU share with client-resources-num-gpus."
        )
    if kind == "cuda":  # By default its convolutions round float32 to TensorFloat-32's 10 bits.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device(wanted)


@cache
def gpu_problem(index: int = 0) -> str | None:
    """Why PyTorch cannot use a GPU that this machine has, with the remedy."""
    gpu = describe_gpu(index)
    with warnings.catch_warnings(action="ignore"):
        is_seen = torch.cuda.is_available() and index < torch.cuda.device_count()
    if not (error := _kernel_error(index) if is_seen else gpu and "it cannot start CUDA"):
        return None
    remedy = cuda_remedy(gpu, torch.version.cuda)
    return f"PyTorch cannot use {gpu.name if gpu else 'the GPU'}: {error}. {remedy}"


def trial(index: int) -> None:
    """Print the GPU's name for `deploy check`, or exit with why it cannot be used."""
    try:
        print(torch.cuda.get_device_name(choose_device(f"cuda:{index}")))
    except InputError as error:
        raise SystemExit(gpu_problem(index) or str(error)) from None


@cache
def _kernel_error(index: int) -> str | None:
    """PyTorch calls a card available even if it has no code for it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(2, 2, device=f"cuda:{index}")
            (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def seed_torch(seed: int, device: torch.device) -> None:
    # torch.manual_seed also queues work for every backend that is not in use, on each call.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
