"""Write the tables and the plot of docs/performance.md from the runs in bench/saved: `python -m bench.report`."""

import re
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from bench.results import RESULTS_DIRECTORY, Result, Run, describe_case, format_markdown_table
from bench.workloads import BASELINE, FACTORED, UNFACTORED, Case

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
PLOT_PATH = PAGE_PATH.with_suffix(".png")


def plot_speedups(runs: list[Run]) -> Figure:
    """Plot the encoder's speedup over `eager`, forward and backward, at the paper's batch size and width."""

    def is_shown(result: Result) -> bool:
        case = result.case
        is_headline = case == Case("encoder", "8x25", case.dtype, backward=True)
        return is_headline and result.implementation not in ("eager", "gemm")

    shown = [list(filter(is_shown, run.results)) for run in runs]
    heights = [4 + len(results) for results in shown]
    figure = Figure(figsize=(9, 0.28 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, height_ratios=heights)[:, 0]
    for panel, run, results in zip(panels, runs, shown, strict=True):
        ratios = {x: ratio for x in results if (ratio := run.compute_speedup(x, "eager"))}
        colors = ["tab:gray" if x.implementation in (*UNFACTORED, *FACTORED) else "tab:blue" for x in ratios]
        bars = panel.barh([f"{x.label}, {x.case.dtype}" for x in ratios], list(ratios.values()), color=colors)
        panel.bar_label(bars, fmt="%.1fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=run.hardware, xlabel="speedup over eager")
        panel.margins(x=0.12)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def format_summary(run: Run) -> str:
    """Return the table of the fused backends, forward and backward."""
    rows = []
    for result in run.results:
        if result.case.backward and result.implementation not in (*UNFACTORED, *FACTORED, "reference"):
            ratios = (
                f"{ratio:.1f}" if (ratio := run.compute_speedup(result, name)) else "" for name in ("eager", BASELINE)
            )
            case = describe_case(result.case).replace(", forward + backward", "")
            rows.append([case, result.label, f"{1e3 * result.seconds:.4g}", *ratios])
    return format_markdown_table(["case", "backend", "ms", "speedup over `eager`", "speedup over the baseline"], rows)


def replace_section(page: str, name: str, text: str) -> str:
    """Replace the part of `page` between the markers of `name` with `text`."""
    page, match_count = re.subn(
        f"(<!-- {name} -->).*(<!-- /{name} -->)", lambda m: f"{m[1]}\n{text}\n{m[2]}", page, flags=re.S
    )
    if not match_count:
        raise SystemExit(f"{PAGE_PATH} lacks the markers <!-- {name} --> and <!-- /{name} -->")
    return page


def main() -> None:
    runs = [msgspec.json.decode(path.read_bytes(), type=Run) for path in sorted(RESULTS_DIRECTORY.glob("*.json"))]
    if not runs:
        raise SystemExit(f"{RESULTS_DIRECTORY} holds no results: run `pytest bench/ --save NAME` first")
    measured = "\n\n".join(f"### {run.hardware}, {run.software}\n\n{format_summary(run)}" for run in runs)
    PAGE_PATH.write_text(replace_section(PAGE_PATH.read_text(), "measured", measured))
    plot_speedups(runs).savefig(PLOT_PATH, dpi=100)


if __name__ == "__main__":
    main()
