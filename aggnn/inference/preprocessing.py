"""Image decoding in host threads, and resizing with the GPU kernel where it is available, or else with Pillow."""

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from aggnn.data.image_io import compute_output_size, decode_image
from aggnn.data.plain_jpeg import read_plain_jpeg
from aggnn.model.fusion import is_fusion_enabled
from aggnn.model.vision.base import ImageBatch, ResizeTransform

# Pillow resizes an image whose longer side exceeds this multiple of the input side, which bounds the pinned memory.
_MAX_UPLOAD_RATIO = 3


class StagedImage(NamedTuple):
    """A decoded image that is ready for upload."""

    pixels: Tensor  # int32 [height * width], RGBX, in pinned memory
    input_size: tuple[int, int]
    output_size: tuple[int, int]
    scale: tuple[float, float]  # input pixels per output pixel


class Preprocessor:
    """Computes `ResizeTransform.load_image` and `ResizeTransform.stack_images`, with the resizing on `device`.

    The pixels are identical, except for rounding where Pillow runs its vertical pass first, as it does on tall images.
    """

    def __init__(self, transform: ResizeTransform, device: torch.device) -> None:
        self._transform, self._device, self._resizes_on_device = transform, device, is_fusion_enabled(device)

    def load_image(self, source: Path | Image.Image | BytesIO) -> tuple[Image.Image | StagedImage, tuple[int, int]]:
        """Decode `source` for `stack_images`, and return it with its upright (width, height). Thread-safe."""
        side, stretch, _ = self._transform
        if self._resizes_on_device and not isinstance(source, Image.Image):
            with suppress(OSError, ValueError):  # `decode_image` reports the error
                jpeg = read_plain_jpeg(source)
                if jpeg and max(size := jpeg[1]) < 2 * side:  # a larger one may be decoded at a reduced size
                    staged, target = self._allocate_image(size, size, compute_output_size(size, side, stretch))
                    target.frombytes(jpeg[0], "jpeg", "RGB", "")
                    return staged, size
        decoded = decode_image(source, True, side, stretch)
        if not self._resizes_on_device:
            return decoded.apply_transform(), decoded.original_size
        image, box_size, output_size = decoded.image, decoded.box[2:], decoded.output_size
        if decoded.orientation != 1 or max(image.size) > _MAX_UPLOAD_RATIO * side:
            image = decoded.apply_transform()
            box_size = output_size = image.size
        staged, target = self._allocate_image(image.size, box_size, output_size)
        # Pillow stores RGB as RGBX, so this is a memcpy without the GIL. `np.asarray` makes three copies with it.
        target.im.paste(image.im, (0, 0, *image.size))
        return staged, decoded.original_size

    def _allocate_image(
        self, input_size: tuple[int, int], box_size: tuple[float, float], output_size: tuple[int, int]
    ) -> tuple[StagedImage, Image.Image]:
        """Return an uninitialized `StagedImage`, and a Pillow image that shares its memory.

        `box_size` is the extent of the input, in pixels, that is resized to `output_size`.
        """
        pixels = torch.empty(input_size[0] * input_size[1], dtype=torch.int32, pin_memory=self._device.type == "cuda")
        scale = box_size[0] / output_size[0], box_size[1] / output_size[1]
        target = Image.frombuffer("RGBX", input_size, pixels.numpy(), "raw", "RGBX", 0, 1)
        return StagedImage(pixels, input_size, output_size, scale), target

    def stack_images(self, images: Sequence[Any], sizes: Sequence[tuple[int, int]]) -> ImageBatch:
        """Batch `images` and their `sizes`, as returned by `load_image`, without synchronizing with the device."""
        if not self._resizes_on_device:
            return self._transform.stack_images(images, sizes)
        from aggnn.kernels.resize import launch_resize

        rows, pixel_counts, offset = [], [], 0
        for image in images:
            rows.append((offset, *image.input_size, *image.output_size, *image.scale))
            pixel_counts.append(image.input_size[0] * image.input_size[1])
            offset += pixel_counts[-1]
        source = torch.empty(offset, dtype=torch.int32, device=self._device)
        for target, image in zip(source.split_with_sizes(pixel_counts), images, strict=True):
            target.copy_(image.pixels, non_blocking=True)
        geometry = torch.from_numpy(np.array(rows, np.float64)).to(self._device, non_blocking=True)
        pixels = launch_resize(source, geometry, max(image.input_size[1] for image in images), *self._transform)
        return ImageBatch(pixels, [image.output_size for image in images], list(sizes))
