"""Reads the decompressed size of Arrow data from its FlatBuffers headers. pyarrow reports it only by decompressing."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

FILE_MAGIC = b"ARROW1"
# Field numbers in Arrow's Message.fbs and File.fbs.
MESSAGE_HEADER = 2
DICTIONARY_DATA = 1
BATCH_LENGTH = 0
BATCH_BUFFERS = 2
BATCH_COMPRESSION = 3
FOOTER_DICTIONARIES = 2
FOOTER_BATCHES = 3


@dataclass(frozen=True)
class _FlatBufferTable:
    """The FlatBuffers table at byte `start` of `content`."""

    content: memoryview
    start: int = 0

    def read_integer(self, struct_format: str, offset: int) -> int:
        return int(struct.unpack_from(struct_format, self.content, offset)[0])

    def follow_reference(self, offset: int) -> _FlatBufferTable:
        return _FlatBufferTable(self.content, offset + self.read_integer("<I", offset))

    def find_field(self, field_number: int) -> int:
        """Return the field's offset in `content`, or 0 if the field is absent."""
        vtable_start = self.start - self.read_integer("<i", self.start)
        slot_offset = 4 + 2 * field_number
        if slot_offset >= self.read_integer("<H", vtable_start):
            return 0
        field_offset = self.read_integer("<H", vtable_start + slot_offset)
        return self.start + field_offset if field_offset else 0

    def read_structs(self, field_number: int, struct_format: str) -> Iterator[tuple[int, ...]]:
        if field_offset := self.find_field(field_number):
            vector_start = self.follow_reference(field_offset).start
            byte_count = self.read_integer("<I", vector_start) * struct.calcsize(struct_format)
            yield from struct.iter_unpack(struct_format, self.content[vector_start + 4 : vector_start + 4 + byte_count])


def read_declared_sizes(content: memoryview) -> Iterator[tuple[int, int]]:
    """Yield the row count and the decompressed byte count of each record batch, and of each dictionary (0 rows)."""
    for message in _read_messages(content):
        if message.type not in ("record batch", "dictionary"):
            continue
        root = _FlatBufferTable(memoryview(message.metadata)).follow_reference(0)
        batch = root.follow_reference(root.find_field(MESSAGE_HEADER))
        row_count = 0
        if message.type == "dictionary":
            batch = batch.follow_reference(batch.find_field(DICTIONARY_DATA))
        elif length_offset := batch.find_field(BATCH_LENGTH):
            row_count = batch.read_integer("<Q", length_offset)
        buffers = [(offset, size) for offset, size in batch.read_structs(BATCH_BUFFERS, "<QQ") if size]
        if batch.find_field(BATCH_COMPRESSION) or b"ARROW:experimental_compression" in message.metadata.to_pybytes():
            # Each buffer starts with its decompressed size, or with -1 if it is stored uncompressed.
            body = _FlatBufferTable(memoryview(message.body or b""))
            yield row_count, sum(max(body.read_integer("<q", offset), size) for offset, size in buffers)
        else:
            yield row_count, sum(size for _, size in buffers)


def _read_messages(content: memoryview) -> Iterator[pa.ipc.Message]:
    if content[:6] != FILE_MAGIC:
        yield from pa.ipc.MessageReader.open_stream(pa.py_buffer(content))
        return
    footer_end = len(content) - len(FILE_MAGIC) - 4
    footer_size = _FlatBufferTable(content).read_integer("<I", footer_end)
    footer = _FlatBufferTable(content[footer_end - footer_size : footer_end]).follow_reference(0)
    for field_number in (FOOTER_DICTIONARIES, FOOTER_BATCHES):
        for offset, _, _ in footer.read_structs(field_number, "<QQQ"):
            yield pa.ipc.read_message(pa.py_buffer(content[offset:]))
