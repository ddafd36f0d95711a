"""Heuristics that distinguish a wrong bounding box convention from the occasional outliers of real datasets."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from aggnn.data.json_io import quote_text
from aggnn.errors import InputError
from aggnn.structures.boxes import compute_box_sizes

_MIN_VISIBLE_PIXELS = 8
_PERCENT = 100
_RELATIVE_SCALES = {_PERCENT: "percentages", 1000: "coordinates from 0 to 1000, or those of a resized copy"}
_MAX_AREA_FRACTION = 0.6  # an image is no evidence for a scale whose square covers a larger fraction of it
_WARNING_PROBABILITY, _ERROR_PROBABILITY = 0.1, 1e-5
_USE_PIXELS = "convert them to pixel coordinates of the image"

logger = logging.getLogger("aggnn")


class BoxProblem(Enum):
    """A problem with one image's boxes. Each value is a description and a fix."""

    NORMALIZED = "lie between 0 and 1, so they are normalized, not pixels", "multiply them by the width and the height"
    XYXY_AS_XYWH = (
        "cross the border as they do when a bbox is in xyxy format",
        "write a bbox as x, y, width, height, and a box as x1, y1, x2, y2",
    )
    OUTSIDE = "all lie outside the image", _USE_PIXELS
    TOO_LARGE = "mostly extend far past the border", _USE_PIXELS

    def __str__(self) -> str:
        return "; ".join(self.value)


def is_outside_image(boxes: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.bool_]:
    """Return a mask [n] of the xyxy `boxes` [n, 4] that do not intersect an image of `size` (width, height)."""
    return np.any((boxes[:, :2] > size) | (boxes[:, 2:] < 0), 1)


def find_box_problem(boxes: NDArray[np.float32], size: tuple[int, int] | None) -> BoxProblem | None:
    """Diagnose one image's xyxy `boxes` [n, 4], as read. Without `size`, only `NORMALIZED` can be detected."""
    if not len(boxes):
        return None
    # A normalized x + width is at most 2, and the VG150 layout multiplies it by the longer side over 1024.
    if size is None:
        return BoxProblem.NORMALIZED if 0 < boxes.max() <= 2 else None
    if 0 < boxes.max() <= max(2, max(size) / 500) and max(size) > _MIN_VISIBLE_PIXELS:
        return BoxProblem.NORMALIZED
    if is_outside_image(boxes, size).all():
        return BoxProblem.OUTSIDE
    if len(boxes) == 1 or (boxes[:, 2:] <= size).all():
        return None
    origins, sides, extents = boxes[:, :2] / size, compute_box_sizes(boxes) / size, (boxes[:, 2:] / size).max(1)
    # Every box would be valid if its width and height were x2 and y2. About 2% of real images also pass this test.
    if extents.max() > 1.05 and ((origins <= sides) & (sides <= 1.02)).all():
        return BoxProblem.XYXY_AS_XYWH
    return BoxProblem.TOO_LARGE if (extents > 1.1).mean() > 0.5 else None


def is_systematic(affected_count: int, image_count: int) -> bool:
    """Return whether `affected_count` of `image_count` images are too many to be isolated annotation errors."""
    return affected_count >= 3 and affected_count > image_count / 10


@dataclass
class _ScaleEvidence:
    """Evidence that coordinates run from 0 to `scale`, independent of the image size.

    Read as pixels, such boxes all lie in the top left square with that side. A correct box does so by chance, with a
    probability of at most the square's fraction of the image area.
    """

    scale: int
    image_count: int = 0  # images with all boxes in the square
    expected_count: float = 0  # the value of `image_count` that is expected by chance
    log_probability: float = 0  # of observing those images by chance
    max_xy: NDArray[np.float32] = field(default_factory=lambda: np.zeros(2, np.float32))
    example_image: str = ""

    def add_image(self, image: str, boxes: NDArray[np.float32], size: tuple[int, int]) -> None:
        """Accumulate the evidence from the xyxy `boxes` [n, 4] of one `image` of `size`."""
        area_fraction = math.prod(min(self.scale / side, 1) for side in size)
        if area_fraction <= _MAX_AREA_FRACTION:
            self.expected_count += area_fraction
            if boxes.max() <= 1.02 * self.scale:  # detectors overshoot the border slightly
                self.image_count += 1
                self.log_probability += math.log(area_fraction)
                self.max_xy = np.maximum(self.max_xy, boxes[:, 2:].max(0))
                self.example_image = self.example_image or image

    def is_suspicious(self, total_count: int) -> bool:
        """Return whether the evidence from `total_count` images justifies a warning."""
        is_frequent = self.image_count > total_count / 2 or is_systematic(self.image_count, total_count)
        is_unlikely = self.log_probability < math.log(_WARNING_PROBABILITY)
        passes_center = bool(self.max_xy.max() > self.scale / 2)  # otherwise they are in the corner on that scale too
        return is_frequent and is_unlikely and passes_center and self.image_count > 1.5 * self.expected_count

    def is_conclusive(self, total_count: int) -> bool:
        """Return whether the evidence from `total_count` images justifies an error.

        Only percentages can be conclusive, because the objects of a fixed camera may stay within 1000 pixels.
        """
        spans_scale = bool(self.max_xy.min() >= 0.75 * self.scale)
        is_unlikely = self.image_count >= 3 and self.log_probability < math.log(_ERROR_PROBABILITY)
        return self.scale == _PERCENT and spans_scale and is_unlikely and self.image_count >= 0.8 * total_count


class BoxDiagnostics:
    """Accumulates box problems over the images of one split or file.

    Args:
        location: The prefix of messages, which names the split or file.
        image_size: The longer side to which the model resizes images. It enables the warning about tiny objects.
    """

    def __init__(self, location: str, image_size: int | None = None) -> None:
        self._location, self._image_size = location, image_size
        self._image_count = self._box_count = self._outside_count = self._tiny_count = 0
        self._problem_counts: Counter[BoxProblem] = Counter()
        self._example_images: dict[BoxProblem, str] = {}
        self._scales = [_ScaleEvidence(scale) for scale in _RELATIVE_SCALES]

    def add_image(self, image: str, boxes: NDArray[np.float32], size: tuple[int, int] | None) -> None:
        """Record the xyxy `boxes` [n, 4] of the key `image`, whose `size` is (width, height) or unknown."""
        self._image_count += len(boxes) > 0
        if problem := find_box_problem(boxes, size):
            self._problem_counts[problem] += 1
            self._example_images.setdefault(problem, image)
        elif size is not None and len(boxes):
            for evidence in self._scales:
                evidence.add_image(image, boxes, size)
            self._box_count += len(boxes)
            self._outside_count += int(is_outside_image(boxes, size).sum())
            if self._image_size is not None:
                longer_sides = compute_box_sizes(boxes).max(1) * self._image_size / max(size)
                self._tiny_count += int((longer_sides < _MIN_VISIBLE_PIXELS).sum())

    def describe_problems(self) -> list[str]:
        """Return one message for each problem, the most frequent first, and at most one about a relative scale."""
        messages = [self._describe_problem(problem) for problem, _ in self._problem_counts.most_common()]
        return messages + [self._describe_scale(x) for x in self._scales if x.is_suspicious(self._image_count)][:1]

    def check_boxes(self) -> None:
        """Raise `InputError` for a systematic problem, and log a warning for each of the others."""
        for problem, count in self._problem_counts.most_common():
            criteria = count > self._image_count / 2, is_systematic(count, self._image_count)
            # Correct boxes of cropped or occluded objects cross the border too, so TOO_LARGE needs more evidence.
            if all(criteria) if problem is BoxProblem.TOO_LARGE else any(criteria):
                raise InputError(self._describe_problem(problem))
        for evidence in self._scales:
            if evidence.is_conclusive(self._image_count):
                raise InputError(self._describe_scale(evidence))
        for message in self.describe_problems():
            logger.warning("%s", message)
        if self._outside_count:
            logger.warning("%s: boxes outside their image: %d", self._location, self._outside_count)
        if self._tiny_count > self._box_count / 2:
            logger.warning(
                "%s: %d of %d objects are under %d pixels long at vision.image_size = %d, too small to detect; "
                "train with a larger vision.image_size, or crop the images",
                *(self._location, self._tiny_count, self._box_count, _MIN_VISIBLE_PIXELS, self._image_size),
            )

    def _describe_problem(self, problem: BoxProblem) -> str:
        return self._format_message(self._problem_counts[problem], self._example_images[problem], str(problem))

    def _describe_scale(self, evidence: _ScaleEvidence) -> str:
        scale = evidence.scale
        cause = f"never exceed x = {scale} or y = {scale}, so they look like {_RELATIVE_SCALES[scale]}; {_USE_PIXELS}"
        return self._format_message(evidence.image_count, evidence.example_image, cause)

    def _format_message(self, affected_count: int, example_image: str, cause: str) -> str:
        scope = f" of {affected_count:,} of {self._image_count:,} images, such as {quote_text(example_image)},"
        return f"{self._location}: the boxes{scope * (self._image_count > 1)} {cause}"
