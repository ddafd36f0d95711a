"""Bounding box formats that a detector's output may declare, and their conversion to x1, y1, x2, y2.

Boxes are x1, y1, x2, y2 in pixels of the upright image, unless the output or the entry has one of these fields:

* `box_format`, `bbox_format`, `format` or `bbox_mode`: `xyxy`, `xywh` (`coco`), `cxcywh`, `yxyx`, `yolo`, a rotated
  format of torchvision, or a `BoxMode` of Detectron2. A rotated box becomes the axis-aligned box that encloses it.
* `"normalized": true`: coordinates are fractions of the image's width and height. `yolo` implies it.
* `width` and `height`, or the library's own image size: boxes are scaled to the image. Another aspect ratio is an
  error.

Outside COCO results, a `bbox` requires a declared format. Boxes that appear to be in an undeclared format are rejected,
by the checks of `aggnn inspect`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggnn.errors import InputError


class BoxFormat(NamedTuple):
    """A coordinate layout, such as "xywh", and its unit."""

    layout: str
    normalized: bool = False  # coordinates are fractions of the image's width and height

    @property
    def coordinate_count(self) -> int:
        return _ROTATED_COORDINATE_COUNTS.get(self.layout, 4)


_ROTATED_COORDINATE_COUNTS = {"xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
_DETECTRON2_BOX_MODES = ("xyxy_abs", "xywh_abs", "xyxy_rel", "xywh_rel", "xywha_abs")
_FORMATS = {
    name: box_format
    for box_format, names in {
        BoxFormat("xyxy"): "xyxy xyxy_abs x1y1x2y2 ltrb pascal_voc",
        BoxFormat("xywh"): "xywh xywh_abs ltwh coco",
        BoxFormat("cxcywh"): "cxcywh",
        BoxFormat("yxyx"): "yxyx",
        BoxFormat("xyxy", normalized=True): "xyxyn xyxy_rel albumentations",
        BoxFormat("xywh", normalized=True): "xywh_rel",
        BoxFormat("cxcywh", normalized=True): "cxcywhn yolo",
        BoxFormat("xywhr"): "xywhr",
        BoxFormat("cxcywhr"): "cxcywhr xywha_abs",
        BoxFormat("xyxyxyxy"): "xyxyxyxy",
    }.items()
    for name in names.split()
}


def parse_box_format(location: str, field: str, value: Any) -> BoxFormat:
    """Parse the `value` of `field`: a name, a torchvision `BoundingBoxFormat`, or a Detectron2 `BoxMode`."""
    name = str(getattr(value, "name", value)).strip().casefold()
    if field == "bbox_mode":
        name = {str(index): mode for index, mode in enumerate(_DETECTRON2_BOX_MODES)}.get(name, name)
    if name not in _FORMATS:
        raise InputError(f"{location}: {field} must be one of {', '.join(_FORMATS)}, got {value!r}")
    return _FORMATS[name]


def convert_to_xyxy(boxes: NDArray[np.float64], layout: str) -> NDArray[np.float64]:
    """Convert `boxes` [n, coordinate_count] to [n, 4]. A rotated box becomes the axis-aligned box that encloses it."""
    if layout in _ROTATED_COORDINATE_COUNTS:
        import torch  # imported lazily: both take seconds, and `aggnn score` needs them nowhere else
        from torchvision.ops import box_convert

        points = box_convert(torch.from_numpy(boxes), layout, "xyxyxyxy").numpy().reshape(-1, 4, 2)
        return np.hstack([points.min(1), points.max(1)])
    first, second = boxes[:, :2], boxes[:, 2:]
    match layout:
        case "xywh":
            return np.hstack([first, first + second])
        case "cxcywh":
            return np.hstack([first - second / 2, first + second / 2])
        case "yxyx":
            return boxes[:, [1, 0, 3, 2]]
    return boxes
