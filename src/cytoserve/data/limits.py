"""Size limits for samples, checked before any memory is allocated. Each check raises the `LimitError` `too_large`."""

from cytoserve.errors import LimitError

MAX_EVENTS = 50_000_000
MAX_CHANNELS = 2_000
MAX_GENES = 100_000
MAX_DATA_SETS = 2_000
MAX_KEYWORD_BYTES = 16 << 20
MAX_TABLE_BYTES = 16 << 30
MAX_COMPRESSION_RATIO = 200
"""Measured values compress by a small factor at most. A table of up to `SMALL_TABLE_BYTES` is exempt."""
SMALL_TABLE_BYTES = 256 << 20


def check_size(event_count: int, channel_count: int, may_be_genes: bool = False) -> None:
    """Check `event_count` against `MAX_EVENTS`, and `channel_count` against `MAX_CHANNELS` or `MAX_GENES`."""
    if event_count > MAX_EVENTS:
        raise LimitError(
            "too_large", f"the sample has {event_count:,} events, above the limit of {MAX_EVENTS:,}. Split the file."
        )
    limit = MAX_GENES if may_be_genes else MAX_CHANNELS
    if channel_count > limit:
        remedy = "Export fewer channels." if may_be_genes else "Export fewer channels, or use h5ad or Arrow for genes."
        raise LimitError(
            "too_large", f"the sample has {channel_count:,} channels, above the limit of {limit:,}. {remedy}"
        )


def check_data_set_count(count: int) -> None:
    """Check the number of data sets in an FCS file against `MAX_DATA_SETS`."""
    if count > MAX_DATA_SETS:
        raise LimitError("too_large", f"the file has over {MAX_DATA_SETS:,} data sets. Export one file per sample.")


def check_keyword_bytes(byte_count: int) -> None:
    """Check the size of an FCS TEXT segment against `MAX_KEYWORD_BYTES`."""
    if byte_count > MAX_KEYWORD_BYTES:
        raise LimitError(
            "too_large",
            f"the file has {byte_count >> 20:,} MiB of keywords, above the limit of {MAX_KEYWORD_BYTES >> 20} MiB. "
            "Export it again.",
        )


def check_decompressed_size(decompressed_bytes: int, file_bytes: int) -> None:
    """Check a table's size against `MAX_TABLE_BYTES` and against `MAX_COMPRESSION_RATIO * file_bytes`."""
    limit = min(max(SMALL_TABLE_BYTES, MAX_COMPRESSION_RATIO * file_bytes), MAX_TABLE_BYTES)
    if decompressed_bytes > limit:
        raise LimitError(
            "too_large",
            f"the file decompresses to {decompressed_bytes >> 20:,} MiB, above the limit of {limit >> 20:,} MiB for "
            "a file of this size. Split it, or export it as FCS.",
        )
