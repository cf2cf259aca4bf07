"""Named tensors and their files, and streams that stand in for tensors too large for memory."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import (
    BLANK_CHECKSUM,
    check_tensor_file,
    format_stamp,
    with_checksum,
    write_secret,
)
from fedsap_app.common.machine import count_cores

Tensors = dict[str, Tensor]
CPU = torch.device("cpu")
REMEMBERED = 8
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
MOST_READERS = 8


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class Record:
    """A typed view of some named tensors, such as those of a method's state or of an upload."""

    @classmethod
    def read(cls, tensors: Tensors) -> Self:
        names = [f.metadata.get("name", f.name) for f in fields(cls)]
        return cls(*(under(name, tensors) if name[-1] == "/" else tensors[name] for name in names))

    def tensors(self) -> Tensors:
        flat: Tensors = {}
        for each in fields(self):
            name = each.metadata.get("name", each.name)
            value = getattr(self, each.name)
            flat |= prefixed(name, value) if name[-1] == "/" else {name: value}
        return flat


Summed = TypeVar("Summed", bound=Record)


def total(records: Iterable[Summed]) -> Summed:
    """The sum of one or more records, tensor by tensor."""
    records = iter(records)
    first = next(records)
    sums = first.tensors()
    for record in records:
        sums = {name: sums[name] + tensor for name, tensor in record.tensors().items()}
    return first.read(sums)


def stored_as(name: str) -> Any:
    """A `Record`'s field under another name. One that ends in `/` holds all tensors below it."""
    return field(metadata={"name": name})


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    """Copy tensors to a device. Copies from a GPU are queued together and waited for once."""
    copies = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
    if device == CPU:
        for source in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(source).synchronize()
    return copies


def all_finite(tensors: Tensors) -> bool:
    # A sum is NaN or infinite whenever a term is, and costs far less than a mask.
    sums = moved({name: tensor.sum() for name, tensor in tensors.items()}, CPU)
    return all(math.isfinite(total.item()) for total in sums.values())


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache a pure function's last few results by the values in its arguments.

    A closing makes the same costly fits several times. No caller may change a result in place.
    """
    results: dict[bytes, Result] = {}

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        key = _fingerprint((arguments, *named.items(), torch.get_num_threads()))
        if key not in results:
            results[key] = function(*arguments, **named)
            if len(results) > REMEMBERED:
                del results[next(iter(results))]
        return results[key]

    return wrapper


def _fingerprint(value: object) -> bytes:
    if isinstance(value, Record):
        value = type(value), *value.tensors().items()
    if isinstance(value, tuple):
        content = b"".join(map(_fingerprint, value))
    elif isinstance(value, Tensor):
        form = f"{value.shape} {value.dtype} {value.device}"
        content = form.encode() + value.detach().cpu().numpy().tobytes()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).digest()


def save_tensors(
    path: Path, tensors: Tensors, durable: bool = True, seal: bool = True, **metadata: str
) -> None:
    packed = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in moved(tensors, CPU).items()
    }
    content = save(
        packed, format_stamp() | metadata | ({"checksum": BLANK_CHECKSUM} if seal else {})
    )
    write_secret(path, *(with_checksum(content) if seal else [content]), durable=durable)


def load_tensors(path: Path, needs_checksum: bool = True) -> Tensors:
    """Read a file of tensors.

    It `needs_checksum` unless the caller has checked it, or knows that it never had one.
    """
    try:
        with safe_open(path, "pt") as file:
            check_tensor_file(path, file.metadata() or {}, needs_checksum)
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from None


@dataclass(frozen=True, eq=False)
class Stream:
    """Inputs that are read a batch at a time. It is indexed and split like a tensor."""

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
    """Select those rows, without reading them from a stream."""
    if isinstance(inputs, Stream):
        return replace(inputs, rows=inputs.rows[rows.cpu()])
    return inputs[rows]


def joined(first: Inputs, second: Inputs) -> Inputs:
    """Join two parts of one client's inputs."""
    if isinstance(first, Stream):
        assert isinstance(second, Stream)
        return replace(first, rows=torch.cat([first.rows, second.rows]))
    assert isinstance(second, Tensor)
    return torch.cat([first, second])
