"""Inference over annotated images, sharded across distributed ranks so that each image is processed once.

`cache` loads precomputed features in place of images.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from aggnn.config import Task
from aggnn.inference.batching import Batch, BatchLoader, create_image_loader
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.postprocessing import InferenceResult, to_scored_graph
from aggnn.inference.runner import BatchResults, InferenceRunner, overlap_batches
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.prefetch import iterate_batches, prefetch_items, track_progress
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

_CACHED_BATCH_SIZE = 8
_MIN_CAPTURED_IMAGES = 256  # fewer cached images take less time than a capture, which validation repeats every epoch
_RANK_ERROR_SUBNODES = 8_000  # about eight VRD images; full rank with GQA's classes would run out of memory
_MAX_RANK_ERROR_IMAGES = 8


def run_inference(
    model: SceneGraphModel,
    graphs: Sequence[SceneGraph],
    tasks: Sequence[Task],
    device_config: DeviceConfig,
    decoding: DecodingConfig,
    cache: BatchLoader | None = None,
    detections: Mapping[SceneGraph, Boxes] | None = None,
) -> Iterator[tuple[SceneGraph, dict[Task, InferenceResult]]]:
    """Yield each of `graphs` with its result for each of `tasks`, in order and on every rank.

    The backbone runs once per image for all tasks. `detections` replace the output of the model's own detector.
    """
    if "sgdet" in tasks and not (model.vision.cached_map_names and detections is None):
        cache = None
    device_config = _prepare_model(model, device_config, cache)
    runner = InferenceRunner(model, device_config, capture=cache is None or len(graphs) >= _MIN_CAPTURED_IMAGES)

    def submit_batch(batch: Batch) -> Callable[[], BatchResults]:
        input_boxes = batch.boxes if set(tasks) != {"sgdet"} else None
        boxes = None if detections is None else [detections[graph] for graph in batch.graphs]
        return runner.submit_batch(model, batch.images, tasks, decoding, input_boxes, boxes, batch.cached_regions)

    return _map_batches(model, graphs, device_config, cache, submit_batch)


def run_detector(
    model: SceneGraphModel, graphs: Sequence[SceneGraph], device_config: DeviceConfig, cache: BatchLoader | None
) -> Iterator[tuple[SceneGraph, ScoredGraph]]:
    """Yield each of `graphs` with the detector's output, in order and on every rank."""

    @torch.no_grad()
    def submit_batch(batch: Batch) -> Callable[[], list[ScoredGraph]]:
        with device_config.enable_autocast():
            results = model.detector.detect_objects(batch.with_feature_maps(model).images)
        return lambda: [to_scored_graph(result.output) for result in results]

    return _map_batches(model, graphs, _prepare_model(model, device_config, cache), cache, submit_batch)


@torch.no_grad()
def compute_context_errors(
    model: SceneGraphModel, graphs: Sequence[SceneGraph], cache: BatchLoader | None = None
) -> dict[str, float]:
    """Measure the context's approximation errors in fp32 on one batch of `graphs`. Empty if the context is exact."""
    sample = [graph for graph in graphs if len(graph.labels) > 1][:_MAX_RANK_ERROR_IMAGES]
    while sum(len(graph.labels) for graph in sample[:-1]) * len(model.vocabulary.classes) > _RANK_ERROR_SUBNODES:
        sample.pop()
    if not model.graph.context.is_approximate or not sample:
        return {}
    batch = (cache or create_image_loader(model))(sample)
    return model.graph.measure_context_errors(batch.extract_regions(model.eval()))


def _prepare_model(model: SceneGraphModel, device_config: DeviceConfig, cache: BatchLoader | None) -> DeviceConfig:
    """Put `model` in evaluation mode, and return `device_config` with the batch size to use."""
    model.eval()
    if cache is not None:
        return replace(device_config, batch_size=_CACHED_BATCH_SIZE)
    model.vision.freeze_weights(model.vision.select_frozen_dtype(device_config))
    return device_config


def _map_batches[T](
    model: SceneGraphModel,
    graphs: Sequence[SceneGraph],
    device_config: DeviceConfig,
    cache: BatchLoader | None,
    submit_batch: Callable[[Batch], Callable[[], list[T]]],
) -> Iterator[tuple[SceneGraph, T]]:
    """Run `submit_batch` on this rank's shard of each global batch, and yield the results of all ranks in order."""
    batch_size, load_batch = device_config.inference_batch_size, cache or create_image_loader(model)
    steps = list(iterate_batches(graphs, batch_size * distributed.get_world_size()))
    shards = (step[batch_size * distributed.get_rank() :][:batch_size] for step in steps)
    batches = prefetch_items(lambda x: load_batch(x) if x else None, shards, device_config.loader_thread_count)
    pending = overlap_batches((list if x is None else submit_batch(x) for x in batches), device_config.device)
    for step, collect_results in zip(track_progress(steps, "evaluating", len(steps)), pending, strict=True):
        yield from zip(step, distributed.gather_items(collect_results()), strict=True)
