"""Time the readers on generated annotations of the real datasets' sizes.

python -m bench.reader_scale [--layouts psg reltr] [--fractions 0.1 1]
"""

import argparse
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec

from aggnn.data.layouts import open_dataset
from bench.vg_scale import measure_job, write_array

WIDTH, HEIGHT = 800, 600
CLASSES, PREDICATES = [f"class {i}" for i in range(150)], [f"predicate {i}" for i in range(50)]


class Image(NamedTuple):
    id: int
    split: str
    boxes: list[tuple[int, int, int, int, int]]  # x, y, width, height, class
    relations: list[tuple[int, int, int]]  # subject, object, predicate


def generate_images(images: int, boxes: int, relations: int) -> Iterator[Image]:
    randrange = random.Random(0).randrange
    for id in range(images):
        yield Image(
            id,
            "test" if id % 10 < 3 else "train",
            [
                (randrange(400), randrange(300), 1 + randrange(400), 1 + randrange(300), randrange(len(CLASSES)))
                for _ in range(boxes)
            ],
            [(randrange(boxes), randrange(boxes), randrange(len(PREDICATES))) for _ in range(relations)],
        )


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.encode(value))


def create_image_entry(image: Image) -> dict[str, Any]:
    return {"file_name": f"{image.id}.jpg", "width": WIDTH, "height": HEIGHT}


def to_coco(images: list[Image]) -> dict[str, Any]:
    return {
        "images": [{"id": image.id, **create_image_entry(image)} for image in images],
        "categories": [{"id": id, "name": name, "supercategory": name} for id, name in enumerate(CLASSES)],
        "annotations": [
            {"id": 100 * image.id + i, "image_id": image.id, "category_id": label, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0, "segmentation": None}
            for image in images
            for i, (*box, label) in enumerate(image.boxes)
        ],
    }


def group_by_split(images: list[Image]) -> dict[str, list[Image]]:
    return {split: [image for image in images if image.split == split] for split in ("train", "test")}


def write_coco_flat(directory: Path, images: list[Image]) -> None:
    for split, split_images in group_by_split(images).items():
        relations = [
            {"image_id": id, "subject_id": 100 * id + s, "object_id": 100 * id + o, "predicate_id": p}
            for id, _, _, triplets in split_images
            for s, o, p in triplets
        ]
        names = [{"id": id, "name": name} for id, name in enumerate(PREDICATES)]
        write_json(
            directory / f"{split}_relations.json",
            to_coco(split_images) | {"rel_categories": names, "rel_annotations": relations},
        )


def write_reltr(directory: Path, images: list[Image]) -> None:
    listed: dict[str, Any] = {"rel_categories": ["__background__", *PREDICATES]}
    for split, split_images in group_by_split(images).items():
        write_json(directory / f"{split}.json", to_coco(split_images))
        listed[split] = {image.id: [(s, o, p + 1) for s, o, p in image.relations] for image in split_images}
    write_json(directory / "rel.json", listed)


def write_psg(directory: Path, images: list[Image]) -> None:
    segment = {"id": 3226956, "iscrowd": 0, "isthing": 1, "area": 2840, "attribute_ids": [], "gqa_category_id": 0}
    data = [
        {
            "image_id": str(image.id),
            **create_image_entry(image),
            "segments_info": [segment | {"category_id": box[4]} for box in image.boxes],
            "annotations": [{"bbox": [x, y, x + w, y + h], "category_id": c} for x, y, w, h, c in image.boxes],
            "relations": image.relations,
        }
        for image in images
    ]
    names = {"thing_classes": CLASSES[:80], "stuff_classes": CLASSES[80:], "predicate_classes": PREDICATES}
    write_json(
        directory / "psg.json", names | {"data": data, "test_image_ids": [i.id for i in group_by_split(images)["test"]]}
    )


def write_vrd(directory: Path, images: list[Image]) -> None:
    def create_object(x: int, y: int, w: int, h: int, label: int) -> dict[str, Any]:
        return {"category": label, "bbox": [y, y + h, x, x + w]}

    (directory := directory / "json_dataset").mkdir()
    write_json(directory / "objects.json", CLASSES)
    write_json(directory / "predicates.json", PREDICATES)
    for split, split_images in group_by_split(images).items():
        annotations = {
            f"{id}.jpg": [
                {"subject": create_object(*boxes[s]), "predicate": p, "object": create_object(*boxes[o])}
                for s, o, p in triplets
            ]
            for id, _, boxes, triplets in split_images
        }
        write_json(directory / f"annotations_{split}.json", annotations)


def write_label_studio(directory: Path, images: list[Image]) -> None:
    def create_task(image: Image) -> dict[str, Any]:
        common = {"type": "rectanglelabels", "from_name": "label", "to_name": "image", "origin": "prediction"}
        common |= {"original_width": WIDTH, "original_height": HEIGHT, "image_rotation": 0}
        result = [
            common
            | {"id": f"box{i}"}
            | {"value": {"x": x / 8, "y": y / 6, "width": w / 8, "height": h / 6, "rectanglelabels": [CLASSES[c]]}}
            for i, (x, y, w, h, c) in enumerate(image.boxes)
        ] + [
            {"type": "relation", "from_id": f"box{s}", "to_id": f"box{o}", "labels": [PREDICATES[p]]}
            for s, o, p in image.relations
        ]
        # An export repeats the pre-annotation that each annotation started from.
        annotation = {"id": image.id, "result": result, "prediction": {"result": result}}
        return {"id": image.id, "annotations": [annotation], "data": {"image": f"/data/upload/1/{image.id}.jpg"}}

    write_array(directory / "export.json", map(create_task, images))


# Image count, and boxes and relations per image. Label Studio has no dataset of its own, so it uses VG150's sizes.
VG150 = 108_073, 11, 6
LAYOUTS: dict[str, tuple[Callable[[Path, list[Image]], None], tuple[int, int, int]]] = {
    "vrd": (write_vrd, (5_000, 7, 8)),
    "psg": (write_psg, (48_749, 11, 6)),
    "reltr": (write_reltr, VG150),
    "coco-flat": (write_coco_flat, VG150),
    "label-studio": (write_label_studio, VG150),
}


def generate_dataset(layout: str, directory: Path, fraction: float) -> int:
    write, (images, boxes, relations) = LAYOUTS[layout]
    write(directory, list(generate_images(count := round(images * fraction), boxes, relations)))
    return count


def load_train_split(directory: Path) -> None:
    open_dataset(directory).get_split("train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 1.0], help="of the real size")
    options = parser.parse_args()

    print("| layout | images | JSON, MB | CPU, s | wall, s | peak memory, GB |\n|" + " --- |" * 6)
    # A fresh process for each job, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for layout in options.layouts:
            for fraction in options.fractions:
                with TemporaryDirectory() as work_directory:
                    images = pool.submit(generate_dataset, layout, Path(work_directory), fraction).result()
                    size = sum(path.stat().st_size for path in Path(work_directory).rglob("*.json")) / 1e6
                    cpu, wall, peak = pool.submit(measure_job, load_train_split, Path(work_directory)).result()
                    print(
                        f"| `{layout}` | {images:,} | {size:,.0f} | {cpu:.2f} | {wall:.2f} | {peak:.2f} |", flush=True
                    )


if __name__ == "__main__":
    main()
