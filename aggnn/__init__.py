"""Scene graphs from images: the Attentive Gated Graph Neural Network on fused kernels."""

from aggnn.api import evaluate, load, train
from aggnn.data.cooccurrence import cooccurrence
from aggnn.errors import InputError
from aggnn.model.context.encoder import GraphEncoder

__all__ = ["GraphEncoder", "InputError", "cooccurrence", "evaluate", "load", "train"]
