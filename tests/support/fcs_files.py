"""Byte-level construction of FCS files, including malformed files."""

import numpy as np

DATA_START = 2048
EVENTS = np.array([[10, 20], [30, 40], [50, 60]], "<f4")


def build_fcs_file(
    data=None, keywords=None, *, event_count=3, channel_count=2, version="3.1", header_data_offsets=None, raw_text=""
):
    """Return the bytes of an FCS file whose DATA segment starts at `DATA_START`.

    Args:
        data: The DATA segment. The default is `EVENTS`.
        keywords: Overrides of the TEXT keywords. A value of None removes the keyword.
        event_count: The value of `$TOT`.
        channel_count: The value of `$PAR`.
        version: The version in the header.
        header_data_offsets: The first and last DATA offsets in the header. The default is the correct pair.
        raw_text: Text to insert, unescaped, at the start of the TEXT segment.
    """
    data = EVENTS.tobytes() if data is None else data
    data_offsets = (DATA_START, DATA_START + len(data) - 1)
    fields = {"$BYTEORD": "1,2,3,4", "$DATATYPE": "F", "$MODE": "L", "$PAR": channel_count, "$TOT": event_count}
    fields |= {"$BEGINDATA": data_offsets[0], "$ENDDATA": data_offsets[1]}
    for number in range(1, channel_count + 1):
        fields |= {f"$P{number}N": f"FL{number}", f"$P{number}B": 32, f"$P{number}E": "0,0", f"$P{number}R": 1024}
    fields |= keywords or {}
    escaped_text = "".join(
        f"{key}/{str(value).replace('/', '//')}/" for key, value in fields.items() if value is not None
    )
    text_segment = f"/{raw_text}{escaped_text}".encode()
    offsets = (58, 57 + len(text_segment), *(header_data_offsets or data_offsets), 0, 0)
    header = f"FCS{version}    " + "".join(f"{offset:8}" for offset in offsets)
    return (header.encode() + text_segment).ljust(DATA_START) + data


def read_values(sample):
    """Return all values of `sample`, as [events, channels]."""
    return sample.events.take(slice(None), range(len(sample.channels))).T
