"""Local copies of the served models, from which the service starts when the registry is unavailable.

Several services can use one directory. A failed write is logged and otherwise ignored.
"""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from cytoserve.files import remove_path, write_atomically
from cytoserve.registry.location import get_tracking_uri
from cytoserve.registry.references import ModelReference, ModelVersion

logger = logging.getLogger(__name__)

MAX_REFERENCES = 256
GRACE_PERIOD_SECONDS = 600
"""The minimum age at which an unreferenced file is deleted. Another service may be about to use a newer one."""


class _Pointer(NamedTuple):
    reference: ModelReference
    version: ModelVersion


class DiskCache:
    """One directory per model version, and one JSON pointer file per reference with its last working version."""

    def __init__(self, root_directory: Path) -> None:
        # The same name in another registry is a different model.
        self._directory = root_directory / _hash_text(get_tracking_uri())

    def get_model_directory(self, version: ModelVersion) -> Path:
        """Return the directory for the files of `version`, which may not exist."""
        # The hashed text is part of the on-disk format.
        cache_key = f"Version(name={version.name!r}, version={version.version!r}, created={version.created!r})"
        return self._directory / f"{_hash_text(cache_key)}.model"

    def store_model(self, version: ModelVersion, source_directory: Path) -> None:
        """Copy `source_directory` into the cache, replacing any existing copy of `version`."""
        model_directory = self.get_model_directory(version)
        with _log_os_errors(), write_atomically(model_directory) as temporary_directory:
            shutil.copytree(source_directory, temporary_directory)
            remove_path(model_directory)  # A rename cannot replace a non-empty directory.

    def get_version(self, reference: ModelReference) -> ModelVersion | None:
        """Return the last working version of `reference`, or None."""
        pointer = _read_pointer(self._get_pointer_path(reference))
        return pointer.version if pointer else None

    def set_version(self, reference: ModelReference, version: ModelVersion) -> None:
        """Record `version` as the last working version of `reference`, and delete unreferenced files."""
        with _log_os_errors():
            with write_atomically(self._get_pointer_path(reference)) as temporary_path:
                temporary_path.write_text(json.dumps({"reference": str(reference), **asdict(version)}))
            self._delete_unreferenced_files()

    def delete_version(self, reference: ModelReference) -> None:
        """Delete the pointer file of `reference`."""
        with _log_os_errors():
            self._get_pointer_path(reference).unlink(missing_ok=True)

    def list_references(self) -> list[ModelReference]:
        """Return the cached references, most recently written first."""
        with _log_os_errors():
            return [pointer.reference for pointer in map(_read_pointer, self._list_pointer_paths()) if pointer]
        return []

    def _get_pointer_path(self, reference: ModelReference) -> Path:
        return self._directory / f"{_hash_text(str(reference))}.json"

    def _list_pointer_paths(self) -> list[Path]:
        # The temporary files of `write_atomically` start with a dot.
        return sorted(self._directory.glob("[!.]*.json"), key=lambda path: -path.stat().st_mtime)

    def _delete_unreferenced_files(self) -> None:
        pointer_paths = self._list_pointer_paths()[:MAX_REFERENCES]
        model_directories = [
            self.get_model_directory(pointer.version) for pointer in map(_read_pointer, pointer_paths) if pointer
        ]
        for path in set(self._directory.iterdir()) - {*pointer_paths, *model_directories}:
            if time.time() - path.stat().st_ctime > GRACE_PERIOD_SECONDS:
                remove_path(path)


@contextmanager
def _log_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("The model cache could not be updated: %s", error)


def _read_pointer(path: Path) -> _Pointer | None:
    try:
        fields = json.loads(path.read_bytes())
        return _Pointer(ModelReference.parse(fields.pop("reference")), ModelVersion(**fields))
    except OSError, ValueError, KeyError, TypeError:
        return None


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
