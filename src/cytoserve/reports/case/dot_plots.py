"""The data from which `report.js` plots a sample on any two axes: one byte per plotted cell and axis."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import NUMPY, Floats, Integers, Mask
from cytoserve.postprocessing.surrogate_gates.gates import Bound, apply_bounds, format_population_name
from cytoserve.preprocessing.transforms import Transform, TransformTable
from cytoserve.reports.case.axes import Axis
from cytoserve.reports.case.downsampling import downsample_cells
from cytoserve.reports.case.marker_pairs import find_overview_pair, select_axis_pairs
from cytoserve.reports.case.samples import ReportSample

MAX_PLOTTED_CELLS = 60_000
MAX_MARKER_AXES = 60
# The downsampling grid: the most important markers, each cut into bins whose width is in training standard deviations.
GRID_MARKER_COUNT = 6
GRID_BIN_COUNT = 6
GRID_BIN_WIDTH = 1.25
MAX_DIAGNOSTIC_PLOTS = 3
MAX_GATING_PATHS = 2
MIN_GATING_PATH_CELLS = 10
WEIGHT_STEPS_PER_DOUBLING = 8

type Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class MarkerPercentiles:
    """The 10th, 50th and 90th percentiles of one marker, as axis positions. A list is empty if it has no cells."""

    marker: str
    marked: list[float]
    unmarked: list[float]
    diagnostic: list[float]


@dataclass(frozen=True)
class DotPlots:
    """The dot plots of one sample.

    Attributes:
        marked_count: The number of plotted cells whose score exceeds the threshold.
        unmarked_count: The number of other plotted cells.
        percentiles: The distribution of each plotted marker, in descending order of importance.
        plot_data: The JSON object that `report.js` reads.
    """

    marked_count: int
    unmarked_count: int
    percentiles: list[MarkerPercentiles]
    plot_data: dict[str, Any]


def build_dot_plots(report_sample: ReportSample, importances: Mapping[str, float], byte_budget: int) -> DotPlots:
    """Downsample the cells of `report_sample`, and quantise them to 256 bins on each axis.

    Args:
        report_sample: The sample and its cell scores.
        importances: Importance by marker name, which decides the plotted markers and their order.
        byte_budget: The maximum size of the cell data before base64 encoding.
    """
    tube = report_sample.tube
    panel = tube.panel
    ranked_markers = sorted(
        tube.explained_markers, key=lambda index: -abs(importances.get(panel.markers[index].name, 0))
    )
    gated_markers = tube.gating.markers
    plotted_markers = sorted(list(dict.fromkeys([*gated_markers, *ranked_markers]))[:MAX_MARKER_AXES])
    ranked_markers = [marker_index for marker_index in ranked_markers if marker_index in plotted_markers]

    diagnostic_values = _transform_diagnostic_cells(report_sample, plotted_markers)
    byte_budget -= diagnostic_values.size

    # A cell has up to 5 more bytes: its score, 2 principal components, its mark and its weight.
    max_cell_count = min(MAX_PLOTTED_CELLS, byte_budget // (len(plotted_markers) + MAX_GATING_PATHS + 5))
    regions = _assign_grid_regions(report_sample, ranked_markers[:GRID_MARKER_COUNT])
    rows, weights = downsample_cells(regions, report_sample.marked_mask, report_sample.scored_mask, max_cell_count)
    marked_mask = report_sample.marked_mask[rows]
    linear_values = report_sample.get_intensities(plotted_markers).read_rows(rows)

    transforms = [panel.transforms[marker_index] for marker_index in plotted_markers]
    transformed_values = TransformTable(transforms, NUMPY).apply(linear_values.copy())
    marker_names = [panel.markers[marker_index].name for marker_index in plotted_markers]
    derived_values = {"Cell score": report_sample.result.cell_scores[rows]}
    has_components = panel.expression.counts is not None and min(transformed_values.shape) > 2
    if has_components:
        derived_values |= dict(zip(("PC 1", "PC 2"), _compute_principal_components(transformed_values), strict=True))
    transforms += [Transform()] * len(derived_values)

    axes: list[Axis] = []
    axis_bins: list[Bytes] = []
    for axis_index, values in enumerate([*transformed_values, *derived_values.values()]):
        visible_values = values[marked_mask]
        if axis_index < len(plotted_markers):
            visible_values = np.concatenate([visible_values, diagnostic_values[axis_index]])
        axes.append(Axis.from_values(transforms[axis_index], values, visible_values))
        axis_bins.append(_quantise_values(axes[-1], values))
    diagnostic_bins = [_quantise_values(axis, values) for axis, values in zip(axes, diagnostic_values, strict=False)]

    ranked_axes = [plotted_markers.index(marker_index) for marker_index in ranked_markers]
    overview_pair = (len(axes) - 2, len(axes) - 1) if has_components else find_overview_pair(marker_names)
    axis_pairs = select_axis_pairs(
        marker_names,
        axis_bins,
        ranked_axes=ranked_axes,
        marked_mask=marked_mask,
        weights=weights,
        overview_pair=overview_pair,
    )
    plot_data = {
        "axes": [
            {"name": name, "ticks": axis.compute_ticks(), "bins": _encode_bytes(bins)}
            for name, axis, bins in zip([*marker_names, *derived_values], axes, axis_bins, strict=True)
        ],
        "marked": _encode_bytes(marked_mask),
        "weights": _encode_bytes(np.rint(WEIGHT_STEPS_PER_DOUBLING * np.log2(weights))),
        "weightSteps": WEIGHT_STEPS_PER_DOUBLING,
        "pairs": axis_pairs or [(0, len(plotted_markers))],
        "paths": _build_gating_paths(report_sample, plotted_markers, linear_values, axes, ranked_axes),
    }
    if diagnostic_values.size:
        plot_data["diagnostic"] = {
            "bins": list(map(_encode_bytes, diagnostic_bins)),
            "pairs": _select_diagnostic_pairs(
                marker_names, axis_bins, diagnostic_bins, ranked_axes, ~marked_mask, weights
            ),
        }
    percentiles = [
        MarkerPercentiles(
            marker=marker_names[axis_index],
            marked=_compute_percentiles(axis_bins[axis_index][marked_mask], weights[marked_mask]),
            unmarked=_compute_percentiles(axis_bins[axis_index][~marked_mask], weights[~marked_mask]),
            diagnostic=_compute_percentiles(diagnostic_bins[axis_index], np.ones(diagnostic_values.shape[1])),
        )
        for axis_index in ranked_axes
    ]
    return DotPlots(int(marked_mask.sum()), int((~marked_mask).sum()), percentiles, plot_data)


def _transform_diagnostic_cells(report_sample: ReportSample, marker_indices: list[int]) -> Floats:
    """Return [markers, cells] of the diagnostic sample's leukaemic cells, with no cells if there is no such sample."""
    phenotype = report_sample.result.diagnostic_phenotype
    if phenotype is None:
        return np.zeros((len(marker_indices), 0), np.float32)
    transforms = [report_sample.tube.panel.transforms[marker_index] for marker_index in marker_indices]
    values: Floats = TransformTable(transforms, NUMPY).apply(phenotype[marker_indices])
    return values


def _quantise_values(axis: Axis, transformed_values: Floats) -> Bytes:
    return np.clip(256 * axis.get_positions(transformed_values), 0, 255).astype(np.uint8)


def _select_diagnostic_pairs(
    marker_names: Sequence[str],
    axis_bins: Sequence[Bytes],
    diagnostic_bins: Sequence[Bytes],
    ranked_axes: Sequence[int],
    unmarked_mask: Mask,
    weights: Floats,
) -> list[tuple[int, int]]:
    """Return the pairs of marker axes that best separate the diagnostic cells from the sample's unmarked cells."""
    diagnostic_count = len(diagnostic_bins[0])
    pairs = select_axis_pairs(
        marker_names,
        [
            np.concatenate([marker_bins, axis_bins[axis_index][unmarked_mask]])
            for axis_index, marker_bins in enumerate(diagnostic_bins)
        ],
        ranked_axes=ranked_axes,
        marked_mask=np.arange(diagnostic_count + unmarked_mask.sum()) < diagnostic_count,
        weights=np.concatenate([np.ones(diagnostic_count), weights[unmarked_mask]]),
        overview_pair=find_overview_pair(marker_names),
    )
    return pairs[:MAX_DIAGNOSTIC_PLOTS] or [(0, 0)]


def _assign_grid_regions(report_sample: ReportSample, marker_indices: Sequence[int]) -> Integers:
    """Return [events] of region indices, whose digits in base `GRID_BIN_COUNT` are the bins of the markers."""
    panel = report_sample.tube.panel
    intensities = report_sample.get_intensities(marker_indices)
    transform_table = TransformTable([panel.transforms[marker_index] for marker_index in marker_indices], NUMPY)
    means = np.array(panel.means, np.float32)[marker_indices, None]
    deviations = np.array(panel.deviations, np.float32)[marker_indices, None]
    strides = GRID_BIN_COUNT ** np.arange(len(marker_indices), dtype=np.float32)

    def assign_block(rows: slice) -> Integers:
        with np.errstate(invalid="ignore", over="ignore"):
            bins = (transform_table.apply(intensities.read_rows(rows)) - means) / (GRID_BIN_WIDTH * deviations) + 2
        # `fmax` also maps the NaN of an unscored event to bin 0.
        regions: Integers = (strides @ np.floor(np.minimum(np.fmax(bins, 0), GRID_BIN_COUNT - 1))).astype(np.int32)
        return regions

    return np.concatenate(report_sample.map_blocks(assign_block))


def _compute_principal_components(values: Floats) -> Floats:
    """Project `values`, [markers, cells], onto the first two principal components, giving [2, cells]."""
    centred_values = values - values.mean(axis=1, keepdims=True)
    _, eigenvectors = np.linalg.eigh(centred_values @ centred_values.T)
    components: Floats = eigenvectors[:, :-3:-1].T @ centred_values
    return components


def _build_gating_paths(
    report_sample: ReportSample,
    plotted_markers: list[int],
    linear_values: Floats,
    axes: Sequence[Axis],
    ranked_axes: Sequence[int],
) -> list[dict[str, Any]]:
    """Return the plot data of the `MAX_GATING_PATHS` populations with the most marked cells.

    A population is omitted if its marked cells are fewer than `MIN_GATING_PATH_CELLS`, 10% of all gated marked cells,
    or 25% of the population.
    """
    values_by_marker = dict(zip(plotted_markers, linear_values, strict=True))
    population_numbers = report_sample.population_numbers
    bin_count = len(report_sample.populations) + 1
    marked_counts = np.bincount(population_numbers[report_sample.marked_mask], minlength=bin_count)[1:]
    cell_counts = np.bincount(population_numbers, minlength=bin_count)[1:]

    def encode_bound(bound: Bound) -> dict[str, Any]:
        axis_index = plotted_markers.index(bound.marker)
        lower_position = 0 if bound.low is None else axes[axis_index].get_raw_value_position(bound.low)
        upper_position = 1 if bound.high is None else axes[axis_index].get_raw_value_position(bound.high)
        return {"axis": axis_index, "range": [lower_position, upper_position]}

    paths = []
    for index in np.argsort(-marked_counts, kind="stable")[:MAX_GATING_PATHS].tolist():
        if marked_counts[index] < max(MIN_GATING_PATH_CELLS, marked_counts.sum() / 10, cell_counts[index] / 4):
            continue
        steps = report_sample.populations[index].steps
        passed_step_counts = np.logical_and.accumulate([apply_bounds(step, values_by_marker) for step in steps]).sum(
            axis=0
        )
        encoded_steps = [list(map(encode_bound, step)) for step in steps]
        last_step = encoded_steps[-1]
        if len(last_step) == 1:
            # A plot needs two axes: add the most important other marker, or the cell score, without bounds.
            other_axes = (axis_index for axis_index in ranked_axes if axis_index != last_step[0]["axis"])
            last_step.append({"axis": next(other_axes, len(plotted_markers)), "range": [0, 1]})
        paths.append(
            {
                "name": format_population_name(index),
                "steps": encoded_steps,
                "passedStepCounts": _encode_bytes(passed_step_counts),
            }
        )
    return paths


def _compute_percentiles(bins: Bytes, weights: Floats) -> list[float]:
    """Return the axis positions of the weighted 10th, 50th and 90th percentiles of `bins`."""
    if not len(bins):
        return []
    cumulative_weights = np.bincount(bins, weights).cumsum()
    percentile_bins = np.searchsorted(cumulative_weights, cumulative_weights[-1] * np.array([0.1, 0.5, 0.9]))
    return [(int(bin_index) + 0.5) / 256 for bin_index in percentile_bins]


def _encode_bytes(values: NDArray[Any]) -> str:
    return base64.b64encode(values.astype(np.uint8).tobytes()).decode()
