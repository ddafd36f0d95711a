"""`aggnn.load`, `aggnn.train` and `aggnn.evaluate`, on which the commands are built.

Each function imports its dependencies when it is called, so that `import aggnn` loads only torch.
"""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch

from aggnn.errors import InputError
from aggnn.runtime.arguments import convert_argument, validate_arguments

if TYPE_CHECKING:
    from aggnn.config import Attention, NodeSource, Preset, Rank, SelectionMetric, Task
    from aggnn.inference.label_names import Names
    from aggnn.inference.predictor import Options, Predictor
    from aggnn.runtime.device_config import Precision

StrPath = str | PathLike[str]
Device = str | torch.device

_TYPE_MODULES = "aggnn.config", "aggnn.runtime.device_config"  # define the names in the quoted annotations


@validate_arguments(_TYPE_MODULES)
def load(
    run: StrPath,
    device: Device | None = None,
    precision: "Precision | None" = None,
    rank: "Rank | None" = None,
    balance: float = 0.0,
    prune: bool | None = None,
    *,
    batch: int | None = None,
    **options: "Unpack[Options]",
) -> "Predictor":
    """Load a trained run for prediction. No dataset is required.

    Args:
        run: A run directory, or "starter" for the bundled run. A directory named `starter` takes precedence.
        device: "cpu", "cuda" or "cuda:N". Default: the first GPU, or the CPU if torch cannot use one.
        precision: "fp32", or "bf16" or "fp16" for mixed precision. Default: bf16 on compute capability 8.0 and later,
            fp16 on older GPUs, and fp32 on a CPU. An explicit "fp32" also overrides the run's `vision.bf16`.
        rank: The rank of the graph encoder, at least 2, or "full". Default: the rank used in training.
        balance: The strength, in [0, 1], of the adjustment toward rare predicates. Without the `all` option it changes
            only each pair's predicate, not the selected pairs or their scores.
        prune: Whether to skip unlikely pairs before the relation head. Default: the run's `graph.prune`.
        batch: The number of images per batch, which affects only rounding. Default: 8 on a GPU and 1 on a CPU.
        **options: The default `Options` of every prediction: `all`, `min_score`, `min_object_score`, `top`,
            `classes`, `predicates` and `names`.

    Returns:
        A `Predictor`, which threads may share.

    Raises:
        InputError: An argument has the wrong type or value, the device is unusable, or the run or its detector cannot
            be loaded. NumPy scalars are accepted as numbers, and any path-like object as a path.
        TypeError: An option name is unknown.
    """
    from aggnn.inference.predictor import Predictor
    from aggnn.runtime.device_config import DeviceConfig

    return Predictor(Path(run), DeviceConfig.from_options(device, precision, batch), rank, balance, prune, **options)


@validate_arguments(_TYPE_MODULES)
def train(
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    images: StrPath | Sequence[StrPath] | None = None,
    preset: "Preset | None" = None,
    detector: StrPath | None = None,
    context: str | None = None,
    backbone: str | None = None,
    epochs: int | None = None,
    no_detector: bool = False,
    no_photographs: bool = False,
    nodes: "NodeSource | None" = None,
    attention: "Attention | None" = None,
    no_embedding: bool = False,
    rank: "Rank | None" = None,
    prune: bool | None = None,
    config: StrPath | Mapping[str, Any] | None = None,
    seed: int | None = None,
    select_by: "SelectionMetric | None" = None,
    init: StrPath | None = None,
    resume: bool = False,
    device: Device | None = None,
    precision: "Precision | None" = None,
) -> Path:
    """Train, fine-tune or resume a run, as `aggnn train` does.

    The other arguments override `config`, which overrides the preset. An argument that is None overrides nothing.

    Args:
        data: The dataset directory or Label Studio export, or a list of them, whose vocabularies merge by name.
        out: The run directory to create or resume.
        images: The image directory, or a list of them. Default: the location that the dataset's layout defines. Of
            several datasets, one that has no image there or in `images` is trained from its annotations.
        preset: "fast", "paper" or "tiny". Default: the settings of the resumed or `init` run, or else "fast".
        detector: The hub name or directory of an OWL-ViT or OWLv2, which stays frozen. Default: train a Faster R-CNN.
        context: The message passing between boxes: "glstm", "transformer" or "none".
        backbone: The name of a timm model, such as "resnet18".
        epochs: The number of epochs of each stage.
        no_detector: Train no detector. The run then requires input boxes.
        no_photographs: Train on boxes, labels and relations alone, without reading any image.
        nodes: The boxes that the graph stage trains on: "annotated", or Faster R-CNN's "proposals".
        attention: The GLSTM's edge attention: "pairwise", "slot" or "uniform".
        no_embedding: Do not pass the context's embedding to the relation head.
        rank: The rank of the graph encoder, at least 2, or "full".
        prune: Whether the run skips unlikely pairs at inference by default.
        config: Settings, as the path of a TOML file or as a mapping, either nested or with dotted names such as
            `{"graph.hidden": 256}`.
        seed: The seed of the initial weights and of all sampling.
        select_by: The validation metric, at 50, that selects the stored weights: "R", "mR" or "F".
        init: A run to fine-tune, or "starter".
        resume: Continue from the last checkpoint in `out`, or start a new run if there is none. With more `epochs`, a
            finished run continues too.
        device: As for `load`.
        precision: As for `load`.

    Returns:
        The run directory.

    Raises:
        InputError: An argument, a setting or the dataset is invalid, `out` already contains a run and `resume` is
            False, the resumed run had other settings or data, memory runs out, or training diverges.
        TrainingInterruptedError: The process received SIGINT or SIGTERM, and saved a checkpoint.
    """
    from aggnn.config import flatten_table, read_overrides
    from aggnn.runtime import distributed
    from aggnn.runtime.device_config import DeviceConfig

    if detector is not None and (no_detector or backbone):
        raise InputError(f"--detector {detector} includes its own backbone; drop --backbone and --no-detector")
    if detector == "":
        raise InputError("--detector must be a directory or a hub name such as google/owlvit-base-patch32, got ''")
    options = {
        "vision.backbone": backbone and backbone.removeprefix("timm/"),
        "vision.detector": False if no_detector else detector and str(detector),
        "photographs": False if no_photographs else None,
        "graph.context": context,
        "graph.attention": attention,
        "graph.embedding": False if no_embedding else None,
        "graph.rank": rank,
        "graph.prune": prune,
        "detector_stage.epochs": epochs,
        "graph_stage.epochs": epochs,
        "graph_stage.nodes": nodes,
        "graph_stage.select_by": select_by,
        "seed": seed,
    }
    base = read_overrides(Path(config)) if isinstance(config, str | PathLike) else dict(flatten_table(config or {}))
    overrides = base | {name: value for name, value in options.items() if value is not None}
    with distributed.join_process_group(device_config := DeviceConfig.from_options(device, precision)):
        from aggnn.training.plan import TrainingRequest
        from aggnn.training.train import run_training

        request = TrainingRequest(
            _to_paths(data), Path(out), _to_paths(images), preset, overrides, _to_path(init), resume
        )
        return run_training(request, device_config).directory


@validate_arguments(_TYPE_MODULES)
def evaluate(
    run: StrPath,
    data: StrPath,
    *,
    images: StrPath | None = None,
    task: "Task | Sequence[Task] | None" = None,
    split: str = "test",
    rank: "Rank | None" = None,
    prune: bool | None = None,
    balance: float = 0.0,
    boxes: StrPath | None = None,
    names: "Names | None" = None,
    save: StrPath | None = None,
    report: StrPath | None = None,
    device: Device | None = None,
    precision: "Precision | None" = None,
    batch: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Evaluate a run and the frequency baseline on a dataset, as `aggnn eval` does.

    Args:
        run: A run directory, or "starter".
        data: The dataset directory, or a Label Studio export.
        images: The image directory. Default: the location that the dataset's layout defines.
        task: "predcls", "sgcls", "sgdet" or a list of them. Default: every task that the run supports, or "sgdet"
            with `boxes`.
        split: "test", "val" or "train".
        rank: As for `load`.
        prune: As for `load`.
        balance: The strength, in [0, 1], of the adjustment toward rare predicates, which trades R@K for mR@K.
        boxes: A file or directory of external detections for SGDet, as `Predictor.predict_all` takes. Every box is
            kept, without NMS, and a label that the dataset lacks counts as wrong.
        names: The class names for numeric labels in `boxes`, as in `Options`.
        save: A directory in which to write the predictions, as a new `TASK.jsonl` for each task.
        report: A directory in which to write `report.html`.
        device: As for `load`.
        precision: As for `load`.
        batch: As for `load`.

    Returns:
        The output of `--json`: a dictionary for each task. In distributed evaluation, it is empty in every process
        but the first. A task's dictionary has each metric in percent, such as `R@50`, `mR@50` and, in SGDet,
        `mAP@50`, and these keys:

        * `interval`: the 95% bootstrap interval of each R@K.
        * `baseline`: the metrics of the frequency baseline.
        * `R@50_over_baseline`: the `mean` gain, and the `low` and `high` ends of its paired 95% interval.
        * `per_predicate`: the number of `relations` and the R@K of each predicate.
        * `split`, `images`, `images_left_out`: the split, and the numbers of evaluated and excluded images.
        * `seen_in_training`: the number of images that the run was trained on. If the run's record is incomplete,
          it is a lower bound, and None instead of 0.
        * `unknown_relations`: the number of relations with a class or predicate that the run lacks.
        * `pairs_kept`, `true_pairs_lost`: the percentage of all pairs that pruning kept, and of annotated pairs that
          it dropped.
        * `rank_error`: the embedding's relative error against full rank, on one batch. Only at a low rank.
        * `paper`: the paper's metrics. Only for the paper's model, on the whole test split of CVG or DCVG.

    Raises:
        InputError: An argument, the run or the dataset is invalid, the run does not support a task, an output file
            exists, or memory runs out.
    """
    from aggnn.data.layouts import open_dataset
    from aggnn.evaluation.evaluate import evaluate_model
    from aggnn.inference.execution import describe_execution
    from aggnn.inference.external_detections import DetectionReader
    from aggnn.inference.label_names import LabelDecoder
    from aggnn.inference.pipeline import DecodingConfig
    from aggnn.run.directory import Run
    from aggnn.runtime import distributed
    from aggnn.runtime.device_config import DeviceConfig, translate_memory_errors

    boxes_path = _to_path(convert_argument(boxes, StrPath | None, "boxes"))
    decoding = DecodingConfig(prune, balance, baseline=True)
    device_config = DeviceConfig.from_options(device, precision, batch)
    with distributed.join_process_group(device_config), translate_memory_errors("lower --batch or --rank"):
        stored_run = Run.from_directory(Path(run))
        decoder = LabelDecoder(names, stored_run.metadata.vocabulary.classes)
        detections = None if boxes_path is None else DetectionReader().read_file(boxes_path, decoder)
        dataset = open_dataset(Path(data), _to_path(images), stored_run.metadata.vocabulary)
        model = stored_run.load_model(rank).to(device_config.device)
        logging.getLogger("aggnn").info("evaluating %s", describe_execution(device_config))
        tasks = [task] if isinstance(task, str) else list(dict.fromkeys(task or ()))
        results = evaluate_model(
            model,
            dataset,
            split,
            tasks or (["sgdet"] if detections else model.tasks),
            device_config,
            decoding,
            _to_path(save),
            metadata=stored_run.metadata,
            report_directory=_to_path(report),
            detection_file=detections,
        )
        return {} if distributed.get_rank() else {result.task: result.to_dict() for result in results}


def _to_paths(values: StrPath | Sequence[StrPath] | None) -> list[Path]:
    return list(map(Path, [values] if isinstance(values, str | PathLike) else values or ()))


def _to_path(value: StrPath | None) -> Path | None:
    return None if value is None else Path(value)
