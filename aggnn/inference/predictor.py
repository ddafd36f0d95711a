"""`Predictor`, the Python interface for predicting scene graphs with a trained run."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO
from itertools import groupby
from os import PathLike, fsdecode
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from PIL import Image, ImageSequence

from aggnn.config import TASKS, Rank, Task
from aggnn.data.box_diagnostics import BoxDiagnostics, BoxProblem, find_box_problem
from aggnn.data.image_io import copy_file, copy_image
from aggnn.data.names import NameIndex
from aggnn.errors import InputError
from aggnn.inference.external_detections import DetectionReader, ExternalDetections
from aggnn.inference.frames import Frame, check_frame, copy_frame, is_sequence
from aggnn.inference.graph_filter import GraphFilter
from aggnn.inference.inputs import ImageFile, check_box_convention, find_image_files, match_detections
from aggnn.inference.label_names import LabelDecoder, Names, read_names
from aggnn.inference.label_resolver import LabelResolver, to_labeled_boxes
from aggnn.inference.pipeline import DEFAULT_TOP_K, DecodingConfig
from aggnn.inference.preprocessing import Preprocessor, StagedImage
from aggnn.inference.runner import InferenceRunner, overlap_batches
from aggnn.inference.truncation import enlarge_decoding
from aggnn.model.model import SceneGraphModel, check_node_count
from aggnn.run.directory import Run
from aggnn.runtime.arguments import convert_argument, convert_options
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.prefetch import iterate_batches, prefetch_items
from aggnn.runtime.profiling import record_range
from aggnn.structures.prediction import Prediction, to_prediction

Source = str | PathLike[str]
type _Input = ImageFile | Image.Image | BytesIO | InputError
type _Result = tuple[ImageFile | None, Prediction | InputError]

_NAME_LIST_CACHE_SIZE = 8

logger = logging.getLogger("aggnn")


class Options(TypedDict, total=False):
    """Keyword options of `aggnn.load`, `Predictor.predict` and `Predictor.predict_all`.

    An option passed to a call overrides the one passed to `aggnn.load`.

    Attributes:
        all: Return the unfiltered ranking instead of a graph: every object, the best 100 relations with one predicate
            per ordered pair, and the best 100 without that constraint. With `min_score` or `top`, every triplet that
            passes is returned. Default: False.
        min_score: The minimum relation score, in [0, 1]. Default: the threshold that training fitted on the validation
            set, or 0 with `all` or `top`.
        top: The maximum number of relations, at least 1. Default: no limit.
        min_object_score: The minimum object score, in [0, 1]. An object below it is removed with its relations.
            Default: a detected object is kept if it scores 0.25 or has a relation, and every input box is kept.
        classes: Additional class names to detect, as a list or a comma-separated string. Names outside the vocabulary
            require a run with the frozen open-vocabulary detector. A listed class is never suppressed by another class
            on the same box.
        predicates: Additional predicates, in words, as a list or a comma-separated string. A name outside the
            vocabulary is interpolated from the known predicates, with a text encoder that is downloaded on first use.
            Every listed predicate is favored over the others.
        names: The class names for numeric labels in `boxes`: "coco" (category ids 1 to 90), "coco80" (indices 0 to
            79), a list indexed from 0, a mapping from id to name, or the path of a JSON file that holds such a list or
            mapping, COCO annotations, or `id2label`.
    """

    all: bool
    min_score: float | None
    top: int | None
    min_object_score: float | None
    classes: Sequence[str] | str | None
    predicates: Sequence[str] | str | None
    names: Names | None


class _Request(NamedTuple):
    """The resolved options of one call."""

    model: SceneGraphModel  # extended by the `classes` and `predicates` options
    graph_filter: GraphFilter
    decoding: DecodingConfig
    names: Names | None


class _Job(NamedTuple):
    """One decoded image, and its external detections in pixel coordinates."""

    name: str
    image: Image.Image | StagedImage
    size: tuple[int, int]  # the width and height of the upright image, before resizing
    detections: ExternalDetections | None

    @property
    def task(self) -> Task:
        return "sgdet" if self.detections is None else "predcls" if any(self.detections.labels) else "sgcls"


class Predictor:
    """Predicts scene graphs with a trained run. Create one with `aggnn.load`. Threads may share it.

    Args:
        run: The run directory, or "starter" for the bundled run.
        device_config: The device, precision and batch size.
        rank: The rank of the graph encoder, or "full". Default: the rank used in training.
        balance: The strength, in [0, 1], of the adjustment toward rare predicates. Without the `all` option it changes
            only each pair's predicate, not the selected pairs or their scores.
        prune: Whether to skip unlikely pairs before the relation head. Default: the run's `graph.prune`.
        **options: The default `Options` of every call.

    Attributes:
        vocabulary: The run's class and predicate names. Index 0 of both is the background.
        model: The underlying `torch.nn.Module`, on the device.
        device_config: The device, precision and batch size in use.

    Raises:
        InputError: The run cannot be loaded, or an argument is invalid.
        TypeError: An option name is unknown.
    """

    def __init__(
        self,
        run: Path,
        device_config: DeviceConfig,
        rank: Rank | None = None,
        balance: float = 0.0,
        prune: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._run_directory, self.device_config, self._options = run, device_config, _convert_options(options)
        self._decoding = DecodingConfig(prune, balance, top=None, pair_statistics=False, preserve_max=True)
        self.model = Run.from_directory(run).load_model(rank).to(device_config.device)
        self.model.vision.freeze_weights(self.model.vision.select_frozen_dtype(device_config))
        self.vocabulary, self._label_resolver = self.model.vocabulary, LabelResolver()
        self._add_names = lru_cache(_NAME_LIST_CACHE_SIZE)(partial(_add_names, self.model))
        self._detection_reader = DetectionReader()
        self._build_request({})  # validates the options
        self._thresholds = {task: self.model.get_calibration(task).threshold for task in TASKS}
        self._clutter_rules = self.model.build_clutter_rules()
        self._preprocessor = Preprocessor(self.model.vision.transform, device_config.device)
        self._runner = InferenceRunner(self.model, device_config)

    @overload
    def predict(
        self, image: Frame, boxes: Any = None, labels: Any = None, scores: Any = None, **options: Unpack[Options]
    ) -> Prediction: ...
    @overload
    def predict(
        self, image: Any, boxes: Any = None, labels: Any = None, scores: Any = None, **options: Unpack[Options]
    ) -> Prediction | Any: ...
    def predict(
        self, image: Any, boxes: Any = None, labels: Any = None, scores: Any = None, **options: Unpack[Options]
    ) -> Prediction | Iterable[Prediction]:
        """Predict the scene graph of one image, or of each image in a directory or an iterable.

        Args:
            image: A path, a Pillow image, the bytes of an image file, or an RGB array or tensor of shape [H, W, 3] or
                [3, H, W], as uint8 or as floats in [0, 1]. Grayscale [H, W] and 1 or 4 channels are accepted too. Also
                a directory, which is searched recursively, or an iterable of images, such as an [N, H, W, 3] array.
                Each item is copied before the next is requested, so a video reader may reuse its buffer.
            boxes: The bounding boxes of a single image: numbers of shape [n, 4], as x1, y1, x2, y2 in pixels of the
                upright (EXIF-transposed) image, or the unmodified output of torchvision, transformers, Ultralytics,
                supervision, Detectron2 or MMDetection, or COCO results. All of them appear in the result, in order.
                Default: the run's detector finds the boxes.
            labels: One class name, class id (see the `names` option) or None for each of the n boxes. Overrides the
                labels in `boxes`. The model predicts a missing label. An unknown name becomes a novel class if the
                run has the frozen detector; otherwise it is treated as missing, with a warning.
            scores: The confidence of each box, floats of shape [n] in [0, 1], which scale the scores of its relations.
                Overrides the scores in `boxes`. Default: 1.
            **options: `Options` that override those of `aggnn.load`.

        Returns:
            A `Prediction` for one image. A list of them for a directory, a list or a tuple, and a lazy iterator for
            any other iterable. Boxes are x1, y1, x2, y2 in pixels of the upright image, and relations are sorted by
            descending score.

        Raises:
            InputError: An argument is invalid, an image cannot be read, the run has no detector and `boxes` is None,
                or the model's output is not finite. If `image` is a directory, an unreadable image in it is skipped
                with a warning instead.
            TypeError: An option name is unknown.
        """
        if boxes is None and (labels is not None or scores is not None):
            raise InputError("labels and scores require boxes, got boxes=None")
        path = _convert_path(image, "image") if isinstance(image, str | PathLike) else None
        if path.is_dir() if path else is_sequence(image):
            if boxes is not None:
                raise InputError(
                    "boxes requires a single image, got a directory or an iterable; call predict per image"
                )
            results = self.iterate_results([path] if path else image, None, "image", **options)
            graphs = _unwrap_results(results, skip_errors=path is not None)
            return list(graphs) if path or isinstance(image, list | tuple) else graphs
        request, name = self._build_request(options), fsdecode(image) if path else ""
        self._require_boxes_or_detector(boxes is not None)
        detections = None
        if boxes is not None:
            decoder = LabelDecoder(request.names, request.model.vocabulary.classes)
            detections = self._detection_reader.read_output(name or "predict", boxes, decoder, labels, scores)
        job = self._load_job(name, path or copy_frame(image, "image"), detections)
        if detections is not None:
            diagnostics = BoxDiagnostics(name or "predict", self.model.settings.vision.image_size)
            detections.add_to_diagnostics(diagnostics, name, job.size)
            diagnostics.check_boxes()
        return self._submit_jobs([job], request)()[0]

    def predict_all(
        self, paths: Source | Frame | Iterable[Source | Frame], boxes: Source | None = None, **options: Unpack[Options]
    ) -> Iterator[Prediction | InputError]:
        """Predict lazily for many images, and yield per-image errors instead of raising them.

        Args:
            paths: An image or directory, or an iterable of them, in any form that `predict` accepts as `image`.
            boxes: The path of external detections for all images: a JSON or JSON Lines file with an entry per image or
                per box (COCO results), or a directory with one `IMAGE_STEM.json` per image. All items of `paths` must
                then be paths. Default: the run's detector finds the boxes.
            **options: `Options` that override those of `aggnn.load`.

        Returns:
            An iterator with one item per image, in input order: its `Prediction`, or the `InputError` that explains
            why it has none.

        Raises:
            InputError: An argument or the box file is invalid, a path in a list of paths does not exist, or the run
                has no detector and `boxes` is None. During iteration, also if the model's output is not finite.
            TypeError: An option name is unknown.
        """
        items: Any = paths
        if not is_sequence(paths):
            items = [paths]
            if not isinstance(paths, str | PathLike):
                check_frame(paths, "paths")
        file = None if boxes is None else _convert_path(boxes, "boxes")
        return (result for _, result in self.iterate_results(items, file, **options))

    def iterate_results(
        self,
        items: Iterable[Source | Frame],
        boxes: Path | None,
        parameter: str = "paths",
        /,
        **options: Unpack[Options],
    ) -> Iterator[_Result]:
        """Run `predict_all`, and pair each result with the file that it came from. `aggnn predict` uses this.

        Args:
            items: The images and directories.
            boxes: The box file or directory, or None.
            parameter: The name of `items` in error messages.
            **options: `Options` that override those of `aggnn.load`.

        Returns:
            An iterator over pairs of an `ImageFile`, or None for an image in memory, and an item of `predict_all`.

        Raises:
            InputError: As for `predict_all`.
        """
        request, detections = self._build_request(options), None
        self._require_boxes_or_detector(boxes is not None)
        if boxes is not None:
            items = list(items)
            if len(paths := [Path(item) for item in items if isinstance(item, str | PathLike)]) < len(items):
                raise InputError(f"{boxes} identifies images by path; for images in memory, pass boxes to predict")
            decoder = LabelDecoder(request.names, request.model.vocabulary.classes)
            file = self._detection_reader.read_file(boxes, decoder)
            detections = match_detections((image_file.path for image_file in find_image_files(paths)), file)
            check_box_convention(detections, boxes, self.model.settings.vision.image_size)
            self._label_resolver(request.model, detections.values())  # processes all unknown labels at once

        def load_input(source: _Input) -> tuple[ImageFile | None, _Job | InputError]:
            if isinstance(source, InputError):
                return None, source
            try:
                if not isinstance(source, ImageFile):
                    return None, self._load_job(getattr(source, "name", ""), source, None)
                path = source.path
                if detections is not None and path not in detections:
                    raise InputError(f"{path}: {boxes} has no entry for this image; add one whose image is this path")
                return source, self._load_job(str(path), path, None if detections is None else detections[path])
            except InputError as error:
                return source if isinstance(source, ImageFile) else None, error

        def stream_results(sources: Iterable[_Input]) -> Iterator[_Result]:
            batch_size, thread_count = self.device_config.inference_batch_size, self.device_config.loader_thread_count
            batches = iterate_batches(prefetch_items(load_input, sources, thread_count, batch_size), batch_size)
            pending = ((x, self._submit_jobs([job for _, job in x if isinstance(job, _Job)], request)) for x in batches)
            for batch, collect_predictions in overlap_batches(pending, self.device_config.device):
                predictions = iter(collect_predictions())
                for image_file, job in batch:
                    yield image_file, next(predictions) if isinstance(job, _Job) else job

        if isinstance(items, list | tuple) and all(isinstance(item, str | PathLike) for item in items):
            paths = [_convert_path(item, f"{parameter}[{index}]") for index, item in enumerate(items)]
            return stream_results(find_image_files(paths))  # rejects a missing path before the first result
        return stream_results(_copy_items(items, parameter))

    def _build_request(self, call_options: Options) -> _Request:
        """Merge `call_options` into the default options, and validate them."""
        options: Any = self._options | _convert_options(call_options)
        name_lists, names = (
            (options.pop(key, None) or () for key in ("classes", "predicates")),
            options.pop("names", None),
        )
        model, labels = self._add_names(*(tuple(x.split(",") if isinstance(x, str) else x) for x in name_lists))
        graph_filter, decoding = GraphFilter(**options, requested_labels=labels), self._decoding
        if graph_filter.all:  # the filter drops the surplus, so `top` is rounded up to a bucket
            top = DEFAULT_TOP_K << ((int(graph_filter.top or DEFAULT_TOP_K) - 1) // DEFAULT_TOP_K).bit_length()
            decoding = replace(decoding, top=top, preserve_max=False)  # the ranking that `eval` scores
        return _Request(model, graph_filter, decoding, names)

    def _require_boxes_or_detector(self, has_boxes: bool) -> None:
        if not has_boxes and not self.model.has_detector:
            raise InputError(f"{self._run_directory} was trained without a detector; pass --boxes or boxes=")

    @record_range("load")
    def _load_job(self, name: str, source: Path | Image.Image | BytesIO, detections: ExternalDetections | None) -> _Job:
        """Decode `source`, and scale and validate its `detections`. `name` identifies the image in its prediction."""
        image, size = self._preprocessor.load_image(source)
        if detections is not None:
            location = name or "predict"
            check_node_count(self.model.settings, location, len(detections.boxes))
            detections = detections.resize(location, size)
            if (problem := find_box_problem(detections.boxes, size)) in (BoxProblem.NORMALIZED, BoxProblem.OUTSIDE):
                raise InputError(f"{location}: the image is {size[0]} x {size[1]} pixels, and its boxes {problem}")
        return _Job(name, image, size, detections)

    def _submit_jobs(self, jobs: Sequence[_Job], request: _Request) -> Callable[[], list[Prediction]]:
        """Launch `jobs`, batched by task, and return a function that waits for their predictions."""
        pending = []
        for task, task_jobs in groupby(jobs, lambda job: job.task):
            group = list(task_jobs)
            model = self._label_resolver(request.model, [job.detections for job in group if job.detections])
            boxes = [to_labeled_boxes(job.detections, job.size, model.vocabulary) for job in group if job.detections]
            images = self._preprocessor.stack_images([job.image for job in group], [job.size for job in group])
            collect_results = self._runner.submit_batch(model, images, [task], request.decoding, boxes or None)
            pending.append((task, group, model.vocabulary, collect_results))

        def collect_predictions() -> list[Prediction]:
            predictions = []
            for task, group, vocabulary, collect_results in pending:
                for job, by_task in zip(group, collect_results(), strict=True):
                    result, graph_filter = by_task[task], request.graph_filter
                    if decoding := enlarge_decoding(job.name, result, request.decoding, graph_filter, self.model):
                        predictions += self._submit_jobs([job], request._replace(decoding=decoding))()
                        continue
                    graph = graph_filter(result.graph, self._thresholds[task], task == "sgdet", self._clutter_rules)
                    predictions.append(to_prediction(job.name, job.size, graph, vocabulary))
            return predictions

        return collect_predictions


def _add_names(
    model: SceneGraphModel, classes: tuple[str, ...], predicates: tuple[str, ...]
) -> tuple[SceneGraphModel, tuple[int, ...]]:
    """Return a copy of `model` that also detects `classes` and states `predicates`, and the labels of `classes`."""
    model = model.extend_classes(classes, detect=True).extend_predicates(predicates)
    return model, tuple(NameIndex(model.vocabulary.classes).get_indices(classes).tolist())


def _convert_options(options: Options) -> dict[str, Any]:
    """Validate and copy `options`. A file of `names` is read only when there are labels to decode."""
    result = convert_options(options, Options)
    if not isinstance(names := options.get("names"), str | PathLike | None):
        result["names"] = read_names(names).labels
    return result


def _convert_path(value: object, parameter: str) -> Path:
    """Convert the `value` of `parameter` to a `Path`, or raise `InputError`."""
    if value == "":  # `Path` would read it as the working directory
        raise InputError(f"{parameter} must not be an empty string")
    return value if isinstance(value, Path) else Path(convert_argument(value, Source, parameter))


def _copy_items(items: Iterable[object], parameter: str) -> Iterator[_Input]:
    """Copy each of `items` before the next is requested. Files are copied too, since a generator may overwrite them."""
    for index, item in enumerate(items):
        try:
            if isinstance(item, str | PathLike):
                path = _convert_path(item, f"{parameter}[{index}]")
                yield from [buffer] if (buffer := copy_file(path)) else find_image_files([path])
            elif isinstance(items, ImageSequence.Iterator):
                yield copy_image(items.im)
            else:
                yield copy_frame(item, f"{parameter}[{index}]")
        except InputError as error:
            yield error


def _unwrap_results(results: Iterable[_Result], skip_errors: bool) -> Iterator[Prediction]:
    """Yield the predictions in `results`. An error is logged if `skip_errors` is true, and raised otherwise."""
    for _, result in results:
        if not isinstance(result, InputError):
            yield result
        elif skip_errors:
            logger.warning("%s", result)
        else:
            raise result
