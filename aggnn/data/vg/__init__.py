"""Conversion and cleaning of raw Visual Genome."""
