"""Reading and writing predictions files, which hold one image's prediction in each JSON line or array entry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from aggnn.data.detector_outputs import parse_output, report_ignored_fields
from aggnn.data.json_io import decode_json, is_json_array, read_json, read_json_lines
from aggnn.data.validation import parse_declared_size
from aggnn.errors import InputError
from aggnn.limits import MAX_PIXELS
from aggnn.runtime.files import create_directory, write_atomically
from aggnn.structures.prediction import PredictedObject, PredictedRelation, to_prediction
from aggnn.structures.scene_graph import ScoredGraph, Vocabulary

_SideLength = Annotated[int, msgspec.Meta(le=MAX_PIXELS)]


class PredictionRecord(msgspec.Struct, kw_only=True):
    """A `Prediction` as other programs may write it: `image` can be an integer, and the size is optional."""

    image: str | int
    width: _SideLength | None = None
    height: _SideLength | None = None
    objects: list[PredictedObject]
    relations: list[PredictedRelation]

    @property
    def size(self) -> tuple[int, int] | None:
        return parse_declared_size(self.width, self.height)


def read_predictions(path: Path) -> Iterator[tuple[str, int, PredictionRecord]]:
    """Yield (unit, number, record) for each "line" of JSON Lines or each "entry" of a JSON array, numbered from 1.

    Boxes in a declared format are converted to xyxy pixels. Unused fields are reported after the last record.
    """
    ignored_fields: set[str] = set()
    unit = "entry" if path.is_file() and is_json_array(path) else "line"  # a pipe can be read only once
    texts = read_json_lines(path, msgspec.Raw) if unit == "line" else enumerate(read_json(path, list[msgspec.Raw]), 1)
    for number, text in texts:
        location = f"{path}, {unit} {number}"
        record = decode_json(text, PredictionRecord, location)
        fields = decode_json(text, dict[str, msgspec.Raw], location)
        objects = decode_json(fields["objects"], list[dict[str, Any]], location)
        extra = {key: decode_json(fields[key], Any, location) for key in fields.keys() - record.__struct_fields__}
        if extra or any(len(entry) > len(PredictedObject.__struct_fields__) for entry in objects):
            parsed = parse_output(location, extra | {"objects": objects})
            ignored_fields |= parsed.ignored_fields | (parsed.label_columns.keys() - {"label"})
            if parsed.normalized and record.size is None:
                raise InputError(f"{location}: the boxes are declared normalized; add the image's width and height")
            boxes = parsed.boxes_xyxy * (record.size * 2 if parsed.normalized and record.size else 1)
            record.objects = [
                PredictedObject(entry.label, entry.score, tuple(box))
                for entry, box in zip(record.objects, boxes.tolist(), strict=True)
            ]
        yield unit, number, record
    report_ignored_fields(str(path), ignored_fields)


@contextmanager
def open_writer(path: Path, vocabulary: Vocabulary) -> Iterator[Callable[[str, tuple[int, int], ScoredGraph], None]]:
    """Yield a function that writes (image, size, graph) as a JSON line. `path` is created when the block succeeds."""
    create_directory(path.parent)
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        yield lambda image, size, graph: print(to_prediction(image, size, graph, vocabulary).to_json(), file=file)
