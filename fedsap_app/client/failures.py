"""What a client tells the server when it cannot do as asked."""

import torch

from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.protocol.messages import Problem

# PyTorch raises these as plain RuntimeErrors.
ALLOCATION_FAILURES = ("DefaultCPUAllocator:", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


class Diverged(RunError):
    pass


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in ALLOCATION_FAILURES)
    )


def describe(error: Exception) -> Problem | None:
    """None for an error that has no known remedy."""
    if isinstance(error, FedSAPError):
        bad_input, diverged = isinstance(error, InputError), isinstance(error, Diverged)
        return Problem(str(error), bad_input=bad_input, diverged=diverged)
    if isinstance(error, OSError):
        return Problem(f"its disk failed: {error}. Check free space and permissions there.")
    if is_out_of_memory(error):
        return Problem(
            "it ran out of memory. Lower workers, or start a new run with a lower "
            "train.batch-size or data.image-size."
        )
    return None
