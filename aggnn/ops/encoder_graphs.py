"""CUDA graph replay of the encoder's eager calls. On a small batch, the launches take longer than the kernels.

The batch is padded to a size bucket, whose graphs read the parameters in place. A call that cannot be replayed runs on
the same padded batch, so that its results are bitwise identical.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from aggnn.ops.backends.base import Backend, allows_tf32, round_up
from aggnn.ops.backends.dispatch import select_backend
from aggnn.ops.encode import EncoderArguments, check_arguments, run_backward, run_forward
from aggnn.ops.registration import needs_dispatcher, reject_second_derivative
from aggnn.runtime import cuda_graphs
from aggnn.runtime.cuda_graphs import CaptureError, GraphPool, capture_graph, is_capturing, is_enabled

_MAX_STEP_ELEMENTS = 2**27  # above this, the kernels take longer than their launches
_MIN_NODE_STEP, _BUCKETS_PER_DOUBLING = 8, 16
_MIN_WIDTH = 32  # of the attention. The padding nodes form one image, so a bucket's step is at most this
_MAX_SEEN_KEYS = 1024
_ALIGNMENT = 8  # elements; 16 bytes in half precision


def should_replay(tensors: Sequence[Tensor], dtype: torch.dtype, rows_per_node: int) -> bool:
    """Return whether to replay a call on `tensors`, h0 first, whose steps write `rows_per_node` rows of width H."""
    if needs_dispatcher(tensors) or dtype == torch.float64 or not is_enabled(tensors[0].device):
        return False
    return 0 < tensors[0].numel() * rows_per_node <= _MAX_STEP_ELEMENTS


class _Bucket(NamedTuple):
    """The padded sizes of a batch. All batches in one bucket share their graphs."""

    node_count: int
    offset_count: int
    max_nodes: int

    @classmethod
    def from_arguments(cls, arguments: EncoderArguments) -> Self:
        node_count = arguments.h0.shape[0]
        step = min(max((1 << node_count.bit_length() - 1) // _BUCKETS_PER_DOUBLING, _MIN_NODE_STEP), _MIN_WIDTH)
        max_nodes = cuda_graphs.round_to_bucket(int(arguments.max_nodes), _MIN_WIDTH)
        return cls(round_up(node_count, step), arguments.offsets.shape[0] + (node_count % step > 0), max_nodes)


class _PaddedCall:
    """Runs forward and backward on the buffers of one bucket by launching the kernels."""

    def __init__(self, backend: Backend, arguments: EncoderArguments, dtype: torch.dtype, bucket: _Bucket) -> None:
        self.backend, self.dtype, self.bucket = backend, dtype, bucket
        with torch.inference_mode(False):  # later calls write to these, in any mode
            self.h0 = arguments.h0.new_empty(bucket.node_count, arguments.h0.shape[1], dtype=dtype)
            self.offsets, self.d_embedding = arguments.offsets.new_empty(bucket.offset_count), torch.empty_like(self.h0)
        # All gradients share one buffer, so that a single copy moves them out of the graph's memory pool.
        self.layout: list[tuple[torch.Size, tuple[int, ...], int]] = []
        self.gradient_size = 0
        for x in self.h0, arguments.weight, arguments.bias, *arguments.scorer:
            self.layout.append((x.shape, (x.shape[-1], 1)[-x.dim() :], self.gradient_size))
            self.gradient_size += round_up(x.numel(), _ALIGNMENT)

    def load_inputs(self, arguments: EncoderArguments) -> None:
        """Copy h0 and the offsets of `arguments` into the padded buffers."""
        h0, offsets = arguments.h0.contiguous(), arguments.offsets.contiguous()
        self.backend.pad_batch(h0, self.h0, offsets, self.offsets, int(arguments.max_nodes))

    def forward(self, arguments: EncoderArguments) -> tuple[Tensor, Tensor]:
        """Return the padded embedding and attention."""
        tensors = arguments.weight, arguments.bias, arguments.bases, *arguments.scorer
        weight, bias, bases, *scorer = [x.detach().to(self.dtype).contiguous() for x in tensors]
        padded = arguments._replace(h0=self.h0, offsets=self.offsets, max_nodes=self.bucket.max_nodes)
        padded = padded._replace(weight=weight, bias=bias, bases=bases, scorer=scorer)
        embedding, *results = run_forward(self.backend, *padded)
        self.saved = padded, results
        return embedding, results[0][0]

    def backward(self) -> Tensor:
        """Return the flat buffer of gradients, computed from `self.d_embedding`. `self.layout` locates each one."""
        gradients = self.h0.new_empty(self.gradient_size)
        run_backward(self.backend, *self.saved, self.d_embedding, [gradients.as_strided(*x) for x in self.layout])
        return gradients


@dataclass
class _Pool:
    """The graphs of one stream, which share their memory."""

    graphs: GraphPool
    owner: object = None  # identifies the forward call whose activations the shared memory holds


class _CapturedCall(_PaddedCall):
    """Runs forward and backward on the buffers of one bucket by replaying graphs."""

    def capture_graphs(self, arguments: EncoderArguments, pool: _Pool) -> None:
        """Capture the forward of `arguments` in `pool`, and in training also the backward."""
        self.pool, pool.owner, launch_forward, launch_backward = pool, None, super().forward, super().backward
        self.load_inputs(arguments)
        self._replay_forward, self._outputs = capture_graph(lambda: launch_forward(arguments), pool.graphs)
        if arguments.training:
            self.d_embedding.copy_(self._outputs[0])

            def launch_and_split() -> tuple[Tensor, ...]:
                self._gradients = launch_backward()
                return tuple(self._gradients.as_strided(*x) for x in self.layout)  # the gaps are uninitialized

            self._replay_backward, _ = capture_graph(launch_and_split, pool.graphs)
        del self.saved  # so that the next bucket reuses the memory

    def forward(self, arguments: EncoderArguments) -> tuple[Tensor, Tensor]:
        self._replay_forward()
        return self._outputs

    def backward(self) -> Tensor:
        self._replay_backward()
        return self._gradients


@dataclass(eq=False)
class EncoderGraphs:
    """The CUDA graphs of one encoder. Copying or pickling it gives an empty instance."""

    _calls: dict[Hashable, _CapturedCall] = field(default_factory=dict)
    _pools: dict[Hashable, _Pool] = field(default_factory=dict)  # by stream, since streams run concurrently
    _seen_keys: set[Hashable] = field(default_factory=set)
    _has_failed: bool = False
    lock: Any = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def encode_nodes(self, arguments: EncoderArguments, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the outputs of `GraphEncoder.forward`, computed in `dtype`. `arguments` are not yet cast to it."""
        check_arguments(arguments)
        if not arguments.training:
            return self.run_forward(arguments, dtype)[2:]
        leaves = arguments.h0, arguments.weight, arguments.bias, *arguments.scorer
        outputs: tuple[Tensor, Tensor] = _ReplayFunction.apply(self, arguments, dtype, *leaves)
        return outputs

    def run_forward(
        self, arguments: EncoderArguments, dtype: torch.dtype
    ) -> tuple[_PaddedCall, object, Tensor, Tensor]:
        """Return the call that holds the activations, a token for `_Pool.owner`, the embedding and the attention."""
        node_count, token = arguments.h0.shape[0], object()
        with self.lock, torch.cuda.device(arguments.h0.get_device()), torch._C._DisableAutocast():
            call = self._find_call(arguments, dtype)
            call.load_inputs(arguments)
            embedding, attention = call.forward(arguments)
            if isinstance(call, _CapturedCall):
                call.pool.owner = token
            return call, token, embedding[:node_count].clone(), attention[:node_count, : arguments.max_nodes].clone()

    def _find_call(self, arguments: EncoderArguments, dtype: torch.dtype) -> _PaddedCall:
        """Return the captured call for `arguments`, after a capture if one is due, or else an uncaptured call."""
        device, bucket = arguments.h0.device, _Bucket.from_arguments(arguments)
        backend = select_backend(device, dtype)
        if self._has_failed or is_capturing(device):
            return _PaddedCall(backend, arguments, dtype, bucket)
        stream = device, torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
        tensors = arguments.weight, arguments.bias, *arguments.scorer, arguments.cooccurrence, arguments.bases
        addresses = [(x.data_ptr(), x.dtype, x.stride()) for x in tensors]
        options = arguments.steps, arguments.rank, arguments.training, dtype, allows_tf32(dtype)
        key = backend, stream, bucket, *options, *addresses
        if key in self._calls:
            return self._calls[key]

        # A capture takes as long as ten calls, so it is deferred until the key repeats.
        pool = self._pools.setdefault(stream, _Pool(GraphPool(device)))
        has_capacity = len(self._calls) < cuda_graphs.MAX_GRAPHS and not pool.graphs.is_full
        if key in self._seen_keys and has_capacity and _is_only_thread():
            try:
                (call := _CapturedCall(backend, arguments, dtype, bucket)).capture_graphs(arguments, pool)
                return self._calls.setdefault(key, call)
            except CaptureError as error:
                error.log_fallback()
                self._has_failed, self._calls, self._pools = True, {}, {}
        if len(self._seen_keys) >= _MAX_SEEN_KEYS:
            self._seen_keys.clear()
        self._seen_keys.add(key)
        return _PaddedCall(backend, arguments, dtype, bucket)


def _is_only_thread() -> bool:
    """Return whether no other non-daemon thread is alive.

    During a capture, another thread's device synchronization or random number generation would raise an error. Daemon
    threads, such as those of a DataLoader, a progress bar or a notebook, do neither.
    """
    return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())


class _ReplayFunction(torch.autograd.Function):
    """The autograd function of a replayed call. Backward repeats the forward if its activations are stale."""

    @staticmethod
    def forward(
        ctx: Any, graphs: EncoderGraphs, arguments: EncoderArguments, dtype: torch.dtype, *leaves: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.call, ctx.token, embedding, attention = graphs.run_forward(arguments, dtype)
        ctx.graphs, ctx.dtype, ctx.constants = graphs, dtype, arguments[5:]
        # Only inputs are saved: activation checkpointing requires the same tensors from a launch and from a replay.
        ctx.save_for_backward(arguments.offsets, *leaves)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(attention)
        return embedding, attention

    @staticmethod
    def backward(ctx: Any, d_embedding: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        offsets, h0, weight, bias, *scorer = saved = ctx.saved_tensors
        d_embedding = torch.zeros_like(h0) if d_embedding is None else d_embedding
        graphs, call, ctx.call = ctx.graphs, ctx.call, None
        create_graph = torch.is_grad_enabled()
        with graphs.lock, torch._C._DisableAutocast(), torch.set_grad_enabled(False):
            is_stale = isinstance(call, _CapturedCall) and (call.pool.owner is not ctx.token or is_capturing(h0.device))
            if call is None or is_stale:  # a second backward, or another call has overwritten the activations
                arguments = EncoderArguments(h0, weight, bias, scorer, offsets, *ctx.constants)
                call = graphs.run_forward(arguments, ctx.dtype)[0]
            call.backend.pad_batch(d_embedding.contiguous(), call.d_embedding, None, None, 0)
            buffer = call.backward().to(weight.dtype, copy=isinstance(call, _CapturedCall))
            gradients = [buffer[: h0.numel()].view(h0.shape), *[buffer.as_strided(*x) for x in call.layout[1:]]]
        if create_graph:
            gradients = _FirstDerivative.apply(gradients, *saved, d_embedding)
        return None, None, None, *gradients


class _FirstDerivative(torch.autograd.Function):
    """Returns `gradients`, computed from `inputs` outside autograd, as tensors that raise if differentiated."""

    backward = staticmethod(reject_second_derivative)

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in gradients)
