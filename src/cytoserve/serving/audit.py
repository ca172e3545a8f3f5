"""The append-only audit log: one line of JSON per request, in one file per day and host."""

import json
import logging
import os
import socket
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from cytoserve.engine.result import Result
from cytoserve.errors import UnavailableError

logger = logging.getLogger(__name__)

AUDITED_BURDEN_FIELDS = ("fraction", "status", "lob", "lod", "reference")


class AuditLog:
    """A thread-safe writer of `DATE.HOST.jsonl` files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._hostname = socket.gethostname()
        self._lock = threading.Lock()
        self._last_write_failed = False

    def check_writable(self) -> None:
        """Raise the error `audit_failed` if today's file cannot be opened for appending."""
        try:
            self._open_file(datetime.now(UTC)).close()
        except OSError as error:
            raise _create_write_error(error) from None

    def append_record(self, record: Mapping[str, Any], *, durable: bool) -> None:
        """Append `record` with the current UTC time.

        Args:
            record: JSON-serializable fields.
            durable: Whether to fsync the file before returning.

        Raises:
            UnavailableError: The write failed. Only the first of consecutive failures is logged.
        """
        timestamp = datetime.now(UTC)
        line = json.dumps({"time": timestamp.isoformat(timespec="milliseconds"), **record}).encode() + b"\n"
        try:
            # The file is reopened for each record, so that none is written to a moved or deleted file.
            with self._open_file(timestamp) as file:
                with self._lock:
                    previous_size = os.fstat(file.fileno()).st_size
                    # A full disk or SIGKILL can leave a partial line, which must not corrupt the next record.
                    has_partial_line = previous_size and os.pread(file.fileno(), 1, previous_size - 1) != b"\n"
                    pending_bytes = b"\n" + line if has_partial_line else line
                    while pending_bytes:
                        pending_bytes = pending_bytes[file.write(pending_bytes) :]
                if durable:
                    os.fsync(file.fileno())
            if previous_size == 0:
                self._sync_directory()
        except OSError as error:
            if not self._last_write_failed:
                logger.error("The audit record cannot be written in %s: %s", self._directory, error.strerror)
            self._last_write_failed = True
            raise _create_write_error(error) from None
        self._last_write_failed = False

    def _open_file(self, timestamp: datetime) -> BinaryIO:
        path = self._directory / f"{timestamp:%Y-%m-%d}.{self._hostname}.jsonl"
        self._directory.mkdir(0o750, parents=True, exist_ok=True)
        return os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640), "ab", buffering=0)

    def _sync_directory(self) -> None:
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create_write_error(error: OSError) -> UnavailableError:
    return UnavailableError(
        "audit_failed",
        f"The audit record cannot be written ({error.strerror}), so no result is returned. Check that "
        "CYTOSERVE_AUDIT_DIR is writable and has free space.",
    )


def summarize_result(result: Result) -> dict[str, Any]:
    """Return the audited fields of `result`, which exclude client input: case id, visits, covariates and messages."""
    prediction, burden = result.prediction, result.burden
    return {
        "label": prediction.label,
        "probabilities": prediction.probabilities,
        "burden": burden and {name: getattr(burden, name) for name in AUDITED_BURDEN_FIELDS},
        "flags": [flag.code for flag in result.flags],
        "review": result.review,
    }
