"""Generated images with Visual Genome's vocabulary size, and the plain PyTorch baseline of the pipeline benchmarks."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import current_thread, main_thread

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import roi_align

from aggnn.model.context import glstm
from aggnn.model.context.encoder import GraphEncoder
from aggnn.model.model import SceneGraphModel
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops import naive
from aggnn.structures.scene_graph import SceneGraph, Vocabulary
from bench import baselines

VOCABULARY = Vocabulary(tuple(map(str, range(151))), tuple(map(str, range(51))))
SIZE, BOXES = (800, 600), 12  # about VG150's means, as is one relation for two boxes
BATCH = 8


def generate_graphs(directory: Path, count: int, nodes: int = BOXES) -> list[SceneGraph]:
    random, graphs = np.random.default_rng(0), []
    frequencies = 1 / np.arange(1, 151)
    for index in range(count):
        path = directory / f"{index}.jpg"
        Image.fromarray(random.integers(0, 256, (75, 100, 3), np.uint8)).resize(SIZE).save(path, quality=90)
        starts = random.uniform(0, 0.6, (nodes, 2)) * SIZE
        boxes = np.hstack([starts, starts + random.uniform(0.05, 0.4, (nodes, 2)) * SIZE]).astype(np.float32)
        pairs = np.array([random.choice(nodes, 2, replace=False) for _ in range(nodes // 2)])
        relations = np.column_stack([pairs[:, 0], random.integers(1, 51, len(pairs)), pairs[:, 1]])
        labels = 1 + random.choice(150, nodes, p=frequencies / frequencies.sum())
        graphs.append(SceneGraph(path.name, boxes, labels, relations, SIZE, path))
    return graphs


def convert_to_baseline(model: SceneGraphModel, factored: bool, nodes: int | None = None) -> None:
    """Make `model` run its weights in plain batched PyTorch with the literal relation CNN, in one precision.

    The encoder is exact, or has the model's approximations if `factored` is set. All images of a batch must have the
    same node count. If `nodes` is that count, the encoder skips a CUDA graph's padding.
    """
    model.vision.freeze_weights = lambda dtype: None
    model.vision.train().eval()
    model.vision.backbone.roi_align = lambda x, boxes, images, grid: roi_align(
        x, torch.cat([images[:, None], boxes], 1), grid, aligned=True
    )
    factored = factored and model.graph.context.encoder.rank is not None
    model.graph.context.encoder = _PlainEncoder(
        model.graph.context.encoder, glstm.run_factored_encoder if factored else baselines.run_encoder, nodes
    )
    model.graph.relation_head.cnn = _LiteralCNN(model.graph.relation_head.cnn)


class _PlainEncoder(nn.Module):
    def __init__(self, encoder: GraphEncoder, encode: Callable, nodes: int | None) -> None:
        super().__init__()
        self.encoder, self.encode, self.nodes = encoder, encode, nodes
        self.set_subnodes = encoder.set_subnodes

    def forward(self, h0: Tensor, offsets: Tensor, max_nodes: int) -> tuple[Tensor, Tensor]:
        """Return the embedding, and zeros for the attention, which only pruning reads."""
        nodes = self.nodes or max_nodes
        batch = h0[: BATCH * nodes].view(-1, nodes, h0.shape[1])
        embedding = self.encode(self.encoder, batch, torch.eye(nodes, dtype=torch.bool, device=h0.device)).flatten(0, 1)
        return nn.functional.pad(embedding, (0, 0, 0, len(h0) - len(embedding))), h0.new_zeros(len(h0), max_nodes)


class _LiteralCNN(nn.Module):
    def __init__(self, cnn: RelationCNN) -> None:
        super().__init__()
        self.cnn = cnn

    def forward(self, nodes: Tensor, pairs: Tensor) -> Tensor:
        conv, fc = self.cnn.conv, self.cnn.fc
        return naive.compute_relation_cnn(nodes, pairs, conv.weight, conv.bias, fc.weight, fc.bias)


class RangeTimer:
    """Sums the seconds of each named range on the main thread. It synchronizes at each boundary, which slows a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, Counter[str]()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        if current_thread() is not main_thread():
            yield
            return
        start = self.read_clock()
        yield
        self.seconds[name] += self.read_clock() - start

    def read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
