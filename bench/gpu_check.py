"""Correctness and speed on a GPU in under ten minutes, without data or a network: `make gpu-check`.

Each step is a subprocess with its own timeout, so a failure or a hang does not stop the others. Without a GPU the same
steps run on the CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from aggnn.ops.backends.registry import list_backend_names
from aggnn.runtime.device_config import DeviceConfig
from bench.results import describe_hardware, format_markdown_table

ROOT = Path(__file__).parents[1]
TOTAL_TIMEOUT = 560  # seconds, for all steps
_GRACE_PERIOD = 5  # seconds between SIGINT and SIGKILL, in which a step prints its partial results
_MAX_OUTPUT_LINES = 40  # per step in the report


class Step(NamedTuple):
    name: str
    weight: float  # relative to the later steps, in dividing the remaining time
    arguments: list[str]  # of `python -m`


class StepResult(NamedTuple):
    step: Step
    status: str
    seconds: float
    output: str


def create_steps(device: torch.device, work_directory: Path) -> list[Step]:
    pytest = ["pytest", "-q", "--tb=line", "--disable-warnings", "-p", "no:cacheprovider"]
    # Kernel compilation dominates the contract tests, so they run in parallel.
    contract = [*pytest, "-n", str(min(8, os.cpu_count() or 1)), "tests/ops/test_contract.py", "-k"]
    graphs = [
        "tests/runtime",
        "tests/ops/test_gpu.py",
        "tests/ops/test_encoder_graphs.py",
        "tests/training/test_graphed_step.py",
    ]
    graphs += ["-k", "not two_to_the_31"]
    return [
        Step("Backend self-tests", 4, ["aggnn", "info"]),
        *(
            Step(f"Contract tests on {name}", 2, [*contract, f"{name}-{device.type}"])
            for name in list_backend_names(device)
        ),
        Step("CUDA graphs", 2, [*pytest, *graphs]),
        Step("Demo training", 2, ["aggnn", "demo", "--out", str(work_directory / "demo")]),
        Step("Training benchmark", 1.5, [*pytest, "bench/test_pipeline.py", "-m", "headline"]),
        Step("Operator benchmark", 4, [*pytest, "bench/test_operators.py", "-m", "headline"]),
    ]


def run_step(step: Step, timeout: float, work_directory: Path) -> StepResult:
    start, status = time.monotonic(), None
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "AGGNN_CACHE": str(work_directory / "cache")}
    if "-n" in step.arguments:
        environment["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-m", *step.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            process.wait(max(0, timeout - _GRACE_PERIOD))
        except subprocess.TimeoutExpired:
            status = "timeout"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_PERIOD)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().replace(str(work_directory), "WORK_DIRECTORY").replace(f"{ROOT}{os.sep}", "")
    # pytest exits with 5 if it collects no test, as for an unavailable backend. The first step prints the reason.
    is_unavailable = step.arguments[0] == "pytest" and process.wait() == 5
    status = status or ("unavailable" if is_unavailable else "FAILED" if process.wait() else "passed")
    return StepResult(step, status, time.monotonic() - start, output)


def run_steps(steps: list[Step], timeout: float, work_directory: Path) -> list[StepResult]:
    deadline, results = time.monotonic() + timeout, []
    for index, step in enumerate(steps):
        fraction = step.weight / sum(later.weight for later in steps[index:])
        results.append(run_step(step, fraction * (deadline - time.monotonic()), work_directory))
        print(f"{step.name}: {results[-1].status} ({results[-1].seconds:.0f} s)", flush=True)
    return results


def format_report(title: str, results: list[StepResult]) -> str:
    rows = [[x.step.name, x.status, f"{x.seconds:.0f}"] for x in results]
    parts = [f"# {title}", format_markdown_table(["step", "result", "seconds"], rows)]
    for result in results:
        lines = result.output.strip().splitlines()
        table = [line for line in lines if line.startswith("| ")]
        parts += [f"## {result.step.name}", *["\n".join(table)] * bool(table)]
        if not table or result.status != "passed":
            parts.append("\n".join(["```text", *lines[-_MAX_OUTPUT_LINES:], "```"]))
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check.md", help="the report to write")
    report_path, device = parser.parse_args().out, DeviceConfig.from_options().device
    report_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work_directory:
        results = run_steps(create_steps(device, Path(work_directory)), TOTAL_TIMEOUT, Path(work_directory))
    report_path.write_text(format_report(f"Check on {describe_hardware(device)}, torch {torch.__version__}", results))
    print(f"The report is in {report_path}")
    sys.exit(any(result.status in ("FAILED", "timeout") for result in results))


if __name__ == "__main__":
    main()
