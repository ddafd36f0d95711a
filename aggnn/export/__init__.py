"""Export of models to ONNX, and of predictions to Label Studio."""
