"""Train without 12 predicates, name them in words, and measure the top-1 accuracy among them on annotated pairs."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from aggnn.data.layouts import open_dataset
from aggnn.data.names import VocabularyMapping
from aggnn.inference.batching import ZeroFeatureLoader
from aggnn.inference.pipeline import adjust_logits
from aggnn.run.directory import Run
from bench.accuracy.common import DETECTOR, STARTER_CONFIG, create_parser, train_or_resume
from bench.accuracy.subsets import remove_predicates
from bench.results import format_markdown_table

HELD_OUT_COUNT, STRIDE, EPOCHS = 12, 3, 2


def select_held_out(annotations: Path, other: Path) -> list[str]:
    """Return every third of the predicates that `annotations` has and `other` lacks, in descending frequency."""
    dataset, excluded = open_dataset(annotations), open_dataset(other).vocabulary.predicates
    counts = Counter(dataset.vocabulary.predicates[p] for g in dataset.stored["train"] for p in g.relations[:, 1])
    return [name for name, _ in counts.most_common() if name not in excluded][::STRIDE][:HELD_OUT_COUNT]


@torch.no_grad()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--annotations", type=Path, required=True, help="the dataset to hold the predicates out of")
    parser.add_argument("--other", type=Path, required=True, help="a second training set, which lacks them")
    parser.add_argument("--out", type=Path, required=True, help="a directory for the run and its data")
    arguments = parser.parse_args()
    names = select_held_out(arguments.annotations, arguments.other)
    data = [arguments.other, remove_predicates(arguments.annotations, names, arguments.out / "data")]
    options = {"detector": DETECTOR, "no_photographs": True, "config": STARTER_CONFIG | {"graph_stage.epochs": EPOCHS}}
    with torch.enable_grad():
        run = train_or_resume(data, arguments.out / "run", **options)

    model, dataset = Run.from_directory(run).load_model().extend_predicates(names), open_dataset(arguments.data)
    load_batch = ZeroFeatureLoader(model.vision.feature_width, model.vision.evidence_width)
    first_novel, expected, predicted = len(model.vocabulary.predicates) - len(names), [], []
    for graph in map(VocabularyMapping(dataset.vocabulary, model.vocabulary), dataset.get_split(arguments.split)):
        if len(relations := graph.relations[graph.relations[:, 1] >= first_novel]):
            regions = load_batch([graph]).extract_regions(model)
            pairs = regions.order.argsort()[relations[:, ::2]]
            logits = adjust_logits(model, model.graph(regions, pairs)[1])
            probabilities = model.novel_predicates.extend_probabilities(logits.softmax(1)[:, 1:], regions.labels[pairs])
            expected += (relations[:, 1] - first_novel).tolist()
            predicted += probabilities[:, first_novel - 1 :].argmax(1).tolist()
    is_correct, counts = np.equal(expected, predicted), np.bincount(expected, minlength=len(names))
    accuracies = np.bincount(expected, is_correct, len(names)) / counts.clip(1)
    rows = [[name, str(count), f"{100 * x:.0f}"] for name, count, x in zip(names, counts, accuracies, strict=True)]
    rows += [["all", str(counts.sum()), f"{100 * is_correct.mean():.1f}"]]
    rows += [["mean over predicates", "", f"{100 * accuracies[counts > 0].mean():.1f}"]]
    print(format_markdown_table(["predicate", "relations", "top-1"], rows))


if __name__ == "__main__":
    main()
