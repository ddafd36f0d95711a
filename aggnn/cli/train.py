"""`aggnn train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from aggnn import api
from aggnn.cli.options import DeviceName, PrecisionName, Prune, RankText, parse_rank
from aggnn.config import Attention, NodeSource, Preset, SelectionMetric

_DATA_HELP = "A dataset directory, or a Label Studio export. Repeatable: the vocabularies merge by name."
_IMAGES_HELP = """An image directory. Repeatable. Of several datasets, each uses its own images, or else the first of
these that has any, or else its annotations alone. Default: the location that the dataset's layout defines."""
_SELECT_BY_HELP = "The validation metric, at 50, that selects the stored weights. Default: `graph_stage.select_by`."
_PRESET_HELP = "The base settings. Default: those of the resumed or `--init` run, or else `fast`."
_DETECTOR_HELP = "The hub name or directory of an OWL-ViT or OWLv2, which stays frozen. Default: train a Faster R-CNN."
_CONTEXT_HELP = "The message passing between boxes. Default: `graph.context`."
_BACKBONE_HELP = "The name of a timm model, such as `resnet18`. Default: `vision.backbone`."
_EPOCHS_HELP = "The number of epochs of each stage. Default: the preset's, or more when fine-tuning on few images."
_NODES_HELP = "Train the graph stage on annotated boxes or on Faster R-CNN's proposals. Default: `graph_stage.nodes`."
_ATTENTION_HELP = "The GLSTM's edge attention. `uniform` is the ablation without it. Default: `graph.attention`."
_CONFIG_HELP = "A TOML file of settings. It overrides the preset, and options override it. Default: no file."
_INIT_HELP = "The run to fine-tune: a directory, or `starter`. Default: train a new model."


def train_run(
    data: Annotated[list[Path], Option(metavar="DIR", help=_DATA_HELP)],
    out: Annotated[Path, Option(metavar="RUN", help="The run directory to create or resume.")],
    images: Annotated[list[Path] | None, Option(metavar="DIR", help=_IMAGES_HELP)] = None,
    preset: Annotated[Preset | None, Option(help=_PRESET_HELP)] = None,
    detector: Annotated[str | None, Option(metavar="NAME", help=_DETECTOR_HELP)] = None,
    context: Annotated[str | None, Option(metavar="glstm|transformer|none", help=_CONTEXT_HELP)] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help=_BACKBONE_HELP)] = None,
    epochs: Annotated[int | None, Option(min=1, help=_EPOCHS_HELP)] = None,
    no_detector: Annotated[bool, Option("--no-detector", help="Train no detector. The run then needs boxes.")] = False,
    no_photographs: Annotated[bool, Option("--no-photographs", help="Train on annotations, without images.")] = False,
    nodes: Annotated[NodeSource | None, Option(help=_NODES_HELP)] = None,
    attention: Annotated[Attention | None, Option(help=_ATTENTION_HELP)] = None,
    no_embedding: Annotated[bool, Option("--no-embedding", help="Hide the context from the relation head.")] = False,
    rank: RankText = None,
    prune: Prune = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help=_CONFIG_HELP)] = None,
    seed: Annotated[int | None, Option(help="The seed of the initial weights and of all sampling. Default: 0.")] = None,
    select_by: Annotated[SelectionMetric | None, Option(help=_SELECT_BY_HELP)] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help=_INIT_HELP)] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")] = False,
    device: DeviceName = None,
    precision: PrecisionName = None,
) -> None:
    """Train, fine-tune or resume a run.

    The detector stage trains first, and then the graph stage. Each keeps its best weights on the validation split, by
    mAP@50 and by `--select-by`. The calibration and the thresholds are then fitted on that split. A training image that
    is also in the validation or test split is excluded, with a warning. Images match by their files' bytes, or by their
    boxes and class names if a file is missing.

    Three options adjust the preset, and `run.json` records the result. `--detector` uses narrower features and fewer
    detections, and has its own epochs and learning rate. `--no-detector` pools a smaller grid in `fast`, and trains the
    backbone with the graph in `tiny`. `--no-photographs` uses larger batches, no detector stage and no
    `graph.surroundings`.

    With `--init`, a `--preset` or a setting that changes the graph network's structure reinitializes that network.
    Another backbone or frozen detector is an error, and so is `--no-photographs` for a run that was trained on images.

    With `--resume`, the data must be unchanged, and only `micro_batch`, `checkpoint_minutes` and `graph.prune` may
    differ. The graph stage's epochs may also rise, even in a finished run; the learning rate schedule is then
    stretched. A step with a non-finite gradient is skipped, and 20 consecutive ones stop the run.
    """
    options: dict[str, Any] = locals() | {"rank": parse_rank(rank)}
    api.train(**options)
