"""Reading and validation of external detections, for `aggnn predict`, `aggnn eval` and `Predictor`.

A box file is JSON Lines or a JSON list, with one entry per image, or one per box as in COCO results:

* `{"image": "a.jpg", "objects": [{"label": "person", "score": 0.9, "box": [12, 40, 180, 370]}]}`. `image` is the
  image's path or a suffix of it, with or without the extension. An image without an entry is an error. `objects` may
  hold the JSON of any supported library, and columns such as `boxes`, `labels` and `scores` may replace it.
* `{"image_id": 139, "category_id": 1, "bbox": [12, 40, 168, 330], "score": 0.9}`. `bbox` is x, y, width, height, the id
  139 matches `000000000139.jpg`, and an image without an entry has no objects.

Ultralytics' `to_json()` and MMDetection's `preds/` name no image. Pass a directory with `a.json` for `a.jpg`, or one
such file for one image.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from reprlib import repr as abbreviate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggnn.data.box_diagnostics import BoxDiagnostics
from aggnn.data.dataset import has_same_aspect_ratio, scale_boxes
from aggnn.data.detector_outputs import (
    IMAGE_FIELDS,
    get_fields,
    is_record,
    parse_output,
    report_ignored_fields,
    to_builtin,
)
from aggnn.data.graph import to_float32, validate_boxes
from aggnn.data.json_io import quote_text, read_json, read_json_lines, read_prefix
from aggnn.errors import InputError
from aggnn.inference.label_names import LabelDecoder

type _Builder = Callable[[str, Any], ExternalDetections]  # `_build_detections`, from `location` on
type _ImageKey = tuple[str, tuple[int, int] | None]  # an image's key, and its size if known


@dataclass(frozen=True, slots=True, eq=False)
class ExternalDetections:
    """One image's validated detections."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2
    labels: list[str | None]  # None: the model predicts the label
    scores: NDArray[np.float32]  # [n]
    size: tuple[int, int] | None = None  # the declared width and height that `boxes` refer to
    normalized: bool = False  # `boxes` are fractions of the width and height

    def resize(self, location: str, size: tuple[int, int]) -> "ExternalDetections":
        """Scale the boxes to the pixels of an image of `size`, which must have the declared aspect ratio."""
        if self.size and not has_same_aspect_ratio(self.size, size):
            raise InputError(
                f"{location}: the image is {size[0]} x {size[1]} pixels, but its boxes refer to {self.size[0]} x "
                f"{self.size[1]}, a different aspect ratio; use pixel coordinates of the upright image"
            )
        boxes = scale_boxes(self.boxes, (1, 1) if self.normalized else self.size or size, size)
        return replace(self, boxes=boxes, size=size, normalized=False)

    def add_to_diagnostics(self, diagnostics: BoxDiagnostics, image: str, image_size: tuple[int, int]) -> None:
        """Add the boxes of `image` to `diagnostics` at their declared size, since scaling hides a wrong convention."""
        size = self.size or image_size
        diagnostics.add_image(image, self.resize(image, size).boxes, size)


NO_DETECTIONS = ExternalDetections(np.empty((0, 4), np.float32), [], np.empty(0, np.float32))


class DetectionFile(NamedTuple):
    """The contents of a box file, or of a directory of such files."""

    path: Path
    by_image: dict[str, ExternalDetections]  # by the image's key, as written in the file
    sparse: bool  # an image with no entry has no detections
    anonymous: bool = False  # the file names no image, so its only key is the file's stem


class DetectionReader:
    """Reads external detections, and warns once about each field that it ignores."""

    def __init__(self) -> None:
        self._reported_fields: set[str] = set()

    def read_output(
        self, location: str, output: Any, decoder: LabelDecoder, labels: Any = None, scores: Any = None
    ) -> ExternalDetections:
        """Read a detector's `output` for one image, or an [n, 4] array. `labels` and `scores` override its fields."""
        ignored_fields: set[str] = set()
        detections = _build_detections(decoder, ignored_fields, location, output, labels, scores)
        self._report_new_fields(location, ignored_fields)
        return detections

    def read_file(self, path: Path, decoder: LabelDecoder) -> DetectionFile:
        """Read JSON or JSON Lines with an entry per image or per box, or a directory of `IMAGE_STEM.json` files."""
        ignored_fields: set[str] = set()
        build = partial(_build_detections, decoder, ignored_fields)
        file = _read_directory(path, build) if path.is_dir() else _read_entries(path, build, decoder)
        self._report_new_fields(str(path), ignored_fields)
        return file

    def _report_new_fields(self, location: str, fields: set[str]) -> None:
        report_ignored_fields(location, fields - self._reported_fields)
        self._reported_fields |= fields


def _read_directory(path: Path, build: _Builder) -> DetectionFile:
    """Read each JSON file under `path` as the detections of the image with the same relative path and stem."""
    files = sorted(path.rglob("[!.]*.json", case_sensitive=False))
    if not files:
        raise InputError(f"{path}: the directory has no .json file; save each image's detections as IMAGE_STEM.json")
    by_image = {str(file.relative_to(path).with_suffix("")): build(str(file), read_json(file, Any)) for file in files}
    return DetectionFile(path, by_image, sparse=False)


def _iterate_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each top-level entry's location, for messages, and its value."""
    first_line, _, rest = read_prefix(path).lstrip().partition(b"\n")
    if first_line.startswith(b"[") or (rest.strip() and not first_line.rstrip().endswith(b"}")):
        document = read_json(path, Any)
        entries = document if isinstance(document, list) else [document]
        return ((f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1))
    if not first_line:
        raise InputError(f"{path}: the file is empty; write one line per image")
    return ((f"{path}, line {number}", entry) for number, entry in read_json_lines(path, Any))


def _read_entries(path: Path, build: _Builder, decoder: LabelDecoder) -> DetectionFile:
    """Read the file at `path`, and group its entries by image."""
    by_image: dict[str, ExternalDetections] = {}
    records: defaultdict[_ImageKey, list[Any]] = defaultdict(list)
    anonymous_entries: list[Any] = []

    def add_image(location: str, key: str, size: tuple[int, int] | None, output: Any) -> None:
        detections = build(location, output)
        if key in by_image:
            raise InputError(f"{location}: duplicate entry for image {quote_text(key)}; put all its boxes in one entry")
        by_image[key] = replace(detections, size=detections.size or size)

    for location, entry in _iterate_entries(path):
        if not isinstance(entry, dict):
            raise InputError(f"{location}: expected a JSON object, got {abbreviate(entry)}")
        fields = get_fields(entry)
        image = _identify_image(location, fields, decoder)
        if (by_image or records) if image is None else anonymous_entries:
            raise InputError(f"{location}: only some entries name their image; add image or image_id to every entry")
        if image is None:
            anonymous_entries.append(fields)
        elif is_record(fields):
            records[image].append(fields)
        else:
            add_image(location, *image, fields)
    for (key, size), entries in records.items():
        add_image(f"{path}, image {quote_text(key)}", key, size, entries)
    if by_image:
        return DetectionFile(path, by_image, sparse=bool(records))
    return DetectionFile(path, {path.stem: build(str(path), anonymous_entries)}, sparse=False, anonymous=True)


def _identify_image(location: str, fields: dict[str, Any], decoder: LabelDecoder) -> _ImageKey | None:
    """Return the key of the image in `fields`, if any, with its size from the COCO annotation file of `names`."""
    images = decoder.names.images if decoder.names and "image" not in fields and "image_id" in fields else {}
    if (name := "image_id" if images else next((name for name in IMAGE_FIELDS if name in fields), None)) is None:
        return None
    value = fields[name]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int):
        raise InputError(f"{location}: {name} must be a path or an integer, got {abbreviate(value)}")
    if images and str(value) not in images:
        raise InputError(f"{location}: image {value} is not in the --names file; pass the detector's annotation file")
    return images.get(str(value), (str(value), None))


def _build_detections(
    decoder: LabelDecoder, ignored_fields: set[str], location: str, output: Any, labels: Any = None, scores: Any = None
) -> ExternalDetections:
    """Parse and validate `output`, and add the names of its unused fields to `ignored_fields`."""
    parsed = parse_output(location, output)
    boxes = validate_boxes(location, parsed.boxes_xyxy)
    if labels is not None:
        parsed.label_columns, parsed.zero_based = {"labels": to_builtin(labels)}, False
        parsed.class_names = None if decoder.names else parsed.class_names
    names = decoder.decode_labels(location, parsed, len(boxes))
    ignored_fields |= parsed.ignored_fields
    scores = _validate_scores(location, parsed.scores if scores is None else to_builtin(scores), len(boxes))
    return ExternalDetections(boxes, names, scores, parsed.size, parsed.normalized)


def _validate_scores(location: str, scores: Iterable[Any] | None, box_count: int) -> NDArray[np.float32]:
    """Convert `scores` to fp32 [box_count] in [0, 1]. A missing score is 1."""
    try:
        values = to_float32([1.0] * box_count if scores is None else [1.0 if x in (None, "") else x for x in scores])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{location}: scores must be numbers in [0, 1], got {abbreviate(scores)}") from None
    if values.shape != (box_count,):
        raise InputError(f"{location}: scores must have shape [{box_count}], one per box, got {list(values.shape)}")
    if not (is_valid := (values >= 0) & (values <= 1)).all():
        index = is_valid.argmin()
        raise InputError(f"{location}: objects[{index}].score must be in [0, 1], got {values[index]:g}")
    return values
