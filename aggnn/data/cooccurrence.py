"""The class co-occurrence matrix M of the graph encoder."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aggnn.errors import InputError
from aggnn.limits import MAX_CLASSES

type Labels = Sequence[int] | NDArray[np.integer] | Tensor

_MAX_PAIRS_PER_CHUNK = 2**24


def cooccurrence(labels_per_image: Iterable[Labels], classes: int) -> Tensor:
    """Compute the class co-occurrence matrix M that `GraphEncoder` takes.

    `M[a, b]` is proportional to the probability that an image contains another object of class `b`, given that it
    contains an object of class `a`. The matrix is scaled so that its mean row sum is 1.

    Args:
        labels_per_image: The class indices of each image's objects, in `[0, classes)`. Each element is a list, an
            array or a tensor of integers with shape `[n]`, where `n` may differ between images and may be 0.
        classes: The number of classes, including the background at index 0.

    Returns:
        A float32 CPU tensor of shape `[classes, classes]`. The row and the column of a class that never occurs are
        zero. The whole matrix is zero if no image has two objects.

    Raises:
        InputError: `classes` is not an integer in `[1, 4001]`, an element of `labels_per_image` is not a
            one-dimensional sequence of integers, or a label is out of range.
    """
    if not isinstance(labels_per_image, Iterable):
        raise InputError(f"labels_per_image must contain a list of labels per image, got {labels_per_image!r:.60}")
    if not isinstance(classes, Integral) or not 1 <= classes <= MAX_CLASSES + 1:
        raise InputError(f"classes must be an integer in [1, {MAX_CLASSES + 1}], got {classes!r}")
    arrays = [_to_label_array(labels, image_index) for image_index, labels in enumerate(labels_per_image)]
    labels = np.concatenate([np.empty(0, np.int64), *arrays])
    images = np.repeat(np.arange(len(arrays)), np.array([len(array) for array in arrays], np.int64))
    if len(invalid := np.flatnonzero((labels < 0) | (labels >= classes))):
        image_index, label = images[invalid[0]], labels[invalid[0]]
        raise InputError(f"labels_per_image, image {image_index}: label {label} is out of range for classes={classes}")

    # One entry for each distinct (image, class), sorted by image.
    entries, instance_counts = np.unique(images * classes + labels, return_counts=True)
    images, labels = np.divmod(entries, classes)
    starts = np.searchsorted(images, images)
    sizes = np.searchsorted(images, images, side="right") - starts
    counts = np.zeros(classes * classes, np.int64)
    for chunk in np.array_split(np.arange(len(entries)), sizes.sum() // _MAX_PAIRS_PER_CHUNK + 1):
        size = sizes[chunk]
        paired = np.repeat(starts[chunk] - (size.cumsum() - size), size) + np.arange(size.sum())
        counts += np.bincount(np.repeat(labels[chunk] * classes, size) + labels[paired], minlength=len(counts))

    joint_counts = counts.reshape(classes, classes)
    image_counts = joint_counts.diagonal().copy()
    np.fill_diagonal(joint_counts, np.bincount(labels[instance_counts > 1], minlength=classes))
    m = joint_counts / np.maximum(image_counts, 1)[:, None]
    return torch.from_numpy(m * (classes / (m.sum() or 1))).float()


def _to_label_array(labels: Labels, image_index: int) -> NDArray[np.int64]:
    """Convert `labels` to int64 [n]. `image_index` is used in the error message."""
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if array.ndim == 1 and (not array.size or array.dtype.kind in "iu"):
            return array.astype(np.int64, copy=False)
    raise InputError(f"labels_per_image, image {image_index}: expected a flat list of integer labels")
