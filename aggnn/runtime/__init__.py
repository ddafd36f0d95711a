"""Utilities for every layer: devices, distributed processes, CUDA graphs, files, profiling and argument validation."""
