"""Object detection mAP@50, computed with pycocotools."""

import io
from contextlib import redirect_stdout

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aggnn.limits import MAX_BOXES
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

# A box table has one row per box: image index, label, score, iscrowd, x1, y1, x2, y2.
_BoxTable = NDArray[np.float32]
_IMAGE, _LABEL, _CROWD = 0, 1, 3


class DetectionScorer:
    """Accumulates the ground-truth and detected boxes of one split."""

    def __init__(self) -> None:
        self._targets: list[_BoxTable] = []
        self._detections: list[_BoxTable] = []

    def add_image(self, ground_truth: SceneGraph, predicted: ScoredGraph) -> None:
        """Add one image, whose two graphs share a coordinate frame.

        Relations are ignored, as are detections inside a crowd box of their class.
        """
        image_index, is_crowd = len(self._targets), False if ground_truth.crowd is None else ground_truth.crowd
        for tables, graph, scores, crowd in (
            (self._targets, ground_truth, 1.0, is_crowd),
            (self._detections, predicted, predicted.object_scores, False),
        ):
            columns = np.broadcast_arrays(image_index, graph.labels, scores, crowd)
            tables.append(np.column_stack([*columns, graph.boxes]).astype(np.float32))

    def compute_map50(self) -> float:
        """Compute COCO's mAP at IoU 0.5 in percent, over the classes with a non-crowd ground-truth box; 0 if none."""
        if all(table[:, _CROWD].all() for table in self._targets):
            return 0.0
        targets, detections = np.concatenate(self._targets), np.concatenate(self._detections)
        # One class at a time: given all, pycocotools visits and stores a record for every (image, class) pair.
        precisions = [
            _compute_ap50(targets[targets[:, _LABEL] == label], detections[detections[:, _LABEL] == label])
            for label in np.unique(targets[targets[:, _CROWD] == 0, _LABEL])
        ]
        return 100 * float(np.mean(precisions))


def _compute_ap50(targets: _BoxTable, detections: _BoxTable) -> float:
    """Compute the average precision at IoU 0.5 of one class's `detections`."""
    image_ids = np.union1d(targets[:, _IMAGE], detections[:, _IMAGE]).astype(int).tolist()
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(_to_coco(image_ids, targets), _to_coco(image_ids, detections), "bbox")
        evaluation.params.iouThrs = np.array([0.5])
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[-np.inf, np.inf]], ["all"]
        evaluation.params.maxDets = [MAX_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())


def _to_coco(image_ids: list[int], table: _BoxTable) -> COCO:
    """Convert `table` to a COCO dataset with a single category."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in image_ids],
        "categories": [{"id": 1}],
        "annotations": [
            {
                "id": annotation_id,  # starts at 1, because pycocotools treats a match with id 0 as no match
                "image_id": int(image_id),
                "category_id": 1,
                "score": score,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": int(is_crowd),
            }
            for annotation_id, (image_id, _, score, is_crowd, x1, y1, x2, y2) in enumerate(table.tolist(), 1)
        ],
    }
    coco.createIndex()
    return coco
