"""`--init`: initialization from a source run, whose names come first in the new vocabulary, in their own order."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aggnn.config import DetectorKind, DetectorOption, Settings, flatten_settings, parse_detector_option
from aggnn.data.fingerprints import hash_image_file, split_digests
from aggnn.data.json_io import quote_text
from aggnn.data.names import merge_vocabularies
from aggnn.data.relation_counts import RelationCounts
from aggnn.data.statistics import compute_statistics, merge_statistics
from aggnn.errors import InputError
from aggnn.limits import MAX_CLASSES, MAX_PREDICATES
from aggnn.model.model import SceneGraphModel, extract_statistics
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.priors import PROFILE_COUNT
from aggnn.model.vision.base import OpenVocabularyDetector
from aggnn.run.directory import FineTuningState, Run, RunMetadata
from aggnn.structures.scene_graph import SceneGraph, Vocabulary
from aggnn.training.datasets import DatasetSpec, learn_rules

# Weights are compatible only if these settings are equal, even where their shapes match.
_BACKBONE_SETTINGS = ("vision.backbone", "vision.digest")
_FEATURE_SETTINGS = [f"vision.{key}" for key in ("image_size", "reductions", "pooling", "grid", "features", "padding")]
# The other graph settings must be equal too.
_FREE_SETTINGS = [f"graph.{key}" for key in ("rank", "steps", "dropout", "prune", "surroundings", "hidden_evidence")]
_FREE_SETTINGS += ["graph.rules", "graph.tail_boost", "graph.mask_unlisted"]
_PART_PREFIXES = {"backbone": "vision.backbone.", "detector": "vision.", "graph network": "graph."}

logger = logging.getLogger("aggnn")


def get_inherited_settings(source: Run, detector: DetectorOption, include_graph: bool) -> dict[str, Any]:
    """Return the defaults that a run with `detector` takes from `source`. Graph settings need `include_graph`."""
    settings = source.metadata.settings
    values, names = flatten_settings(settings), list[str]()
    kinds = parse_detector_option(detector)[0], settings.vision.detector_kind
    if detector == settings.vision.detector:
        names += [name for name in values if name.startswith("vision.")]
    elif settings.photographs and DetectorKind.OPEN_VOCABULARY not in kinds:
        names += ["vision.backbone", "vision.pretrained"]
    if include_graph and settings.graph_stage.epochs:
        excluded: tuple[str, ...] = () if settings.photographs else ("graph.surroundings",)
        excluded += () if settings.graph.rules else ("graph.rules",)
        names += [name for name in values if name.startswith("graph.") and name not in excluded]
    if settings.graph_stage.epochs:  # otherwise a preset's value for it would discard the graph network
        names += ["graph.centred_boxes", "graph.node_scale", "graph.label_embedding"]
    return {name: values[name] for name in names}


def build_vocabulary(source: Run | None, vocabularies: Sequence[Vocabulary]) -> Vocabulary:
    """Return the names of `source`, if any, followed by the names that each of `vocabularies` adds."""
    merged = merge_vocabularies([source.metadata.vocabulary, *vocabularies] if source else vocabularies)
    for kind, limit in ("classes", MAX_CLASSES), ("predicates", MAX_PREDICATES):
        if (count := len(getattr(merged, kind)) - 1) > limit:
            option = f"--init {source.directory}" if source else "a repeated --data"
            raise InputError(f"{option} gives {count:,} {kind}, more than {limit:,}; remove it")
    return merged


def initialize_from_source(
    source: Run, metadata: RunMetadata, graphs: Sequence[SceneGraph], specs: Sequence[DatasetSpec]
) -> tuple[SceneGraphModel, FineTuningState, bool]:
    """Build the model of `metadata` with the compatible weights of `source`, and log what it inherits.

    Args:
        source: The run to fine-tune.
        metadata: The metadata of the new run.
        graphs: The training images, whose label statistics are added to those of `source`.
        specs: Their datasets.

    Returns:
        The model, its inherited weights, and whether its detector needs no training.

    Raises:
        InputError: The backbone, the detector or a weight's shape is incompatible.
    """
    tensors, status = source.read_weights()
    settings, vocabulary, old = metadata.settings, metadata.vocabulary, source.metadata
    new_classes, has_graph = vocabulary.classes[len(old.vocabulary.classes) :], not status.startswith("detector")
    statistics, novel_classes = extract_statistics(tensors), None
    relation_count = sum(len(graph.relations) for graph in graphs)
    update_scale = relation_count / (relation_count + float(statistics.triplet_counts.sum()))
    if has_graph:
        vision = source.build_model(tensors, source.directory).vision
        if new_classes and isinstance(vision, OpenVocabularyDetector):
            novel_classes = vision.embed_novel_classes(new_classes)
            statistics = novel_classes.extend_statistics(statistics, len(old.vocabulary.predicates))
        added = compute_statistics(uncounted := _filter_uncounted(graphs, old, metadata), vocabulary)
        statistics = merge_statistics(statistics, len(old.vocabulary.predicates), added, len(vocabulary.predicates))
    else:
        statistics = compute_statistics(graphs, vocabulary)
    parts = _find_compatible_parts(source, settings, has_graph)
    same_classes = vocabulary.classes == old.vocabulary.classes
    load_pretrained = "backbone" not in parts and not ("detector" in parts and same_classes)
    model = SceneGraphModel(settings, vocabulary, statistics, load_pretrained, dataset_count=len(specs))
    has_counts = has_graph and old.settings.graph.rules
    if model.graph.rules is not None and has_counts:
        counts = RelationCounts(*(tensors[f"graph.rules.{name}"] for name in RelationCounts._fields))
        model.graph.rules.add_counts(counts, model.graph.priors)
    learn_rules(model, uncounted if has_counts else graphs, specs)
    tensors.pop("graph.dataset_bias", None)  # it describes the source's datasets

    state, parameters = model.state_dict(), dict(model.named_parameters())
    names = [name for name in state if name in tensors and any(name.startswith(_PART_PREFIXES[p]) for p in parts)]
    names = [name for name in names if name in parameters or name.startswith("vision.")]
    if "graph network" in parts and old.settings.photographs:
        state["calibration"].copy_(tensors["calibration"])
    elif "graph network" in parts:  # the source never trained its visual weights, so they start at zero, undamped
        visual_weights = model.graph.zero_visual_weights()
        names = [name for name in names if not any(parameters.get(name) is weight for weight in visual_weights)]
    added_counts = {len(new_classes), len(vocabulary.predicates) - len(old.vocabulary.predicates)}
    shapes = {name: _copy_weight(name, state[name], tensors[name], added_counts, old, novel_classes) for name in names}

    has_detector = "detector" in parts and old.settings.photographs and status != "detector"
    # Vision weights are not damped if a new detector gives the backbone a new task, or if the source has no graph.
    prefixes = ("graph.", "vision.") if has_graph and (has_detector or not model.has_detector) else ("graph.",)
    shapes = {name: shape for name, shape in shapes.items() if name in parameters and name.startswith(prefixes)}
    _log_inherited_parts(source, metadata, [*parts, "statistics"] if has_graph else parts)
    if "detector" in parts and status == "detector":
        logger.warning("%s had not finished training its detector, so the detector stage runs", source.directory)
    is_detector_ready = has_detector and same_classes and not model.vision.cached_map_names
    return model, FineTuningState(shapes, update_scale), is_detector_ready


def _find_compatible_parts(source: Run, settings: Settings, has_graph: bool) -> list[str]:
    """Return the keys of `_PART_PREFIXES` whose weights a model with `settings` can take from `source`."""
    old = source.metadata.settings
    old_values, values = flatten_settings(old), flatten_settings(settings)
    changed = {name for name in values if values[name] != old_values[name]}
    old_kind, kind = old.vision.detector_kind, settings.vision.detector_kind
    has_backbones = DetectorKind.OPEN_VOCABULARY not in (old_kind, kind)
    has_other_reductions = has_backbones and old_kind == kind and "vision.reductions" in changed
    if old.photographs and (changed.intersection(_BACKBONE_SETTINGS) or has_other_reductions):
        raise InputError(
            f"--init {source.directory}: its {_format_network(old)} is incompatible with this run's "
            f"{_format_network(settings)}; use the same, or remove --init"
        )
    same_features = old_kind == kind and changed.isdisjoint((*_BACKBONE_SETTINGS, *_FEATURE_SETTINGS))
    same_width = "vision.features" not in changed
    same_inputs = same_features or (not old.photographs and same_width and kind is not DetectorKind.FASTER_RCNN)
    same_structure = not any(name.startswith("graph.") for name in changed.difference(_FREE_SETTINGS))
    same_layers = "graph.steps" not in changed or settings.graph.context == "glstm"  # whose steps share their weights
    is_compatible = {
        "backbone": old.photographs and has_backbones,
        "detector": same_features and settings.vision.has_detector,
        "graph network": has_graph and same_inputs and same_structure and same_layers,
    }
    return [part for part in _PART_PREFIXES if is_compatible[part]]


def _format_network(settings: Settings) -> str:
    """Name the detector or the backbone of `settings`, for an error message."""
    vision = settings.vision
    if vision.detector_kind is DetectorKind.OPEN_VOCABULARY:
        return f"detector ({vision.detector_name})"
    return f"backbone ({vision.backbone}, reductions {list(vision.reductions)})"


def _filter_uncounted(graphs: Sequence[SceneGraph], source: RunMetadata, metadata: RunMetadata) -> list[SceneGraph]:
    """Return the `graphs` that the statistics of `source` do not include yet, or that have a name that it lacks."""
    trained = set(split_digests(source.history.trained)) if source.history else set()
    is_same_dataset = metadata.annotations_digest == source.annotations_digest
    return [
        graph
        for graph in graphs
        if graph.labels.max() >= len(source.vocabulary.classes)
        or graph.relations[:, 1].max(initial=0) >= len(source.vocabulary.predicates)
        or not (is_same_dataset or (graph.path is not None and hash_image_file(graph.path) in trained))
    ]


@torch.no_grad()
def _copy_weight(
    name: str, target: Tensor, source: Tensor, added: set[int], metadata: RunMetadata, novel: NovelClasses | None
) -> list[int]:
    """Copy `source` into the leading block of `target`, initialize the rest, and return the block's shape.

    Args:
        name: The weight's key in the state dict.
        target: The new model's weight.
        source: The source run's weight.
        added: The numbers of new classes and of new predicates. A dimension may grow by either, or by 4 times either.
        metadata: The source run's metadata.
        novel: The neighbors from which the rows of new classes are interpolated, or None to use the mean row.
    """
    if name.endswith("profiles.weight"):
        target, source = (x.unflatten(1, (PROFILE_COUNT, -1)) for x in (target, source))
    valid_growth = {0, *added, *(4 * count for count in added)}
    if any(new - old not in valid_growth for new, old in zip(target.shape, source.shape, strict=True)):
        raise InputError(f"--init: {name} has shape {list(source.shape)}, expected {list(target.shape)}; remove --init")
    if target.shape != source.shape and name != "vision.queries":
        target.zero_()
        if len(target) > len(source) and novel and "relation_head" not in name:  # one output row per class
            first_label = len(metadata.vocabulary.classes) - len(source)
            target[len(source) :] = novel.interpolate_values(source.float().movedim(0, -1), first_label).movedim(-1, 0)
        elif len(target) > len(source) > 1 and "bbox_pred" not in name:
            target[len(source) :] = source[1:].float().mean(0)
    target[tuple(map(slice, source.shape))] = source
    return list(source.shape)


def format_names(classes: Sequence[str], predicates: Sequence[str]) -> Iterator[str]:
    """Yield the count and the first five names of `classes` and of `predicates`, where there are any."""
    for names, singular, plural in (classes, "class", "classes"), (predicates, "predicate", "predicates"):
        if names:
            examples = ", ".join(map(quote_text, names[:5])) + ", ..." * (len(names) > 5)
            yield f"{len(names):,} {singular if len(names) == 1 else plural} ({examples})"


def _log_inherited_parts(source: Run, metadata: RunMetadata, parts: Sequence[str]) -> None:
    """Log the `parts` and names that the run of `metadata` inherits from `source`, and those that are new."""
    old, vocabulary = source.metadata.vocabulary, metadata.vocabulary
    expected = ["detector", "graph network"] if metadata.settings.vision.has_detector else ["graph network"]
    new = [part for part in expected if part not in parts]
    new += format_names(vocabulary.classes[len(old.classes) :], vocabulary.predicates[len(old.predicates) :])
    inherited = [*parts, f"{len(old.classes) - 1:,} classes and {len(old.predicates) - 1:,} predicates"]
    logger.info("inherited from %s: %s; new: %s", source.directory, ", ".join(inherited), ", ".join(new) or "nothing")


def get_damped_views(model: SceneGraphModel, state: FineTuningState) -> list[Tensor]:
    """Return views of the inherited block of each trainable weight of `model`, without the corrected names' rows."""
    classes = state.corrected_classes
    undamped_rows = {
        "vision.adapter.by_class": [label - 1 for label in classes],  # it has no background row
        "vision.classifier.cls_score": (0, *classes) if classes else (),  # a deleted class becomes background
        "graph.classifier": classes,
        "graph.shortcut.appearance": classes,
        "graph.relation_head.classifier": state.corrected_predicates,
    }
    views = []
    for name, parameter in model.named_parameters():
        if name in state.shapes and parameter.requires_grad:
            shape = state.shapes[name]
            weight = parameter.data if len(shape) == parameter.dim() else parameter.data.view(*shape[:-1], -1)
            block = weight[tuple(map(slice, shape))]
            bounds = pairwise([-1, *undamped_rows.get(name.rpartition(".")[0], ()), len(block)])
            views += [rows for start, end in bounds if len(rows := block[start + 1 : end])]
    return views
