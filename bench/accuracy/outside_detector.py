"""Write DETR's detections on a split as COCO results, and evaluate a run's SGDet on them."""

import json
from pathlib import Path

import torch
import transformers

import aggnn
from aggnn.data.image_io import load_image
from aggnn.data.layouts import open_dataset
from bench.accuracy.common import create_parser, to_xywh

DETR = "facebook/detr-resnet-50"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run")
    parser.add_argument("--out", type=Path, required=True, help="the results file, reused if it exists")
    arguments = parser.parse_args()
    if not arguments.out.exists():
        dataset, results = open_dataset(arguments.data, arguments.images), []
        processor = transformers.AutoImageProcessor.from_pretrained(DETR)
        detector = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
        for graph in dataset.resolve_images(dataset.get_split(arguments.split)):
            image, size = load_image(graph.path, graph.upright)
            with torch.no_grad():
                outputs = detector(**processor(image, return_tensors="pt"))
            (detections,) = processor.post_process_object_detection(outputs, target_sizes=[size[::-1]])
            boxes, labels, scores = (detections[key].tolist() for key in ("boxes", "labels", "scores"))
            results += [
                {"image_id": graph.path.stem, "category_id": label, "bbox": to_xywh(*box), "score": score}
                for box, label, score in zip(boxes, labels, scores, strict=True)
            ]
        arguments.out.write_text(json.dumps(results))
    inputs = {"images": arguments.images, "split": arguments.split, "boxes": arguments.out, "names": "coco"}
    metrics = aggnn.evaluate(arguments.run, arguments.data, **inputs)["sgdet"]
    print(f"SGDet R@50 {metrics['R@50']:.1f}, and with the frequency baseline {metrics['baseline']['R@50']:.1f}")


if __name__ == "__main__":
    main()
