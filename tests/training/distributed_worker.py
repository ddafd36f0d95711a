"""The program of each rank in `test_distributed`: one step's gradients, an evaluation and two training runs."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from aggnn.config import TASKS, apply_overrides, build_preset_settings
from aggnn.data.layouts import open_dataset
from aggnn.data.statistics import compute_statistics
from aggnn.evaluation.evaluate import evaluate_model
from aggnn.inference.pipeline import DecodingConfig
from aggnn.model.model import SceneGraphModel
from aggnn.run.directory import Run
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training.losses import GraphLoss
from aggnn.training.plan import TrainingRequest
from aggnn.training.train import run_training
from aggnn.training.trainer import Trainer


def run_worker(shapes, stored_run, owl, output_directory, micro_batch):
    device_config, dataset = DeviceConfig.from_options("cpu"), open_dataset(shapes)
    full = dataset.resolve_images(dataset.get_split("train"))
    single_box = [replace(g, boxes=g.boxes[:1], labels=g.labels[:1], relations=g.relations[:0]) for g in full]
    settings = apply_overrides(build_preset_settings("tiny", False), {"graph_stage.micro_batch": micro_batch})
    gradients = {}
    with distributed.join_process_group(device_config):
        # In the second case, one rank has no relation and no pair. In the third, it has no image.
        for case, graphs in {"uneven": full[:5], "no relation": [full[0], single_box[1]], "no image": full[:1]}.items():
            torch.manual_seed(0)
            model = SceneGraphModel(settings, dataset.vocabulary, compute_statistics(full, dataset.vocabulary))
            torch.nn.init.normal_(model.graph.relation_head.classifier.weight)
            torch.nn.init.normal_(model.graph.relation_head.surroundings.output.weight, std=0.1)
            trainer = Trainer(GraphLoss(model).train(), settings.graph_stage, graphs, device_config)
            trainer.compute_gradients(0, next(trainer.load_shards(0, 1)))
            gradients |= {f"{case}: {name}": p.grad.contiguous() for name, p in model.named_parameters()}
        model = Run.from_directory(stored_run).load_model()
        results = evaluate_model(
            model, dataset, "test", TASKS, device_config, DecodingConfig(baseline=True), output_directory / "saved"
        )
        for name, overrides in ("run", {"detector_stage.epochs": 1}), ("frozen", {"vision.detector": str(owl)}):
            request = TrainingRequest([shapes], output_directory / name, preset="tiny", overrides=overrides)
            run_training(request, device_config)
        save_file(gradients, output_directory / f"gradients{distributed.get_rank()}")
        (output_directory / f"metrics{distributed.get_rank()}").write_text(
            json.dumps([result.to_dict() for result in results])
        )


if __name__ == "__main__":
    run_worker(*map(Path, sys.argv[1:]), micro_batch=2)
