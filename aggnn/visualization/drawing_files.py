"""Output files of the `--draw` options. An existing file is never overwritten."""

import os
from itertools import count
from pathlib import Path

from aggnn.data.image_io import load_image
from aggnn.inference.inputs import DRAWING_SUFFIX, ImageFile
from aggnn.runtime.files import create_directory
from aggnn.structures.prediction import Prediction
from aggnn.visualization.drawing import draw_prediction

_IMAGE_SIDE = 1024
_MAX_STEM_BYTES = 200  # a file name is limited to 255 bytes


def draw_image_file(image_file: ImageFile, prediction: Prediction, output_directory: Path, max_relations: int) -> None:
    """Draw `prediction` under `output_directory`, at the image's path relative to the searched directory."""
    path, root = image_file
    output_path = find_unused_drawing_path(output_directory / (path.name if path == root else path.relative_to(root)))
    create_directory(output_path.parent)
    draw_prediction(load_image(path, upright=True, longer_side=_IMAGE_SIDE)[0], prediction, output_path, max_relations)


def find_unused_drawing_path(image_path: Path) -> Path:
    """Return the first of `STEM.graph.png`, `STEM.2.graph.png`, ... that does not exist next to `image_path`."""
    stem = image_path.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    names = (f"{stem}{f'.{number}' * (number > 1)}{DRAWING_SUFFIX}" for number in count(1))
    return next(path for name in names if not os.path.lexists(path := image_path.parent / name))
