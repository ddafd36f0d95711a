"""Streaming reader for raw Visual Genome, releases 1.2 and 1.4."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from aggnn.data.json_io import read_json_array
from aggnn.data.readers.vg150 import IMAGE_DATA, ImageInfo
from aggnn.data.validation import check_box_count, from_xywh
from aggnn.errors import InputError
from aggnn.limits import MAX_PIXELS
from aggnn.structures.scene_graph import Box

OBJECTS = "objects.json"
RELATIONSHIPS = "relationships.json"

Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_PIXELS, le=MAX_PIXELS)]  # the bounds also reject NaN


@dataclass(frozen=True, slots=True)
class RawGraph:
    """One image's annotations, with free-text names instead of indices."""

    boxes: list[Box]
    names: list[tuple[str, ...]]  # one or more for each box
    relations: list[tuple[int, str, int]]  # subject, predicate, object; the endpoints index `boxes`


class _Object(msgspec.Struct, gc=False):
    object_id: int
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate
    name: str | None = None
    names: tuple[str, ...] = ()
    merged_object_ids: tuple[int, ...] = ()


class _Relationship(msgspec.Struct, gc=False):
    subject: _Object
    predicate: str
    object: _Object


class _Entry(msgspec.Struct, gc=False):
    image_id: int


class _Objects(_Entry, gc=False):
    objects: list[_Object]


class _Relationships(_Entry, gc=False):
    relationships: list[_Relationship]


class _EntryReader[E: _Entry]:
    """Reads the entries of `path` by image id. Nothing is buffered if they are in request order, as in the releases."""

    def __init__(self, path: Path, type: type[E]) -> None:
        self.path, self._entries = path, read_json_array(path, type)
        self._buffer: dict[int, E] = {}
        self._seen_ids: set[int] = set()

    def pop_entry(self, image_id: int) -> E:
        """Read until the entry of `image_id` is buffered, then remove and return it."""
        while image_id not in self._buffer:
            if not self._buffer_next_entry():
                raise InputError(f"{self.path}: image {image_id} of {IMAGE_DATA} is missing; use files of one release")
        return self._buffer.pop(image_id)

    def read_remaining_ids(self) -> set[int]:
        """Read the rest of the file, and return the image ids that were never requested."""
        while self._buffer_next_entry():
            pass
        return set(self._buffer)

    def _buffer_next_entry(self) -> bool:
        if (entry := next(self._entries, None)) is None:
            return False
        if entry.image_id in self._seen_ids:
            raise InputError(f"{self.path}: image {entry.image_id} is listed twice; merge its two entries")
        self._seen_ids.add(entry.image_id)
        self._buffer[entry.image_id] = entry
        return True


def find_file(directory: Path, name: str) -> Path:
    """Find `name` in `directory`. Release 1.2 of objects.json is published as objects_v1_2.json, and so on."""
    versioned = directory / name.replace(".json", "_v1_2.json")
    paths = (directory / name, versioned, versioned / name)
    return next(filter(Path.is_file, paths), paths[0]) if name != IMAGE_DATA else paths[0]


def read_graphs(directory: Path, images: list[ImageInfo], changes: Counter[str]) -> Iterator[RawGraph]:
    """Yield the graph of each of `images` from `directory`, and count what is read, added or dropped in `changes`."""
    object_reader = _EntryReader(find_file(directory, OBJECTS), _Objects)
    relationship_reader = _EntryReader(find_file(directory, RELATIONSHIPS), _Relationships)
    for image in images:
        objects = object_reader.pop_entry(image.image_id).objects
        graph = _build_raw_graph(list(objects), relationship_reader.pop_entry(image.image_id).relationships)
        check_box_count(f"{object_reader.path}, image {image.image_id}", len(graph.boxes))
        changes["objects read"] += len(objects)
        changes["relations read"] += len(graph.relations)
        changes[f"objects added: ends of relations that {OBJECTS} lacks"] += len(graph.boxes) - len(objects)
        yield graph
    unused_ids = object_reader.read_remaining_ids() | relationship_reader.read_remaining_ids()
    changes[f"images dropped: known to be corrupt, or not in {IMAGE_DATA}"] = len(unused_ids)


def _build_raw_graph(objects: list[_Object], relationships: list[_Relationship]) -> RawGraph:
    """Match the endpoints of `relationships` to `objects` by id. Unmatched endpoints are appended to `objects`."""
    nodes = {id: index for index, entry in enumerate(objects) for id in entry.merged_object_ids}
    nodes |= {entry.object_id: index for index, entry in enumerate(objects)}

    def resolve_endpoint(endpoint: _Object) -> int:
        ids = (endpoint.object_id, *endpoint.merged_object_ids)
        for id in ids:
            if id in nodes:
                return nodes[id]
        nodes.update(dict.fromkeys(ids, len(objects)))
        objects.append(endpoint)
        return len(objects) - 1

    relations = [(resolve_endpoint(r.subject), r.predicate, resolve_endpoint(r.object)) for r in relationships]
    boxes = [from_xywh(entry.x, entry.y, entry.w, entry.h) for entry in objects]
    return RawGraph(boxes, [entry.names or (entry.name or "",) for entry in objects], relations)
