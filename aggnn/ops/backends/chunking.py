"""Splitting of work into chunks with a bounded workspace. The chunks depend only on shapes."""

from torch import Tensor

# Maximum workspace elements of one chunk. Large chunks reduce a GPU's launch count. On a CPU, small chunks reuse mapped
# pages, and the blocks of element-wise work stay in the cache.
DEVICE_CHUNK_ELEMENTS = 2**27
DEVICE_PAIR_CHUNK_ELEMENTS = 3 * 2**23
CPU_CHUNK_ELEMENTS = 2**23 - 2**16  # just under 32 MB of fp32, above which glibc maps fresh pages for every allocation
CPU_BLOCK_ELEMENTS = 2**21


def split_into_chunks(row_count: int, row_elements: int, max_elements: int) -> list[slice]:
    """Split `row_count` rows of `row_elements` each into nearly equal chunks, of which the last is the longest.

    A chunk has at most `max_elements` elements, or else one row.
    """
    count = -(-row_count // max(1, max_elements // row_elements))
    return [slice(row_count * index // count, row_count * (index + 1) // count) for index in range(count)]


def split_into_blocks(x: Tensor, row_elements: int) -> list[slice]:
    """Split the rows of `x`, which need `row_elements` each, into blocks for element-wise work in plain PyTorch."""
    return split_into_chunks(len(x), row_elements, CPU_BLOCK_ELEMENTS if x.is_cpu else DEVICE_CHUNK_ELEMENTS // 2)
