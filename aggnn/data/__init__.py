"""Dataset readers, image I/O and label statistics."""
