"""The evidence: an open-vocabulary detector's class scores, which the context corrects. Not in the paper."""

import torch
from torch import Tensor, nn

from aggnn.config import GraphSettings

_INVERSE_TEMPERATURE = 2.8  # the detector's distributions are too flat. Fitted on training images of VRD


class EvidenceEncoder(nn.Module):
    """Maps the evidence to a term of the initial state and to label logits.

    Training drops the evidence of a fraction `graph.hidden_evidence` of the regions, so that the context learns to
    infer a label from the other nodes.
    """

    def __init__(self, class_count: int, settings: GraphSettings) -> None:
        super().__init__()
        self.drop_probability = settings.hidden_evidence
        self.gain = nn.Parameter(torch.zeros(1))
        self.embedding = nn.Linear(class_count, settings.hidden, bias=False)

    def forward(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Compute an embedding [N, hidden] and label logits [N, C] from `evidence` [N, C - 1]."""
        if self.training and self.drop_probability:
            evidence = evidence * (torch.rand(len(evidence), 1, device=evidence.device) >= self.drop_probability)
        centered = (_INVERSE_TEMPERATURE * evidence).softmax(1) - 1 / evidence.shape[1]  # zero without evidence
        embedding = self.embedding(4 * centered[:, : self.embedding.in_features])
        logits = (_INVERSE_TEMPERATURE + self.gain) * (evidence - evidence.amax(1, keepdim=True))
        return embedding, nn.functional.pad(logits, (1, 0), value=-30.0)
