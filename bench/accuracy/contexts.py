"""Train the graph stage without pixels and with each context, over several seeds, and compare them. A rerun resumes."""

from argparse import Namespace
from pathlib import Path

from aggnn.config import TASKS
from aggnn.evaluation.tables import TASK_NAMES
from bench.accuracy.common import (
    DETECTOR,
    STARTER_CONFIG,
    compare_variants,
    create_parser,
    evaluate_run,
    train_or_resume,
)
from bench.results import format_markdown_table

VARIANTS = {
    "glstm": {},
    "transformer": {"graph.context": "transformer"},
    "no context": {"graph.context": "none"},
    "no pixels in the relation head": {"graph.node_scale": 0.0, "graph.appearance": 0.0},
}
METRICS = "R@50", "mR@50"


def main() -> None:
    parser = create_parser(__doc__, repeat_data=True)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the runs")
    parser.add_argument("--init", type=Path, help="a run with only a trained detector, which all variants use")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    options = {"images": arguments.images, "detector": DETECTOR}
    detector = arguments.init or train_or_resume(
        arguments.data, arguments.out / "detector", config={"graph_stage.epochs": 0}, **options
    )
    base = STARTER_CONFIG | {"detector_stage.epochs": 0, "graph_stage.epochs": arguments.epochs}
    runs = {
        name: [
            train_or_resume(
                arguments.data,
                arguments.out / f"{index}-{seed}",
                init=detector,
                config=base | config,
                seed=seed,
                **options,
            )
            for seed in range(arguments.seeds)
        ]
        for index, (name, config) in enumerate(VARIANTS.items())
    }
    for data in arguments.data:
        split = Namespace(
            data=data, images=None if len(arguments.data) > 1 else arguments.images, split=arguments.split
        )
        results = {name: [evaluate_run(x, split, tasks=arguments.tasks) for x in seeds] for name, seeds in runs.items()}
        for index, task in enumerate(arguments.tasks):
            by_variant = {name: [run[index] for run in seeds] for name, seeds in results.items()}
            header = [f"{data.name}, {TASK_NAMES[task]}", *METRICS, "R@50 gain of glstm"]
            print(format_markdown_table(header, compare_variants(by_variant, "glstm", METRICS)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
