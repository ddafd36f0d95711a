"""One reader module for each annotation layout.

Each module defines `find_annotation_files` and `read_dataset`, which `aggnn.data.layouts` calls.
"""
