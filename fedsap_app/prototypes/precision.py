"""Keeping the losses in float32 while the layers run in half precision."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def in_float32(function: Function) -> Function:
    """Squares, sums and masks overflow float16, so autocast is off inside `function`."""

    @wraps(function)
    def wrapper(*args: Any, **named: Any) -> Any:
        device = next(value.device for value in (*args, *named.values()) if torch.is_tensor(value))
        with torch.autocast(device.type, enabled=False):
            return function(*map(widened, args), **{k: widened(v) for k, v in named.items()})

    return cast(Function, wrapper)
