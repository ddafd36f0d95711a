"""Train the four variants of the paper's Table 1 with several seeds, and print that table. A rerun resumes."""

from pathlib import Path

from aggnn.config import PRESETS, apply_overrides, read_overrides
from bench.accuracy.common import RECALL_CONFIG, compare_variants, create_parser, evaluate_run, train_or_resume
from bench.results import format_markdown_table

VARIANTS = {
    "neither": {"graph.attention": "uniform", "graph.embedding": False},
    "attention": {"graph.embedding": False},
    "embedding": {"graph.attention": "uniform"},
    "full": {},
}
METRICS = "R@50", "R@100", "mR@50"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the runs")
    parser.add_argument("--preset", choices=list(PRESETS), default="paper")
    parser.add_argument("--config", type=Path, help="a TOML file of settings, as for `aggnn train`")
    parser.add_argument("--backbone")
    parser.add_argument("--no-detector", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    overrides = read_overrides(arguments.config) if arguments.config else {}
    overrides |= {"vision.backbone": arguments.backbone} if arguments.backbone else {}
    overrides |= {"vision.detector": False} if arguments.no_detector else {}

    def train_variant(name: str, variant: dict[str, object], init: Path | None) -> Path:
        options = {
            "images": arguments.images,
            "preset": arguments.preset,
            "config": RECALL_CONFIG | overrides | variant,
            "init": init,
        }
        return train_or_resume(arguments.data, arguments.out / name, **options)

    # All variants start from one trained detector.
    has_detector = apply_overrides(PRESETS[arguments.preset], overrides).vision.has_detector
    detector = train_variant("detector", {"graph_stage.epochs": 0}, None) if has_detector else None
    results = {}
    for name, variant in VARIANTS.items():
        runs = (train_variant(f"{name}-{seed}", variant | {"seed": seed}, detector) for seed in range(arguments.seeds))
        results[name] = [evaluate_run(run, arguments) for run in runs]
    for index, title in enumerate(("PredCls", "SGCls")):
        by_variant = {name: [run[index] for run in runs] for name, runs in results.items()}
        header, rows = [title, *METRICS, "R@50 gain of full"], compare_variants(by_variant, "full", METRICS)
        if by_variant["full"][0].paper_metrics is not None:
            header.append("the paper's R@50, R@100")
            published = ["", *(", ".join(map(str, seeds[0].paper_metrics.values())) for seeds in by_variant.values())]
            rows = [[*row, cell] for row, cell in zip(rows, published, strict=True)]
        print(format_markdown_table(header, rows), end="\n\n")
