"""The fused operators. Importing this package registers them in `torch.ops.aggnn`."""

from aggnn.ops import encode, glstm_step, pair_head

__all__ = ["encode", "glstm_step", "pair_head"]
