"""Scene graph metrics for models and for predictions files."""
