"""The clean-up steps and gates that select which events count, and so define a model's denominator.

No step runs by default, because each could remove the disease: blasts can saturate scatter and form aggregates.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.data.channel_names import strip_name_tags
from cytoserve.data.channels import ChannelIndex, Marker, match_markers
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError, format_option
from cytoserve.preprocessing.gates import Gate

CLEANUP_STEPS = ("time", "margins", "doublets")
MAD_TO_SD = 1.4826
"""The ratio of the standard deviation to the median absolute deviation (MAD) for a normal distribution."""
DOUBLET_THRESHOLD_MADS = 4 * MAD_TO_SD
AREA_HEIGHT_PAIRS = (("FSC-A", "FSC-H"), ("FS INT", "FS PEAK"), ("SSC-A", "SSC-H"))

MIN_TIME_BINS = 8
MAX_TIME_BINS = 100
EVENTS_PER_TIME_BIN = 500
TIME_OUTLIER_THRESHOLD_MADS = 6 * MAD_TO_SD
MIN_LOG_RATE_CHANGE = np.log(3.0)
MIN_SIGNAL_CHANGE = 0.5


@dataclass(frozen=True)
class TimeFilter:
    """The intervals of one acquisition with an unstable flow rate or signal, as caused by a clog or a bubble.

    Attributes:
        bin_edges: The times that separate consecutive bins.
        is_stable: Whether each bin is kept.
    """

    bin_edges: Floats
    is_stable: Mask

    @classmethod
    def fit(cls, times: Floats, read_standardised: Callable[[Integers], Floats]) -> TimeFilter:
        """Split the events into time bins of equal count, and reject bins with an outlying rate or marker mean.

        Args:
            times: The time of each event.
            read_standardised: Returns the standardised values [markers, cells] of the events at some row indices.
        """
        order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        bin_count = min(MAX_TIME_BINS, len(order) // EVENTS_PER_TIME_BIN)
        sorted_times = times[order]
        # A coarse clock assigns many events the same time, and those must be in the same bin.
        bin_starts = np.unique(sorted_times[np.arange(bin_count) * len(order) // max(bin_count, 1)])
        if bin_count:
            bin_starts = bin_starts[bin_starts < sorted_times[-1]]
        if len(bin_starts) < MIN_TIME_BINS:
            return cls(np.zeros(0), np.ones(1, bool))
        bins = np.split(order, np.searchsorted(sorted_times, bin_starts[1:]))
        log_rates = np.log([len(rows) for rows in bins] / np.diff(bin_starts, append=sorted_times[-1]))
        means = [
            np.nanmean(read_standardised(rows[:: max(1, len(rows) // EVENTS_PER_TIME_BIN)]), axis=1) for rows in bins
        ]
        has_outlying_rate = _find_outliers(log_rates, MIN_LOG_RATE_CHANGE)
        has_outlying_mean = _find_outliers(np.array(means), MIN_SIGNAL_CHANGE).any(axis=1)
        return cls(bin_starts[1:], ~(has_outlying_rate | has_outlying_mean))

    def compute_mask(self, times: Floats) -> Mask:
        """Return whether each of `times` is in a stable bin."""
        return self.is_stable[np.searchsorted(self.bin_edges, times, side="right")]


@dataclass(frozen=True)
class Doublets:
    """The doublet filter, which retains an event if row `area` is at most `max_ratio` times row `height`."""

    area: int
    height: int
    max_ratio: float = 0.0


@dataclass(frozen=True)
class Cleanup:
    """A panel's event filters. Row indices refer to the panel's markers followed by `channels`.

    Attributes:
        channels: The channels that the filters read and the model does not.
        time: The row of the time channel, or None without the `time` step.
        ceilings: Each marker's uncompensated saturation value (None if it has none), or None without `margins`.
        doublets: The doublet filter, or None without the `doublets` step.
        gates: Each gate with the row of its marker.
    """

    channels: list[Marker] = field(default_factory=list)
    time: int | None = None
    ceilings: list[float | None] | None = None
    doublets: Doublets | None = None
    gates: list[tuple[int, Gate]] = field(default_factory=list)

    @property
    def steps(self) -> list[str]:
        """The names of the enabled steps and gates, in the order of application."""
        parameters = zip(CLEANUP_STEPS, (self.time, self.ceilings, self.doublets), strict=True)
        return [step for step, parameter in parameters if parameter is not None] + [str(gate) for _, gate in self.gates]

    def compute_masks(
        self, raw: Sequence[Floats], linear: Floats, time_filter: TimeFilter | None
    ) -> Iterator[tuple[str, Mask]]:
        """Yield the name of each step, and the mask of the events that pass it.

        Args:
            raw: The uncompensated values, [rows, cells].
            linear: The compensated values, [rows, cells].
            time_filter: The sample's time filter, or None to skip the `time` step.
        """
        if self.time is not None and time_filter is not None:
            yield "time", time_filter.compute_mask(raw[self.time])
        if self.ceilings is not None:
            is_unsaturated = np.ones(linear.shape[1], bool)
            for values, ceiling in zip(raw, self.ceilings, strict=False):
                if ceiling is not None:
                    is_unsaturated &= values < ceiling
            yield "margins", is_unsaturated
        if self.doublets is not None:
            yield "doublets", linear[self.doublets.area] <= self.doublets.max_ratio * linear[self.doublets.height]
        for row, gate in self.gates:
            yield str(gate), gate.compute_mask(linear[row])

    def fit(self, raw: Floats, linear: Floats) -> Cleanup:
        """Return a copy with thresholds fitted to the pooled training events, before and after compensation."""
        ceilings = None if self.ceilings is None else _fit_ceilings(raw[: len(raw) - len(self.channels)])
        doublets = self.doublets
        if doublets is not None:
            doublets = replace(doublets, max_ratio=_fit_max_ratio(linear[doublets.area], linear[doublets.height]))
        return replace(self, ceilings=ceilings, doublets=doublets)


def plan_cleanup(
    markers: Sequence[Marker], channels: Sequence[Channel], steps: Sequence[str], gates: Sequence[Gate]
) -> Cleanup:
    """Find the `channels` that `steps` and `gates` read. `Cleanup.fit` then sets the thresholds.

    Raises:
        InputError: `bad_option` for an unknown step, or `missing_markers` if a required channel is missing.
    """
    if unknown_steps := [step for step in steps if step not in CLEANUP_STEPS]:
        raise InputError(
            "bad_option", f"{unknown_steps[0]} is not a clean-up step. Choose from {', '.join(CLEANUP_STEPS)}."
        )
    channel_indices = match_markers(markers, channels)

    def assign_row(name: str) -> int:
        """Return the row of the channel `name`, appending it to `channel_indices` if it is not there."""
        marker_rows = [row for row, marker in enumerate(markers) if marker.matches_name(name)]
        if len(marker_rows) == 1:
            return marker_rows[0]
        (channel_index,) = match_markers([Marker(name, name)], channels)
        if channel_index not in channel_indices:
            channel_indices.append(channel_index)
        return channel_indices.index(channel_index)

    lookup = ChannelIndex(channels)
    scatter_pair = next((pair for pair in AREA_HEIGHT_PAIRS if all(map(lookup.has_channel, pair))), None)
    if "doublets" in steps and scatter_pair is None:
        raise InputError(
            "missing_markers", f"the doublets step requires FSC-A and FSC-H. Use {format_option('gate')} instead."
        )
    time_row = assign_row("Time") if "time" in steps else None
    doublets = None
    if scatter_pair and "doublets" in steps:
        doublets = Doublets(area=assign_row(scatter_pair[0]), height=assign_row(scatter_pair[1]))
    gate_rows = [(assign_row(gate.marker), gate) for gate in gates]
    extra_channels = [channels[index] for index in channel_indices[len(markers) :]]
    return Cleanup(
        channels=[Marker(strip_name_tags(channel.name), channel.detector) for channel in extra_channels],
        time=time_row,
        ceilings=[] if "margins" in steps else None,
        doublets=doublets,
        gates=gate_rows,
    )


def _find_outliers(values: Floats, min_distance: float) -> Mask:
    """Return `|x - median| > max(min_distance, TIME_OUTLIER_THRESHOLD_MADS * MAD)`, along axis 0."""
    distances = np.abs(values - np.median(values, axis=0))
    is_outlier: Mask = distances > np.maximum(min_distance, TIME_OUTLIER_THRESHOLD_MADS * np.median(distances, axis=0))
    return is_outlier


def _fit_ceilings(raw: Floats) -> list[float | None]:
    """Return each marker's maximum if events are tied at it, or else the instrument's ceiling if it is within that."""
    maxima = raw.max(axis=1)
    tie_counts = (raw == maxima[:, None]).sum(axis=1)
    # Small integers tie at random, and a constant channel is not saturated.
    is_saturated = (tie_counts >= 3) & (tie_counts < raw.shape[1] / 2) & (maxima >= 255)
    instrument_ceiling = float(maxima[is_saturated].max()) if is_saturated.any() else -np.inf
    ceilings: list[float | None] = []
    for maximum, saturates in zip(maxima, is_saturated, strict=True):
        if saturates:
            ceilings.append(float(maximum))
        else:
            ceilings.append(instrument_ceiling if maximum <= instrument_ceiling else None)
    return ceilings


def _fit_max_ratio(area: Floats, height: Floats) -> float:
    """Return `median + max(DOUBLET_THRESHOLD_MADS * MAD, 0.1 * median)` of `area / height`.

    Two consecutive cells give a pulse of the same height and twice the area.
    """
    ratios = area[height > 0] / height[height > 0]
    if len(ratios) == 0:
        raise InputError("bad_option", "the scatter height is never above zero, so doublets cannot be detected.")
    median = np.median(ratios)
    return float(median + max(DOUBLET_THRESHOLD_MADS * np.median(np.abs(ratios - median)), 0.1 * median))
