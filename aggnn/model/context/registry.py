"""The context classes, by the names that `--context` accepts."""

from aggnn.model.context.base import Context
from aggnn.model.context.glstm import GLSTM
from aggnn.model.context.transformer import Transformer

CONTEXTS: dict[str, type[Context]] = {"glstm": GLSTM, "transformer": Transformer, "none": Context}
