"""Construction of modules whose weights are about to be overwritten."""

from typing import Any

from torch.overrides import TorchFunctionMode


class SkipInitMode(TorchFunctionMode):
    """A context in which random initializers do nothing. They would take half a second for a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})
