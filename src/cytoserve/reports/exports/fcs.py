"""Export of the original events as FCS 3.1, with extra channels for the score, the call and the gate."""

import re
from contextlib import suppress

import numpy as np

from cytoserve.data.io.fcs.data_sets import read_text_segments
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel, Sample, Spillover
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import Compensation
from cytoserve.reports.case.samples import ReportSample
from cytoserve.reports.exports.columns import (
    RESULT_COLUMNS,
    convert_spillover,
    get_result_columns,
    read_original_events,
    sanitise_text,
)

# These keywords describe the storage or compensation of the source file, and do not apply to the export.
_STORAGE_KEYWORD_PATTERN = re.compile(
    r"\$?(P\d+\D.*|(BEGIN|END)(DATA|STEXT|ANALYSIS)|BYTEORD|DATATYPE|MODE|NEXTDATA|PAR|TOT|TIMESTEP|UNICODE"
    r"|SPILL(OVER)?|COMP|DFC\d+TO\d+|TRANSFORMATION|FLOWCORE_.*|ORIGINALITY|CYTOSERVE_.*)"
)
UNSET_CRC_FIELD = b"00000000"
"""FCS 3.1 ends a data set with an eight-byte CRC field, which has ASCII zeros if the writer computes no CRC."""


def encode_fcs(report_sample: ReportSample, model_description: str, keep_keywords: bool) -> bytes:
    """Return an FCS file of the original events and `RESULT_COLUMNS`, with the source's keywords if `keep_keywords`."""
    events, original_channels = read_original_events(report_sample, len(RESULT_COLUMNS))
    for column_index, values in enumerate(get_result_columns(report_sample).values(), len(original_channels)):
        events[:, column_index] = np.nan_to_num(values)
    channels = [*original_channels.values(), *map(Channel, RESULT_COLUMNS)]
    keywords = read_source_keywords(report_sample.sample) if keep_keywords else {}
    keywords["CYTOSERVE_MODEL"] = sanitise_text(model_description)
    keywords["CYTOSERVE_THRESHOLD"] = repr(report_sample.threshold)
    # Viewers use $PnR as the upper limit of an axis.
    maxima = np.nan_to_num(np.fmax.reduce(events, axis=0), nan=1, posinf=1).clip(1, 2**62)
    for channel_number, maximum in enumerate(maxima, 1):
        keywords[f"$P{channel_number}R"] = str(2 ** int(np.ceil(np.log2(maximum))))
    if any(channel.detector.lower() == "time" for channel in channels):
        keywords["$TIMESTEP"] = "1"  # The reader has applied the source's $TIMESTEP.
    return write_fcs(events, channels, _select_spillover(report_sample), keywords) + UNSET_CRC_FIELD


def read_source_keywords(sample: Sample) -> dict[str, str]:
    """Return the specimen, patient and acquisition keywords of `sample`, which has none unless it is an FCS file."""
    if sample.content is None or not re.match(rb"FCS\d\.\d", sample.content[:6]):
        return {}
    keywords = {}
    for raw_key, raw_value in read_text_segments(sample.content, [])[sample.data_set - 1].keywords.items():
        key = sanitise_text(raw_key.replace("/", " "))
        value = sanitise_text(raw_value)
        if key.strip("$") and value and not _STORAGE_KEYWORD_PATTERN.fullmatch(key):
            keywords[key] = value
    return keywords


def _select_spillover(report_sample: ReportSample) -> Spillover | None:
    """Return the matrix that the model applied or, if there is none, the file's unapplied matrix."""
    sample = report_sample.sample
    with suppress(InputError):
        applied_spillover = report_sample.get_intensities([0]).spillover
        if spillover := applied_spillover or Compensation().get_pending_matrix(sample, range(len(sample.channels))):
            return convert_spillover(sample, spillover)
    return None
