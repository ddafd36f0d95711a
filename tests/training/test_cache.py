"""The feature cache: invalidation, corruption and ownership of shards."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from aggnn.data.layouts import open_dataset
from aggnn.inference.batching import ImageLoader
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training import cache as cache_module
from aggnn.training.cache import FeatureCache
from tests.model.factories import make_small_model

CPU = DeviceConfig.from_options("cpu")


@pytest.fixture
def graphs(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("AGGNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_module, "IMAGES_PER_SHARD", 2)
    dataset = open_dataset(shutil.copytree(shapes_directory, tmp_path / "data"))
    return dataset.resolve_images(dataset.get_split("test"))


def count_backbone_calls(model, graphs):
    """Build a cache of `graphs`, check its features, and return how many images the backbone processed for it."""
    calls = []
    with model.vision.backbone.register_forward_hook(lambda *_: calls.append(None)):
        cache = FeatureCache(model, [graphs], CPU)
    for graph in graphs:
        batch = ImageLoader(model.vision.transform)([graph])
        with torch.no_grad():
            features = batch.extract_regions(model).features
        assert torch.equal(cache([graph]).cached_regions.features, features.half())
    return len(calls)


def test_only_changed_shards_are_recomputed(graphs):
    model = make_small_model()
    assert count_backbone_calls(model, graphs) == 5
    assert count_backbone_calls(make_small_model(graph__hidden=8), graphs) == 0
    assert count_backbone_calls(model, [*graphs[:4], replace(graphs[4], boxes=graphs[4].boxes + 1)]) == 1
    shutil.copy(graphs[2].path, graphs[0].path)
    assert count_backbone_calls(model, graphs) == 2
    assert count_backbone_calls(make_small_model(vision__image_size=64), graphs) == 5
    model.vision.backbone.network[0].weight.data[0, 0, 0, 0] += 1
    assert count_backbone_calls(model, graphs) == 5


def test_image_with_same_size_and_mtime_is_recomputed(graphs):
    model, path = make_small_model(), graphs[0].path
    image = Image.open(path).copy()
    image.save(path, compress_level=0)
    assert count_backbone_calls(model, graphs[:1]) == 1
    before = path.stat()
    image.rotate(180).save(path, compress_level=0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and count_backbone_calls(model, graphs[:1]) == 1


def test_copies_of_an_image_share_a_shard(graphs, tmp_path):
    model, duplicate = make_small_model(), replace(graphs[0], path=shutil.copy(graphs[0].path, tmp_path / "copy.png"))
    cache = FeatureCache(model, [graphs[:1], [duplicate]], CPU)
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert torch.equal(cache(graphs[:1]).cached_regions.features, cache([duplicate]).cached_regions.features)


def test_interrupted_build_resumes_and_truncated_shard_is_rebuilt(graphs, tmp_path):
    model, calls = make_small_model(), []

    def raise_interrupt(*_):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt

    with model.vision.backbone.register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        FeatureCache(model, [graphs], CPU)
    (finished,) = (tmp_path / "cache").iterdir()
    assert count_backbone_calls(model, graphs) == 3
    os.truncate(finished, finished.stat().st_size - 100)
    assert count_backbone_calls(model, graphs) == 2


@pytest.mark.parametrize("offset", [20, 900, -500, -1])
def test_shard_with_flipped_bit_is_rebuilt(graphs, tmp_path, offset, caplog):
    model = make_small_model()
    assert count_backbone_calls(model, graphs[:2]) == 2
    (shard,) = (tmp_path / "cache").iterdir()
    content = bytearray(shard.read_bytes())
    content[offset] ^= 1
    shard.write_bytes(content)
    assert count_backbone_calls(model, graphs[:2]) == 2 and "corrupt" in caplog.text


def test_run_deletes_only_owned_shards(graphs, tmp_path):
    model = make_small_model()
    shared, first, second = (
        FeatureCache(model, [graphs], CPU, owner) for owner in (None, tmp_path / "a", tmp_path / "b")
    )
    shared.delete_owned_shards()
    first.delete_owned_shards()
    assert len(list((tmp_path / "cache").iterdir())) == 2 * 3
    assert torch.equal(shared(graphs).cached_regions.features, second(graphs).cached_regions.features)
