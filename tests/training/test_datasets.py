"""Training on several datasets, with and without images."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import aggnn
from aggnn.config import Stage
from aggnn.data.shapes import write_shapes
from aggnn.run.directory import Run
from aggnn.structures.scene_graph import Vocabulary
from aggnn.training.datasets import DatasetSpec, Supervision, open_datasets
from aggnn.training.losses import GraphLoss, MicroBatch
from aggnn.training.sharding import ShardDataset
from tests.model.factories import VOCABULARY, make_random_cache, make_random_graph, make_small_model
from tests.training.runs import add_step_hook, assert_same_weights, make_train_arguments


@pytest.fixture(scope="module")
def annotations(tmp_path_factory):
    """Other shapes without images. One class and one predicate are renamed, and one predicate changes case."""
    write_shapes(directory := tmp_path_factory.mktemp("annotations"), train=18, val=3, test=3, seed=7)
    for image in directory.glob("*/*.png"):
        image.unlink()
    for path in directory.glob("*/*.json"):
        content = json.loads(path.read_text())
        content["categories"][0]["name"], content["rel_categories"][0]["name"] = "blob", "haunts"
        content["rel_categories"][1]["name"] = content["rel_categories"][1]["name"].upper()
        path.write_text(json.dumps(content))
    return directory


def test_mixed_run_merges_names_resumes_and_fine_tunes(aggnn_command, shapes_directory, annotations, tmp_path):
    def train(name, *options):
        return aggnn_command(*make_train_arguments(shapes_directory, tmp_path / name, "--data", annotations, *options))

    assert "only its annotations are used" in train("whole").err
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, 14, lambda _: signal.raise_signal(signal.SIGINT))
        assert train("resumed").status
    assert train("resumed", "--resume").status == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")

    model = Run.from_directory(tmp_path / "whole").load_model()
    first = open_datasets([shapes_directory], [], None, True)[0][0].vocabulary
    assert model.vocabulary == Vocabulary((*first.classes, "blob"), (*first.predicates, "haunts"))
    assert not model.graph.dataset_bias[0].any() and model.graph.dataset_bias[1].any()
    tuned = aggnn.train(shapes_directory, tmp_path / "tuned", init=tmp_path / "whole", epochs=1)
    aggnn.evaluate(tuned, shapes_directory, task="sgcls", save=tmp_path)
    lines = list(map(json.loads, (tmp_path / "sgcls.jsonl").read_text().splitlines()))
    assert {x["label"] for line in lines for x in line["objects"]} <= set(first.classes)
    assert max(x["score"] for line in lines for x in line["relations"] if x["predicate"] == "haunts") < 1e-4


def test_unlisted_names_are_not_negatives():
    model, graph = make_small_model(), make_random_graph(0, 6)
    graph = replace(graph, labels=graph.labels.clip(max=4))
    listed = Vocabulary(VOCABULARY.classes[:-1], VOCABULARY.predicates[:-1])
    criterion = GraphLoss(model, Supervision.from_datasets(model, [DatasetSpec(listed)]))
    batch, class_bias = make_random_cache(model, [graph])([graph]), model.graph.classifier.bias
    sum(criterion(MicroBatch(batch, [np.random.default_rng(0)])).values()).backward()
    assert class_bias.grad[-1] == 0 and class_bias.grad[1:-1].all()
    # The unlisted predicate and the background are one class, so their gradients have one sign on unrelated pairs.
    unrelated = replace(batch, graphs=[replace(graph, relations=graph.relations[:0])])
    model.zero_grad()
    criterion(MicroBatch(unrelated, [np.random.default_rng(0)]))["relation"].backward()
    gradient = model.graph.relation_head.classifier.bias.grad
    assert gradient[-1] < 0 and (gradient[1:-1] > 0).all()


def test_class_that_a_later_dataset_seldom_annotates_is_a_weak_negative():
    first, second = Vocabulary(VOCABULARY.classes[:3], VOCABULARY.predicates[:3]), VOCABULARY
    graphs = [replace(make_random_graph(0, 2), labels=np.array([1, 2]))] * 95
    graphs += [replace(make_random_graph(0, 2), labels=np.array([1, 3]), dataset_index=1)] * 95
    supervision = Supervision.from_datasets(make_small_model(), [DatasetSpec(first), DatasetSpec(second)], graphs)
    torch.testing.assert_close(supervision.class_weights, torch.tensor([[1, 1, 1, 0, 0, 0], [1, 1, 0.05, 1, 1, 1]]))
    assert supervision.biased_predicates.int().tolist() == [[0, 0, 0, 0, 0], [1, 1, 1, 0, 0]]


def test_each_batch_has_one_dataset_and_each_image_occurs_once():
    graphs = [replace(make_random_graph(index, 2), dataset_index=int(index >= 10)) for index in range(30)]
    dataset = ShardDataset(graphs, Stage(batch=4, micro_batch=4), [0], list, 0, 1, None, [1, 2])
    batches = [x.batch for step in range(dataset.steps_per_epoch) for x in dataset[step].micro_batches]
    assert sorted((batch[0].dataset_index, len(batch)) for batch in batches) == [
        *[(0, 2), (0, 4), (0, 4)],
        *[(1, 4), (1, 8), (1, 8)],
    ]
    assert all(len({graph.dataset_index for graph in batch}) == 1 for batch in batches)
    assert {graph for batch in batches for graph in batch} == set(graphs)


def test_image_roots_are_matched_and_checked(shapes_directory, annotations, tmp_path):
    bare = shutil.copytree(shapes_directory, tmp_path / "bare", ignore=shutil.ignore_patterns("*.png"))
    assert [x for _, x in open_datasets([shapes_directory, bare], [], None, True)] == [True, False]
    assert [x for _, x in open_datasets([shapes_directory, bare], [shapes_directory], None, True)] == [True, True]
    for paths, roots, message in [
        ([shapes_directory, bare], [annotations], "has no image that a dataset lacks"),
        ([bare, annotations], [], "no dataset has images"),
        ([bare, bare / ".." / "bare"], [], "is repeated"),
        ([], [], "at least one dataset"),
    ]:
        with pytest.raises(aggnn.InputError, match=message):
            open_datasets(paths, roots, None, True)
