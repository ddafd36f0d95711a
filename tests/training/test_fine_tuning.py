"""Fine-tuning with `--init`, and training without images."""

import shutil
import signal
from dataclasses import replace

import pytest
import torch

import aggnn
from aggnn.data.layouts import open_dataset
from aggnn.data.names import VocabularyMapping
from aggnn.data.shapes import write_shapes
from aggnn.data.statistics import compute_statistics, merge_statistics
from aggnn.model.model import extract_statistics
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.vision.base import OpenVocabularyDetector
from aggnn.run.directory import Run
from aggnn.structures.scene_graph import Vocabulary
from aggnn.training import train as train_module
from tests.model.factories import VOCABULARY, make_random_graph
from tests.training.runs import add_step_hook, assert_same_weights, load_weights, make_train_arguments

BOXES = [[10, 10, 50, 50], [60, 12, 100, 52], [12, 60, 48, 96]]


@pytest.fixture(scope="module")
def renamed_shapes(tmp_path_factory):
    """A second shapes dataset, with one class and one predicate renamed."""
    write_shapes(directory := tmp_path_factory.mktemp("renamed"), train=12, val=4, test=4, seed=1)
    for path in directory.glob("*/*.json"):
        path.write_text(path.read_text().replace("red circle", "tomato").replace("below", "under"))
    return directory


def test_statistics_merge_across_larger_vocabulary():
    small = Vocabulary(VOCABULARY.classes[:4], VOCABULARY.predicates[:4])
    old = [replace(graph := make_random_graph(seed, 5), labels=graph.labels % 3 + 1) for seed in range(9)]
    new = [make_random_graph(seed, 4) for seed in range(9, 14)]
    added = merge_statistics(compute_statistics(old, small), 4, compute_statistics(new, VOCABULARY), 5)
    expected = compute_statistics(old + new, VOCABULARY)
    for name in ("pairs", "related", "triplets", "triplet_counts"):
        assert torch.equal(getattr(added, name), getattr(expected, name))
    assert added.cooccurrence.sum() == pytest.approx(6)


def test_novel_class_copies_priors_of_its_single_neighbor():
    statistics = compute_statistics([make_random_graph(seed, 4) for seed in range(9)], VOCABULARY)
    novel_classes = NovelClasses(torch.zeros(1, 2), torch.tensor([[2, 3]]), torch.tensor([[1.0, 0]]))
    transferred = novel_classes.extend_statistics(statistics, 5)
    counts = torch.zeros(7 * 7 * 5).index_put_((transferred.triplets,), transferred.triplet_counts).view(7, 7, 5)
    for table in (counts, transferred.pairs, transferred.related):
        assert table[6].any() and torch.equal(table[6, :6], table[2, :6]) and torch.equal(table[:6, 6], table[:6, 2])


@pytest.mark.parametrize("source", ["owl_run", "stored_run"])
def test_source_names_keep_weights_and_new_names_are_appended(source, request, aggnn_command, renamed_shapes, tmp_path):
    data = open_dataset(renamed_shapes)
    source, run = request.getfixturevalue(source), tmp_path / "run"
    (tmp_path / "frozen.toml").write_text("detector_stage.learning_rate = 0\ngraph_stage.learning_rate = 0")
    options = "--init", source, "--epochs", 1, "--config", tmp_path / "frozen.toml"
    result = aggnn_command("train", "--data", renamed_shapes, "--out", run, *options)
    assert (
        'graph network, statistics, 6 classes and 6 predicates; new: 1 class ("tomato"), 1 predicate ("under")'
        in result.err
    )
    before, after = Run.from_directory(source), Run.from_directory(run)
    assert after.metadata.vocabulary == Vocabulary(
        (*before.metadata.vocabulary.classes, "tomato"), (*before.metadata.vocabulary.predicates, "under")
    )
    parameters = dict(after.load_model().named_parameters())
    for name, old in before.load_model().named_parameters():
        old, new = (x.unflatten(1, (4, -1)) if name.endswith("profiles.weight") else x for x in (old, parameters[name]))
        assert torch.equal(new[tuple(map(slice, old.shape))], old), name
    old, new = (extract_statistics(entry.read_weights()[0]) for entry in (before, after))
    graphs = list(map(VocabularyMapping(data.vocabulary, after.metadata.vocabulary), data.get_split("train")))
    dataset_statistics = compute_statistics(graphs, after.metadata.vocabulary)
    assert torch.equal(new.related[:-1, :-1], old.related + dataset_statistics.related[:-1, :-1])
    transferred = (new.related - dataset_statistics.related)[
        -1
    ].sum()  # from the classes with the nearest text embeddings
    assert bool(transferred > 0) == isinstance(before.load_model().vision, OpenVocabularyDetector)


def test_source_images_are_not_counted_twice(owl_run, shapes_directory, tmp_path):
    run = aggnn.train(shapes_directory, tmp_path / "run", init=owl_run, epochs=1)
    assert torch.equal(
        load_weights(run)["graph.priors.triplet_counts"], load_weights(owl_run)["graph.priors.triplet_counts"]
    )


def test_initial_weights_are_kept_unless_validation_gain_exceeds_tolerance(
    owl_run, shapes_directory, tmp_path, monkeypatch
):
    def has_changed_weights(name, *scores):
        monkeypatch.setattr(train_module, "validate_graph", lambda *_, remaining=iter(scores): (next(remaining), {}))  # noqa: B008
        run = aggnn.train(shapes_directory, tmp_path / name, init=owl_run, epochs=2)
        return not torch.equal(load_weights(run)["graph.initial.weight"], load_weights(owl_run)["graph.initial.weight"])

    assert not has_changed_weights("small gain", 50, 51, 52) and has_changed_weights("large gain", 50, 51, 70)


def test_updates_of_inherited_weights_are_damped(owl_run, renamed_shapes, tmp_path):
    config = {"graph_stage.batch": 12, "graph_stage.weight_decay": 0, "graph_stage.learning_rate": 0.01}
    run = aggnn.train(renamed_shapes, tmp_path / "run", init=owl_run, epochs=1, config=config)
    before, after = (
        w["graph.relation_head.classifier.bias"]
        for w in (load_weights(owl_run), load_weights(run, "checkpoint.safetensors"))
    )
    update_scale = Run.from_directory(run).metadata.fine_tuning.update_scale
    assert 0.25 < update_scale < 0.5  # the size of Adam's first step is the learning rate
    assert (after[:-1] - before).abs().tolist() == pytest.approx([0.01 * update_scale] * 7, rel=0.01)
    assert abs(after[-1] - before[1:].mean()) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("count", [2, 7])
def test_fine_tuning_resume_is_exact(count, aggnn_command, owl_run, renamed_shapes, tmp_path):
    def make_arguments(name, *options):
        return "train", "--data", renamed_shapes, "--out", tmp_path / name, "--epochs", 2, *options

    aggnn_command(*make_arguments("uninterrupted", "--init", owl_run))
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, count, lambda _: signal.raise_signal(signal.SIGINT))
        assert aggnn_command(*make_arguments("interrupted", "--init", owl_run)).status == 130
    assert aggnn_command(*make_arguments("interrupted", "--resume")).status == 0
    assert_same_weights(tmp_path / "interrupted", tmp_path / "uninterrupted")


@pytest.mark.parametrize("detector", [False, True])
def test_run_trained_without_images_uses_only_boxes_and_labels(
    detector, aggnn_command, owl_directory, shapes_directory, tmp_path
):
    data = shutil.copytree(shapes_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.png"))
    options = ["--no-photographs", *["--detector", owl_directory] * detector]
    assert (
        aggnn_command(*make_train_arguments(data, tmp_path / "run", *options, config="graph.shortcut = true")).status
        == 0
    )
    model, labels = aggnn.load(tmp_path / "run", all=True), ["red circle", "blue square", "pink cross"]
    first, second = (model.predict(path, BOXES, labels) for path in sorted(shapes_directory.glob("test/*.png"))[:2])
    assert first.relations == second.relations and len({relation.score for relation in first.relations}) > 9
    assert ("sgdet" in aggnn.evaluate(tmp_path / "run", shapes_directory if detector else data)) == detector

    options = "--init", tmp_path / "run", "--detector", owl_directory, "--epochs", 1
    result = aggnn_command("train", "--data", shapes_directory, "--out", tmp_path / "tuned", *options)
    assert result.status == 0 and "graph network, statistics" in result.err
    assert load_weights(tmp_path / "tuned", "checkpoint.safetensors")["graph.mlp.2.weight"].any()


def test_fine_tuning_image_model_without_images_is_rejected(owl_run, shapes_directory, tmp_path):
    with pytest.raises(aggnn.InputError, match="would unlearn"):
        aggnn.train(shapes_directory, tmp_path / "run", init=owl_run, no_photographs=True)
