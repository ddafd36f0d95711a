"""Autocast and validation of the operators' tensor arguments."""

import torch
from torch import Tensor

from aggnn.errors import InputError

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype of the autocast region that is active on the device of `x`, or None."""
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def resolve_dtype(x: Tensor, autocast_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype that `x` has under autocast to `autocast_dtype`. As in torch, float64 is not cast."""
    return autocast_dtype if autocast_dtype is not None and x.dtype in FLOAT_DTYPES[:3] else x.dtype


def apply_autocast(*tensors: Tensor) -> list[Tensor]:
    """Cast `tensors` to the active autocast dtype. Outside an autocast region, return them unchanged."""
    dtype = get_autocast_dtype(tensors[0])
    return list(tensors) if dtype is None else [x.to(resolve_dtype(x, dtype)) for x in tensors]


def check_tensor(
    name: str, x: Tensor, shape: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """Raise `InputError` unless the argument `name`, with the value `x`, has `shape`, one of `dtypes`, and `device`.

    A string in `shape` matches any size.
    """
    if x.dim() != len(shape) or any(not isinstance(b, str) and a != b for a, b in zip(x.shape, shape, strict=True)):
        raise InputError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(x.shape)}")
    if x.dtype not in dtypes:
        raise InputError(f"{name} must be of dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}, got {x.dtype}")
    if x.device != device:
        raise InputError(f"{name} must be on {device} with the other arguments, got {x.device}")


def check_is_tensor(**arguments: object) -> None:
    """Raise `InputError` for the first of `arguments` that is not a tensor."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise InputError(f"{name} must be a tensor, got {type(value).__name__}")


def prepare_offsets(offsets: Tensor, nodes: Tensor, width: int, width_name: str) -> Tensor:
    """Validate `offsets` [B + 1] for `nodes` [N, ...] without reading its values, and return it as int32.

    `width` is the caller's bound on the node count of an image, and `width_name` is its name in messages.
    """
    check_tensor("offsets", offsets, ("B + 1",), (torch.int32, torch.int64), nodes.device)
    if offsets.shape[0] < 1 or (nodes.shape[0] > 0 and offsets.shape[0] < 2):
        raise InputError(f"offsets must hold 0 and then the end index of each image, got {offsets.shape[0]} entries")
    if width < 0 or (nodes.shape[0] > 0 and width < 1):
        raise InputError(f"{width_name} must be at least the node count of the largest image, got {width}")
    # The clamp prevents an invalid offset from wrapping to a valid one.
    return offsets if offsets.dtype == torch.int32 else offsets.clamp(-(2**31), 2**31 - 1).int()
