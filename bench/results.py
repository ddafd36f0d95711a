"""The results of one benchmark run, and their table of speedups."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from cpuinfo import get_cpu_info

from bench.workloads import BASELINE, BASELINE_MODES, Case

RESULTS_DIRECTORY = Path(__file__).parent / "saved"


@dataclass(frozen=True)
class Result:
    case: Case
    implementation: str
    rank: int | None
    seconds: float  # the median of the rounds
    peak_bytes: int
    subnodes: int | None = None

    @property
    def label(self) -> str:
        approximations = (self.rank and f"rank {self.rank}", self.subnodes and f"{self.subnodes} subnodes")
        return ", ".join(filter(None, (self.implementation, *approximations)))


@dataclass
class Run:
    hardware: str
    software: str
    results: list[Result]

    def compute_speedup(self, result: Result, baseline: str) -> float | None:
        """Return the speedup of `result` over `baseline` in the same case, or None if that was not timed."""
        names = BASELINE_MODES if baseline == BASELINE else [baseline]
        others = [x for x in self.results if x.case == result.case and x.implementation in names]
        if baseline == BASELINE:  # compare equal approximations
            others = [x for x in others if (x.rank, x.subnodes) == (result.rank, result.subnodes)]
        return min((other.seconds / result.seconds for other in others), default=None)

    def format_table(self) -> str:
        rows = []
        for result in self.results:
            *speedups, gemm = (self.compute_speedup(result, name) for name in ("eager", "compiled", BASELINE, "gemm"))
            ratios = (f"{ratio:.2f}" if ratio else "" for ratio in (*speedups, gemm and 1 / gemm))
            milliseconds = f"{1e3 * result.seconds:.{0 if result.seconds > 0.1 else 3}f}"
            rows.append(
                [describe_case(result.case), result.label, milliseconds, *ratios, f"{result.peak_bytes / 1e6:.0f}"]
            )
        header = ["case", "implementation", "ms", "x eager", "x compiled", f"x {BASELINE}", "time / gemm", "peak MB"]
        return format_markdown_table(header, rows)


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{get_cpu_info()['brand_raw']} ({instructions}, threads: {torch.get_num_threads()})"


def describe_case(case: Case) -> str:
    passes = "forward + backward" if case.backward else "forward"
    width = "" if case.operator == "head" else f" H={case.hidden}"
    return f"{case.operator} {case.shape}{width} {case.dtype}, {passes}" + ", CUDA graph" * case.graph


def format_markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Return a Markdown table whose columns are also aligned as plain text."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
