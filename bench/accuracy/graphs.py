"""Measure the default graphs of `predict`: precision, calibration, size, clutter and actions. Plot their calibration.

Precision, recall and calibration count only relations whose names the dataset lists.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from aggnn.config import TASKS
from aggnn.data.layouts import open_dataset
from aggnn.data.names import VocabularyMapping
from aggnn.evaluation.inference_loop import run_inference
from aggnn.evaluation.tables import TASK_NAMES
from aggnn.inference.graph_filter import GraphFilter
from aggnn.inference.pipeline import DecodingConfig
from aggnn.run.directory import Run
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph, Vocabulary
from aggnn.training.calibration import count_unique_relations, find_true_positives
from bench.accuracy.common import create_cache, create_parser
from bench.results import format_markdown_table

BIN_EDGES = 0, 0.01, 0.03, 0.06, 0.1, 0.15, 0.25, 0.35, 0.5, 1
MIN_BIN_COUNT = 20  # bins with fewer relations are not plotted
# The predicates of the Flickr relations that are not actions.
NON_ACTIONS = "at,down,has,in,in the front of,near,next to,on,on the top of,over,wear,with"
WEARING = "wear"


def list_triplets(graph: SceneGraph | ScoredGraph) -> list[tuple[int, int, int]]:
    """Return the subject's label, the predicate and the object's label of each relation of `graph`."""
    return [(graph.labels[s], p, graph.labels[o]) for s, p, o in graph.relations.tolist()]


def match_listed(graphs: Sequence[SceneGraph], predictions: Sequence[ScoredGraph]) -> tuple[NDArray, NDArray]:
    """Return the score of each relation of `predictions` with listed names, and whether `graphs` annotate it."""
    is_listed = np.array([all(triplet) for x in predictions for triplet in list_triplets(x)], bool)
    scores = np.concatenate([x.relation_scores for x in predictions])
    return scores[is_listed], np.concatenate(list(map(find_true_positives, graphs, predictions)))[is_listed]


def measure_graphs(
    graphs: Sequence[SceneGraph], predictions: Sequence[ScoredGraph], vocabulary: Vocabulary
) -> dict[str, str]:
    """Compare `predictions` with the ground truth `graphs`. Both use `vocabulary`, and unlisted names are 0."""
    scores, is_correct = match_listed(graphs, predictions)
    calibration_error = np.abs(np.bincount(np.digitize(scores, BIN_EDGES), scores - is_correct)).sum() / len(scores)
    is_action = [name not in NON_ACTIONS.split(",") for name in vocabulary.predicates]
    actions = [{triplet for triplet in list_triplets(graph) if is_action[triplet[1]]} for graph in graphs]
    has_action = [not a.isdisjoint(list_triplets(x)) for a, x in zip(actions, predictions, strict=True) if a]
    pairs = [{(s, o) for s, _, o in x.relations.tolist()} for x in predictions]
    wearers = (Counter(o for _, p, o in x.relations if vocabulary.predicates[p] == WEARING) for x in predictions)
    return {
        "precision": f"{is_correct.mean():.1%}",
        "recall": f"{is_correct.sum() / count_unique_relations(graphs):.1%}",
        "calibration error": f"{calibration_error:.3f}",
        "mean objects": f"{np.mean([len(x.labels) for x in predictions]):.1f}",
        "mean relations": f"{np.mean([len(x.relations) for x in predictions]):.1f}",
        "empty": f"{np.mean([not len(x.relations) for x in predictions]):.1%}",
        "with any opposite": f"{np.mean([(o, s) in x for x in pairs for s, o in x]):.1%}",
        "items with several wearers": str(sum(count > 1 for x in wearers for count in x.values())),
        "states an action": f"{np.mean(has_action):.1%} of {len(has_action)}",
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments, device_config = parser.parse_args(), DeviceConfig.from_options()
    model = Run.from_directory(arguments.run).load_model().to(device_config.device)
    dataset, rules = open_dataset(arguments.data, arguments.images), model.build_clutter_rules()
    graphs = [graph.drop_crowd_boxes() for graph in dataset.resolve_images(dataset.get_split(arguments.split))]
    inputs = list(map(VocabularyMapping(dataset.vocabulary, model.vocabulary), graphs))
    decoding, cache = DecodingConfig(top=None, pair_statistics=False), create_cache(model, inputs)
    results = [x for _, x in run_inference(model, inputs, arguments.tasks, device_config, decoding, cache)]
    to_dataset = VocabularyMapping(model.vocabulary, dataset.vocabulary)

    figure, columns = Figure(figsize=(4.6, 4.2), layout="constrained"), {}
    axes = figure.subplots()
    for task in arguments.tasks:
        default, unfiltered = (
            [to_dataset(GraphFilter()(x[task].graph, threshold, task == "sgdet", rules)) for x in results]
            for threshold in (model.get_calibration(task).threshold, 0)
        )
        columns[TASK_NAMES[task]] = measure_graphs(graphs, default, dataset.vocabulary)
        scores, is_correct = match_listed(graphs, unfiltered)
        bins = (np.digitize(scores, BIN_EDGES) == index for index in range(1, len(BIN_EDGES)))
        points = [(scores[mask].mean(), is_correct[mask].mean()) for mask in bins if mask.sum() >= MIN_BIN_COUNT]
        axes.plot(*np.reshape(points, (-1, 2)).T, "o-", label=TASK_NAMES[task])
    if arguments.plot:
        axes.plot([0, 0.7], [0, 0.7], color="gray", linewidth=0.8)
        axes.set(xlabel="score", ylabel="fraction that is annotated")
        axes.legend()
        figure.savefig(arguments.plot, dpi=100)
    rows = [[name, *(column[name] for column in columns.values())] for name in next(iter(columns.values()))]
    print(format_markdown_table(["default graph", *columns], rows))


if __name__ == "__main__":
    main()
