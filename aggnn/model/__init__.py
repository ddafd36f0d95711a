"""The network: backbone, detector, context, label priors and relation head."""
