"""Figures of a model's marker importances and findings."""

import io
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cytoserve.files import write_file
from cytoserve.models.card import ModelCard, Tube
from cytoserve.models.findings import Curves, HeatMap
from cytoserve.reports.model.explanation import parse_findings

MAX_PLOTTED_MARKERS = 40
INCHES_PER_ROW = 0.25
PLAIN_TEXT_PARAMS: dict[Any, Any] = {"text.parse_math": False}
"""Labels are user input, in which `$` must not start mathtext."""


def write_figures(card: ModelCard, output_directory: Path) -> list[Path]:
    """Write each figure of the model to `output_directory/<number>-<title>.png`, and return the paths."""
    paths = []
    for number, (title, png_content) in enumerate(_encode_figures(_generate_model_figures(card), dpi=130), 1):
        slug = "-".join(re.findall("[a-z0-9]+", title.lower()))[:80]
        paths.append(write_file(output_directory / f"{number:02}-{slug}.png", png_content))
    return paths


def render_finding_figures(card: ModelCard, tube: Tube) -> list[tuple[str, bytes]]:
    """Return the title and PNG content of each heat map and curve plot in the findings of `tube`."""
    return _encode_figures(_generate_tube_figures(card, tube), dpi=100)


def _encode_figures(figures: Iterator[tuple[str, Figure]], dpi: int) -> list[tuple[str, bytes]]:
    """Return each title and PNG content. `figures` must be lazy, so that they are built under `PLAIN_TEXT_PARAMS`."""
    images = []
    with matplotlib.rc_context(PLAIN_TEXT_PARAMS):
        for title, figure in figures:
            buffer = io.BytesIO()
            figure.savefig(buffer, format="png", dpi=dpi, bbox_inches="tight")
            images.append((title, buffer.getvalue()))
    return images


def _generate_model_figures(card: ModelCard) -> Iterator[tuple[str, Figure]]:
    yield "marker importances", _plot_importances(card.importances, card.importance_measure)
    for tube in card.tubes:
        yield from _generate_tube_figures(card, tube)


def _generate_tube_figures(card: ModelCard, tube: Tube) -> Iterator[tuple[str, Figure]]:
    findings = parse_findings(card, tube)
    title_prefix = "" if tube.name is None else f"Tube {tube.name}: "
    charts: list[HeatMap | Curves] = [*findings.heat_maps, *findings.curves]
    for chart in charts:
        figure = _plot_heat_map(chart) if isinstance(chart, HeatMap) else _plot_curves(chart)
        figure.axes[0].set_title(title_prefix + chart.title)
        yield title_prefix + chart.title, figure


def _plot_importances(importances: dict[str, float], axis_label: str) -> Figure:
    marker_names = list(importances)[:MAX_PLOTTED_MARKERS]
    figure = Figure(figsize=(4.5, 1 + INCHES_PER_ROW * len(marker_names)))
    axes = figure.add_subplot(title="Marker importances", xlabel=textwrap.fill(axis_label, 60))
    axes.barh(range(len(marker_names)), [importances[name] for name in marker_names], tick_label=marker_names)
    axes.invert_yaxis()
    return figure


def _plot_heat_map(heat_map: HeatMap) -> Figure:
    values = np.array(heat_map.values)
    widths = [1 + INCHES_PER_ROW * len(heat_map.columns), *[1.5] * len(heat_map.bars)]
    figure = Figure(figsize=(1.5 + sum(widths), 1.5 + INCHES_PER_ROW * len(heat_map.rows)))
    map_axes, *bar_charts = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    max_magnitude = np.abs(values).max()
    is_signed = values.min() < 0
    image = map_axes.imshow(
        values,
        aspect="auto",
        cmap="RdBu_r" if is_signed else "viridis",
        vmin=-max_magnitude if is_signed else 0,
        vmax=max_magnitude,
    )
    map_axes.set_xticks(range(len(heat_map.columns)), heat_map.columns, rotation=90)
    map_axes.set_yticks(range(len(heat_map.rows)), heat_map.rows)
    for bar_axes, (title, lengths) in zip(bar_charts, heat_map.bars.items(), strict=True):
        bar_axes.barh(range(len(lengths)), lengths, color=["C3" if length > 0 else "C0" for length in lengths])
        bar_axes.set_xlabel(title)
    figure.colorbar(image, ax=[map_axes, *bar_charts], label=heat_map.unit)
    return figure


def _plot_curves(curves: Curves) -> Figure:
    figure = Figure(figsize=(6, 4))
    axes = figure.add_subplot(xlabel=curves.horizontal, ylabel=curves.vertical)
    lines = [axes.plot(curves.positions, values, ".-")[0] for values in curves.lines.values()]
    if all(float(position).is_integer() for position in curves.positions):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(lines) > 1:
        axes.legend(lines, list(curves.lines))
    return figure
