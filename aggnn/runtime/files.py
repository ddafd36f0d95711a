"""Atomic file writes, and the conversion of file system errors to `InputError`."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from aggnn.errors import InputError

_TEMPORARY_SUFFIX = ".unfinished"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, flush that file to disk and rename it to `path`.

    Raises:
        InputError: The block, the flush or the rename raised `OSError`.
    """
    temporary_path = path.with_name(f".{uuid4().hex}{_TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise create_write_error(path, error) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents unless they exist, or raise `InputError`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise create_write_error(directory, error) from None


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in `directory`. No other process may be writing to it."""
    for temporary_path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        temporary_path.unlink()


def create_read_error(path: Path, error: OSError) -> InputError:
    """Return the `InputError` for a read of `path` that failed with `error`."""
    return InputError(f"{path}: cannot be read ({error.strerror}); check the path")


def create_write_error(path: Path, error: OSError) -> InputError:
    """Return the `InputError` for a write to `path` that failed with `error`."""
    is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "files saved earlier are intact, so free disk space and retry" if is_disk_full else "choose another path"
    return InputError(f"{path}: cannot be written ({error.strerror or error}); {advice}")
