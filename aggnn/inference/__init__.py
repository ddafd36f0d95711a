"""Inference: input decoding, external detections, the static pipeline, graph filtering and `Predictor`."""
