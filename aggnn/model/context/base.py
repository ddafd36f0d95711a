"""The interface between the graph network and a context."""

from torch import Tensor, nn

from aggnn.config import GraphSettings, GraphStage, Rank
from aggnn.errors import InputError
from aggnn.model.regions import Regions


class Context(nn.Module):
    """The base class of all contexts. By itself it is `--context none`, which passes no messages.

    A subclass overrides `forward`. It must not mix the images of `regions.offsets`, and for CUDA graph replay it must
    not read a tensor's value on the host.

    Args:
        settings: the graph network's settings.
        cooccurrence: the co-occurrence matrix M, fp32 [C, C].
        basis: a stored `GraphEncoder.basis`, or None.
    """

    def __init__(self, settings: GraphSettings, cooccurrence: Tensor, basis: Tensor | None = None) -> None:
        super().__init__()

    def forward(self, h0: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        """Compute the nodes' embeddings.

        Args:
            h0: the initial states [N, hidden].
            regions: the N nodes.

        Returns:
            The embeddings [N, hidden], and the attention weights [N, max_nodes] that pruning reads, which may be zero.
        """
        return h0.tanh(), h0.new_zeros(h0.shape[0], regions.max_nodes)

    def set_rank(self, rank: Rank) -> None:
        """Run at `rank`. Raise `InputError` if the context has no low-rank approximation."""
        raise InputError(f"only the glstm context has a rank, got rank = {rank!r} for another context; drop --rank")

    def configure_training(self, stage: GraphStage) -> None:
        """Apply the settings of `stage`, before it trains."""

    @property
    def is_approximate(self) -> bool:
        """Whether `measure_errors` has anything to report."""
        return False

    def measure_errors(self, h0: Tensor, regions: Regions) -> dict[str, float]:
        """Return the relative error of each approximation by name, measured on `h0` and `regions`."""
        return {}
