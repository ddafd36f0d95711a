"""Digests that let a run recognize its training and validation images without storing any name or path."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from aggnn.data.dataset import Dataset
from aggnn.data.names import casefold_name
from aggnn.structures.scene_graph import SceneGraph

_DIGEST_SIZE = 8  # bytes: a dataset of a million images has a collision with a probability of 1 in 40 million


class FingerprintHistory(msgspec.Struct, frozen=True):
    """The images that a run has used, as concatenated digests. The field names are keys of `run.json`."""

    trained: bytes  # each image's `Fingerprint.digest`, including those of the run that initialized this one
    validated: bytes  # each image's `Fingerprint.file`, or `Fingerprint.boxes` in a run without images
    validation_keys: bytes  # `hash_image_key` of the same images, in the same order
    complete: bool | None = None  # whether `trained` identifies every image by its file; None in older runs


class Fingerprint(NamedTuple):
    """The digests that identify one annotated image."""

    file: bytes | None  # digest of the file's bytes; None if the file is missing
    boxes: bytes  # digest of the boxes and class names, independent of their order

    @property
    def digest(self) -> bytes:
        """The file digest if there is one, otherwise the box digest."""
        return self.file or self.boxes


def compute_fingerprints(dataset: Dataset, graphs: Sequence[SceneGraph]) -> list[Fingerprint]:
    """Fingerprint `graphs`, which come from `Dataset.get_split` or `Dataset.stored`."""
    names = list(map(casefold_name, dataset.vocabulary.classes))

    def hash_boxes(graph: SceneGraph) -> bytes:
        rows = zip((names[label] for label in graph.labels.tolist()), graph.boxes.round().tolist(), strict=True)
        return hashlib.sha256(msgspec.json.encode(sorted(rows))).digest()[:_DIGEST_SIZE]

    file_digests = (match and hash_image_file(match.path) for match in map(dataset.create_locator(), graphs))
    return list(map(Fingerprint, file_digests, map(hash_boxes, graphs)))


def find_duplicates(fingerprints: Sequence[Fingerprint], others: Sequence[Fingerprint]) -> list[int]:
    """Return the indices of the `fingerprints` that are among `others`. Boxes decide only if either file is missing."""
    digests, boxes = {other.digest for other in others}, {other.boxes for other in others}
    return [
        index
        for index, fingerprint in enumerate(fingerprints)
        if not digests.isdisjoint(fingerprint) or (fingerprint.file is None and fingerprint.boxes in boxes)
    ]


def split_digests(digests: bytes) -> list[bytes]:
    """Split concatenated `digests`, as `FingerprintHistory` stores them, into single digests."""
    return [digests[start : start + _DIGEST_SIZE] for start in range(0, len(digests), _DIGEST_SIZE)]


def hash_image_file(path: Path) -> bytes:
    """Hash the bytes of `path`, so that a copy is recognized under any name."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:_DIGEST_SIZE]


def hash_image_key(dataset: Dataset, graph: SceneGraph) -> bytes:
    """Hash the stored split and the image key of `graph`, which comes from `Dataset.get_split` or `Dataset.stored`."""
    return hashlib.sha256(ascii((dataset.stored_split_by_graph[graph], graph.image)).encode()).digest()[:_DIGEST_SIZE]


def hash_annotations(graphs: Sequence[SceneGraph]) -> str:
    """Return the hexadecimal SHA-256 of the image keys, boxes, labels and relations of `graphs`, in order."""
    digest = hashlib.sha256()
    for graph in graphs:
        digest.update(ascii((graph.image, len(graph.labels), len(graph.relations))).encode())
        digest.update(graph.boxes.tobytes() + graph.labels.tobytes() + graph.relations.tobytes())
    return digest.hexdigest()
