"""The datasets of one run: which of them have images, and which names each one supervises.

Datasets with equal vocabularies are taken to follow one annotation convention. Where conventions differ in how often
they annotate a shared name, the model learns the rate of the earliest dataset that lists it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aggnn.data.dataset import Dataset
from aggnn.data.layouts import open_dataset
from aggnn.data.names import find_listed
from aggnn.data.relation_counts import RelationCounts, count_relations
from aggnn.errors import InputError
from aggnn.inference.batching import Batch, BatchLoader
from aggnn.model.model import SceneGraphModel
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

_PSEUDO_BOX_COUNT = 5  # smooths the ratio of two box counts

logger = logging.getLogger("aggnn")


class DatasetSpec(NamedTuple):
    """The `vocabulary` that a dataset lists, and whether training reads its images."""

    vocabulary: Vocabulary
    has_images: bool = True


def open_datasets(
    paths: Sequence[Path], image_roots: Sequence[Path], run: Vocabulary | None, uses_images: bool
) -> list[tuple[Dataset, bool]]:
    """Open each of `paths`, and return it with whether training reads its images.

    Of several datasets, each takes its images from its own directory, or else from the first of `image_roots` that has
    any. One that has none in any of them is trained from its annotations.

    Raises:
        InputError: A dataset is repeated, a root has no dataset's images, or `uses_images` and no dataset has any.
    """
    if not paths:
        raise InputError("data must name at least one dataset, got an empty list")
    if len(paths) == 1 and len(image_roots) <= 1:
        return [(open_dataset(paths[0], next(iter(image_roots), None), run), uses_images)]
    if repeated := [path for index, path in enumerate(paths) if path.resolve() in map(Path.resolve, paths[:index])]:
        raise InputError(f"--data {repeated[0]} is repeated; name each dataset once")
    results, unused_roots = [], dict.fromkeys(image_roots)
    for path in paths:
        for root in None, *image_roots:
            dataset = open_dataset(path, root, run)
            if has_images := any(map(dataset.create_locator(), dataset.stored_split_by_graph)):
                unused_roots.pop(root or path, None)
                logger.info("%s has its images in %s", path, root or "its own directory")
                break
        if uses_images and not has_images:
            logger.warning("%s has no images there or in --images, so only its annotations are used", path)
        results.append((dataset, has_images and uses_images))
    if unused_roots:
        raise InputError(f"--images {next(iter(unused_roots))} has no image that a dataset lacks; correct or remove it")
    if uses_images and not any(has_images for _, has_images in results):
        raise InputError("no dataset has images; pass their directories with --images, or add --no-photographs")
    return results


class Supervision(NamedTuple):
    """What each of D datasets supervises, for C classes and P predicates including the background.

    Attributes:
        class_weights: fp32 [D, C]. The weight of an unannotated box as a negative: 0 for a class that the dataset does
            not list, and below 1 for one that it annotates less often per image than an earlier convention does.
        predicates: bool [D, P]. The predicates that the dataset lists.
        biased_predicates: bool [D, P]. Those that an earlier convention lists too, which use `dataset_bias`.
        label_weights: fp32 [D]. 0 for a dataset without images in a run that reads them, and 1 otherwise.
    """

    class_weights: Tensor
    predicates: Tensor
    biased_predicates: Tensor
    label_weights: Tensor

    @classmethod
    def from_datasets(
        cls, model: SceneGraphModel, specs: Sequence[DatasetSpec] = (), graphs: Sequence[SceneGraph] = ()
    ) -> "Supervision":
        """Derive the supervision of `model` from `specs` and their training `graphs`. The default lists every name."""
        specs = specs or [DatasetSpec(model.vocabulary)]
        classes, predicates = map(
            np.stack, zip(*(find_listed(model.vocabulary, x.vocabulary) for x in specs), strict=True)
        )
        conventions = find_conventions(model.vocabulary, specs)
        box_counts, image_counts = np.zeros(classes.shape), np.zeros(len(specs))
        for graph in graphs:
            np.add.at(box_counts[conventions[graph.dataset_index]], graph.labels, 1)
            image_counts[conventions[graph.dataset_index]] += 1
        owners, columns = classes.argmax(0), np.arange(classes.shape[1])
        expected = box_counts[owners, columns] * (image_counts[conventions, None] / image_counts[owners].clip(1))
        ratios = (box_counts[conventions] + _PSEUDO_BOX_COUNT) / (expected + _PSEUDO_BOX_COUNT)
        is_biased = predicates & (predicates.argmax(0) < conventions[:, None])
        label_weights = np.array([x.has_images or not model.settings.photographs for x in specs], np.float32)
        arrays = (classes * ratios.clip(max=1)).astype(np.float32), predicates, is_biased, label_weights
        return cls(*(torch.from_numpy(x).to(model.device) for x in arrays))


def find_conventions(run: Vocabulary, specs: Sequence[DatasetSpec]) -> NDArray[np.int64]:
    """Return for each of `specs` the index of the first one that lists the same names of `run`."""
    keys = [np.concatenate(find_listed(run, spec.vocabulary)).tobytes() for spec in specs]
    return np.array([keys.index(key) for key in keys])


def learn_rules(model: SceneGraphModel, graphs: Sequence[SceneGraph], specs: Sequence[DatasetSpec]) -> None:
    """Add the relations of `graphs`, which come from the datasets `specs`, to the rules of `model`, if it has any."""
    if model.graph.rules is not None:
        is_listed = np.stack([find_listed(model.vocabulary, spec.vocabulary)[1] for spec in specs])
        rate_mask = is_listed & (is_listed.argmax(0) == find_conventions(model.vocabulary, specs)[:, None])
        counts = count_relations(graphs, model.vocabulary, rate_mask)
        model.graph.rules.add_counts(RelationCounts(*map(torch.from_numpy, counts)), model.graph.priors)


@dataclass(frozen=True)
class DatasetLoader:
    """A `BatchLoader` that passes a batch, whose images come from one dataset, to that dataset's entry in `loaders`."""

    loaders: Sequence[BatchLoader]

    def __call__(self, graphs: Sequence[SceneGraph]) -> Batch:
        return self.loaders[graphs[0].dataset_index](graphs)
