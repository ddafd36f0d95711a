"""The static inference pipeline: tracing, and padded CUDA graph replays compared with unpadded eager calls.

Without a GPU, the replays use `tests.fake_cuda_graphs`.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch._subclasses import FakeTensorMode
from torchvision.ops import roi_align

import aggnn
from aggnn.errors import NonFiniteError
from aggnn.evaluation.inference_loop import run_inference
from aggnn.inference import runner
from aggnn.inference.batching import get_annotated_boxes
from aggnn.inference.pipeline import DecodingConfig, InferencePipeline, PipelineConfig
from aggnn.inference.postprocessing import to_scored_graph
from aggnn.inference.runner import InferenceRunner, stack_slots
from aggnn.model.vision.base import ImageBatch
from aggnn.run.directory import Run
from aggnn.runtime.device_config import DeviceConfig
from tests.fake_cuda_graphs import patch_cuda_graphs
from tests.model.factories import make_random_cache, make_random_graph, make_small_model

ALL_TASKS = "predcls", "sgcls", "sgdet"
CPU, DEVICE = (
    DeviceConfig.from_options("cpu", "fp32", batch_size=4),
    DeviceConfig.from_options(None, "fp32", batch_size=4),
)


@pytest.fixture(autouse=True)
def use_plain_fp32(caplog):
    """Disable TF32, and oneDNN, whose packed weights can be neither recorded nor faked. No capture may fall back."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.backends.mkldnn.flags(allow_tf32=None):
        yield
    assert not [record for record in caplog.get_records("call") if "CUDA graphs" in record.getMessage()]


def use_static_pooling(model):
    """Use torchvision's RoIAlign, as on a GPU, since the CPU implementation has data-dependent shapes."""
    model.vision.backbone.roi_align = lambda x, boxes, images, grid: roi_align(
        x, torch.cat([images[:, None], boxes], 1), grid, aligned=True
    )
    return model


def make_batch(model, box_counts, seed=0):
    side, graphs = model.vision.transform.side, [make_random_graph(seed + i, n) for i, n in enumerate(box_counts)]
    pixels = np.random.default_rng(seed).integers(0, 256, (len(graphs), side, side, 3), np.uint8)
    images = ImageBatch(torch.from_numpy(pixels), [(side, side * 3 // 4)] * len(graphs), [(128, 96)] * len(graphs))
    return images, list(map(get_annotated_boxes, graphs))


def assert_graphs_close(actual, expected):
    """Rounding may swap two triplets, or replace one at the end of a ranking."""
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(actual.object_scores, expected.object_scores, rtol=1e-3)
    np.testing.assert_allclose(actual.relation_scores[:90], expected.relation_scores[:90], rtol=2e-3)
    assert abs(len(actual.relations) - len(expected.relations)) <= len(expected.relations) // 50
    scores = dict(zip(map(tuple, actual.relations.tolist()), actual.relation_scores, strict=True))
    for triplet, score in zip(expected.relations[:50].tolist(), expected.relation_scores, strict=False):
        assert scores[tuple(triplet)] == pytest.approx(score, rel=2e-3)


def assert_results_close(actual, expected):
    for by_task, expected_by_task in zip(actual, expected, strict=True):
        for task, result in expected_by_task.items():
            assert_graphs_close(by_task[task].graph, result.graph)
            np.testing.assert_allclose(by_task[task].relatedness, result.relatedness, atol=1e-3)
            assert (by_task[task].pair_keep_mask != result.pair_keep_mask).sum() <= result.pair_keep_mask.size // 100
            for name in "baseline", "detections":
                if getattr(result, name) is not None:
                    assert_graphs_close(getattr(by_task[task], name), getattr(result, name))


def compare_replays(monkeypatch, model, tasks, decoding, batches, external=False, classes=()):
    """Compare replays on `DEVICE` with eager CPU calls for each list of box counts, and return the capture count."""

    def run_batches(device_config):
        batch_runner, pending = InferenceRunner(model.to(device_config.device), device_config), []
        variant = model.extend_classes(classes, detect=True)
        for seed, box_counts in enumerate(batches):
            images, boxes = make_batch(model, box_counts, 10 * seed)
            pending.append(
                batch_runner.submit_batch(variant, images, tasks, decoding, boxes, boxes if external else None)
            )
        return [result for collect_results in pending for result in collect_results()]

    expected, captures = run_batches(CPU), patch_cuda_graphs(monkeypatch)
    assert_results_close(run_batches(DEVICE), expected)
    return len(captures)


@pytest.mark.parametrize(
    "overrides",
    [
        {"graph__attention": "pairwise", "graph__profiles": True, "graph__shortcut": True, "graph__rank": 3},
        {"graph__attention": "slot", "graph__surroundings": True},
        {"graph__context": "transformer"},
        {"graph__context": "none"},
    ],
    ids=["pairwise", "slot", "transformer", "none"],
)
def test_bucketed_replays_of_input_boxes_equal_unpadded_calls(overrides, monkeypatch):
    model, decoding = use_static_pooling(make_small_model(**overrides)), DecodingConfig(baseline=True, balance=0.5)
    batches = [[3, 0, 13], [16, 1, 2, 7], [0, 0, 0], [17], [30], [1], [0]]
    assert compare_replays(monkeypatch, model, ALL_TASKS, decoding, batches, external=True) == 3


def test_replays_prune_the_same_pairs(monkeypatch):
    model = use_static_pooling(make_small_model())
    model.thresholds.fill_(1)
    with torch.no_grad():
        for parameter in model.graph.context.encoder.attention.parameters():
            parameter *= 10  # otherwise rounding decides which pair is the 100th
    assert compare_replays(monkeypatch, model, ["predcls"], DecodingConfig(prune=True), [[20, 3], [18, 25]]) == 1


@pytest.mark.parametrize("classes", [(), ("cat", "red hat", "dog")], ids=["known", "novel"])
@pytest.mark.parametrize("top", [100, None])
def test_bucketed_replays_of_detections_equal_unpadded_calls(owl_run, top, classes, monkeypatch):
    model, batches = Run.from_directory(owl_run).load_model(), [[4, 2, 0], [5, 5, 5, 9], [6], [2]]
    assert compare_replays(monkeypatch, model, ALL_TASKS, DecodingConfig(top=top), batches, classes=classes) == 2


def test_faster_rcnn_captures_backbone_and_graph_network(stored_run, shapes_directory, monkeypatch):
    paths = sorted(shapes_directory.glob("test/*.png"))
    expected = aggnn.load(stored_run, "cpu", "fp32", top=3).predict(paths)
    captures, predictor = patch_cuda_graphs(monkeypatch), aggnn.load(stored_run, precision="fp32", batch=1, top=3)
    use_static_pooling(predictor.model)
    for actual, prediction in zip(predictor.predict(paths), expected, strict=True):
        assert [x.label for x in actual.objects] == [x.label for x in prediction.objects]
        assert [x.score for x in actual.relations] == pytest.approx([x.score for x in prediction.relations], rel=1e-3)
    assert len(captures) == 2


def test_replays_of_cached_features_equal_unpadded_calls(monkeypatch):
    model, graphs = make_small_model(), [make_random_graph(seed, seed % 7) for seed in range(11)]
    cache = make_random_cache(model, graphs)

    def run_pass(device_config):
        return [
            x
            for _, x in run_inference(
                model.to(device_config.device), graphs, ALL_TASKS[:2], device_config, DecodingConfig(), cache
            )
        ]

    expected, captures = run_pass(CPU), patch_cuda_graphs(monkeypatch)
    assert_results_close(run_pass(DEVICE), expected)
    assert not captures
    monkeypatch.setattr("aggnn.evaluation.inference_loop._MIN_CAPTURED_IMAGES", len(graphs))
    assert_results_close(run_pass(DEVICE), expected)
    assert len(captures) == 2


def test_batch_above_largest_bucket_is_not_captured(monkeypatch):
    monkeypatch.setattr(runner, "_MAX_STATIC_PAIRS", 16**2)
    model = use_static_pooling(make_small_model())
    assert compare_replays(monkeypatch, model, ["sgcls"], DecodingConfig(), [[17], [2, 2]]) == 0


def test_different_novel_labels_reuse_one_capture(owl_run, stored_run, monkeypatch):
    boxes, image = [[10, 10, 50, 50], [60, 12, 100, 52], [20, 70, 50, 100]], stored_run / "photograph.png"

    def predict_scores(predictor):
        graphs = (predictor.predict(image, boxes, x) for x in (["cat", "dog", None], ["cow", "red circle", "cow"]))
        return [relation.score for graph in graphs for relation in graph.relations]

    expected, captures = predict_scores(aggnn.load(owl_run, "cpu", "fp32", all=True)), patch_cuda_graphs(monkeypatch)
    assert predict_scores(aggnn.load(owl_run, precision="fp32", all=True)) == pytest.approx(expected, rel=2e-3)
    assert len(captures) == 1


@pytest.mark.parametrize("classes", [(), ("cat",)], ids=["known", "novel"])
def test_static_pipeline_traces_with_fake_tensors(owl_run, classes):
    """A fake tensor has no values, so an operation that reads one, or whose shape depends on one, raises."""
    model = Run.from_directory(owl_run).load_model().extend_classes(classes, detect=True)
    images, boxes = make_batch(model, [3, 5])
    table, pipeline = stack_slots(list(map(to_scored_graph, boxes)), 2, 16), InferencePipeline(model)
    config = PipelineConfig(ALL_TASKS, DecodingConfig(prune=True, balance=0.5, baseline=True), static=True)
    inputs = {"sizes": torch.tensor(images.sizes).double(), "pixels": images.pixels, "input_boxes": table}
    for tensors in inputs, inputs | {"detections": table}:
        with torch.no_grad():
            expected = pipeline(config, **tensors)
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                fake_inputs = {name: mode.from_tensor(x) for name, x in tensors.items()}
                actual = pipeline(config, **fake_inputs)
                with pytest.raises(RuntimeError, match="_local_scalar_dense"):
                    pipeline(config._replace(static=False), **fake_inputs)
        assert {key: x.shape for key, x in actual.items()} == {key: x.shape for key, x in expected.items()}


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("weight", ["graph.classifier.bias", "graph.relation_head.classifier.bias", "vision.queries"])
def test_nan_in_any_stage_raises(owl_run, weight, replayed, monkeypatch):
    device_config = DEVICE if replayed else CPU
    model = Run.from_directory(owl_run).load_model().to(device_config.device)
    model.state_dict()[weight].fill_(torch.nan)
    if replayed:
        patch_cuda_graphs(monkeypatch)
    with pytest.raises(NonFiniteError):
        InferenceRunner(model, device_config).submit_batch(
            model, make_batch(model, [1])[0], ["sgdet"], DecodingConfig()
        )()


def test_nan_in_unused_slot_is_ignored(monkeypatch):
    model = use_static_pooling(make_small_model())
    describe = model.vision.extract_roi_features

    def describe_with_nan_padding(images, regions):
        regions = describe(images, regions)
        return replace(regions, features=regions.features.where(regions.presence[:, None] > 0, torch.nan))

    model.vision.extract_roi_features = describe_with_nan_padding
    assert compare_replays(monkeypatch, model, ["sgcls"], DecodingConfig(), [[3, 0, 5]]) == 1


@pytest.mark.parametrize("replayed", [False, True])
def test_graph_is_not_truncated_at_100_relations(owl_run, replayed, monkeypatch):
    if replayed:
        patch_cuda_graphs(monkeypatch)
    predictor, image = aggnn.load(owl_run), Image.effect_noise((128, 128), 60)
    boxes = [[5 * i, 4 * i, 5 * i + 20, 4 * i + 20] for i in range(20)]
    predictor._clutter_rules = None
    assert len(predictor.predict(image, boxes, min_score=0).relations) == 20 * 19
    assert len(predictor.predict(image, boxes, top=250, all=True).relations) == 250
    assert 100 <= len(predictor.predict(image, boxes, all=True).relations) <= 200
    graph = predictor.predict(image, min_score=0)
    pair_count = len(graph.objects) * (len(graph.objects) - 1)
    assert len(graph.relations) == pair_count > 0
    assert predictor.predict(image, top=pair_count - 1).relations[-1].score == graph.relations[-2].score


def test_gpu_launches_next_batch_before_collecting_results():
    def count_launches(device):
        launched = []
        return [len(launched) for _ in runner.overlap_batches(map(launched.append, range(3)), torch.device(device))]

    assert (count_launches("cpu"), count_launches("cuda")) == ([1, 2, 3], [2, 3, 3])


def test_replays_in_half_precision_stay_close_to_fp32(owl_run, shapes_directory, monkeypatch):
    path, boxes = shapes_directory / "test" / "test_00001.png", [[10, 10, 50, 50], [60, 12, 100, 52], [20, 70, 50, 100]]
    expected, captures = aggnn.load(owl_run, "cpu", "fp32", top=3), patch_cuda_graphs(monkeypatch)
    predictor = aggnn.load(owl_run, precision=None if DEVICE.device.type == "cuda" else "bf16", top=3)
    for inputs in (path,), (path, boxes):
        scores = ([x.score for x in model.predict(*inputs).relations] for model in (predictor, expected))
        assert next(scores) == pytest.approx(next(scores), rel=0.1)
    assert len(captures) == 2


@pytest.mark.parametrize("precision, expected", [("bf16", torch.float16), ("fp32", torch.float32)])
def test_frozen_detector_uses_fp16_on_gpu_unless_precision_is_fp32(owl_run, precision, expected):
    device_config = DeviceConfig(torch.device("cuda", 0), precision)
    assert Run.from_directory(owl_run).load_model().vision.select_frozen_dtype(device_config) == expected
    assert make_small_model().vision.select_frozen_dtype(device_config) == device_config.dtype
