"""CUDA graph capture and replay, for GPU work that takes longer to launch than to run."""

import gc
import logging
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

MAX_GRAPHS = 64  # per function; further shapes run eagerly
_MEMORY_FRACTION = 1 / 8  # of the device's memory; a pool that has reserved more accepts no further graph
_STREAM_COUNT = 32  # the size of torch's round-robin stream pool
_TOLERANCE = 1e-3  # a replay runs the kernels of the eager call, so only the order of atomic additions can differ

capture_lock = threading.RLock()  # held through warm-up and capture, which change process-wide settings
_stream_owners: "WeakValueDictionary[torch.cuda.Stream, GraphPool]" = WeakValueDictionary()

logger = logging.getLogger("aggnn")


class CaptureError(RuntimeError):
    """A function cannot be replayed as a CUDA graph. It can still be called eagerly."""

    def log_fallback(self) -> None:
        """Log a warning that the caller continues without CUDA graphs."""
        logger.warning("running without CUDA graphs, which is slower: %s", self)


def is_enabled(device: torch.device) -> bool:
    """Return whether work on `device` is replayed as CUDA graphs. AGGNN_CUDA_GRAPHS=0 disables them."""
    return device.type == "cuda" and os.environ.get("AGGNN_CUDA_GRAPHS") != "0"


def is_capturing(device: torch.device) -> bool:
    """Return whether this thread is capturing a graph, or is warming up for a capture of ours."""
    return capture_lock._is_owned() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())  # type: ignore[attr-defined]


def round_to_bucket(count: int, minimum: int) -> int:
    """Round `count` up to a power of two, and to at least `minimum`, so that few graphs serve all sizes."""
    return max(minimum, 1 << (count - 1).bit_length())


class GraphPool:
    """Graphs that never run concurrently, and so share one memory pool and one capture stream.

    They are destroyed together, and no other pool has their stream: destroying a graph frees the stream's cuBLAS
    workspace, which every graph captured on that stream uses (pytorch#193402).
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_full = device, False
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._reserved_bytes = 0

    def _get_stream(self) -> torch.cuda.Stream:
        """Return this pool's capture stream. The first call reserves one that no other pool owns."""
        for stream, owner in _stream_owners.items():
            if owner is self:
                return stream
        for _ in range(_STREAM_COUNT):
            if _stream_owners.setdefault(stream := torch.cuda.Stream(), self) is self:
                return stream
        raise CaptureError(f"{_STREAM_COUNT} other graph pools own all of torch's streams")

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the block on the capture stream, ordered with the work before and after it on the current stream."""
        with torch.cuda.device(self.device):
            stream, current_stream = self._get_stream(), torch.cuda.current_stream()
            stream.wait_stream(current_stream)
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                current_stream.wait_stream(stream)

    def capture_function[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Capture `function` inside `use_stream`. Return the replay function, and its output buffers."""
        graph, pool_id = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        # Destroying an old graph would invalidate the capture. `torch.cuda.graph` is not used because it synchronizes
        # the device and empties the allocator's cache, which costs more than the capture.
        gc_was_enabled, reserved_bytes = gc.isenabled(), torch.cuda.memory_reserved()
        gc.disable()
        try:
            # Under inference mode, the generator would keep tensors that no later capture may write to.
            with torch.inference_mode(False):
                graph.capture_begin(pool_id, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        except torch.OutOfMemoryError:
            raise CaptureError("the GPU ran out of memory during the capture") from None
        finally:
            if gc_was_enabled:
                gc.enable()
        self._graphs.append(graph)
        self._reserved_bytes += torch.cuda.memory_reserved() - reserved_bytes
        self.is_full = self._reserved_bytes > _MEMORY_FRACTION * torch.cuda.get_device_properties().total_memory
        return graph.replay, result


def capture_graph[T](function: Callable[[], T], pool: GraphPool) -> tuple[Callable[[], None], T]:
    """Capture `function`, and compare the first replay with an eager call. The random generators do not advance.

    Returns:
        The replay function, and the result that each replay overwrites. It holds the first replay's values.

    Raises:
        CaptureError: `function` synchronizes with the host, or its replay differs from the eager call.
    """
    device = pool.device

    def fork_generators() -> Any:
        return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")

    # Autocast's cache would give the graph casts that are made, and freed, outside it.
    with capture_lock, torch.autocast(device.type, enabled=False, cache_enabled=False), pool.use_stream():
        with fork_generators():
            function()  # compiles kernels, and lets cuBLAS allocate its workspace
        with fork_generators(), _reject_synchronization(device):
            expected = tree_map_only(Tensor, Tensor.clone, function())
        with fork_generators():
            replay, result = pool.capture_function(function)
        with fork_generators():
            replay()
        try:
            torch.testing.assert_close(result, expected, rtol=_TOLERANCE, atol=_TOLERANCE**2, equal_nan=True)
        except AssertionError as error:
            raise CaptureError(f"a replay differs from the eager call: {' '.join(str(error).split())[:300]}") from None
    return replay, result


@contextmanager
def _reject_synchronization(device: torch.device) -> Iterator[None]:
    """Raise `CaptureError` if this thread synchronizes in the block. In a capture, that would leave CUDA unusable."""
    if device.type != "cuda":
        yield
        return
    previous_mode, thread, locations = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []

    def record_warning(message: Warning | str, category: type, filename: str, line_number: int, *_: object) -> None:
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            locations.append(f"{filename}, line {line_number}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_warning  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if locations:
        raise CaptureError(f"{locations[0]}, synchronizes with the host")


class GraphedFunction[T]:
    """A function of keyword tensors and hashable constants, captured once for each set of shapes and constants.

    The tensors may be on the host. Any other tensor that the function reads must keep its address, and the function
    must have no side effect. A result is valid until the next call. Without CUDA graphs the function is called eagerly.
    """

    def __init__(self, function: Callable[..., T], device: torch.device) -> None:
        self.enabled = is_enabled(device)
        self._function, self._pool = function, GraphPool(device)
        self._graphs: dict[Hashable, tuple[dict[str, Any], Callable[[], None], T]] = {}

    def __call__(self, **arguments: Any) -> T:
        key = tuple([(name, x.shape, x.dtype) if isinstance(x, Tensor) else (name, x) for name, x in arguments.items()])
        graph = self._graphs.get(key) or self._capture_graph(key, arguments)
        if graph is None:
            return self._function(**self._move_to_device(arguments, copy=False))
        inputs, replay, result = graph
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                inputs[name].copy_(value, non_blocking=True)
        replay()
        return result

    def _capture_graph(
        self, key: Hashable, arguments: dict[str, Any]
    ) -> tuple[dict[str, Any], Callable[[], None], T] | None:
        """Capture the graph for `key`. Return its inputs, replay function and result, or None to run eagerly."""
        if not self.enabled or self._pool.is_full or len(self._graphs) >= MAX_GRAPHS:
            return None
        with torch.inference_mode(False):  # later calls write to these, in any mode
            inputs = self._move_to_device(arguments, copy=True)
        try:
            self._graphs[key] = inputs, *capture_graph(lambda: self._function(**inputs), self._pool)
        except CaptureError as error:
            error.log_fallback()
            self.enabled, self._graphs, self._pool = False, {}, GraphPool(self._pool.device)
        return self._graphs.get(key)

    def _move_to_device(self, arguments: dict[str, Any], copy: bool) -> dict[str, Any]:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        return arguments | {name: x.to(self._pool.device, non_blocking=True, copy=copy) for name, x in tensors.items()}
