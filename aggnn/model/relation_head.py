"""The relation head: Eq. 12 on a pair's node states, plus terms for its geometry, surroundings and labels."""

import torch
from torch import Tensor, nn

from aggnn.config import GraphSettings
from aggnn.model.dropout import Dropout
from aggnn.model.priors import PROFILE_COUNT
from aggnn.model.regions import Regions
from aggnn.model.relation_cnn import RelationCNN
from aggnn.model.surroundings import SurroundingsEncoder

_GEOMETRY_WIDTH = 31  # of `encode_pair_geometry`
_GEOMETRY_HIDDEN = 128


class RelationHead(nn.Module):
    """Classifies a pair of nodes with states of size `width` into `predicate_count` predicates."""

    def __init__(self, settings: GraphSettings, width: int, predicate_count: int) -> None:
        super().__init__()
        hidden = settings.relation_hidden
        self.cnn = RelationCNN(width, hidden)
        self.appearance, self.geometry = settings.appearance, None
        self.dropout = Dropout(settings.dropout)
        self.classifier = nn.Linear(hidden, predicate_count)
        if settings.geometry:
            self.geometry = nn.Sequential(
                nn.Linear(_GEOMETRY_WIDTH, _GEOMETRY_HIDDEN), nn.ReLU(), nn.Linear(_GEOMETRY_HIDDEN, hidden)
            )
        if settings.profiles:
            self.profiles = nn.Linear(PROFILE_COUNT * (predicate_count - 1), hidden)
        self.surroundings = SurroundingsEncoder(hidden) if settings.surroundings else None
        self.node_scale = settings.node_scale
        if settings.node_scale:
            self.roles = nn.Linear(width, 2 * hidden, bias=False)
            nn.init.zeros_(self.roles.weight)
        if settings.frequency:  # training starts from the frequency baseline's predicates
            nn.init.zeros_(self.classifier.weight)
            nn.init.zeros_(self.classifier.bias)

    def forward(
        self,
        nodes: Tensor,
        regions: Regions,
        pairs: Tensor,
        profiles: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Compute logits [K, P] from the states `nodes` [N, width] of `regions`, for `pairs` [K, 2].

        `profiles` are those of `Priors.compute_profiles`, and `labels` [K, hidden] is the labels' summed embedding.
        """
        hidden = self.cnn(nodes, pairs) * self.appearance
        if self.node_scale:
            as_subject, as_object = (self.node_scale * self.roles(nodes)).chunk(2, 1)
            hidden = hidden + as_subject[pairs[:, 0]] + as_object[pairs[:, 1]]
        if labels is not None:
            hidden = hidden + labels
        if self.geometry is not None:
            hidden = hidden + self.geometry(encode_pair_geometry(*regions.boxes[pairs].unbind(1)))
        if self.surroundings is not None:
            hidden = hidden + self.surroundings(regions, pairs)
        if profiles is not None:
            hidden = hidden + self.profiles(profiles)
        return self.classifier(self.dropout(hidden.relu()))


def encode_pair_geometry(subject_boxes: Tensor, object_boxes: Tensor) -> Tensor:
    """Encode the positions, sizes and overlap of `subject_boxes` and `object_boxes` [K, 4] as [K, 31], of order 1."""
    boxes = torch.stack([subject_boxes, object_boxes], 1)
    starts, ends = boxes[..., :2], boxes[..., 2:]
    sizes, enclosing_size = ends - starts, ends.amax(1) - starts.amin(1)
    overlap = ends.amin(1) - starts.amax(1)  # negative where there is a gap
    intersection_size = overlap.clamp(min=0)
    areas, intersection = sizes.prod(2), intersection_size.prod(1, keepdim=True)
    shift = subject_boxes - object_boxes
    features = (
        2 * boxes - 1,
        sizes.log() / 2 + 0.7,
        (sizes[:, 0] / sizes[:, 1]).log() / 2,
        3 * shift,
        2 * shift / enclosing_size.repeat(1, 2),
        overlap / enclosing_size,
        intersection_size[:, None] / sizes,
        intersection / areas,
        intersection / (areas.sum(1, keepdim=True) - intersection),
    )
    return torch.cat([feature.flatten(1) for feature in features], 1)
