"""The feature cache: a frozen extractor's outputs for each image, computed once and read from HDF5 files.

The cache is a directory of shards. A shard is named by a digest of all its inputs and is written atomically, so runs
can share the directory and an interrupted build resumes. A checksum is appended to each HDF5 file, and a shard that
fails it is rebuilt.
"""

import hashlib
import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import msgspec
import numpy as np
import torch
from torch import Tensor

from aggnn.data.fingerprints import hash_image_file
from aggnn.errors import NonFiniteError
from aggnn.inference.batching import Batch, ImageLoader, get_annotated_boxes
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import pack_boxes
from aggnn.model.vision.base import ImageBatch, OpenVocabularyDetector
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.files import write_atomically
from aggnn.runtime.prefetch import iterate_batches, prefetch_items, track_progress
from aggnn.runtime.profiling import record_range
from aggnn.runtime.user_cache import get_cache_directory
from aggnn.structures.scene_graph import SceneGraph

IMAGES_PER_SHARD = 256
_PER_BOX_ARRAYS = "features", "evidence"  # the other arrays have one row per image
_VERSION = b"3"  # of the feature computation and the file layout

logger = logging.getLogger("aggnn")


class _ArrayLayout(NamedTuple):
    """The byte `offset` of an array in its shard file, its `dtype`, and the shape of one box's or image's row."""

    offset: int
    dtype: np.dtype
    row_shape: tuple[int, ...]


class FeatureCache:
    """A `BatchLoader` of cached features. The constructor builds the shards that are missing or corrupt.

    Args:
        model: The model whose extractor computes the features.
        splits: The images to cache. Each split is sharded separately.
        device_config: The device, precision and batch size for building shards.
        owner: A run directory that has exclusive use of the shards, or None to share them between runs.
    """

    def __init__(
        self,
        model: SceneGraphModel,
        splits: Sequence[Sequence[SceneGraph]],
        device_config: DeviceConfig,
        owner: Path | None = None,
    ) -> None:
        self._owner = owner
        self._transform, self._detector_inputs = model.vision.transform, model.vision.cached_map_names
        directory = get_cache_directory()
        key = _compute_extractor_key(model, device_config) + (b"" if owner is None else bytes(owner.resolve()))
        shards = [shard for graphs in splits for shard in iterate_batches(graphs, IMAGES_PER_SHARD)]
        paths = [directory / f"{_compute_shard_key(key, shard)}.h5" for shard in shards]  # equal for copies of a shard
        self._shards = dict(zip(paths, shards, strict=True))

        local_rank, local_world_size = distributed.get_local_rank_and_size()
        missing = [path for path in list(self._shards)[local_rank::local_world_size] if not _is_valid_shard(path)]
        if corrupt := [path for path in missing if path.exists()]:
            logger.warning("rebuilding corrupt cache shards: %d, such as %s", len(corrupt), corrupt[0])
        if missing:
            image_count = sum(len(self._shards[path]) for path in missing)
            logger.info("caching the features of %d images in %s", image_count, directory)
            model.vision.freeze_weights(model.vision.select_frozen_dtype(device_config))
        for number, path in enumerate(missing, 1):
            self._build_shard(path, model, device_config, f"caching, shard {number} of {len(missing)}")
        distributed.wait_for_all_ranks()

        self._layouts: dict[tuple[Path, str], _ArrayLayout] = {}
        self._locations: dict[SceneGraph, tuple[Path, int, int]] = {}  # shard path, image index, box offset
        for path, shard in zip(paths, shards, strict=True):
            with h5py.File(path, "r", locking=False) as file:
                for name, array in file.items():
                    self._layouts[path, name] = _ArrayLayout(array.id.get_offset() or 0, array.dtype, array.shape[1:])
            box_offsets = np.cumsum([0, *(len(graph.labels) for graph in shard)]).tolist()
            self._locations |= {graph: (path, index, box_offsets[index]) for index, graph in enumerate(shard)}

    @record_range("load")
    def __call__(self, graphs: Sequence[SceneGraph]) -> Batch:
        """Return a batch with the cached regions of the annotated boxes of `graphs`, and no pixels."""
        boxes = list(map(get_annotated_boxes, graphs))
        regions = pack_boxes(boxes)
        features, evidence, thumbnails = (self._read_array(graphs, name) for name in (*_PER_BOX_ARRAYS, "thumbnails"))
        extents = self._transform.get_canvas_extents(regions.extents)
        regions = replace(regions, features=features, evidence=evidence, thumbnails=thumbnails, canvas_extents=extents)
        return Batch(graphs, ImageBatch(torch.empty(0), [], [entry.size for entry in boxes], {}, thumbnails), regions)

    def load_with_detector_inputs(self, graphs: Sequence[SceneGraph]) -> Batch:
        """Like `__call__`, but also read the feature maps that the detector needs, which are most of the cache."""
        batch, maps = self(graphs), {name: self._read_array(graphs, name) for name in self._detector_inputs}
        return replace(batch, images=replace(batch.images, feature_maps=maps))

    def _read_array(self, graphs: Sequence[SceneGraph], name: str) -> Tensor:
        """Return the concatenated rows of the array `name` for `graphs`.

        It reads the file directly, because HDF5 would take a global lock and keep a handle open for each shard.
        """
        parts = []
        for graph in graphs:
            path, image_index, box_offset = self._locations[graph]
            offset, dtype, row_shape = self._layouts[path, name]
            first, count = (box_offset, len(graph.labels)) if name in _PER_BOX_ARRAYS else (image_index, 1)
            size = math.prod(row_shape)
            values = np.fromfile(path, dtype, count * size, offset=offset + first * size * dtype.itemsize)
            parts.append(values.reshape(count, *row_shape))
        return torch.from_numpy(np.concatenate(parts))

    def delete_owned_shards(self) -> None:
        """Delete the shards if the cache has an owner. Shared shards are kept."""
        if self._owner is not None:
            for path in self._shards:
                path.unlink(missing_ok=True)

    @torch.no_grad()
    def _build_shard(self, path: Path, model: SceneGraphModel, device_config: DeviceConfig, title: str) -> None:
        """Compute the shard at `path` with `model`, and write it. `title` labels the progress bar."""
        model.eval()
        groups = list(iterate_batches(self._shards[path], device_config.inference_batch_size))
        batches = prefetch_items(ImageLoader(self._transform), groups, device_config.loader_thread_count)
        parts = defaultdict(list)
        for batch in track_progress(batches, title, len(groups)):
            with device_config.enable_autocast():
                batch = batch.with_feature_maps(model)
                outputs = batch.extract_regions(model).get_tensors() | batch.images.feature_maps
            for name in (*_PER_BOX_ARRAYS, "thumbnails", *self._detector_inputs):
                keep_fp32 = name == "thumbnails" or name.endswith("boxes")  # fp16 is too coarse for coordinates
                parts[name].append((outputs[name] if keep_fp32 else outputs[name].half()).cpu())
                if not parts[name][-1].isfinite().all():
                    raise NonFiniteError(f"cache array {name} is not finite in fp16; retrain, or change the backbone")
        # The file is built in memory, because HDF5 fails to close a file on a full disk.
        with write_atomically(path) as temporary_path, h5py.File.in_memory() as file:
            for name in list(parts):
                file.create_dataset(name, data=torch.cat(parts.pop(name)).numpy())
            file.flush()
            content = file.id.get_file_image()
            temporary_path.write_bytes(content + _compute_checksum(path, content))


def _compute_checksum(path: Path, content: bytes | memoryview) -> bytes:
    """Return the CRC-32 of `content` and of the file name of `path`, so that a renamed shard is invalid."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4)


def _is_valid_shard(path: Path) -> bool:
    """Return whether the file at `path` is readable and has a correct checksum."""
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return False
    return content[-4:] == _compute_checksum(path, content[:-4])


def _compute_extractor_key(model: SceneGraphModel, device_config: DeviceConfig) -> bytes:
    """Return a digest of the settings, precision and weights that determine the features of `model`."""
    vision = model.settings.vision
    precisions = device_config.precision, str(model.vision.select_frozen_dtype(device_config))
    architecture = vision.backbone, vision.image_size, vision.reductions, vision.pooling, vision.grid
    queries = model.vocabulary.classes if isinstance(model.vision, OpenVocabularyDetector) else ()
    key_fields = *architecture, vision.digest, vision.padding, precisions, queries
    digest = hashlib.sha256(_VERSION + msgspec.json.encode(key_fields))
    for tensor in model.vision.get_cache_key_tensors():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.digest()


def _compute_shard_key(extractor_key: bytes, graphs: Sequence[SceneGraph]) -> str:
    """Return the file stem of the shard of `graphs`: a digest of `extractor_key`, the image files and the boxes."""
    digest = hashlib.sha256(extractor_key)
    for graph in graphs:
        assert graph.path is not None
        digest.update(hash_image_file(graph.path))  # the content can change while size and mtime do not
        digest.update(ascii((graph.upright, graph.size, len(graph.boxes))).encode() + graph.boxes.tobytes())
    return digest.hexdigest()[:32]
