"""Training, evaluation and one prediction, against the same model in plain PyTorch."""

import os
from collections.abc import Callable
from itertools import count
from statistics import median
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from aggnn.config import PRESETS, apply_overrides
from aggnn.data.statistics import compute_statistics
from aggnn.evaluation.inference_loop import run_inference
from aggnn.evaluation.recall import Scorer
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.predictor import Predictor
from aggnn.model.context.encoder import GraphEncoder
from aggnn.model.model import SceneGraphModel
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops.self_test.accuracy import compute_relative_error
from aggnn.run.directory import FORMAT_VERSION, Run, RunMetadata
from aggnn.runtime import cuda_graphs, profiling
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training.cache import FeatureCache
from aggnn.training.losses import GraphLoss
from aggnn.training.trainer import Trainer
from bench.pipeline import VOCABULARY, RangeTimer, convert_to_baseline, generate_graphs
from bench.results import format_markdown_table

DEVICE_CONFIG = DeviceConfig.from_options()
ON_GPU = DEVICE_CONFIG.device.type == "cuda"
IMAGES = 256 if ON_GPU else 16


class Job(NamedTuple):
    model: SceneGraphModel
    images: int
    work: Callable[[], object]  # what is timed
    outputs: Callable[[], list[torch.Tensor]]  # what the implementations must agree on


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGGNN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield generate_graphs(tmp_path_factory.mktemp("images"), IMAGES)


def create_model(preset, graphs, **changes):
    torch.manual_seed(0)
    model = SceneGraphModel(
        apply_overrides(PRESETS[preset], changes), VOCABULARY, compute_statistics(graphs, VOCABULARY)
    )
    # Confident enough scores for all 64 detections to enter the graph.
    torch.nn.init.normal_(model.vision.classifier.cls_score.weight, std=3.0 if preset == "fast" else 0.01)
    torch.nn.init.normal_(model.graph.relation_head.classifier.weight, std=0.3)  # at zero, it would hide the head
    return model.to(DEVICE_CONFIG.device)


def create_training_job(model, graphs, cache):
    trainer = Trainer(GraphLoss(model).train(), model.settings.graph_stage, graphs, DEVICE_CONFIG, cache)
    step_count = min(trainer.steps_per_epoch, 32)
    first_steps = count(0, step_count)

    def run_steps():
        first = next(first_steps)
        for step, shard in enumerate(trainer.load_shards(first, first + step_count), first):
            assert trainer.train_step(step, shard).is_applied or DEVICE_CONFIG.precision == "fp16"

    def compute_first_gradient():
        losses = trainer.compute_gradients(0, next(trainer.load_shards(0, 1)))
        encoder = next(module for module in model.modules() if isinstance(module, GraphEncoder))
        head = next(module for module in model.modules() if isinstance(module, RelationCNN))
        return [torch.stack(list(losses.values())), encoder.weight.grad.clone(), head.fc.weight.grad.clone()]

    return Job(model, min(len(graphs), step_count * trainer.stage.batch), run_steps, compute_first_gradient)


def train_fast(graphs, prepare, _, **changes):
    model = create_model("fast", graphs, **changes)
    cache = FeatureCache(model, [graphs], DEVICE_CONFIG)
    # With CUDA graphs, the stage must be long enough to start worker processes, as a real one does.
    repeats = 32 if cuda_graphs.is_enabled(DEVICE_CONFIG.device) else 2
    return create_training_job(prepare(model, len(graphs[0].labels)), graphs * repeats, cache)


def train_fast_4_boxes(_, prepare, directory):
    return train_fast(generate_graphs(directory, IMAGES, 4), prepare, directory)


def train_fast_25_boxes(_, prepare, directory):
    return train_fast(generate_graphs(directory, IMAGES, 25), prepare, directory)


def train_fast_all_subnodes(graphs, prepare, directory):
    return train_fast(graphs, prepare, directory, **{"graph_stage.subnodes": "all"})


def train_fast_wide(graphs, prepare, directory):
    """Train with the paper's widths."""
    return train_fast(graphs[: IMAGES // 2], prepare, directory, **{"graph.hidden": 512, "graph.relation_hidden": 500})


def train_paper(graphs, prepare, _):
    return create_training_job(prepare(create_model("paper", graphs)), graphs[: 32 if ON_GPU else 1], None)


def evaluate_fast(graphs, prepare, _):
    model, scorer, subset = prepare(create_model("fast", graphs)), Scorer(VOCABULARY, graphs), graphs[: IMAGES // 4]

    def run_evaluation():
        scores = []
        for ground_truth, by_task in run_inference(
            model, subset, ("predcls", "sgcls"), DEVICE_CONFIG, DecodingConfig(baseline=True)
        ):
            for result in by_task.values():
                scorer.add_image(ground_truth, result.graph)
                scorer.add_image(ground_truth, result.baseline)
                scores.append(torch.as_tensor(result.graph.relation_scores))
        return scores

    return Job(model, len(subset), run_evaluation, run_evaluation)


def create_prediction_job(graphs, prepare, directory, boxes):
    model = create_model("fast", graphs)
    run = Run(directory, RunMetadata(FORMAT_VERSION, model.settings, VOCABULARY, "", False))
    run.write_metadata()
    run.write_weights(model, "finished")
    predictor = Predictor(directory, DEVICE_CONFIG, all=True)
    prepare(predictor.model)

    def compute_outputs():
        graph = predictor.predict(graphs[0].path, boxes)
        assert boxes is not None or len(graph.objects) > 32
        return [torch.tensor([relation.score for relation in graph.relations])]

    return Job(predictor.model, 1, lambda: predictor.predict(graphs[0].path, boxes), compute_outputs)


def predict_input_boxes(graphs, prepare, directory):
    return create_prediction_job(graphs, prepare, directory, graphs[0].boxes)


def predict_sgdet(graphs, prepare, directory):
    return create_prediction_job(graphs, prepare, directory, None)


@pytest.fixture(scope="module")
def table(request):
    rows = []
    yield rows
    header = ["job", "implementation", "images/s", "our speedup", "relative error", "profile"]
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("\n\n" + format_markdown_table(header, rows))


def describe_approximations(model):
    """Describe the approximations of the encoder of `model`."""
    encoder = model.graph.context.encoder
    subnodes = encoder.training and encoder.subnodes
    return ", ".join(filter(None, [encoder.columns and f"rank {encoder.columns}", subnodes and f"{subnodes} subnodes"]))


def time_job(job, timer):
    start = timer.read_clock()
    job.work()
    return timer.read_clock() - start


def profile_job(job):
    timer = RangeTimer(DEVICE_CONFIG.device)
    with profiling.observe_ranges(timer):
        total = time_job(job, timer)
    timer.seconds["other"] = total - timer.seconds.total()
    return ", ".join(f"{name} {part / total:.0%}" for name, part in timer.seconds.most_common() if part > total / 50)


TRAINING = [train_fast_4_boxes, train_fast_25_boxes, train_fast_all_subnodes, train_fast_wide, train_paper]


@pytest.mark.parametrize(
    "job_factory",
    [
        pytest.param(train_fast, marks=pytest.mark.headline),
        *TRAINING,
        evaluate_fast,
        predict_input_boxes,
        predict_sgdet,
    ],
)
def test_pipeline(job_factory, graphs, table, tmp_path_factory):
    def create_job(implementation):
        def prepare_model(model, nodes=None):
            if implementation != "ours":
                convert_to_baseline(model, implementation != "eager", nodes)
            return model

        if implementation not in ("eager", "factored"):
            return job_factory(graphs, prepare_model, tmp_path_factory.mktemp(implementation))
        without_graphs = mock.patch.dict(os.environ, AGGNN_CUDA_GRAPHS="0")
        job = without_graphs(job_factory)(graphs, prepare_model, tmp_path_factory.mktemp(implementation))
        return job._replace(work=without_graphs(job.work), outputs=without_graphs(job.outputs))

    ours = create_job("ours")
    approximations = describe_approximations(ours.model)
    names = ["eager", "factored"] if approximations else ["eager"]
    if approximations and ON_GPU and ours.model.training:
        names.append("factored in our CUDA graphs")
    jobs = {name: create_job(name) for name in names} | {"ours": ours}

    # Check the results before timing them. This is also the warm-up.
    outputs, errors = {name: job.outputs() for name, job in jobs.items()}, {}
    rounding = torch.finfo(DEVICE_CONFIG.dtype).eps
    for name in jobs:
        errors[name] = float(torch.tensor(list(map(compute_relative_error, outputs["ours"], outputs[name]))).max())
        reduced = ours.model.vision.frozen_dtype == torch.bfloat16 and not ours.model.training
        allowed = max(
            16 * (torch.finfo(torch.bfloat16).eps if reduced else rounding),
            1e-2 if name == "eager" and approximations else 1e-3,
        )
        assert errors[name] <= allowed, f"ours differs from {name} by {errors[name]:.1e}"

    # Interleaving cancels drift in the CPU's speed.
    timer, rounds = RangeTimer(DEVICE_CONFIG.device), 1 if job_factory is train_paper and not ON_GPU else 7
    times = list(zip(*([time_job(job, timer) for job in jobs.values()] for _ in range(rounds)), strict=True))
    for (name, job), durations in zip(jobs.items(), times, strict=True):
        label = f"{name} ({approximations})" if approximations and name != "eager" else name
        ratio = f"{median(durations) / median(times[-1]):.1f}x"
        if name == "eager" and approximations:
            ratio += " (approximate against exact)"
        cells = ["", "", profile_job(job)] if job is ours else [ratio, f"{errors[name]:.0e}", ""]
        table.append([job_factory.__name__, label, f"{job.images / median(durations):.3g}", *cells])
