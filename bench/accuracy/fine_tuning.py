"""Train without 20 classes and 3 frequent predicates, then fine-tune on 50 images that include them."""

import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from aggnn.data.layouts import open_dataset
from aggnn.data.names import VocabularyMapping
from aggnn.evaluation.inference_loop import run_inference
from aggnn.evaluation.recall import Scorer
from aggnn.inference.pipeline import DecodingConfig
from aggnn.run.directory import Run
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph, Vocabulary
from bench.accuracy.common import DETECTOR, RECALL_CONFIG, create_cache, create_parser, to_xywh, train_or_resume
from bench.results import format_markdown_table

IMAGE_COUNT, TASKS = 50, ("predcls", "sgdet")
SUBSETS = "old names", "a new class", "a new predicate"  # of the ground-truth relations


def write_coco(directory: Path, splits: dict[str, list[SceneGraph]], vocabulary: Vocabulary, hidden: set[str]) -> Path:
    """Write `splits` to `directory` as COCO with relations, without the names in `hidden`. Return `directory`."""
    for split, graphs in splits.items():
        coco = {"images": [], "annotations": [], "rel_annotations": []}
        for key, names in ("categories", vocabulary.classes), ("rel_categories", vocabulary.predicates):
            coco[key] = [{"id": i, "name": name} for i, name in enumerate(names) if i and name not in hidden]
        for image_id, graph in enumerate(graphs):
            coco["images"].append({"id": image_id, "file_name": graph.path.name})
            keep_mask = [vocabulary.classes[label] not in hidden for label in graph.labels]
            ids = {index: f"{image_id} {index}" for index in np.flatnonzero(keep_mask)}
            for index, box_id in ids.items():
                box = {"category_id": int(graph.labels[index]), "bbox": to_xywh(*graph.boxes[index].tolist())}
                coco["annotations"].append({"id": box_id, "image_id": image_id} | box)
            coco["rel_annotations"] += [
                {"image_id": image_id, "subject_id": ids[subject], "predicate_id": predicate, "object_id": ids[object_]}
                for subject, predicate, object_ in graph.relations.tolist()
                if subject in ids and object_ in ids and vocabulary.predicates[predicate] not in hidden
            ]
        (directory / split).mkdir(parents=True, exist_ok=True)
        (directory / split / "_annotations.coco.json").write_text(json.dumps(coco))
    return directory


def compute_recalls(
    graphs: list[SceneGraph], names: Vocabulary, hidden: set[str], run: Path, ablation: str
) -> list[str]:
    """Return the formatted R@50 of `run` on `graphs` for each task and each of `SUBSETS`.

    Args:
        graphs: The test images.
        names: Their vocabulary.
        hidden: The names that the base run was trained without.
        run: The run directory.
        ablation: "neighbors" treats each new class as an average one, in PredCls only. "predicates" masks the new
            predicates. "" changes nothing.
    """
    device_config, model, tasks = DeviceConfig.from_options(), Run.from_directory(run).load_model(), TASKS
    model = model.to(device_config.device).extend_classes(names.classes[1:], detect=True)
    if ablation == "predicates":
        model.graph.relation_head.classifier.bias.data[np.isin(model.vocabulary.predicates, list(hidden))] = -1e4
    if ablation == "neighbors":  # the background has no counts, so it acts as an average class
        model.graph.novel_classes.neighbors.zero_()
        tasks = TASKS[:1]
    inputs = list(map(VocabularyMapping(names, model.vocabulary), graphs))
    results = run_inference(model, inputs, tasks, device_config, DecodingConfig(), create_cache(model, inputs))
    scorers = {(task, subset): Scorer(names, ()) for task in tasks for subset in range(len(SUBSETS))}
    is_new_class, is_new_predicate = np.isin(names.classes, list(hidden)), np.isin(names.predicates, list(hidden))
    to_dataset = VocabularyMapping(model.vocabulary, names)
    for graph, (_, by_task) in zip(graphs, results, strict=True):
        has_new_class = is_new_class[graph.labels[graph.relations[:, ::2]]].any(1)
        subsets = np.where(is_new_predicate[graph.relations[:, 1]], 2, has_new_class)
        for (task, subset), scorer in scorers.items():
            ground_truth = replace(graph, relations=graph.relations[subsets == subset])
            scorer.add_image(ground_truth, to_dataset(by_task[task].graph))
    recalls = [f"{scorer.compute_metrics()['R@50']:.1f}" for scorer in scorers.values()]
    return recalls + [""] * (len(TASKS) * len(SUBSETS) - len(recalls))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the runs")
    arguments = parser.parse_args()
    dataset, directory = open_dataset(arguments.data, arguments.images), arguments.out
    train, val, test = (dataset.resolve_images(dataset.get_split(split)) for split in ("train", "val", arguments.split))
    names, train = dataset.vocabulary, [graph for graph in train if len(graph.relations)]
    # Every fifth class by frequency, and the third to fifth most frequent predicates.
    classes = Counter(names.classes[label] for graph in train for label in graph.labels).most_common()
    predicates = Counter(names.predicates[label] for graph in train for label in graph.relations[:, 1]).most_common()
    hidden = {name for name, _ in (*classes[4::5][:20], *predicates[2:5])}
    print("hidden:", ", ".join(sorted(hidden)))

    tuning_graphs, image_directory = train[:: len(train) // IMAGE_COUNT][:IMAGE_COUNT], train[0].path.parent
    base_graphs = [graph for graph in train if graph not in tuning_graphs]
    base_data = write_coco(directory / "old", {"train": base_graphs, "val": val, "test": val}, names, hidden)
    options = {"detector": DETECTOR, "config": RECALL_CONFIG}
    base = train_or_resume(base_data, directory / "base", images=image_directory, **options)
    full = train_or_resume(arguments.data, directory / "full", images=arguments.images, **options)
    tuning_data = write_coco(directory / "new", {"train": tuning_graphs}, names, set())
    start = time.perf_counter()
    tuned = train_or_resume(
        tuning_data, directory / f"tuned-{time.time_ns()}", images=image_directory, init=base, select_by="R"
    )
    print(f"fine-tuning took {time.perf_counter() - start:.0f} s")

    variants = {
        "new classes as an average class": (base, "neighbors"),
        "new classes from their text neighbors": (base, ""),
        "fine-tuned": (tuned, ""),
        "fine-tuned, new predicates masked": (tuned, "predicates"),
        "trained with all names": (full, ""),
    }
    rows = [[title, *compute_recalls(test, names, hidden, *variant)] for title, variant in variants.items()]
    print(format_markdown_table(["R@50", *(f"{task}: {subset}" for task in TASKS for subset in SUBSETS)], rows))


if __name__ == "__main__":
    main()
