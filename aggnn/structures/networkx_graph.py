"""The graph class of `Prediction.to_networkx`, in a separate module so that NetworkX is imported lazily."""

from typing import Any

import networkx


class NodeAttributes(dict[str, Any]):
    """A node's attributes, whose `items` omit the tuple `box`.

    NetworkX's GraphML and GEXF writers iterate over `items` and accept only scalars. They get the box as the attributes
    `x1`, `y1`, `x2` and `y2`.
    """

    def items(self) -> Any:
        return {name: value for name, value in super().items() if name != "box"}.items()

    def copy(self) -> "NodeAttributes":
        return NodeAttributes(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)  # the default implementation calls `items`, and would drop `box`


class SceneMultiDiGraph(networkx.MultiDiGraph):
    """A `MultiDiGraph` that can be written as GraphML or GEXF although its nodes have a tuple attribute."""

    node_attr_dict_factory = NodeAttributes
