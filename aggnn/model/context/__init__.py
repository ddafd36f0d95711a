"""Message passing between the nodes of an image: the paper's encoder and the baselines."""
