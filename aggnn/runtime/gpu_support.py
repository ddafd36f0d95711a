"""Diagnosis of a GPU that PyTorch detects but cannot use."""

import re
import warnings

import torch

_REINSTALL_ADVICE = "install a PyTorch that is built for an older CUDA (see pytorch.org)"


def diagnose_gpu(index: int) -> str | None:
    """Return one line with the reason why the GPU `index` is unusable and the fix, or None if it is usable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the same conditions at length, and continues
        if index >= torch.cuda.device_count():
            return f"PyTorch detects {torch.cuda.device_count()} GPUs; see `aggnn info`"
        # The device count comes from NVML, which works even if CUDA cannot initialize.
        if not torch.cuda.is_available():
            return (
                f"CUDA cannot initialize, probably because the NVIDIA driver is too old for this PyTorch, which needs "
                f"one for CUDA {torch.version.cuda}; update the driver, or {_REINSTALL_ADVICE}"
            )
        major, minor = capability = torch.cuda.get_device_capability(index)
        architectures = re.findall(r"_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        if capability < (minimum := min(((int(a), int(b)) for a, b in architectures), default=capability)):
            return (
                f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this PyTorch "
                f"needs at least {minimum[0]}.{minimum[1]}; {_REINSTALL_ADVICE}"
            )
    return None
