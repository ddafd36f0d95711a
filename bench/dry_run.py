"""The Triton backend without a GPU: it allocates meta tensors and records launches, and no kernel runs."""

import re
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from aggnn.kernels.launch import COMPILE_OPTIONS
from aggnn.ops import registration
from aggnn.ops.backends.base import Backend
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.triton_backend import TritonBackend


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    config: dict[str, int]


class Resources(NamedTuple):
    shared_bytes: int  # bytes
    registers: int
    spilled_bytes: int  # bytes of stack


def _create_tensor_stub(x: torch.Tensor) -> SimpleNamespace:
    """Return a stub with the dtype and alignment of `x`. A reference to `x` would keep its memory counted."""
    address = x.storage_offset() * x.element_size()
    return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: address)


class RecordingBackend(TritonBackend):
    """Records each launch in `launches` instead of running it."""

    def __init__(self, capability: tuple[int, int]) -> None:
        super().__init__(capability)
        self.launches: list[Launch] = []

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **config: int) -> None:
        stubs = (_create_tensor_stub(x) if isinstance(x, torch.Tensor) else x for x in arguments)
        self.launches.append(Launch(kernel, tuple(stubs), config))


class ResourceCounter(TorchDispatchMode):
    """Counts PyTorch's kernel launches and the peak bytes of live meta tensors, also inside aggnn's operators."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[str] = []
        self.peak_bytes = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **keywords or {})
        if not op.is_view and "empty" not in op.name() and "_view" not in op.name():
            self.launches.append(op.name())
        if not any(value.alias_info for value in op._schema.returns):  # neither a view nor in place
            self._live.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._live))
        return result


@contextmanager
def enter_dry_run(backend: Backend) -> Iterator[None]:
    """Create new tensors on the meta device, and run the operators on them with `backend`."""
    with (
        torch.device("meta"),
        force_backend(backend),
        mock.patch.object(registration, "needs_dispatcher", lambda _: False),
    ):
        yield


def compile_launch(launch: Launch, capability: tuple[int, int]) -> Any:
    """Compile `launch` for `capability` through Triton's launcher, so that specialization and caching are the real
    ones.
    """
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    fake_driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    with mock.patch.object(type(driver), "active", fake_driver):
        return launch.kernel.run(*launch.arguments, grid=None, warmup=True, **launch.config, **COMPILE_OPTIONS)


def get_resources(compiled: Any) -> Resources:
    """Return the shared memory, registers and stack of a `compiled` kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Resources(compiled.metadata.shared, registers, stack)
