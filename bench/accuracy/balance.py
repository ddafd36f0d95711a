"""Plot PredCls R@50 against mR@50 for several values of `--balance`, averaged over the runs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.accuracy.common import create_parser, evaluate_run
from bench.results import format_markdown_table

BALANCES = 0, 0.2, 0.4, 0.6, 0.8, 1


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()
    results = [[evaluate_run(run, arguments, balance=balance)[0] for run in arguments.runs] for balance in BALANCES]
    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, attribute in ("frequency baseline", "baseline_scorer"), ("model", "model_scorer"):
        metrics = [[getattr(result, attribute).compute_metrics() for result in runs] for runs in results]
        points = np.array([[[run["R@50"], run["mR@50"]] for run in runs] for runs in metrics]).mean(1)
        axes.plot(*points.T, "o-", label=name)
    for balance, point in zip(BALANCES, points, strict=True):
        axes.annotate(f"{balance:g}", point, xytext=(5, 4), textcoords="offset points")
    axes.set(xlabel="PredCls R@50", ylabel="PredCls mR@50", title="--balance from 0 to 1")
    axes.margins(0.1)
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)
    rows = [[f"{balance:g}", *(f"{x:.1f}" for x in point)] for balance, point in zip(BALANCES, points, strict=True)]
    print(format_markdown_table(["balance", "R@50", "mR@50"], rows))


if __name__ == "__main__":
    main()
