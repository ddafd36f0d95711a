"""Reader for the VG150 layout of Xu et al. (2017), and its writer for `aggnn prepare`.

The files are `VG-SGG.h5` and `VG-SGG-dicts.json` (or both `-with-attri`), and `image_data.json`. The images are in
`VG_100K/`, `VG_100K_2/` or `images/`. An image's key is its id. Boxes refer to the stored pixels, regardless of the
EXIF orientation.

The rows follow `image_data.json`, without Visual Genome's four corrupt images. An entry there may have a `file_name`.
As is conventional, the splits contain only images with relations.
"""

import io
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from aggnn.data.dataset import SPLITS, Dataset, Splits
from aggnn.data.image_io import ImageHeader
from aggnn.data.json_io import read_json
from aggnn.data.validation import build_vocabulary, check_box_count
from aggnn.errors import InputError
from aggnn.limits import MAX_PIXELS
from aggnn.structures.boxes import compute_box_sizes
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

GRAPH_FILES = ("VG-SGG.h5", "VG-SGG-with-attri.h5")
DICT_FILES = ("VG-SGG-dicts.json", "VG-SGG-dicts-with-attri.json")
IMAGE_DATA = "image_data.json"
METADATA_FILE = "prepared.json"
FORMAT_VERSION = 1
# The last two result from extracting images.zip and images2.zip into separate directories.
IMAGE_SUBDIRECTORIES = ("VG_100K", "VG_100K_2", "images", "", "images/VG_100K", "images2/VG_100K_2")

CORRUPT_IMAGE_IDS = {1592, 1722, 4616, 4617}
MAX_VALIDATION_IMAGES = 5_000
BOX_SCALES = (1024, 512)  # boxes are stored for the image resized to each of these longer sides
_REGENERATE = "download or prepare the file again"

logger = logging.getLogger("aggnn")

_SideLength = Annotated[int, msgspec.Meta(gt=0, le=MAX_PIXELS)]


class ImageInfo(msgspec.Struct, gc=False, omit_defaults=True):
    """An entry of image_data.json."""

    image_id: int
    width: _SideLength
    height: _SideLength
    file_name: str | None = None


class _Dicts(msgspec.Struct):
    label_to_idx: dict[str, int]
    predicate_to_idx: dict[str, int]


class _Version(msgspec.Struct):
    format_version: int


class _Metadata(_Version):
    cleaning: str
    changes: dict[str, int]


@dataclass(frozen=True)
class AnnotationTable:
    """A whole dataset in flat arrays. Boxes and relations are sorted by image."""

    images: list[ImageInfo]
    boxes: NDArray[np.float64]  # [N, 4]: x1, y1, x2, y2 in pixels
    labels: NDArray[np.int64]  # [N]
    box_images: NDArray[np.int64]  # [N]: indices into `images`
    relations: NDArray[np.int64]  # [M, 3]: subject, predicate, object; the endpoints index `boxes`
    relation_images: NDArray[np.int64]  # [M]: indices into `images`


def read_image_data(directory: Path) -> list[ImageInfo]:
    """Read all entries of image_data.json in `directory`, including those of corrupt images."""
    images = read_json(directory / IMAGE_DATA, list[ImageInfo])
    ids, counts = np.unique([image.image_id for image in images], return_counts=True)
    if (counts > 1).any():
        raise InputError(f"{directory / IMAGE_DATA}: image {ids[counts.argmax()]} is listed twice; remove one entry")
    return images


def find_annotation_files(directory: Path) -> list[Path]:
    """Find the HDF5 files in `directory`, in the order of `GRAPH_FILES`."""
    return [directory / name for name in GRAPH_FILES if (directory / name).is_file()]


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    cleaning = _read_cleaning_mode(directory / METADATA_FILE)
    dict_paths = [directory / name for name in DICT_FILES]
    vocabulary = _read_vocabulary(next(filter(Path.is_file, dict_paths), dict_paths[0]))
    images = read_image_data(directory)
    stored = _read_graphs(find_annotation_files(directory)[0], images, vocabulary)
    directories = dict.fromkeys(stored, tuple(image_root / name for name in IMAGE_SUBDIRECTORIES))
    file_names = {str(image.image_id): image.file_name for image in images if image.file_name}
    dataset = Dataset("vg150", directory, vocabulary, stored, directories, ".jpg", _apply_holdout, _align_boxes)
    return replace(dataset, cleaning=cleaning, file_names=file_names)


def _read_cleaning_mode(path: Path) -> str | None:
    """Check the format version in the metadata file `path`, and return its cleaning mode, or None if it is absent."""
    if not path.exists():
        return None
    if (version := read_json(path, _Version).format_version) > FORMAT_VERSION:
        raise InputError(f"{path}: format_version must be at most {FORMAT_VERSION}, got {version}; upgrade aggnn")
    return read_json(path, _Metadata).cleaning


def _read_vocabulary(path: Path) -> Vocabulary:
    """Read the class and predicate names from the dictionary file `path`."""

    def sort_names(key: str) -> list[str]:
        indices = getattr(dicts, key)
        names = sorted((name for name in indices if indices[name] != 0), key=indices.get)  # some copies list index 0
        if [indices[name] for name in names] != list(range(1, len(names) + 1)):
            raise InputError(f"{path}: {key} has a gap or a duplicate; use consecutive indices that start at 1")
        return names

    dicts = read_json(path, _Dicts)
    return build_vocabulary(str(path), sort_names("label_to_idx"), sort_names("predicate_to_idx"))


def _read_array(file: h5py.File, key: str, row_count: int | None = None, column_count: int = 1) -> NDArray[Any]:
    """Read `file[key]` as int64 [row_count, column_count], or [row_count] for one column. Float boxes stay float."""
    data, location = file.get(key), f"{file.filename}: {key}"
    if not isinstance(data, h5py.Dataset) or data.dtype.kind not in "iuf" or not data.shape:
        raise InputError(f"{location} is missing or not a numeric array; {_REGENERATE}")
    shape = len(data) if row_count is None else row_count, column_count
    if len(data) != shape[0] or data.size != shape[0] * column_count:
        raise InputError(f"{location} must have shape {shape}, got {data.shape}; {_REGENERATE}")
    values = data[:].reshape(shape if column_count > 1 else shape[0])
    if values.dtype.kind == "f":
        if not (np.abs(values := values.astype(np.float64)) < 2**31).all():
            raise InputError(f"{location} has a value that is not finite or overflows int32; {_REGENERATE}")
        if key.startswith("boxes"):
            return values
        if (values % 1).any():
            raise InputError(f"{location} has a value that is not an integer; {_REGENERATE}")
    return values.astype(np.int64)


def _to_row_slice(location: str, kind: str, first: int, last: int, row_count: int) -> slice:
    """Convert the inclusive row indices `first` and `last` to a slice. A negative `first` means no rows."""
    if first < 0:
        return slice(0, 0)
    if not first - 1 <= last < row_count:
        raise InputError(f"{location}: its {kind} are rows {first} to {last} of {row_count}; {_REGENERATE}")
    return slice(first, last + 1)


def _read_graphs(path: Path, images: list[ImageInfo], vocabulary: Vocabulary) -> Splits:
    """Read and validate the HDF5 file `path`, whose per-image rows correspond to `images`."""
    try:
        with h5py.File(path, "r", locking=False) as file:  # network file systems often do not support locks
            split = _read_array(file, "split")
            bound_keys = [f"img_to_{end}_{kind}" for kind in ("box", "rel") for end in ("first", "last")]
            bounds = np.stack([_read_array(file, key, len(split)) for key in bound_keys], 1).tolist()
            scale = next((scale for scale in BOX_SCALES if f"boxes_{scale}" in file), BOX_SCALES[0])
            labels, predicates = _read_array(file, "labels"), _read_array(file, "predicates")
            boxes_cxcywh = _read_array(file, f"boxes_{scale}", len(labels), 4)
            endpoints = _read_array(file, "relationships", len(predicates), 2)
    except OSError as error:
        raise InputError(f"{path}: cannot be read as HDF5 ({' '.join(str(error).split())}); {_REGENERATE}") from None
    if (listed_count := len(images)) != len(split):  # Visual Genome lists four images that no converter could open
        images = [image for image in images if image.image_id not in CORRUPT_IMAGE_IDS]
    if len(images) != len(split):
        raise InputError(
            f"{path}: it has {len(split):,} images but {IMAGE_DATA} lists {listed_count:,}; use the {IMAGE_DATA} that "
            "it was generated from"
        )

    sides = boxes_cxcywh[:, 2:]
    for key, values, min_value, max_value, expected in (
        ("split", split, 0, 2, "0 (train), 1 (val) or 2 (test)"),
        ("labels", labels, 1, len(vocabulary.classes) - 1, "in label_to_idx"),
        ("predicates", predicates, 1, len(vocabulary.predicates) - 1, "in predicate_to_idx"),
        (f"boxes_{scale}", sides.min(1), 0, MAX_PIXELS, "a valid width or height"),
    ):
        if (is_invalid := (values < min_value) | (values > max_value)).any():
            row = is_invalid.argmax()
            raise InputError(f"{path}, {key} row {row}: {values[row]} is not {expected}; use files of the same release")

    # Integer boxes are truncated to integers, as in published code, so a generic cxcywh conversion would differ.
    top_left = (boxes_cxcywh[:, :2] - sides / 2).astype(boxes_cxcywh.dtype)
    boxes = np.hstack([top_left, top_left + sides]).astype(np.float32)
    triplets = np.stack([endpoints[:, 0], predicates, endpoints[:, 1]], 1)

    stored: Splits = {name: [] for index, name in enumerate(SPLITS) if index in split}
    for image, index, (first_box, last_box, first_row, last_row) in zip(images, split.tolist(), bounds, strict=True):
        location, size = f"{path}, image {image.image_id}", (image.width, image.height)
        nodes = _to_row_slice(location, "boxes", first_box, last_box, len(labels))
        check_box_count(location, box_count := nodes.stop - nodes.start)
        rows = _to_row_slice(location, "relations", first_row, last_row, len(triplets))
        relations = triplets[rows] - (first_box, 0, first_box)
        if len(relations) and not 0 <= relations[:, ::2].min() <= relations[:, ::2].max() < box_count:
            raise InputError(f"{location}: a relation refers to a box of another image; {_REGENERATE}")
        pixel_boxes = boxes[nodes] * np.float32(max(size) / scale)
        stored[SPLITS[index]].append(SceneGraph(str(image.image_id), pixel_boxes, labels[nodes], relations, size))
    return stored


def _apply_holdout(stored: Splits) -> Splits:
    """Apply the standard protocol: drop images without relations, and validate on the first training images."""
    splits = {name: [graph for graph in graphs if len(graph.relations)] for name, graphs in stored.items()}
    if skipped := [f"{count:,} in {name}" for name in stored if (count := len(stored[name]) - len(splits[name]))]:
        logger.warning("images without relations are skipped, as is standard for VG150: %s", ", ".join(skipped))
    if not splits.get("test"):
        splits["test"] = splits.pop("val", [])
    if not splits.get("val") and len(train := splits.get("train", [])) > 1:
        holdout_size = min(max(len(train) // 10, 1), MAX_VALIDATION_IMAGES)
        splits["val"], splits["train"] = train[:holdout_size], train[holdout_size:]
    return splits


def _align_boxes(graph: SceneGraph, header: ImageHeader) -> SceneGraph:
    """Scale the boxes by the actual longer side: they are stored relative to it, and some listed sizes are wrong."""
    scale = max(header.stored_size) / max(graph.size or header.stored_size)
    return replace(graph, boxes=graph.boxes * np.float32(scale), size=header.stored_size)


def write_dataset(
    directory: Path, table: AnnotationTable, names: Vocabulary, train_count: int, cleaning: str, changes: dict[str, int]
) -> None:
    """Write `table` to `directory` in the standard layout, which other scene graph code reads too.

    The first `train_count` images form the train split, and the rest the test split. `cleaning` and `changes` are
    recorded in `METADATA_FILE`.
    """
    indices = np.arange(len(table.images))
    arrays = {
        "split": np.where(indices < train_count, SPLITS.index("train"), SPLITS.index("test")),
        "labels": table.labels[:, None],
        "predicates": table.relations[:, 1:2],
        "relationships": table.relations[:, ::2],
    }
    for kind, image_indices in (("box", table.box_images), ("rel", table.relation_images)):
        start, stop = np.searchsorted(image_indices, indices), np.searchsorted(image_indices, indices, "right")
        arrays[f"img_to_first_{kind}"] = np.where(stop > start, start, -1)
        arrays[f"img_to_last_{kind}"] = np.where(stop > start, stop - 1, -1)
    longer_sides = np.array([max(image.width, image.height) for image in table.images])[table.box_images, None]
    for scale in BOX_SCALES:
        factor = scale / longer_sides
        top_left = np.floor(factor * (table.boxes[:, :2] - 1)).clip(0, scale - 2)  # Visual Genome's pixels start at 1
        sides = np.minimum(np.ceil(factor * compute_box_sizes(table.boxes)), scale - top_left)
        arrays[f"boxes_{scale}"] = np.hstack([top_left + sides // 2, sides])

    # Serialize in memory: HDF5 reports a full disk late and obscurely, whereas a plain write raises OSError.
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for key, values in arrays.items():
            file[key] = values.astype(np.int64 if key in ("labels", "predicates") else np.int32)
    (directory / GRAPH_FILES[0]).write_bytes(buffer.getbuffer())

    dicts: dict[str, object] = {}
    for kind, count_key, entries, occurrences in (
        ("label", "object_count", names.classes, table.labels),
        ("predicate", "predicate_count", names.predicates, table.relations[:, 1]),
    ):
        dicts[f"{kind}_to_idx"] = {name: index for index, name in enumerate(entries[1:], 1)}
        dicts[f"idx_to_{kind}"] = dict(enumerate(entries[1:], 1))
        counts = np.bincount(occurrences, minlength=len(entries)).tolist()
        dicts[count_key] = dict(zip(entries[1:], counts[1:], strict=True))
    (directory / DICT_FILES[0]).write_bytes(msgspec.json.encode(dicts))
    (directory / IMAGE_DATA).write_bytes(msgspec.json.encode(table.images))
    metadata = msgspec.json.encode(_Metadata(FORMAT_VERSION, cleaning, changes))
    (directory / METADATA_FILE).write_bytes(msgspec.json.format(metadata))
