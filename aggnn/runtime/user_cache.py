"""The user's cache directory, for data that can be recomputed."""

import os
import tempfile
from pathlib import Path

from aggnn.errors import InputError


def get_cache_directory() -> Path:
    """Create and return the cache directory: `AGGNN_CACHE`, or else `aggnn` in `XDG_CACHE_HOME` or in `~/.cache`.

    Raises:
        InputError: The directory cannot be created, or is not writable.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aggnn"
    directory = Path(os.environ.get("AGGNN_CACHE") or default)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory}: cannot write the cache here ({error.strerror}); set AGGNN_CACHE") from None
    return directory
