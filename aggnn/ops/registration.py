"""Support for registering the operators with `torch.library`, and the call routes that it does not provide.

Each operator's module calls `define`, `impl`, `register_fake` and `register_autograd` itself. `custom_op` is not used:
its first call imports `torch._dynamo` and Triton, which takes 1.9 s.

`values` are an operator's positional arguments: tensors and lists of tensors, and in a forward operator then constants.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_not
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_unflatten

from aggnn.ops.backends.base import Backend
from aggnn.ops.backends.dispatch import select_backend

LIBRARY = torch.library.Library("aggnn", "DEF")
# An autograd function must be applied before the transforms of torch.func have entered the operator.
TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
META_BACKEND = Backend()
# To find its caller, `register_fake` scans `sys.modules` once for each calling file, which adds 2 ms to the import.
register_fake = partial(torch.library.register_fake, _stacklevel=0)

_FORWARD_MODE_MESSAGE = "aggnn's operators have no forward-mode derivative: use torch.autograd.grad or torch.func.grad"
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_is_not_none = partial(is_not, None)
_PLACEHOLDER = torch.empty(0)  # replaces the tensors in `ctx.inputs`, since only `save_for_backward` may hold them


def run_on_backend(function: Callable[..., list[Tensor]], backend: Backend, *values: Any) -> list[Tensor]:
    """Return `function(backend, *values)`, with contiguous tensors and without autocast.

    With `META_BACKEND`, this is the operator's fake kernel: it allocates the outputs and computes nothing.
    """
    with torch._C._DisableAutocast():
        return function(backend, *_map_tensors(Tensor.contiguous, values))


def run_on_device(function: Callable[..., list[Tensor]], *values: Any) -> list[Tensor]:
    """Run `function` on the backend for the device and dtype of `values[0]`, or on `META_BACKEND` if that is empty."""
    first = values[0]
    backend = select_backend(first.device, first.dtype)
    with torch.cuda.device(first.get_device() if first.is_cuda else -1):
        return run_on_backend(function, backend if first.numel() else META_BACKEND, *values)


def save_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor], differentiable_count: int) -> None:
    """Save `inputs`, and the non-differentiable tensors that follow the first `differentiable_count` of `output`."""
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[differentiable_count:])
    ctx.save_for_backward(*_list_tensors(inputs), *output[differentiable_count:])
    ctx.inputs = _map_tensors(lambda _: _PLACEHOLDER, inputs)


def load_context(ctx: Any) -> list[Any]:
    """Return the inputs that `save_context` saved, followed by the list of saved outputs."""
    saved = iter(ctx.saved_tensors)
    return [*_map_tensors(lambda _: next(saved), ctx.inputs), list(saved)]


def reject_second_derivative(ctx: Any, *d_outputs: Any) -> NoReturn:
    """Raise `NotImplementedError`. This is the autograd formula of every backward operator."""
    raise NotImplementedError("aggnn's operators have first derivatives only")


def requires_gradient(tensors: Sequence[Tensor]) -> bool:
    """Return whether backward may follow a call on `tensors`. Under `vmap`, their `requires_grad` is not reliable."""
    return torch.is_grad_enabled() and (
        any(x.requires_grad for x in tensors) or torch._C._are_functorch_transforms_active()
    )


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Return whether a tracer, a function transform or a tensor subclass has to intercept a call on `tensors`."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or tensors[0].is_meta
    )


@dataclass(eq=False)
class OperatorCaller:
    """Calls the registered operator `aggnn::name`, and adds what `torch.library` lacks.

    * A plain eager call bypasses the dispatcher, whose Python wrappers add 0.15 ms to forward and backward.
    * `torch.func` gets an autograd function, since it rejects the one that `register_autograd` generates.
    * Forward mode raises an error. The generated autograd kernel would drop the tangents and return zero.
    * The FLOP formula goes to each active `FlopCounterMode`. Importing the global registry imports Triton (0.15 s).

    `kernel`, `backward` and `setup_context` are the functions that were passed to `impl` and `register_autograd`.
    `count_flops` returns the FLOPs of the matmuls for the operator's arguments.
    """

    name: str
    kernel: Callable[..., list[Tensor]]
    count_flops: Callable[..., int]
    backward: Callable[..., Sequence[Any]] = reject_second_derivative
    setup_context: Callable[..., None] = lambda *_: None

    def __post_init__(self) -> None:
        self.overload: Any = getattr(torch.ops.aggnn, self.name).default
        self._autograd_kernel: Any = torch.library.get_kernel(self.overload, "AutogradCPU")
        for key in "AutogradCPU", "AutogradCUDA":
            LIBRARY.impl(self.name, self._reject_tangents, key, with_keyset=True)
        LIBRARY.impl(self.name, self._apply_transforms, TRANSFORM_KEY)

    def __call__(self, *values: Any) -> Sequence[Tensor]:
        if torch.compiler.is_compiling():
            return self.overload(*values)
        if not needs_dispatcher(tensors := _list_tensors(values)):
            if not torch.is_grad_enabled():
                return self.kernel(*values)
            if self.backward is not reject_second_derivative:
                return _EagerFunction.apply(self, values, *tensors)
        for mode in _get_current_dispatch_mode_stack():
            formulas = getattr(getattr(mode, "counter", None), "flop_registry", {})
            formulas.setdefault(self.overload.overloadpacket, lambda *x, **_: self.count_flops(*x))
        return self.overload(*values)

    def _reject_tangents(self, keyset: Any, *values: Any) -> Any:
        if any(forward_ad.unpack_dual(x).tangent is not None for x in _list_tensors(values)):
            raise NotImplementedError(_FORWARD_MODE_MESSAGE)
        return self._autograd_kernel.call_boxed(keyset, *values)

    def _apply_transforms(self, *values: Any) -> list[Tensor]:
        leaves, structure = tree_flatten(values)
        return list(_TransformFunction.apply(self, partial(tree_unflatten, treespec=structure), *leaves))


class _EagerFunction(torch.autograd.Function):
    """The autograd function of an eager call. A separate `setup_context` would add 25 microseconds to each call."""

    @staticmethod
    def forward(ctx: Any, caller: OperatorCaller, values: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.caller = caller
        caller.setup_context(ctx, values, output := caller.kernel(*values))
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = ctx.caller.backward(ctx, list(d_outputs))  # autograd ignores the trailing None of each constant
        return None, None, *[x for value in gradients for x in (value if type(value) is list else (value,))]


class _TransformFunction(torch.autograd.Function):
    """The autograd function under `torch.func`. `unflatten` rebuilds the operator's arguments from `leaves`."""

    @staticmethod
    def forward(caller: OperatorCaller, unflatten: Callable[..., Any], *leaves: Any) -> tuple[Tensor, ...]:
        return tuple(caller.overload(*unflatten(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.caller, unflatten, *leaves = inputs
        ctx.caller.setup_context(ctx, unflatten(leaves), list(output))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        # The function that `torch.func.vjp` returns runs after its transform, whose wrappers then have no storage.
        saved = map(torch._C._functorch.unwrap_if_dead, ctx.saved_tensors)
        return _EagerFunction.backward(SimpleNamespace(saved_tensors=saved, **vars(ctx)), *d_outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(_FORWARD_MODE_MESSAGE)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        """Call the operator once for each sample, and stack the outputs. One call on a packed batch is faster."""
        samples = (
            [x if dim is None else x.select(dim, index) for x, dim in zip(inputs, in_dims, strict=True)]
            for index in range(info.batch_size)
        )
        outputs = [_TransformFunction.apply(*sample) for sample in samples]
        return tuple(map(torch.stack, zip(*outputs, strict=True))), 0


def _list_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Return the tensors of `values` in order. `tree_leaves` takes four times as long to flatten them."""
    tensors: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) is list:
            tensors += filter(_is_not_none, value)
    return tensors


def _map_tensors(function: Callable[[Tensor], Tensor], values: Sequence[Any]) -> list[Any]:
    return [
        function(x) if isinstance(x, Tensor) else _map_tensors(function, x) if type(x) is list else x for x in values
    ]
