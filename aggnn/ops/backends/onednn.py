"""fp32 matmul through torch's bundled oneDNN, for CPUs on which `torch.mm` reaches only half of the peak speed."""

import torch
from torch import Tensor

from aggnn.ops.backends.chunking import split_into_chunks

_MIN_MULTIPLY_ADDS = 2**22  # the smallest matmul that amortizes oneDNN's overhead
_MAX_RESULT_ELEMENTS = 2**20  # oneDNN allocates its result; a small one reuses memory and stays in the cache


def is_faster_than_mkl_on_amd() -> bool:
    """Return whether oneDNN can use AVX-512. MKL, which `torch.mm` calls, uses it only on Intel CPUs."""
    is_available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_available and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_applicable(a: Tensor, b: Tensor) -> bool:
    """Return whether a @ b is in fp32 and large enough for oneDNN, and oneDNN is enabled."""
    is_large = a.shape[-2] * a.shape[-1] * b.shape[-1] >= _MIN_MULTIPLY_ADDS
    return is_large and a.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


def compute_matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """Compute out = a @ b, or out += a @ b if `add`, for matrices or batches of matrices with any strides."""
    if out.dim() == 3:
        for matrices in zip(a, b, out, strict=True):
            compute_matmul(*matrices, add)
        return
    if a.stride(1) != 1 and len(a) > b.shape[1]:  # the left operand is copied to row-major, so make it the smaller one
        a, b, out = b.T, a.T, out.T
    if a.stride(1) != 1:
        a = _to_dense_layout(a).contiguous()  # torch transposes a dense matrix much faster than a strided one
    weight = _to_dense_layout(b).T  # a strided weight takes a path that is about 1000 times slower
    for rows in split_into_chunks(len(a), out.shape[1], _MAX_RESULT_ELEMENTS):
        result = torch.ops.mkldnn._linear_pointwise(a[rows], weight, None, "none", [], "")
        (out[rows].add_ if add else out[rows].copy_)(result)


def _to_dense_layout(x: Tensor) -> Tensor:
    """Return the matrix `x` with contiguous rows or columns, whichever matches its current strides."""
    return x.contiguous() if x.stride(1) == 1 else x.T.contiguous().T
