"""`aggnn predict`."""

import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from aggnn import api
from aggnn.cli import options, printing
from aggnn.errors import InputError
from aggnn.inference.execution import describe_execution
from aggnn.runtime.device_config import translate_memory_errors
from aggnn.runtime.files import create_directory
from aggnn.runtime.prefetch import track_progress
from aggnn.structures.prediction import Prediction

_BOXES_HELP = """External detections: a JSON or JSON Lines file, or a directory with one `IMAGE_STEM.json` per image.
Default: the run's detector."""
_CLASSES_HELP = """Additional classes to detect. Repeatable. New names require the frozen detector, which reads 14
tokens (about ten words) at once; a longer name is averaged over its parts, with a warning. Default: the run's classes
only."""
_PREDICATES_HELP = """Additional predicates, in words. Repeatable. A new name is interpolated from the known predicates,
and every listed one is favored. Default: the run's predicates only."""
_ALL_HELP = """Print the unfiltered ranking: every object, the best 100 relations with one predicate per pair, and the
best 100 without that constraint. With `--min-score` or `--top`, print every triplet that passes."""
_MIN_SCORE_HELP = "The minimum relation score, in [0, 1]. Default: the run's threshold, or 0 with `--all` or `--top`."
_MIN_OBJECT_SCORE_HELP = """The minimum object score, in [0, 1]. An object below it is removed with its relations.
Default: a detected object is kept if it scores 0.25 or has a relation, and every input box is kept."""
_FORMAT_HELP = """`jsonl` prints one line per image as soon as it is ready, `text` numbered objects and the best
relation of each pair, and `label-studio` tasks to import."""
_DRAW_HELP = """Draw each graph as `DIR/NAME.graph.png`, with each pair in one direction. No file is overwritten.
Chinese, Japanese and Korean labels need a font in `matplotlibrc`. Default: no drawings."""

logger = logging.getLogger("aggnn")


def predict_graphs(
    run: options.RunDirectory,
    paths: Annotated[list[Path], Argument(metavar="PATH", help="Images, or directories to search recursively.")],
    boxes: Annotated[Path | None, Option(metavar="PATH", help=_BOXES_HELP)] = None,
    names: options.LabelNames = None,
    classes: Annotated[list[str] | None, Option(metavar="a,b,c", help=_CLASSES_HELP)] = None,
    predicates: Annotated[list[str] | None, Option(metavar="a,b,c", help=_PREDICATES_HELP)] = None,
    all_: Annotated[bool, Option("--all", help=_ALL_HELP)] = False,
    min_score: Annotated[float | None, Option(metavar="S", help=_MIN_SCORE_HELP)] = None,
    min_object_score: Annotated[float | None, Option(metavar="S", help=_MIN_OBJECT_SCORE_HELP)] = None,
    top: Annotated[int | None, Option(metavar="N", min=1, help="Keep the best N relations. Default: no limit.")] = None,
    format_: Annotated[Literal["jsonl", "text", "label-studio"], Option("--format", help=_FORMAT_HELP)] = "jsonl",
    draw: Annotated[Path | None, Option(metavar="DIR", help=_DRAW_HELP)] = None,
    relations: Annotated[int, Option(min=1, max=50, help="The maximum number of relations in a drawing.")] = 10,
    rank: options.RankText = None,
    prune: options.Prune = None,
    balance: options.Balance = 0.0,
    device: options.DeviceName = None,
    precision: options.PrecisionName = None,
    batch: options.BatchSize = None,
) -> None:
    """Print the scene graph of each image.

    The supported formats are JPEG, PNG, WebP, AVIF, TIFF, BMP and GIF, but not HEIC or camera raw. A 16-bit PNG, TIFF
    or PPM is read at the lowest bit depth of 8, 10, 12, 14 and 16 that holds its largest sample. A video, an animation
    or a multi-page TIFF is an error, but an MPO, or a TIFF whose other pages are thumbnails, counts as one image.

    An unreadable image is reported, the others are processed, and the exit status is 1.

    Without `--all`, `--balance` changes only each pair's predicate, not the selected pairs or their scores.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("predict is not distributed; start one process per GPU, each with --device and its own images")
    image_count = error_count = 0

    def iterate_predictions() -> Iterator[Prediction]:
        nonlocal image_count, error_count
        for image_file, result in results if sys.stdout.isatty() else track_progress(results, "predicting", None):
            image_count += 1
            if isinstance(result, InputError):
                logger.error("%s", result)
                error_count += 1
                continue
            yield result
            if draw is not None and image_file is not None:
                from aggnn.visualization.drawing_files import draw_image_file  # imports matplotlib

                draw_image_file(image_file, result, draw, relations)

    with translate_memory_errors("lower --batch or --rank"):
        extra_names: Any = {"classes": ",".join(classes or ()), "predicates": ",".join(predicates or ())}
        predictor = api.load(
            run, device, precision, options.parse_rank(rank), balance, prune, batch=batch, **extra_names
        )
        results = predictor.iterate_results(
            paths, boxes, all=all_, min_score=min_score, min_object_score=min_object_score, top=top, names=names
        )
        if draw is not None:
            create_directory(draw)
        logger.info("predicting %s", describe_execution(predictor.device_config))
        for line in _format_predictions(iterate_predictions(), format_):
            printing.print_line(line)
    if error_count and image_count > 1:
        raise InputError(f"{error_count:,} of {image_count:,} images have no result; see the errors above")
    if error_count:
        raise Exit(1)


def _format_predictions(predictions: Iterator[Prediction], format_: str) -> Iterator[str]:
    """Return the output lines of `predictions` in the `--format` named `format_`."""
    if format_ == "label-studio":
        from aggnn.export.label_studio import iterate_task_lines

        return iterate_task_lines(predictions)
    return (prediction.to_json() if format_ == "jsonl" else f"{prediction}\n" for prediction in predictions)
