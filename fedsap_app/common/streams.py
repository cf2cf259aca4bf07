"""Inputs that are too many for memory, and are read a batch at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsap_app.common.hardware import count_cores
from fedsap_app.common.tensors import CPU

MOST_READERS = 8


@dataclass(frozen=True, eq=False)
class Stream:
    """It is indexed and split like the tensor that it stands for."""

    read: Callable[[list[int]], Tensor]  # Some rows of the whole, on the CPU.
    rows: Tensor  # Those that belong to this stream.
    device: torch.device = CPU
    nbytes = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor | slice | int) -> Tensor:
        rows = self.rows[chosen.cpu() if isinstance(chosen, Tensor) else chosen]
        inputs = self.read(rows.flatten().tolist())
        return inputs.view(*rows.shape, *inputs.shape[1:]).to(self.device)

    def to(self, device: torch.device) -> "Stream":
        return replace(self, device=device)

    def split(self, size: int) -> Iterator[Tensor]:
        return self.batches(torch.arange(len(self)).split(size))

    def batches(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The inputs of each batch of rows. Other threads read the next ones meanwhile."""
        readers = min(count_cores(), MOST_READERS)
        coming: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(readers) as threads:
            for rows in batches:
                coming.append(threads.submit(self.read, self.rows[rows].tolist()))
                if len(coming) > readers:
                    yield coming.popleft().result().to(self.device)
            for future in coming:
                yield future.result().to(self.device)


Inputs = Tensor | Stream


def selected(inputs: Inputs, rows: Tensor) -> Inputs:
    """Those rows, without reading them from a stream."""
    if isinstance(inputs, Stream):
        return replace(inputs, rows=inputs.rows[rows.cpu()])
    return inputs[rows]


def joined(first: Inputs, second: Inputs) -> Inputs:
    """Two parts of one client's inputs, as one."""
    if isinstance(first, Stream):
        assert isinstance(second, Stream)
        return replace(first, rows=torch.cat([first.rows, second.rows]))
    assert isinstance(second, Tensor)
    return torch.cat([first, second])
