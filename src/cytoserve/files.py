"""File writes that an interruption cannot leave half done, and their errors."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cytoserve.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    The block creates a file or a directory at the temporary path, which has the same suffix as `path`. The parent
    directory is created if it is missing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and convert an `OSError` in the block to the error `cannot_write`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            "cannot_write", f"{path} cannot be written ({error.strerror or error}). Choose another path."
        ) from None


def write_file(path: Path, content: bytes) -> Path:
    """Write `content` to an output path that the user chose, and return the path."""
    with report_write_errors(path):
        path.write_bytes(content)
    return path
