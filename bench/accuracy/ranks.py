"""Evaluate runs at ranks 4 to 32: the embedding's error, and the change in R@50 relative to full rank."""

from pathlib import Path

import numpy as np

from aggnn.run.directory import Run
from bench.accuracy.common import create_parser, evaluate_run
from bench.results import format_markdown_table

RANKS = 4, 8, 16, 32


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()
    rows = []
    for run in arguments.runs:
        trained_at = str(Run.from_directory(run).metadata.settings.graph.rank)
        full = [result.model_scorer.compute_metrics()["R@50"] for result in evaluate_run(run, arguments, "full")]
        rows.append([trained_at, "full", "", *(f"{recall:.2f}" for recall in full)])
        for rank in RANKS:
            results = evaluate_run(run, arguments, rank)
            changes = np.subtract([result.model_scorer.compute_metrics()["R@50"] for result in results], full)
            rows.append([trained_at, str(rank), f"{results[0].rank_error:.0e}", *(f"{c:+.2f}" for c in changes)])
    print(format_markdown_table(["trained at", "run at", "embedding error", "PredCls R@50", "SGCls R@50"], rows))


if __name__ == "__main__":
    main()
