"""The ctypes binding of the libraries built from csrc/, and the launches that the `cpu` and `cuda` backends share."""

import ctypes
import re
import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aggnn.ops.backends.base import BackendUnavailableError, CellState
from aggnn.ops.backends.reference import ReferenceBackend

REBUILD_HINT = "run `pip install -v --no-deps -e .` in aggnn's source directory"
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Dtype` in csrc/abi.h

Fields = dict[str, Any]  # by field name: a tensor or None for a pointer, otherwise an integer


def _read_fields(library: ctypes.CDLL, name: str) -> Iterator[tuple[str, bool, bool]]:
    """Yield (field name, is_pointer, is_optional) for the struct that `library` exports as `name`, flattened."""
    source = ctypes.string_at(ctypes.c_char_p.in_dll(library, f"aggnn_{name}_fields")).decode()
    for type_name, pointer, declarators in re.findall(r"(?:const )?(\w+)(\*?) (.+?);", source):
        if pointer or type_name == "int64_t":
            yield from ((x.removesuffix(" = {}"), bool(pointer), x.endswith("{}")) for x in declarators.split(", "))
        else:
            yield from _read_fields(library, type_name)


class NativeKernel:
    """The kernel `name` of `library`, with the layout of its params struct, which is read from the library.

    csrc/abi.h describes the calling convention.
    """

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        fields = [*_read_fields(library, "LaunchOptions"), *_read_fields(library, name)]
        self.name, self.function = name, library[f"aggnn_{name}"]
        self.pointer_names = [field for field, is_pointer, _ in fields if is_pointer]
        self.required_names = {field for field, _, is_optional in fields if not is_optional}
        self.defaults = {field: None if is_pointer else 0 for field, is_pointer, _ in fields}  # in the struct's order
        self.struct = struct.Struct(f"{len(fields)}Q")

    def __call__(self, fields: Fields) -> int:
        """Call the kernel with `fields`, and return its error code. Raise TypeError for a missing or unknown name."""
        values: Fields = self.defaults | fields
        if len(values) > len(self.defaults) or self.required_names.difference(fields):
            names = sorted(self.required_names.difference(fields) | (fields.keys() - self.defaults.keys()))
            raise TypeError(f"the call of {self.name} and its params struct differ in fields {names}: {REBUILD_HINT}")
        for name in self.pointer_names:
            values[name] = 0 if (x := values[name]) is None else x.data_ptr()
        return int(self.function(self.struct.pack(*values.values()), self.struct.size))


def get_layout_fields(offsets: Tensor, attention: Tensor) -> Fields:
    """Return the fields of `BatchLayout` for `offsets` [B + 1] and a tensor shaped like `attention` [2, N, S]."""
    _, node_count, max_nodes = attention.shape
    return {"offsets": offsets, "image_count": offsets.shape[0] - 1, "node_count": node_count, "max_nodes": max_nodes}


def get_node_mix_fields(attention: Tensor, x: Tensor, offsets: Tensor, mixed: Tensor) -> Fields:
    """Return the fields of `NodeMixParams` that forward and backward share."""
    _, row_count, part_count, hidden_size = mixed.shape
    fields = dict(get_layout_fields(offsets, attention), attention=attention, x=x, mixed=mixed)
    return dict(fields, row_count=row_count, part_count=part_count, hidden_size=hidden_size)


def _get_cell_fields(gates: Tensor, bias: Tensor, c: Tensor | None, pool: Tensor | None, state: CellState) -> Fields:
    """Return the fields of `LstmCellParams` for a forward pass on unfactored `gates`."""
    node_count, depth, width = gates.shape
    fields: Fields = {"node_count": node_count, "class_count": depth, "hidden_size": width // 4, "depth": depth}
    return dict(fields, gates=gates, bias=bias, c=c, pool=pool, h_next=state.h, c_next=state.c, pooled=state.pooled)


class NativeBackend(ReferenceBackend):
    """A backend whose kernels are in the shared library at `path`, and take the structs of csrc/params.h.

    Raises:
        BackendUnavailableError: If the library cannot be loaded, or has another calling convention.
    """

    def __init__(self, path: Path) -> None:
        try:
            self.library = ctypes.CDLL(str(path))
            self.library["aggnn_LaunchOptions_fields"]  # absent from a library with another calling convention
        except (OSError, AttributeError) as error:
            raise BackendUnavailableError(f"cannot load its library ({error}): {REBUILD_HINT}") from None
        self.get_kernel = cache(partial(NativeKernel, self.library))

    def launch_kernel(self, name: str, x: Tensor, fields: Fields) -> None:
        """Run the kernel `name` for the dtype of `x`. Adds the launch options to `fields`, its params struct."""
        raise NotImplementedError

    def cast_weight(self, weight: Tensor) -> Tensor:
        """Return `weight` in the dtype that csrc/params.h calls `Weight`."""
        return weight

    def compute_pair_attention(self, projection: Tensor, vector: Tensor, offsets: Tensor, attention: Tensor) -> None:
        fields = dict(get_layout_fields(offsets, attention), projection=projection, vector=vector, attention=attention)
        self.launch_kernel("pair_attention_fwd", vector, fields)

    def compute_pair_attention_backward(
        self,
        projection: Tensor,
        vector: Tensor,
        d_logits: Tensor,
        offsets: Tensor,
        d_projection: Tensor,
        d_vector: Tensor,
    ) -> None:
        fields = dict(get_layout_fields(offsets, d_logits), projection=projection, vector=vector, d_logits=d_logits)
        fields.update(d_projection=d_projection, d_vector=d_vector)
        self.launch_kernel("pair_attention_bwd", vector, fields)

    def mix_nodes(self, attention: Tensor, x: Tensor, offsets: Tensor, mixed: Tensor) -> None:
        self.launch_kernel("node_mix_fwd", x, get_node_mix_fields(attention, x, offsets, mixed))

    def mix_classes(self, mixes: Tensor, x: Tensor, out: Tensor, transposed: bool) -> None:
        node_count, class_count, _, hidden_size = x.shape
        fields: Fields = {"mixes": self.cast_weight(mixes), "x": x, "out": out, "transposed": transposed}
        fields.update(node_count=node_count, class_count=class_count, hidden_size=hidden_size)
        self.launch_kernel("class_mix_fwd", x, dict(fields, padded_count=mixes.shape[1]))

    def compute_lstm_cell(
        self, gates: Tensor, bias: Tensor, c: Tensor | None, pool: Tensor | None, out: CellState
    ) -> None:
        self.launch_kernel("lstm_cell_fwd", gates, _get_cell_fields(gates, bias, c, pool, out))

    def compute_lstm_cell_backward(
        self,
        gates: Tensor,
        bias: Tensor,
        c: Tensor | None,
        pool: Tensor | None,
        d_out: CellState,
        d_gates: Tensor,
        d_c: Tensor | None,
        d_bias: Tensor,
    ) -> None:
        fields = dict(_get_cell_fields(gates, bias, c, pool, d_out), d_gates=d_gates, d_c=d_c, d_bias=d_bias)
        self.launch_kernel("lstm_cell_bwd", gates, fields)

    def compute_factored_cell(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        out: CellState,
    ) -> None:
        fields = _get_cell_fields(factors, bias, c, pool, out) | self._get_basis_fields(read, write, pool, out)
        self.launch_kernel("lstm_cell_fwd", factors, fields)

    def compute_factored_cell_backward(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        d_out: CellState,
        d_factors: Tensor,
        d_c: Tensor | None,
        d_bias: Tensor,
    ) -> None:
        fields = _get_cell_fields(factors, bias, c, pool, d_out) | self._get_basis_fields(read, write, pool, d_out)
        self.launch_kernel("lstm_cell_bwd", factors, dict(fields, d_gates=d_factors, d_c=d_c, d_bias=d_bias))

    def _get_basis_fields(self, read: Tensor, write: Tensor | None, pool: Tensor, state: CellState) -> Fields:
        """Return the fields of `LstmCellParams` that differ for a factored cell."""
        fields: Fields = {"class_count": pool.shape[0], "read": self.cast_weight(read), "basis_width": read.shape[1]}
        if write is not None and state.h is not None:
            fields.update(write=self.cast_weight(write), rank=state.h.shape[1])
        return fields

    def get_pair_fields(self, columns: Tensor, taps: Tensor, pairs: Tensor, features: Tensor) -> Fields:
        """Return the fields of `PairConvParams` that forward and backward share."""
        node_count, _, _, window_count = columns.shape
        fields: Fields = {"columns": columns, "taps": self.cast_weight(taps), "pairs": pairs, "features": features}
        fields.update(node_count=node_count, pair_count=pairs.shape[0], kernel_count=taps.shape[0])
        return dict(fields, window_count=window_count)

    def convolve_pairs(self, columns: Tensor, taps: Tensor, pairs: Tensor, features: Tensor) -> None:
        self.launch_kernel("pair_conv_fwd", columns, self.get_pair_fields(columns, taps, pairs, features))
