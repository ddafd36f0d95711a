"""The run directory: its metadata, its weights, and the migration of older formats."""
