"""Synthetic images of shapes on a grid, each related to its neighbors, with a configurable box count."""

import json
import random

from aggnn.data.shapes import CLASSES, _render_shapes


def write_grids(directory, image_count, sides, seed=0):
    """Write one COCO split of `image_count` images to `directory`. Row and column counts are drawn from `sides`."""
    directory.mkdir(parents=True)
    rng = random.Random(f"{seed} {directory.name}")
    coco = {"images": [], "annotations": [], "rel_annotations": []}
    coco["categories"] = [{"id": name, "name": name} for name in CLASSES]
    coco["rel_categories"] = [{"id": name, "name": name} for name in ("left of", "above")]
    for image_id in range(image_count):
        rows, columns = rng.choice(sides), rng.choice(sides)
        top, left = rng.randint(0, 5 - rows), rng.randint(0, 5 - columns)
        cells = [(top + row, left + column) for row in range(rows) for column in range(columns)]
        boxes = [(3 + 25 * x, 3 + 25 * y, 23 + 25 * x, 23 + 25 * y) for y, x in cells]
        labels = rng.choices(CLASSES, k=len(cells))
        _render_shapes(boxes, labels, rng).save(directory / f"{image_id}.png", compress_level=1)
        coco["images"].append({"id": image_id, "file_name": f"{image_id}.png"})
        for (y, x), box, label in zip(cells, boxes, labels, strict=True):
            identifiers = {"image_id": image_id, "id": f"{image_id} {y} {x}"}
            coco["annotations"].append(identifiers | {"category_id": label, "bbox": [*box[:2], 20, 20]})
            coco["rel_annotations"] += [
                {
                    "image_id": image_id,
                    "subject_id": identifiers["id"],
                    "predicate_id": name,
                    "object_id": f"{image_id} {b} {a}",
                }
                for name, b, a in (("left of", y, x + 1), ("above", y + 1, x))
                if (b, a) in cells
            ]
    (directory / "_annotations.coco.json").write_text(json.dumps(coco))
