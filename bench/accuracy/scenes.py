"""Measure R@50 on the synthetic scenes that each need one component of the model, with and without it."""

import argparse
import tempfile
from pathlib import Path

import aggnn
from aggnn.data.shapes import write_shapes
from bench.results import format_markdown_table

MODELS = {"tiny": {"preset": "tiny"}, "fast": {"backbone": "resnet18", "no_detector": True}}
TRIALS = [
    ("neighbours", "sgcls", "default", {}),
    ("neighbours", "sgcls", "--context transformer", {"graph.context": "transformer"}),
    ("neighbours", "sgcls", "--context none", {"graph.context": "none"}),
    ("cords", "predcls", "default", {}),
    ("cords", "predcls", "no surroundings", {"graph.surroundings": False}),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for number, (scene, task, name, config) in enumerate(TRIALS):
            if not (data := Path(temporary_directory, scene)).exists():
                write_shapes(data, scene=scene)
            runs = [
                aggnn.train(data, f"{data}-{number}-{model}", config=config, **options)
                for model, options in MODELS.items()
            ]
            recalls = [f"{aggnn.evaluate(run, data, task=task)[task]['R@50']:.1f}" for run in runs]
            rows.append([scene, task, name, *recalls])
    print(format_markdown_table(["scene", "task", "settings", *MODELS], rows))


if __name__ == "__main__":
    main()
