"""A JSON index beside a SQLite registry, so that a lookup avoids importing MLflow, which takes seconds.

The index is valid only while the database's SHA-256 is unchanged, so it never returns an alias's previous version.
"""

import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from cytoserve.files import write_atomically
from cytoserve.registry.references import ModelReference, ModelVersion

MAX_DATABASE_BYTES = 64 << 20
"""Each process hashes the entire database, so a larger one is not indexed."""


@dataclass(frozen=True)
class IndexEntry:
    """One registered version. The field names are keys of the index file.

    Attributes:
        source: The URI of the version's files.
    """

    version: ModelVersion
    aliases: list[str]
    source: str

    def matches_reference(self, reference: ModelReference) -> bool:
        """Return True if `reference` has this version's name, and its number or one of its aliases."""
        has_same_number = reference.version == self.version.version
        return reference.name == self.version.name and (has_same_number or reference.alias in self.aliases)


@dataclass
class _DatabaseSnapshot:
    """The database's digest, with the inode, size, ctime and `PRAGMA data_version` at which it was computed."""

    file_signature: tuple[int, ...]
    connection: sqlite3.Connection
    data_version: int | None = None
    digest: str = ""

    def __del__(self) -> None:
        self.connection.close()


class RegistryIndex:
    """The index of the SQLite file `database_path`. With None, as for a remote registry, it is never valid."""

    def __init__(self, database_path: Path | None) -> None:
        self._database_path = database_path
        self._index_path = Path(f"{database_path}.index.json")
        self._snapshot: _DatabaseSnapshot | None = None
        self._lock = threading.Lock()

    def read_entries(self) -> list[IndexEntry] | None:
        """Return the entries, or None if the index is missing, corrupt or stale."""
        digest = self._get_database_digest()
        if digest is None:
            return None
        with suppress(OSError, ValueError, KeyError, TypeError):
            document = json.loads(self._index_path.read_bytes())
            if document["state"] == digest:
                return [
                    IndexEntry(**entry | {"version": ModelVersion(**entry["version"])}) for entry in document["entries"]
                ]
        return None

    def write_entries(self, query_entries: Callable[[], list[IndexEntry]]) -> None:
        """Store the result of `query_entries`, unless the database changes during the call.

        A failed write is ignored, because lookups fall back to MLflow.
        """
        digest = self._get_database_digest()
        if digest is None or not os.access(self._index_path.parent, os.W_OK):
            return
        entries = query_entries()
        if self._get_database_digest() == digest:
            with suppress(OSError), write_atomically(self._index_path) as temporary_path:
                temporary_path.write_text(json.dumps({"state": digest, "entries": list(map(asdict, entries))}))

    def _get_database_digest(self) -> str | None:
        if self._database_path is None or "MLFLOW_WORKSPACE" in os.environ:
            return None
        if not hasattr(sqlite3.Connection, "serialize"):
            return None
        with self._lock, suppress(OSError, sqlite3.Error):
            return self._hash_database(self._database_path)
        return None

    def _hash_database(self, database_path: Path) -> str | None:
        """Hash through SQLite, which applies the journal. Closing the file directly drops other threads' locks."""
        stat = database_path.stat()
        if stat.st_size > MAX_DATABASE_BYTES:
            return None
        file_signature = (stat.st_ino, stat.st_size, stat.st_ctime_ns)
        if self._snapshot is None or self._snapshot.file_signature != file_signature:
            connection = sqlite3.connect(f"{database_path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
            self._snapshot = _DatabaseSnapshot(file_signature, connection)
        # File timestamps are too coarse to detect every commit, whereas `data_version` changes with each one.
        [(data_version,)] = self._snapshot.connection.execute("PRAGMA data_version").fetchall()
        if self._snapshot.data_version != data_version:
            self._snapshot.digest = hashlib.sha256(self._snapshot.connection.serialize()).hexdigest()
            self._snapshot.data_version = data_version
        return self._snapshot.digest
