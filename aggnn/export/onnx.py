"""Export of a run as one ONNX model.

The stages of `aggnn.inference.pipeline` are traced with a dynamic slot count and joined by ONNX control flow: an If
selects the input boxes or the detector's, and a Loop over the subjects bounds the relation head's memory.
"""

import copy
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper
from onnx.numpy_helper import from_array
from torch import Tensor, nn

from aggnn.config import TASKS, DetectorKind
from aggnn.errors import InputError
from aggnn.inference import pipeline
from aggnn.inference.pruning import compute_pair_mask
from aggnn.inference.ranking import rank_pairs
from aggnn.model.graph_network import EncoderOutput
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import BoxSlots, Regions
from aggnn.model.vision.base import ImageBatch, compute_thumbnails
from aggnn.run.directory import Run
from aggnn.runtime.files import create_directory, write_atomically

type TensorDict = dict[str, Tensor]
type _Stage = Callable[[SceneGraphModel, TensorDict], TensorDict]

_OPSET = 20
_INPUT_SHAPES: dict[str, list[int | str]] = {"pixels": ["height", "width", 3], "size": [2], "boxes": ["boxes", 4]}
_INPUT_SHAPES |= {"labels": ["labels"], "scores": ["scores"]}
_OUTPUT_SHAPES: dict[str, list[int | str]] = {
    "object_boxes": ["objects", 4],
    "object_labels": ["objects"],
    "object_scores": ["objects"],
    "triplets": ["relations", 3],
    "triplet_scores": ["relations"],
}
# The stage inputs whose dynamic axes differ from the default, which is axis 0.
_DYNAMIC_AXES: dict[str, tuple[int, ...]] = {"pair_scores": (0, 1), "pair_predicates": (0, 1)}
_DYNAMIC_AXES |= dict.fromkeys(("size", "thumbnails", "calibration", "subject", "region_offsets"), ())
_REGION_FIELDS = ("boxes", "extents", "image_indices", "offsets", "order", "labels", "presence", "features", "evidence")


# Exporter log messages that need no action, by logger. They concern constant outputs and empty shape attributes.
_IGNORED_LOG_MESSAGES = {
    "onnx_ir.passes.common.initializer_deduplication": "Skipped deduplication of initializer",
    "onnx_ir._convenience": "Attribute type is ambiguous because it is an empty sequence",
}


def export_onnx(run_directory: Path, output_path: Path) -> None:
    """Write the run in `run_directory` to `output_path` as one fp32 ONNX model.

    Raises:
        InputError: `output_path` exists, the run cannot be loaded, or its detector is a Faster R-CNN.
    """
    if output_path.exists():
        raise InputError(f"{output_path} already exists; choose another --out")
    run = Run.from_directory(run_directory)
    if run.metadata.settings.vision.detector_kind is DetectorKind.FASTER_RCNN:
        raise InputError(f"{run_directory}: cannot export Faster R-CNN; train with --detector NAME or --no-detector")
    create_directory(output_path.parent)
    # The factored equations are exact when the rank equals the class count.
    graph = run.metadata.settings.graph
    rank = len(run.metadata.vocabulary.classes) if (graph.context, graph.rank) == ("glstm", "full") else None
    disable_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # its packed weights cannot be traced
    with write_atomically(output_path) as temporary_path, torch.no_grad(), disable_onednn, _ignore_known_warnings():
        model = run.load_model(rank).requires_grad_(False)
        onnx_model = _build_onnx_model(model)
        helper.set_model_props(onnx_model, {"aggnn": json.dumps(_build_metadata(model))})
        temporary_path.write_bytes(onnx_model.SerializeToString())


@contextmanager
def _ignore_known_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings that are known to be harmless. All others reach the caller."""
    with warnings.catch_warnings(), ExitStack() as stack:
        # torchvision's sampling_ratio=-1 and ONNX's 0 both select adaptive sampling.
        warnings.filterwarnings("ignore", "ONNX export for RoIAlign with a non-zero sampling_ratio", UserWarning)
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning)  # inside torch 2.11
        for name in _IGNORED_LOG_MESSAGES:
            logging.getLogger(name).addFilter(_is_unknown_message)
            stack.callback(logging.getLogger(name).removeFilter, _is_unknown_message)
        yield


def _is_unknown_message(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IGNORED_LOG_MESSAGES[record.name])


def _build_metadata(model: SceneGraphModel) -> dict[str, Any]:
    """Return the names, the resize parameters and the score thresholds that a consumer of the model needs."""
    return {
        "classes": model.vocabulary.classes,
        "predicates": model.vocabulary.predicates,
        "side": model.vision.transform.side,
        "stretch": model.vision.transform.stretch,
        "thresholds": {task: model.get_calibration(task).threshold for task in model.tasks},
    }


def _run_backbone(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Pad `pixels` to the model's input size, and compute the feature maps and the thumbnail."""
    pixels, (side, _, padding) = x["pixels"], model.vision.transform
    color, pad_widths = torch.tensor(padding), (0, 0, 0, side - pixels.shape[1], 0, side - pixels.shape[0])
    padded = (nn.functional.pad(pixels.float() - color, pad_widths) + color).byte()[None]
    images = model.vision.attach_feature_maps(ImageBatch(padded, [(pixels.shape[1], pixels.shape[0])], []))
    return {f"map_{name}": y for name, y in images.feature_maps.items()} | {"thumbnails": compute_thumbnails(padded)}


def _extract_regions(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Compute the regions of the input boxes. One unused slot follows them, so that no tensor is empty."""
    count = x["boxes"].shape[0]
    indices = torch.arange(count + 1)
    labels, scores = (
        nn.functional.pad(x[name], (0, count + 1), value=value)[indices]
        for name, value in (("labels", 0), ("scores", 1))
    )
    boxes = torch.cat([x["boxes"], torch.zeros(1, 4)])
    slots = BoxSlots(boxes[None], labels[None], scores[None], (indices < count)[None])
    regions = pipeline.extract_regions(model, _get_images(x), x["size"].float()[None], slots, static=True)
    task = torch.where(labels.max() > 0, TASKS.index("predcls"), TASKS.index("sgcls"))
    return _flatten_regions(slots, regions) | {"calibration": model.calibration.index_select(0, task[None])[0]}


def _detect_regions(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Compute the regions of the detector's boxes, with the same outputs as `_extract_regions`."""
    slots, regions = pipeline.detect_regions(model, _get_images(x), x["size"].float()[None], static=True)
    return _flatten_regions(slots, regions) | {"calibration": model.calibration[TASKS.index("sgdet")].clone()}


def _classify_objects(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Run the graph encoder, and compute each node's state, label and score."""
    regions = _unflatten_regions(model, x)
    encoded = model.graph.encode_regions(regions)
    labels, scores = pipeline.classify_objects(regions, encoded)
    return {"node_states": encoded.states, "node_labels": labels, "node_scores": scores}


def _score_subject(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Compute the best predicate and its triplet score for `subject` paired with each object."""
    objects, scores = torch.arange(x["node_scores"].shape[0]), x["node_scores"]
    pairs = torch.stack([x["subject"].expand_as(objects), objects], 1)
    encoded = EncoderOutput(scores, x["node_states"], scores)  # only `states` is read
    logits = model.graph.compute_predicate_logits(encoded, _unflatten_regions(model, x), x["node_labels"], pairs)
    logits, labels = pipeline.adjust_logits(model, logits), x["node_labels"][pairs]
    row_scores, row_predicates = pipeline.score_triplets(model, logits, labels, scores[pairs], balance=0).max(1)
    return {"row_predicates": row_predicates, "row_scores": row_scores}


def _rank_triplets(model: SceneGraphModel, x: TensorDict) -> TensorDict:
    """Compute the model's outputs, without the unused slots and rows."""
    regions = _unflatten_regions(model, x)
    valid = regions.image_indices == 0
    matrices = x["pair_scores"], x["pair_predicates"], compute_pair_mask(valid[None])
    pair_scores, predicates, mask = (matrix.reshape(1, -1) for matrix in matrices)
    ranking = rank_pairs(pair_scores, predicates, mask, regions.max_nodes)
    triplets, scores = (y[0] for y in pipeline.finalize_ranking(ranking, regions.order[None], x["calibration"]))
    rows = ((scores >= 0) & (torch.arange(scores.shape[0]) < pipeline.DEFAULT_TOP_K)).nonzero()[:, 0]
    objects = [pipeline.restore_input_order(regions, 1, x[name])[0] for name in ("node_labels", "node_scores")]
    slots = valid.nonzero()[:, 0]
    outputs = *(y[slots] for y in (x["slot_boxes"], *objects)), triplets[rows], scores[rows]
    return dict(zip(_OUTPUT_SHAPES, outputs, strict=True))


def _get_images(x: TensorDict) -> ImageBatch:
    """Rebuild the `ImageBatch` from the outputs of `_run_backbone` in `x`."""
    feature_maps = {name.removeprefix("map_"): y for name, y in x.items() if name.startswith("map_")}
    return ImageBatch(x["thumbnails"], [], [], feature_maps, x["thumbnails"])


def _flatten_regions(slots: BoxSlots, regions: Regions) -> TensorDict:
    """Convert `regions` and the boxes of `slots` to named stage outputs. Tensors of width 0 are omitted."""
    tensors = {f"region_{name}": getattr(regions, name) for name in _REGION_FIELDS}
    return {name: x for name, x in tensors.items() if x.shape[1:] != (0,)} | {"slot_boxes": slots.boxes[0]}


def _unflatten_regions(model: SceneGraphModel, x: TensorDict) -> Regions:
    """Rebuild `Regions` from the outputs of `_flatten_regions` in `x`."""
    boxes, canvas_extents = x["region_boxes"], model.vision.transform.get_canvas_extents(x["region_extents"])
    tensors: dict[str, Any] = {name: x.get(f"region_{name}", boxes[:, :0]) for name in _REGION_FIELDS}
    return Regions(**tensors, max_nodes=boxes.shape[0], thumbnails=x["thumbnails"], canvas_extents=canvas_extents)


class _StageModule(nn.Module):
    """Adapts a `stage` to the positional tensors, called `names`, that `torch.export` requires."""

    def __init__(self, stage: _Stage, model: SceneGraphModel, names: Sequence[str]) -> None:
        super().__init__()
        self.stage, self.model, self.names = stage, model, names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.stage(self.model, dict(zip(self.names, tensors, strict=True))).values())


def _trace_stage(model: SceneGraphModel, examples: TensorDict, stage: _Stage, *names: str) -> onnx.GraphProto:
    """Trace `stage` on the `examples` called `names`, and add its outputs to `examples` for the later stages."""
    outputs = stage(model, {name: examples[name] for name in names})
    dynamic_axes = {name: () for name in names if name.startswith("map_")} | _DYNAMIC_AXES
    dynamic_axes["pixels"] = () if model.vision.transform.stretch else (0, 1)
    shapes = tuple(dict.fromkeys(dynamic_axes.get(name, (0,)), torch.export.Dim.DYNAMIC) for name in names)
    inputs = tuple(examples[name].clone() for name in names)
    program = torch.export.export(_StageModule(stage, model, names).eval(), inputs, dynamic_shapes=(shapes,))
    traced = torch.onnx.export(program, input_names=names, output_names=[*outputs], opset_version=_OPSET, verbose=False)
    assert traced is not None
    examples |= outputs
    graph, prefix = traced.model_proto.graph, f"{stage.__name__}/"
    onnx.compose.add_prefix_graph(graph, prefix, rename_inputs=False, rename_outputs=False, inplace=True)
    del graph.value_info[:]  # the names of symbolic sizes would collide between stages
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, which contain local file paths
    return graph


def _make_optional(entry: onnx.ValueInfoProto, consumer: onnx.GraphProto, default: Tensor) -> list[onnx.NodeProto]:
    """Make the input `entry` optional, and return the nodes that supply its value or `default` to `consumer`."""
    name, input_type, branches = entry.name, copy.deepcopy(entry.type), dict[str, Any]()
    for branch, node in {
        "then_branch": helper.make_node("OptionalGetElement", [name], [f"{name}/provided"]),
        "else_branch": helper.make_node("Constant", [], [f"{name}/default"], value=from_array(default.numpy())),
    }.items():
        result = helper.make_tensor_value_info(node.output[0], input_type.tensor_type.elem_type, None)
        branches[branch] = helper.make_graph([node], branch, [], [result])
    entry.type.CopyFrom(helper.make_optional_type_proto(input_type))
    for node in consumer.node:
        node.input[:] = [f"{name}/value" if x == name else x for x in node.input]
    has_element = helper.make_node("OptionalHasElement", [name], [f"{name}/has_value"])
    return [has_element, helper.make_node("If", [f"{name}/has_value"], [f"{name}/value"], **branches)]


def _make_if_node(condition: str, then_graph: onnx.GraphProto, else_graph: onnx.GraphProto) -> onnx.NodeProto:
    """Build an If node from two graphs with the same output names, which are prefixed inside the branches."""
    names, branches = [output.name for output in then_graph.output], dict[str, Any]()
    for branch, subgraph in {"then_branch": then_graph, "else_branch": else_graph}.items():
        renamed = {name: f"{branch}/{name}" for name in names}
        for node in subgraph.node:
            node.input[:], node.output[:] = ([renamed.get(name, name) for name in x] for x in (node.input, node.output))
        types = {renamed.get(x.name, x.name): x.type.tensor_type.elem_type for x in subgraph.output}
        outputs = [helper.make_tensor_value_info(name, element_type, None) for name, element_type in types.items()]
        branches[branch] = helper.make_graph(subgraph.node, branch, [], outputs, subgraph.initializer)
    return helper.make_node("If", [condition], names, **branches)


def _make_value_info(name: str, like: Tensor, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.numpy().dtype), shape)


def _make_subject_loop(body: onnx.GraphProto, examples: TensorDict) -> list[onnx.NodeProto]:
    """Build the nodes that run `body`, the traced `_score_subject`, for each subject and stack its output rows."""
    condition, next_condition = (_make_value_info(x, torch.tensor(True), []) for x in ("condition", "next_condition"))
    inputs = [_make_value_info("subject", examples["subject"], []), condition]
    rows = [_make_value_info(name, examples[name], ["slots"]) for name in ("row_predicates", "row_scores")]
    nodes = [*body.node, helper.make_node("Identity", ["condition"], ["next_condition"])]
    graph = helper.make_graph(nodes, "score_subject", inputs, [next_condition, *rows])
    loop = helper.make_node("Loop", ["subject_count", ""], ["pair_predicates", "pair_scores"], body=graph)
    return [helper.make_node("Size", ["node_scores"], ["subject_count"]), loop]


def _make_example_inputs(model: SceneGraphModel) -> TensorDict:
    """Build the inputs for tracing. Independent axes have different sizes, so that the tracer does not equate them."""
    (side, stretch, _), box_count = model.vision.transform, 5
    return {
        "pixels": torch.zeros((side, side, 3) if stretch else (side - 13, side - 7, 3), dtype=torch.uint8),
        "size": torch.tensor([64, 48]),
        "boxes": torch.arange(box_count)[:, None] + torch.tensor([0.0, 0, 40, 30]),
        "labels": torch.ones(box_count - 1, dtype=torch.int64),
        "scores": torch.ones(box_count - 2),
        "subject": torch.tensor(0),
        "pair_scores": torch.rand(box_count + 1, box_count + 1),
        "pair_predicates": torch.ones(box_count + 1, box_count + 1, dtype=torch.int64),
    }


def _build_onnx_model(model: SceneGraphModel) -> onnx.ModelProto:
    """Trace each stage of `model`, and join the stages into one graph."""
    examples = _make_example_inputs(model)
    trace_stage = partial(_trace_stage, model, examples)
    backbone = trace_stage(_run_backbone, "pixels")
    image_names = "size", *(output.name for output in backbone.output)
    detector = trace_stage(_detect_regions, *image_names) if model.has_detector else None
    extractor = trace_stage(_extract_regions, *image_names, "boxes", "labels", "scores")
    region_names = "thumbnails", *(output.name for output in extractor.output)
    classifier = trace_stage(_classify_objects, *region_names)
    node_names = *region_names, *(output.name for output in classifier.output)
    scorer = trace_stage(_score_subject, "subject", *node_names)
    ranker = trace_stage(_rank_triplets, "pair_scores", "pair_predicates", *node_names)

    inputs = [_make_value_info(name, examples[name], shape) for name, shape in _INPUT_SHAPES.items()]
    outputs = [_make_value_info(name, examples[name], shape) for name, shape in _OUTPUT_SHAPES.items()]
    optional_inputs = inputs[3:] if detector is None else inputs[2:]  # without a detector, `boxes` is required
    nodes = [node for x in optional_inputs for node in _make_optional(x, extractor, examples[x.name][:0])]
    nodes += backbone.node
    nodes += extractor.node if detector is None else [_make_if_node("boxes/has_value", extractor, detector)]
    nodes += [*classifier.node, *_make_subject_loop(scorer, examples), *ranker.node]
    stages = [backbone, classifier, scorer, ranker, *([extractor] if detector is None else [])]
    graph = helper.make_graph(nodes, "aggnn", inputs, outputs, [x for stage in stages for x in stage.initializer])
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="aggnn")
