"""Builders that convert a small dataset, written as Python literals, to the files of each layout.

A dataset is {split: {image: (objects, relations)}}. An object is (name, (x1, y1, x2, y2)), and a relation is
(subject, predicate, object), whose endpoints index the objects. A builder returns {file name: content}.
"""

import json
from functools import reduce
from itertools import count
from operator import getitem

import h5py
import numpy as np
import pytest
from PIL import ExifTags, Image

from aggnn.errors import InputError

CLASSES = ["cat", "hat", "man", "tasse à café"]
PREDICATES = ["next to", "on", "wears"]
WIDTH, HEIGHT = 1024, 512

MAN_WITH_HAT = ([("man", (10, 20, 110, 220)), ("hat", (30, 10, 70, 40))], [(0, "wears", 1), (1, "on", 0)])
SMALL_DATASET = {"train": {"1": MAN_WITH_HAT, "2": MAN_WITH_HAT}, "test": {"3": MAN_WITH_HAT}}


def build_vrd(splits):
    def build_endpoint(name, box):
        return {"category": CLASSES.index(name), "bbox": [box[1], box[3], box[0], box[2]]}

    files = {"objects.json": list(CLASSES), "predicates.json": list(PREDICATES)}
    for split, images in splits.items():
        files[f"annotations_{split}.json"] = {
            f"{image}.jpg": [
                {
                    "subject": build_endpoint(*objects[s]),
                    "predicate": PREDICATES.index(p),
                    "object": build_endpoint(*objects[o]),
                }
                for s, p, o in relations
            ]
            for image, (objects, relations) in images.items()
        }
    return files


def to_xywh(box):
    return {"x": box[0], "y": box[1], "w": box[2] - box[0], "h": box[3] - box[1]}


def build_gqa(splits):
    def build_entry(objects, relations):
        entries = {
            str(90 - i): {"name": name, **to_xywh(box), "relations": []} for i, (name, box) in enumerate(objects)
        }
        for s, p, o in relations:
            entries[str(90 - s)]["relations"].append({"name": p, "object": str(90 - o)})
        return {"width": WIDTH, "height": HEIGHT, "objects": entries}

    return {
        f"{split}_sceneGraphs.json": {image: build_entry(*graph) for image, graph in images.items()}
        for split, images in splits.items()
    }


def build_coco(splits):
    """Build COCO files whose ids start at 0, with different category ids in each split."""
    files = {}
    for shift, (split, images) in enumerate(splits.items()):
        classes, predicates = CLASSES[shift:] + CLASSES[:shift], PREDICATES[shift:] + PREDICATES[:shift]
        file = files[f"{split}/_annotations.coco.json"] = {
            "images": [],
            "annotations": [],
            "rel_annotations": [],
            "categories": [{"id": id, "name": name} for id, name in enumerate(classes)],
            "rel_categories": [{"id": id, "name": name} for id, name in enumerate(predicates)],
        }
        for id, (image, (objects, relations)) in enumerate(images.items()):
            first = len(file["annotations"])
            file["images"].append({"id": id, "file_name": f"{image}.jpg", "width": WIDTH, "height": HEIGHT})
            file["annotations"] += [
                {"id": i, "image_id": id, "category_id": classes.index(name), "bbox": list(to_xywh(box).values())}
                for i, (name, box) in enumerate(objects, first)
            ]
            file["rel_annotations"] += [
                {"image_id": id, "subject_id": first + s, "object_id": first + o, "predicate_id": predicates.index(p)}
                for s, p, o in relations
            ]
    return files


def build_vg150(splits):
    """Build VG150 files. Only boxes with even sides are represented exactly."""
    keys = ["split", "labels", "boxes_1024", "predicates", "relationships"]
    arrays = {
        key: [] for key in keys + [f"img_to_{end}_{kind}" for end in ("first", "last") for kind in ("box", "rel")]
    }
    image_data = []
    for split, images in splits.items():
        for image, (objects, relations) in images.items():
            image_data.append({"image_id": int(image), "width": WIDTH, "height": HEIGHT})
            arrays["split"].append(["train", "val", "test"].index(split))
            first = len(arrays["labels"])
            for kind, start, rows in (("box", first, objects), ("rel", len(arrays["predicates"]), relations)):
                arrays[f"img_to_first_{kind}"].append(start if rows else -1)
                arrays[f"img_to_last_{kind}"].append(start + len(rows) - 1 if rows else -1)
            arrays["labels"] += [[CLASSES.index(name) + 1] for name, _ in objects]
            arrays["boxes_1024"] += [[(a + c) // 2, (b + d) // 2, c - a, d - b] for _, (a, b, c, d) in objects]
            arrays["predicates"] += [[PREDICATES.index(p) + 1] for _, p, _ in relations]
            arrays["relationships"] += [[first + s, first + o] for s, _, o in relations]
    dicts = {
        "label_to_idx": dict(zip(CLASSES, count(1))),
        "predicate_to_idx": dict(zip(PREDICATES, count(1))),
    }
    return {"VG-SGG.h5": arrays, "VG-SGG-dicts.json": dicts, "image_data.json": image_data}


def build_raw_vg(graphs, ids=None):
    """Build raw Visual Genome 1.2 from `graphs`, a list of (objects, relations). A name may be a tuple of names."""
    files = {"image_data.json": [], "objects.json": [], "relationships.json": []}
    for id, (objects, relations) in zip(ids or count(1), graphs, strict=False):
        names = [[name] if isinstance(name, str) else list(name) for name, _ in objects]
        boxes = [{"object_id": 100 * id + i, **to_xywh(box)} for i, (_, box) in enumerate(objects)]
        relationships = [
            {"subject": boxes[s] | {"name": names[s][0]}, "predicate": p, "object": boxes[o] | {"name": names[o][0]}}
            for s, p, o in relations
        ]
        entries = [box | {"names": box_names} for box, box_names in zip(boxes, names, strict=True)]
        files["image_data.json"].append({"image_id": id, "width": WIDTH, "height": HEIGHT})
        files["objects.json"].append({"image_id": id, "objects": entries})
        files["relationships.json"].append({"image_id": id, "relationships": relationships})
    return files


def set_nested_value(files, key_path, value):
    """Set the item of `files` at `key_path` to `value`, and return `files`."""
    reduce(getitem, key_path[:-1], files)[key_path[-1]] = value
    return files


def write_files(directory, files, encode=lambda value: json.dumps(value).encode()):
    """Write `files` under `directory`, and return it. Content other than bytes or HDF5 arrays goes through `encode`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.update({key: np.array(values, np.int32) for key, values in content.items()})
        else:
            path.write_bytes(content if isinstance(content, bytes) else encode(content))
    return directory


def write_image(path, size=(WIDTH, HEIGHT), orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("L", size).save(path, exif=exif)
    return path


def to_named_graph(graph, vocabulary):
    """Convert a `SceneGraph` to (objects, relations), with the names from `vocabulary`."""
    names = [vocabulary.classes[label] for label in graph.labels]
    relations = [(s, vocabulary.predicates[p], o) for s, p, o in graph.relations.tolist()]
    return list(zip(names, map(tuple, graph.boxes.tolist()), strict=True)), relations


def get_error_message(function, *arguments):
    """Assert that `function(*arguments)` raises a single-line `InputError`, and return its message."""
    with pytest.raises(InputError) as error_info:
        function(*arguments)
    assert len(str(error_info.value).splitlines()) == 1
    return str(error_info.value)
