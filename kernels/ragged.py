"""Indexing of ragged batches. The host does not validate `offsets`, so every value loaded from it is clamped or
checked.

Loops whose trip count depends on an image's node count are `while` loops: they are too short to gain from pipelining.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

# Triton specializes on an integer that is 1 or a multiple of 16, and on a pointer's 16-byte alignment. These arguments
# vary with the batch, and must not trigger recompilation.
_SIZE_ARGUMENTS = (
    "image_count node_count width row_count split_count pair_count offset_count logit_programs batch_count"
)
_UNALIGNED_ARGUMENTS = ["offsets", "scores", "d_scores", "pairs", "order", "bounds"]


def jit_ragged(function: Callable[..., None]) -> Any:
    """Apply `triton.jit` so that `function` is compiled once for all batch sizes."""
    return triton.jit(
        function, do_not_specialize=_SIZE_ARGUMENTS.split(), do_not_specialize_on_alignment=_UNALIGNED_ARGUMENTS
    )


@triton.jit
def load_image_span(offsets: tl.tensor, image: tl.tensor, node_count: tl.tensor, width: tl.tensor) -> tuple:
    """Return the int64 index of the first node of `image` and its node count, clamped to stay in bounds."""
    start = tl.minimum(tl.maximum(tl.load(offsets + image), 0), node_count)
    end = tl.minimum(tl.maximum(tl.load(offsets + image + 1), start), node_count)
    return start.to(tl.int64), tl.minimum(end - start, width)


@triton.jit
def find_node_span(
    offsets: tl.tensor, node: tl.tensor, image_count: tl.tensor, node_count: tl.tensor, width: tl.tensor
) -> tuple:
    """Return the first node and node count of the image of `node`, and whether all `offsets` are valid (else the count
    is 0).
    """
    start, end, error_flag, offset = 0, node_count, 0, 0
    while offset < image_count:
        image = offset + tl.arange(0, 128)
        low = tl.load(offsets + image, image < image_count, 0)
        high = tl.load(offsets + image + 1, image < image_count, 0)
        is_invalid = (low < 0) | (high < low) | (high > node_count) | (high.to(tl.int64) - low > width)
        is_invalid |= ((image == 0) & (low != 0)) | ((image == image_count - 1) & (high != node_count))
        error_flag = tl.maximum(error_flag, tl.max(is_invalid.to(tl.int32)))
        start = tl.maximum(start, tl.max(tl.where(low <= node, low, 0)))
        end = tl.minimum(end, tl.min(tl.where(high > node, high, node_count)))
        offset += 128
    return tl.cast(start, tl.int64), tl.where(error_flag == 0, end - start, 0), error_flag == 0
