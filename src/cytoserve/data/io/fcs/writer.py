"""Writes events as an FCS 3.1 file of float32 values."""

import array
import io
from collections.abc import Mapping, Sequence

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.sample import Channel, Spillover


def write_fcs(
    events: Floats,
    channels: Sequence[Channel],
    spillover: Spillover | None = None,
    keywords: Mapping[str, str] | None = None,
) -> bytes:
    """Return the bytes of an FCS file with `events` [cells, channels], and optionally a matrix and extra keywords."""
    import flowio  # Only writing needs it, and a minimal GPU installation does not have it.

    keywords = dict(keywords or {})
    if spillover is not None:
        fields = [len(spillover.detectors), *spillover.detectors, *np.ravel(spillover.matrix).tolist()]
        keywords["spillover"] = ",".join(map(str, fields))
    file = io.BytesIO()
    flowio.create_fcs(
        file,
        array.array("f", events.astype(np.float32, copy=False).tobytes()),
        [channel.detector for channel in channels],
        [channel.marker or "" for channel in channels],
        keywords,
    )
    return file.getvalue()
