"""The settings, their presets, and the overrides from a TOML file or the command line.

Field names are the keys of `run.json`. The manual's settings reference is generated from the fields' descriptions.
"""

import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from aggnn.errors import InputError
from aggnn.limits import MAX_ATTENTION_SLOTS, MAX_BOXES
from aggnn.runtime.files import create_read_error

Attention = Literal["slot", "pairwise", "uniform"]
NodeSource = Literal["annotated", "proposals"]
Preset = Literal["fast", "paper", "tiny"]
SelectionMetric = Literal["R", "mR", "F"]
Task = Literal["predcls", "sgcls", "sgdet"]
Rank = Annotated[int, Meta(ge=2)] | Literal["full"]
Overrides = Mapping[str, Any]  # values by dotted setting name, such as "graph.hidden"
DetectorOption = bool | str  # `vision.detector` as users write it and `run.json` stores it

NO_BACKBONE = "none"  # `vision.backbone` of a model that has no detector and reads no images
TASKS: tuple[Task, ...] = ("predcls", "sgcls", "sgdet")

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_Width = Annotated[int, Meta(ge=1, le=8192)]
_BoxCount = Annotated[int, Meta(ge=1, le=MAX_BOXES)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
_NonNegative = Annotated[float, Meta(ge=0, le=1e30)]


def _add_doc(description: str, **constraints: Any) -> Meta:
    """Return the metadata of a setting: its `description` for the manual, and further `constraints`."""
    return Meta(description=description, **constraints)


class DetectorKind(Enum):
    """The kind of object detector that a model has."""

    NONE = auto()
    FASTER_RCNN = auto()
    OPEN_VOCABULARY = auto()


def parse_detector_option(option: DetectorOption) -> tuple[DetectorKind, str]:
    """Split `option` into the detector's kind and its name, which only an open-vocabulary detector has."""
    if isinstance(option, str):
        return DetectorKind.OPEN_VOCABULARY, option
    return DetectorKind.FASTER_RCNN if option else DetectorKind.NONE, ""


class VisionSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Settings of the backbone and the detector, which compute each box's features from the image.

    `detector` is the stored form of two settings. Code reads them as `detector_kind` and `detector_name`.
    """

    # The pattern excludes prefixes: timm would download "hf-hub:..." if an untrusted run directory named it.
    backbone: Annotated[
        str, _add_doc("Name of a timm model, or `tiny` for the demo's small network.", pattern=r"^[\w.-]+$")
    ] = "resnet50"
    pretrained: Annotated[bool, _add_doc("Load pretrained backbone weights; false starts from random ones.")] = True
    image_size: Annotated[int, _add_doc("Longer side of the resized image, in pixels.", ge=32, le=4096)] = 592
    reductions: Annotated[
        tuple[_Width, ...], _add_doc("Strides of the feature maps, in pixels. The nearest ones are used.", min_length=1)
    ] = (16,)
    pooling: Annotated[Literal["align", "max"], _add_doc("Box pooling: RoIAlign or RoI max pooling.")] = "align"
    grid: Annotated[int, _add_doc("Side of the pooled grid of each box, in cells.", ge=1, le=14)] = 7
    features: Annotated[_Width, _add_doc("Width of a box's feature vector after the box MLP.")] = 1024
    detector: Annotated[
        DetectorOption, _add_doc("True for Faster R-CNN, false for no detector, or an OWL's hub name or directory.")
    ] = True
    revision: Annotated[str, _add_doc("Hub revision of the frozen detector. Training records it if empty.")] = ""
    digest: Annotated[str, _add_doc("SHA-256 that the frozen detector's weights must have. Training records it.")] = ""
    padding: Annotated[bool, _add_doc("Run the backbone on the padding of the square input too.")] = True
    bf16: Annotated[
        bool, _add_doc("Run the frozen network in bf16 on a CPU that supports it, unless `--precision` is set.")
    ] = False
    proposals: Annotated[_BoxCount, _add_doc("Number of Faster R-CNN proposals per image.")] = 256
    detections: Annotated[_BoxCount, _add_doc("Maximum number of detections per image, after NMS.")] = 64

    @property
    def detector_kind(self) -> DetectorKind:
        """The kind of the model's detector."""
        return parse_detector_option(self.detector)[0]

    @property
    def detector_name(self) -> str:
        """The hub name or directory of the open-vocabulary detector; empty for the other kinds."""
        return parse_detector_option(self.detector)[1]

    @property
    def has_detector(self) -> bool:
        """Whether the model has a detector of any kind."""
        return self.detector_kind is not DetectorKind.NONE


class GraphSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Settings of the graph network, which computes labels and predicates from the boxes' features."""

    context: Annotated[str, _add_doc("Message passing between boxes: `glstm`, `transformer` or `none`.")] = "glstm"
    hidden: Annotated[_Width, _add_doc("Width of the context's hidden state.")] = 128
    steps: Annotated[int, _add_doc("Number of GLSTM steps or transformer layers.", ge=1, le=32)] = 3
    attention: Annotated[Attention, _add_doc("Edge attention of the GLSTM. `slot` takes 256 boxes.")] = "pairwise"
    rank: Annotated[Rank, _add_doc("Rank of the GLSTM's subnode states. Lower is faster; `full` is exact.")] = 16
    embedding: Annotated[bool, _add_doc("Give the context's embedding to the relation head.")] = True
    relation_hidden: Annotated[_Width, _add_doc("Width of the relation head's hidden layer.")] = 128
    appearance: Annotated[_NonNegative, _add_doc("Scale of the relation CNN's output in the relation head.")] = 0.02
    geometry: Annotated[bool, _add_doc("Give the relation head the boxes' positions, sizes and overlap.")] = True
    frequency: Annotated[bool, _add_doc("Add the log-frequency of each predicate, given the labels.")] = True
    profiles: Annotated[bool, _add_doc("Give the relation head the labels' predicate distributions.")] = False
    shortcut: Annotated[bool, _add_doc("Add a linear layer from a box's features to its label logits.")] = False
    centred_boxes: Annotated[
        bool,
        _add_doc("Scale the context's box coordinates from [0, 1] to [-4, 4], to match the scale of the features."),
    ] = False
    surroundings: Annotated[bool, _add_doc("Give the relation head the pixels between the two boxes.")] = False
    node_scale: Annotated[
        _NonNegative, _add_doc("Scale of a linear term of the two nodes' states in the relation head; 0 omits it.")
    ] = 0.0
    label_embedding: Annotated[bool, _add_doc("Give the relation head a learned vector for each label.")] = False
    rules: Annotated[bool, _add_doc("Learn which relations imply, repeat and exclude each other.")] = False
    tail_boost: Annotated[
        _Fraction,
        _add_doc("Weight a predicate of frequency f by 1 + tail_boost / f, and favor actions. Needs `rules`."),
    ] = 0.0
    mask_unlisted: Annotated[
        bool,
        _add_doc("In validation and `eval`, predict only names that the dataset lists. Set by a repeated `--data`."),
    ] = False
    hidden_evidence: Annotated[_Fraction, _add_doc("Fraction of boxes trained without the OWL's class scores.")] = 0.0
    dropout: Annotated[_Fraction, _add_doc("Dropout probability in the graph network.")] = 0.3
    prune: Annotated[bool, _add_doc("Skip unlikely pairs at inference (Eq. 9-10). The default of `--prune`.")] = False

    @property
    def uses_slot_attention(self) -> bool:
        """Whether an image is limited to `MAX_ATTENTION_SLOTS` boxes."""
        return self.context == "glstm" and self.attention == "slot"


class Stage(Struct, frozen=True, forbid_unknown_fields=True):
    """Optimization settings that both training stages have."""

    epochs: Annotated[int, _add_doc("Passes over the training split; 0 skips the stage.", ge=0, le=1_000_000)] = 8
    batch: Annotated[_Count, _add_doc("Images per optimizer step, over all processes.")] = 8
    micro_batch: Annotated[_Count, _add_doc("Images per process and forward pass. Lower it to save memory.")] = 8
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], _add_doc("The optimizer. SGD has momentum 0.9.")] = "adamw"
    learning_rate: Annotated[_NonNegative, _add_doc("Base learning rate, which `schedule` scales.")] = 3e-3
    weight_decay: Annotated[_NonNegative, _add_doc("Weight decay coefficient of the optimizer.")] = 0.05
    schedule: Annotated[
        Literal["constant", "cosine"], _add_doc("Learning rate schedule. Cosine warms up for 10%, at most 500 steps.")
    ] = "cosine"
    clip: Annotated[_NonNegative, _add_doc("Maximum L2 norm of the gradient; 0 disables clipping.")] = 5.0


class DetectorStage(Stage, frozen=True):
    """Settings of the stage that trains the detector."""

    mirror: Annotated[
        bool, _add_doc("Flip half of the images horizontally. Unsuitable for classes that name a left or right side.")
    ] = False


class GraphStage(Stage, frozen=True):
    """Settings of the stage that trains the graph network."""

    nodes: Annotated[NodeSource, _add_doc("Train on annotated boxes or on Faster R-CNN's proposals.")] = "annotated"
    vision_learning_rate: Annotated[
        _NonNegative, _add_doc("Learning rate of the backbone and the detector in this stage; 0 freezes them.")
    ] = 0.0
    object_weight: Annotated[_NonNegative, _add_doc("Weight of the object classification loss.")] = 0.7
    relation_weight: Annotated[_NonNegative, _add_doc("Weight of the predicate classification loss.")] = 0.3
    pairs: Annotated[_Count, _add_doc("Maximum number of box pairs sampled per image.")] = 64
    even_pairs: Annotated[bool, _add_doc("Weight every sampled pair equally, instead of every image.")] = False
    subnodes: Annotated[
        _Count | Literal["all"], _add_doc("Subnodes that a low-rank GLSTM trains on. The others are interpolated.")
    ] = "all"
    select_by: Annotated[SelectionMetric, _add_doc("Validation metric, at 50, that selects the stored weights.")] = "R"

    @property
    def uses_feature_cache(self) -> bool:
        """Whether the boxes' features are constant during the stage."""
        return self.nodes == "annotated" and not self.vision_learning_rate


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """All settings of a run."""

    seed: Annotated[int, _add_doc("Seed of the initial weights and of all sampling.", ge=0, le=2**32)] = 0
    photographs: Annotated[bool, _add_doc("Read images in training; false trains on the annotations alone.")] = True
    checkpoint_minutes: Annotated[_NonNegative, _add_doc("Minutes between checkpoints within an epoch.")] = 10.0
    vision: VisionSettings = VisionSettings()
    graph: GraphSettings = GraphSettings()
    detector_stage: DetectorStage = DetectorStage(learning_rate=2e-4)
    graph_stage: GraphStage = GraphStage()


# What the paper's two stages have in common.
_PAPER_STAGE: dict[str, Any] = {"epochs": 20, "learning_rate": 1e-4, "weight_decay": 1e-4, "schedule": "constant"}

PRESETS: dict[Preset, Settings] = {
    "fast": Settings(
        vision=VisionSettings(padding=False, bf16=True),
        graph=GraphSettings(
            profiles=True, shortcut=True, centred_boxes=True, surroundings=True, rules=True, tail_boost=0.01
        ),
        graph_stage=GraphStage(even_pairs=True, subnodes=32, select_by="F"),
    ),
    "paper": Settings(
        vision=VisionSettings(backbone="vgg16", pooling="max"),
        graph=GraphSettings(
            hidden=512,
            relation_hidden=500,
            attention="slot",
            rank="full",
            appearance=1.0,
            geometry=False,
            frequency=False,
            dropout=0.0,
            prune=True,
            rules=True,
        ),
        detector_stage=DetectorStage(**_PAPER_STAGE, batch=16, micro_batch=4, optimizer="sgd", clip=0.0),
        graph_stage=GraphStage(
            **_PAPER_STAGE, batch=8, micro_batch=2, optimizer="adam", clip=0.0, vision_learning_rate=1e-6, pairs=256
        ),
    ),
    "tiny": Settings(
        vision=VisionSettings(
            "tiny", pretrained=False, image_size=128, reductions=(8,), grid=3, features=64, proposals=32, detections=16
        ),
        graph=GraphSettings(
            hidden=32,
            relation_hidden=64,
            appearance=0.1,
            centred_boxes=True,
            surroundings=True,
            dropout=0.0,
            rules=True,
        ),
        detector_stage=DetectorStage(epochs=4, learning_rate=4e-3),
        graph_stage=GraphStage(epochs=4, batch=16, micro_batch=16, learning_rate=5e-3),
    ),
}


def build_preset_settings(preset: Preset, detector: DetectorOption, use_images: bool = True) -> Settings:
    """Return the settings of `preset`, adjusted to `detector` and to training with or without images."""
    settings, kind = PRESETS[preset], parse_detector_option(detector)[0]
    vision, graph_stage = replace(settings.vision, detector=detector), settings.graph_stage
    if kind is DetectorKind.OPEN_VOCABULARY or (kind is DetectorKind.NONE and not use_images):
        vision = replace(vision, padding=True, features=64, detections=32)
        graph_stage = replace(graph_stage, vision_learning_rate=0.0, epochs=12)
        settings = replace(settings, detector_stage=DetectorStage(epochs=6, learning_rate=6e-3, weight_decay=0.5))
        if preset == "fast":
            settings = replace(settings, graph=replace(settings.graph, node_scale=0.2, label_embedding=True))
    elif kind is DetectorKind.NONE and preset == "fast":
        # The backbone's own features are cached, so the grid is small. The second map leaves no layer unused.
        vision = replace(vision, reductions=(16, 32), grid=2, features=256)
    elif kind is DetectorKind.NONE and preset == "tiny":  # no detector stage trains its random backbone
        graph_stage = replace(graph_stage, vision_learning_rate=graph_stage.learning_rate)
    if use_images:
        return replace(settings, vision=vision, graph_stage=graph_stage)
    return replace(
        settings,
        photographs=False,
        vision=vision if vision.has_detector else replace(vision, backbone=NO_BACKBONE),
        graph=replace(settings.graph, surroundings=False),
        detector_stage=replace(settings.detector_stage, epochs=0),
        graph_stage=replace(graph_stage, batch=32, micro_batch=32),
    )


def read_overrides(path: Path) -> dict[str, Any]:
    """Read the overrides in the TOML file `path`, and validate each one's name, type and range."""
    try:
        overrides = dict(flatten_table(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
        _convert_overrides(Settings(), overrides)
    except OSError as error:
        raise create_read_error(path, error) from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not UTF-8; save it in that encoding") from None
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from None
    return overrides


def apply_overrides(settings: Settings, overrides: Overrides) -> Settings:
    """Return `settings` with `overrides` applied. Raise `InputError` if a value or a combination is invalid."""
    settings = _convert_overrides(settings, overrides)
    vision, stage, kind = settings.vision, settings.graph_stage, settings.vision.detector_kind
    uses_proposals = stage.nodes == "proposals"
    if uses_proposals and not vision.has_detector:
        raise InputError("--nodes proposals needs a detector; drop --no-detector")
    if kind is DetectorKind.OPEN_VOCABULARY and (not stage.uses_feature_cache or settings.detector_stage.mirror):
        raise InputError("--detector is frozen, so it takes no --nodes proposals, vision_learning_rate or mirror")
    needs_images = kind is DetectorKind.FASTER_RCNN or not stage.uses_feature_cache or settings.graph.surroundings
    if needs_images and not settings.photographs:
        raise InputError("--no-photographs trains only the graph: no Faster R-CNN, backbone or graph.surroundings")
    if settings.graph.tail_boost and not settings.graph.rules:
        raise InputError(f"graph.tail_boost = {settings.graph.tail_boost} needs graph.rules; set it to 0")
    if not vision.has_detector and not stage.epochs:
        raise InputError("with no detector and graph_stage.epochs = 0 there is nothing to train; raise --epochs")
    max_nodes = max(vision.detections, vision.proposals * uses_proposals) * vision.has_detector
    if settings.graph.uses_slot_attention and max_nodes > MAX_ATTENTION_SLOTS:
        advice = "lower vision.proposals or vision.detections"
        raise InputError(f"slot attention takes at most {MAX_ATTENTION_SLOTS} nodes, got {max_nodes}; {advice}")
    return settings


def flatten_settings(settings: Settings) -> dict[str, Any]:
    """Return every value of `settings` by its dotted name."""
    return dict(flatten_table(msgspec.to_builtins(settings)))


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name, after `prefix`, and the value of each leaf of the nested mapping `table`."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _convert_overrides(settings: Settings, overrides: Overrides) -> Settings:
    """Return `settings` with `overrides` converted to the fields' types. Combinations are not validated."""
    known_names, tables = flatten_settings(settings), msgspec.to_builtins(settings)
    for name, value in overrides.items():
        if name not in known_names:
            (closest,) = get_close_matches(name, known_names, n=1, cutoff=0)
            raise InputError(f"unknown setting {name!r}; the closest is {closest!r}")
        table, _, key = name.rpartition(".")
        (tables[table] if table else tables)[key] = value
    try:
        return msgspec.convert(tables, Settings, strict=False)
    except msgspec.ValidationError as error:
        cause, _, name = str(error).partition(" - at `$.")
        raise InputError(f"setting {name.rstrip('`')}: {cause[:1].lower()}{cause[1:]}") from None
