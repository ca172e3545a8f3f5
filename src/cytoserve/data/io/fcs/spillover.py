"""Interprets the compensation keywords of an FCS file.

BD's `APPLY COMPENSATION` is ignored: it controls only the display, and the stored values are always uncompensated.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cytoserve.data.io.fcs.text import TextSegment
from cytoserve.data.sample import Channel, Sample, Spillover, UnusableSpillover

SPILLOVER_KEYWORDS = ("$SPILLOVER", "SPILL", "$SPILL", "SPILLOVER")
MAX_TRANSFORMED_VALUE = 16
PROBE_EVENT_COUNT = 1024


def attach_spillover(sample: Sample, text: TextSegment, display_text: TextSegment | None) -> Sample:
    """Return `sample` with `spillover` and `compensated` set from the keywords of `text`.

    Args:
        sample: The data set's events.
        text: The data set's keywords.
        display_text: For the raw data set of an LMD file, the keywords of the displayed data set.
    """
    matrices = [
        parse_matrix(keyword, text.get_value(keyword), sample.channels)
        for keyword in SPILLOVER_KEYWORDS
        if text.get_value(keyword).strip("0, ")
    ]
    if not matrices:
        return _apply_legacy_keywords(sample, text, display_text)
    spillover = next((matrix for matrix in matrices if not isinstance(matrix, UnusableSpillover)), matrices[0])
    # BD's spectral instruments store the dyes' spectra over the raw detectors in `SPILL`, beside unmixed channels.
    unmixed_detectors = {name.strip() for name in text.get_value("BDSPECTRAL UNMIXED").split(",")}
    has_unmixed_channels = any(channel.detector in unmixed_detectors for channel in sample.channels)
    if has_unmixed_channels and unmixed_detectors.isdisjoint(spillover.detectors):
        sample = replace(sample, raw_detectors=frozenset(spillover.detectors))
        return _mark_compensated(sample, "The instrument unmixed the values (BDSPECTRAL UNMIXED)")
    if len({matrix.is_identity for matrix in matrices}) > 1:
        spillover = UnusableSpillover(cause="the file has two spillover matrices, of which only one is the identity")
    # flowCore writes `custom` after a user's transform, and keeps the matrix whether or not it was applied.
    # Its value `applied` means only that logarithmic amplification was inverted.
    if text.get_value("TRANSFORMATION").lower() == "custom" and not spillover.is_identity:
        if _has_transformed_values(sample, spillover):
            return _mark_compensated(replace(sample, spillover=spillover), "The values were transformed in R")
        spillover = UnusableSpillover(
            cause="the file was modified in R (TRANSFORMATION is custom), so its matrix may already be applied"
        )
    return replace(sample, spillover=spillover)


def parse_matrix(keyword: str, value: str, channels: Sequence[Channel]) -> Spillover:
    """Parse the `value` of a spillover `keyword`. The result is an `UnusableSpillover` if it is malformed."""
    size_field, *fields = (field.strip() for field in value.rstrip(", ").split(","))
    try:
        size = int(size_field)
        coefficients = np.array([float(field) for field in _join_decimal_commas(fields[size:], size)])
    except ValueError:
        return UnusableSpillover(cause=f"the spillover matrix ({keyword}) has a non-numeric value")
    if size < 1 or len(coefficients) != size * size:
        return UnusableSpillover(
            cause=f"the spillover matrix ({keyword}) names {size} channels but has {len(coefficients)} numbers"
        )
    names = fields[:size]
    matrix = coefficients.reshape(size, size)
    if (matrix.diagonal() == 100).all():
        matrix /= 100
    # The Accuri C6 writes parameter numbers instead of detector names.
    detector_by_number = {str(number): channel.detector for number, channel in enumerate(channels, 1)}
    if set(names) <= set(detector_by_number) and not set(names) <= set(detector_by_number.values()):
        names = [detector_by_number[name] for name in names]
    return Spillover(names, matrix.tolist())


def _join_decimal_commas(fields: list[str], size: int) -> list[str]:
    """Join `0`, `220` to `0.220`, if `fields` are pairs that give a `size` by `size` matrix with a unit diagonal.

    FACSDiva writes the coefficients with the computer's decimal mark, which can equal the separator.
    """
    if size < 1 or len(fields) != 2 * size * size or any("." in field for field in fields):
        return fields
    numbers = [f"{integer}.{fraction}" for integer, fraction in zip(fields[::2], fields[1::2], strict=True)]
    return numbers if set(map(float, numbers[:: size + 1])) in ({1}, {100}) else fields


def _apply_legacy_keywords(sample: Sample, text: TextSegment, display_text: TextSegment | None) -> Sample:
    if _has_dfc_coefficients(text) and text.version == "2.0":
        return _mark_compensated(sample, "The instrument compensated the values during acquisition ($DFCiTOj)")
    if display_text is not None and _has_dfc_coefficients(display_text):
        cause = "this data set is raw, and only the file's first data set is compensated"
    elif _has_dfc_coefficients(text) or (text.get_value("$COMP") and not _is_diagonal(text.get_value("$COMP"))):
        cause = "the file has a legacy matrix ($COMP or $DFCiTOj), which does not record whether it was applied"
    else:
        return sample
    return replace(sample, spillover=UnusableSpillover(cause=cause))


def _has_dfc_coefficients(text: TextSegment) -> bool:
    """Return True if any `$DFCiTOj` with i != j is non-zero."""
    matches = ((re.fullmatch(r"\$DFC(\d+)TO(\d+)", keyword), value) for keyword, value in text.keywords.items())
    return any(match and match[1] != match[2] and value.strip("0.,+-") for match, value in matches)


def _is_diagonal(value: str) -> bool:
    size_field, *fields = value.split(",")
    if not re.fullmatch("[0-9]{1,4}", size_field.strip()):
        return False
    size = int(size_field)
    return not any(field.strip("0.+- ") for index, field in enumerate(fields[-size * size :]) if index % (size + 1))


def _has_transformed_values(sample: Sample, spillover: Spillover) -> bool:
    """Return True if, in the median stained channel, over 99% of the values are below `MAX_TRANSFORMED_VALUE`."""
    columns = [index for index, channel in enumerate(sample.channels) if channel.detector in spillover.detectors]
    if not columns:
        return False
    values = sample.events.take(sample.get_spaced_rows(PROBE_EVENT_COUNT), columns)
    return bool(np.median((values < MAX_TRANSFORMED_VALUE).mean(axis=1)) > 0.99)


def _mark_compensated(sample: Sample, reason: str) -> Sample:
    return replace(sample, compensated=True, notes=[*sample.notes, f"{reason}, so no matrix is applied to them."])
