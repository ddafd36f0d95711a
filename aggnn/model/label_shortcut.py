"""A linear term from a box's features and geometry, added to the label logits of Eq. 7. Not in the paper."""

from torch import Tensor, nn

from aggnn.model.dropout import Dropout
from aggnn.model.regions import encode_box_geometry

_FEATURE_NORM = 12.0  # so that one learning rate suits any width. Chosen on held-out images of VRD


class LabelShortcut(nn.Module):
    """A linear classifier on normalized box features and on the box's position and size."""

    def __init__(self, feature_width: int, class_count: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.appearance = nn.Linear(feature_width, class_count, bias=False)
        self.shape = nn.Linear(6, class_count, bias=False)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Compute logits [N, C] from `features` [N, width] and `boxes` [N, 4], as fractions of the image's size."""
        width = features.shape[1]
        features = self.dropout(nn.functional.layer_norm(features, (width,)))
        return self.appearance(features) * (_FEATURE_NORM / width**0.5) + self.shape(encode_box_geometry(boxes))
