"""`aggnn eval` and `aggnn score`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from aggnn import api
from aggnn.cli import options, printing
from aggnn.data.layouts import open_dataset
from aggnn.evaluation.tables import build_metrics_table, build_predicate_table

_TASK_HELP = "A task to evaluate. Repeatable. Default: every task that the run supports, or `sgdet` with `--boxes`."
_BOXES_HELP = """Evaluate SGDet on external detections, in any form that `predict` reads. Every box is kept, without
NMS, and a label that the dataset lacks counts as wrong. Default: the run's detector."""
_SAVE_HELP = "Write each task's predictions to a new `DIR/TASK.jsonl`. Default: they are not saved."

_Task = StrEnum("_Task", ["predcls", "sgcls", "sgdet"])  # typer accepts no list of `Literal`


def evaluate_run(
    run: options.RunDirectory,
    data: options.DatasetPath,
    images: options.ImageDirectory = None,
    task: Annotated[list[_Task] | None, Option(help=_TASK_HELP)] = None,
    split: options.Split = "test",
    rank: options.RankText = None,
    prune: options.Prune = None,
    balance: options.Balance = 0.0,
    boxes: Annotated[Path | None, Option(metavar="PATH", help=_BOXES_HELP)] = None,
    names: options.LabelNames = None,
    per_predicate: options.PerPredicate = False,
    save: Annotated[Path | None, Option(metavar="DIR", help=_SAVE_HELP)] = None,
    report: options.ReportDirectory = None,
    json: options.AsJson = False,
    device: options.DeviceName = None,
    precision: options.PrecisionName = None,
    batch: options.BatchSize = None,
) -> None:
    """Evaluate a run and the frequency baseline.

    Classes and predicates match by name, regardless of order, case and whitespace. A run with the frozen detector adds
    the dataset's other classes by name. Any other relation with a name that the run lacks counts as missed.

    `--split val` evaluates the run's own validation images, even if the dataset has grown. It is an error for a run of
    release 0.1.0 whose validation images were held out from `train`, if the annotations have changed.

    `aggnn.evaluate` documents the keys of `--json`.
    """
    arguments: dict[str, Any] = locals() | {"rank": options.parse_rank(rank), "task": list(map(str, task or ()))}
    del arguments["per_predicate"], arguments["json"]
    if (results := api.evaluate(**arguments)) and json:
        printing.print_json(results)
    elif results:
        printing.print_results(results, per_predicate)


def score_predictions(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS.jsonl", help="The predictions of any program.")],
    data: options.DatasetPath,
    images: options.ImageDirectory = None,
    split: options.Split = "test",
    per_predicate: options.PerPredicate = False,
    report: options.ReportDirectory = None,
    json: options.AsJson = False,
) -> None:
    """Compute the metrics of a predictions file.

    No run and no image is required. To score the output of `predict`, write it with `--all`.

    A declared box format is converted. These cases produce a warning: an image without an entry counts as 0, boxes in a
    scaled frame are rescaled, boxes without a size are used unchanged, a name that the dataset lacks counts as wrong,
    and an unknown field is ignored. A frame of another aspect ratio, an unknown or repeated image and a malformed entry
    are errors, which name the line.
    """
    from aggnn.evaluation.report import ReportWriter
    from aggnn.evaluation.score import score_file

    writer = report and ReportWriter(report)
    scorer = score_file(predictions, open_dataset(data, images), split, writer.add_image if writer else None)
    metrics, predicate_recalls = scorer.compute_metrics(), scorer.compute_predicate_recalls()
    if json:
        printing.print_json(metrics | ({"per_predicate": predicate_recalls} if per_predicate else {}))
    else:
        printing.console.print(build_metrics_table(f"{scorer.image_count:,} images", {"recall": metrics}))
        if per_predicate:
            printing.console.print(build_predicate_table(predicate_recalls), soft_wrap=False)
    if writer:
        writer.write_report(f"{predictions.name} on the {split} split of {data.resolve().name}", {None: (scorer, None)})
