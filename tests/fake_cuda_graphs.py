"""A fake of CUDA graphs for the CPU. Operators are recorded once, and replayed without the Python code between them.

Addresses and shapes are fixed as on a GPU: a value read on the host, or a tensor whose storage was replaced, is stale.
The graphs of one pool also alias their memory: a replay overwrites the results of the others.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aggnn.runtime import cuda_graphs

_SYNCHRONIZING_TAGS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


def list_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    """Records every operator call in `calls`, and fails on one that would synchronize a GPU with the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        with self:  # in inference mode, composite operators such as `reshape` are not yet decomposed, and may copy
            if (result := op.decompose(*arguments, **keywords or {})) is not NotImplemented:
                return result
        if op is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "a mask synchronizes"
        else:
            assert not any(tag in op.tags for tag in _SYNCHRONIZING_TAGS), f"{op} synchronizes with the host"
        assert op is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        result = op(*arguments, **keywords or {})
        if not op.is_view:
            self.calls.append((op, arguments, keywords or {}, result))
        return result


def _capture_on_cpu(pool, function):
    """Record `function` as `GraphPool.capture_function` would. Return the replay function and the result."""
    with _Recorder() as recorder:
        result = function()
    calls = tree_map_only(torch.Tensor, torch.Tensor.detach, recorder.calls)
    allocations = []
    for _, arguments, keywords, outputs in calls:
        input_addresses = {x.untyped_storage().data_ptr() for x in list_tensors((arguments, keywords))}
        allocations += [x for x in list_tensors(outputs) if x.untyped_storage().data_ptr() not in input_addresses]
    graphs = vars(pool).setdefault("recorded_allocations", [])
    graphs.append(allocations)

    def overwrite_tensors(tensors):
        for x in tensors:
            x.fill_(torch.nan if x.is_floating_point() else 0)

    def replay_calls():
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, arguments, keywords, outputs in calls:
                for old, new in zip(list_tensors(outputs), list_tensors(op(*arguments, **keywords)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            for other in graphs:
                if other is not allocations:
                    overwrite_tensors(other)

    with torch.inference_mode():
        overwrite_tensors(allocations)  # a capture computes nothing
    return replay_calls, result


def patch_cuda_graphs(monkeypatch):
    """Enable graphs on every device, and return a list that gains an entry for each capture. A GPU uses real graphs."""
    captures, capture_on_gpu, use_stream = [], cuda_graphs.GraphPool.capture_function, cuda_graphs.GraphPool.use_stream

    def capture_on_any_device(pool, function):
        captures.append(pool.device)
        return (capture_on_gpu if pool.device.type == "cuda" else _capture_on_cpu)(pool, function)

    monkeypatch.setattr(cuda_graphs, "is_enabled", lambda device: True)
    monkeypatch.setattr(cuda_graphs.GraphPool, "capture_function", capture_on_any_device)
    monkeypatch.setattr(
        cuda_graphs.GraphPool,
        "use_stream",
        lambda pool: use_stream(pool) if pool.device.type == "cuda" else nullcontext(),
    )
    return captures
