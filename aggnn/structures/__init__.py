"""Scene graphs, predictions and box operations: the types that all layers share."""
