"""Reading a request body within the size and time limits. The body stays in memory and is never written to disk."""

import hashlib
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from cytoserve.errors import InputError, LimitError
from cytoserve.serving.http.deadlines import MIN_BYTES_PER_SECOND, TransferDeadline
from cytoserve.serving.http.errors import UploadTimeoutError
from cytoserve.serving.settings import Settings

MAX_JSON_BYTES = 32 << 20
MAX_FILES = 256
MAX_FIELD_BYTES = 64 << 10
TEXT_FIELD_NAMES = ("case", "covariates")
HASH_CHUNK_BYTES = 2 << 20
_HASH_EXECUTOR = ThreadPoolExecutor(1, "cytoserve-hash")
"""It has one thread, so that a file's chunks are hashed in order."""

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body.


class IncrementalDigest:
    """The SHA-256 of a buffer, computed in a background thread while the buffer is being filled."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._submitted_bytes = 0
        self._last_update: Future[None] | None = None

    def update_prefix(self, buffer: memoryview, byte_count: int) -> None:
        """Schedule the hashing of `buffer[:byte_count]`, which must not change, if `HASH_CHUNK_BYTES` of it are new."""
        if byte_count - self._submitted_bytes >= HASH_CHUNK_BYTES:
            self._last_update = _HASH_EXECUTOR.submit(self._hash.update, buffer[self._submitted_bytes : byte_count])
            self._submitted_bytes = byte_count

    def compute_hexdigest(self, buffer: bytearray | memoryview) -> str:
        """Hash the remainder of the complete `buffer`, and return the digest."""
        if self._last_update is not None:
            self._last_update.result()
        self._hash.update(memoryview(buffer)[self._submitted_bytes :])
        self._submitted_bytes = len(buffer)
        return self._hash.hexdigest()


@dataclass(frozen=True)
class UploadedFile:
    """A raw body, or one file of a multipart form.

    Attributes:
        field_name: The form field, or None for a raw body.
        filename: The name by which error messages refer to the file.
    """

    field_name: str | None
    filename: str
    content: bytearray | memoryview
    digest: IncrementalDigest = field(default_factory=IncrementalDigest)

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 of `content`."""
        return self.digest.compute_hexdigest(self.content)


@dataclass(frozen=True)
class RequestBody:
    """A received body. Parsing it into samples is too slow for the event loop, so it is a separate step."""

    files: list[UploadedFile]
    text_fields: dict[str, bytearray] = field(default_factory=dict)
    is_json: bool = False


class UploadReader:
    """Reads the body of `request`.

    Attributes:
        content_length: The declared size of the body, or 0 if it is unknown.

    Raises:
        LimitError: The declared size exceeds the limit. No byte of the body has been read.
    """

    def __init__(self, request: Request, settings: Settings) -> None:
        self._request = request
        self._settings = settings
        media_type, self._media_parameters = parse_options_header(request.headers.get("content-type"))
        self._is_json = media_type.lower() == b"application/json"
        self._is_multipart = media_type.lower() == b"multipart/form-data"
        self.content_length = int(request.headers.get("content-length", 0))
        self._check_body_size(self.content_length)

    async def read_body(self, reserve_body: Callable[[int], None]) -> RequestBody:
        """Receive the complete body.

        Args:
            reserve_body: Called after each chunk with the total bytes received. It raises to reject the upload.

        Raises:
            InputError: The body is too large or too slow, or is a malformed form.
            ClientDisconnect: The client disconnected.
        """
        chunks = self._receive_chunks(reserve_body)
        if self._is_multipart:
            return await _MultipartReader().read_form(self._media_parameters.get(b"boundary"), chunks)
        buffer: bytearray | memoryview = bytearray()
        if self.content_length and "transfer-encoding" not in self._request.headers:
            # One preallocated buffer avoids a second copy. Its pages are committed only as they are written.
            buffer = np.empty(self.content_length, np.uint8).data
        offset = 0
        digest = IncrementalDigest()
        async for chunk in chunks:
            buffer[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
            if isinstance(buffer, memoryview):
                digest.update_prefix(buffer, offset)
        return RequestBody([UploadedFile(None, "the body", buffer, digest)], is_json=self._is_json)

    def _check_body_size(self, byte_count: int) -> None:
        max_bytes = self._settings.max_upload_mb << 20
        remedy = "Split the file."
        if self._is_json and max_bytes > MAX_JSON_BYTES:
            max_bytes = MAX_JSON_BYTES
            remedy = "Send the file itself instead of JSON."
        if byte_count > max_bytes:
            raise LimitError("too_large", f"The body exceeds the limit of {max_bytes >> 20} MiB. {remedy}")

    async def _receive_chunks(self, reserve_body: Callable[[int], None]) -> AsyncIterator[bytes]:
        deadline = TransferDeadline(self._settings)
        received_bytes = 0
        has_more_body = True
        while has_more_body:
            try:
                message = await deadline.wait_for(self._request.receive())
            except TimeoutError:
                raise UploadTimeoutError(
                    "slow_upload",
                    f"The upload timed out. Send at least {MIN_BYTES_PER_SECOND >> 10} KiB per second, and the whole "
                    f"body within {self._settings.upload_seconds:g} s.",
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            has_more_body = message.get("more_body", False)
            received_bytes += len(chunk)
            self._check_body_size(received_bytes)
            reserve_body(received_bytes)
            deadline.record_progress(len(chunk))
            yield chunk


class _MultipartReader:
    """An in-memory form reader. Starlette's reader spools each file to disk."""

    def __init__(self) -> None:
        self._body = RequestBody([])
        self._header = bytearray()
        self._content_disposition = b""
        self._part_content = bytearray()
        self._part_is_file = False
        self._is_complete = False

    async def read_form(self, boundary: bytes | None, chunks: AsyncIterator[bytes]) -> RequestBody:
        try:
            parser = MultipartParser(
                boundary or b"",
                {
                    "on_header_field": self._on_header_data,
                    "on_header_value": self._on_header_data,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
            async for chunk in chunks:
                parser.write(chunk)
        except FormParserError:
            self._is_complete = False
        if not self._is_complete:
            raise InputError("bad_request", "The multipart body is malformed or truncated. Send it again.")
        return self._body

    def _on_header_data(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        _check_field_size(self._header)

    def _on_header_end(self) -> None:
        header_name = b"content-disposition"
        if self._header.lower().startswith(header_name):
            self._content_disposition = bytes(self._header[len(header_name) :])
        self._header.clear()

    def _on_headers_finished(self) -> None:
        _, raw_parameters = parse_options_header(self._content_disposition)
        parameters = {key: value.decode(errors="replace") for key, value in raw_parameters.items()}
        field_name = parameters.get(b"name", "")
        self._content_disposition = b""
        self._part_content = bytearray()
        self._part_is_file = b"filename" in parameters
        if self._part_is_file:
            if len(self._body.files) == MAX_FILES:
                raise LimitError("too_large", f"The form has more than {MAX_FILES} files. Send one case per request.")
            self._body.files.append(UploadedFile(field_name, parameters[b"filename"] or field_name, self._part_content))
        elif field_name in self._body.text_fields:
            raise InputError("bad_request", f"The form field {field_name} is repeated. Send one case per request.")
        elif field_name in TEXT_FIELD_NAMES:
            self._body.text_fields[field_name] = self._part_content
        else:
            raise InputError(
                "bad_request", f"The form field {field_name} is text, not a file. With curl, write {field_name}=@PATH."
            )

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._part_content += memoryview(data)[start:end]
        if not self._part_is_file:
            _check_field_size(self._part_content)

    def _on_end(self) -> None:
        self._is_complete = True


def _check_field_size(content: bytearray) -> None:
    if len(content) > MAX_FIELD_BYTES:
        raise LimitError("too_large", f"A text field or part header exceeds {MAX_FIELD_BYTES >> 10} KiB. Shorten it.")
