"""Matching of class and predicate names, independent of their order, case and whitespace."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggnn.data.json_io import quote_text
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph, Vocabulary

logger = logging.getLogger("aggnn")


def normalize_name(name: str) -> str:
    """Collapse the whitespace of `name`, and convert it to Unicode NFC, since macOS writes decomposed accents."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def casefold_name(name: str) -> str:
    """Return the key under which the case and whitespace variants of `name` compare equal."""
    return normalize_name(name).casefold()


class NameIndex(dict[str, int]):
    """Maps a name to its index in `names`, or to the background index 0 if it is unknown.

    An exact match takes precedence over a normalized one, and that over a case-insensitive one.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names[1:]
        super().__init__((name, index) for index, name in enumerate(self.names, 1))
        self._normalized = {normalize_name(name): index for name, index in self.items()}
        self._casefolded = {casefold_name(name): index for name, index in self.items()}

    def __missing__(self, name: str) -> int:
        text = normalize_name(str(name))
        self[name] = self._normalized.get(text) or self._casefolded.get(text.casefold(), 0)
        return self[name]

    def get_indices(self, names: Sequence[str]) -> NDArray[np.int64]:
        """Return the index of each of `names`, as int64 [n]."""
        return np.array([self[name] for name in names], np.int64)


class IndexAllocator(dict[Any, int]):
    """Assigns the next index, starting at 0, to each key on its first lookup."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class VocabularyMapping:
    """Converts a graph's indices from the `source` to the `target` vocabulary. Names that `target` lacks become 0."""

    def __init__(self, source: Vocabulary, target: Vocabulary) -> None:
        self.classes = NameIndex(target.classes).get_indices(source.classes)
        self.predicates = NameIndex(target.predicates).get_indices(source.predicates)
        self._is_identity = source == target

    def __call__[G: (SceneGraph, ScoredGraph)](self, graph: G) -> G:
        if self._is_identity:
            return graph
        relations = graph.relations.copy()
        relations[:, 1] = self.predicates[relations[:, 1]]
        return replace(graph, labels=self.classes[graph.labels], relations=relations)


def find_listed(run: Vocabulary, dataset: Vocabulary) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the masks of the classes and of the predicates of `run` that `dataset` lists, and of the background."""
    mapping = VocabularyMapping(run, dataset)
    return np.append(True, mapping.classes[1:] > 0), np.append(True, mapping.predicates[1:] > 0)


def merge_vocabularies(vocabularies: Sequence[Vocabulary]) -> Vocabulary:
    """Return the names of the first of `vocabularies`, followed by those that each later one adds."""

    def append_missing(names: tuple[str, ...], others: tuple[str, ...]) -> tuple[str, ...]:
        index = NameIndex(names)
        return *names, *(name for name in others[1:] if not index[name])

    classes, predicates = [x.classes for x in vocabularies], [x.predicates for x in vocabularies]
    return Vocabulary(reduce(append_missing, classes), reduce(append_missing, predicates))


def merge_name_variants(vocabulary: Vocabulary, graphs: Sequence[SceneGraph], run: Vocabulary | None) -> Vocabulary:
    """Reduce the variants of each name to those in the `run` vocabulary, or else to the most frequent in `graphs`."""
    run = run or Vocabulary((), ())
    return Vocabulary(
        _merge_variants("class", vocabulary.classes, [g.labels for g in graphs], run.classes),
        _merge_variants("predicate", vocabulary.predicates, [g.relations[:, 1] for g in graphs], run.predicates),
    )


def _merge_variants(
    kind: str, names: Sequence[str], occurrences: list[NDArray[np.int64]], preserved: Sequence[str]
) -> tuple[str, ...]:
    """Remove redundant variants from `names`, and log a warning about this `kind`. `occurrences` index `names`."""
    groups = defaultdict(list)
    for name in names[1:]:
        groups[casefold_name(name)].append(name)
    counts = dict(zip(names, np.bincount(np.concatenate([[0], *occurrences]), minlength=len(names)), strict=True))
    dropped, examples = set(), []
    for variants in (group for group in groups.values() if len(group) > 1):
        retained = set(variants).intersection(preserved) or {max(variants, key=lambda name: (counts[name], name))}
        if others := set(variants) - retained:
            dropped |= others
            examples.append(f"{quote_text(min(others))} is read as {quote_text(max(retained))}")
    if dropped:
        remainder = f", and {len(examples) - 1:,} more" * (len(examples) > 1)
        logger.warning("%s names that differ only in case or whitespace are merged: %s%s", kind, examples[0], remainder)
    return tuple(name for name in names if name not in dropped)
