"""The whole model: a region extractor, a graph network, and the thresholds that validation fits."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from aggnn.config import TASKS, Settings, Task
from aggnn.data.names import NameIndex, casefold_name, find_listed, normalize_name
from aggnn.data.statistics import LabelStatistics
from aggnn.errors import InputError
from aggnn.limits import MAX_ATTENTION_SLOTS, MAX_CLASSES, MAX_PREDICATES
from aggnn.model.calibration import Calibration
from aggnn.model.graph_network import GraphNetwork
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.novel_predicates import NovelPredicates
from aggnn.model.relation_rules import ClutterRules
from aggnn.model.vision.base import Detector, OpenVocabularyDetector
from aggnn.model.vision.registry import build_extractor
from aggnn.structures.scene_graph import Vocabulary

_MASKED_BIAS = -1e3


class SceneGraphModel(nn.Module):
    """Holds the weights of a run. `InferencePipeline` and the training losses call its parts.

    Args:
        settings: the run's settings.
        vocabulary: its class and predicate names.
        statistics: the label counts of its training split.
        load_pretrained: load pretrained vision weights. Otherwise the caller loads a `state_dict`.
        basis: a stored `GraphEncoder.basis`, or None to search for one.
        dataset_count: the number of datasets that the run trains on.
    """

    novel_query_count = 0  # the novel classes that the detector searches for
    novel_predicates: NovelPredicates | None = None  # set by `extend_predicates`
    _novel_names: tuple[str, ...] = ()
    _requested_predicates: tuple[int, ...] = ()

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        statistics: LabelStatistics,
        load_pretrained: bool = False,
        basis: Tensor | None = None,
        dataset_count: int = 1,
    ) -> None:
        super().__init__()
        self.settings, self.vocabulary = settings, vocabulary
        self.vision = build_extractor(settings.vision, vocabulary, load_pretrained)
        self.graph = GraphNetwork(settings, self.vision, statistics, len(vocabulary.predicates), basis, dataset_count)
        self.thresholds = nn.Buffer(torch.zeros(len(TASKS)))  # of pruning; 0 until they are fitted
        self.calibration = nn.Buffer(torch.tensor([Calibration()] * len(TASKS)))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.thresholds.device

    @property
    def has_detector(self) -> bool:
        """Whether `vision` is a `Detector`."""
        return isinstance(self.vision, Detector)

    @property
    def detector(self) -> Detector:
        """`vision`, for callers that have checked `has_detector`."""
        assert isinstance(self.vision, Detector)
        return self.vision

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that the model supports. SGDet needs a detector."""
        return tuple(task for task in TASKS if task != "sgdet" or self.has_detector)

    def build_clutter_rules(self) -> ClutterRules | None:
        """Return the rules with which `GraphFilter` removes redundant relations, or None without `graph.rules`."""
        return None if self.graph.rules is None else self.graph.rules.build_clutter_rules()

    def get_calibration(self, task: Task) -> Calibration:
        """Return the calibration of `task`."""
        return Calibration(*self.calibration[TASKS.index(task)].tolist())

    @contextmanager
    def mask_unlisted_names(self, vocabulary: Vocabulary) -> Iterator[None]:
        """With `graph.mask_unlisted`, make the model predict only the names in `vocabulary` inside the block."""
        if not self.settings.graph.mask_unlisted:
            yield
            return
        classes, predicates = (torch.from_numpy(~x) for x in find_listed(self.vocabulary, vocabulary))
        masks: list[tuple[Tensor, Tensor]] = [(self.graph.classifier.bias, classes)]
        masks.append((self.graph.relation_head.classifier.bias, predicates))
        if isinstance(self.vision, OpenVocabularyDetector):
            masks.append((self.vision.class_bias, classes[1:]))
        originals = [bias.detach().clone() for bias, _ in masks]
        try:
            for bias, mask in masks:
                bias.detach().masked_fill_(mask[: len(bias)].to(self.device), _MASKED_BIAS)
            yield
        finally:
            for (bias, _), original in zip(masks, originals, strict=True):
                bias.detach().copy_(original)

    def extend_classes(self, names: Sequence[str], detect: bool) -> "SceneGraphModel":
        """Return a model that shares these weights and also has those `names` that the vocabulary lacks.

        With `detect`, the detector searches for the novel classes. Otherwise they only label input boxes.
        """
        if not names:
            return self
        if not (new_names := _find_new_names(self.vocabulary.classes, names)):
            return self
        if not isinstance(self.vision, OpenVocabularyDetector):
            raise InputError("only a run that was trained with --detector can detect new classes; drop --classes")
        if len(self.vocabulary.classes) - 1 + len(new_names) > MAX_CLASSES:
            raise InputError(f"{len(new_names):,} new class names exceed the limit of {MAX_CLASSES:,} classes in total")
        novel_names = (*self._novel_names, *new_names)
        query_count = len(novel_names) if detect else self.novel_query_count
        model = self.attach_novel_classes(self.vision.embed_novel_classes(novel_names), query_count)
        model.vocabulary = Vocabulary((*self.vocabulary.classes, *new_names), self.vocabulary.predicates)
        model._novel_names = novel_names
        return model._embed_predicates()

    def extend_predicates(self, names: Sequence[str]) -> "SceneGraphModel":
        """Return a model that shares these weights, adds those `names` that the vocabulary lacks, and favors all."""
        if not (names := [name for name in names if name.strip()]):
            return self
        predicates = *self.vocabulary.predicates, *_find_new_names(self.vocabulary.predicates, names)
        if len(predicates) - 1 > MAX_PREDICATES:
            raise InputError(f"the new predicates give {len(predicates) - 1:,} in total, more than {MAX_PREDICATES:,}")
        model = copy.copy(self)
        model.vocabulary = Vocabulary(self.vocabulary.classes, predicates)
        model._requested_predicates = tuple(set(NameIndex(predicates).get_indices(names).tolist()))
        return model._embed_predicates()

    def _embed_predicates(self) -> "SceneGraphModel":
        """Set `novel_predicates` for the current vocabulary, if any predicate is requested, and return the model."""
        if self._requested_predicates:
            novel = NovelPredicates.from_names(
                self.vocabulary, len(self.graph.priors.overall), self._requested_predicates
            )
            self.novel_predicates = NovelPredicates(*(x.to(self.device) for x in novel))
        return self

    def attach_novel_classes(self, novel_classes: NovelClasses, query_count: int) -> "SceneGraphModel":
        """Return a shallow copy with `novel_classes`. Its detector searches for the first `query_count` of them."""
        model = copy.copy(self)
        model._modules = dict(self._modules)
        model.graph = copy.copy(self.graph)
        model.graph.novel_classes, model.novel_query_count = novel_classes, query_count
        if query_count:
            assert isinstance(self.vision, OpenVocabularyDetector)
            model.vision = self.vision.attach_novel_classes(NovelClasses(*(x[:query_count] for x in novel_classes)))
        return model


def _find_new_names(known_names: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct, normalized `names` that are not blank and not among `known_names`."""
    known = NameIndex(known_names)
    by_key = {casefold_name(name): normalize_name(name) for name in names if name.strip() and not known[name]}
    return tuple(by_key.values())


def extract_statistics(state_dict: Mapping[str, Tensor]) -> LabelStatistics:
    """Return the statistics in a model's `state_dict`. M is zero if the model's context does not use it."""
    pairs, related, triplets, counts = (
        state_dict[f"graph.priors.{name}"] for name in ("pairs", "related", "triplets", "triplet_counts")
    )
    cooccurrence = state_dict.get("graph.context.encoder.cooccurrence", torch.zeros_like(pairs))
    return LabelStatistics(cooccurrence, pairs, related, triplets[:-1], counts[:-1])


def check_node_count(settings: Settings, location: str, count: int) -> None:
    """Raise `InputError` if `count` boxes, in the image at `location`, exceed the limit of slot attention."""
    if settings.graph.uses_slot_attention and count > MAX_ATTENTION_SLOTS:
        advice = "train with --attention pairwise"
        raise InputError(f"{location}: {count} boxes, but slot attention takes {MAX_ATTENTION_SLOTS}; {advice}")
