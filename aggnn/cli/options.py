"""The arguments and options that several commands have in common.

A help text states the default if it is None, since typer shows only the others.
"""

from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Argument, Option

from aggnn.config import Rank
from aggnn.errors import InputError
from aggnn.runtime.device_config import Precision

DATASET_HELP = "The dataset directory, or a Label Studio export."
_IMAGES_HELP = "The image directory. Default: the location that the dataset's layout defines."
_RANK_HELP = "The graph encoder's rank, at least 2. Lower is faster, and `full` is exact. Default: `graph.rank`."
_PRUNE_HELP = "Skip unlikely pairs at inference. Default: `graph.prune`, which only the `paper` preset enables."
_DEVICE_HELP = "The device to run on. Default: the first GPU, or the CPU if torch cannot use one."
_PRECISION_HELP = """fp32, or mixed precision. Default: bf16 on compute capability 8.0 and later, fp16 on older GPUs,
and fp32 on a CPU. An explicit fp32 also overrides `vision.bf16`."""
_BATCH_HELP = "The number of images per batch, which affects only rounding. Default: 8 on a GPU and 1 on a CPU."
_REPORT_HELP = "Write the metrics and an error analysis to `DIR/report.html`. Default: no report."
_NAMES_HELP = """The class names for numeric labels in `--boxes`. `coco` means COCO's category ids, 1 to 90
(torchvision, DETR), and `coco80` its class indices, 0 to 79 (Ultralytics, Detectron2, MMDetection). FILE is a JSON list
of names indexed from 0, a mapping from id to name, a file with `id2label`, or COCO annotations, which also map image
ids to file names. Names in the detections take precedence. Default: numeric labels are an error."""

RunDirectory = Annotated[Path, Argument(metavar="RUN", help="A directory that `aggnn train` created, or `starter`.")]
DatasetPath = Annotated[Path, Option(metavar="DIR", help=DATASET_HELP)]
ImageDirectory = Annotated[Path | None, Option(metavar="DIR", help=_IMAGES_HELP)]
Split = Annotated[Literal["train", "val", "test"], Option(help="The split to evaluate.")]
RankText = Annotated[str | None, Option(metavar="R|full", help=_RANK_HELP)]
Balance = Annotated[float, Option(help="The bias toward rare predicates, in [0, 1]. It trades R@K for mR@K.")]
Prune = Annotated[bool | None, Option("--prune/--no-prune", help=_PRUNE_HELP)]
DeviceName = Annotated[str | None, Option(metavar="cpu|cuda[:N]", help=_DEVICE_HELP)]
PrecisionName = Annotated[Precision | None, Option(help=_PRECISION_HELP)]
BatchSize = Annotated[int | None, Option(min=1, help=_BATCH_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON instead of tables.")]
PerPredicate = Annotated[bool, Option("--per-predicate", help="Also print the recall of each predicate.")]
ReportDirectory = Annotated[Path | None, Option(metavar="DIR", help=_REPORT_HELP)]
LabelNames = Annotated[str | None, Option(metavar="FILE|coco|coco80", help=_NAMES_HELP)]


def parse_rank(text: str | None) -> Rank | None:
    """Convert the `text` of `--rank` to an integer or "full". Raise `InputError` if it is neither."""
    if text is None or text == "full":
        return cast(Rank | None, text)
    if not text.isdecimal() or int(text) < 2:
        raise InputError(f"--rank must be an integer of at least 2, or full, got {text!r}")
    return int(text)
