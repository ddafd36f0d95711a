"""Backbones and detectors, which compute regions from images."""
