"""The inference pipeline on a CPU: invariances, ranking, pruning and detection."""

import weakref
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

from aggnn.evaluation import inference_loop
from aggnn.evaluation.recall import compute_inclusive_iou, rank_relations
from aggnn.inference import pipeline, pruning, ranking
from aggnn.inference.batching import get_annotated_boxes
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.runner import InferenceRunner
from aggnn.model.context import glstm
from aggnn.model.regions import Boxes, pack_boxes
from aggnn.model.vision.base import ImageBatch
from aggnn.runtime.device_config import DeviceConfig
from tests.model.factories import make_random_cache, make_random_graph, make_small_model

UNPRUNED = DecodingConfig(prune=False)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def make_images(*seeds):
    pixels = [np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8) for seed in seeds]
    return ImageBatch(torch.from_numpy(np.stack(pixels)), *[[(128, 96)] * len(seeds)] * 2)


def extract_regions(model, graphs):
    return model.vision.extract_regions(
        make_images(*(int(g.image) for g in graphs)), [get_annotated_boxes(g) for g in graphs]
    )


def run_batch(model, images, tasks, decoding, boxes=None):
    return InferenceRunner(model, DeviceConfig.from_options("cpu", "fp32")).submit_batch(
        model, images, tasks, decoding, boxes
    )()


def run_task(model, task, graphs, decoding=UNPRUNED):
    images, boxes = make_images(*(int(g.image) for g in graphs)), [get_annotated_boxes(g) for g in graphs]
    return [by_task[task] for by_task in run_batch(model, images, [task], decoding, boxes)]


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
@pytest.mark.parametrize("attention", ["slot", "pairwise", "uniform"])
def test_results_are_bitwise_invariant_to_box_order(attention, task):
    model, graph = make_small_model(graph__attention=attention), make_random_graph(1, 14)
    graph.boxes[1] = graph.boxes[0] + [3, 0, 3, 0]  # the same area
    order = np.random.default_rng(0).permutation(14)
    decoding = DecodingConfig(baseline=True)
    (original,) = run_task(model, task, [graph], decoding)
    (shuffled,) = run_task(
        model, task, [replace(graph, boxes=graph.boxes[order], labels=graph.labels[order])], decoding
    )
    for before, after in (original.graph, shuffled.graph), (original.baseline, shuffled.baseline):
        np.testing.assert_array_equal(after.labels, before.labels[order])
        np.testing.assert_array_equal(after.boxes, before.boxes[order])
        np.testing.assert_array_equal(order[after.relations[:, ::2]], before.relations[:, ::2])
        np.testing.assert_array_equal(after.relation_scores, before.relation_scores)


@pytest.mark.parametrize("attention", ["slot", "pairwise"])
def test_results_are_independent_of_batch_composition(attention):
    model = make_small_model(graph__attention=attention, graph__profiles=True, graph__shortcut=True, graph__prune=True)
    model.thresholds.fill_(1)
    for parameter in model.graph.context.encoder.attention.parameters():
        parameter *= 10  # untrained attention is so uniform that rounding would decide the 100th pair
    graphs = [make_random_graph(seed, boxes) for seed, boxes in enumerate([3, 0, 13, 1, 7, 0])]
    for graph, batched in zip(graphs, run_task(model, "sgcls", graphs, DecodingConfig()), strict=True):
        (single,) = run_task(model, "sgcls", [graph], DecodingConfig())
        np.testing.assert_array_equal(batched.pair_keep_mask, single.pair_keep_mask)
        np.testing.assert_array_equal(batched.graph.labels, single.graph.labels)
        np.testing.assert_array_equal(batched.graph.relations, single.graph.relations)
        np.testing.assert_allclose(batched.graph.relation_scores, single.graph.relation_scores, rtol=1e-4)


def test_sgcls_ignores_input_labels():
    model = make_small_model(graph__attention="slot", graph__profiles=True, graph__shortcut=True)
    graph = make_random_graph(1, 6)
    first, second = (
        run_task(model, "sgcls", [replace(graph, labels=labels)])[0] for labels in (graph.labels, graph.labels % 5 + 1)
    )
    np.testing.assert_array_equal(first.graph.relation_scores, second.graph.relation_scores)


def test_joint_tasks_match_separate_runs():
    model, graph = make_small_model(graph__attention="slot"), make_random_graph(1, 6)
    graph.boxes[1], graph.labels[:2] = graph.boxes[0], (5, 1)  # identical boxes, whose labels reverse their order
    (both,) = run_batch(model, make_images(1), ["predcls", "sgcls"], UNPRUNED, [get_annotated_boxes(graph)])
    for task, batched in both.items():
        (single,) = run_task(model, task, [graph])
        np.testing.assert_array_equal(batched.graph.relations, single.graph.relations)
        np.testing.assert_array_equal(batched.graph.relation_scores, single.graph.relation_scores)


def test_ranking_contains_constrained_and_unconstrained_top_100():
    model, graph = make_small_model(), make_random_graph(2, 15)
    regions = extract_regions(model, [graph])
    encoded, pairs = model.graph.encode_regions(regions), torch.tensor(list(permutations(range(15), 2)))
    scores, indices = encoded.label_logits.softmax(1)[:, 1:].max(1)
    predicate_logits = model.graph.compute_predicate_logits(encoded, regions, indices + 1, pairs)
    triplets = predicate_logits.softmax(1)[:, 1:] * scores[pairs].prod(1, True)

    result = run_task(model, "sgcls", [graph])[0].graph
    constrained, unconstrained = rank_relations(result)
    np.testing.assert_allclose(result.relation_scores[constrained[:100]], triplets.amax(1).topk(100).values, rtol=1e-4)
    np.testing.assert_allclose(
        result.relation_scores[unconstrained[:100]], triplets.flatten().topk(100).values, rtol=1e-4
    )
    pair, predicate = divmod(int(triplets.argmax()), 4)
    subject, object_ = regions.order[pairs[pair]]
    assert result.relations[0].tolist() == [subject, predicate + 1, object_]


def test_degenerate_and_out_of_bounds_boxes_yield_finite_scores():
    boxes_xyxy = np.array(
        [[5, 5, 5, 5], [5, 5, 5, 5], [-40, -9, 500, 400], [300, 300, 400, 400], [0, 7, 90, 7]], np.float32
    )
    model = make_small_model()
    result = run_batch(model, make_images(0), ["sgcls"], UNPRUNED, [Boxes.from_arrays(boxes_xyxy, (128, 96))])[0][
        "sgcls"
    ]
    assert len(result.graph.relations) == 5 * 4 * 4
    assert np.isfinite(result.graph.relation_scores).all()
    np.testing.assert_array_equal(result.graph.boxes, boxes_xyxy)


def compute_relatedness(attention, labels, priors):
    mask = pruning.compute_pair_mask(labels[None] > 0)
    return pruning.compute_relatedness(attention[None], labels[None], torch.tensor([len(labels)]), mask, priors)[0]


def test_relatedness_matches_eq_9_and_10():
    model, graph = make_small_model(), make_random_graph(3, 4)
    nodes = pack_boxes([get_annotated_boxes(graph)])
    attention, priors = torch.rand(4, 4) / 3, model.graph.priors
    scores = compute_relatedness(attention, nodes.labels, priors)
    expected = 0.4 * 3 * max(attention[1, 2], attention[2, 1]) + 0.6 * priors.compute_related_fraction(
        *nodes.labels[1:3]
    )
    assert scores[1, 2] == pytest.approx(expected)
    assert (scores.diagonal() == -1).all()


def test_pruning_applies_threshold_and_min_pair_count():
    scores = torch.arange(400).view(1, 20, 20) / 400
    assert [int(pruning.prune_pairs(scores, threshold).sum()) for threshold in (0.0, 0.5, 0.99)] == [400, 200, 100]


def test_relatedness_is_invariant_to_node_count():
    priors = make_small_model().graph.priors

    def score_uniform_attention(count):
        uniform, labels = (1 - torch.eye(count)) / (count - 1), torch.ones(count, dtype=torch.int64)
        return compute_relatedness(uniform, labels, priors)[0, 1]

    assert score_uniform_attention(300) == pytest.approx(score_uniform_attention(4))


@pytest.mark.parametrize("count", [300, 1000, 20_000])
def test_fitted_threshold_bounds_miss_rate_at_one_percent(count):
    # For uniformly distributed scores, the threshold equals the miss rate.
    miss_rates = np.array([pruning.fit_threshold(row) for row in np.random.default_rng(0).random((200, count))])
    assert (miss_rates > 0.01).mean() < 0.08 and miss_rates.mean() > 0.002
    assert pruning.fit_threshold(np.ones(270)) == pruning.fit_threshold(np.ones(0)) == 0


def test_chunked_ranking_matches_unchunked_with_bounded_memory(monkeypatch):
    model, graphs = make_small_model(), [make_random_graph(seed, boxes) for seed, boxes in enumerate([30, 2, 25])]
    unchunked = run_task(model, "sgcls", graphs)
    chunks, peaks, score_triplets = weakref.WeakSet(), [], pipeline.score_triplets

    def score_and_count(*arguments):
        scores = score_triplets(*arguments)
        chunks.add(scores)
        peaks.append(sum(map(len, chunks)))
        return scores

    monkeypatch.setattr(ranking, "_CHUNK_TRIPLETS", 4 * 64)
    monkeypatch.setattr(ranking, "_MAX_STORED_TRIPLETS", 4 * 64)
    monkeypatch.setattr(pipeline, "score_triplets", score_and_count)
    for before, after in zip(unchunked, run_task(model, "sgcls", graphs), strict=True):
        assert {*map(tuple, after.graph.relations)} == {*map(tuple, before.graph.relations)}
    assert max(peaks) <= 3 * 100


def test_rank_error_check_limits_node_count(monkeypatch):
    model, graph, sizes = make_small_model(graph__rank=2), make_random_graph(0, 40), []
    monkeypatch.setattr(glstm, "_MAX_COMPARED_SUBNODES", 6 * 10)
    model.graph.context.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    errors = inference_loop.compute_context_errors(model, [graph], make_random_cache(model, [graph]))
    assert 0 < errors["rank error"] < 0.1
    assert sizes == [10, 10]


def test_detections_use_original_coordinates_and_have_no_duplicates():
    model, batch = make_small_model(detector=True), make_images(0, 1)
    for by_task in run_batch(model, replace(batch, sizes=[(1280, 960)] * 2), ["sgdet"], UNPRUNED):
        boxes, labels = by_task["sgdet"].graph.boxes, by_task["sgdet"].graph.labels
        assert len(boxes) > 1 and boxes.min() >= 0 and (boxes <= [1280, 960] * 2).all() and boxes.max() > 128
        assert (np.triu(compute_inclusive_iou(boxes, boxes), 1)[labels[:, None] == labels] <= 0.51).all()


def test_proposals_stay_fp32_under_autocast():
    model, batch = make_small_model(detector=True).train(), make_images(0)
    with torch.autocast("cpu", torch.bfloat16):
        samples = model.vision.sample_proposals(
            model.vision.attach_feature_maps(batch), [get_annotated_boxes(make_random_graph(0, 3))]
        )
    boxes, matches = samples.regions.sources[0].boxes_xyxy[samples.regions.order], samples.matches
    assert boxes.dtype == torch.float32
    assert (boxes[matches < 0] != boxes[matches < 0].bfloat16()).any()
