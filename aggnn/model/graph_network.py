"""The paper's Figure 2 from the box features on: the context, the object classifier and the relation head."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aggnn.config import Settings
from aggnn.data.statistics import LabelStatistics
from aggnn.errors import InputError
from aggnn.model.context.registry import CONTEXTS
from aggnn.model.dropout import Dropout
from aggnn.model.evidence import EvidenceEncoder
from aggnn.model.label_shortcut import LabelShortcut
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.priors import Priors
from aggnn.model.regions import Regions
from aggnn.model.relation_head import RelationHead
from aggnn.model.relation_rules import RelationRules
from aggnn.model.vision.base import RegionExtractor
from aggnn.runtime.profiling import record_range

_CORRECTION_SCALE = 0.1  # of the context's corrections to a detector's labels. At 1 it memorizes a few hundred images


class EncoderOutput(NamedTuple):
    """What is computed once for each of N regions."""

    label_logits: Tensor  # [N, C]
    states: Tensor  # [N, width]: each node's row of Eq. 12
    attention: Tensor  # [N, max_nodes], without gradient


class GraphNetwork(nn.Module):
    """Computes label and predicate logits from `Regions`, for C classes and P predicates including the background.

    Args:
        settings: the run's settings.
        vision: the extractor whose regions the network reads. It does not become a submodule.
        statistics: the label counts of the training split.
        predicate_count: P.
        basis: a stored `GraphEncoder.basis`, or None to search for one.
        dataset_count: the number of datasets that the run trains on.
    """

    novel_classes: NovelClasses | None = None  # set by `SceneGraphModel.attach_novel_classes`

    def __init__(
        self,
        settings: Settings,
        vision: RegionExtractor,
        statistics: LabelStatistics,
        predicate_count: int,
        basis: Tensor | None,
        dataset_count: int = 1,
    ) -> None:
        super().__init__()
        graph, width, class_count = settings.graph, settings.vision.features, len(statistics.cooccurrence)
        self.settings = graph
        self.mlp = nn.Sequential(Dropout(graph.dropout))
        if not vision.has_mlp:
            self.mlp = nn.Sequential(
                nn.LayerNorm(vision.feature_width, elementwise_affine=False),
                Dropout(graph.dropout),
                nn.Linear(vision.feature_width, width),
                nn.ReLU(),
                nn.Linear(width, width),
                nn.ReLU(),
                Dropout(graph.dropout),
            )
        self.initial = nn.Linear(width + 4, graph.hidden)
        if graph.context not in CONTEXTS:
            raise InputError(f"unknown graph.context {graph.context!r}; choose {', '.join(CONTEXTS)}")
        self.context = CONTEXTS[graph.context](graph, statistics.cooccurrence, basis)
        self.output = nn.Linear(2 * graph.hidden, graph.hidden)
        self.classifier = nn.Linear(graph.hidden, class_count)
        self.relation_head = RelationHead(graph, graph.hidden * graph.embedding + width + 4, predicate_count)
        self.priors = Priors(statistics, predicate_count)
        if graph.shortcut:
            self.shortcut = LabelShortcut(vision.feature_width, class_count, graph.dropout)
        self.evidence = EvidenceEncoder(vision.evidence_width, graph) if vision.evidence_width else None
        if self.evidence is not None:  # training starts from the detector's labels
            nn.init.zeros_(self.classifier.weight)
        if graph.profiles and graph.frequency:  # the profiles carry much of the frequency prior's information
            self.frequency_weight = nn.Parameter(torch.tensor([0.5]))
        if graph.label_embedding:  # as the subject, and as the object
            self.label_embedding = nn.Parameter(torch.zeros(class_count, 2 * graph.relation_hidden))
        if dataset_count > 1:  # only the training loss adds it: see `Supervision.biased_predicates`
            self.dataset_bias = nn.Parameter(torch.zeros(dataset_count, predicate_count))
        self.rules = RelationRules(class_count, predicate_count, graph.tail_boost) if graph.rules else None

    def forward(self, regions: Regions, pairs: Tensor, own_counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute the label logits [N, C] of `regions`, and the predicate logits [K, P] given their input labels.

        See `compute_predicate_logits` for `pairs` and `own_counts`.
        """
        encoded = self.encode_regions(regions)
        return encoded.label_logits, self.compute_predicate_logits(encoded, regions, regions.labels, pairs, own_counts)

    @record_range("encoder")
    def encode_regions(self, regions: Regions) -> EncoderOutput:
        """Run the context and the object classifier on `regions`. Their input labels are not read."""
        node_features, h0, evidence_logits = self._compute_initial_state(regions)
        embedding, attention = self.context(h0, regions)
        # Eq. 6-7 are linear, so they can read the mean over subnodes.
        label_logits = self.classifier(self.output(torch.cat([h0, embedding], 1)))
        if evidence_logits is not None:
            label_logits = _CORRECTION_SCALE * label_logits
        if self.settings.shortcut:
            label_logits = label_logits + self.shortcut(regions.features.float(), regions.normalized_boxes)
        if evidence_logits is not None:
            if self.novel_classes is not None:  # the detector may have queries for only the first few
                novel_logits = self.novel_classes.interpolate_values(label_logits, first_label=0)
                label_logits = torch.cat([label_logits, novel_logits], 1)[:, : evidence_logits.shape[1]]
            label_logits = label_logits + evidence_logits
        states = torch.cat([embedding, node_features], 1) if self.settings.embedding else node_features
        return EncoderOutput(label_logits.float(), states, attention)

    @record_range("relation head")
    def compute_predicate_logits(
        self,
        encoded: EncoderOutput,
        regions: Regions,
        labels: Tensor,
        pairs: Tensor,
        own_counts: Tensor | None = None,
        static: bool = False,
    ) -> Tensor:
        """Compute the predicate logits, fp32 [K, P], of `pairs`.

        Args:
            encoded: the output of `encode_regions`.
            regions: its input.
            labels: int64 [N], the nodes' labels.
            pairs: int64 [K, 2], the subject and object nodes.
            own_counts: in training, [K, 2, P]: what each pair's own image added to the priors, which is subtracted.
            static: compute every pair as if it had a novel class, so that there is no host synchronization.
        """
        compute_logits = partial(self._compute_pair_logits, encoded, regions)
        if self.novel_classes is None:
            return compute_logits(labels[pairs], pairs, own_counts)
        neighbors, weights = (x[pairs] for x in self.novel_classes.resolve_labels(labels, len(self.priors.pairs)))
        logits = compute_logits(neighbors[..., 0], pairs).log_softmax(1)
        # A pair with a novel class gets the weighted mean of the distributions that its neighbors would get.
        if static:
            rows = torch.arange(len(pairs), device=pairs.device)
        else:
            rows = (labels[pairs] != neighbors[..., 0]).any(1).nonzero()[:, 0]
        others = (compute_logits(x, pairs[rows]).log_softmax(1) for x in neighbors[rows, :, 1:].unbind(2))
        mixture = torch.stack([logits[rows], *others], 1) + weights[rows].prod(1).log().log_softmax(1)[..., None]
        return logits.index_put((rows,), mixture.logsumexp(1))

    def to_known_labels(self, labels: Tensor) -> Tensor:
        """Replace each novel class in `labels` [N] by its nearest known class."""
        if self.novel_classes is None:
            return labels
        return self.novel_classes.resolve_labels(labels, len(self.priors.pairs))[0][:, 0]

    @torch.no_grad()
    def zero_visual_weights(self) -> list[Tensor]:
        """Zero and return the weights that read visual features. Training on all-zero features leaves them at zero."""
        weights = [layer.weight for layer in self.mlp if isinstance(layer, nn.Linear)][:1]
        weights += [self.shortcut.appearance.weight] if self.settings.shortcut else []
        weights += [] if self.evidence is None else [self.evidence.embedding.weight]
        return [weight.zero_() for weight in weights]

    def measure_context_errors(self, regions: Regions) -> dict[str, float]:
        """Return `Context.measure_errors` on `regions`. Call it outside autocast."""
        return self.context.measure_errors(self._compute_initial_state(regions)[1], regions)

    def _compute_pair_logits(
        self, encoded: EncoderOutput, regions: Regions, labels: Tensor, pairs: Tensor, own_counts: Tensor | None = None
    ) -> Tensor:
        """Compute the predicate logits of `pairs` [K, 2], whose `labels` [K, 2] are known classes."""
        compute_head = partial(self.relation_head, encoded.states, regions, pairs)
        if self.settings.label_embedding:
            as_subject, as_object = self.label_embedding.chunk(2, 1)
            compute_head = partial(compute_head, labels=as_subject[labels[:, 0]] + as_object[labels[:, 1]])
        if not self.settings.profiles:
            logits = compute_head().float()
            return logits + self.priors.compute_log_frequency(*labels.unbind(1)) if self.settings.frequency else logits
        frequencies = self.priors.compute_frequency(labels, labels.flip(1), own_counts)
        profiles = self.priors.compute_profiles(labels, frequencies)
        logits = compute_head(profiles).float()
        return logits + self.frequency_weight * frequencies[:, 0].log() if self.settings.frequency else logits

    def _compute_initial_state(self, regions: Regions) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return each region's features with its coordinates, h0 (Eq. 2), and the evidence's label logits, if any."""
        boxes = 8 * (regions.normalized_boxes - 0.5) if self.settings.centred_boxes else regions.normalized_boxes
        node_features = torch.cat([self.mlp(regions.features.float()), boxes], 1)
        if self.evidence is None:
            return node_features, self.initial(node_features), None
        embedding, logits = self.evidence(regions.evidence.float())
        return node_features, self.initial(node_features) + embedding, logits
