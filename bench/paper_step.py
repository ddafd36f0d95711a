"""One update of each stage of `--preset paper` on real images: its gradients, and its peak memory.

A GPU takes the whole batch in fp16, and the peak is measured. A CPU takes one micro-batch in fp32, and the peak is
counted from the sizes of its tensors, which bounds fp16's. Further micro-batches only add to the same gradients.
"""

import torch
from msgspec.structs import replace

from aggnn.config import PRESETS, apply_overrides
from aggnn.data.layouts import open_dataset
from aggnn.data.statistics import compute_statistics
from aggnn.model.model import SceneGraphModel
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training.losses import DetectorLoss, GraphLoss
from aggnn.training.trainer import Trainer
from bench.accuracy.common import create_parser
from bench.measure import measure_peak_memory
from bench.results import format_markdown_table

CLASSES = 151  # Visual Genome's, whatever the data has: the encoder's memory grows with them
_WARMUP_STEPS = 12  # updates in which fp16's loss scale can decrease


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    on_gpu = torch.cuda.is_available()
    device_config, dataset = (
        DeviceConfig.from_options(precision="fp16" if on_gpu else "fp32"),
        open_dataset(arguments.data, arguments.images),
    )
    graphs = [graph for graph in dataset.resolve_images(dataset.get_split("train")) if len(graph.relations)]
    extra_classes = tuple(f"unused {index}" for index in range(CLASSES - len(dataset.vocabulary.classes)))
    vocabulary = type(dataset.vocabulary)(dataset.vocabulary.classes + extra_classes, dataset.vocabulary.predicates)
    settings = apply_overrides(PRESETS["paper"], {"graph_stage.nodes": "proposals"})
    torch.manual_seed(0)
    model = SceneGraphModel(settings, vocabulary, compute_statistics(graphs, vocabulary), load_pretrained=True).to(
        device_config.device
    )

    rows = []
    for name, loss_type, stage in (
        ("detector", DetectorLoss, settings.detector_stage),
        ("joint", GraphLoss, settings.graph_stage),
    ):
        model.zero_grad()
        trainer = Trainer(
            loss_type(model).train(),
            stage if on_gpu else replace(stage, batch=stage.micro_batch),
            graphs,
            device_config,
        )
        shard = next(trainer.load_shards(0, 1))
        for _ in range(_WARMUP_STEPS * on_gpu):
            trainer.train_step(0, shard)
        outcome, peak = measure_peak_memory(lambda u=trainer, s=shard: u.train_step(0, s), device_config.device)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if on_gpu:
            peak = torch.cuda.max_memory_allocated(device_config.device)
        else:  # the weights, earlier micro-batches' gradients, two moments, and autocast's copy of the weights
            peak += 4.5 * sum(parameter.nbytes for parameter in model.parameters())
        finite_count = sum(p.grad is not None and bool(p.grad.isfinite().all() and p.grad.any()) for p in trained)
        loss, method = sum(outcome.losses.values()), "measured" if on_gpu else "counted"
        batch = f"{stage.batch}, {stage.micro_batch} at a time"
        rows.append(
            [name, batch, f"{loss:.2f}", f"{finite_count} of {len(trained)}", f"{peak / 2**30:.1f} GiB, {method}"]
        )
    print(format_markdown_table(["stage", "batch", "loss", "gradients finite and not zero", "peak"], rows))


if __name__ == "__main__":
    main()
