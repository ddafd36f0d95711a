"""Execution of the inference pipeline on a device: size buckets, CUDA graphs, and a single device-to-host copy."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from aggnn.config import Task
from aggnn.inference.pipeline import DecodingConfig, InferencePipeline, PipelineConfig
from aggnn.inference.postprocessing import InferenceResult, check_finite, to_scored_graph, unpad_result
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes, Regions
from aggnn.model.vision.base import FeatureMaps, ImageBatch, RegionExtractor, StaticDetector
from aggnn.runtime.cuda_graphs import GraphedFunction, round_to_bucket
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.profiling import record_range
from aggnn.structures.scene_graph import ScoredGraph

type BatchResults = list[dict[Task, InferenceResult]]
type _OutputKey = tuple[Task, str]
type _Layout = list[tuple[_OutputKey, torch.dtype, torch.Size]]

_MIN_SLOTS, _MIN_NOVEL_CLASSES = 16, 16  # the smallest buckets; larger ones are powers of two
_MAX_STATIC_PAIRS = 2**17  # per batch; above this, padding costs more than launches and synchronization do


class InferenceRunner:
    """Runs one model, and its copies from `extend_classes`. Thread-safe.

    The model's tensors must keep their addresses during the runner's lifetime. `capture=False` disables CUDA graphs.
    """

    def __init__(self, model: SceneGraphModel, device_config: DeviceConfig, capture: bool = True) -> None:
        self._device_config = device_config
        run_pipeline = partial(_run_pipeline, InferencePipeline(model), device_config)
        self._pipeline, self._eager_pipeline = (GraphedFunction(run_pipeline, device_config.device) for _ in range(2))
        self._backbone = GraphedFunction(partial(_run_backbone, model.vision, device_config), device_config.device)
        self._pipeline.enabled = self._backbone.enabled = capture and self._pipeline.enabled
        self._eager_pipeline.enabled = False
        self._lock = Lock() if self._pipeline.enabled else nullcontext()  # threads share the graphs' memory
        self._last_copy: torch.cuda.Event | None = None

    @torch.inference_mode()
    def submit_batch(
        self,
        model: SceneGraphModel,
        images: ImageBatch,
        tasks: Sequence[Task],
        decoding: DecodingConfig,
        input_boxes: Sequence[Boxes] | None = None,
        detections: Sequence[Boxes] | None = None,
        cached_regions: Regions | None = None,
    ) -> Callable[[], BatchResults]:
        """Launch one batch. This synchronizes with a GPU only for Faster R-CNN and for very large batches.

        Args:
            model: the runner's model, or a copy with novel classes.
            images: the batch. With `cached_regions` it needs no pixels, but SGDet needs the cached feature maps.
            tasks: the tasks to run.
            decoding: the decoding options of all tasks.
            input_boxes: each image's boxes, for PredCls and SGCls.
            detections: each image's boxes for SGDet, which replace those of the model's detector.
            cached_regions: the precomputed regions of `input_boxes`.

        Returns:
            A function that waits for the batch, and returns each image's results or raises `NonFiniteError`.
        """
        device, vision, image_count = self._device_config.device, model.vision, len(images.sizes)
        provided = {"input_boxes": input_boxes, "detections": detections}
        boxes = {name: list(map(to_scored_graph, x)) for name, x in provided.items() if x is not None}
        input_sources, sources = boxes.get("input_boxes"), boxes.get("detections")
        with self._lock:
            if self._last_copy is not None:  # the previous caller may have used another stream
                torch.cuda.current_stream(device).wait_event(self._last_copy)
            detects_eagerly = "sgdet" in tasks and detections is None and not isinstance(vision, StaticDetector)
            if cached_regions is None and (detects_eagerly or not vision.has_static_backbone):
                images = self._add_feature_maps(vision, images)
            if detects_eagerly:
                with record_range("detector"), self._device_config.enable_autocast():
                    detected = model.detector.detect_objects(images)
                sources = [to_scored_graph(x.output) for x in detected]
                boxes["detections"] = [to_scored_graph(x.graph_input) for x in detected]
            inputs = self._build_inputs(model, images, tuple(tasks), decoding, boxes, cached_regions)
            run = self._pipeline if inputs["config"].static else self._eager_pipeline
            buffer, outputs = run(**inputs)
            buffer, copy_done = buffer.to("cpu", non_blocking=True, copy=True), None
            if device.type == "cuda":
                self._last_copy = copy_done = torch.cuda.current_stream(device).record_event()
        layout = [(key, x.dtype, x.shape) for key, x in outputs.items()]

        @record_range("postprocessing")
        def collect_results() -> BatchResults:
            if copy_done is not None:
                copy_done.synchronize()
            arrays = _split_buffer(buffer.numpy(), layout)
            results: BatchResults = [{} for _ in range(image_count)]
            for task in tasks:
                check_finite(arrays[task], image_count)
                task_sources = sources if task == "sgdet" else input_sources
                for index, by_task in enumerate(results):
                    by_task[task] = unpad_result(arrays[task], index, task_sources[index] if task_sources else None)
            return results

        return collect_results

    def _add_feature_maps(self, vision: RegionExtractor, images: ImageBatch) -> ImageBatch:
        """Run the backbone outside the pipeline. It is launch-bound, and so captured, only for a single image."""
        backbone = self._backbone if len(images.sizes) == 1 else partial(_run_backbone, vision, self._device_config)
        pixels = images.pixels.to(self._device_config.device, non_blocking=True)
        images = ImageBatch(pixels, images.resized_sizes, images.sizes)
        return vision.attach_feature_maps(images, lambda x: backbone(pixels=x))

    def _build_inputs(
        self,
        model: SceneGraphModel,
        images: ImageBatch,
        tasks: tuple[Task, ...],
        decoding: DecodingConfig,
        box_lists: dict[str, list[ScoredGraph]],
        cached_regions: Regions | None,
    ) -> dict[str, Any]:
        """Build the arguments of `InferencePipeline.forward`, padded to their buckets if a graph will replay them."""
        slot_counts = {name: max(1, *(len(x.boxes) for x in entries)) for name, entries in box_lists.items()}
        detection_count = decoding.detections or model.settings.vision.detections
        detection_count *= "sgdet" in tasks and "detections" not in box_lists
        batch_size = image_count = len(images.sizes)
        batch_bucket = min(round_to_bucket(image_count, 1), max(image_count, self._device_config.inference_batch_size))
        slot_buckets = {name: round_to_bucket(count, _MIN_SLOTS) for name, count in slot_counts.items()}
        static = self._pipeline.enabled or self._device_config.device.type == "cuda"
        static &= batch_bucket * max([detection_count, *slot_buckets.values()]) ** 2 <= _MAX_STATIC_PAIRS
        if is_bucketed := static and self._pipeline.enabled:
            batch_size, slot_counts = batch_bucket, slot_buckets

        by_image = {"pixels": images.pixels} if cached_regions is None else {"thumbnails": cached_regions.thumbnails}
        inputs: dict[str, Any] = _pad_rows(by_image | images.feature_maps, batch_size)
        inputs["sizes"] = torch.from_numpy(np.array(images.sizes + [(1, 1)] * (batch_size - image_count), np.float64))
        inputs |= {name: stack_slots(entries, batch_size, slot_counts[name]) for name, entries in box_lists.items()}
        if cached_regions is not None and "input_boxes" in box_lists:
            has_padding = static or not len(cached_regions.boxes)
            row_count = batch_size * slot_counts["input_boxes"] if has_padding else len(cached_regions.boxes)
            inputs |= _pad_rows({"features": cached_regions.features, "evidence": cached_regions.evidence}, row_count)
        if (novel_classes := model.graph.novel_classes) is not None:
            class_count = len(novel_classes.queries)
            row_count = round_to_bucket(class_count, _MIN_NOVEL_CLASSES) if is_bucketed else class_count
            inputs |= _pad_rows(novel_classes._asdict(), row_count)
        if (novel_predicates := model.novel_predicates) is not None:
            gains = novel_predicates.predicate_gains
            row_count = round_to_bucket(len(gains), _MIN_NOVEL_CLASSES) if is_bucketed else len(gains)
            inputs |= novel_predicates._asdict() | _pad_rows({"predicate_gains": gains}, row_count)
        return inputs | {"config": PipelineConfig(tasks, decoding, static, model.novel_query_count)}


def overlap_batches[T](pending: Iterable[T], device: torch.device) -> Iterator[T]:
    """Yield the items of `pending`, each of which launches a batch. On a GPU, launch the next one before yielding."""
    queue = []
    for item in pending:
        queue.append(item)
        if len(queue) > (device.type == "cuda"):
            yield queue.pop(0)
    yield from queue


def stack_slots(images: Sequence[ScoredGraph], batch_size: int, slot_count: int) -> Tensor:
    """Pad the objects of `images` to the `input_boxes` format of `InferencePipeline.forward`."""
    table = np.zeros((batch_size, slot_count, 7), np.float32)
    for index, image in enumerate(images):
        slots = table[index, : len(image.boxes)]
        slots[:, :4], slots[:, 4], slots[:, 5], slots[:, 6] = image.boxes, image.labels, image.object_scores, 1
    return torch.from_numpy(table)


def _run_pipeline(
    pipeline: InferencePipeline, device_config: DeviceConfig, **inputs: Any
) -> tuple[Tensor, dict[_OutputKey, Tensor]]:
    """Return all outputs concatenated as bytes, and the outputs in that order: widest dtype first, for alignment."""
    with device_config.enable_autocast():
        outputs = dict(sorted(pipeline(**inputs).items(), key=lambda item: -item[1].element_size()))
    # `flatten` would keep the stride of a single element, which cannot be viewed as bytes.
    flat = (x.contiguous().as_strided([x.numel()], [1]) for x in outputs.values())
    return torch.cat([x.view(torch.uint8) for x in flat]), outputs


def _run_backbone(vision: RegionExtractor, device_config: DeviceConfig, pixels: Tensor) -> FeatureMaps:
    with device_config.enable_autocast():
        return vision.compute_feature_maps(pixels)


def _split_buffer(buffer: NDArray[np.uint8], layout: _Layout) -> dict[Task, dict[str, NDArray[Any]]]:
    """Return views of `buffer` by task and output name. `layout` lists the outputs in the buffer's order."""
    arrays, offset = defaultdict[Task, dict[str, NDArray[Any]]](dict), 0
    for (task, name), dtype, shape in layout:
        arrays[task][name] = array = np.ndarray(shape, _get_numpy_dtype(dtype), buffer, offset)
        offset += array.nbytes
    return arrays


@lru_cache
def _get_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype).numpy().dtype


def _pad_rows(tensors: dict[str, Tensor], row_count: int) -> dict[str, Tensor]:
    """Pad the first dimension of each of `tensors` with zeros to `row_count`."""
    return {
        name: functional.pad(x, (0, 0) * (x.dim() - 1) + (0, padding)) if (padding := row_count - x.shape[0]) else x
        for name, x in tensors.items()
    }
