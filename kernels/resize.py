"""Pillow's antialiased bilinear and bicubic resize for a batch of images of different sizes.

It makes a horizontal and then a vertical pass. Each is identical to Pillow's, with fp64 filter weights
rounded to 22-bit fixed point.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import launch_kernel

_BLOCK_Y, _BLOCK_X = 16, 32


@triton.jit
def _evaluate_filter(distance: tl.tensor, BICUBIC: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if BICUBIC:
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, tl.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0.0))
    else:
        weight = tl.where(x < 1, 1 - x, 0.0)
    return weight


@triton.jit
def _resample_pixels(
    lines: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    input_length: tl.tensor,
    scale: tl.tensor,
    BICUBIC: tl.constexpr,
) -> tuple:
    """Compute the R, G and B values at output `position` along `lines` of int32 RGBX pixels that are `stride` apart."""
    filter_scale = tl.where(scale > 1, scale, 1.0)
    support, step = filter_scale * (2 if BICUBIC else 1), 1 / filter_scale
    center = (position.to(tl.float64) + 0.5) * scale
    start = tl.maximum((center - support + 0.5).to(tl.int32), 0)
    stop = tl.minimum((center + support + 0.5).to(tl.int32), input_length)
    tap_count, tap, weight_sum = (2 * support).to(tl.int32) + 1, 0, tl.zeros_like(center)
    while tap < tap_count:
        weight = _evaluate_filter(((start + tap).to(tl.float64) - center + 0.5) * step, BICUBIC)
        weight_sum += tl.where(start + tap < stop, weight, 0.0)
        tap += 1
    gain = (1 << 22) / tl.where(weight_sum != 0, weight_sum, 1.0)
    red = tl.full(mask.shape, 1 << 21, tl.int32)
    green, blue, tap = red, red, 0
    while tap < tap_count:
        weight = _evaluate_filter(((start + tap).to(tl.float64) - center + 0.5) * step, BICUBIC)
        weight = tl.where(start + tap < stop, weight, 0.0) * gain
        fixed_point = tl.where(weight < 0, weight - 0.5, weight + 0.5).to(tl.int32)
        pixel = tl.load(lines + (start + tap) * stride, mask & (start + tap < stop), 0)
        red += (pixel & 255) * fixed_point
        green += ((pixel >> 8) & 255) * fixed_point
        blue += ((pixel >> 16) & 255) * fixed_point
        tap += 1
    return _round_to_byte(red), _round_to_byte(green), _round_to_byte(blue)


@triton.jit
def _round_to_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value >> 22, 0), 255)


@triton.jit(do_not_specialize=["max_height"])
def resize_fwd_kernel(
    source: tl.tensor,
    geometry: tl.tensor,
    output: tl.tensor,
    max_height: int,
    VERTICAL: tl.constexpr,
    SIDE: tl.constexpr,
    BICUBIC: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_Y: tl.constexpr,
    BLOCK_X: tl.constexpr,
) -> None:
    """Run one pass. The horizontal pass writes RGBX [B, max_height, SIDE]. Grid: column tiles, row tiles, images."""
    image = tl.program_id(2).to(tl.int64)
    x = tl.program_id(0) * BLOCK_X + tl.arange(0, BLOCK_X)[None, :]
    y = tl.program_id(1) * BLOCK_Y + tl.arange(0, BLOCK_Y)[:, None]
    geometry += 7 * image
    input_width, input_height = tl.load(geometry + 1).to(tl.int32), tl.load(geometry + 2).to(tl.int32)
    output_width, output_height = tl.load(geometry + 3).to(tl.int32), tl.load(geometry + 4).to(tl.int32)
    if VERTICAL:
        mask, columns = (y < output_height) & (x < output_width), source + image * max_height * SIDE + x
        red, green, blue = _resample_pixels(columns, SIDE, mask, y, input_height, tl.load(geometry + 6), BICUBIC)
        pixels, in_bounds = output + 3 * ((image * SIDE + y) * SIDE + x), (y < SIDE) & (x < SIDE)
        tl.store(pixels, tl.where(mask, red, PADDING & 255), in_bounds)
        tl.store(pixels + 1, tl.where(mask, green, (PADDING >> 8) & 255), in_bounds)
        tl.store(pixels + 2, tl.where(mask, blue, PADDING >> 16), in_bounds)
    else:
        mask = (y < input_height) & (x < output_width)
        rows = source + tl.load(geometry).to(tl.int64) + y * input_width
        red, green, blue = _resample_pixels(rows, 1, mask, x, input_width, tl.load(geometry + 5), BICUBIC)
        tl.store(output + (image * max_height + y) * SIDE + x, red | (green << 8) | (blue << 16), mask)


def launch_resize(
    source: Tensor, geometry: Tensor, max_height: int, side: int, bicubic: bool, padding: tuple[int, int, int]
) -> Tensor:
    """Resize each image into the top left corner of a square.

    Args:
        source: int32 [pixels], the RGBX pixels of all images, concatenated.
        geometry: fp64 [B, 7], each image's offset in `source`, input width and height, output width and height, and
            input pixels per output pixel along x and y.
        max_height: the largest input height.
        side: the side of the square.
        bicubic: selects the bicubic filter instead of the bilinear one.
        padding: the RGB color of the rest of the square.

    Returns:
        uint8 [B, side, side, 3].
    """
    batch_size, column_tiles = len(geometry), -(-side // _BLOCK_X)
    intermediate = source.new_empty(batch_size, max_height, side)
    output = source.new_empty(batch_size, side, side, 3, dtype=torch.uint8)
    constants = side, bicubic, int.from_bytes(padding, "little"), _BLOCK_Y, _BLOCK_X
    with torch.cuda.device_of(source):
        for vertical, x, y, height in (False, source, intermediate, max_height), (True, intermediate, output, side):
            grid = column_tiles, -(-height // _BLOCK_Y), batch_size
            launch_kernel(resize_fwd_kernel, grid, x, geometry, y, max_height, vertical, *constants)
    return output
