"""The attentive gated graph network as a module: T steps of Eq. 3-5, then Eq. 11."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from aggnn.errors import InputError
from aggnn.model.context.attention import Attention
from aggnn.model.context.basis import find_basis
from aggnn.model.context.quadrature import Quadrature, find_quadrature
from aggnn.ops.encode import EncoderArguments, EncoderTables, call_operator, derive_tables
from aggnn.ops.encoder_graphs import EncoderGraphs, should_replay
from aggnn.ops.registration import requires_gradient
from aggnn.ops.steps import FactoredStep, FullStep, should_save_activations
from aggnn.ops.validation import (
    FLOAT_DTYPES,
    apply_autocast,
    check_is_tensor,
    check_tensor,
    get_autocast_dtype,
    prepare_offsets,
    resolve_dtype,
)

_MIN_TRAINING_COLUMNS = 8  # training on a subset of the subnodes never caps the rank below this


def _convert_to_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor or an array of numbers, got {type(value).__name__}") from None


def _convert_to_integer(name: str, value: Any, minimum: int) -> int:
    with suppress(TypeError, RuntimeError):
        if (integer := operator.index(value)) >= minimum:
            return integer
    raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r:.60}")


class GraphEncoder(nn.Module):
    """A graph LSTM that passes messages between the nodes of each image.

    Each node has one subnode for each of C classes. A message is weighted by a learned attention between the two nodes,
    and by the co-occurrence of the two subnodes' classes. The module supports autograd, autocast and `torch.compile`.

    Args:
        m: The constant co-occurrence matrix, a floating-point tensor or array [C, C], which is copied and cast to the
            parameters' dtype. See `aggnn.cooccurrence`.
        hidden: H, the width of the state.
        steps: T, the number of message passing steps.
        attention: The edge attention: `"pairwise"`, `"slot"` (at most 256 nodes per image) or `"uniform"`.
        rank: The rank of the subnode states that pass from step to step, at least 2, or None for full rank. The
            parameters do not depend on it, so a `state_dict` loads into an encoder of any rank.
        basis: The `basis` [C, columns] of an encoder with the same `m`, which skips the search for one.
        subnodes: The number of subnodes that the cell runs on in training mode at a low rank, or None for all.

    Attributes:
        weight: The gate weights [4 * H, 3 * H].
        bias: The gate biases [4 * H].
        cooccurrence: The buffer that holds `m`, [C, C].
        basis: The buffer that holds the low-rank basis [C, columns], with at least `min(rank, C)` columns.

    Raises:
        InputError: If `m` is not a finite square matrix or requires a gradient, `basis` is not an encoder's basis for C
            classes, or another argument has the wrong type or is out of range.

    Note:
        On a GPU the batch is padded to a size bucket, which is replayed as CUDA graphs from its second call on.
        `AGGNN_CUDA_GRAPHS=0` disables this.

        * A bucket covers up to 32 node counts, one number of images, and `max_nodes` up to a power of two. A batch of
          more than about 670 nodes at rank 16, with 151 classes and H = 512, is not replayed.
        * An encoder keeps at most 64 buckets, and captures no more on a stream once they have reserved an eighth of
          the GPU's memory. Deleting the encoder frees that memory.
        * If another call comes between a forward and its backward, the backward first repeats the forward.
        * A capture would break another thread's `torch.cuda.synchronize()` or random numbers, so none starts while
          another non-daemon thread is alive. Any thread replays existing graphs. Disable the graphs if a daemon thread
          runs GPU work.
        * Inside the caller's own capture, the encoder launches its kernels. `offsets` may change between replays, if
          its length, the number of nodes and `max_nodes` do not.
    """

    _bases: Tensor
    _pools: Tensor
    _training_bases: Tensor
    _training_pools: Tensor

    def __init__(
        self,
        m: Tensor,
        hidden: int = 512,
        steps: int = 3,
        attention: str = "pairwise",
        rank: int | None = None,
        *,
        basis: Tensor | None = None,
        subnodes: int | None = None,
    ) -> None:
        super().__init__()
        m = _convert_to_tensor("m", m)
        hidden, steps = _convert_to_integer("hidden", hidden, 1), _convert_to_integer("steps", steps, 1)
        if m.dim() != 2 or m.shape[0] != m.shape[1] or not len(m):
            raise InputError(f"m must be a square matrix, got shape {list(m.shape)}")
        if m.requires_grad:
            raise InputError("m must have requires_grad=False, since it is a constant: detach it")
        if not m.is_meta and not m.isfinite().all():
            raise InputError("m must be finite, but contains NaN or infinity")
        self.hidden, self.steps = hidden, steps
        bound = hidden**-0.5  # as in nn.LSTMCell
        self.weight = nn.Parameter(torch.empty(4 * hidden, 3 * hidden).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(4 * hidden).uniform_(-bound, bound))
        self.attention = Attention(attention, hidden)

        basis = torch.ones(len(m), 1) if basis is None else _convert_to_tensor("basis", basis).detach()
        if basis.dim() != 2 or len(basis) != len(m) or not basis.shape[1]:
            raise InputError(f"basis must have shape [{len(m)}, rank], got {list(basis.shape)}")
        if not basis.is_meta and (basis[:, 0] != 1).any():
            raise InputError("basis must be the basis of another encoder, whose first column is all ones")
        self.cooccurrence: Tensor = nn.Buffer(m.to(self.weight, copy=True).contiguous())
        self.basis: Tensor = nn.Buffer(basis.to(self.weight, copy=True).contiguous())
        self._quadrature: Quadrature | None = None
        self.set_rank(rank)
        self.set_subnodes(subnodes)

    @property
    def rank(self) -> int | None:
        """The requested rank, or None for full rank. A rank above C acts as C."""
        return self._rank

    def set_rank(self, rank: int | None) -> None:
        """Change the rank without changing the parameters.

        A new basis is computed only if `basis` has too few columns. That search does not use torch's global generator.

        Args:
            rank: An integer of at least 2, or None for full rank.

        Raises:
            InputError: If `rank` is neither.
        """
        self._rank = None if rank is None else _convert_to_integer("rank", rank, 2)
        self._columns = min(self._rank or 0, len(self.cooccurrence))
        if self.basis.shape[1] < self._columns:
            with torch.inference_mode(False):
                self.basis = find_basis(self.cooccurrence, self._columns)
        self._derive_tables()

    def set_subnodes(self, count: int | None) -> None:
        """Run the cell on `count` subnodes in training mode, and interpolate the others.

        Evaluation mode and full rank always use all subnodes. The rank in training is capped at `max(8, count // 3)`.

        Args:
            count: A positive integer, or None for all subnodes. A count of C or more acts as None.

        Raises:
            InputError: If `count` is neither.
        """
        count = len(self.cooccurrence) if count is None else _convert_to_integer("subnodes", count, 1)
        self._quadrature = find_quadrature(self.cooccurrence, count) if count < len(self.cooccurrence) else None
        self._derive_tables()

    @property
    def subnodes(self) -> int | None:
        """The number of subnodes that the cell runs on in training mode, or None if it runs on all."""
        return None if self._quadrature is None or self.rank is None else len(self._quadrature.subnodes)

    @property
    def training_columns(self) -> int:
        """The number of columns of `basis` that training mode uses; 0 at full rank.

        The factored cell reads three rows per column. More rows than subnodes would cost time and barely lower the
        error.
        """
        return min(self._columns, max(_MIN_TRAINING_COLUMNS, self.subnodes // 3)) if self.subnodes else self._columns

    @property
    def columns(self) -> int:
        """The number of columns of `basis` that the current mode uses; 0 at full rank."""
        return self.training_columns if self.training else self._columns

    @property
    def tables(self) -> EncoderTables:
        """The operator's constant tables for the current mode."""
        if self.training:
            return EncoderTables(self._training_bases, self._training_pools)
        return EncoderTables(self._bases, self._pools)

    def forward(self, h0: Tensor, offsets: Tensor | Sequence[int], max_nodes: int) -> tuple[Tensor, Tensor]:
        """Compute the embeddings of N nodes in B images, which are packed without padding.

        Args:
            h0: The initial states [N, H], on the parameters' device. It has their dtype, or under autocast fp32, fp16
                or bf16.
            offsets: An integer tensor or sequence [B + 1] that ascends from 0 to N. Image b has the nodes
                `offsets[b]:offsets[b + 1]`.
            max_nodes: An upper bound on the nodes of one image, which saves reading `offsets` on the host.

        Returns:
            A tuple `(embedding, attention)`. `embedding` [N, H], in the parameters' or the autocast dtype, is the mean
            of the last state over the subnodes. `attention` [N, max_nodes] is fp32 (fp64 for fp64 inputs) and has no
            gradient: `attention[i, k]` is the weight that node i gave the k-th node of its image in the last step.

        Raises:
            InputError: If `h0` or `offsets` has the wrong type, shape, dtype or device, if `max_nodes` exceeds 256 with
                slot attention, or if `offsets` is on the CPU and does not fit N or `max_nodes`.
        """
        check_is_tensor(h0=h0)
        if not isinstance(offsets, Tensor):
            offsets = _convert_to_tensor("offsets", offsets).to(h0.device)
        if not isinstance(max_nodes, int | torch.SymInt):
            max_nodes = _convert_to_integer("max_nodes", max_nodes, 0)
        leaves: list[Tensor] = [h0, self.weight, self.bias, *self.attention.get_parameters(max_nodes)]
        autocast_dtype, tables, rank = get_autocast_dtype(h0), self.tables, self.columns
        dtype = resolve_dtype(leaves[1], autocast_dtype)
        h0_dtypes = FLOAT_DTYPES if resolve_dtype(h0, autocast_dtype) == dtype else (dtype,)
        check_tensor("h0", h0, ("N", self.hidden), h0_dtypes, leaves[1].device)
        offsets = prepare_offsets(offsets, h0, max_nodes, "max_nodes")

        subnode_count = tables.pools.shape[1]
        saved_rows = FactoredStep.SAVED_ELEMENT_RATIO * rank if rank else FullStep.SAVED_ELEMENT_RATIO * subnode_count
        training = requires_gradient(leaves)
        should_save = training and should_save_activations((self.steps - 1) * saved_rows * h0.numel())
        options = self.attention.kind, self.steps, rank, max_nodes, training, should_save
        if should_replay([*leaves, offsets], dtype, saved_rows + subnode_count):
            h0, weight, bias, *scorer = leaves
            arguments = [h0, weight, bias, scorer, offsets, self.cooccurrence, *tables, *options]
            return self._graphs.encode_nodes(EncoderArguments._make(arguments), dtype)
        h0, weight, bias, *scorer, bases = apply_autocast(*leaves, tables.bases)
        results = call_operator(h0, weight, bias, scorer, offsets, self.cooccurrence, bases, tables.pools, *options)
        return results[0], results[1][0].detach()

    def extra_repr(self) -> str:
        """Return the sizes that `repr` shows."""
        sizes = f"classes={len(self.cooccurrence)}, hidden={self.hidden}, steps={self.steps}, rank={self.rank}"
        return sizes + (f", subnodes={self.subnodes}" if self.subnodes else "")

    def _derive_tables(self) -> None:
        """Recompute the non-persistent tables from the buffers, the rank and the subnodes."""
        # Outside inference mode, so that an encoder whose rank was set during evaluation can still be trained.
        with torch.inference_mode(False):
            basis = self.basis[:, : max(1, self._columns)]
            evaluation = training = derive_tables(self.cooccurrence, basis)
            if self.subnodes:
                training = derive_tables(self.cooccurrence, basis[:, : self.training_columns], self._quadrature)
        names = "_bases", "_pools", "_training_bases", "_training_pools"
        for name, table in zip(names, (*evaluation, *training), strict=True):
            self.register_buffer(name, table, persistent=False)
        self._graphs = EncoderGraphs()  # captured graphs read the previous tables

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._derive_tables()  # casting the tables would round them twice, and the pools must stay fp32
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Load `state_dict`, whose basis may have another rank or be missing."""
        stored = state_dict.get(prefix + "basis")
        if stored is not None and stored.dim() == 2 and len(stored) == len(self.basis):
            self.basis = stored.to(self.basis, copy=True)  # its rank may differ
        elif prefix + "cooccurrence" in state_dict:
            self.basis = self.basis[:, :1].clone()  # the other columns depend on the previous M
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self.set_rank(self._rank)
        self.set_subnodes(None if self._quadrature is None else len(self._quadrature.subnodes))
