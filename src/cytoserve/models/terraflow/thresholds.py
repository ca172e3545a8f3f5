"""The marker thresholds of the Boolean variant: configured by the user, or estimated from the training cells."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from cytoserve.data.arrays import Floats
from cytoserve.errors import InputError
from cytoserve.models.findings import Table, Value
from cytoserve.models.terraflow.settings import BooleanSettings
from cytoserve.preprocessing.panel import Panel

BIN_COUNT = 256
SMOOTHING_BINS = 7
TAIL_FRACTION = 0.0005
MIN_PEAK_TO_VALLEY_RATIO = 1.25
"""The minimum density of the lower of two peaks, relative to the valley between them."""
MIN_POPULATION_FRACTION = 0.002
TIE_MARGIN = 1e-4
"""Added to a threshold, in standard deviations, so that a cell exactly at it is negative despite rounding errors."""


@dataclass(frozen=True)
class _Threshold:
    standardised: float
    in_file_units: float
    source: str


def resolve_thresholds(panel: Panel, cells: Floats, settings: BooleanSettings) -> tuple[list[float], Table]:
    """Return each marker's standardised threshold, and a table of the thresholds in the files' units.

    Args:
        panel: The fitted panel.
        cells: Standardised training cells, [markers, cells].
        settings: Supplies the configured thresholds.

    Raises:
        InputError: A configured threshold names an unknown marker, or a marker has two.
    """
    configured_thresholds = _match_configured_thresholds(panel, settings)
    thresholds = []
    rows: list[list[Value]] = []
    for marker_index, values in enumerate(cells):
        if marker_index in configured_thresholds:
            threshold = _convert_threshold(panel, marker_index, configured_thresholds[marker_index])
        else:
            threshold = _estimate_threshold(panel, marker_index, values)
        thresholds.append(threshold.standardised)
        percent_positive = 100 * float(np.mean(values > threshold.standardised))
        rows.append([panel.names[marker_index], threshold.in_file_units, threshold.source, percent_positive])
    caption = (
        "In the files' units, after compensation. If the density has no valley, the threshold only separates brighter "
        "from dimmer cells. The setting thresholds=MARKER=VALUE,... overrides these."
    )
    return thresholds, Table("Thresholds", ["marker", "threshold", "source", "% positive"], rows, caption)


def _match_configured_thresholds(panel: Panel, settings: BooleanSettings) -> dict[int, float]:
    """Return the configured thresholds by marker index. An exact name takes precedence over an alias."""
    thresholds: dict[int, float] = {}
    for name, value in settings.parse_thresholds():
        matches = [index for index, marker in enumerate(panel.markers) if marker.matches_name(name)]
        matches = [index for index in matches if panel.names[index] == name] or matches
        if not matches and not settings.several_tubes:
            raise InputError(
                "bad_setting",
                f"the setting thresholds names the unknown marker {name}. The markers are {', '.join(panel.names)}. "
                "If it belongs to another tube, add the setting several_tubes=true.",
            )
        if thresholds.keys() & matches:
            raise InputError("bad_setting", f"the setting thresholds has two values for {name}. Remove one.")
        thresholds |= dict.fromkeys(matches, value)
    return thresholds


def _standardise_values(panel: Panel, marker_index: int, raw_values: Floats) -> Floats:
    return (panel.transforms[marker_index](raw_values) - panel.means[marker_index]) / panel.deviations[marker_index]


def _convert_threshold(panel: Panel, marker_index: int, raw_value: float) -> _Threshold:
    standardised_value = float(_standardise_values(panel, marker_index, np.array([raw_value]))[0])
    return _Threshold(standardised_value + TIE_MARGIN, raw_value, "given")


def _estimate_threshold(panel: Panel, marker_index: int, values: Floats) -> _Threshold:
    """Return Otsu's threshold, restricted to the valleys of the density if it has any.

    It maximises the between-class variance (μ_total ω - μ)² / (ω (1 - ω)), where ω and μ are the cumulative zeroth and
    first moments of the histogram.
    """
    low, high = np.quantile(values, [TAIL_FRACTION, 1 - TAIL_FRACTION]).tolist()
    counts, edges = np.histogram(values.astype(np.float64), BIN_COUNT, (low, max(high, low + TIE_MARGIN)))
    fraction_below = counts.cumsum() / counts.sum()
    first_moment = (counts * edges[1:]).cumsum() / counts.sum()
    weight_product = np.maximum(fraction_below * (1 - fraction_below), 1e-12)
    between_variance = (first_moment[-1] * fraction_below - first_moment) ** 2 / weight_product
    # The pseudocount bounds the depth of an empty range, and prevents a few outliers from forming a peak.
    density = gaussian_filter1d(counts.astype(float), SMOOTHING_BINS) + 1
    valleys = find_peaks(-np.log(density), prominence=np.log(MIN_PEAK_TO_VALLEY_RATIO))[0]
    valleys = valleys[np.minimum(fraction_below, 1 - fraction_below)[valleys] >= MIN_POPULATION_FRACTION]
    best_bin = valleys[between_variance[valleys].argmax()] if len(valleys) else between_variance.argmax()
    threshold = float(edges[1 + best_bin])
    raw_grid = np.sinh(np.linspace(-25, 25, 5001))
    in_file_units = float(np.interp(threshold, _standardise_values(panel, marker_index, raw_grid), raw_grid))
    return _Threshold(threshold + TIE_MARGIN, in_file_units, "valley" if len(valleys) else "no valley")
