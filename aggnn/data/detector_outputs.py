"""Parsing of one image's detections by their field names, without importing the library that produced them.

An output is a list of records (one per box), a set of columns, or a container of either:

* torchvision: a detector's dictionary, or `tv_tensors.BoundingBoxes` in any format.
* transformers: a pipeline's list, or the result of `post_process_object_detection` or its grounded version.
* Ultralytics: `Results`, or its `boxes`, `obb`, `summary()`, `to_json()` or `to_df()`.
* supervision: `Detections`.
* Detectron2: `Instances`, or the predictor's dictionary.
* MMDetection: `DetDataSample`, `InstanceData`, the result of `DetInferencer`, or version 2's array for each class.
* COCO: a list of results with `bbox`, `category_id` and `score`.

Each field is consumed, is known metadata, or is listed once in a warning, as masks and track ids are. `"27"` and
`"LABEL_27"` are numeric labels, which require `--names`, unless the run has a class of that name.
"""

import logging
from collections.abc import Collection, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from itertools import zip_longest
from os import PathLike
from reprlib import repr as abbreviate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggnn.data.box_formats import BoxFormat, convert_to_xyxy, parse_box_format
from aggnn.data.json_io import decode_json, quote_text
from aggnn.data.validation import parse_declared_size
from aggnn.errors import InputError
from aggnn.limits import MAX_PIXELS

# Within each tuple, an earlier field takes precedence.
_CONTAINER_FIELDS = ("objects", "detections", "instances", "pred_instances", "predictions", "obb")
_BOX_FIELDS = ("xyxy", "box", "boxes", "bboxes", "pred_boxes", "bbox")
_SCORE_FIELDS = ("score", "scores", "confidence", "confidences", "conf")
_FORMAT_FIELDS = ("box_format", "bbox_format", "bbox_mode", "format")
_HEIGHT_WIDTH_FIELDS = ("orig_shape", "ori_shape", "canvas_size", "image_size")
_LABEL_FIELDS = (
    *("text_labels", "class_name", "class_names", "label_names", "label", "labels", "category_id", "category_name"),
    *("name", "category", "class_id", "class_ids", "class", "classes", "cls", "pred_classes"),
)
_COORDINATE_FIELDS = {
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"): "xyxyxyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("left", "top", "width", "height"): "xywh",
}
IMAGE_FIELDS = ("image", "file_name", "filename", "image_path", "img_path", "path", "image_id")
# These identify the image, describe the detector's preprocessing, or are derived from the boxes.
_METADATA_FIELDS = {
    *IMAGE_FIELDS,
    *("area", "orig_img", "speed", "save_dir", "is_track", "xywh", "xywhn", "xyxyn", "visualization"),
    *("img_id", "img_shape", "pad_shape", "batch_input_shape", "scale_factor"),
}
# These may be properties, which `vars` omits.
_ATTRIBUTES = (
    *(*_CONTAINER_FIELDS, *_BOX_FIELDS, *_SCORE_FIELDS, *_LABEL_FIELDS, *_HEIGHT_WIDTH_FIELDS),
    *("names", "id", "data"),
)

logger = logging.getLogger("aggnn")


@dataclass
class ParsedOutput:
    """One image's detections. Labels and scores are not validated yet."""

    boxes_xyxy: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 4)))
    label_columns: dict[str, Any] = field(default_factory=dict)  # by field name, in order of precedence
    scores: Any = None
    size: tuple[int, int] | None = None  # the declared width and height of the image
    box_format: BoxFormat | None = None  # as declared
    normalized: bool = False
    class_names: Any = None  # the detector's own mapping from class index to name
    zero_based: bool = False  # the library numbers its classes contiguously from 0
    ignored_fields: set[str] = field(default_factory=set)


def parse_output(location: str, output: Any) -> ParsedOutput:
    """Parse a detector's `output` for one image, or an [n, 4] array. `location` prefixes error messages."""
    parsed = ParsedOutput()
    if isinstance(output, str) and output.lstrip().startswith(("[", "{")):
        output = decode_json(output.encode(errors="replace"), Any, location)
    if isinstance(output, str | bytes | PathLike):
        raise InputError(f"{location}: boxes must be detections, got {abbreviate(output)}; use predict_all for a file")
    try:
        _parse_value(location, output, parsed)
    except RecursionError:
        raise InputError(f"{location}: the detections are nested too deeply; pass a flat list for one image") from None
    if parsed.normalized and (max_coordinate := parsed.boxes_xyxy.max(initial=0)) > 2:
        raise InputError(f"{location}: normalized coordinates must be in [0, 1], got {max_coordinate:g}")
    return parsed


def report_ignored_fields(location: str, fields: Collection[str]) -> None:
    """Log a warning that lists `fields`, unless there are none."""
    if fields:
        logger.warning("%s: ignored fields: %s", location, ", ".join(map(quote_text, sorted(fields))))


def is_record(fields: Collection[str]) -> bool:
    """Return whether `fields` are the field names of a single box."""
    return "box" in fields or "bbox" in fields or _find_coordinate_fields(fields) is not None


def get_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a mapping, a data frame or an object by lowercase name, omitting None values."""
    if isinstance(value, dict | Mapping):  # the check for a dict is faster
        fields = value
    elif hasattr(value, "_asdict"):
        fields = value._asdict()
    elif hasattr(value, "columns"):  # pandas, Polars
        fields = {name: value[name].to_list() for name in value.columns}
    else:
        fields = {name: getattr(value, name, None) for name in _ATTRIBUTES}
        fields |= {name: x for name, x in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        fields |= value.get_fields() if hasattr(value, "get_fields") else {}  # Detectron2
        # In supervision these hold more fields. In Ultralytics, `data` is the tensor behind the other attributes.
        for nested in (fields.pop("data", None), fields.pop("metadata", None)):
            if isinstance(nested, Mapping):
                fields |= {name: x for name, x in nested.items() if fields.get(name) is None}
    return {str(name).strip().casefold(): x for name, x in fields.items() if x is not None}


def to_builtin(values: Any) -> Any:
    """Convert the tensors and arrays in `values` to lists and Python scalars."""
    if isinstance(values, list | tuple):
        return [x if isinstance(x, (str, int, float)) else to_builtin(x) for x in values]
    if isinstance(values, range | KeysView | ValuesView):
        return to_builtin(list(values))
    return values.tolist() if hasattr(values, "tolist") else values


def _has_fields(value: Any) -> bool:
    """Return whether `value` has named fields, as opposed to being an array or a list of coordinates."""
    if isinstance(value, dict):
        return True
    if isinstance(value, list | tuple):  # a named tuple may be a plain box, or a set of columns
        return any(name in _BOX_FIELDS for name in getattr(value, "_fields", ()))
    if hasattr(value, "columns"):
        return all(isinstance(name, str) for name in value.columns)
    if hasattr(value, "__array__") or hasattr(value, "tensor"):
        return False
    return isinstance(value, Mapping) or any(hasattr(value, name) for name in (*_CONTAINER_FIELDS, *_BOX_FIELDS))


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple) or _has_fields(value)


def _parse_value(location: str, value: Any, parsed: ParsedOutput) -> None:
    """Parse `value`, which may be any level of a detector's output, into `parsed`."""
    if _has_fields(value):
        fields = get_fields(value)
        if is_record(fields) and not hasattr(value, "columns") and not _has_box_columns(fields):
            return _parse_value(location, [fields], parsed)
        _parse_image_fields(location, fields, parsed)
        return _parse_columns(location, fields, parsed)
    if not isinstance(value, list | tuple) or not value:
        return _parse_boxes(location, value, parsed)
    if all(isinstance(x, np.ndarray) and x.shape[1:] == (5,) for x in value):  # MMDetection 2: an array for each class
        rows, labels = np.concatenate(value), np.repeat(range(len(value)), list(map(len, value)))
        return _parse_columns(location, {"bboxes": rows[:, :4], "scores": rows[:, 4], "labels": labels}, parsed)
    if all(map(_has_fields, value)):
        records = list(map(get_fields, value))
        if any(is_record(record) and not _has_box_columns(record) for record in records):
            names = dict.fromkeys(name for record in records for name in record)
            return _parse_columns(location, {name: [record.get(name) for record in records] for name in names}, parsed)
        if len(value) > 1 and not any(name in records[0] for name in (*_CONTAINER_FIELDS, *_BOX_FIELDS)):
            return _parse_value(location, value[0], parsed)  # raises, with the field names
    elif not (isinstance(value[0], list | tuple) and all(map(_has_fields, value[0]))):
        return _parse_boxes(location, value, parsed)
    if len(value) > 1:
        raise InputError(f"{location}: boxes must be the result for one image, got results for {len(value)} images")
    return _parse_value(location, value[0], parsed)


def _has_box_columns(fields: Mapping[str, Any]) -> bool:
    """Return whether the box under a singular field name, such as `bbox`, is a column of boxes."""
    names = _find_coordinate_fields(fields)
    if names and "box" not in fields and "bbox" not in fields:
        return isinstance(to_builtin(fields[names[0]]), list)
    box = to_builtin(fields.get("box", fields.get("bbox")))
    return isinstance(box, list) and bool(box) and isinstance(box[0], list)


def _parse_image_fields(location: str, fields: dict[str, Any], parsed: ParsedOutput) -> None:
    """Move the image's size and the detector's class names from `fields` to `parsed`."""
    if not is_record(fields):  # in a record, width and height are those of the box
        width, height = (fields.pop(name, None) for name in ("width", "height"))
        parsed.size = _parse_size(location, width, height) or parsed.size
    for name in _HEIGHT_WIDTH_FIELDS:
        # Only Detectron2 defines the order of `image_size`.
        if name in fields and (name != "image_size" or "pred_boxes" in fields):
            shape = to_builtin(fields.pop(name))
            if not isinstance(shape, list) or len(shape) < 2:
                raise InputError(f"{location}: {name} must be (height, width), got {abbreviate(shape)}")
            parsed.size = _parse_size(location, shape[1], shape[0])
    if isinstance(fields.get("names"), Mapping):
        parsed.class_names = fields.pop("names")


def _parse_size(location: str, width: Any, height: Any) -> tuple[int, int] | None:
    """Return the declared (width, height), or None if there is none."""
    try:
        size = parse_declared_size(*(None if side in (None, "") else round(float(side)) for side in (width, height)))
        if size is None or max(size) <= MAX_PIXELS:
            return size
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{location}: width and height must be pixel counts, got {abbreviate((width, height))}")


def _parse_columns(location: str, fields: dict[str, Any], parsed: ParsedOutput) -> None:
    """Parse the box format, boxes, labels and scores in `fields` into `parsed`, and record the unused fields."""
    if "logits" in fields and "pred_boxes" in fields:
        raise InputError(f"{location}: logits and pred_boxes are raw outputs; call post_process_object_detection first")
    field_names = ", ".join(fields) or "none"
    for name in _FORMAT_FIELDS:
        if name in fields:
            _declare_format(location, parsed, name, _get_constant(location, name, fields.pop(name)))
    if "normalized" in fields:
        normalized = str(_get_constant(location, "normalized", fields.pop("normalized"))).casefold()
        if normalized not in ("true", "false", "1", "0"):
            raise InputError(f"{location}: normalized must be true or false, got {abbreviate(normalized)}")
        parsed.normalized = normalized in ("true", "1")

    containers = [name for name in _CONTAINER_FIELDS if _is_container(fields.get(name)) and not is_record(fields)]
    source = next((name for name in (*containers, *_BOX_FIELDS) if name in fields), None)
    if source and (containers or _has_fields(fields[source])):
        _parse_value(location, fields.pop(source), parsed)
        if source == "obb":
            parsed.ignored_fields.add("rotation")
    elif source:
        if source == "bbox" and not parsed.box_format and not any(map(_has_fields, _to_sequence(fields[source]))):
            if "image_id" not in fields and "category_id" not in fields:
                raise InputError(
                    f'{location}: bbox has no declared format; add "box_format": "xywh" or "xyxy", or rename it to box '
                    "if it is x1, y1, x2, y2"
                )
            parsed.box_format = BoxFormat("xywh")  # COCO
        _parse_boxes(location, fields.pop(source), parsed, f".{source}")
        parsed.zero_based = source == "bboxes" or "pred_classes" in fields or "cls" in fields
    elif names := _find_coordinate_fields(fields):
        columns = [_to_sequence(to_builtin(fields.pop(name))) for name in names]
        _parse_boxes(location, [dict(zip(names, box, strict=True)) for box in zip_longest(*columns)], parsed)
    else:
        raise InputError(f"{location}: no field holds boxes (got {field_names}); expected objects, boxes or box")

    if not containers:
        # Next to columns, a single `name` or `category` describes the image.
        labels = {name: to_builtin(fields[name]) for name in _LABEL_FIELDS if name in fields}
        labels = {name: x for name, x in labels.items() if isinstance(x, list) or name == "labels"}
        fields = {name: x for name, x in fields.items() if name not in labels}
        parsed.label_columns |= labels
        parsed.scores = next((to_builtin(fields.pop(name)) for name in _SCORE_FIELDS if name in fields), parsed.scores)
    parsed.ignored_fields |= {name for name, x in fields.items() if name not in _METADATA_FIELDS and not _is_empty(x)}


def _parse_boxes(location: str, boxes: Any, parsed: ParsedOutput, suffix: str = "") -> None:
    """Set `parsed.boxes_xyxy`. In messages, box i is called objects[i], followed by `suffix`."""
    if hasattr(boxes, "canvas_size"):  # torchvision's BoundingBoxes
        _declare_format(location, parsed, "format", boxes.format)
        parsed.size = _parse_size(location, *boxes.canvas_size[::-1])
    rows = to_builtin(getattr(boxes, "tensor", boxes))  # Detectron2 and MMDetection wrap theirs
    if not isinstance(rows, list):
        rows = to_builtin(np.asarray(rows))
    if not isinstance(rows, list):
        raise InputError(f"{location}: boxes must be a detector's output or rows of 4 numbers, got {abbreviate(boxes)}")
    box_format = parsed.box_format or BoxFormat("xyxy")
    if rows and isinstance(rows[0], Mapping):
        if (names := _find_coordinate_fields(get_fields(rows[0]))) is None:
            keys, expected = ", ".join(map(str, rows[0])), "xmin, ymin, xmax, ymax or x1, y1, x2, y2"
            raise InputError(f"{location}: objects[0]{suffix} has the keys {keys}; expected {expected}")
        box_format = box_format._replace(layout=_COORDINATE_FIELDS[names])  # named coordinates define their layout
        records = [get_fields(row) if isinstance(row, Mapping) else {} for row in rows]
        parsed.ignored_fields.update(name for record in records for name in record if name not in names)
        rows = [to_builtin([record.get(name) for name in names]) for record in records]
    count = box_format.coordinate_count
    coordinates = np.empty((len(rows), count))
    for index, row in enumerate(rows):
        try:
            if not isinstance(row, list) or len(row) != count or None in row:
                raise ValueError
            coordinates[index] = row
        except (TypeError, ValueError, OverflowError):
            name, expected = f"objects[{index}]{suffix}", f"{count} numbers ({box_format.layout})"
            raise InputError(f"{location}: {name} must be {expected}, got {abbreviate(row)}") from None
    with np.errstate(invalid="ignore", over="ignore"):  # `validate_boxes` reports non-finite coordinates
        parsed.boxes_xyxy = convert_to_xyxy(coordinates, box_format.layout)
    parsed.normalized |= box_format.normalized
    if count > 4:
        parsed.ignored_fields.add("rotation")


def _declare_format(location: str, parsed: ParsedOutput, name: str, value: Any) -> None:
    """Set `parsed.box_format` from the `value` of the field `name`, and reject a conflicting declaration."""
    box_format = parse_box_format(location, name, value)
    if parsed.box_format not in (None, box_format):
        raise InputError(f"{location}: the box format is declared twice, as {parsed.box_format} and {box_format}")
    parsed.box_format = box_format


def _find_coordinate_fields(fields: Collection[str]) -> tuple[str, ...] | None:
    """Return the first set of coordinate names that `fields` contains, or None."""
    return next((names for names in _COORDINATE_FIELDS if names[0] in fields and set(names) <= set(fields)), None)


def _get_constant(location: str, name: str, value: Any) -> Any:
    """Return the scalar `value` of the field `name`. If it is a column, all its entries must be equal."""
    first, *others = _to_sequence(value) or [None]
    if any(other != first for other in others):
        raise InputError(f"{location}: {name} must be the same for all boxes of an image, got {abbreviate(value)}")
    return first


def _to_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_empty(value: Any) -> bool:
    return all(x is None or (isinstance(x, str | list | dict) and not x) for x in _to_sequence(value))
