"""`aggnn info`."""

from importlib.metadata import version

from aggnn.cli.printing import console
from aggnn.errors import InputError


def check_backends() -> None:
    """List the devices, and test their backends.

    Each backend is compared with float64. The one that aggnn selects is marked `(default)`, and an unavailable one is
    listed with the reason. The exit status is 1 if a test fails.
    """
    from aggnn.ops.self_test.diagnostics import check_all_backends

    console.print(f"aggnn {version('aggnn')}, torch {version('torch')}")
    for device in (devices := check_all_backends()):
        console.print(f"\n{device.device}: {device.description}")
        for backend in device.backends:
            errors = ", ".join(f"{dtype} {result.error:.0e}" for dtype, result in backend.results.items())
            status = "; ".join(filter(None, ["ok", backend.detail, f"error against float64: {errors}"]))
            if backend.reason or backend.failures:
                status = f"unavailable: {backend.reason}" if backend.reason else "WRONG: " + "; ".join(backend.failures)
            console.print(f"  {backend.name + ' (default)' * (backend.name == device.default):<20}{status}")
    if any(backend.failures for device in devices for backend in device.backends):
        raise InputError("a backend failed its self-test; select another with AGGNN_BACKEND")
    if not any(device.default for device in devices):
        raise InputError("AGGNN_BACKEND names no backend that runs here; select one from the list above, or unset it")
