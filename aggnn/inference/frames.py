"""Validation and copying of in-memory images: Pillow images, arrays, tensors and encoded bytes."""

import logging
from collections.abc import Iterable, Mapping
from io import BytesIO, IOBase

import numpy as np
from PIL import Image
from torch import Tensor

from aggnn.data.image_io import copy_image, has_multiple_frames
from aggnn.errors import InputError, get_first_line
from aggnn.runtime.arguments import describe_value

Frame = Image.Image | np.ndarray | Tensor | bytes | bytearray | memoryview

logger = logging.getLogger("aggnn")


def is_frame(value: object) -> bool:
    """Return whether `value` is one in-memory image. A 4-dimensional array is a sequence of images instead."""
    return isinstance(value, Frame) and getattr(value, "ndim", 0) < 4


def is_sequence(value: object) -> bool:
    """Return whether `value` is an iterable of images. Mappings and files are not: they yield keys and lines."""
    return isinstance(value, Iterable) and not (is_frame(value) or isinstance(value, str | Mapping | IOBase))


def check_frame(value: object, parameter: str) -> None:
    """Raise an `InputError` that names `parameter` unless `value` is an in-memory image."""
    if not is_frame(value):
        raise InputError(
            f"{parameter} must be a path, a Pillow image, an RGB array or tensor, or bytes, got {describe_value(value)}"
        )


def copy_frame(frame: object, parameter: str) -> Image.Image | BytesIO:
    """Copy `frame`, since a video reader may overwrite or close it. `parameter` names it in error messages."""
    check_frame(frame, parameter)
    if isinstance(frame, Image.Image):
        result = copy_image(frame)
        # Only a warning, since a loop that seeks to each frame also starts at frame 0.
        if frame.tell() == 0 and has_multiple_frames(frame):
            logger.warning("%s has multiple frames, and only the current one is read; use ImageSequence", parameter)
        return result
    if isinstance(frame, bytes | bytearray | memoryview):
        return BytesIO(bytes(frame))
    if isinstance(frame, Tensor):
        try:
            pixels = (frame.float() if frame.is_floating_point() else frame).numpy(force=True)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{parameter} must be a dense tensor with data: {get_first_line(error)}") from None
    else:
        pixels = np.asarray(frame)
    channels_first, channels_last = (pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if not (channels_first or channels_last or pixels.ndim == 2) or not pixels.size:
        raise InputError(f"{parameter} must have shape [H, W, 3] or [3, H, W], got {list(pixels.shape)}")
    if channels_first and (not channels_last or isinstance(frame, Tensor)):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind != "f" or not (pixels.min() >= 0 and pixels.max() <= 1):
            raise InputError(f"{parameter} must hold uint8 values or floats in [0, 1], got other {pixels.dtype} values")
        pixels = np.rint(pixels * 255).astype(np.uint8)
    return Image.fromarray(np.array(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, order="C"))
